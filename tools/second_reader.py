"""A verifier of shardfmt 1.1, written from spec/ alone, as a model for ports to other languages.

Run as a program, it speaks the reader role of spec/conformance.md. It favours simplicity over speed: it
holds whole files in memory, and compares boxes two by two when it copies them or checks a hint.
"""

import base64
import json
import re
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import accumulate, groupby, pairwise, product
from math import lcm, prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard
from xxhash import xxh3_64

Json = Any
Box = Sequence[Sequence[int]]  # one [start, stop] for each dimension


class RefusalError(Exception):
    """Its arguments are an outcome of the protocol and a message."""


def need(holds: object, rule: str, about: object = "", outcome: str = "damaged") -> None:
    """Refuse the checkpoint by `rule`, unless `holds` is true."""
    if not holds:
        raise RefusalError(outcome, f"{rule}: {about!a:.200}")  # escaped, as NAME-7 asks


# Forms: the tables of the specification, as data.


def fits(x: Json, form: Any) -> bool:
    """Whether `x` has a form, which is one of these:

    a type            a value of exactly that type
    a range           an integer within it
    a string          a string that matches this pattern
    [form]            an array of any number of such items
    (form, form)      an array of just these items
    a dict            a record, as `fits_record` takes it
    a function        a value for which it returns true
    """
    if isinstance(form, dict):
        return type(x) is dict and fits_record(x, form)
    if isinstance(form, list):
        return type(x) is list and all(fits(item, form[0]) for item in x)
    if isinstance(form, tuple):
        return type(x) is list and len(x) == len(form) and all(map(fits, x, form))
    if isinstance(form, range):
        return type(x) is int and x in form  # JSON-4: neither true nor 1.0 is an integer
    if isinstance(form, str):
        return type(x) is str and bool(re.fullmatch(form, x))
    if isinstance(form, type):
        return type(x) is form
    return bool(form(x))


def fits_record(record: dict[str, Json], form: dict[str, Any]) -> bool:
    """A key that ends in `?` is optional, and `*` stands for all members. Others are ignored (JSON-6)."""
    for key, inner in form.items():
        name = key.removesuffix("?")
        if key == "*":
            holds = all(fits(member, inner) for member in record.values())
        elif name in record:
            holds = fits(record[name], inner)
        else:
            holds = key.endswith("?")
        if not holds:
            return False
    return True


def check(x: Json, form: Any, rule: str) -> None:
    need(fits(x, form), rule, x)


def either(*forms: Any) -> Callable[[Json], bool]:
    return lambda x: any(fits(x, form) for form in forms)


def is_shape(x: Json) -> bool:  # LIM-4
    return fits(x, [COUNT]) and len(x) <= 32 and prod(size or 1 for size in x) <= 2**50


def is_mesh(x: Json) -> bool:  # HINT-1, LIM-6
    if not fits(x, [(str, POSITIVE)]):
        return False
    axes = dict(x)
    return len(axes) == len(x) and len(axes) <= 16 and prod(axes.values()) <= 2**20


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
FEATURES = {"partial", "coded", "delta", "shared"}
# For each feature of 1.1, its member of a file record and the form of that.
FILE_MEMBERS = {"coded": ("coded", {"codec": str, "plain_size": COUNT}), "delta": ("base", COUNT),
                "shared": ("shared", bool)}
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
    """Python's JSON parser, made as strict as the JSON rules ask."""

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
        level = [child for parent in level for child in children_of(parent)]
    need(not any(type(x) in {list, dict} for x in level), "LIM-2")
    return value


def children_of(x: Json) -> list[Json]:
    if type(x) is dict:
        return list(x.values())
    return x if type(x) is list else []


# Values (values.md), decoded straight to the descriptions of conformance.md.


def describe(x: Json, room: int = 64) -> Json:
    """The `[kind, body]` of an encoded value, which may be `room` deep."""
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
    """The body of a description. `inner` describes a value within it."""
    if kind in {"list", "tuple", "complex", "set", "frozenset"}:
        body = [inner(item) for item in body]
        if kind in {"set", "frozenset"}:
            need(len({identity(*member) for member in body}) == len(body), "VAL-9", body)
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
    elif kind == "dtype":
        need(body in BITS, "VAL-5", body, "too_new")
    return body


def describe_array(kind: str, dtype: str, shape: list[int], data: bytes) -> Json:
    if kind == "tensor":
        need(dtype in BITS, "VAL-5", dtype, "too_new")
        width = BITS[dtype] // 8
    else:
        width = np.dtype(dtype).itemsize
    need(prod(size or 1 for size in shape) * width <= 2**53, "LIM-4", shape)
    need(len(data) == prod(shape) * width, "VAL-7", shape)
    if dtype.startswith("<U"):
        need((np.frombuffer(data, "<u4") <= 0x10FFFF).all(), "VAL-7", dtype)
    return {"dtype": dtype, "shape": shape, "data": data.hex()}


def identity(kind: str, body: Json) -> Any:
    """Something that is equal for two described keys exactly when VAL-9 calls them equal."""
    if kind == "float":
        return float("nan") if body == "nan" else struct.unpack(">d", bytes.fromhex(body))[0]
    if kind in {"bool", "int"}:
        return int(body)
    if kind == "complex":
        return complex(*(identity(*part) for part in body))
    if kind == "tuple":
        return tuple(identity(*item) for item in body)
    if kind == "frozenset":
        return frozenset(identity(*item) for item in body)
    if kind == "numpy_scalar":
        return body["dtype"], np.frombuffer(bytes.fromhex(body["data"]), body["dtype"]).item()
    check(kind, KEYS, "VAL-8")
    return f"{kind} {body}"


def plain(kind: str, body: Json) -> Json:
    """The JSON that a description stands for. A kind that JSON lacks gives a tuple, which fits no form."""
    if kind == "dict" and all(key[0] == "str" for key, _ in body):
        return {key[1]: plain(*value) for key, value in body}
    if kind == "list":
        return [plain(*item) for item in body]
    if kind == "int":
        return int(body)
    if kind in {"null", "str"}:
        return body
    return kind, body


def describe_progress(body: Json) -> Json:
    """The record with its defaults filled in, once its sums are checked."""

    def filled(record: Json, form: Json, defaults: Json) -> Json:
        check(record, dict, "VAL-6")
        check(defaults | record, form, "VAL-6")
        return {key: (defaults | record)[key] for key in form}

    whole = filled(body, PROGRESS, PROGRESS_DEFAULTS)
    stages = [filled(stage, STAGE, STAGE_DEFAULTS) for stage in whole["data_stages"] or []]
    if stages:
        whole["data_stages"] = stages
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


def intersection(one: Box, other: Box) -> list[Box]:
    """The box that two boxes share, in a list that is empty if there is none."""
    box = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True)]
    return [box] if all(start < stop for start, stop in box) else []


def moved(box: Box, source: Box, target: Box) -> Box:
    """Where `box`, a part of `source`, lies once `source` is moved onto `target`."""
    shifts = [new[0] - old[0] for old, new in zip(source, target, strict=True)]
    return [(start + shift, stop + shift) for (start, stop), shift in zip(box, shifts, strict=True)]


def overlap(boxes: Sequence[Box]) -> bool:
    """Whether any two boxes share an element. It sweeps dimension 0, and recurses into each slab (LIM-10)."""
    if len(boxes) < 2:
        return False
    if not boxes[0]:  # no dimension is left that could keep them apart
        return True
    slab: list[Box] = []
    for start, starting in groupby(sorted(boxes, key=lambda box: box[0][0]), lambda box: box[0][0]):
        slab = [box for box in slab if box[0][1] > start] + list(starting)
        if overlap([box[1:] for box in slab]):
            return True
    return False


def windows(shape: list[int], start: int, stop: int) -> Iterator[Box]:
    """Cut a row-major range of a tensor into boxes that are each contiguous, in order."""
    while start < stop:
        box = largest_box_at(shape, start, stop)
        yield box
        start += volume([box])


def largest_box_at(shape: list[int], start: int, stop: int) -> Box:
    """The largest contiguous box that begins at the element `start`, and does not pass `stop`."""
    box = []
    for dim, size in enumerate(shape):
        inner = shape[dim + 1 :]
        stride = prod(inner)
        index = start // stride % size
        rows = min(size - index, (stop - start) // stride)
        if start % stride == 0 and rows:
            return [*box, (index, index + rows), *((0, each) for each in inner)]
        box.append((index, index + 1))
    return box


def stored_shape(layout: Json) -> Json:
    return sizes([layout["flat_range"]]) if "flat_range" in layout else layout["local_shape"]


def parts(layout: Json, stored: Any = None) -> Iterator[tuple[Box, Any]]:
    """Each global box that a layout holds. Given its stored elements, each comes with a view of them."""
    shape, offset = layout["local_shape"], 0
    for window in windows(shape, *layout.get("flat_range", (0, prod(shape)))):
        end = offset + volume([window])
        for pair in layout["pairs"]:
            for box in intersection(pair["local"], window):
                view = None
                if stored is not None:
                    view = cut(stored[offset:end].reshape(sizes(window)), window, box)
                yield moved(box, pair["local"], pair["global"]), view
        offset = end


def cut(array: Any, frame: Box, box: Box) -> Any:
    """The view of `box` in an array that holds the box `frame`."""
    return array[..., *(slice(a - zero, b - zero) for (a, b), (zero, _) in zip(box, frame, strict=True))]


def global_boxes(layout: Json) -> list[Box]:
    return [box for box, _ in parts(layout)]


def covers(outer: list[Box], inner: list[Box]) -> bool:
    """Whether the boxes `outer`, which do not overlap, hold every element of the boxes `inner`."""
    for box in inner:
        shared = [common for other in outer for common in intersection(box, other)]
        if volume(shared) != volume([box]):
            return False
    return True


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
    """The range of `total` items that rank `i` of `n` gets."""
    if balanced:
        each, extra = divmod(total, n)
        return i * each + min(i, extra), (i + 1) * each + min(i + 1, extra)
    each = (total + n - 1) // n
    return min(i * each, total), min((i + 1) * each, total)


def located(runs: list[range]) -> Iterator[tuple[int, range]]:
    """Each run, with the position in the list at which it starts."""
    return zip(accumulate(map(len, runs), initial=0), runs, strict=False)


def take(runs: list[range], start: int, stop: int) -> list[range]:
    """Positions `start` to `stop` of the list."""
    parts = [run[max(start - at, 0) : max(stop - at, 0)] for at, run in located(runs)]
    return [part for part in parts if part]


def option_of_chunk(rule: Json, key: str, chunk: int) -> Json:
    """An option is given once for all chunks, or as an array with an item for each."""
    option = rule.get(key)
    return option[chunk] if type(option) is list else option


def split(runs: list[range], rule: Json, n: int, i: int) -> list[range]:
    """What rank `i` of `n` keeps of a dimension's list."""
    length, balanced = sum(map(len, runs)), rule.get("balanced", False)
    chunks, result, at = rule.get("chunks", [length]), [], 0
    need(sum(chunks) == length, "HINT-6", rule, "other")
    for k, size in enumerate(chunks):
        unit, repeat = option_of_chunk(rule, "unit", k), option_of_chunk(rule, "repeat", k)
        items, step = take(runs, at, at + size), unit or 1
        at += size
        need(size % step == 0, "HINT-6", rule, "other")
        units = size // step
        if repeat and 0 < units < n and n % units == 0:
            start, stop = i // (n // units), i // (n // units) + 1
        else:
            multiple = n * lcm(rule["pad_to"], step) if "pad_to" in rule else 1
            padding = (multiple - size % multiple) % multiple
            items, units = [*items, range(-padding, 0)], (size + padding) // step
            need(not unit or units % n == 0 or balanced, "HINT-6", rule, "other")
            start, stop = share(units, n, i, balanced)
        result += take(items, start * step, stop * step)
    return result


def shard_at(hint: Json, shape: list[int], place: dict[str, int]) -> Json:
    """The layout that a hint gives at a place, which has an index for each axis (HINT-6)."""
    mesh = dict(hint["mesh"])
    lists = [[range(size)] if size else [] for size in shape]
    for rule in (rule for rule in hint["rules"] if rule["type"] == "split"):
        lists[rule["dim"]] = split(lists[rule["dim"]], rule, mesh[rule["axis"]], place[rule["axis"]])
    local = [sum(map(len, runs)) for runs in lists]
    need(is_shape(local), "HINT-6", local, "other")
    layout: Json = {"unsharded_shape": shape, "local_shape": local, "pairs": []}
    without_padding = [[(at, run) for at, run in located(runs) if run.start >= 0] for runs in lists]
    for runs in product(*without_padding):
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
    for rule in rules:
        known_members = {key.removesuffix("?") for key in RULES.get(rule["type"], ())}
        if not rule.keys() <= known_members:
            return 0
    for rule in rules:
        check(rule, RULES[rule["type"]], "HINT-2")
        count = len(rule.get("chunks", [0]))
        need(count and all(len(x) == count for x in rule.values() if type(x) is list), "HINT-2", rule)
    axes, types = [rule["axis"] for rule in rules], [rule["type"] for rule in rules]
    need(set(axes) <= mesh.keys() and len(set(axes)) == len(axes), "HINT-4", hint)
    need(("flat", "split") not in pairwise(types), "HINT-4", hint)
    chunks = prod(len(rule.get("chunks", [0])) for rule in rules)
    need(chunks <= 2**16 and prod(rule.get("pad_to", 1) for rule in rules) <= 2**20, "LIM-8", hint)
    return chunks * int(prod(mesh[axis] for axis in axes))


def check_hint_holds(hint: Json, shape: list[int], pieces: list[list[Box]]) -> None:
    """Each piece must lie within a shard that the hint gives at some place."""
    need(all(-len(shape) <= x["dim"] < len(shape) for x in hint["rules"] if "dim" in x), "HINT-5", hint)
    axes = [rule["axis"] for rule in hint["rules"]]
    left = [piece for piece in pieces if piece]
    for indices in product(*(range(dict(hint["mesh"])[axis]) for axis in axes)):  # other axes change nothing
        if not left:
            break
        with suppress(RefusalError):  # a place where the hint fails has no shard
            shard = global_boxes(shard_at(hint, shape, dict(zip(axes, indices, strict=True))))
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
    manifest = ABSENT | parse(text)
    check(manifest.get("format"), "shardfmt", "MAN-3")
    check(manifest.get("version"), r"[1-9][0-9]{0,8}\.(0|[1-9][0-9]{0,8})", "VER-2")
    need(manifest["version"].startswith("1."), "VER-3", manifest["version"], "too_new")
    check(features := manifest.get("required_features"), list, "MAN-4")
    unknown = [name for name in features if type(name) is str and name not in FEATURES]
    need(not unknown, "VER-4", unknown, "too_new")
    for key, form in MANIFEST.items():
        need(fits(manifest, {key: form}), "MAN-4", key)
    need(manifest["blocks"]["algorithm"] == "xxh3-64", "MAN-7", manifest["blocks"], "too_new")
    need(manifest["blocks"]["size"] in {2**n for n in range(10, 27)}, "MAN-6", manifest["blocks"])
    need(manifest["dtypes"].keys() <= BITS.keys(), "TYPE-1", manifest["dtypes"], "too_new")
    need(manifest["dtypes"].items() <= BITS.items(), "TYPE-2", manifest["dtypes"])
    need({tensor["dtype"] for tensor in manifest["tensors"]} <= manifest["dtypes"].keys(), "TYPE-3")
    paths = [file["path"] for file in manifest["files"]]
    check(paths, [f"(?=.{{1,1024}}$){PART}(/{PART})*"], "MAN-8")
    need(len({*paths, "manifest.json"}) == len(paths) + 1, "MAN-9", paths)
    check(
        [tensor["placement"] for tensor in manifest["tensors"]], [range(len(manifest["placements"]))], "MAN-5"
    )
    check([*manifest["attachments"].values()], [range(len(manifest["files"]))], "MAN-5")
    check_file_features(manifest)
    check_names(manifest)
    check_placements(manifest)
    check_value_records(manifest)
    return manifest


def check_file_features(manifest: Json) -> None:
    """Check the members that 1.1 adds to file records, and remove those whose feature is not listed."""
    for feature, (member, form) in FILE_MEMBERS.items():
        for file in manifest["files"]:
            if feature not in manifest["required_features"]:
                file.pop(member, None)  # COD-1
            elif member in file:
                check(file[member], form, "MAN-4")
    if "coded" in manifest["required_features"]:
        need(manifest["blocks"]["size"] <= 2**20, "COD-3", manifest["blocks"])
    for file in manifest["files"]:
        if "coded" in file:
            need(file["coded"]["codec"] == "planes-zstd", "COD-2", file["coded"], "too_new")
        if "base" in file:
            need(
                "coded" in file and "base" not in pick(manifest["files"], file["base"]),
                "COD-12",
                file["path"],
            )
        if file.get("shared"):
            need(file["path"].startswith("shared/"), "COD-14", file["path"])


def check_names(manifest: Json) -> None:
    tensors = [tensor["name"] for tensor in manifest["tensors"]]
    leaves = [*tensors, *manifest["aliases"], *manifest["values"]]
    for name in [*leaves, *manifest["attachments"], *manifest["omitted"]]:
        need(len(name.encode()) <= 4096 and name.count("/") < 64, "LIM-3", name)
        need(not re.search("%(?!25|2F)", name), "NAME-1", name)
    children: dict[str, set[str]] = {}
    for name in leaves:
        keys = name.split("/")
        for depth in range(1, len(keys)):
            children.setdefault("/".join(keys[:depth]), set()).add(keys[depth])
    need(len(set(leaves)) == len(leaves), "NAME-2")
    need(not children.keys() & leaves, "NAME-3", children.keys() & leaves)
    need(set(manifest["aliases"].values()) <= set(tensors), "NAME-4", manifest["aliases"])
    for name, kind in manifest["containers"].items():
        need(name in children, "NAME-5", name)
        sign = "-?" if kind == "int_keys" else ""
        check([*children[name]], ["0|" + sign + "[1-9][0-9]{0,18}"], "NAME-6")


def check_value_records(manifest: Json) -> None:
    per_rank_weight = 0
    for name, record in manifest["values"].items():
        need(len(record.keys() & {"value", "file", "per_rank"}) == 1, "VAL-1", name)
        if "file" in record:
            pick(manifest["files"], record["file"])
        elif "per_rank" in record:
            mesh, items = record["per_rank"]["mesh"], record["per_rank"]["items"]
            need(len(items) == prod(dict(mesh).values()), "VAL-2", name)
            for file, _ in filter(None, items):
                pick(manifest["files"], file)
            per_rank_weight += len(name.encode()) * len(items)
    need(per_rank_weight <= 2**27, "LIM-9")


def check_placements(manifest: Json) -> None:
    layouts = [
        [pick(manifest["layouts"], layout) for layout, _ in p["pieces"]] for p in manifest["placements"]
    ]
    weights = [sum(len(layout["pairs"]) for layout in pieces) for pieces in layouts]
    need(sum(weights) <= 2**22 and all(len(pieces) <= 2**20 for pieces in layouts), "LIM-5")
    for layout in manifest["layouts"]:
        check_layout(layout)
    for placement, pieces in zip(manifest["placements"], layouts, strict=True):
        need(all(file < len(manifest["files"]) for _, file in placement["pieces"]), "MAN-5", placement)
        need(all(layout["unsharded_shape"] == placement["shape"] for layout in pieces), "LAY-7", placement)
        boxes = [box for layout in pieces for box in global_boxes(layout)]
        need(not overlap(boxes), "LAY-8", placement)
        need(volume(boxes) == prod(placement["shape"]) or "partial" in manifest["required_features"], "LAY-9")
    hints = [hint_weight(hint) for hint in manifest["hints"]]
    used = set()  # pairs of a hint and a placement. A hint that is ignored has no weight
    for tensor in manifest["tensors"]:
        if "hint" in tensor and pick(hints, tensor["hint"]):
            used.add((tensor["hint"], tensor["placement"]))
    need(sum(max(hints[hint], weights[p]) for hint, p in used) <= 2**22, "LIM-8")
    for hint, p in used:
        check_hint_holds(
            manifest["hints"][hint], manifest["placements"][p]["shape"], [global_boxes(x) for x in layouts[p]]
        )


# Data files (data-files.md).


def read_stored(folder: Path, file: Json) -> bytes:
    """The bytes of a file as they are stored, with its header and its table checked."""
    if file.get("shared"):  # COD-14
        folder = folder.parent
    path = folder / file["path"]
    need(path.is_file() and path.stat().st_size == file["size"], "FILE-1", file["path"])
    raw = path.read_bytes()
    need(file["header_size"] + file["table_size"] <= len(raw), "FILE-12 or COD-6", file["path"])
    header, table = raw[: file["header_size"]], raw[len(raw) - file["table_size"] :]
    need(xxh3_64(header).hexdigest() == file["header_hash"], "FILE-2", file["path"])
    need(xxh3_64(table).hexdigest() == file["table_hash"], "FILE-3", file["path"])
    return raw


def read_header(head: bytes, size: int, table_size: int) -> dict[str, Json]:
    """The entries of a plain file of `size` bytes, in data order and without the table.

    Each has its `layout`, which is None unless it is a piece, and its number of `bytes`.
    """
    need(int.from_bytes(head[:8], "little") + 8 == len(head) and head[8:9] == b"{", "FILE-4")
    header = parse(head[8:])
    check(header, {"__metadata__": {"*": str, "shardfmt": str}}, "FILE-7")
    own = parse(header.pop("__metadata__")["shardfmt"].encode())
    check(own, {"version": str, "layouts": [LAYOUT], "pieces": dict}, "FILE-7")
    layouts = [check_layout(layout) for layout in own["layouts"]]
    check(own["pieces"], {"*": range(len(layouts))}, "FILE-7")
    need(own["pieces"].keys() <= header.keys() - {"__checksums__"}, "FILE-7", own["pieces"])
    for key, entry in header.items():
        need(fits(entry, ENTRY), "FILE-5 or TYPE-4", key)

    entries = dict(sorted(header.items(), key=lambda item: item[1]["data_offsets"]))
    end = 0
    for key, entry in entries.items():
        start, stop = entry["data_offsets"]
        if entry["dtype"] == "F4":
            need(entry["shape"] and entry["shape"][-1] % 2 == 0, "TYPE-4", key)
        need((stop - start) * 8 == prod(entry["shape"]) * ENTRY_BITS[entry["dtype"]], "FILE-5", key)
        need(start == end, "FILE-6", key)
        entry["bytes"], end = stop - start, stop
        entry["layout"] = layouts[own["pieces"][key]] if key in own["pieces"] else None
    need(len(head) + end == size, "FILE-6", "the entries do not end where the file does")
    table = entries.pop("__checksums__", {})
    need([table.get(key) for key in ENTRY] == ["U8", [table_size], [end - table_size, end]], "FILE-12")
    return entries


def read_plain_file(raw: bytes, file: Json, block: int) -> dict[str, Json]:
    """The entries of a file that is not coded, each with its checked `data`."""
    head = file["header_size"]
    entries = read_header(raw[:head], file["size"], file["table_size"])
    hashes = []
    for entry in entries.values():
        start, stop = entry["data_offsets"]
        data = entry["data"] = raw[head + start : head + stop]
        hashes += [xxh3_64(data[at : at + block]).digest() for at in range(0, len(data), block)]
    need(b"".join(hashes) == raw[len(raw) - file["table_size"] :], "FILE-13 or FILE-14", file["path"])
    return entries


# Coded files (coded-files.md).

RAW, PLANES, SAME, DIFFERENCE, SPARSE = range(5)


class StoredBlock(NamedTuple):
    """A row of the coded table, with the block's stored bytes."""

    plain_hash: bytes
    method: int
    stored: bytes


def read_coded_table(raw: bytes, file: Json) -> list[StoredBlock]:
    count, remainder = divmod(file["table_size"], 21)
    need(remainder == 0, "COD-4", file["path"])
    table_start = len(raw) - file["table_size"]
    table = BytesIO(raw[table_start:])
    plain_hashes = [table.read(8) for _ in range(count)]
    stored_hashes = [table.read(8) for _ in range(count)]
    lengths = [read_u32(table) for _ in range(count)]
    methods = table.read()
    need(file["header_size"] + sum(lengths) == table_start, "COD-6", file["path"])
    need(all(method <= SPARSE for method in methods), "COD-6", file["path"])

    body, blocks = BytesIO(raw[file["header_size"] : table_start]), []
    for plain_hash, stored_hash, length, method in zip(
        plain_hashes, stored_hashes, lengths, methods, strict=True
    ):
        stored = body.read(length)
        need(xxh3_64(stored).digest() == stored_hash, "COD-7", "the stored bytes")
        blocks.append(StoredBlock(plain_hash, method, stored))
    return blocks


def read_coded_file(raw: bytes, file: Json, block: int, base: dict[str, Json]) -> dict[str, Json]:
    """The entries of a coded file, each with its checked `data`. `base` has the entries of its base."""
    blocks = read_coded_table(raw, file)
    entries = read_header(raw[: file["header_size"]], file["coded"]["plain_size"], 8 * len(blocks))  # COD-5
    starts = {key: range(0, entry["bytes"], block) for key, entry in entries.items()}
    need(sum(map(len, starts.values())) == len(blocks), "FILE-13", file["path"])
    remaining = iter(blocks)
    for key, entry in entries.items():
        width = max(ENTRY_BITS[entry["dtype"]] // 8, 1)
        other = base.get(key)
        has_base = other is not None and (other["dtype"], other["bytes"]) == (entry["dtype"], entry["bytes"])
        decoded = []
        for start in starts[key]:
            stored, size = next(remaining), min(block, entry["bytes"] - start)
            need(has_base or stored.method in {RAW, PLANES}, "COD-13", key)
            old = other["data"][start : start + size] if has_base else b""
            decoded.append(decode_block(stored, size, width, old))
            need(xxh3_64(decoded[-1]).digest() == stored.plain_hash, "COD-7", key)
        entry["data"] = b"".join(decoded)
    return entries


def decode_block(block: StoredBlock, size: int, width: int, base: bytes) -> bytes:
    """The `size` plain bytes of a block whose elements have `width` bytes."""
    if block.method == RAW:
        need(len(block.stored) == size, "COD-8", "a raw block")
        return block.stored
    if block.method == SAME:
        need(not block.stored, "COD-8", "a same block")
        return base
    need(len(block.stored) <= size, "COD-8", "a coded block")

    stream, count = BytesIO(block.stored), size // width
    old = np.frombuffer(base, f"<u{width}")
    if block.method == PLANES:
        elements = read_planes(stream, count, width)
    elif block.method == DIFFERENCE:
        elements = old + differences(read_planes(stream, count, width))
    else:
        listed = read_u32(stream)
        need(1 <= listed <= count, "COD-11", listed)
        gaps = read_planes(stream, listed, 4).astype("int64")  # their sum may pass 32 bits
        indices = np.cumsum(gaps + 1) - 1
        need(indices[-1] < count, "COD-11", indices[-1])
        elements = old.copy()
        elements[indices] += differences(read_planes(stream, listed, width))
    need(not stream.read(), "COD-9", "bytes are left over")
    return elements.tobytes()


def differences(integers: Any) -> Any:
    """What the integers stand for. numpy's unsigned arithmetic wraps around, as that of the format does."""
    halves = integers // 2
    return np.where(integers % 2 == 0, halves, ~halves)  # for an odd z, -(z + 1) / 2 is ~(z // 2)


def read_exactly(stream: BytesIO, length: int) -> bytes:
    data = stream.read(length)
    need(len(data) == length, "COD-9", "bytes are missing")
    return data


def read_u32(stream: BytesIO) -> int:
    return int.from_bytes(read_exactly(stream, 4), "little")


def read_planes(stream: BytesIO, count: int, width: int) -> Any:
    """`count` unsigned integers of `width` bytes."""
    planes = []
    for _ in range(width):
        length = read_u32(stream)
        need(length <= count, "COD-10", "a part is longer than its plane")
        data = read_exactly(stream, length)
        planes.append(np.frombuffer(data if length == count else decompress(data, count), "u1"))
    return np.stack(planes, axis=1).view(f"<u{width}").reshape(count)


def decompress(frame: bytes, size: int) -> bytes:
    """The content of exactly one Zstandard frame, which must state `size`."""
    need(frame.startswith(zstandard.FRAME_HEADER), "COD-10", "no frame, or a skippable one")
    try:
        header = zstandard.get_frame_parameters(frame)
        need(header.content_size == size and header.dict_id == 0, "COD-10", "the frame's header")
        # This call allocates the stated size, and fails if the frame holds more or less.
        return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise RefusalError("damaged", f"COD-10: {error}") from error


# A whole checkpoint, and the protocol (conformance.md).


def read_files(folder: Path, manifest: Json) -> list[dict[str, Json]]:
    """The entries of each file of the manifest."""
    block, found = manifest["blocks"]["size"], {}
    # Bases come first. They have no base themselves.
    for index, file in sorted(enumerate(manifest["files"]), key=lambda item: "base" in item[1]):
        raw = read_stored(folder, file)
        if "coded" in file:
            base = found[file["base"]] if "base" in file else {}
            found[index] = read_coded_file(raw, file, block, base)
        else:
            found[index] = read_plain_file(raw, file, block)
    return [found[index] for index in range(len(found))]


class Checkpoint:
    """A checked manifest, and the checked entries of all its files."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder / "manifest.json")
        self.files = read_files(folder, self.manifest)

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
        if not covers([box for box, _ in stored], global_boxes(layout)):
            return None
        result = np.zeros(prod(stored_shape(layout)), f"u{BITS[tensor['dtype']] // 8}")  # LAY-6
        for (wanted, target), (box, source) in product(parts(layout, result), stored):
            for shared in intersection(wanted, box):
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
        manifest = self.manifest
        result = {key: manifest[key] for key in ("aliases", "containers", "omitted", "mesh")}
        result |= {"tensors": [], "values": {}, "per_rank": {}, "attachments": {}, "metadata": None}
        for name, file in manifest["attachments"].items():
            result["attachments"][name] = self.blob(file, f"{name}#file").hex()
        for tensor in manifest["tensors"]:
            name, shape = tensor["name"], self.shape(tensor)
            data = self.fill(tensor, shard_at({"mesh": [], "rules": []}, shape, {}))  # no rule: the whole
            result["tensors"].append({"name": name, "dtype": tensor["dtype"], "shape": shape, "data": data})
        for name, record in manifest["values"].items():
            if "per_rank" in record:
                mesh, items = record["per_rank"]["mesh"], record["per_rank"]["items"]
                items = [item and self.value(name, item[0], place) for place, item in enumerate(items)]
                result["per_rank"][name] = {"mesh": mesh, "items": items}
            elif "file" in record:
                result["values"][name] = self.value(name, record["file"], 0)
            else:
                result["values"][name] = describe(record["value"])
        if "metadata" in manifest:
            result["metadata"] = describe(manifest["metadata"])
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
