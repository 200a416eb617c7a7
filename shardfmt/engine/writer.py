"""Writes one data file, front to back, hashing as it goes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from shardfmt.engine.meter import Meter
from shardfmt.errors import CheckpointError, UsageError
from shardfmt.format.catalogue import BLOCK_BYTES, FileRecord
from shardfmt.format.dtypes import U8
from shardfmt.format.header import EntryInfo, encode_data_header
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.storage import Buffer, Store

# Written, and then hashed while it is still in cache. Aligned writes let the kernel use large pages.
_SLICE_BYTES = 2 << 20


class Entry(NamedTuple):
    info: EntryInfo
    chunks: Callable[[], Iterable[Buffer]]
    """Gives the entry's bytes. Each chunk need only be valid until the next."""


def blob_entry(key: str, data: bytes) -> Entry:
    if len(data) > MAX_BLOB_BYTES:
        raise UsageError(
            f"{key} has {len(data)} bytes, and a value or attached file may have {MAX_BLOB_BYTES}"
        )
    return Entry(EntryInfo(key, U8, (len(data),)), lambda: [data])


def write_data_file(
    store: Store, path: str, entries: Sequence[Entry], rank: int | None, meter: Meter, memory: int
) -> FileRecord:
    entries = sorted(entries, key=lambda entry: -entry.info.dtype.bits)  # so that every entry is aligned
    header, table_size = encode_data_header([entry.info for entry in entries], BLOCK_BYTES)
    size = len(header) + sum(entry.info.nbytes for entry in entries) + table_size
    table = bytearray()

    def chunks() -> Iterator[Buffer]:
        yield header
        position = len(header)
        for entry in entries:
            for part in _hashed(entry.info, _sliced(entry, position), table):
                yield part
                position += len(part)
                meter.advance(len(part))
        yield table

    store.write(path, chunks(), size, memory)
    return FileRecord(
        size, len(header), xxh3_64_hexdigest(header), table_size, xxh3_64_hexdigest(table), rank
    )


def _sliced(entry: Entry, position: int) -> Iterator[Buffer]:
    """The entry's bytes, which start at `position` in the file, cut at the file's multiples of a slice."""
    for chunk in entry.chunks():
        while len(chunk) > (room := _SLICE_BYTES - position % _SLICE_BYTES):
            view = memoryview(chunk)
            yield view[:room]
            chunk, position = view[room:], position + room
        yield chunk
        position += len(chunk)


def _hashed(info: EntryInfo, parts: Iterable[Buffer], table: bytearray) -> Iterator[Buffer]:
    """Pass the parts of an entry on, and add the hash of each block to `table`."""
    nbytes, done = info.nbytes, 0
    unfinished = None  # the hash of a block that spans parts
    for part in parts:
        yield part
        rest = memoryview(part)
        while rest:
            room = BLOCK_BYTES - done % BLOCK_BYTES
            block, rest = rest[:room], rest[room:]
            done += len(block)
            ends = len(block) == room or done == nbytes
            if unfinished is None and ends:
                table += xxh3_64_digest(block)
                continue
            unfinished = unfinished or xxh3_64()
            unfinished.update(block)
            if ends:
                table += unfinished.digest()
                unfinished = None
    if done != nbytes:
        raise CheckpointError(f"{info.key} gave {done} bytes instead of {nbytes}; did it change size?")
