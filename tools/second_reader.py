"""A verifier of shardfmt 1.0, written from spec/ alone, as a model for ports to other languages.

Run as a program, it speaks the reader role of spec/conformance.md. It favours brevity over speed: it holds
whole files in memory, and compares boxes two by two when it copies them or checks a hint.
"""

import base64
import json
import re
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, groupby, product
from math import lcm, prod
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

Json = Any
Box = Sequence[Sequence[int]]  # one [start, stop] for each dimension


class RefusalError(Exception):
    """Its arguments are an outcome of the protocol and a message."""


def need(holds: object, rule: str, about: object = "", outcome: str = "damaged") -> None:
    if not holds:
        raise RefusalError(outcome, f"{rule}: {about!a:.200}")  # escaped, as NAME-7 asks


# Forms: the tables of the specification, as data.


def fits(x: Json, form: Any) -> bool:
    """A form is a type, a range, a pattern, [item], (first, second), {"*": member}, a record or a test."""
    if isinstance(form, dict):  # "key?" is optional. JSON-6: members that are not listed are ignored
        members = ((key.rstrip("?"), key.endswith("?"), inner) for key, inner in form.items())
        return type(x) is dict and all(
            fits([*x.values()], [inner]) if key == "*" else fits(x[key], inner) if key in x else optional
            for key, optional, inner in members
        )
    if isinstance(form, list | tuple):
        forms = form * len(x) if type(form) is type(x) is list else form
        return type(x) is list and len(x) == len(forms) and all(map(fits, x, forms))
    if isinstance(form, range):
        return type(x) is int and x in form  # JSON-4: neither true nor 1.0 is an integer
    if isinstance(form, str):
        return type(x) is str and bool(re.fullmatch(form, x))
    return type(x) is form if isinstance(form, type) else bool(form(x))


def check(x: Json, form: Any, rule: str) -> None:
    need(fits(x, form), rule, x)


def either(*forms: Any) -> Callable[[Json], bool]:
    return lambda x: any(fits(x, form) for form in forms)


def is_shape(x: Json) -> bool:  # LIM-4
    return fits(x, [COUNT]) and len(x) <= 32 and prod(size or 1 for size in x) <= 2**50


def is_mesh(x: Json) -> bool:  # HINT-1, LIM-6
    return fits(x, [(str, POSITIVE)]) and len(dict(x)) == len(x) <= 16 and prod(dict(x).values()) <= 2**20


# fmt: off
CODES = {8: "BOOL U8 I8 F4_X2 F8_E4M3 F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0",
         16: "U16 I16 F16 BF16", 32: "U32 I32 F32", 64: "U64 I64 F64 C64"}
BITS = {code: bits for bits, codes in CODES.items() for code in codes.split()}
ENTRY_BITS = {code: bits for code, bits in BITS.items() if code != "F4_X2"} | {"F4": 4}  # TYPE-4
COUNT, POSITIVE, SAFE, NULL = range(2**53), range(1, 2**53), range(1 - 2**53, 2**53), type(None)
ANY, HASH, TWO, INT_OR_NULL = (lambda _: True), "[0-9a-f]{16}", (COUNT, COUNT), either(int, NULL)
PART = "[A-Za-z0-9_-][A-Za-z0-9._-]{0,254}"
LAYOUT = {"unsharded_shape": is_shape, "local_shape": is_shape, "flat_range?": TWO,
          "pairs": [{"local": [TWO], "global": [TWO]}]}
FLAT = {"type": str, "axis": str, "balanced?": bool}
SPLIT = FLAT | {"dim": range(-32, 32), "chunks?": [COUNT], "pad_to?": POSITIVE,
                "unit?": either(POSITIVE, [POSITIVE]), "repeat?": either(bool, [bool])}
RULES: Json = {"flat": FLAT, "split": SPLIT}
MANIFEST = {
    "required_features": [str], "id": "[A-Za-z0-9_-]{1,64}",
    "blocks": {"algorithm": str, "size": COUNT}, "dtypes": {"*": int},
    "files": [{"path": str, "size": COUNT, "header_size": range(10, 2**26 + 1), "header_hash": HASH,
               "table_size": range(2**28 + 1), "table_hash": HASH, "rank?": COUNT}],  # LIM-1
    "layouts": [LAYOUT], "placements": [{"shape": is_shape, "pieces": [TWO]}],
    "tensors": [{"name": str, "dtype": str, "placement": COUNT, "hint?": COUNT}],
    "mesh": is_mesh, "hints": [{"mesh": is_mesh, "rules": [{"type": str}]}], "aliases": {"*": str},
    "values": {"*": {"file?": COUNT, "per_rank?": {"mesh": is_mesh, "items": [either(NULL, TWO)]}}},
    "attachments": {"*": COUNT}, "containers": {"*": "list|tuple|int_keys"}, "omitted": [str],
    "metadata?": dict, "run?": dict, "extensions?": dict}
ABSENT: Json = {"mesh": [], "hints": [], "omitted": [], "aliases": {}, "values": {}, "attachments": {},
                "containers": {}}
ENTRY = {"dtype": "|".join(ENTRY_BITS), "shape": is_shape, "data_offsets": TWO}
NUMPY = r"\|[biu]1|<[iuf][248]|<c(8|16)|(\|S|<U)[1-9][0-9]{0,5}"
BASE64 = "([A-Za-z0-9+/]{4})*+([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?"
ARRAY, FLOAT = {"dtype": NUMPY, "shape": is_shape, "data": BASE64}, either(float, {"$float": str})
TAGS = {"int": "-?0x[0-9a-f]+", "float": "nan|-?inf", "complex": (FLOAT, FLOAT), "path": str, "dtype": str,
        "bytes": BASE64, "bytearray": BASE64, "tuple": list, "set": list, "frozenset": list, "size": [SAFE],
        "dict": [(ANY, ANY)], "ordered_dict": [(ANY, ANY)], "counter": [(ANY, ANY)], "progress": dict,
        "deque": {"items": list, "maxlen?": either(NULL, COUNT)}, "tensor": ARRAY | {"dtype": str},
        "ndarray": ARRAY, "numpy_scalar": ARRAY | {"shape": ()}, "numpy_dtype": NUMPY,
        "device": "[a-z][a-z0-9_]{0,31}(:([1-9]?[0-9]|1[01][0-9]|12[0-7]))?",
        "per_group": [{"value": ANY, "parameters": [str]}]}
KEYS = "null|bool|str|bytes|path|dtype|size|device|numpy_dtype"  # and those in identity()
STAGE = {"name": str, "start_training_step": int, "consumed_train_samples": int,
         "sequence_length": INT_OR_NULL, "consumed_tokens_per_dataset_folder": {"*": int}}
STAGE_DEFAULTS: Json = {"sequence_length": None, "consumed_tokens_per_dataset_folder": {}}
PROGRESS = {"consumed_train_samples": int, "last_train_step": int, "last_stage_idx": INT_OR_NULL,
            "data_stages": either([dict], NULL), "consumed_tokens_total": INT_OR_NULL}
PROGRESS_DEFAULTS = dict.fromkeys(PROGRESS) | {"consumed_train_samples": 0, "last_train_step": 0}
# fmt: on


def parse(text: bytes) -> Json:
    def members(pairs: list[tuple[str, Json]]) -> Json:
        need(len(dict(pairs)) == len(pairs), "JSON-2", [key for key, _ in pairs])
        return dict(pairs)

    try:
        value = json.loads(text.decode(), object_pairs_hook=members)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # fails on a lone surrogate or 1e999
    except (ValueError, RecursionError) as error:
        raise RefusalError("damaged", f"JSON-1, JSON-3, JSON-4 or LIM-2: {error}") from error
    level = [value]
    for _ in range(256):
        level = [y for x in level if type(x) in {list, dict} for y in (x.values() if type(x) is dict else x)]
    need(not any(type(x) in {list, dict} for x in level), "LIM-2")
    return value


# Values (values.md), decoded straight to the descriptions of conformance.md.


def describe(x: Json, room: int = 64) -> Json:
    if type(x) is dict and any(key.startswith("$") for key in x):
        need(len(x) == 1, "VAL-3", x)
        [(key, body)] = x.items()
        kind = key[1:]
        need(kind in TAGS, "VAL-5", key, "too_new")
        check(body, TAGS[kind], "VAL-6")
    elif type(x) is dict:
        kind, body = "dict", [*x.items()]
    else:
        need(type(x) is not int or x in SAFE, "VAL-4", x)
        kind, body = ("null" if x is None else type(x).__name__), x
    if kind == "int":
        return [kind, str(body if type(body) is int else int(body, 16))]
    if kind == "float":
        return [kind, body if body == "nan" else struct.pack(">d", float(body)).hex()]
    need(room > 0 or kind in {"null", "bool", "str"}, "LIM-7")
    return [kind, describe_body(kind, body, lambda inner: describe(inner, room - 1))]


def describe_body(kind: str, body: Json, inner: Callable[[Json], Json]) -> Json:
    if kind in {"list", "tuple", "complex", "set", "frozenset"}:
        body = [inner(item) for item in body]
        need("set" not in kind or len({identity(*key) for key in body}) == len(body), "VAL-9", body)
    elif kind in {"dict", "ordered_dict", "counter"}:
        body = [[inner(key), inner(value)] for key, value in body]
        need(len({identity(*key) for key, _ in body}) == len(body), "VAL-9", body)
    elif kind == "deque":
        body = {"items": [inner(item) for item in body["items"]], "maxlen": body.get("maxlen")}
        need(body["maxlen"] is None or body["maxlen"] >= len(body["items"]), "VAL-6", body)
    elif kind == "per_group":
        body = [{"value": inner(group["value"]), "parameters": group["parameters"]} for group in body]
    elif kind == "progress":
        need("$dict" not in body, "VAL-6", body)
        body = describe_progress(plain(*inner(body)))
    elif kind in {"tensor", "ndarray", "numpy_scalar"}:
        body = describe_array(kind, body["dtype"], body["shape"], base64.b64decode(body["data"]))
    elif kind in {"bytes", "bytearray"}:
        body = base64.b64decode(body).hex()
    need(kind != "dtype" or body in BITS, "VAL-5", body, "too_new")
    return body


def describe_array(kind: str, dtype: str, shape: list[int], data: bytes) -> Json:
    need(kind != "tensor" or dtype in BITS, "VAL-5", dtype, "too_new")
    width = BITS[dtype] // 8 if kind == "tensor" else np.dtype(dtype).itemsize
    need(prod(size or 1 for size in shape) * width <= 2**53, "LIM-4", shape)
    need(len(data) == prod(shape) * width, "VAL-7", shape)
    need(not dtype.startswith("<U") or (np.frombuffer(data, "<u4") <= 0x10FFFF).all(), "VAL-7", dtype)
    return {"dtype": dtype, "shape": shape, "data": data.hex()}


def identity(kind: str, body: Json) -> Any:
    """Something that is equal for two described keys exactly when VAL-9 calls them equal."""
    if kind == "float":
        return float("nan") if body == "nan" else struct.unpack(">d", bytes.fromhex(body))[0]
    if kind in {"bool", "int"}:
        return int(body)
    if kind in {"tuple", "frozenset", "complex"}:
        items = [identity(*item) for item in body]
        return complex(*items) if kind == "complex" else tuple(items) if kind == "tuple" else frozenset(items)
    if kind == "numpy_scalar":
        return body["dtype"], np.frombuffer(bytes.fromhex(body["data"]), body["dtype"]).item()
    check(kind, KEYS, "VAL-8")
    return f"{kind} {body}"


def plain(kind: str, body: Json) -> Json:
    """The JSON that a description stands for, or a pair, which no form fits, if JSON lacks its kind."""
    if kind == "dict" and all(key[0] == "str" for key, _ in body):
        return {key[1]: plain(*value) for key, value in body}
    if kind == "list":
        return [plain(*item) for item in body]
    return int(body) if kind == "int" else body if kind in {"null", "str"} else (kind, body)


def describe_progress(body: Json) -> Json:
    def filled(record: Json, form: Json, defaults: Json) -> Json:
        check(record, dict, "VAL-6")
        check(defaults | record, form, "VAL-6")
        return {key: (defaults | record)[key] for key in form}

    whole = filled(body, PROGRESS, PROGRESS_DEFAULTS)
    stages = whole["data_stages"] or []
    stages[:] = [filled(stage, STAGE, STAGE_DEFAULTS) for stage in stages]
    samples = [stage["consumed_train_samples"] for stage in stages]
    tokens = [count for stage in stages for count in stage["consumed_tokens_per_dataset_folder"].values()]
    check(whole["last_stage_idx"], either(NULL, range(len(stages))), "VAL-10")
    need(not samples or whole["consumed_train_samples"] == sum(samples), "VAL-10", whole)
    need(not tokens or whole["consumed_tokens_total"] in {None, sum(tokens)}, "VAL-10", whole)
    return whole


# Boxes and layouts (layouts.md).


def sizes(box: Box) -> list[int]:
    return [stop - start for start, stop in box]


def volume(boxes: Sequence[Box]) -> int:
    return sum(prod(sizes(box)) for box in boxes)


def meet(one: Box, other: Box) -> list[Box]:
    """The box that two boxes share, in a list that is empty if there is none."""
    box = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True)]
    return [box] if all(start < stop for start, stop in box) else []


def moved(box: Box, source: Box, target: Box) -> Box:
    """Where `box`, a part of `source`, lies once `source` is moved onto `target`."""
    return [(a - s + t, b - s + t) for (a, b), (s, _), (t, _) in zip(box, source, target, strict=True)]


def overlap(boxes: Sequence[Box]) -> bool:
    """Sweep dimension 0, and ask the same of each slab in the other dimensions (LIM-10)."""
    if len(boxes) < 2 or not boxes[0]:
        return len(boxes) > 1
    slab: list[Box] = []
    for start, starting in groupby(sorted(boxes, key=lambda box: box[0][0]), lambda box: box[0][0]):
        slab = [box for box in slab if box[0][1] > start] + list(starting)
        if overlap([box[1:] for box in slab]):
            return True
    return False


def windows(shape: list[int], start: int, stop: int) -> Iterator[Box]:
    """Cut a row-major range of a tensor into boxes that are each contiguous, in order."""
    while start < stop:
        box, step = [], 1
        for dim, size in enumerate(shape):
            stride = prod(shape[dim + 1 :])
            index = start // stride % size
            count = min(size - index, (stop - start) // stride) if start % stride == 0 else 0
            box.append((index, index + max(count, 1)))
            if count:
                box, step = box + [(0, rest) for rest in shape[dim + 1 :]], count * stride
                break
        yield box
        start += step


def stored_shape(layout: Json) -> Json:
    return sizes([layout["flat_range"]]) if "flat_range" in layout else layout["local_shape"]


def parts(layout: Json, stored: Any = None) -> Iterator[tuple[Box, Any]]:
    """Each global box that a layout holds and, given its stored elements in a row, a view of that box."""
    shape, offset = layout["local_shape"], 0
    for window in windows(shape, *layout.get("flat_range", (0, prod(shape)))):
        end = offset + volume([window])
        for pair in layout["pairs"]:
            for box in meet(pair["local"], window):
                view = None if stored is None else cut(stored[offset:end].reshape(sizes(window)), window, box)
                yield moved(box, pair["local"], pair["global"]), view
        offset = end


def cut(array: Any, frame: Box, box: Box) -> Any:
    """The view of `box` in an array that holds the box `frame`."""
    return array[..., *(slice(a - zero, b - zero) for (a, b), (zero, _) in zip(box, frame, strict=True))]


def held(layout: Json) -> list[Box]:
    return [box for box, _ in parts(layout)]


def covers(outer: list[Box], inner: list[Box]) -> bool:
    """Whether boxes that do not overlap hold every element of other boxes."""
    return all(volume([x for other in outer for x in meet(box, other)]) == volume([box]) for box in inner)


def check_layout(layout: Json) -> Json:
    """Check a layout, and give it without the members that a reader ignores, for FILE-9."""
    whole, local = layout["unsharded_shape"], layout["local_shape"]
    pairs = [(pair["local"], pair["global"]) for pair in layout["pairs"]]
    need(len(pairs) <= 2**18, "LIM-5")
    need(len(whole) == len(local), "LAY-1", layout)
    for pair in pairs:
        for box, shape in zip(pair, (local, whole), strict=True):
            need(len(box) == len(shape), "LAY-1", pair)
            need(all(a < b <= size for (a, b), size in zip(box, shape, strict=True)), "LAY-2", pair)
        need(sizes(pair[0]) == sizes(pair[1]), "LAY-3", pair)
    need(not overlap([box for box, _ in pairs]), "LAY-4", layout)
    start, stop = layout.get("flat_range", (0, 0))
    need(start <= stop <= prod(local), "LAY-5", layout)
    return whole, local, pairs, layout.get("flat_range")


# Hints (hints.md). The list of a dimension is kept as runs of indices, in which negative ones are PAD.


def share(total: int, n: int, i: int, balanced: bool) -> tuple[int, int]:
    if balanced:
        each, extra = divmod(total, n)
        return i * each + min(i, extra), (i + 1) * each + min(i + 1, extra)
    each = -(-total // n)
    return min(i * each, total), min((i + 1) * each, total)


def located(runs: list[range]) -> Iterator[tuple[int, range]]:
    return zip(accumulate(map(len, runs), initial=0), runs, strict=False)


def take(runs: list[range], start: int, stop: int) -> list[range]:
    return [part for at, run in located(runs) if (part := run[max(start - at, 0) : max(stop - at, 0)])]


def split(runs: list[range], rule: Json, n: int, i: int) -> list[range]:
    length, balanced = sum(map(len, runs)), rule.get("balanced", False)
    chunks, result, at = rule.get("chunks", [length]), [], 0
    need(sum(chunks) == length, "HINT-6", rule, "other")
    for k, size in enumerate(chunks):
        unit, repeat = (x[k] if type(x) is list else x for x in (rule.get("unit"), rule.get("repeat")))
        items, step, at = take(runs, at, at + size), unit or 1, at + size
        need(size % step == 0, "HINT-6", rule, "other")
        units = size // step
        if repeat and 0 < units < n and n % units == 0:
            start, stop = i // (n // units), i // (n // units) + 1
        else:
            padding = -size % (n * lcm(rule["pad_to"], step)) if "pad_to" in rule else 0
            items, units = [*items, range(-padding, 0)], (size + padding) // step
            need(not unit or units % n == 0 or balanced, "HINT-6", rule, "other")
            start, stop = share(units, n, i, balanced)
        result += take(items, start * step, stop * step)
    return result


def shard_at(hint: Json, shape: list[int], place: dict[str, int]) -> Json:  # HINT-6
    mesh, lists = dict(hint["mesh"]), [[range(size)] if size else [] for size in shape]
    for rule in (rule for rule in hint["rules"] if rule["type"] == "split"):
        lists[rule["dim"]] = split(lists[rule["dim"]], rule, mesh[rule["axis"]], place[rule["axis"]])
    local = [sum(map(len, runs)) for runs in lists]
    need(is_shape(local), "HINT-6", local, "other")
    layout: Json = {"unsharded_shape": shape, "local_shape": local, "pairs": []}
    for runs in product(*([(at, run) for at, run in located(runs) if run.start >= 0] for runs in lists)):
        box = [(at, at + len(run)) for at, run in runs]
        layout["pairs"].append({"local": box, "global": [(run.start, run.stop) for _, run in runs]})
    for rule in (rule for rule in hint["rules"] if rule["type"] == "flat"):
        low, high = layout.get("flat_range", (0, prod(local)))
        span = share(high - low, mesh[rule["axis"]], place[rule["axis"]], rule.get("balanced", False))
        layout["flat_range"] = [low + span[0], low + span[1]]
    return layout


def hint_weight(hint: Json) -> int:
    """Check a hint, and give its weight (LIM-8), or 0 if it comes from a later version (HINT-3)."""
    mesh, rules = dict(hint["mesh"]), hint["rules"]
    if any(set(rule) - {key.rstrip("?") for key in RULES.get(rule["type"], ())} for rule in rules):
        return 0
    for rule in rules:
        check(rule, RULES[rule["type"]], "HINT-2")
        count = len(rule.get("chunks", [0]))
        need(count and all(len(x) == count for x in rule.values() if type(x) is list), "HINT-2", rule)
    axes, types = [rule["axis"] for rule in rules], [rule["type"] for rule in rules]
    need(len(mesh.keys() & axes) == len(axes) and types == sorted(types, key="flat".__eq__), "HINT-4", hint)
    chunks = prod(len(rule.get("chunks", [0])) for rule in rules)
    need(chunks <= 2**16 and prod(rule.get("pad_to", 1) for rule in rules) <= 2**20, "LIM-8", hint)
    return chunks * int(prod(mesh[axis] for axis in axes))


def check_hint_holds(hint: Json, shape: list[int], pieces: list[list[Box]]) -> None:
    need(all(-len(shape) <= x["dim"] < len(shape) for x in hint["rules"] if "dim" in x), "HINT-5", hint)
    axes, left = [rule["axis"] for rule in hint["rules"]], [piece for piece in pieces if piece]
    for indices in product(*(range(dict(hint["mesh"])[axis]) for axis in axes)):  # other axes change nothing
        if not left:
            break
        with suppress(RefusalError):  # a place where the hint fails has no shard
            shard = held(shard_at(hint, shape, dict(zip(axes, indices, strict=True))))
            left = [piece for piece in left if not covers(shard, piece)]
    need(not left, "HINT-7", left)


# The manifest (manifest.md, versions.md).


def pick(items: Sequence[Any], index: int) -> Any:
    need(index < len(items), "MAN-5", index)
    return items[index]


def read_manifest(path: Path) -> Json:
    need(path.is_file(), "COM-10", f"there is no {path}", "other")
    need(path.stat().st_size <= 2**26, "LIM-1", "the manifest")
    text = path.read_bytes()
    need(text[:31] == f'{{"checksum":"{xxh3_64(text[31:]).hexdigest()}",'.encode(), "MAN-1 or MAN-2")
    m = ABSENT | parse(text)
    check(m.get("format"), "shardfmt", "MAN-3")
    check(m.get("version"), r"[1-9][0-9]{0,8}\.(0|[1-9][0-9]{0,8})", "VER-2")
    need(m["version"].startswith("1."), "VER-3", m["version"], "too_new")
    check(features := m.get("required_features"), list, "MAN-4")
    need(all(name == "partial" for name in features if type(name) is str), "VER-4", features, "too_new")
    for key, form in MANIFEST.items():
        need(fits(m, {key: form}), "MAN-4", key)
    need(m["blocks"]["algorithm"] == "xxh3-64", "MAN-7", m["blocks"], "too_new")
    need(m["blocks"]["size"] in {2**n for n in range(10, 27)}, "MAN-6", m["blocks"])
    need(m["dtypes"].keys() <= BITS.keys(), "TYPE-1", m["dtypes"], "too_new")
    need(m["dtypes"].items() <= BITS.items(), "TYPE-2", m["dtypes"])
    need({tensor["dtype"] for tensor in m["tensors"]} <= m["dtypes"].keys(), "TYPE-3")
    paths = [file["path"] for file in m["files"]]
    check(paths, [f"(?=.{{1,1024}}$){PART}(/{PART})*"], "MAN-8")
    need(len({*paths, "manifest.json"}) == len(paths) + 1, "MAN-9", paths)
    check([tensor["placement"] for tensor in m["tensors"]], [range(len(m["placements"]))], "MAN-5")
    check([*m["attachments"].values()], [range(len(m["files"]))], "MAN-5")
    check_names(m)
    check_placements(m)
    check_value_records(m)
    return m


def check_names(m: Json) -> None:
    tensors = [tensor["name"] for tensor in m["tensors"]]
    leaves = [*tensors, *m["aliases"], *m["values"]]
    for name in [*leaves, *m["attachments"], *m["omitted"]]:
        need(len(name.encode()) <= 4096 and name.count("/") < 64, "LIM-3", name)
        need(not re.search("%(?!25|2F)", name), "NAME-1", name)
    children: dict[str, set[str]] = {}
    for keys in (name.split("/") for name in leaves):
        for depth in range(1, len(keys)):
            children.setdefault("/".join(keys[:depth]), set()).add(keys[depth])
    need(len(set(leaves)) == len(leaves), "NAME-2")
    need(not children.keys() & leaves, "NAME-3", children.keys() & leaves)
    need(set(m["aliases"].values()) <= set(tensors), "NAME-4", m["aliases"])
    for name, kind in m["containers"].items():
        need(name in children, "NAME-5", name)
        check([*children[name]], [f"0|{'-?' if kind == 'int_keys' else ''}[1-9][0-9]{{0,18}}"], "NAME-6")


def check_value_records(m: Json) -> None:
    per_rank = {name: record["per_rank"] for name, record in m["values"].items() if "per_rank" in record}
    need(all(len(x.keys() & {"value", "file", "per_rank"}) == 1 for x in m["values"].values()), "VAL-1")
    need(all(len(x["items"]) == prod(dict(x["mesh"]).values()) for x in per_rank.values()), "VAL-2")
    files = [item[0] for x in per_rank.values() for item in x["items"] if item]
    check(files + [x["file"] for x in m["values"].values() if "file" in x], [range(len(m["files"]))], "MAN-5")
    need(sum(len(name.encode()) * len(x["items"]) for name, x in per_rank.items()) <= 2**27, "LIM-9")


def check_placements(m: Json) -> None:
    layouts = [[pick(m["layouts"], layout) for layout, _ in p["pieces"]] for p in m["placements"]]
    weights = [sum(len(layout["pairs"]) for layout in pieces) for pieces in layouts]
    need(sum(weights) <= 2**22 and all(len(pieces) <= 2**20 for pieces in layouts), "LIM-5")
    for layout in m["layouts"]:
        check_layout(layout)
    for placement, pieces in zip(m["placements"], layouts, strict=True):
        need(all(file < len(m["files"]) for _, file in placement["pieces"]), "MAN-5", placement)
        need(all(layout["unsharded_shape"] == placement["shape"] for layout in pieces), "LAY-7", placement)
        boxes = [box for layout in pieces for box in held(layout)]
        need(not overlap(boxes), "LAY-8", placement)
        need(volume(boxes) == prod(placement["shape"]) or "partial" in m["required_features"], "LAY-9")
    hints = [hint_weight(hint) for hint in m["hints"]]
    used = {(t["hint"], t["placement"]) for t in m["tensors"] if "hint" in t and pick(hints, t["hint"])}
    need(sum(max(hints[hint], weights[p]) for hint, p in used) <= 2**22, "LIM-8")
    for hint, p in used:
        check_hint_holds(m["hints"][hint], m["placements"][p]["shape"], [held(x) for x in layouts[p]])


# Data files (data-files.md).


def read_file(folder: Path, file: Json, block: int) -> dict[str, Json]:
    """The entries of a data file, each with its checked `data`, and its `layout` if it is a piece."""
    path, head, tail = folder / file["path"], file["header_size"], file["size"] - file["table_size"]
    need(path.is_file() and path.stat().st_size == file["size"], "FILE-1", file["path"])
    raw = path.read_bytes()
    need(xxh3_64(raw[:head]).hexdigest() == file["header_hash"], "FILE-2", file["path"])
    need(xxh3_64(raw[tail:]).hexdigest() == file["table_hash"], "FILE-3", file["path"])
    need(int.from_bytes(raw[:8], "little") + 8 == head and raw[8:9] == b"{", "FILE-4", file["path"])
    header = parse(raw[8:head])
    check(header, {"__metadata__": {"*": str, "shardfmt": str}}, "FILE-7")
    own = parse(header.pop("__metadata__")["shardfmt"].encode())
    check(own, {"version": str, "layouts": [LAYOUT], "pieces": dict}, "FILE-7")
    layouts = [check_layout(layout) for layout in own["layouts"]]
    need(fits(own["pieces"], {"*": range(len(layouts))}) and own["pieces"].keys() <= header.keys(), "FILE-7")
    for key, entry in header.items():
        need(fits(entry, ENTRY), "FILE-5 or TYPE-4", key)
    at = head
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, stop = (head + offset for offset in entry["data_offsets"])
        need(entry["dtype"] != "F4" or (entry["shape"] and entry["shape"][-1] % 2 == 0), "TYPE-4", key)
        need((stop - start) * 8 == prod(entry["shape"]) * ENTRY_BITS[entry["dtype"]], "FILE-5", key)
        need(start == at and stop <= len(raw), "FILE-6", key)
        layout = layouts[own["pieces"][key]] if key in own["pieces"] else None
        entry["data"], entry["layout"], at = raw[start:stop], layout, stop
    need(at == len(raw), "FILE-6", file["path"])
    table = header.pop("__checksums__", {})
    wanted = ["U8", [file["table_size"]], [tail - head, len(raw) - head]]
    need([table.get(key) for key in ENTRY] == wanted, "FILE-12", file["path"])
    need(table["layout"] is None, "FILE-7", "the table is not a piece")
    data = [entry["data"] for entry in sorted(header.values(), key=lambda entry: entry["data_offsets"])]
    hashes = b"".join(xxh3_64(x[i : i + block]).digest() for x in data for i in range(0, len(x), block))
    need(hashes == table["data"], "FILE-13 or FILE-14", file["path"])
    return dict(header)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.manifest = m = read_manifest(folder / "manifest.json")
        self.files = [read_file(folder, file, m["blocks"]["size"]) for file in m["files"]]

    def entry(self, file: int, key: str) -> Json:
        need(key in self.files[file], "FILE-8", key)
        return self.files[file][key]

    def blob(self, file: int, key: str) -> bytes:
        entry = self.entry(file, key)
        need(entry["dtype"] == "U8" and len(entry["shape"]) == 1, "FILE-10", key)
        need(len(entry["data"]) <= 2**30, "LIM-1", key)
        return bytes(entry["data"])

    def value(self, name: str, file: int, place: int) -> Json:
        return describe(parse(self.blob(file, f"{name}#value{place}")))

    def stored(self, tensor: Json) -> list[tuple[Box, Any]]:
        """Each box of a tensor that its pieces hold, with its elements as unsigned integers."""
        found: list[tuple[Box, Any]] = []
        numbers = Counter[int]()
        for index, file in self.manifest["placements"][tensor["placement"]]["pieces"]:
            layout, key = self.manifest["layouts"][index], f"{tensor['name']}#{numbers[file]}"  # MAN-11
            entry, dtype, shape = self.entry(file, key), tensor["dtype"], stored_shape(layout)
            numbers[file] += 1
            if dtype == "F4_X2":  # TYPE-4
                dtype, shape = "F4", [*shape[:-1], 2 * prod(shape[-1:])]
            wanted = [dtype, shape, check_layout(layout)]
            need([entry["dtype"], entry["shape"], entry["layout"]] == wanted, "FILE-9", key)
            found += parts(layout, np.frombuffer(entry["data"], f"u{BITS[tensor['dtype']] // 8}"))
        return found

    def fill(self, tensor: Json, layout: Json) -> Json:
        """The hex of the stored elements of any layout of a tensor, or None if that meets a hole."""
        stored = self.stored(tensor)
        if not covers([box for box, _ in stored], held(layout)):
            return None
        result = np.zeros(prod(stored_shape(layout)), f"u{BITS[tensor['dtype']] // 8}")  # LAY-6
        for (wanted, target), (box, source) in product(parts(layout, result), stored):
            for shared in meet(wanted, box):
                cut(target, wanted, shared)[...] = cut(source, box, shared)
        return result.tobytes().hex()

    def shard(self, request: Json) -> Json:
        name = self.manifest["aliases"].get(request["name"], request["name"])
        tensor = next((tensor for tensor in self.manifest["tensors"] if tensor["name"] == name), None)
        need(tensor, "no such tensor", name, "other")
        layout = request.get("layout")
        if layout is None:
            mesh = dict(request["hint"]["mesh"])
            indices = map(int, np.unravel_index(request["place"], [*mesh.values()]))
            layout = shard_at(request["hint"], self.shape(tensor), dict(zip(mesh, indices, strict=True)))
        need(layout["unsharded_shape"] == self.shape(tensor), "a layout for another shape", name, "other")
        data = self.fill(tensor, layout)
        need(data is not None, "COM-14", name, "incomplete")
        return {"shape": stored_shape(layout), "data": data}

    def shape(self, tensor: Json) -> Json:
        return self.manifest["placements"][tensor["placement"]]["shape"]

    def content(self) -> Json:
        m = self.manifest
        result = {key: m[key] for key in ("aliases", "containers", "omitted", "mesh")}
        result |= {"tensors": [], "values": {}, "per_rank": {}, "attachments": {}, "metadata": None}
        for name, file in m["attachments"].items():
            result["attachments"][name] = self.blob(file, f"{name}#file").hex()
        for tensor in m["tensors"]:
            name, shape = tensor["name"], self.shape(tensor)
            data = self.fill(tensor, shard_at({"mesh": [], "rules": []}, shape, {}))  # no rule: the whole
            result["tensors"].append({"name": name, "dtype": tensor["dtype"], "shape": shape, "data": data})
        for name, record in m["values"].items():
            if "per_rank" in record:
                mesh, items = record["per_rank"]["mesh"], record["per_rank"]["items"]
                items = [item and self.value(name, item[0], place) for place, item in enumerate(items)]
                result["per_rank"][name] = {"mesh": mesh, "items": items}
            elif "file" in record:
                result["values"][name] = self.value(name, record["file"], 0)
            else:
                result["values"][name] = describe(record["value"])
        if "metadata" in m:
            result["metadata"] = describe(m["metadata"])
            check(result["metadata"][0], "dict|ordered_dict|counter", "MAN-4")
        return result


def answer(request: Json) -> Json:
    if request["op"] == "roles":
        return {"ok": ["reader"]}
    try:
        need(request["op"] in {"read", "shard"}, "no such request", request["op"], "other")
        checkpoint = Checkpoint(Path(request["path"]))
        return {"ok": checkpoint.content() if request["op"] == "read" else checkpoint.shard(request)}
    except RefusalError as refusal:
        return {"error": refusal.args[0], "message": refusal.args[1]}
    except OSError as error:  # COM-10: a store that does not answer is not damage
        return {"error": "other", "message": str(error)}


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)  # a $int has any size, and is described in decimal
    for line in sys.stdin.buffer:
        print(json.dumps(answer(json.loads(line))), flush=True)
