"""Values with one fault each."""

from collections.abc import Iterator

from tools.conformance.corpus import Json
from tools.conformance.generate.draft import Case, Draft, invalid, mesh, nested
from tools.conformance.generate.valid_values import STAGE


def _array(dtype: str, shape: list[int], data: str) -> Json:
    return {"dtype": dtype, "shape": shape, "data": data}


def _progress(**members: Json) -> Json:
    return {"$progress": {"consumed_train_samples": 6, "data_stages": [STAGE]} | members}


_TOKENS = STAGE | {"consumed_tokens_per_dataset_folder": {"a": 1}}
_DAMAGED = {
    "VAL-3": {"tag-and-key": {"a": 1, "$tuple": []}},
    "VAL-4": {"integer": [-(2**53)]},
    "VAL-6": {
        "int": {"$int": "10"},
        "float": {"$float": "1.5"},
        "complex": {"$complex": [1, 2]},
        "base64-padding": {"$bytes": "QQ"},
        "base64-bits": {"$bytes": "QR=="},
        "base64-alphabet": {"$bytearray": "-_-_"},
        "path": {"$path": 1},
        "tuple": {"$tuple": "ab"},
        "pair": {"$dict": [[1]]},
        "maxlen": {"$deque": {"items": [1, 2], "maxlen": 1}},
        "size": {"$size": [1.0]},
        "device": {"$device": "cuda:128"},
        "objects": {"$ndarray": _array("|O", [0], "")},
        "big-endian": {"$numpy_dtype": ">i4"},
        "scalar-shape": {"$numpy_scalar": _array("|u1", [1], "AA==")},
        "group": {"$per_group": [{"parameters": []}]},
        "stage": _progress(data_stages=[{"consumed_train_samples": 6}]),
        "boolean-step": _progress(last_train_step=True),
    },
    "VAL-7": {
        "length": {"$tensor": _array("F32", [1], "AA==")},
        "code-point": {"$ndarray": _array("<U1", [1], "AAARAA==")},
    },
    "VAL-8": {
        "list": {"$dict": [[[], 1]]},
        "mapping-in-tuple": {"$set": [{"$tuple": [{}]}]},
        "tensor": {"$frozenset": [{"$tensor": _array("U8", [0], "")}]},
    },
    "VAL-9": {
        "mapping": {"$dict": [["a", 1], ["a", 1]]},
        "numbers": {"$counter": [[1.0, 1], [True, 1]]},
        "set": {"$set": [{"$tuple": [1]}, {"$tuple": [{"$int": "0x1"}]}]},
    },
    "VAL-10": {
        "stage-index": _progress(last_stage_idx=1),
        "samples": _progress(consumed_train_samples=7),
        "tokens": _progress(data_stages=[_TOKENS], consumed_tokens_total=2),
    },
    "LIM-4": {"value": {"$ndarray": _array("|S9", [0, 1 << 50], "")}},
    "LIM-7": {"lists": nested(65), "tag-within": nested(64, {"$bytes": ""})},
}


def cases() -> Iterator[Case]:
    for rule, trees in _DAMAGED.items():
        for name, tree in trees.items():
            yield invalid(rule, name, Draft().value("v", tree))
    yield invalid("VAL-5", "tag", Draft().value("v", [{"$pickle": "gAQu"}]), "too_new")
    yield invalid("VAL-5", "dtype", Draft().value("v", {"$dtype": "F6_E2M3"}), "too_new")
    yield invalid("VAL-1", "none", Draft(values={"v": {}}))
    both = Draft().value_in_file("v", b"1")
    both.manifest["values"]["v"]["value"] = 1
    yield invalid("VAL-1", "two", both)
    yield invalid("VAL-2", "too-few", Draft().per_rank("v", mesh(dp=2), [None]))
    yield invalid("VAL-2", "no-rank", Draft().per_rank("v", [], [("corpus.safetensors", None, 1, None)]))
    yield invalid(
        "VAL-3", "per-rank", Draft().per_rank("v", [], [("corpus.safetensors", 0, {"$a": 1, "$b": 2}, None)])
    )
    yield invalid("VAL-6", "metadata", Draft(metadata={"a": {"$float": "NaN"}}))
    yield invalid("JSON-1", "byte-order-mark", Draft().value_in_file("v", b"\xef\xbb\xbf1"))
    yield invalid("JSON-1", "empty-value", Draft().value_in_file("v", b""))
