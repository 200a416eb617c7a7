"""What a data file adds to safetensors: the keys of its entries, their layouts and the table of hashes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardfmt.errors import DamagedError, UsageError
from shardfmt.format import safetensors
from shardfmt.format.dtypes import F4_X2, U8, DType
from shardfmt.format.layouts import decode_layout, encode_layout
from shardfmt.format.limits import MAX_BLOB_BYTES, MAX_TABLE_BYTES
from shardfmt.format.safetensors import Span
from shardfmt.format.strict_json import brief, dumps, field, loads, pick
from shardfmt.format.versions import FORMAT, VERSION
from shardfmt.layout import Layout, Shape

TABLE = "__checksums__"
HASH_BYTES = 8


def piece_key(name: str, part: int) -> str:
    return f"{name}#{part}"


def value_key(name: str, place: int) -> str:
    return f"{name}#value{place}"


def attachment_key(name: str) -> str:
    return f"{name}#file"


class EntryInfo(NamedTuple):
    """An entry to be written. One without a layout is a value or an attached file."""

    key: str
    dtype: DType
    shape: Shape
    layout: Layout | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def encode_data_header(entries: Sequence[EntryInfo], block_size: int) -> tuple[bytes, int]:
    """The header of a data file, and the size of the table that must end it."""
    layouts: dict[Layout, int] = {}
    pieces = {
        entry.key: layouts.setdefault(entry.layout, len(layouts))
        for entry in entries
        if entry.layout is not None
    }
    described = {
        "version": VERSION,
        "layouts": [encode_layout(layout) for layout in layouts],
        "pieces": pieces,
    }
    table_size = HASH_BYTES * sum(-(-entry.nbytes // block_size) for entry in entries)
    if table_size > MAX_TABLE_BYTES:
        raise UsageError(f"{brief(entries[0].key)} is too large for one file; save it as several shards")
    listed = [*(entry[:3] for entry in entries), (TABLE, U8, (table_size,))]
    return safetensors.encode_header(listed, {FORMAT: dumps(described).decode()}), table_size


class DataHeader:
    """The decoded header of a data file."""

    def __init__(self, data: bytes, file_size: int, table_size: int, block_size: int) -> None:
        self.spans, metadata = safetensors.decode_header(data, file_size)
        if self.spans.pop(TABLE, None) != (U8, (table_size,), file_size - table_size, file_size):
            raise DamagedError(f"it does not end with an entry {TABLE} of {table_size} bytes")
        self.first_block: dict[str, int] = {}
        blocks = 0
        for key, span in self.spans.items():
            self.first_block[key] = blocks
            blocks -= (span.start - span.stop) // block_size
        if blocks * HASH_BYTES != table_size:
            raise DamagedError(f"its table does not have one hash for each of its {blocks} blocks")
        described = loads(field(metadata, FORMAT, str).encode())
        field(described, "version", str)
        layouts = [decode_layout(layout) for layout in field(described, "layouts", list)]
        self._layouts = {
            key: pick(layouts, i, "layout") for key, i in field(described, "pieces", dict).items()
        }
        if stray := self._layouts.keys() - self.spans.keys():
            raise DamagedError(f"its header gives a layout to {brief(min(stray))}, and has no such entry")

    def piece(self, key: str, dtype: DType, layout: Layout) -> Span:
        """The entry of a piece, which must be what the manifest says it is."""
        span = self._span(key)
        shape = layout.shape or (1,) * (dtype is F4_X2)
        if span.dtype is not dtype or span.shape != shape or self._layouts.get(key) != layout:
            raise DamagedError(f"its header and the manifest describe the piece {brief(key)} differently")
        return span

    def blob(self, key: str) -> Span:
        span = self._span(key)
        if span.dtype is not U8 or len(span.shape) != 1 or span.shape[0] > MAX_BLOB_BYTES:
            raise DamagedError(f"the entry {brief(key)} must be a row of at most {MAX_BLOB_BYTES} bytes")
        return span

    def _span(self, key: str) -> Span:
        if key not in self.spans:
            raise DamagedError(f"it lacks the entry {brief(key)}")
        return self.spans[key]
