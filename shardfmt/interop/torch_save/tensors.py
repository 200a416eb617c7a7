"""Stand-ins for the functions with which torch rebuilds a pickled tensor. They only note where it lies."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from shardfmt.format.catalogue import PieceInfo
from shardfmt.format.dtypes import BY_NAME, U8, DType
from shardfmt.interop.torch_save.allow_list import Maker, Record, Refused, integers, makers, records, typed
from shardfmt.layout import Layout, Shape
from shardfmt.layout.boxes import row_major
from shardfmt.layout.layout import as_shape

_MAX_EXPANDED = 1 << 24  # elements that a view may have beyond those that it spans, as after `expand`

# Newer dtypes have no class of storage, and are saved with an untyped one.
STORAGE_CLASSES = {
    BY_NAME[name]: f"{prefix}Storage"
    for name, prefix in {
        "bool": "Bool",
        "uint8": "Byte",
        "int8": "Char",
        "int16": "Short",
        "int32": "Int",
        "int64": "Long",
        "float16": "Half",
        "bfloat16": "BFloat16",
        "float32": "Float",
        "float64": "Double",
        "complex64": "ComplexFloat",
    }.items()
}

_PARAMETER = "torch.nn.parameter.Parameter"
_PLAIN_CLASSES = ("torch.Tensor", _PARAMETER)
_OLD_CLASSES = [
    f"{module}.{name.removesuffix('Storage')}Tensor"
    for module in ("torch", "torch.cuda")
    for name in STORAGE_CLASSES.values()
]
# Subclasses whose value is exactly that of one inner tensor, and the attribute that holds it.
_WRAPPERS = {"torchao.float8.fsdp_utils.WeightWithDynamicFloat8CastTensor": "_tensor"}


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file. Two that are equal and not empty are one tensor under two names."""

    dtype: DType
    shape: Shape
    strides: Shape | None
    """In elements, or None if it is row-major."""
    file: str
    offset: int
    """Where its first element lies, in bytes from the start of the file."""
    fingerprint: tuple[int, ...] | None = field(default=None, compare=False)
    """Its storage's CRC and size, and its place in that storage. None if the file has no CRCs."""

    def piece(self, layout: Layout, rank: int | None = None) -> PieceInfo:
        """This tensor as the piece of a whole one that `layout` describes."""
        return PieceInfo(layout, self.file, rank, offset=self.offset, strides=self.strides)


@dataclass(frozen=True)
class FileStorage(Refused):
    """The bytes that tensors are views of. It is refused by itself, and of use only to a tensor."""

    name: str = "a bare storage"
    why: str = "is not a tensor"
    dtype: DType = U8
    file: str = ""
    offset: int = 0
    nbytes: int = 0
    crc: int = 0


@dataclass(frozen=True, eq=False)
class Subclassed(Refused):
    """A tensor of a subclass. It is refused, unless a reader knows what its pickled state means."""

    args: Any = None
    state: Any = None
    """Both are unchecked, as the pickle made them."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


def view_of(
    storage: object, dtype: object, start: object, size: object, stride: object, flags: object
) -> Any:
    """The `FileTensor` that is this view of a storage, or a `Refused`. `dtype` None means the storage's."""
    for part in (storage, dtype):
        if type(part) is Refused:
            return part
    if flags and any(typed(flags, dict).values()):
        return Refused("a tensor", "is conjugated or negated lazily; save it after resolve_conj or clone")
    base = typed(storage, FileStorage)
    element = base.dtype if dtype is None else typed(dtype, DType)
    shape, strides, first = as_shape(integers(size)), integers(stride), typed(start, int)
    if len(strides) != len(shape) or min((first, *strides)) < 0:
        raise ValueError("a tensor's strides or offset are not valid")
    if 0 in shape:
        return FileTensor(element, shape, None, base.file, base.offset)
    span = 1 + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
    if (first + span) * element.itemsize > base.nbytes:
        raise ValueError(f"a tensor of shape {shape} reaches past the end of its storage")
    if math.prod(shape) > span + _MAX_EXPANDED:
        return Refused("a tensor", "is expanded far beyond its storage; save it after contiguous")
    offset = base.offset + first * element.itemsize
    fingerprint = (base.crc, base.nbytes, first) if base.crc else None
    return FileTensor(element, shape, _unusual_strides(shape, strides), base.file, offset, fingerprint)


def _unusual_strides(shape: Shape, strides: Shape) -> Shape | None:
    """None for row-major strides. The stride of a dimension of size 1 means nothing."""
    plain = row_major(shape)
    meant = tuple([step if n > 1 else usual for n, step, usual in zip(shape, strides, plain, strict=True)])
    return None if meant == plain else meant


def _tensor_v1(storage: object, start: object, size: object, stride: object) -> Any:
    return view_of(storage, None, start, size, stride, None)


def _tensor_v2(
    storage: object,
    start: object,
    size: object,
    stride: object,
    grad: object,
    hooks: object,
    flags: Any = None,
) -> Any:
    return view_of(storage, None, start, size, stride, flags)


def _tensor_v3(
    storage: object,
    start: object,
    size: object,
    stride: object,
    grad: object,
    hooks: object,
    dtype: object,
    flags: object = None,
) -> Any:
    return view_of(storage, dtype, start, size, stride, flags)


def _parameter(data: object, *settings: object) -> Any:
    return data


def _old_parameter(*args: object) -> Any:
    """torch 0.4 gave a parameter its data as an argument, and earlier releases as the first of its state."""
    return Record(_PARAMETER, args, _finish_old_parameter)


def _finish_old_parameter(record: Record) -> Any:
    data = record.args[0] if record.args else typed(record.state, tuple)[0]
    if type(data) is Record:
        return _finish_old_tensor(data)
    if not isinstance(data, FileTensor | Refused):
        raise TypeError("a parameter holds no tensor")
    return data


def _finish_old_tensor(record: Record) -> Any:
    """Before torch 0.2, a tensor was pickled as an instance of a class such as `torch.FloatTensor`."""
    return _tensor_v1(*typed(record.state, tuple))


def _from_type(function: object, kind: object, args: object, state: object) -> Any:
    """A tensor with attributes, or of a subclass. A subclass may give its data any meaning."""
    if not isinstance(kind, Refused | Maker):
        raise TypeError("a tensor's type is not a class")
    if kind.name in _WRAPPERS and type(state) is dict and _WRAPPERS[kind.name] in state:
        return state[_WRAPPERS[kind.name]]
    if kind.name not in _PLAIN_CLASSES:
        return Subclassed(kind.name, args=args, state=state)
    if type(function) is Refused:
        return function
    if not typed(function, Maker).name.startswith("torch._utils._rebuild_tensor"):
        raise TypeError("a tensor is rebuilt by something that makes none")
    return typed(function, Maker).make(*typed(args, tuple))


TENSOR_NAMES: dict[str, object] = {
    **{f"torch.{name}": dtype for dtype, name in STORAGE_CLASSES.items()},
    **{f"torch.cuda.{name}": dtype for dtype, name in STORAGE_CLASSES.items()},
    "torch.storage.UntypedStorage": U8,
    **records(_OLD_CLASSES, _finish_old_tensor),
    **makers(
        {
            "torch._utils._rebuild_tensor": _tensor_v1,
            "torch._utils._rebuild_tensor_v2": _tensor_v2,
            "torch._utils._rebuild_tensor_v3": _tensor_v3,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
            _PARAMETER: _old_parameter,
            "torch._tensor._rebuild_from_type": _from_type,
            "torch._tensor._rebuild_from_type_v2": _from_type,
        }
    ),
}
"""What the pickle of a `torch.save` file may name, beyond the allow-list for all pickles."""
