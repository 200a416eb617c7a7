"""What a data file adds to safetensors: the keys of its entries, their layouts and the table of hashes."""

import math
from collections.abc import Sequence

import msgspec

from shardfmt.errors import DamagedError, UsageError
from shardfmt.format import safetensors
from shardfmt.format.dtypes import F4_X2, U8, DType
from shardfmt.format.layouts import decode_layout, encode_layout
from shardfmt.format.limits import MAX_BLOB_BYTES, MAX_TABLE_BYTES
from shardfmt.format.strict_json import dumps_records, field, loads, pick, short_repr
from shardfmt.format.versions import FORMAT, VERSION
from shardfmt.integers import ceil_div
from shardfmt.layout import Layout, Shape

TABLE = "__checksums__"
HASH_BYTES = 8


def piece_key(name: str, part: int) -> str:
    return f"{name}#{part}"


def value_key(name: str, place: int) -> str:
    return f"{name}#value{place}"


def attachment_key(name: str) -> str:
    return f"{name}#file"


class EntryInfo(msgspec.Struct, gc=False):
    """An entry to be written. One without a layout is a value or an attached file."""

    key: str
    dtype: DType
    shape: Shape
    layout: Layout | None = None
    nbytes: int = 0
    """Follows from the dtype and the shape."""

    def __post_init__(self) -> None:
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize


class StoredEntry(msgspec.Struct, gc=False):
    """An entry of a data file. `start` and `stop` count bytes from the start of the file."""

    dtype: DType
    shape: Shape
    start: int
    stop: int
    first_block: int
    """Where its hashes begin in the file's table."""
    end_block: int
    layout: Layout | None = None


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
    table_size = HASH_BYTES * sum([ceil_div(entry.nbytes, block_size) for entry in entries])
    if table_size > MAX_TABLE_BYTES:
        raise UsageError(f"{short_repr(entries[0].key)} is too large for one file; save it as several shards")
    listed = [(entry.key, entry.dtype, entry.shape) for entry in entries]
    listed.append((TABLE, U8, (table_size,)))
    return safetensors.encode_header(listed, {FORMAT: dumps_records(described).decode()}), table_size


class DataHeader:
    """The decoded header of a data file."""

    def __init__(self, data: bytes, file_size: int, table_size: int, block_size: int) -> None:
        entries, metadata = safetensors.decode_header(data, file_size)
        self.spans = _place_entries(entries, len(data), block_size)
        """The entries by their keys, in the order of their data."""
        self._take_table(file_size, table_size)
        self._add_layouts(field(metadata, FORMAT, str))

    def _take_table(self, file_size: int, table_size: int) -> None:
        """Check the entry that holds the hashes, and remove it from the others."""
        table = self.spans.pop(TABLE, None)
        if table is None or (table.dtype, table.shape, table.stop) != (U8, (table_size,), file_size):
            raise DamagedError(f"it does not end with an entry {TABLE} of {table_size} bytes")
        blocks = table.first_block
        if blocks * HASH_BYTES != table_size:
            raise DamagedError(f"its table does not have one hash for each of its {blocks} blocks")

    def _add_layouts(self, text: str) -> None:
        described = loads(text.encode())
        field(described, "version", str)
        layouts = [decode_layout(layout) for layout in field(described, "layouts", list)]
        for key, index in field(described, "pieces", dict).items():
            span = self.spans.get(key)
            if span is None:
                raise DamagedError(f"its header gives a layout to {short_repr(key)}, and has no such entry")
            span.layout = pick(layouts, index, "layout")

    def piece(self, key: str, dtype: DType, layout: Layout) -> StoredEntry:
        """The entry of a piece, which must be what the manifest says it is."""
        span = self._span(key)
        shape = layout.shape
        if dtype is F4_X2 and not shape:  # safetensors has no scalar of two packed numbers
            shape = (1,)
        if span.dtype is dtype and span.shape == shape and span.layout == layout:
            return span
        raise DamagedError(f"its header and the manifest describe the piece {short_repr(key)} differently")

    def holds(self, entry: EntryInfo) -> bool:
        """Whether the file has an entry of the same key, dtype, size and layout."""
        span = self.spans.get(entry.key)
        if span is None or span.dtype is not entry.dtype or span.stop - span.start != entry.nbytes:
            return False
        return span.layout == entry.layout

    def blob(self, key: str) -> StoredEntry:
        """The entry of a value or an attached file."""
        span = self._span(key)
        if span.dtype is not U8 or len(span.shape) != 1 or span.shape[0] > MAX_BLOB_BYTES:
            raise DamagedError(f"the entry {short_repr(key)} must be a row of at most {MAX_BLOB_BYTES} bytes")
        return span

    def _span(self, key: str) -> StoredEntry:
        try:
            return self.spans[key]
        except KeyError:
            raise DamagedError(f"it lacks the entry {short_repr(key)}") from None


def _place_entries(
    entries: dict[str, safetensors.HeaderEntry], data_start: int, block_size: int
) -> dict[str, StoredEntry]:
    """Give each of `entries`, which follow one another, its place in the file and in the table of hashes."""
    spans = {}
    start, first_block = data_start, 0
    for key, entry in entries.items():
        dtype, shape = safetensors.decode_entry(key, entry)
        stop = data_start + entry.data_offsets[1]
        end_block = first_block + ceil_div(stop - start, block_size)
        spans[key] = StoredEntry(dtype, shape, start, stop, first_block, end_block)
        start, first_block = stop, end_block
    return spans
