"""The table that ends a coded data file: for each block, its hashes, its stored length and its method."""

import itertools
import struct
from enum import IntEnum

from shardfmt.errors import DamagedError
from shardfmt.format.data_header import HASH_BYTES

_LENGTH_BYTES = 4
ROW_BYTES = 2 * HASH_BYTES + _LENGTH_BYTES + 1


class Method(IntEnum):
    """How a block is stored."""

    RAW = 0
    PLANES = 1
    """Compressed by itself."""
    SAME = 2
    """Not at all: it equals the base's."""
    DIFFERENCE = 3
    """As each element's difference from the base."""
    SPARSE = 4
    """As the places and differences of the elements that have changed."""

    @property
    def needs_base(self) -> bool:
        return self >= Method.SAME


class CodedTableWriter:
    """Collects a table block by block. It is stored column by column, the plain hashes first."""

    def __init__(self) -> None:
        self._plain_hashes = bytearray()
        self._stored_hashes = bytearray()
        self._lengths = bytearray()
        self._methods = bytearray()

    def add(self, plain_hash: bytes, stored_hash: bytes, length: int, method: Method) -> None:
        self._plain_hashes += plain_hash
        self._stored_hashes += stored_hash
        self._lengths += length.to_bytes(_LENGTH_BYTES, "little")
        self._methods.append(method)

    def encode(self) -> bytes:
        return b"".join([self._plain_hashes, self._stored_hashes, self._lengths, self._methods])


class CodedTable:
    """A decoded table. Blocks are numbered through the whole file.

    Args:
        data_start, data_stop: Where in the file the stored blocks begin and end.
    """

    def __init__(self, table: bytes, data_start: int, data_stop: int) -> None:
        blocks = len(table) // ROW_BYTES
        hashes = blocks * HASH_BYTES
        self.plain_hashes = table[:hashes]
        self._stored_hashes = table[hashes : 2 * hashes]
        lengths = struct.unpack_from(f"<{blocks}I", table, 2 * hashes)
        self.offsets = list(itertools.accumulate(lengths, initial=data_start))
        """Where each block starts in the file, and where the last one ends."""
        self._methods = table[2 * hashes + blocks * _LENGTH_BYTES :]
        if self.offsets[-1] != data_stop:
            raise DamagedError("the lengths in its table do not add up to the size of its data")
        if max(self._methods, default=0) > max(Method):
            raise DamagedError(f"its table names the unknown method {max(self._methods)}")

    def method(self, block: int) -> Method:
        return Method(self._methods[block])

    def stored_hash(self, block: int) -> bytes:
        return self._stored_hashes[block * HASH_BYTES : (block + 1) * HASH_BYTES]

    def check_row(self, block: int, plain_bytes: int, has_base: bool) -> None:
        """Check a block's stored length against its method, before anything of that length is read."""
        method, length = self.method(block), self.offsets[block + 1] - self.offsets[block]
        if method.needs_base and not has_base:
            raise DamagedError("it is a delta, and has no base")
        if method is Method.RAW:
            fits = length == plain_bytes
        elif method is Method.SAME:
            fits = length == 0
        else:
            fits = length <= plain_bytes
        if not fits:
            raise DamagedError(
                f"{length} stored bytes do not fit its method and its {plain_bytes} plain bytes"
            )
