"""Valid values. Each is written twice: as it is encoded, and as a reader must describe it."""

import base64
import struct
from collections.abc import Iterator

from tools.conformance.corpus import Json
from tools.conformance.generate.arrays import BITS, layout, noise
from tools.conformance.generate.draft import Case, Draft, compact, flat, hint, mesh, split, valid

NULL, TRUE = ["null", None], ["bool", True]
NUMPY_DTYPES = [
    "|b1",
    "|i1",
    "|u1",
    "<c8",
    "<c16",
    *(f"<{kind}{size}" for kind in "iuf" for size in (2, 4, 8)),
]
STAGE = {"name": "web", "start_training_step": 1, "consumed_train_samples": 6}

Values = dict[str, tuple[Json, Json]]  # by name: the encoding and the description


def integer(number: int) -> Json:
    return ["int", str(number)]


def real(number: float) -> Json:
    return ["float", struct.pack(">d", number).hex()]


def text(string: str) -> Json:
    return ["str", string]


def mapping(**items: Json) -> Json:
    return ["dict", [[text(key), item] for key, item in items.items()]]


def array(tag: str, dtype: str, shape: list[int], data: bytes) -> tuple[Json, Json]:
    record = {"dtype": dtype, "shape": shape}
    return {f"${tag}": record | {"data": base64.b64encode(data).decode()}}, [
        tag,
        record | {"data": data.hex()},
    ]


def cases() -> Iterator[Case]:
    yield valid(
        "values", "Plain JSON, and the tags of Python's own types", _of(_plain() | _keyed()), writable=True
    )
    yield valid("array-values", "The tags of torch's and numpy's types", _of(_arrays()), writable=True)
    tensors = {code: array("tensor", code, [1, 2], noise(code, code, [2]).tobytes()) for code in BITS}
    tensors |= {"scalar": array("tensor", "I8", [], b"\xff"), "empty": array("tensor", "F32", [2, 0], b"")}
    yield valid("tensor-values", "Tensors of every dtype inside values", _of(tensors))
    yield valid("progress", "Progress, with and without its defaults", _of(_progress()), writable=True)
    for make in (_spellings, _per_rank, _attachments, _training):
        yield make()


def _of(values: Values) -> Draft:
    draft = Draft()
    for name, (tree, description) in values.items():
        draft.value(name, tree, description)
    return draft


def _plain() -> Values:
    most, floats = 2**53 - 1, [1.0, 0.0, -0.0, 0.1, 5e-324, 1.7976931348623157e308, 1e22]
    specials = [{"$float": word} for word in ("nan", "inf", "-inf")]
    return {
        "null": (None, NULL),
        "booleans": ([True, False], ["list", [TRUE, ["bool", False]]]),
        "integers": ([0, most, -most], ["list", [integer(0), integer(most), integer(-most)]]),
        "big": ({"$int": "0x20000000000000"}, integer(2**53)),
        "very negative": ({"$int": "-0x1" + "0" * 32}, integer(-(2**128))),
        "floats": (floats, ["list", list(map(real, floats))]),
        "specials": (specials, ["list", [["float", "nan"], real(float("inf")), real(float("-inf"))]]),
        "complex": ({"$complex": [1.5, {"$float": "-inf"}]}, ["complex", [real(1.5), real(float("-inf"))]]),
        "string": ("$int \x00\U0001f600", text("$int \x00\U0001f600")),
        "bytes": ({"$bytes": "+/8A/w=="}, ["bytes", "fbff00ff"]),
        "no bytes": ({"$bytes": ""}, ["bytes", ""]),
        "bytearray": ({"$bytearray": "AAE="}, ["bytearray", "0001"]),
        "path": ({"$path": "../data/part 0"}, ["path", "../data/part 0"]),
        "empty list": ([], ["list", []]),
        "empty mapping": ({}, mapping()),
        "mapping": ({"z": 1, "a$": {"": None}}, mapping(**{"z": integer(1), "a$": mapping(**{"": NULL})})),
        "tuple": ({"$tuple": [1, {"$tuple": []}, []]}, ["tuple", [integer(1), ["tuple", []], ["list", []]]]),
        "deque": ({"$deque": {"items": [1], "maxlen": 1}}, ["deque", {"items": [integer(1)], "maxlen": 1}]),
        "queue": ({"$deque": {"items": [], "maxlen": None}}, ["deque", {"items": [], "maxlen": None}]),
    }


def _keyed() -> Values:
    keys = [
        (None, NULL),
        (True, TRUE),
        (2, integer(2)),
        (2.5, real(2.5)),
        ("2", text("2")),
        ("$int", text("$int")),
        ({"$int": "0x40000000000000"}, integer(2**54)),
        ({"$float": "inf"}, real(float("inf"))),
        ({"$complex": [0.0, 1.0]}, ["complex", [real(0.0), real(1.0)]]),
        ({"$bytes": "Mg=="}, ["bytes", "32"]),
        ({"$path": "p"}, ["path", "p"]),
        ({"$tuple": [2, "b"]}, ["tuple", [integer(2), text("b")]]),
        ({"$frozenset": [3, 2]}, ["frozenset", [integer(3), integer(2)]]),
        ({"$dtype": "F16"}, ["dtype", "F16"]),
        ({"$size": [4]}, ["size", [4]]),
        ({"$device": "cpu"}, ["device", "cpu"]),
        ({"$numpy_dtype": "<i2"}, ["numpy_dtype", "<i2"]),
        array("numpy_scalar", "|u1", [], b"\x09"),
    ]
    pairs, described = [["b", 2], ["a", 1]], [[text("b"), integer(2)], [text("a"), integer(1)]]
    return {
        "keys": ({"$dict": [[key, None] for key, _ in keys]}, ["dict", [[key, NULL] for _, key in keys]]),
        "set": ({"$set": [key for key, _ in keys]}, ["set", [key for _, key in keys]]),
        "ordered": ({"$ordered_dict": pairs}, ["ordered_dict", described]),
        "counter": ({"$counter": pairs}, ["counter", described]),
    }


def _arrays() -> Values:
    values = {
        "dtypes": ([{"$dtype": code} for code in BITS], ["list", [["dtype", code] for code in BITS]]),
        "size": ({"$size": [3, 0, -1]}, ["size", [3, 0, -1]]),
        "device": ({"$device": "cuda:127"}, ["device", "cuda:127"]),
        "numpy dtype": ({"$numpy_dtype": "<U12"}, ["numpy_dtype", "<U12"]),
        "scalar": array("numpy_scalar", "<f4", [], struct.pack("<f", 0.1)),
        "no dimensions": array("ndarray", "<i8", [], struct.pack("<q", -2)),
        "no elements": array("ndarray", "<f8", [0, 3], b""),
        "byte strings": array("ndarray", "|S3", [2], b"abcd\0\0"),
        "strings": array("ndarray", "<U2", [2], "a\U0001f600b\0".encode("utf-32-le")),
    }
    for dtype in NUMPY_DTYPES:
        data = noise(dtype, "BOOL" if dtype == "|b1" else "U8", [4 * int(dtype[2:])]).tobytes()
        values[dtype] = array("ndarray", dtype, [2, 2], data)
    return values


def _progress() -> Values:
    nothing = dict.fromkeys(["last_stage_idx", "data_stages", "consumed_tokens_total"])
    defaults = {"consumed_train_samples": 0, "last_train_step": 0, **nothing}
    code = {"name": "code", "start_training_step": 4, "consumed_train_samples": 4, "sequence_length": 8}
    whole = {
        "consumed_train_samples": 10,
        "last_train_step": 5,
        "last_stage_idx": 1,
        "consumed_tokens_total": 32,
    }
    tokens = "consumed_tokens_per_dataset_folder"
    stored = [STAGE, code | {tokens: {"$dict": [["$a", 30], ["b", 2]]}}]
    filled = [STAGE | {"sequence_length": None, tokens: {}}, code | {tokens: {"$a": 30, "b": 2}}]
    return {
        "progress": (
            {"$progress": whole | {"data_stages": stored}},
            ["progress", whole | {"data_stages": filled}],
        ),
        "defaults": ({"$progress": {"later": 1}}, ["progress", defaults]),
    }


def _spellings() -> Case:
    draft = Draft()
    spellings = {
        "exponent": (b" 1E2\n", real(100.0)),
        "minus zero": (b"-0", integer(0)),
        "underflow": (b"1e-999", real(0.0)),
        "long": (b"0.1000000000000000055511151231257827", real(0.1)),
        "small": (b'{"$int": "-0x00a"}', integer(-10)),
        "escaped tag": (b'{"\\u0024tuple": []}', ["tuple", []]),
        "string keys": (b'{"$dict": [["a", 1]]}', mapping(a=integer(1))),
        "no maxlen": (b'{"$deque": {"items": [], "later": 1}}', ["deque", {"items": [], "maxlen": None}]),
        "brackets": (compact('\\"' + "[" * 300), text('\\"' + "[" * 300)),
        "two blocks": (compact("x" * 1100), text("x" * 1100)),
    }
    for name, (data, description) in spellings.items():
        draft.value_in_file(name, data, description)
    return valid("spellings", "Values in a data file, in forms that shardfmt does not write", draft)


def _per_rank() -> Case:
    def item(rank: int) -> tuple[str, int, Json, Json]:
        return f"corpus/{rank % 2}", rank, {"seed": rank}, mapping(seed=integer(rank))

    draft = Draft(mesh=mesh(dp=2, tp=3))
    draft.per_rank("rng", mesh(dp=2, tp=3), [item(rank) for rank in range(6)])
    draft.per_rank("data/loader", mesh(dp=2), [item(0), item(3)])
    draft.per_rank("some", mesh(rank=3), [None, ("corpus/1", 1, None, NULL), None])
    draft.per_rank("one place", [], [item(0)])
    return valid("per-rank", "Per-rank values over all axes, some and none", draft, [{"dp": 4}])


def _attachments() -> Case:
    draft = Draft(metadata={"note": "a", "sizes": {"$tuple": [1]}}).tensor("tokenizer.model", "U8", [1])
    draft.found["metadata"] = mapping(note=text("a"), sizes=["tuple", [integer(1)]])
    draft.attachment("tokenizer.model", noise("file", "U8", [1030]).tobytes()).attachment("empty", b"")
    return valid("attachments", "Attached files and the user's metadata", draft, writable=True)


def _training() -> Case:
    axes = mesh(dp=2, tp=2)
    draft = Draft(mesh=axes, omitted=["model/frozen.weight"], run={})
    halves = [layout([4, 2], rows) for rows in ([0, 1], [2, 3])]
    quarters = [half | {"flat_range": window} for window in ([0, 2], [2, 4]) for half in halves]
    draft.tensor("model/linear.weight", "BF16", [4, 2], halves, hint=hint(axes, split("tp")))
    for key in ("exp_avg", "exp_avg_sq", "master"):
        name, paths = f"optimizer/state/linear.weight/{key}", [f"corpus/{rank}" for rank in range(4)]
        draft.tensor(name, "F32", [4, 2], quarters, paths, hint(axes, split("tp"), flat("dp")))
    draft.tensor("optimizer/state/linear.weight/step", "F32", [])

    def groups(first: Json, second: Json) -> Json:
        return [{"value": first, "parameters": ["linear.weight"]}, {"value": second, "parameters": []}]

    settings = ["per_group", groups(mapping(lr=real(0.5)), mapping())]
    draft.value("optimizer/param_groups", {"$per_group": groups({"lr": 0.5}, {})}, settings)
    rates = mapping(base_lrs=["per_group", groups(real(0.5), NULL)])
    draft.value("scheduler", {"base_lrs": {"$per_group": groups(0.5, None)}}, rates)
    return valid("training", "A model, a ZeRO-1 optimizer and a scheduler", draft, [{"tp": 4, "dp": 3}])
