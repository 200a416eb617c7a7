"""Block reads: merged into requests, checked against their hashes, and delivered."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_digest

from shardfmt.engine.steps import Step, scatter
from shardfmt.format.header import HASH_BYTES
from shardfmt.format.strict_json import brief, damaged
from shardfmt.storage import Store


class Extent(NamedTuple):
    """Where an entry lies, and the hashes of its blocks if its format has them."""

    file: str
    key: str
    offset: int
    nbytes: int
    itemsize: int
    block_size: int
    hashes: bytes | None


class Read(NamedTuple):
    """What one wanted tensor takes from one entry."""

    extent: Extent
    steps: list[Step]
    target: memoryview


class Batch(NamedTuple):
    """Steps that one request to the store serves: bytes `start` to `stop` of `file`."""

    file: str
    start: int
    stop: int
    items: list[tuple[Read, Step]]


def batches(reads: Iterable[Read], most: int, gap: int) -> Iterator[Batch]:
    """Merge nearby steps into requests of up to `most` bytes, which skip at most `gap` at a time."""
    file, start, stop = "", 0, 0
    items: list[tuple[Read, Step]] = []
    for read in sorted(reads, key=lambda read: (read.extent.file, read.extent.offset)):
        extent = read.extent
        for step in read.steps:
            first, end = extent.offset + step.start, extent.offset + step.stop
            if not items or extent.file != file or not 0 <= first - stop <= gap or end - start > most:
                if items:
                    yield Batch(file, start, stop, items)
                file, start, items = extent.file, first, []
            items.append((read, step))
            stop = end
    if items:
        yield Batch(file, start, stop, items)


def scratch_bytes(batch: Batch) -> int:
    return (
        batch.stop - batch.start - sum([step.stop - step.start for _, step in batch.items if not step.copies])
    )


def buffers_for(batch: Batch, scratch: memoryview) -> tuple[list[memoryview], list[memoryview]]:
    """Where the bytes of `batch` land: for all of them in turn, and for each step."""
    everything, per_step = [], []
    position, used = batch.start, 0
    for (extent, _, target), (start, stop, to, copies) in batch.items:
        if skipped := extent.offset + start - position:
            everything.append(scratch[used : used + skipped])
            used += skipped
        if copies:
            buffer = scratch[used : used + stop - start]
            used += stop - start
        else:
            buffer = target[to : to + stop - start]
        everything.append(buffer)
        per_step.append(buffer)
        position = extent.offset + stop
    return everything, per_step


def deliver(store: Store, items: list[tuple[Read, Step]], buffers: list[memoryview]) -> None:
    """Check each step's bytes while they are in cache, and copy on those that did not land in place."""
    for ((extent, _, target), step), buffer in zip(items, buffers, strict=True):
        if extent.hashes is not None:
            size, at = extent.block_size, step.start // extent.block_size * HASH_BYTES
            for start in range(0, len(buffer), size):
                if xxh3_64_digest(buffer[start : start + size]) != extent.hashes[at : at + HASH_BYTES]:
                    fault = f"block {at // HASH_BYTES} of {brief(extent.key)} does not match its checksum"
                    raise damaged(store.url(extent.file), fault)
                at += HASH_BYTES
        if step.copies:
            scatter(step.copies, extent.itemsize, buffer, target)
