"""Merges block reads into requests to a store, checks the blocks' hashes, and delivers their bytes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from xxhash import xxh3_64_digest

from shardfmt.engine.read import coded
from shardfmt.engine.read.blocks import BlockRead, scatter
from shardfmt.engine.read.extents import EntryRead, Extent
from shardfmt.engine.rounding import round_float32
from shardfmt.format.data_header import HASH_BYTES
from shardfmt.storage import Store


class RangeRequest(NamedTuple):
    """One request to a store, for bytes `start` to `stop` of `file`, and the block reads that it serves."""

    store: Store
    file: str
    start: int
    stop: int
    items: list[tuple[EntryRead, BlockRead]]


def merge_reads(reads: Iterable[EntryRead], max_bytes: int, max_gap: int) -> Iterator[RangeRequest]:
    """Merge nearby block reads into requests of up to `max_bytes`, which skip at most `max_gap` at a time."""
    for entry_reads in _by_file(reads):
        store, file = entry_reads[0].extent.store, entry_reads[0].extent.file
        items: list[tuple[EntryRead, BlockRead]] = []
        start = stop = 0
        for read in entry_reads:
            offset = read.extent.offset
            for block in read.blocks:
                first, end = offset + block.start, offset + block.stop
                if items and (not 0 <= first - stop <= max_gap or end - start > max_bytes):
                    yield RangeRequest(store, file, start, stop, items)
                    items = []
                if not items:
                    start = first
                items.append((read, block))
                stop = end
        if items:
            yield RangeRequest(store, file, start, stop, items)


def _by_file(reads: Iterable[EntryRead]) -> Iterator[list[EntryRead]]:
    """The reads of each file, front to back."""
    files: defaultdict[tuple[str, int], list[EntryRead]] = defaultdict(list)
    for read in reads:
        files[read.extent.file, id(read.extent.store)].append(read)
    for key in sorted(files):
        yield sorted(files[key], key=attrgetter("extent.offset"))


def scratch_bytes(request: RangeRequest) -> int:
    """How many of a request's bytes do not go straight to a target."""
    in_place = sum([block.stop - block.start for _, block in request.items if not block.copies])
    return request.stop - request.start - in_place


def buffers_for(request: RangeRequest, scratch: memoryview) -> tuple[list[memoryview], list[memoryview]]:
    """Choose where a request's bytes land: in the targets where they can, and else in `scratch`.

    Returns the buffers for the whole range in order, gaps included, and the buffer of each block read.
    """
    whole_range, per_block = [], []
    position, used = request.start, 0
    for read, block in request.items:
        gap = read.extent.offset + block.start - position
        if gap:
            whole_range.append(scratch[used : used + gap])
            used += gap
        length = block.stop - block.start
        if block.copies:
            buffer = scratch[used : used + length]
            used += length
        else:
            buffer = read.target[block.target : block.target + length]
        whole_range.append(buffer)
        per_block.append(buffer)
        position += gap + length
    return whole_range, per_block


def check_and_copy(items: list[tuple[EntryRead, BlockRead]], buffers: list[memoryview]) -> int:
    """Check each block read's bytes while they are in cache, and copy those that did not land in place.

    Returns the bytes of the deltas that it has read on the way.
    """
    deltas = coded.fetch_deltas(items)
    for index, (read, block) in enumerate(items):
        extent, plain = read.extent, buffers[index]
        if extent.coding is not None:
            plain = coded.decode(extent, block.block, plain)
        elif extent.hashes is not None:
            _check_hashes(extent, extent.hashes, block.start // extent.block_size, plain)
        if read.delta is not None:
            plain = coded.decode(read.delta, block.block, deltas[index], base=plain)
        if extent.rounds_to is not None:
            rounded = round_float32(plain, extent.rounds_to)
            scatter(block.copies, extent.rounds_to.itemsize, rounded, read.target)
        elif block.copies:
            scatter(block.copies, extent.itemsize, plain, read.target)
    return sum(map(len, deltas.values()))


def _check_hashes(extent: Extent, hashes: bytes, first_block: int, buffer: memoryview) -> None:
    size = extent.block_size
    if extent.nbytes <= size and xxh3_64_digest(buffer) == hashes:  # spares small tensors the slicing
        return
    at = first_block * HASH_BYTES
    for start in range(0, len(buffer), size):
        if xxh3_64_digest(buffer[start : start + size]) != hashes[at : at + HASH_BYTES]:
            raise extent.damaged_block(at // HASH_BYTES)
        at += HASH_BYTES
