"""Codes one block of a data file: by itself, or as its difference from the same block of a base.

Elements are taken as unsigned integers, so every dtype comes back bit for bit. They are split into byte
planes, since the byte with a float's exponent compresses well and the bytes of its mantissa do not.
`spec/coded-files.md` defines the stored forms.
"""

import threading
from typing import Any

import numpy
import zstandard
from numpy.typing import NDArray

from shardfmt.errors import DamagedError
from shardfmt.format.coded_table import Method

Bytes = bytes | bytearray | memoryview
Integers = NDArray[Any]

_COUNT_BYTES = 4  # of a plane's length, and of the number of changed elements
_GAP = numpy.dtype("<u4")

_SPARSE_SHARE = 0.4  # with more of a block's elements changed, listing them costs more than it saves
_POOR_DIFFERENCE = 0.6  # of the plain size; beyond it, coding the block by itself may do better
_PROBE_BYTES = 1024
_RANDOM_LOOKING = 230  # distinct values in a probe; random bytes give about 251

# Repeats are rare in weights. With the search for them all but off, zstd is a fast Huffman coder.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, chain_log=6, search_log=1, window_log=17
)


class _Coders(threading.local):
    """zstd's contexts are not safe to share, so each thread has its own."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY)
        self.decompressor = zstandard.ZstdDecompressor()


_coders = _Coders()


def encode_block(block: Bytes, itemsize: int, base: Bytes | None = None) -> tuple[Method, Bytes]:
    """Return a method and the stored bytes. They are `block` itself where coding gains nothing."""
    elements = _elements(block, itemsize)
    options: list[tuple[Method, Bytes]] = [(Method.RAW, block)]
    if base is not None:
        options.append(_encode_delta(elements, _elements(base, itemsize)))
    if len(options[-1][1]) > _POOR_DIFFERENCE * len(block):
        options.insert(1, (Method.PLANES, _encode_planes(elements)))
    return min(options, key=lambda option: len(option[1]))


def decode_block(
    method: Method, stored: Bytes, nbytes: int, itemsize: int, base: Bytes | None = None
) -> memoryview:
    """Return the `nbytes` plain bytes of a block. No input makes this use more than a few times as many.

    Raises:
        DamagedError: If `stored` does not have the form of its method.
    """
    if method is Method.RAW:
        return memoryview(stored)
    reader = _StoredBytes(stored)
    dtype = numpy.dtype(f"<u{itemsize}")
    if method is Method.PLANES:
        elements = _decode_planes(reader, nbytes // itemsize, dtype)
    elif base is None:
        raise DamagedError("it is a delta, and has no base")
    else:
        elements = _apply_delta(method, reader, _elements(base, itemsize))
    reader.expect_end()
    return elements.view("u1").data


def _elements(data: Bytes, itemsize: int) -> Integers:
    return numpy.frombuffer(data, f"<u{itemsize}")


def _encode_delta(elements: Integers, base: Integers) -> tuple[Method, bytes]:
    differs = elements != base
    changes = numpy.count_nonzero(differs)
    if changes == 0:
        return Method.SAME, b""
    if changes > _SPARSE_SHARE * len(elements):
        return Method.DIFFERENCE, _encode_planes(_zigzag(elements - base))
    changed = numpy.flatnonzero(differs)
    gaps = (numpy.diff(changed, prepend=-1) - 1).astype(_GAP)
    differences = _zigzag(elements[changed] - base[changed])
    return Method.SPARSE, _count(len(changed)) + _encode_planes(gaps) + _encode_planes(differences)


def _apply_delta(method: Method, reader: "_StoredBytes", base: Integers) -> Integers:
    if method is Method.SAME:
        return base
    if method is Method.DIFFERENCE:
        elements = _unzigzag(_decode_planes(reader, len(base), base.dtype))
        elements += base
        return elements
    changes = reader.take_count()
    if not 1 <= changes <= len(base):
        raise DamagedError(f"it lists {changes} changes to {len(base)} elements")
    gaps = _decode_planes(reader, changes, _GAP)
    changed = numpy.cumsum(gaps.astype(numpy.int64) + 1) - 1
    if changed[-1] >= len(base):
        raise DamagedError("it lists a change beyond its last element")
    elements = base.copy()
    elements[changed] += _unzigzag(_decode_planes(reader, changes, base.dtype))
    return elements


def _zigzag(differences: Integers) -> Integers:
    """Map the differences 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., so that small ones have zero high bytes."""
    bits = 8 * differences.itemsize
    all_ones_if_negative = (differences.view(f"<i{differences.itemsize}") >> (bits - 1)).view(
        differences.dtype
    )
    result: Integers = differences + differences  # numpy adds sooner than it shifts
    result ^= all_ones_if_negative
    return result


def _unzigzag(numbers: Integers) -> Integers:
    """The inverse of `_zigzag`. It overwrites `numbers`."""
    all_ones_if_odd = numbers & 1
    numpy.negative(all_ones_if_odd, out=all_ones_if_odd)
    numbers >>= 1
    numbers ^= all_ones_if_odd
    return numbers


def _encode_planes(elements: Integers) -> bytes:
    """Each byte plane, least significant first, after its length. It stays raw unless zstd shortens it."""
    parts: list[Bytes] = []
    for index, plane in enumerate(_split_planes(elements)):
        stored: Bytes = plane.data
        if index == elements.itemsize - 1 or not _looks_random(plane):
            stored = min(stored, _coders.compressor.compress(stored), key=len)
        parts += [_count(len(stored)), stored]
    return b"".join(parts)


def _split_planes(elements: Integers) -> list[Integers]:
    """Halve the integers until they are bytes. numpy does that far sooner than it copies every n-th byte."""
    if elements.itemsize == 1:
        return [elements]
    half = f"<u{elements.itemsize // 2}"
    low = elements.astype(half)
    high = (elements >> (4 * elements.itemsize)).astype(half)
    return _split_planes(low) + _split_planes(high)


def _join_planes(planes: list[Integers]) -> Integers:
    """The inverse of `_split_planes`."""
    if len(planes) == 1:
        return planes[0]
    half = len(planes) // 2
    elements = _join_planes(planes[half:]).astype(f"<u{len(planes)}")
    elements <<= 8 * half
    elements |= _join_planes(planes[:half])
    return elements


def _looks_random(plane: Integers) -> bool:
    """A quick test that spares compressing the low bytes of trained weights."""
    probe = plane[:: max(len(plane) // _PROBE_BYTES, 1) | 1]  # an odd step does not follow a column
    return int(numpy.count_nonzero(numpy.bincount(probe))) >= _RANDOM_LOOKING


def _decode_planes(reader: "_StoredBytes", count: int, dtype: numpy.dtype[Any]) -> Integers:
    planes = [_decode_plane(reader.take(reader.take_count()), count) for _ in range(dtype.itemsize)]
    if len(planes) == 1:
        return planes[0].copy()  # which the caller may change
    return _join_planes(planes)


def _decode_plane(stored: memoryview, count: int) -> Integers:
    if len(stored) == count:
        return numpy.frombuffer(stored, "u1")
    try:
        # The size is checked first, since zstd allocates what a frame says that it holds.
        if len(stored) > count or zstandard.frame_content_size(stored) != count:
            raise DamagedError(f"a plane of it does not hold {count} bytes")
        return numpy.frombuffer(_coders.decompressor.decompress(stored, allow_extra_data=False), "u1")
    except zstandard.ZstdError as error:
        raise DamagedError(f"a plane of it is not one zstd frame ({error})") from None


def _count(number: int) -> bytes:
    return number.to_bytes(_COUNT_BYTES, "little")


class _StoredBytes:
    """Reads a stored block from front to back."""

    def __init__(self, stored: Bytes) -> None:
        self._rest = memoryview(stored)

    def take(self, nbytes: int) -> memoryview:
        if nbytes > len(self._rest):
            raise DamagedError("it ends too early")
        taken, self._rest = self._rest[:nbytes], self._rest[nbytes:]
        return taken

    def take_count(self) -> int:
        return int.from_bytes(self.take(_COUNT_BYTES), "little")

    def expect_end(self) -> None:
        if self._rest:
            raise DamagedError(f"it has {len(self._rest)} bytes too many")
