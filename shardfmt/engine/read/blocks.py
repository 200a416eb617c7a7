"""Turns the planner's copies into reads of whole blocks, and carries out the copies."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import msgspec

from shardfmt.layout import Copy, Shape

RUN_BYTES = 1 << 20  # the most that one read takes, so that it is still in cache when it is hashed


class BlockRead(msgspec.Struct, frozen=True, gc=False):
    """Bytes `start` to `stop` of an entry, and where they go.

    With no `copies`, they are read straight to the byte offset `target`. Otherwise they are read to a buffer,
    and the copies' sources count from the start of that.
    """

    start: int
    stop: int
    target: int
    copies: tuple[Copy, ...]
    block: int = -1
    """In a coded entry and its base, where a read takes just one block: its number."""


@lru_cache(maxsize=256)
def plan_block_reads(
    copies: tuple[Copy, ...], itemsize: int, block_size: int, hashed_bytes: int | None, in_place: bool = True
) -> list[BlockRead]:
    """Plan the reads of the blocks that `copies` touch.

    Args:
        hashed_bytes: The size of the entry, if it has checksums. Reads then take whole blocks.
        in_place: Whether a block may be read straight into the target.
    """
    per_block = block_size // itemsize
    reads: list[BlockRead] = []
    for index, inside in sorted(_by_block(copies, per_block).items()):
        if not inside:  # a strided copy steps over this block
            continue
        if hashed_bytes is None:
            first = min(copy.source for copy in inside)
            end = max(copy.source + copy.span for copy in inside)
        else:
            first = index * per_block
            end = min(first + per_block, hashed_bytes // itemsize)
        wanted_as_stored = len(inside) == 1 and inside[0].contiguous and inside[0].span == end - first
        if in_place and wanted_as_stored:
            _append_or_join(
                reads, BlockRead(first * itemsize, end * itemsize, inside[0].target * itemsize, ())
            )
        else:
            moved = tuple([copy._replace(source=copy.source - first) for copy in inside])
            reads.append(BlockRead(first * itemsize, end * itemsize, 0, moved))
    return reads


def _by_block(copies: tuple[Copy, ...], per_block: int) -> dict[int, list[Copy]]:
    """Cut the copies at the bounds of the source's blocks, and sort the parts by block."""
    parts: defaultdict[int, list[Copy]] = defaultdict(list)
    for copy in copies:
        first_block = copy.source // per_block
        last_block = (copy.source + copy.span - 1) // per_block
        for index in range(first_block, last_block + 1):
            parts[index] += copy.clip(index * per_block, (index + 1) * per_block)
    return parts


def _append_or_join(reads: list[BlockRead], read: BlockRead) -> None:
    """Blocks that go straight to neighbouring places become one read, of up to `RUN_BYTES`."""
    if reads and read.start % RUN_BYTES:
        last = reads[-1]
        last_target_end = last.target + last.stop - last.start
        if not last.copies and read.start == last.stop and read.target == last_target_end:
            reads[-1] = BlockRead(last.start, read.stop, last.target, ())
            return
    reads.append(read)


def scatter(copies: tuple[Copy, ...], itemsize: int, source: memoryview, target: memoryview) -> None:
    """Carry out `copies` from one buffer to another."""
    for copy in copies:
        if copy.contiguous:
            source_start, target_start = copy.source * itemsize, copy.target * itemsize
            length = copy.span * itemsize
            target[target_start : target_start + length] = source[source_start : source_start + length]
        else:
            view = _strided(source, itemsize, copy.size, copy.source, copy.source_strides)
            _strided(target, itemsize, copy.size, copy.target, copy.target_strides)[...] = view


def _strided(memory: memoryview, itemsize: int, size: Shape, offset: int, strides: Shape) -> Any:
    """Elements are moved as unsigned integers, so that every dtype takes this one path, bit for bit."""
    import numpy  # slow to import, and most commands never get here

    byte_strides = [stride * itemsize for stride in strides]
    return numpy.ndarray(size, f"u{itemsize}", memory, offset * itemsize, byte_strides)


def zero(memory: memoryview) -> None:
    import numpy

    numpy.frombuffer(memory, "u1").fill(0)
