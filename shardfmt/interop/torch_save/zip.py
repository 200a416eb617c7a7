"""The zip container of `torch.save`: read by range, and written front to back."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from shardfmt.engine.read.headers import read_range
from shardfmt.errors import DamagedError, NotFoundError, UnsupportedError, UsageError
from shardfmt.format.limits import MAX_HEADER_BYTES
from shardfmt.format.strict_json import damaged, short_repr
from shardfmt.storage import Buffer, Store

ZIP_MAGIC = b"PK\x03\x04"

_EDGE_BYTES = 4096  # at either end, enough for all but the data of a file with one tensor
_ALIGNMENT = 64  # what torch uses, so that a mapped storage is aligned for any dtype
_ZIP64_FROM = 0xFFFFFFFF
_ZIP64_RECORDS_FROM = 0xFFFF
_VERSION = 45  # of the zip specification: the first with zip64
_FLAGS = 0x0808  # names are UTF-8, and the CRC follows the data
_DATE = 0x0021  # 1980-01-01, so that equal contents give equal files
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")


class FileRange(io.RawIOBase):
    """Part of a file, as `zipfile` and `tarfile` want it.

    Both ends are fetched once, since a request may be slow.
    """

    def __init__(self, store: Store, path: str, offset: int, size: int) -> None:
        self._store, self._path, self._offset, self.size = store, path, offset, size
        self._position = 0
        spans = [(0, size)]
        if size > 4 * _EDGE_BYTES:
            spans = [(0, _EDGE_BYTES), (size - _EDGE_BYTES, size)]
        self._edges = [(a, read_range(store, path, offset + a, b - a)) for a, b in spans]

    def at(self, start: int, count: int) -> bytes:
        if not 0 <= start <= start + count <= self.size:
            raise damaged(self._store.url(self._path), "its directory points outside the file")
        for first, data in self._edges:
            if first <= start and start + count <= first + len(data):
                return data[start - first : start - first + count]
        return read_range(self._store, self._path, self._offset + start, count)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        count = max(self.size - self._position, 0)
        if size >= 0:
            count = min(size, count)
        if count > MAX_HEADER_BYTES:
            raise zipfile.BadZipFile(f"its directory has more than {MAX_HEADER_BYTES} bytes")
        data = self.at(self._position, count) if count else b""
        self._position += count
        return data


class Archive:
    """The records of a `torch.save` file, by their names without the folder that holds them all."""

    def __init__(self, store: Store, path: str, offset: int = 0, size: int | None = None) -> None:
        self.store, self.path, self.offset = store, path, offset
        self.url = store.url(path)
        if size is None:
            whole = store.size(path)
            if whole is None:
                raise NotFoundError(f"{self.url} does not exist")
            size = max(whole - offset, 0)
        self._range = FileRange(store, path, offset, size)
        self._check_start(self._range.at(0, min(size, 32)))
        try:
            with zipfile.ZipFile(self._range) as archive:
                entries = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
            raise damaged(self.url, f"it is cut short, or its zip directory is broken ({error})") from None
        folder = entries[0].filename.partition("/")[0] + "/" if entries else ""
        self.saved_as = folder[:-1]
        """The stem of the name under which torch saved the file, if it was given one."""
        self.records = {e.filename.removeprefix(folder): e for e in entries if e.filename.startswith(folder)}
        if len({entry.filename for entry in entries}) < len(entries):
            raise damaged(self.url, "two of its records have the same name")

    def _check_start(self, start: bytes) -> None:
        if not start.startswith(ZIP_MAGIC):
            where = f"at byte {self.offset} " if self.offset else ""
            raise damaged(self.url, f"{where}it does not start as the output of torch.save does")

    def locate(self, name: str) -> tuple[int, int]:
        """Where a record's bytes start in the file, and how many there are."""
        entry = self.records.get(name)
        if entry is None:
            raise damaged(self.url, f"it lacks the record {short_repr(name)}")
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
            raise UnsupportedError(
                f"{self.url} was compressed or encrypted after torch.save wrote it, so it cannot be read by "
                "range; load it with torch.load(weights_only=True) and save it again"
            )
        magic, *_, name_bytes, extra_bytes = _LOCAL.unpack(self._range.at(entry.header_offset, _LOCAL.size))
        start = entry.header_offset + _LOCAL.size + name_bytes + extra_bytes
        if magic != ZIP_MAGIC or start + entry.file_size > self._range.size:
            raise damaged(self.url, f"the record {short_repr(name)} is not where its zip directory says")
        return self.offset + start, entry.file_size

    def read(self, name: str, limit: int) -> bytes:
        """A whole record, checked against its CRC unless torch was told to compute none."""
        start, size = self.locate(name)
        if size > limit:
            raise DamagedError(f"{name} in {self.url} has {size} bytes, and the limit for it is {limit}")
        data = self._range.at(start - self.offset, size)
        self.check(name, [data])
        return data

    def check(self, name: str, chunks: Iterable[Buffer]) -> bool:
        """Check a record's bytes against its CRC. Returns whether it has one."""
        crc = 0
        for chunk in chunks:
            crc = zlib.crc32(chunk, crc)
        if self.records[name].CRC not in (0, crc):
            raise damaged(self.url, f"the record {short_repr(name)} does not match its CRC")
        return crc == self.records[name].CRC


class ZipEntry(NamedTuple):
    """A record to write."""

    name: str
    size: int
    chunks: Callable[[], Iterable[Buffer]]


def zip_chunks(entries: Sequence[ZipEntry]) -> tuple[int, Iterator[Buffer]]:
    """The exact size of an uncompressed zip with aligned records, and its bytes."""
    offsets, end = [], 0
    for entry in entries:
        offsets.append(end)
        end += len(_local_header(entry, end)) + entry.size + len(_descriptor(entry, 0))

    def chunks() -> Iterator[Buffer]:
        crcs = []
        for entry, offset in zip(entries, offsets, strict=True):
            yield _local_header(entry, offset)
            crc = count = 0
            for chunk in entry.chunks():
                crc, count = zlib.crc32(chunk, crc), count + memoryview(chunk).nbytes
                yield chunk
            if count != entry.size:
                raise UsageError(f"{entry.name} was given {count} bytes, and its shape needs {entry.size}")
            crcs.append(crc)
            yield _descriptor(entry, crc)
        yield _directory(entries, offsets, crcs, end)

    return end + len(_directory(entries, offsets, [0] * len(entries), end)), chunks()


def _zip64_field(*numbers: int) -> bytes:
    if not numbers:
        return b""
    return struct.pack(f"<2H{len(numbers)}Q", 1, 8 * len(numbers), *numbers)


def _narrow(number: int) -> int:
    """A number for a 32-bit field, or the mark that sends a reader to the zip64 field."""
    return number if number < _ZIP64_FROM else 0xFFFFFFFF


def _local_header(entry: ZipEntry, offset: int) -> bytes:
    name = entry.name.encode()
    extra, size = b"", 0  # the descriptor after the data has the real size
    if entry.size >= _ZIP64_FROM:
        extra, size = _zip64_field(0, 0), 0xFFFFFFFF
    padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + padding.to_bytes(2, "little") + bytes(padding)  # the field that torch pads with
    fixed = _LOCAL.pack(ZIP_MAGIC, _VERSION, _FLAGS, 0, 0, _DATE, 0, size, size, len(name), len(extra))
    return fixed + name + extra


def _descriptor(entry: ZipEntry, crc: int) -> bytes:
    layout = "<4sI2Q" if entry.size >= _ZIP64_FROM else "<4s3I"
    return struct.pack(layout, b"PK\x07\x08", crc, entry.size, entry.size)


def _central_header(entry: ZipEntry, offset: int, crc: int) -> bytes:
    name, size = entry.name.encode(), _narrow(entry.size)
    extra = _zip64_field(*[number for number in (entry.size, entry.size, offset) if number >= _ZIP64_FROM])
    start = (b"PK\x01\x02", _VERSION, _VERSION, _FLAGS, 0, 0, _DATE, crc, size, size)
    return _CENTRAL.pack(*start, len(name), len(extra), 0, 0, 0, 0, _narrow(offset)) + name + extra


def _directory(entries: Sequence[ZipEntry], offsets: list[int], crcs: list[int], start: int) -> bytes:
    headers = b"".join(map(_central_header, entries, offsets, crcs))
    count, size = len(entries), len(headers)
    few = count if count < _ZIP64_RECORDS_FROM else 0xFFFF
    return b"".join(
        [
            headers,
            struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, start),
            struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1),
            struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, few, few, _narrow(size), _narrow(start), 0),
        ]
    )
