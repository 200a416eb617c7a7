"""Read-once loading: where ranks want the same bytes of a file, one reads them and passes them on.

Ranks do this in read groups, over gloo connections of their own, so it works under any default backend and
never meets the trainer's collectives. Whoever receives a block checks its hash.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from msgspec.structs import replace

from shardfmt.distributed.messages import Round, compress, decode, decompress, encode
from shardfmt.distributed.team import Team
from shardfmt.engine.progress import Meter
from shardfmt.engine.read.blocks import BlockRead
from shardfmt.engine.read.extents import EntryRead
from shardfmt.engine.read.requests import check_and_copy
from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.tensors import memory_of
from shardfmt.engine.threads import run_all
from shardfmt.errors import RankError
from shardfmt.training.load.gloo_group import GlooGroup, connect_in_groups
from shardfmt.training.load.plan import TensorLoad
from shardfmt.training.load.read import read_tensors

READ_GROUP_RANKS = 64  # gloo connects every pair, so a read group must not grow with the job
_SHARE_FROM = 1.25  # times the stored bytes: below this, passing blocks on costs more than it saves
_CELL_BYTES = 4 << 20
_BATCH_BYTES = 48 << 20  # what one rank holds of cells at a time


class _Cell(NamedTuple):
    """The unit of sharing: the block reads that start within one stretch of a file."""

    file: str
    number: int


class _ByteRange(NamedTuple):
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class _Needs(NamedTuple):
    """What one rank is about to read."""

    ranges: list[tuple[_Cell, _ByteRange]]
    has_more: bool


class _SharedCell(NamedTuple):
    cell: _Cell
    reader: int
    span: _ByteRange
    wanted: dict[int, _ByteRange]
    """The part of `span` that each rank needs."""


_BlocksByCell = dict[_Cell, list[tuple[EntryRead, BlockRead]]]


class _Demand(NamedTuple):
    """What one rank would read by itself."""

    touched_bytes: float
    tensor_bytes: dict[str, int]
    """The whole size of each tensor that it reads from."""


_SHARE = Round("share reads", _Demand, bool)


class _Abandoned(Exception):
    """Another rank of the read group has failed, and will say why through the team."""


def read_on_all_ranks(
    team: Team, source: Source, loads: Sequence[TensorLoad], meter: Meter, read_once: bool | None
) -> None:
    """Fill this rank's tensors, together with the other ranks if rank 0's `read_once` says so.

    None leaves that to the store and the demand. Nothing is written to a tensor before every rank has made
    this call. If another rank fails, it may return early, and the team's next round raises that failure.
    """
    peers = None
    if team.size > 1 and _agree_to_share(team, source, loads, read_once):
        peers = connect_in_groups(team, READ_GROUP_RANKS)
    if peers is None:
        read_tensors(loads, source, meter)
        return
    group = _ReadGroup(peers, source, meter)
    try:
        read_tensors(loads, source, meter, shared_read=group.read)
        group.finish()
    except _Abandoned:
        pass
    except Exception:
        with suppress(RankError):
            group.fail()
        raise
    except BaseException:
        peers.close()
        raise


def _agree_to_share(team: Team, source: Source, loads: Sequence[TensorLoad], read_once: bool | None) -> bool:
    touched_bytes, tensor_bytes = 0.0, {}
    if read_once is None and source.store.remote:
        for load in loads:
            tensor = load.tensor
            tensor_bytes[tensor.name] = tensor.nbytes
            for copies in tensor.placement.plan(load.shard.layout).copies.values():
                touched_bytes += sum(copy.span for copy in copies) * tensor.dtype.itemsize

    def decide(demands: list[_Demand]) -> bool:
        if source.catalogue.partial:  # each node has files of its own
            return False
        if read_once is not None:
            return bool(read_once)
        stored: dict[str, int] = {}
        for demand in demands:
            stored.update(demand.tensor_bytes)
        return sum(demand.touched_bytes for demand in demands) > _SHARE_FROM * sum(stored.values())

    return team.agree(_SHARE, _Demand(touched_bytes, tensor_bytes), decide)


class _ReadGroup:
    """One rank's side of the shared reads. The ranks go in step, and vote before each exchange."""

    def __init__(self, peers: GlooGroup, source: Source, meter: Meter) -> None:
        self._peers, self._source, self._meter = peers, source, meter
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def read(self, requests: list[Request]) -> None:
        self._read_together(self._source.plan(requests), has_more=True)

    def finish(self) -> None:
        """Serve the others until they are done too."""
        while self._read_together([], has_more=False):
            pass

    def fail(self) -> None:
        """Tell the others to stop, at the vote that they come to next."""
        if not self._peers.closed:
            self._peers.maximum([0, True])

    def _vote(self, number: int = 0) -> int:
        """The largest `number` of any rank. Raises `_Abandoned` if one has failed."""
        largest, any_failed = self._peers.maximum([number, False])
        if any_failed:
            raise _Abandoned
        return largest

    def _read_together(self, reads: list[EntryRead], has_more: bool) -> bool:
        """Carry out `reads`, and serve those of the others. Returns whether any rank may have more."""
        blocks = self._blocks_by_cell(reads)
        ranges = [(cell, _hull([_range_of(*item) for item in items])) for cell, items in blocks.items()]
        message = compress(encode(_Needs(ranges, has_more)))
        gathered = self._peers.all_gather(message, most_bytes=self._vote(len(message)))
        needs = [decode(decompress(data), _Needs) for data in gathered]

        shared = _shared_cells(needs)
        own_shared = {item.cell for item in shared if self._peers.rank in item.wanted}
        self._source.run([self._without(own_shared, read) for read in reads], self._meter)
        for batch in _batches(shared):
            self._pass_on([item for item in batch if item.cell in own_shared], blocks)
        return any(need.has_more for need in needs)

    def _can_share(self, read: EntryRead) -> bool:
        return read.extent.store.url() == self._source.store_of(read.extent.file).url()

    def _blocks_by_cell(self, reads: list[EntryRead]) -> _BlocksByCell:
        blocks: _BlocksByCell = defaultdict(list)
        for read in filter(self._can_share, reads):
            for block in read.blocks:
                blocks[_cell_of(read, block)].append((read, block))
        return blocks

    def _without(self, cells: set[_Cell], read: EntryRead) -> EntryRead:
        if not self._can_share(read):
            return read
        return replace(read, blocks=[block for block in read.blocks if _cell_of(read, block) not in cells])

    def _pass_on(self, batch: list[_SharedCell], blocks: _BlocksByCell) -> None:
        """Read this rank's cells of a batch, exchange them, and deliver the blocks that it needs."""
        rank = self._peers.rank
        held = [item.span if item.reader == rank else item.wanted[rank] for item in batch]
        offsets = list(itertools.accumulate((part.nbytes for part in held), initial=0))
        if len(self._buffer) < offsets[-1]:
            self._buffer = torch.empty(max(offsets[-1], _BATCH_BYTES), dtype=torch.uint8, device="cpu")
        memory = memory_of(self._buffer)

        def place(index: int, part: _ByteRange) -> slice:
            """Where a part of the batch's cell `index` lies in the buffer."""
            start = offsets[index] + part.start - held[index].start
            return slice(start, start + part.nbytes)

        def fetch(index: int) -> None:
            span = held[index]
            self._source.fetch(batch[index].cell.file, span.start, [memory[place(index, span)]], span.nbytes)

        run_all(fetch, [i for i, item in enumerate(batch) if item.reader == rank], self._source.threads)
        self._vote()

        sends, receives = [], []
        for index, item in enumerate(batch):
            if item.reader != rank:
                receives.append((item.reader, self._buffer[place(index, held[index])]))
                continue
            for peer, part in item.wanted.items():
                if peer != rank:
                    sends.append((peer, self._buffer[place(index, part)]))
        self._peers.transfer(sends, receives)

        for index, item in enumerate(batch):
            own_blocks = blocks[item.cell]
            self._deliver(own_blocks, [memory[place(index, _range_of(*block))] for block in own_blocks])

    def _deliver(self, blocks: list[tuple[EntryRead, BlockRead]], buffers: list[memoryview]) -> None:
        with self._source.gone_is_not_damage():
            check_and_copy(blocks, buffers)
        for (read, block), buffer in zip(blocks, buffers, strict=True):
            if not block.copies:  # a rank that reads for itself has such a block land in place
                read.target[block.target : block.target + len(buffer)] = buffer
        self._meter.advance(sum(map(len, buffers)))


def _range_of(read: EntryRead, block: BlockRead) -> _ByteRange:
    return _ByteRange(read.extent.offset + block.start, read.extent.offset + block.stop)


def _cell_of(read: EntryRead, block: BlockRead) -> _Cell:
    return _Cell(read.extent.file, (read.extent.offset + block.start) // _CELL_BYTES)


def _hull(ranges: Sequence[_ByteRange]) -> _ByteRange:
    return _ByteRange(min(part.start for part in ranges), max(part.stop for part in ranges))


def _shared_cells(needs: list[_Needs]) -> list[_SharedCell]:
    """The cells in which ranks' needs overlap. The ranks that want one take turns to be its reader."""
    wanted_by_cell: defaultdict[_Cell, dict[int, _ByteRange]] = defaultdict(dict)
    for rank, need in enumerate(needs):
        for cell, part in need.ranges:
            wanted_by_cell[cell][rank] = part
    loads, shared = [0] * len(needs), []
    # Side by side through the files, so that each batch has work for the ranks of every stage.
    for cell in sorted(wanted_by_cell, key=lambda cell: (cell.number, cell.file)):
        wanted = wanted_by_cell[cell]
        span = _hull(list(wanted.values()))
        if sum(part.nbytes for part in wanted.values()) > span.nbytes:
            reader = min(wanted, key=loads.__getitem__)
            loads[reader] += span.nbytes
            shared.append(_SharedCell(cell, reader, span, wanted))
    return shared


def _batches(shared: list[_SharedCell]) -> Iterator[list[_SharedCell]]:
    """Runs of cells, of which no rank needs more than fits in its buffer."""
    batch: list[_SharedCell] = []
    held: defaultdict[int, int] = defaultdict(int)
    for item in shared:
        if batch and any(held[rank] + item.span.nbytes > _BATCH_BYTES for rank in item.wanted):
            yield batch
            batch, held = [], defaultdict(int)
        batch.append(item)
        for rank in item.wanted:
            held[rank] += item.span.nbytes
    if batch:
        yield batch
