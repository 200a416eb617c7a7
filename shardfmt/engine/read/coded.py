"""Plans and decodes the reads of coded entries.

A block that is a delta is read as the block of its base, which has most of its bytes. So those reads are
merged, and shared between ranks, like any others. The deltas are fetched when the base's blocks have come.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace
from xxhash import xxh3_64_digest

from shardfmt.engine.read.blocks import BlockRead, plan_block_reads
from shardfmt.engine.read.extents import Coding, EntryRead, Extent
from shardfmt.engine.read.headers import read_fully
from shardfmt.errors import DamagedError
from shardfmt.format.coded_table import Method
from shardfmt.layout import Copy

_HASH_OF_NOTHING = xxh3_64_digest(b"")
_DELTA_GAP_BYTES = 64 << 10  # cheaper to read through than to make another request


def plan_coded_reads(
    extent: Extent, coding: Coding, copies: tuple[Copy, ...], target: memoryview
) -> list[EntryRead]:
    """Plan the reads that carry out `copies`: from the entry itself, and from its base."""
    own: list[BlockRead] = []
    unchanged: list[BlockRead] = []
    changed: list[BlockRead] = []
    for read in plan_block_reads(copies, extent.itemsize, extent.block_size, extent.nbytes, in_place=False):
        block = read.start // extent.block_size
        method = _checked_method(extent, coding, block)
        if coding.base is None or not method.needs_base:
            own.append(_as_stored(extent, read))
        elif method is Method.SAME:
            if coding.table.stored_hash(coding.first_block + block) != _HASH_OF_NOTHING:
                raise extent.damaged_block(block)
            if coding.base.block_hash(block) != extent.block_hash(block):
                raise extent.damaged_block(block, "is listed as unchanged, but its base has another checksum")
            unchanged.append(_in_place(coding.base, _as_stored(coding.base, read), extent.itemsize))
        else:
            changed.append(_as_stored(coding.base, read))
    reads = [EntryRead(extent, own, target)]
    if coding.base is not None:
        base = replace(coding.base, itemsize=extent.itemsize)
        reads += [EntryRead(base, unchanged, target), EntryRead(base, changed, target, delta=extent)]
    return [read for read in reads if read.blocks]


def _checked_method(extent: Extent, coding: Coding, block: int) -> Method:
    try:
        coding.table.check_row(coding.first_block + block, extent.block_bytes(block), coding.base is not None)
    except DamagedError as error:
        raise extent.damaged_block(block, f"cannot be decoded: {error}") from None
    return coding.table.method(coding.first_block + block)


def _as_stored(extent: Extent, read: BlockRead) -> BlockRead:
    """The read of one whole block, with its range moved from the plain bytes to the stored ones."""
    block = read.start // extent.block_size
    if extent.coding is None:
        return replace(read, block=block)
    _checked_method(extent, extent.coding, block)
    start, stop = _stored_range(extent.coding, block)
    return replace(read, start=start - extent.offset, stop=stop - extent.offset, block=block)


def _stored_range(coding: Coding, block: int) -> tuple[int, int]:
    """Where a block lies in its file."""
    row = coding.first_block + block
    return coding.table.offsets[row], coding.table.offsets[row + 1]


def _in_place(base: Extent, read: BlockRead, itemsize: int) -> BlockRead:
    """A plain block that is wanted as it is stored goes straight to its target."""
    copy, *others = read.copies
    if (
        base.coding is None
        and not others
        and copy.contiguous
        and copy.span * itemsize == read.stop - read.start
    ):
        return replace(read, target=copy.target * itemsize, copies=())
    return read


def decode(extent: Extent, block: int, stored: memoryview, base: memoryview | None = None) -> memoryview:
    """Check a block's stored bytes, decode them, and check the result."""
    from shardfmt.format.block_codec import decode_block  # slow to import, and most checkpoints are plain

    coding = extent.coding
    if coding is None:
        raise ValueError(f"{extent.key} is not coded")
    row = coding.first_block + block
    if xxh3_64_digest(stored) != coding.table.stored_hash(row):
        raise extent.damaged_block(block)
    try:
        plain = decode_block(
            coding.table.method(row), stored, extent.block_bytes(block), coding.itemsize, base
        )
    except DamagedError as error:
        raise extent.damaged_block(block, f"cannot be decoded: {error}") from None
    if xxh3_64_digest(plain) != extent.block_hash(block):
        raise extent.damaged_block(block, "does not match its checksum once it is decoded")
    return plain


def fetch_deltas(items: Sequence[tuple[EntryRead, BlockRead]]) -> dict[int, memoryview]:
    """The stored deltas for those of `items` that need one, by their index. Neighbours take one request."""
    wanted: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
    extents: dict[str, Extent] = {}
    for index, (read, block) in enumerate(items):
        if read.delta is not None and read.delta.coding is not None:
            wanted[read.delta.file].append((*_stored_range(read.delta.coding, block.block), index))
            extents[read.delta.file] = read.delta
    deltas = {}
    for file, ranges in wanted.items():
        for neighbours in _neighbours(sorted(ranges)):
            first, end = neighbours[0][0], neighbours[-1][1]
            data = memoryview(bytearray(end - first))
            read_fully(extents[file].store, file, first, [data], end - first)
            for start, stop, index in neighbours:
                deltas[index] = data[start - first : stop - first]
    return deltas


def _neighbours(ranges: list[tuple[int, int, int]]) -> list[list[tuple[int, int, int]]]:
    groups = [[ranges[0]]]
    for item in ranges[1:]:
        if item[0] - groups[-1][-1][1] <= _DELTA_GAP_BYTES:
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups
