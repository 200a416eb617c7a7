"""Where the bytes of an entry lie, and what a wanted tensor takes from them."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from shardfmt.engine.read.blocks import BlockRead
from shardfmt.errors import DamagedError
from shardfmt.format.coded_table import CodedTable
from shardfmt.format.data_header import HASH_BYTES
from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import damaged, short_repr
from shardfmt.storage import Store


class Coding(NamedTuple):
    """How the blocks of an entry in a coded file are stored."""

    table: CodedTable
    first_block: int
    """The number of the entry's first block in that table."""
    itemsize: int
    base: Extent | None
    """The entry that its deltas apply to."""


class Extent(msgspec.Struct, gc=False):
    """Where the bytes of one entry lie, and how they are checked."""

    store: Store
    file: str
    key: str
    """The entry's name, for messages."""
    offset: int
    nbytes: int
    """Its plain size, also where it is coded."""
    itemsize: int
    block_size: int
    hashes: bytes | None = None
    """The hash of each block's plain bytes, if the format has checksums."""
    rounds_to: DType | None = None
    """The dtype that the reader wants, where the file has only a float32 master of the tensor."""
    coding: Coding | None = None

    def block_bytes(self, block: int) -> int:
        """The plain size of a block. The last may be short."""
        return min(self.block_size, self.nbytes - block * self.block_size)

    def block_hash(self, block: int) -> bytes:
        return (self.hashes or b"")[block * HASH_BYTES : (block + 1) * HASH_BYTES]

    def damaged_block(self, block: int, fault: str = "does not match its checksum") -> DamagedError:
        return damaged(self.store.url(self.file), f"block {block} of {short_repr(self.key)} {fault}")


class EntryRead(msgspec.Struct, gc=False):
    """What one wanted tensor, whose bytes are `target`, takes from one entry."""

    extent: Extent
    blocks: list[BlockRead]
    target: memoryview
    delta: Extent | None = None
    """If `extent` is a base: the entry whose deltas turn its blocks into the wanted ones."""
