"""Writes one data file, front to back, hashing as it goes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from shardfmt.engine.progress import Meter
from shardfmt.errors import CheckpointError, UsageError
from shardfmt.format.catalogue import BLOCK_BYTES, FileRecord
from shardfmt.format.data_header import EntryInfo, encode_data_header
from shardfmt.format.dtypes import U8, DType
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.storage import Buffer, Repeatable, Store

# Written, and then hashed while it is still in cache. Aligned writes let the kernel use large pages.
_SLICE_BYTES = 2 << 20
_SMALL_BYTES = 64 << 10  # such an entry is one block, and is quicker to copy than to write by itself
_GATHERED_BYTES = 512 << 10


class Entry(msgspec.Struct):
    """A piece of a tensor, a value or an attached file, on its way into a data file."""

    info: EntryInfo
    chunks: Callable[[], Iterable[Buffer]]
    """Gives the entry's bytes. Each chunk need only be valid until the next."""
    live: bool = False
    """Whether the chunks may be the trainer's own memory, which another thread could change at any time."""


def check_blob_size(name: str, size: int) -> None:
    if size > MAX_BLOB_BYTES:
        raise UsageError(f"{name} has {size} bytes, and a value or attached file may have {MAX_BLOB_BYTES}")


def blob_entry(key: str, data: bytes) -> Entry:
    check_blob_size(key, len(data))
    return Entry(EntryInfo(key, U8, (len(data),)), lambda: [data])


def file_order(dtype: DType) -> int:
    """The key that entries are sorted by. The widest dtypes come first, so that every entry is aligned."""
    return -dtype.bits


class DataFileWriter:
    """A data file that is laid out and not yet written. Making one checks the format's limits on a file."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = sorted(entries, key=lambda entry: file_order(entry.info.dtype))
        infos = [entry.info for entry in self._entries]
        self._header, self._table_size = encode_data_header(infos, BLOCK_BYTES)
        self.data_bytes = sum([info.nbytes for info in infos])

    def write(self, store: Store, path: str, rank: int | None, meter: Meter, memory: int) -> FileRecord:
        """Write the file, and return what the manifest says of it. The store may buffer `memory` bytes."""
        header, table = self._header, bytearray()
        size = len(header) + self.data_bytes + self._table_size

        def chunks() -> Iterator[Buffer]:
            table.clear()
            yield header
            for part in _data(self._entries, len(header), table):
                yield part
                meter.advance(len(part))
            yield table

        store.write(path, Repeatable(chunks), size, memory)
        return FileRecord(
            size, len(header), xxh3_64_hexdigest(header), self._table_size, xxh3_64_hexdigest(table), rank
        )


def _data(entries: Sequence[Entry], position: int, table: bytearray) -> Iterator[Buffer]:
    """The bytes of `entries`, which start at `position` in the file. Their hashes are added to `table`."""
    copier = _Copier()
    for are_small, run in itertools.groupby(entries, lambda entry: entry.info.nbytes <= _SMALL_BYTES):
        if are_small:
            for part in _gathered(list(run), table):
                yield part
                position += len(part)
            continue
        for entry in run:
            parts = _sliced(entry, position)
            if entry.live:
                parts = map(copier.copy, parts)
            yield from _hashed(entry.info, parts, table)
            position += entry.info.nbytes


def _gathered(entries: Sequence[Entry], table: bytearray) -> Iterator[Buffer]:
    """Copy small entries into one buffer, hash them there, and yield it whenever it is full."""
    total = sum([entry.info.nbytes for entry in entries])
    buffer = memoryview(bytearray(min(total, _GATHERED_BYTES)))
    used = 0
    for entry in entries:
        if used + entry.info.nbytes > len(buffer):
            yield buffer[:used]
            used = 0
        place = buffer[used : used + entry.info.nbytes]
        done = 0
        for chunk in entry.chunks():
            start, done = done, done + len(chunk)
            if done <= len(place):
                place[start:done] = chunk
        if done != len(place):
            raise wrong_size(entry.info, done)
        if done:
            table += xxh3_64_digest(place)
        used += done
    yield buffer[:used]


class _Copier:
    """Copies slices of live memory, so that the bytes that are hashed are the bytes that were written."""

    def __init__(self) -> None:
        self._buffer = memoryview(b"")

    def copy(self, part: Buffer) -> Buffer:
        """A copy that is valid until the next."""
        if len(part) <= _SMALL_BYTES:
            return bytes(part)
        import numpy  # its copy lets other threads run, and that of a memoryview does not

        if len(self._buffer) < len(part):
            self._buffer = numpy.empty(_SLICE_BYTES, numpy.uint8).data
        copy = self._buffer[: len(part)]
        numpy.copyto(numpy.frombuffer(copy, numpy.uint8), numpy.frombuffer(part, numpy.uint8))
        return copy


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
        raise wrong_size(info, done)


def wrong_size(info: EntryInfo, nbytes: int) -> CheckpointError:
    return CheckpointError(f"{info.key} gave {nbytes} bytes instead of {info.nbytes}; did it change size?")
