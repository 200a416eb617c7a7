"""The tar archive that the first releases of torch saved, and in which torchvision's first ResNets still are.

Its members `storages` and `tensors` each start with a pickled count. Every item is then a small pickle
followed by binary fields. The member `pickle` has the object, which refers to storages and tensors by number.
"""

import struct
import tarfile
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any, cast

from shardfmt.errors import DamagedError, UnsupportedError
from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import reading_file
from shardfmt.interop.torch_save.allow_list import Refused, typed
from shardfmt.interop.torch_save.tensors import FileStorage, view_of
from shardfmt.interop.torch_save.unpickler import MAX_PICKLE_BYTES, unpickle, unpickle_from
from shardfmt.interop.torch_save.zip import FileRange
from shardfmt.layout.layout import MAX_DIMS
from shardfmt.storage import Store

TAR_HEAD_BYTES = 262

_MEMBERS = ("sys_info", "storages", "tensors", "pickle")
_ITEM_PICKLE_BYTES = 512  # a number, a device and a class


def is_tar(head: bytes) -> bool:
    return head[257:TAR_HEAD_BYTES] == b"ustar"


class _TarReader:
    """Reads one member of the archive from front to back."""

    def __init__(self, file: FileRange, info: tarfile.TarInfo, allowed: Mapping[str, object]) -> None:
        self._file = file
        self._allowed = allowed
        self.position = info.offset_data
        self.end = info.offset_data + info.size

    def peek(self, most: int) -> bytes:
        return self._file.at(self.position, min(most, self.end - self.position))

    def skip(self, count: int) -> None:
        if not 0 <= count <= self.end - self.position:
            raise DamagedError("an item reaches past the end of its part of the archive")
        self.position += count

    def pickled(self, most: int = _ITEM_PICKLE_BYTES) -> Any:
        item, length = unpickle_from(self.peek(most), 0, self._allowed, None)
        self.skip(length)
        return item

    def numbers(self, layout: str) -> tuple[int, ...]:
        found = struct.unpack(layout, self.peek(struct.calcsize(layout)))
        self.skip(struct.calcsize(layout))
        return found


def read_tar(store: Store, path: str, offset: int, size: int, allowed: Mapping[str, object]) -> Any:
    """The object in `size` bytes of a file, from `offset` on."""
    file = FileRange(store, path, offset, size)
    with reading_file(store.url(path)):
        try:
            with tarfile.open(fileobj=cast(IO[bytes], file), mode="r:") as archive:
                members = {info.name: _TarReader(file, info, allowed) for info in archive}
            if members.keys().isdisjoint(_MEMBERS):
                raise UnsupportedError("it is a tar archive, but not one from torch.save; unpack it first")
            objects = _storages(members["storages"], path, offset)
            objects.update(_tensors(members["tensors"], objects))
            data = members["pickle"].peek(MAX_PICKLE_BYTES)
        except UnsupportedError:
            raise
        except (tarfile.TarError, struct.error, TypeError, ValueError, LookupError, OSError) as error:
            raise DamagedError(f"it is cut short, or its tar archive is broken ({error!r})") from None

        def resolve(identity: Any) -> Any:
            if type(identity) is tuple:  # the class of a pickled module, with its source code
                return typed(identity[0], Refused)
            return objects[int(identity)]

        return unpickle(data, allowed, resolve)


def _storages(member: _TarReader, path: str, offset: int) -> dict[int, Any]:
    storages = {}
    for _ in range(member.pickled()):
        key, _, dtype = member.pickled()
        (elements,) = member.numbers("<q")
        nbytes = elements * typed(dtype, DType).itemsize
        start = offset + member.position
        member.skip(nbytes)
        storages[typed(key, int)] = FileStorage(dtype=dtype, file=path, offset=start, nbytes=nbytes)
    for key, base_key, first, elements in member.pickled(MAX_PICKLE_BYTES):  # views of other storages
        base = storages[base_key]
        skipped, nbytes = typed(first, int) * base.dtype.itemsize, typed(elements, int) * base.dtype.itemsize
        if not 0 <= skipped <= skipped + nbytes <= base.nbytes:
            raise ValueError("a view reaches past the end of its storage")
        storages[typed(key, int)] = replace(base, offset=base.offset + skipped, nbytes=nbytes)
    return storages


def _tensors(member: _TarReader, storages: Mapping[int, Any]) -> dict[int, Any]:
    tensors = {}
    for _ in range(member.pickled()):
        key, storage_key, _ = member.pickled()
        (dims,) = member.numbers("<i4x")
        if not 0 <= dims <= MAX_DIMS:
            raise ValueError(f"a tensor has {dims} dimensions")
        *numbers, first = member.numbers(f"<{2 * dims + 1}q")
        shape, strides = tuple(numbers[:dims]), tuple(numbers[dims:])
        tensors[typed(key, int)] = view_of(storages[storage_key], None, first, shape, strides, None)
    return tensors
