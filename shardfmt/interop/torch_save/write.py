"""Streams a file that `torch.load(weights_only=True)` reads, with no torch.

Python's pickler can only name what it can import, so the few opcodes that torch accepts are written here.
"""

from __future__ import annotations

import math
import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shardfmt.errors import UsageError
from shardfmt.format.dtypes import DType
from shardfmt.format.values import RawTensor
from shardfmt.interop.streamed import StreamedTensor as StreamedTensor
from shardfmt.interop.torch_save.tensors import STORAGE_CLASSES
from shardfmt.interop.torch_save.zip import ZipEntry, zip_chunks
from shardfmt.layout.boxes import row_major
from shardfmt.storage import Buffer
from shardfmt.torch_compat import DICT_METADATA, dict_metadata

MAX_INTEGER_BITS = 255 * 8 - 1  # torch reads LONG1, but not LONG4

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


class Opcodes(NamedTuple):
    """A value that is already pickled, as opcodes that leave one object on the stack."""

    data: bytes


def torch_file_chunks(
    tree: Any, records: Mapping[str, bytes] | None = None, folder: str = "archive"
) -> tuple[int, Iterator[Buffer]]:
    """The exact size and the bytes of a file that holds `tree`. A chunk is valid until the next.

    `records` are further members of the zip, which torch ignores. All lie in `folder`, for which torch
    takes the stem of the file's name.
    """
    pickler = _Pickler()
    data = pickle.PROTO + b"\x02" + pickler.dump(tree) + pickle.STOP
    # With no `.format_version`, torch looks each offset up instead of assuming its own writer's spacing.
    small = {"data.pkl": data, "byteorder": b"little", "version": b"3\n", **(records or {})}
    entries = [_whole(f"{folder}/{name}", content) for name, content in small.items()]
    entries += [ZipEntry(f"{folder}/data/{key}", t.nbytes, t.data) for t, key in pickler.keys.items()]
    return zip_chunks(entries)


def _whole(name: str, content: bytes) -> ZipEntry:
    return ZipEntry(name, len(content), lambda: [content])


def _named(name: str) -> bytes:
    module, _, last = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{last}\n".encode()


def _tuple(parts: Iterable[bytes]) -> bytes:
    return b"".join([pickle.MARK, *parts, pickle.TUPLE])


def _call(name: str, *args: bytes) -> bytes:
    return _named(name) + _tuple(args) + pickle.REDUCE


def _integer(number: int) -> bytes:
    if number.bit_length() < 32:
        return pickle.BININT + struct.pack("<i", number)
    if number.bit_length() > MAX_INTEGER_BITS:
        raise UsageError(f"torch.load cannot read an integer of {number.bit_length()} bits")
    data = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
    return pickle.LONG1 + bytes([len(data)]) + data


class _Pickler:
    """Turns a tree into opcodes, and gives each distinct tensor in it the key of a storage."""

    def __init__(self) -> None:
        self.keys: dict[StreamedTensor, str] = {}

    def dump(self, node: Any) -> bytes:
        kind = type(node)
        if node is None or kind is bool:
            return _CONSTANTS[node]
        if kind is int:
            return _integer(node)
        if kind is float:
            return pickle.BINFLOAT + struct.pack(">d", node)
        if kind is str:
            data: bytes = node.encode(errors="surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        if kind is tuple:
            return _tuple(map(self.dump, node))
        if kind is list:
            return b"".join([pickle.EMPTY_LIST, pickle.MARK, *map(self.dump, node), pickle.APPENDS])
        if kind in (dict, OrderedDict, Counter):
            return self._mapping(node)
        return self._object(node)

    def _mapping(self, node: dict[Any, Any]) -> bytes:
        empty = pickle.EMPTY_DICT if type(node) is dict else _call(f"collections.{type(node).__name__}")
        items = [self.dump(part) for pair in node.items() for part in pair]
        opcodes = [empty, pickle.MARK, *items, pickle.SETITEMS]
        if metadata := dict_metadata(node):
            opcodes += [self.dump({DICT_METADATA: metadata}), pickle.BUILD]
        return b"".join(opcodes)

    def _object(self, node: Any) -> bytes:
        kind = type(node)
        if kind is Opcodes:
            return bytes(node.data)
        if kind is StreamedTensor:
            return self._tensor(node)
        if kind is RawTensor:
            return self._tensor(StreamedTensor(node.dtype, node.shape, [node.data]))
        if kind is DType:
            return _named(f"torch.{node.name}")
        if kind is set:
            return _call("builtins.set", self.dump(sorted(node, key=repr)))
        if kind is bytes:
            return _call("_codecs.encode", self.dump(node.decode("latin1")), self.dump("latin1"))
        if kind is bytearray:
            return _call("builtins.bytearray", self.dump(bytes(node)))
        if kind is complex:
            return _call("builtins.complex", self.dump(node.real), self.dump(node.imag))
        raise UsageError(f"torch.load(weights_only=True) cannot read a {kind.__name__}")

    def _tensor(self, tensor: StreamedTensor) -> bytes:
        key = self.keys.setdefault(tensor, str(len(self.keys)))
        shape = tuple(tensor.shape)
        # The offset, size, strides, `requires_grad` and backward hooks.
        view = list(map(self.dump, (0, shape, row_major(shape), False, OrderedDict())))
        if tensor.dtype in STORAGE_CLASSES:
            storage = self._storage(STORAGE_CLASSES[tensor.dtype], key, math.prod(shape))
            return _call("torch._utils._rebuild_tensor_v2", storage, *view)
        storage = self._storage("storage.UntypedStorage", key, tensor.nbytes)
        return _call("torch._utils._rebuild_tensor_v3", storage, *view, self.dump(tensor.dtype))

    def _storage(self, storage_class: str, key: str, count: int) -> bytes:
        kind = _named(f"torch.{storage_class}")
        parts = [self.dump("storage"), kind, self.dump(key), self.dump("cpu"), self.dump(count)]
        return _tuple(parts) + pickle.BINPERSID
