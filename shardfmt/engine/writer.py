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

_SLICE_BYTES = 4 * BLOCK_BYTES  # hashed, and then written while it is still in cache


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
        for entry in entries:
            yield from _hashed(entry, table, meter)
        yield table

    store.write(path, chunks(), size, memory)
    return FileRecord(
        size, len(header), xxh3_64_hexdigest(header), table_size, xxh3_64_hexdigest(table), rank
    )


def _hashed(entry: Entry, table: bytearray, meter: Meter) -> Iterator[Buffer]:
    """Pass the entry's bytes on, and add the hash of each block to `table`."""
    nbytes, done = entry.info.nbytes, 0
    unfinished = None  # the hash of a block that spans chunks
    for chunk in entry.chunks():
        view = memoryview(chunk)
        for start in range(0, len(view), _SLICE_BYTES):
            rest = part = view[start : start + _SLICE_BYTES]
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
            yield part
            meter.advance(len(part))
    if done != nbytes:
        raise CheckpointError(f"{entry.info.key} gave {done} bytes instead of {nbytes}; did it change size?")
