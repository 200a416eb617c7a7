"""Values as strict JSON, with tags for what JSON lacks. Nothing here can run code from a checkpoint.

A tag is an object with a single key that starts with `$`. torch and numpy are imported only to decode a
value that holds one of their types.
"""

from __future__ import annotations

import base64
import dataclasses
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PurePath
from typing import Any

from shardfmt.errors import DamagedError, TooNewError, UsageError
from shardfmt.format import groups
from shardfmt.format import value_leaves as leaves
from shardfmt.format.dtypes import DType, dtype_named
from shardfmt.format.groups import PerGroup
from shardfmt.format.limits import MAX_INTEGER, MAX_VALUE_DEPTH
from shardfmt.format.progress import TrainingMetadata, record_from
from shardfmt.format.strict_json import Json, brief, count, dumps, expect, field
from shardfmt.format.value_leaves import RawTensor as RawTensor

PROGRESS_TAG = "$progress"

_TOKENS = "consumed_tokens_per_dataset_folder"
_SEQUENCES: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered_dict", Counter: "$counter"}
_KEYED = {tag: kind for kind, tag in (_SEQUENCES | _MAPPINGS).items() if kind is not tuple}
_KEY_TAGS = {"$tuple", "$frozenset", "$complex", *leaves.SCALARS, *leaves.PLAIN, *leaves.TORCH}
_KEY_TAGS -= {"$bytearray", "$ndarray", "$tensor"}


def encode_value(value: Any, name: str = "the value") -> Json:
    try:
        return _encode(value, 0)
    except (UsageError, DamagedError) as error:  # some checks are the decoder's own
        raise UsageError(f"{name} cannot be stored: {error}") from None


def _encode(value: Any, depth: int) -> Json:
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if abs(value) <= MAX_INTEGER else {"$int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is str:
        return _checked_text(value)
    if depth >= MAX_VALUE_DEPTH:
        raise UsageError(f"it is nested more than {MAX_VALUE_DEPTH} deep, or contains itself")
    depth += 1
    if kind is list:
        return [_encode(item, depth) for item in value]
    if kind in (dict, defaultdict) and all(type(key) is str and key[:1] != "$" for key in value):
        return {_checked_text(key): _encode(item, depth) for key, item in value.items()}
    if kind in _MAPPINGS or kind is defaultdict:
        pairs = [[_key(_encode(key, depth)), _encode(item, depth)] for key, item in value.items()]
        return {_MAPPINGS.get(kind, "$dict"): pairs}
    if kind in _SEQUENCES:
        items = [_encode(item, depth) for item in value]
        return {_SEQUENCES[kind]: items if kind is tuple else sorted(map(_key, items), key=dumps)}
    return _encode_object(value, depth)


def _key(tree: Json) -> Json:
    """Refuse what cannot be a key. Python takes a tensor as one, by an identity that no file keeps."""
    tag = next(iter(tree), "") if type(tree) is dict else None
    if type(tree) is list or (tag is not None and tag not in _KEY_TAGS):
        raise DamagedError(f"{brief(tree)} cannot be a key or a member of a set")
    for item in tree[tag] if tag == "$tuple" else ():
        _key(item)
    return tree


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise UsageError(f"the string {brief(text)} is not valid Unicode") from None
    return text


def _encode_object(value: Any, depth: int) -> Json:
    kind = type(value)
    if kind in (bytes, bytearray):
        return {f"${kind.__name__}": _base64(value)}
    if kind is complex:
        return {"$complex": [_encode(value.real, depth), _encode(value.imag, depth)]}
    if kind is deque:
        maxlen = None if value.maxlen is None else count(value.maxlen, "the maxlen of a deque")
        return {"$deque": {"items": [_encode(item, depth) for item in value], "maxlen": maxlen}}
    if isinstance(value, PurePath):
        return {"$path": _checked_text(str(value))}
    if kind is RawTensor:
        return {"$tensor": _array(value.dtype.code, value.dtype.itemsize, value.shape, value.data)}
    if kind is DType:
        return {"$dtype": value.code}
    if kind is PerGroup:
        return {groups.TAG: [{"value": _encode(v, depth), "parameters": _names(p)} for v, p in value.groups]}
    if kind is TrainingMetadata:
        fields = dataclasses.asdict(value)
        _checked_progress(fields)  # it may have changed since it was made
        for stage in fields["data_stages"] or ():
            stage[_TOKENS] = dict(stage.get(_TOKENS, {}))
        return {PROGRESS_TAG: _encode(fields, depth)}
    for module, encode in (("torch", _encode_torch), ("numpy", _encode_numpy)):
        if module in sys.modules and (tree := encode(value, sys.modules[module])) is not None:
            return tree
    raise UsageError(
        f"it holds a {kind.__module__}.{kind.__qualname__}, and nothing is pickled. Convert that to plain "
        "data, or give it state_dict() and load_state_dict()"
    )


def _checked_progress(fields: dict[str, Any]) -> TrainingMetadata:
    progress = record_from(TrainingMetadata, fields)
    stages = progress.data_stages or []
    tokens = [stage.consumed_tokens_per_dataset_folder for stage in stages]
    records = [vars(progress), *map(vars, stages), *tokens]
    if any(type(item) is bool for record in records for item in record.values()):  # to Python, an int
        raise DamagedError("the counts of training progress must be integers, not true or false")
    return progress


def _names(names: list[str]) -> list[str]:
    return [_checked_text(expect(name, str, "a parameter's name")) for name in names]


def _array(dtype: str, itemsize: int, shape: tuple[int, ...], data: bytes) -> Json:
    record = {"dtype": dtype, "shape": list(shape), "data": _base64(data)}
    leaves.array_shape(record, itemsize)
    return record


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _encode_torch(value: Any, torch: Any) -> Json:
    if isinstance(value, torch.dtype):
        return {"$dtype": dtype_named(value).code}
    if isinstance(value, torch.Size):
        return {"$size": list(leaves.TORCH["$size"](list(value)))}
    if isinstance(value, torch.device):
        return {"$device": leaves.TORCH["$device"](str(value))}
    if (
        type(value) not in (torch.Tensor, torch.nn.Parameter)
        or value.layout != torch.strided
        or value.is_meta
    ):
        return None
    dtype = dtype_named(value.dtype)
    flat = torch.empty(value.numel() * dtype.itemsize, dtype=torch.uint8, device="cpu")
    if value.numel():
        flat.view(value.dtype).view(value.shape).copy_(value.detach())
    return _encode_object(RawTensor(dtype, tuple(value.shape), flat.numpy().tobytes()), 0)


def _encode_numpy(value: Any, numpy: Any) -> Json:
    if not (type(value) is numpy.ndarray or isinstance(value, numpy.generic | numpy.dtype)):
        return None
    is_dtype = isinstance(value, numpy.dtype)
    dtype = (value if is_dtype else numpy.asarray(value).dtype).newbyteorder("<")
    if not leaves.NUMPY_DTYPE.fullmatch(dtype.str):
        raise UsageError(f"it holds numpy's dtype {dtype}; only numbers, booleans and strings are stored")
    if is_dtype:
        return {"$numpy_dtype": dtype.str}
    record = _array(dtype.str, dtype.itemsize, value.shape, numpy.asarray(value, dtype).tobytes())
    return {"$ndarray" if type(value) is numpy.ndarray else "$numpy_scalar": record}


def decode_value(tree: Json, *, torch_types: bool = True) -> Any:
    """The Python value. Without `torch_types`, tensors, dtypes, sizes and devices come as plain records."""
    return _Decoder(torch_types).decode(tree, 0)


class _Decoder:
    def __init__(self, torch_types: bool) -> None:
        self._torch_types = torch_types

    def decode(self, tree: Json, depth: int) -> Any:
        kind = type(tree)
        if kind is int and abs(tree) > MAX_INTEGER:
            raise DamagedError(f"the integer {brief(tree)} is too large to go without a tag")
        if kind is not list and kind is not dict:
            return tree
        tags = [key for key in tree if key[:1] == "$"] if kind is dict else []
        if tags and len(tree) > 1:
            raise DamagedError(f"the tag {brief(tags[0])} shares its object with other keys")
        if tags and tags[0] in leaves.SCALARS:
            return leaves.SCALARS[tags[0]](tree[tags[0]])
        if depth >= MAX_VALUE_DEPTH:
            raise DamagedError(f"a value is nested more than {MAX_VALUE_DEPTH} deep")
        if tags:
            return self._tagged(tags[0], tree[tags[0]], depth + 1)
        if kind is list:
            return self._items(tree, depth + 1)
        return {key: self.decode(item, depth + 1) for key, item in tree.items()}

    def _items(self, body: Json, depth: int, length: int | None = None) -> list[Any]:
        if length not in (None, len(expect(body, list, "the body of a tag"))):
            raise DamagedError(f"{brief(body)} must have {length} items")
        return [self.decode(item, depth) for item in body]

    def _tagged(self, tag: str, body: Json, depth: int) -> Any:
        if tag == "$tuple":
            return tuple(self._items(body, depth))
        if tag in _KEYED:
            return self._keyed(tag, expect(body, list, tag), depth)
        if tag == "$complex":
            parts = self._items(body, depth, 2)
            if not all(type(part) is float for part in parts):
                raise DamagedError(f"the parts of a $complex must be floats, not {brief(body)}")
            return complex(*parts)
        if tag == "$deque":
            items, maxlen = self._items(field(body, "items", list), depth), body.get("maxlen")
            return deque(items, None if maxlen is None else count(maxlen, "'maxlen'", least=len(items)))
        if tag == groups.TAG:
            return PerGroup([self._group(group, depth) for group in expect(body, list, tag)])
        if tag == PROGRESS_TAG:
            return self._progress(body, depth)
        if tag in leaves.PLAIN:
            return leaves.PLAIN[tag](body)
        if tag in leaves.TORCH:
            plain = leaves.TORCH[tag](body)
            return leaves.to_torch(plain) if self._torch_types else plain
        raise TooNewError(f"holds a value with the unknown tag {brief(tag)}")

    def _keyed(self, tag: str, body: list[Json], depth: int) -> Any:
        kind = _KEYED[tag]
        if kind in _MAPPINGS:
            items, keys = [self._items(pair, depth, 2) for pair in body], [pair[0] for pair in body]
        else:
            items, keys = self._items(body, depth), body
        for key in keys:
            _key(key)
        try:
            result = kind(dict(items) if kind in _MAPPINGS else items)
        except (TypeError, ValueError):  # numpy answers a comparison with a tuple by an array
            raise DamagedError(f"the keys of a {tag} cannot be told apart") from None
        if len(result) < len(body):
            raise DamagedError(f"a key appears twice in a {tag}")
        return result

    def _progress(self, body: Json, depth: int) -> TrainingMetadata:
        if any(key[:1] == "$" for key in expect(body, dict, PROGRESS_TAG)):
            raise DamagedError(f"the body of a {PROGRESS_TAG} must be a record, not {brief(body)}")
        fields = self.decode(body, depth)
        progress = _checked_progress(fields)
        for stage in fields.get("data_stages") or ():
            if type(stage) is not dict or type(stage.get(_TOKENS, {})) is not dict:
                raise DamagedError(f"the stages of a {PROGRESS_TAG} and their counts must be plain mappings")
        return progress

    def _group(self, record: Json, depth: int) -> tuple[Any, list[str]]:
        names = _names(field(record, "parameters", list))
        if "value" not in record:
            raise DamagedError("a parameter group lacks its value")
        return self.decode(record["value"], depth), names
