"""The format that `torch.save` wrote before torch 1.6, in which many published weights still are.

It is five pickles in a row: a magic number, a version, facts about the machine, the object, and the keys of
its storages. Each storage follows in that order, as a count of elements in eight bytes and then the elements.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardfmt.engine.read.headers import read_range
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, UnsupportedError
from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import damaged, reading_file, short_repr
from shardfmt.interop.torch_save.allow_list import Refused, typed
from shardfmt.interop.torch_save.tensors import FileStorage
from shardfmt.interop.torch_save.unpickler import MAX_PICKLE_BYTES, unpickle_from
from shardfmt.storage import Store

LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # the first pickle's number

_FIRST_READ_BYTES = 1 << 20
_COUNT_BYTES = 8
# Storages of dtypes that we do not read. Their sizes are needed to find those that follow.
_OTHER_ITEMSIZES = {
    "torch.ComplexDoubleStorage": 16,
    "torch.QInt32Storage": 4,
    "torch.QInt8Storage": 1,
    "torch.QUInt8Storage": 1,
    "torch.QUInt4x2Storage": 1,
    "torch.QUInt2x4Storage": 1,
}


class _StorageSize(NamedTuple):
    elements: int
    itemsize: int


class _Preamble(NamedTuple):
    """The pickles at the start of the file."""

    data: bytes
    object_start: int
    storages: dict[str, _StorageSize]
    """In the order in which they follow."""


def read_legacy(
    store: Store, path: str, offset: int, size: int, allowed: Mapping[str, object], threads: int
) -> Any:
    """The object in `size` bytes of a file, from `offset` on.

    Where a storage lies depends on the sizes of all others, so the object's pickle is read twice.
    """
    preamble = _read_preamble(store, path, offset, size, allowed)
    starts = {}
    end = offset + len(preamble.data)
    for key, storage in preamble.storages.items():
        starts[key] = end + _COUNT_BYTES
        end = starts[key] + storage.elements * storage.itemsize
    if end > offset + size:
        raise damaged(store.url(path), f"it is cut short: it has {size} bytes, and needs {end - offset}")

    def check_count(key: str) -> None:
        count = read_range(store, path, starts[key] - _COUNT_BYTES, _COUNT_BYTES)
        if int.from_bytes(count, "little") != preamble.storages[key].elements:
            raise damaged(store.url(path), f"the storage {short_repr(key)} has another size than its record")

    run_all(check_count, list(starts), threads)
    with reading_file(store.url(path)):
        resolve = _resolver(path, lambda key, _: starts[key])
        return unpickle_from(preamble.data, preamble.object_start, allowed, resolve)[0]


def _read_preamble(
    store: Store, path: str, offset: int, size: int, allowed: Mapping[str, object]
) -> _Preamble:
    """Nothing says how long the pickles are, so ever more is read until they end within it."""
    most = min(size, MAX_PICKLE_BYTES)
    length = min(most, _FIRST_READ_BYTES)
    while True:
        data = read_range(store, path, offset, length)
        try:
            with reading_file(store.url(path)):
                return _decode_preamble(path, data, allowed)
        except DamagedError:
            if length == most:
                raise
        length = min(most, 8 * length)


def _decode_preamble(path: str, data: bytes, allowed: Mapping[str, object]) -> _Preamble:
    sizes: dict[str, _StorageSize] = {}

    def note(key: str, size: _StorageSize) -> int:
        known = sizes.setdefault(key, size)
        if known.elements * known.itemsize != size.elements * size.itemsize:
            raise ValueError(f"the storage {short_repr(key)} is given two sizes")
        return 0

    _, position = unpickle_from(data, 0, {}, None)
    _, position = unpickle_from(data, position, {}, None)
    machine, object_start = unpickle_from(data, position, {}, None)
    if type(machine) is dict and machine.get("little_endian") is False:
        raise UnsupportedError(
            "it comes from a big-endian machine; load it with torch.load and save it again"
        )
    _, position = unpickle_from(data, object_start, allowed, _resolver(path, note))
    keys, end = unpickle_from(data, position, {}, None)
    if type(keys) is not list or not all(type(key) is str for key in keys) or sorted(keys) != sorted(sizes):
        raise DamagedError("its list of storages does not fit its tensors")
    return _Preamble(data[:end], object_start, {key: sizes[key] for key in keys})


def _resolver(path: str, start_of: Callable[[str, _StorageSize], int]) -> Callable[[Any], Refused]:
    """What turns a persistent id into a storage, given where each storage starts."""

    def resolve(identity: Any) -> Refused:
        if typed(identity, tuple)[0] == "module":  # the class of a pickled module, with its source code
            return typed(identity[1], Refused)
        _, kind, key, _, elements, view = identity
        if typed(elements, int) < 0:
            raise ValueError("a storage has a negative size")
        if type(kind) is Refused:
            start_of(typed(key, str), _StorageSize(elements, _OTHER_ITEMSIZES[kind.name]))
            return kind
        itemsize = typed(kind, DType).itemsize
        start = start_of(typed(key, str), _StorageSize(elements, itemsize))
        first, count = 0, elements
        if view is not None:  # until torch 0.4, a storage could be a view of another
            _, first, count = typed(view, tuple)
            if not 0 <= typed(first, int) <= first + typed(count, int) <= elements:
                raise ValueError("a view reaches past the end of its storage")
        return FileStorage(dtype=kind, file=path, offset=start + first * itemsize, nbytes=count * itemsize)

    return resolve
