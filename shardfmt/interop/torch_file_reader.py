"""Reads the object in a `torch.save` file, with no torch. Tensors stay where they are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from shardfmt.engine.threads import run_all
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Piece
from shardfmt.format.dtypes import BY_NAME, U8, DType
from shardfmt.format.strict_json import blame, brief
from shardfmt.interop.pickle_types import Maker, Refused, integers, makers, typed
from shardfmt.interop.pickles import MAX_PICKLE_BYTES, unpickle
from shardfmt.interop.torch_file_zip import Archive
from shardfmt.layout import Layout, Shape
from shardfmt.layout.boxes import row_major
from shardfmt.layout.layout import as_shape
from shardfmt.storage import Store

REMOTE_THREADS = 16  # for reads of a few bytes each, where latency is all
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


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. Two that are equal and not empty are one tensor under two names."""

    dtype: DType
    shape: Shape
    strides: Shape | None
    """In elements, or None if it is row-major."""
    file: str
    offset: int
    """Where its first element lies, in bytes from the start of the file."""

    def piece(self, layout: Layout, rank: int | None = None) -> Piece:
        return Piece(layout, self.file, rank, offset=self.offset, strides=self.strides)


@dataclass(frozen=True)
class _Storage(Refused):
    """It is refused by itself, and of use only to a tensor."""

    dtype: DType = U8
    file: str = ""
    offset: int = 0
    nbytes: int = 0


def read_torch_file(store: Store, path: str, offset: int = 0, size: int | None = None) -> Any:
    """What `torch.save` wrote to `path`, or to `size` bytes of it from `offset` on.

    Each tensor is a `StoredTensor` that lies within the file, and each object of a class that is not on the
    allow-list is a `Refused`. A `torch.Size` comes as a tuple, a device as text, and a dtype as a `DType`.
    """
    return read_archive(Archive(store, path, offset, size))


def read_archive(archive: Archive) -> Any:
    _check_kind(archive)
    data = archive.read("data.pkl", MAX_PICKLE_BYTES)
    names = [name for name in archive.records if name.startswith("data/")]
    found = run_all(archive.locate, names, REMOTE_THREADS if archive.store.remote else 1)
    extents = {name.removeprefix("data/"): extent for name, extent in zip(names, found, strict=True)}

    def storage(identity: object) -> Refused:
        tag, kind, key, _, count = typed(identity, tuple)
        if tag != "storage" or typed(key, str) not in extents:
            raise ValueError("it refers to a storage that the file lacks")
        if type(kind) is Refused:
            return kind
        start, nbytes = extents[key]
        if typed(count, int) * typed(kind, DType).itemsize != nbytes:
            raise ValueError(f"the storage {brief(key)} has another size than its record")
        return _Storage("a bare storage", "is not a tensor", kind, archive.path, start, nbytes)

    with blame(archive.url):
        return unpickle(data, _ALLOWED, storage)


def _check_kind(archive: Archive) -> None:
    if "constants.pkl" in archive.records:
        raise UsageError(
            f"{archive.url} is a TorchScript program, not a state dict; save "
            "torch.jit.load(path).state_dict() with torch.save"
        )
    if "data.pkl" not in archive.records:
        raise UsageError(f"{archive.url} is a zip archive, but not one from torch.save: it has no data.pkl")
    if "byteorder" in archive.records and archive.read("byteorder", 64) != b"little":
        raise UsageError(
            f"{archive.url} comes from a big-endian machine; load it with torch.load and save it again"
        )


def _view(storage: object, dtype: object, start: object, size: object, stride: object, flags: object) -> Any:
    for part in (storage, dtype):
        if type(part) is Refused:
            return part
    if flags and any(typed(flags, dict).values()):
        return Refused("a tensor", "is conjugated or negated lazily; save it after resolve_conj or clone")
    home = typed(storage, _Storage)
    element = home.dtype if dtype is None else typed(dtype, DType)
    shape, strides, first = as_shape(integers(size)), integers(stride), typed(start, int)
    if len(strides) != len(shape) or min((first, *strides)) < 0:
        raise ValueError("a tensor's strides or offset are not valid")
    if 0 in shape:
        return StoredTensor(element, shape, None, home.file, home.offset)
    span = 1 + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
    if (first + span) * element.itemsize > home.nbytes:
        raise ValueError(f"a tensor of shape {shape} reaches past the end of its storage")
    if math.prod(shape) > span + _MAX_EXPANDED:
        return Refused("a tensor", "is expanded far beyond its storage; save it after contiguous")
    plain = row_major(shape)  # the stride of a dimension of size 1 means nothing
    strides = tuple([step if n > 1 else usual for n, step, usual in zip(shape, strides, plain, strict=True)])
    offset = home.offset + first * element.itemsize
    return StoredTensor(element, shape, None if strides == plain else strides, home.file, offset)


def _with_attributes(function: object, kind: object, args: object, state: object) -> Any:
    """A subclass may give its data any meaning, so only torch's own two classes pass."""
    for part in (kind, function):
        if type(part) is Refused and part.name not in ("torch.Tensor", "torch.nn.parameter.Parameter"):
            return part
    if not typed(function, Maker).name.startswith("torch._utils._rebuild_tensor"):
        raise TypeError("a tensor is rebuilt by something that makes none")
    return typed(function, Maker).make(*typed(args, tuple))


_ALLOWED: dict[str, object] = {
    **{f"torch.{name}": dtype for dtype, name in STORAGE_CLASSES.items()},
    "torch.storage.UntypedStorage": U8,
    **makers(
        {
            "torch._utils._rebuild_tensor": lambda storage, start, size, stride: _view(
                storage, None, start, size, stride, None
            ),
            "torch._utils._rebuild_tensor_v2": lambda storage, start, size, stride, grad, hooks, flags=None: (
                _view(storage, None, start, size, stride, flags)
            ),
            "torch._utils._rebuild_tensor_v3": (
                lambda storage, start, size, stride, grad, hooks, dtype, flags=None: _view(
                    storage, dtype, start, size, stride, flags
                )
            ),
            "torch._utils._rebuild_parameter": lambda data, grad, hooks: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, grad, hooks, state: data,
            "torch._tensor._rebuild_from_type_v2": _with_attributes,
        }
    ),
}
