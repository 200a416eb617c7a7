"""Decodes the tags whose bodies hold no further values: numbers, bytes, arrays and dtypes."""

import base64
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format.dtypes import BY_CODE, DType
from shardfmt.format.layouts import decode_shape
from shardfmt.format.limits import MAX_INTEGER
from shardfmt.format.strict_json import Json, count, expect, field, short_repr
from shardfmt.layout import Shape

NUMPY_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|<c(8|16)|\|S[1-9][0-9]{0,5}|<U[1-9][0-9]{0,5}")
_DEVICE = re.compile(r"[a-z][a-z0-9_]{0,31}(:([1-9]?[0-9]|1[01][0-9]|12[0-7]))?")  # torch's index is a byte


class RawTensor(NamedTuple):
    """A tensor inside a value, for code that has no use for torch."""

    dtype: DType
    shape: Shape
    data: bytes


def _text(pattern: str | re.Pattern[str], body: Json, what: str) -> str:
    if not re.fullmatch(pattern, expect(body, str, what)):
        raise DamagedError(f"{short_repr(body)} is not {what}")
    return str(body)


def _bytes(body: Json) -> bytes:
    try:
        data = base64.b64decode(expect(body, str, "base64 data"), validate=True)
    except ValueError:
        data = None
    if data is None or base64.b64encode(data).decode() != body:  # decoders differ in what else they take
        raise DamagedError(f"{short_repr(body)} is not base64")
    return data


def array_shape(body: Json, itemsize: int) -> Shape:
    shape = decode_shape(body, "shape")
    if math.prod(size or 1 for size in shape) * itemsize > MAX_INTEGER + 1:  # numpy's strides would overflow
        raise DamagedError(f"the shape {shape} is too large for elements of {itemsize} bytes")
    return shape


def _array_data(body: Json, itemsize: int) -> tuple[Shape, bytes]:
    shape, data = array_shape(body, itemsize), _bytes(field(body, "data", str))
    if len(data) != math.prod(shape) * itemsize:
        raise DamagedError(f"an array of shape {shape} has {len(data)} bytes of data")
    return shape, data


def _dtype(body: Json) -> DType:
    if expect(body, str, "a dtype") not in BY_CODE:
        raise TooNewError(f"holds a value with the dtype {short_repr(body)}")
    return BY_CODE[body]


def _raw_tensor(body: Json) -> RawTensor:
    dtype = _dtype(field(body, "dtype", str))
    return RawTensor(dtype, *_array_data(body, dtype.itemsize))


def _numpy_dtype(body: Json) -> Any:
    import numpy

    return numpy.dtype(_text(NUMPY_DTYPE, body, "a numpy dtype"))


def _ndarray(body: Json) -> Any:
    import numpy

    dtype = _numpy_dtype(field(body, "dtype", str))
    shape, data = _array_data(body, dtype.itemsize)
    if dtype.kind == "U" and numpy.frombuffer(data, "<u4").max(initial=0) > sys.maxunicode:
        raise DamagedError("an array of strings holds a number that is no Unicode character")
    return numpy.frombuffer(data, dtype).reshape(shape).copy()


def _numpy_scalar(body: Json) -> Any:
    if field(body, "shape", list):
        raise DamagedError("a $numpy_scalar must have the shape []")
    return _ndarray(body)[()]


def _size(body: Json) -> Shape:
    return tuple([count(size, "a size", least=-MAX_INTEGER) for size in expect(body, list, "a $size")])


def to_torch(plain: RawTensor | DType | Shape | str) -> Any:
    """The tensor, dtype, size or device of torch that a plain record stands for."""
    import torch

    if isinstance(plain, DType):
        return plain.to_torch()
    if isinstance(plain, str):
        try:
            return torch.device(plain)
        except RuntimeError:
            raise TooNewError(
                f"names the device {short_repr(plain)}, which this torch does not know"
            ) from None
    if not isinstance(plain, RawTensor):
        return torch.Size(plain)
    if not plain.data:
        return torch.empty(plain.shape, dtype=plain.dtype.to_torch(), device="cpu")
    flat = torch.frombuffer(bytearray(plain.data), dtype=torch.uint8).clone()
    return flat.view(plain.dtype.to_torch()).view(plain.shape)


# The decoder of each tag's body: for numbers, for what needs no torch, and for what `to_torch` then takes.
SCALARS: dict[str, Callable[[Json], Any]] = {
    "$int": lambda body: int(_text(r"-?0x[0-9a-f]+", body, "a hexadecimal integer"), 16),
    "$float": lambda body: float(_text(r"nan|-?inf", body, "nan, inf or -inf")),
}
PLAIN: dict[str, Callable[[Json], Any]] = {
    "$bytes": _bytes,
    "$bytearray": lambda body: bytearray(_bytes(body)),
    "$path": lambda body: Path(expect(body, str, "a path")),
    "$ndarray": _ndarray,
    "$numpy_scalar": _numpy_scalar,
    "$numpy_dtype": _numpy_dtype,
}
TORCH: dict[str, Callable[[Json], Any]] = {
    "$tensor": _raw_tensor,
    "$dtype": _dtype,
    "$size": _size,
    "$device": lambda body: _text(_DEVICE, body, "a device"),
}
