"""Writes one coded data file: each block is compressed, or stored as its difference from a base."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from shardfmt.engine.progress import Meter
from shardfmt.engine.read.source import Source
from shardfmt.engine.write.data_file import DataFileWriter, Entry, wrong_size
from shardfmt.engine.write.incremental import reading_a_base
from shardfmt.errors import UsageError
from shardfmt.format.block_codec import encode_block
from shardfmt.format.catalogue import BLOCK_BYTES, FileRecord
from shardfmt.format.coded_table import ROW_BYTES, CodedTableWriter, Method
from shardfmt.format.data_header import HASH_BYTES, EntryInfo
from shardfmt.format.limits import MAX_TABLE_BYTES
from shardfmt.integers import ceil_div
from shardfmt.storage import Buffer, Repeatable, Store

_BASE_WINDOW_BYTES = 32 * BLOCK_BYTES  # one request to an object store


class BaseFile:
    """The data file `path` of `source`, which the blocks of a new file are compared with.

    Every block that is used is read and checked, so a new file never rests on damage that is already there.
    """

    def __init__(self, source: Source, path: str) -> None:
        self.path = path
        self._source = source

    def blocks(self, entries: Sequence[EntryInfo]) -> Iterator[memoryview | None]:
        """For each block of `entries` in turn, the base's. None where it has no entry of that form."""
        header = self._source.data_file(self.path).header
        held = {entry.key for entry in entries if header.holds(entry)}
        extents = (
            self._source.extent(self.path, each.key, header.spans[each.key])
            for each in entries
            if each.key in held
        )
        stored = _cut_each(self._source.stream_entries(extents, _BASE_WINDOW_BYTES))
        with reading_a_base():
            for entry in entries:
                for _ in range(ceil_div(entry.nbytes, BLOCK_BYTES)):
                    yield next(stored) if entry.key in held else None


def _cut_each(parts: Iterable[memoryview]) -> Iterator[memoryview]:
    for part in parts:
        for start in range(0, len(part), BLOCK_BYTES):
            yield part[start : start + BLOCK_BYTES]


class CodedFileWriter(DataFileWriter):
    """A coded file has the header of the plain one, then the stored blocks, and then a wider table.

    The blocks' places are known only once they are coded, which is why they are in the table at the end.
    """

    def __init__(self, entries: Sequence[Entry], base: BaseFile | None = None) -> None:
        super().__init__(entries)
        self._base = base
        self._coded_table_size = self._table_size // HASH_BYTES * ROW_BYTES
        if self._coded_table_size > MAX_TABLE_BYTES:
            raise UsageError(
                f"{entries[0].info.key} is too large for one compressed file; save it as several shards"
            )

    def write(self, store: Store, path: str, rank: int | None, meter: Meter, memory: int) -> FileRecord:
        records: list[FileRecord] = []

        def chunks() -> Iterator[Buffer]:
            yield self._header
            table, size, uses_base = CodedTableWriter(), len(self._header), False
            infos = [entry.info for entry in self._entries]
            base_blocks = self._base.blocks(infos) if self._base else repeat(None)
            for entry in self._entries:
                for block in _whole_blocks(entry):
                    method, stored = encode_block(block, entry.info.dtype.itemsize, next(base_blocks, None))
                    table.add(xxh3_64_digest(block), xxh3_64_digest(stored), len(stored), method)
                    if method is not Method.SAME:
                        yield stored
                    size += len(stored)
                    uses_base |= method.needs_base
                    meter.advance(len(block))
            encoded = table.encode()
            records.append(self._record(size + len(encoded), encoded, rank, uses_base))
            yield encoded

        most_bytes = len(self._header) + self.data_bytes + self._coded_table_size
        store.write(path, Repeatable(chunks), most_bytes, memory)
        return records[-1]

    def _record(self, size: int, table: bytes, rank: int | None, uses_base: bool) -> FileRecord:
        return FileRecord(
            size,
            len(self._header),
            xxh3_64_hexdigest(self._header),
            len(table),
            xxh3_64_hexdigest(table),
            rank,
            plain_size=len(self._header) + self.data_bytes + self._table_size,
            base=self._base.path if self._base and uses_base else None,
        )


def _whole_blocks(entry: Entry) -> Iterator[Buffer]:
    """The entry's bytes, one block at a time. Each is valid until the next, and cannot change till then."""
    done = 0
    for block in _cut(entry.chunks()):
        done += len(block)
        yield bytes(block) if entry.live else block
    if done != entry.info.nbytes:
        raise wrong_size(entry.info, done)


def _cut(chunks: Iterable[Buffer]) -> Iterator[Buffer]:
    unfinished = bytearray()  # a block that spans chunks
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            room = BLOCK_BYTES - len(unfinished)
            part, rest = rest[:room], rest[room:]
            if len(part) == BLOCK_BYTES:
                yield part
                continue
            unfinished += part
            if len(unfinished) == BLOCK_BYTES:
                yield unfinished
                unfinished = bytearray()
    if unfinished:
        yield unfinished
