"""Values as strict JSON, with tags for what JSON lacks. Nothing here can run code from a checkpoint.

A tag is an object with a single key that starts with `$`. torch and numpy are imported only to decode a
value that holds one of their types.
"""

from __future__ import annotations

import base64
import dataclasses
import math
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from shardfmt.errors import DamagedError, TooNewError, UsageError
from shardfmt.format import groups
from shardfmt.format.dtypes import BY_CODE, DType, dtype_named
from shardfmt.format.groups import PerGroup
from shardfmt.format.layouts import decode_shape
from shardfmt.format.limits import MAX_INTEGER, MAX_VALUE_DEPTH
from shardfmt.format.progress import TrainingMetadata, record_from
from shardfmt.format.strict_json import Json, brief, count, counts, dumps, expect, field
from shardfmt.layout import Shape

PROGRESS_TAG = "$progress"

_SEQUENCES: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered_dict", Counter: "$counter"}
_NUMPY_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|<c(8|16)|\|S[1-9][0-9]{0,5}|<U[1-9][0-9]{0,5}")


class RawTensor(NamedTuple):
    """A tensor inside a value, for code that has no use for torch."""

    dtype: DType
    shape: Shape
    data: bytes


def encode_value(value: Any, name: str = "the value") -> Json:
    try:
        return _encode(value, 0)
    except UsageError as error:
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
        pairs = [[_encode(key, depth), _encode(item, depth)] for key, item in value.items()]
        return {_MAPPINGS.get(kind, "$dict"): pairs}
    if kind in _SEQUENCES:
        items = [_encode(item, depth) for item in value]
        return {_SEQUENCES[kind]: items if kind is tuple else sorted(items, key=dumps)}
    return _encode_object(value, depth)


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
        return {"$deque": {"items": [_encode(item, depth) for item in value], "maxlen": value.maxlen}}
    if isinstance(value, PurePath):
        return {"$path": _checked_text(str(value))}
    if kind is RawTensor:
        return {
            "$tensor": {"dtype": value.dtype.code, "shape": list(value.shape), "data": _base64(value.data)}
        }
    if kind is DType:
        return {"$dtype": value.code}
    if kind is PerGroup:
        return {groups.TAG: [{"value": _encode(v, depth), "parameters": list(p)} for v, p in value.groups]}
    if kind is TrainingMetadata:
        fields = dataclasses.asdict(value)
        record_from(TrainingMetadata, fields)  # it may have changed since it was made
        return {PROGRESS_TAG: _encode(fields, depth)}
    for module, encode in (("torch", _encode_torch), ("numpy", _encode_numpy)):
        if module in sys.modules and (tree := encode(value, sys.modules[module])) is not None:
            return tree
    raise UsageError(
        f"it holds a {kind.__module__}.{kind.__qualname__}, and nothing is pickled. Convert that to plain "
        "data, or give it state_dict() and load_state_dict()"
    )


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _encode_torch(value: Any, torch: Any) -> Json:
    if isinstance(value, torch.dtype):
        return {"$dtype": dtype_named(value).code}
    if isinstance(value, torch.Size):
        return {"$size": list(value)}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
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
    if not _NUMPY_DTYPE.fullmatch(dtype.str):
        raise UsageError(f"it holds numpy's dtype {dtype}; only numbers, booleans and strings are stored")
    if is_dtype:
        return {"$numpy_dtype": dtype.str}
    record = {
        "dtype": dtype.str,
        "shape": list(value.shape),
        "data": _base64(numpy.asarray(value, dtype).tobytes()),
    }
    return {"$ndarray" if type(value) is numpy.ndarray else "$numpy_scalar": record}


def decode_value(tree: Json, *, torch_types: bool = True) -> Any:
    """The Python value. Without `torch_types`, tensors, dtypes, sizes and devices come as plain records."""
    try:
        return _Decoder(torch_types).decode(tree, 0)
    except TypeError as error:
        raise DamagedError(f"a key or a member of a set cannot be one ({error})") from None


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
        if tags and tags[0] in _SCALARS:
            return _SCALARS[tags[0]](tree[tags[0]])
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
        for kind, name in _SEQUENCES.items():
            if tag == name:
                return kind(self._items(body, depth))
        for kind, name in _MAPPINGS.items():
            if tag == name:
                mapping = dict(self._items(pair, depth, 2) for pair in expect(body, list, tag))
                if len(mapping) < len(body):
                    raise DamagedError(f"a key appears twice in a {tag}")
                return kind(mapping)
        if tag == "$complex":
            parts = self._items(body, depth, 2)
            if not all(type(part) in (int, float) for part in parts):
                raise DamagedError(f"the parts of a $complex must be numbers, not {brief(body)}")
            return complex(*parts)
        if tag == "$deque":
            items, maxlen = self._items(field(body, "items", list), depth), body.get("maxlen")
            return deque(items, None if maxlen is None else count(maxlen, "'maxlen'", least=len(items)))
        if tag == groups.TAG:
            return PerGroup([self._group(group, depth) for group in expect(body, list, tag)])
        if tag == PROGRESS_TAG:
            return record_from(TrainingMetadata, self.decode(body, depth))
        if tag in _PLAIN:
            return _PLAIN[tag](body)
        if tag in _TORCH:
            plain = _TORCH[tag](body)
            return _to_torch(plain) if self._torch_types else plain
        raise TooNewError(f"holds a value with the unknown tag {brief(tag)}")

    def _group(self, record: Json, depth: int) -> tuple[Any, list[str]]:
        names = [expect(name, str, "a parameter's name") for name in field(record, "parameters", list)]
        if "value" not in record:
            raise DamagedError("a parameter group lacks its value")
        return self.decode(record["value"], depth), names


def _text(pattern: str | re.Pattern[str], body: Json, what: str) -> str:
    if not re.fullmatch(pattern, expect(body, str, what)):
        raise DamagedError(f"{brief(body)} is not {what}")
    return str(body)


def _bytes(body: Json) -> bytes:
    try:
        return base64.b64decode(expect(body, str, "base64 data"), validate=True)
    except ValueError:
        raise DamagedError(f"{brief(body)} is not base64") from None


def _array_data(body: Json, itemsize: int) -> tuple[Shape, bytes]:
    shape, data = decode_shape(body, "shape"), _bytes(field(body, "data", str))
    if len(data) != math.prod(shape) * itemsize:
        raise DamagedError(f"an array of shape {shape} has {len(data)} bytes of data")
    return shape, data


def _dtype(body: Json) -> DType:
    if expect(body, str, "a dtype") not in BY_CODE:
        raise TooNewError(f"holds a value with the dtype {brief(body)}")
    return BY_CODE[body]


def _raw_tensor(body: Json) -> RawTensor:
    dtype = _dtype(field(body, "dtype", str))
    return RawTensor(dtype, *_array_data(body, dtype.itemsize))


def _numpy_dtype(body: Json) -> Any:
    import numpy

    return numpy.dtype(_text(_NUMPY_DTYPE, body, "a numpy dtype"))


def _ndarray(body: Json) -> Any:
    import numpy

    dtype = _numpy_dtype(field(body, "dtype", str))
    shape, data = _array_data(body, dtype.itemsize)
    if dtype.kind == "U" and numpy.frombuffer(data, "<u4").max(initial=0) > sys.maxunicode:
        raise DamagedError("an array of strings holds a number that is no Unicode character")
    try:
        return numpy.frombuffer(data, dtype).reshape(shape).copy()
    except ValueError:
        raise DamagedError(f"the shape {shape} is too large for an array of {dtype}") from None


def _numpy_scalar(body: Json) -> Any:
    if field(body, "shape", list):
        raise DamagedError("a $numpy_scalar must have the shape []")
    return _ndarray(body)[()]


def _to_torch(plain: RawTensor | DType | Shape | str) -> Any:
    import torch

    if isinstance(plain, DType):
        return plain.to_torch()
    if isinstance(plain, str):
        try:
            return torch.device(plain)
        except RuntimeError:
            raise TooNewError(f"names the device {brief(plain)}, which this torch does not know") from None
    if not isinstance(plain, RawTensor):
        return torch.Size(plain)
    if not plain.data:
        return torch.empty(plain.shape, dtype=plain.dtype.to_torch(), device="cpu")
    flat = torch.frombuffer(bytearray(plain.data), dtype=torch.uint8).clone()
    return flat.view(plain.dtype.to_torch()).view(plain.shape)


_SCALARS: dict[str, Callable[[Json], Any]] = {
    "$int": lambda body: int(_text(r"-?0x[0-9a-f]+", body, "a hexadecimal integer"), 16),
    "$float": lambda body: float(_text(r"nan|-?inf", body, "nan, inf or -inf")),
}
_PLAIN: dict[str, Callable[[Json], Any]] = {
    "$bytes": _bytes,
    "$bytearray": lambda body: bytearray(_bytes(body)),
    "$path": lambda body: Path(expect(body, str, "a path")),
    "$ndarray": _ndarray,
    "$numpy_scalar": _numpy_scalar,
    "$numpy_dtype": _numpy_dtype,
}
_TORCH: dict[str, Callable[[Json], Any]] = {
    "$tensor": _raw_tensor,
    "$dtype": _dtype,
    "$size": lambda body: counts(body, "a size"),
    "$device": lambda body: _text(r"[a-z]{1,32}(:(0|[1-9][0-9]{0,2}))?", body, "a device"),
}
