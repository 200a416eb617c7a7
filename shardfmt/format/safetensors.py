"""The header of a safetensors file, ours or foreign.

The safetensors library reads only local files and cannot stream or hash what it writes, so the container
is handled here. The tests compare it with the library.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec

from shardfmt.errors import DamagedError, UsageError
from shardfmt.format.dtypes import BY_CODE, F4_X2, U8, DType
from shardfmt.format.limits import MAX_HEADER_BYTES
from shardfmt.format.strict_json import Json, dumps_records, expect, field, loads, short_repr
from shardfmt.layout import Shape
from shardfmt.layout.layout import as_shape

METADATA = "__metadata__"
LENGTH_BYTES = 8
_ALIGNMENT = 64  # of the data: a cache line
_MAX_FOREIGN_HEADER_BYTES = LENGTH_BYTES + 100_000_000  # the library's limit
_FIELDS = ("dtype", "shape", "data_offsets")
_DTYPE_CODE = re.compile(r"[A-Z]{1,2}([0-9]{1,3})(_[A-Z0-9]+)?")  # with the bits of an element
_PACKED_CODE = "F4"  # safetensors counts these numbers one by one, where torch counts bytes of two
_DTYPES = {code: dtype for code, dtype in BY_CODE.items() if dtype is not F4_X2} | {_PACKED_CODE: F4_X2}


class Span(NamedTuple):
    """An entry of a file. `start` and `stop` count bytes from the start of the file."""

    dtype: DType
    shape: Shape
    start: int
    stop: int


class UnsupportedSpan(Span):
    """A sound entry of a foreign file that torch cannot hold as a tensor. It is described as its bytes."""

    reason: str


class HeaderEntry(msgspec.Struct, gc=False):
    """An entry as the JSON of a header has it. Its offsets count from the end of the header."""

    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def encode_header(entries: Iterable[tuple[str, DType, Shape]], metadata: Mapping[str, str]) -> bytes:
    """All that precedes the data of `entries`, which must follow in the same order."""
    record: dict[str, Json] = {METADATA: dict(metadata)}
    start = 0
    for key, dtype, shape in entries:
        if key in record:
            raise UsageError(f"a safetensors file cannot hold {short_repr(key)}: that key is taken")
        code, sizes, nbytes = _encode_form(dtype, shape)
        record[key] = HeaderEntry(code, sizes, (start, start + nbytes))
        start += nbytes
    text = dumps_records(record)
    padding = b" " * (-(LENGTH_BYTES + len(text)) % _ALIGNMENT)
    length = len(text) + len(padding)
    if LENGTH_BYTES + length > MAX_HEADER_BYTES:
        raise UsageError(f"{len(record)} entries need a header of more than {MAX_HEADER_BYTES} bytes")
    return b"".join([length.to_bytes(LENGTH_BYTES, "little"), text, padding])


@lru_cache(maxsize=1024)
def _encode_form(dtype: DType, shape: Shape) -> tuple[str, Shape, int]:
    """The dtype and the shape of a tensor as safetensors writes them, and its size in bytes."""
    nbytes = math.prod(shape) * dtype.itemsize
    if dtype is not F4_X2:
        return dtype.code, tuple(shape), nbytes
    last_size = shape[-1] if shape else 1
    return _PACKED_CODE, (*shape[:-1], 2 * last_size), nbytes


def header_size(prefix: bytes, file_size: int) -> int:
    """Where the data starts, from the first eight bytes of a file."""
    size = LENGTH_BYTES + int.from_bytes(prefix[:LENGTH_BYTES], "little")
    if size > min(file_size, _MAX_FOREIGN_HEADER_BYTES):
        raise DamagedError("it is cut short or is no safetensors file: its header cannot be that long")
    return size


def decode_header(data: bytes, file_size: int) -> tuple[dict[str, HeaderEntry], dict[str, str]]:
    """The entries of one of our data files, in the order of their data, and the metadata.

    The entries fill the file. `decode_entry` checks each against its size.
    """
    if len(data) > MAX_HEADER_BYTES:
        raise DamagedError(f"its header has more than {MAX_HEADER_BYTES} bytes")
    if header_size(data, file_size) != len(data) or data[LENGTH_BYTES : LENGTH_BYTES + 1] != b"{":
        raise DamagedError("its header is not a JSON object of the stated length")
    record = loads(data[LENGTH_BYTES:])
    metadata = _metadata(record.pop(METADATA, None))
    try:
        entries = msgspec.convert(record, dict[str, HeaderEntry])
    except msgspec.ValidationError:  # one at a time, to say which is wrong
        entries = {key: _checked_entry(key, entry) for key, entry in record.items()}
    return _in_order(entries, len(data), file_size), metadata


def decode_foreign_header(data: bytes, file_size: int) -> tuple[dict[str, Span], dict[str, str]]:
    """Like `decode_header`, but it accepts every header that the safetensors library does.

    That allows space before the JSON, the last of two equal keys, and a few other spellings of an entry.
    """
    try:
        record = expect(json.loads(data[LENGTH_BYTES:].decode()), dict, "its header")
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"it is not valid JSON ({error})") from None
    metadata = _metadata(record.pop(METADATA, None))
    entries = {key: _foreign_entry(key, entry) for key, entry in record.items()}
    spans = {key: _foreign_span(key, entry, len(data)) for key, entry in entries.items()}
    return {key: spans[key] for key in _in_order(entries, len(data), file_size)}, metadata


def _metadata(record: Json) -> dict[str, str]:
    if record is None:
        return {}
    return {
        key: expect(text, str, f"an item of {METADATA}")
        for key, text in expect(record, dict, METADATA).items()
    }


def _in_order(entries: dict[str, HeaderEntry], data_start: int, file_size: int) -> dict[str, HeaderEntry]:
    """Sort the entries by their data, which must fill the file with no gap and no overlap."""
    offsets = [entry.data_offsets for entry in entries.values()]
    if offsets != sorted(offsets):
        entries = dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))
    end = 0
    for key, entry in entries.items():
        start, stop = entry.data_offsets
        if start != end:
            raise DamagedError(f"the data of {short_repr(key)} does not start where the entry before it ends")
        end = stop
    if data_start + end != file_size:
        raise DamagedError(f"it has {file_size} bytes, and its header describes {data_start + end}")
    return entries


def _foreign_entry(key: str, entry: Json) -> HeaderEntry:
    """An entry in any spelling that Rust's serde reads: also as an array, or with the dtype as a key."""
    if type(entry) is list and len(entry) == len(_FIELDS):
        entry = dict(zip(_FIELDS, entry, strict=True))
    code = expect(entry, dict, f"the entry {short_repr(key)}").get("dtype")
    if type(code) is dict and list(code.values()) == [None]:
        entry = {**entry, "dtype": next(iter(code))}
    return _checked_entry(key, entry)


def _foreign_span(key: str, entry: HeaderEntry, data_start: int) -> Span:
    start, stop = entry.data_offsets
    try:
        dtype, shape = decode_entry(key, entry)
    except (DamagedError, UsageError) as error:
        if not _fits_its_offsets(entry):
            raise
        span = UnsupportedSpan(U8, (stop - start,), data_start + start, data_start + stop)
        span.reason = str(error)
        return span
    return Span(dtype, shape, data_start + start, data_start + stop)


def _fits_its_offsets(entry: HeaderEntry) -> bool:
    """Whether an entry has the size that its shape and the name of its dtype call for."""
    start, stop = entry.data_offsets
    bits = _bits(entry.dtype)
    if not bits or min(entry.shape, default=0) < 0:
        return False
    return _elements(entry.shape) * bits == 8 * (stop - start)


def _bits(code: str) -> int:
    """The bits of one element, which the name of a dtype states even if we do not know it. 0 for no name."""
    if code == "BOOL":
        return 8
    match = _DTYPE_CODE.fullmatch(code)
    return int(match[1]) if match else 0


def _elements(sizes: Shape) -> int:
    """The product of `sizes`, capped so that a header cannot ask for a number of a million digits."""
    count = 1
    for size in sizes:
        count = min(count * size, 1 << 64)
    return count


def _checked_entry(key: str, entry: Json) -> HeaderEntry:
    code = field(entry, "dtype", str)
    sizes, offsets = field(entry, "shape", list), field(entry, "data_offsets", list)
    if len(offsets) != 2 or set(map(type, sizes + offsets)) != {int}:
        raise DamagedError(f"the shape and the two offsets of {short_repr(key)} must be integers")
    return HeaderEntry(code, tuple(sizes), (offsets[0], offsets[1]))


def decode_entry(key: str, entry: HeaderEntry) -> tuple[DType, Shape]:
    """The dtype and the shape of an entry as torch has them. They must fit its offsets."""
    dtype, shape, nbytes = _decode_form(entry.dtype, entry.shape)
    start, stop = entry.data_offsets
    if stop - start != nbytes:
        raise DamagedError(f"the offsets of {short_repr(key)} do not fit its shape and dtype")
    return dtype, shape


@lru_cache(maxsize=1024)
def _decode_form(code: str, sizes: Shape) -> tuple[DType, Shape, int]:
    """The inverse of `_encode_form`."""
    if code not in _DTYPES:
        raise DamagedError(f"an entry has the dtype {short_repr(code)}, which torch does not have")
    dtype, shape = _DTYPES[code], as_shape(sizes)
    if dtype is F4_X2:
        if not shape or shape[-1] % 2:
            raise DamagedError("the rows of an F4 entry do not fill whole bytes")
        shape = (*shape[:-1], shape[-1] // 2)
    return dtype, shape, math.prod(shape) * dtype.itemsize
