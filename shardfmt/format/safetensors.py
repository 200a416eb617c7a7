"""The header of a safetensors file, ours or foreign.

The safetensors library reads only local files and cannot stream or hash what it writes, so the container
is handled here. The tests hold it against the library.
"""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from shardfmt.errors import DamagedError, UsageError
from shardfmt.format.dtypes import BY_CODE, F4_X2, DType
from shardfmt.format.limits import MAX_HEADER_BYTES
from shardfmt.format.strict_json import Json, brief, dumps, expect, field, loads
from shardfmt.layout import Shape
from shardfmt.layout.layout import as_shape

METADATA = "__metadata__"
LENGTH_BYTES = 8
_ALIGNMENT = 64  # of the data: a cache line
_DTYPES = {("F4" if dtype is F4_X2 else code): dtype for code, dtype in BY_CODE.items()}


class Span(NamedTuple):
    """An entry of a file. `start` and `stop` count bytes from the start of the file."""

    dtype: DType
    shape: Shape
    start: int
    stop: int


def encode_header(entries: Iterable[tuple[str, DType, Shape]], metadata: Mapping[str, str]) -> bytes:
    """All that precedes the data of `entries`, which must follow in the same order."""
    record: dict[str, Json] = {METADATA: dict(metadata)}
    start = 0
    for key, dtype, shape in entries:
        if key in record:
            raise UsageError(f"a safetensors file cannot hold {brief(key)}: that key is taken")
        stop, code = start + math.prod(shape) * dtype.itemsize, dtype.code
        if dtype is F4_X2:  # safetensors counts the packed numbers one by one
            code, shape = "F4", (*shape[:-1], 2 * math.prod(shape[-1:]))
        record[key] = {"dtype": code, "shape": shape, "data_offsets": (start, stop)}
        start = stop
    text = dumps(record)
    text += b" " * (-(LENGTH_BYTES + len(text)) % _ALIGNMENT)
    if LENGTH_BYTES + len(text) > MAX_HEADER_BYTES:
        raise UsageError(f"{len(record)} entries need a header of more than {MAX_HEADER_BYTES} bytes")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def header_size(prefix: bytes, file_size: int) -> int:
    """Where the data starts, from the first eight bytes of a file."""
    size = LENGTH_BYTES + int.from_bytes(prefix[:LENGTH_BYTES], "little")
    if size > min(file_size, MAX_HEADER_BYTES):
        raise DamagedError("it is cut short or is no safetensors file: its header cannot be that long")
    return size


def decode_header(data: bytes, file_size: int) -> tuple[dict[str, Span], dict[str, str]]:
    """The entries, in the order of their data, and the metadata."""
    if header_size(data, file_size) != len(data) or data[LENGTH_BYTES : LENGTH_BYTES + 1] != b"{":
        raise DamagedError("its header is not a JSON object of the stated length")
    record = loads(data[LENGTH_BYTES:])
    metadata = record.pop(METADATA, None)
    for text in expect({} if metadata is None else metadata, dict, METADATA).values():
        expect(text, str, f"an item of {METADATA}")
    spans = [(key, _span(key, entry, len(data))) for key, entry in record.items()]
    spans.sort(key=lambda item: item[1][2:])
    end = len(data)
    for key, span in spans:
        if span.start != end:
            raise DamagedError(f"the data of {brief(key)} does not start where the entry before it ends")
        end = span.stop
    if end != file_size:
        raise DamagedError(f"it has {file_size} bytes, and its header describes {end}")
    return dict(spans), metadata or {}


def _span(key: str, entry: Json, base: int) -> Span:
    code, sizes, offsets = (
        field(entry, "dtype", str),
        field(entry, "shape", list),
        field(entry, "data_offsets", list),
    )
    if len(offsets) != 2 or {*map(type, sizes), *map(type, offsets)} != {int}:
        raise DamagedError(f"the shape and the two offsets of {brief(key)} must be integers")
    dtype, shape, nbytes = _described(code, tuple(sizes))
    if offsets[1] - offsets[0] != nbytes:
        raise DamagedError(f"the offsets of {brief(key)} do not fit its shape and dtype")
    return Span(dtype, shape, base + offsets[0], base + offsets[1])


@lru_cache(maxsize=1024)
def _described(code: str, sizes: Shape) -> tuple[DType, Shape, int]:
    if code not in _DTYPES:
        raise DamagedError(f"an entry has the dtype {brief(code)}, which torch does not have")
    dtype, shape = _DTYPES[code], as_shape(sizes)
    if dtype is F4_X2:
        if not shape or shape[-1] % 2:
            raise DamagedError("the rows of an F4 entry do not fill whole bytes")
        shape = (*shape[:-1], shape[-1] // 2)
    return dtype, shape, math.prod(shape) * dtype.itemsize
