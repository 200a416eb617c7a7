"""Read-once loading: where ranks want the same bytes of a file, one reads them and passes them on.

Ranks do this in crews, over a gloo group of their own, so it works under any default backend and never
meets the trainer's collectives. Whoever receives a block checks its hash.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardfmt.engine.board import pack, unpack
from shardfmt.engine.meter import Meter
from shardfmt.engine.reads import Read, deliver
from shardfmt.engine.source import Request, Source
from shardfmt.engine.steps import Step
from shardfmt.engine.team import Team
from shardfmt.engine.tensors import memory_of
from shardfmt.engine.threads import run_all
from shardfmt.errors import RankError
from shardfmt.training.transfer import host_tensor

CREW_RANKS = 64  # gloo connects every pair, so a crew must not grow with the job
_CELL_BYTES = 4 << 20  # the unit of sharing: the steps that start within one such stretch of a file
_ROUND_BYTES = 48 << 20  # what one rank holds of cells at a time

_Cell = tuple[str, int]
_Range = tuple[int, int]


class _Share(NamedTuple):
    cell: _Cell
    reader: int
    span: _Range
    wanted: dict[int, _Range]


class Abandoned(Exception):
    """Another rank of the crew has failed, and will say why through the team."""


class Crew:
    def __init__(self, team: Team, source: Source, meter: Meter, session: str) -> None:
        self._source, self._meter = source, meter
        index, self._rank = divmod(team.rank, CREW_RANKS)
        self._size = min(CREW_RANKS, team.size - index * CREW_RANKS)
        board: Any = team.seat.board
        c10d: Any = dist
        store = c10d.PrefixStore(f"shardfmt/{session}/crew{index}", board)
        self._group = c10d.ProcessGroupGloo(store, self._rank, self._size, timedelta(seconds=team.timeout))
        self._buffer = host_tensor((0,), torch.uint8, False)
        self._over = False

    def read(self, requests: list[Request]) -> None:
        self._wave(self._source.plan(requests), more=True)

    def finish(self) -> None:
        """Serve the others until they are done too."""
        while self._wave([], more=False):
            pass

    def fail(self) -> None:
        """Tell the crew to stop. Every rank's next meeting with this one is a `_vote`."""
        if not self._over:
            self._vote(failed=True)

    def _wait(self, works: Sequence[Any]) -> None:
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            self._over = True
            raise RankError(f"a rank that this one shares reads with has gone: {error}") from error

    def _vote(self, number: int = 0, failed: bool = False) -> int:
        """The largest `number` of any rank."""
        votes = torch.tensor([number, failed], dtype=torch.int64, device="cpu")
        self._wait([self._group.allreduce([votes], dist.ReduceOp.MAX)])
        self._over = bool(votes[1])
        if self._over and not failed:
            raise Abandoned
        return int(votes[0])

    def _gather(self, message: Any) -> list[Any]:
        data = pack(message)
        own = torch.zeros(self._vote(len(data)) + 8, dtype=torch.uint8, device="cpu")
        memory_of(own)[: len(data) + 8] = len(data).to_bytes(8, "little") + data
        everyone = [torch.empty_like(own) for _ in range(self._size)]
        self._wait([self._group.allgather([everyone], [own])])
        framed = [bytes(memory_of(each)) for each in everyone]
        return [unpack(each[8 : 8 + int.from_bytes(each[:8], "little")]) for each in framed]

    def _wave(self, reads: list[Read], more: bool) -> bool:
        """Returns whether any rank may have more to read."""
        cells: defaultdict[_Cell, list[tuple[Read, Step]]] = defaultdict(list)
        for read in reads:
            for step in read.steps:
                cells[read.extent.file, (read.extent.offset + step.start) // _CELL_BYTES].append((read, step))
        needs = [[*cell, *_hull([_range(*item) for item in items])] for cell, items in cells.items()]
        everyone = self._gather([more, needs])
        shares = _shares([needs for _, needs in everyone])
        shared = {share.cell for share in shares}
        alone = [
            read._replace(
                steps=[
                    s
                    for s in read.steps
                    if (read.extent.file, _range(read, s)[0] // _CELL_BYTES) not in shared
                ]
            )
            for read in reads
        ]
        self._source.run(alone, self._meter)
        for batch in _rounds(shares):
            self._round([share for share in batch if self._rank in share.wanted], cells)
        return any(more for more, _ in everyone)

    def _round(self, shares: list[_Share], cells: dict[_Cell, list[tuple[Read, Step]]]) -> None:
        held = [share.span if share.reader == self._rank else share.wanted[self._rank] for share in shares]
        places = list(itertools.accumulate((stop - start for start, stop in held), initial=0))
        if len(self._buffer) < places[-1]:
            self._buffer = host_tensor((max(places[-1], _ROUND_BYTES),), torch.uint8, False)
        memory = memory_of(self._buffer)

        def part(index: int, wanted: _Range) -> slice:
            shift = places[index] - held[index][0]
            return slice(wanted[0] + shift, wanted[1] + shift)

        def fetch(index: int) -> None:
            (file, _), (start, stop) = shares[index].cell, held[index]
            self._source.fetch(file, start, [memory[part(index, held[index])]], stop - start)

        run_all(
            fetch, [i for i, share in enumerate(shares) if share.reader == self._rank], self._source.threads
        )
        self._vote()
        works = []
        for index, (_, reader, _, wanted) in enumerate(shares):
            if reader != self._rank:
                works.append(self._group.recv([self._buffer[part(index, held[index])]], reader, 0))
            for rank in wanted.keys() - {reader} if reader == self._rank else ():
                works.append(self._group.send([self._buffer[part(index, wanted[rank])]], rank, 0))
        self._wait(works)
        for index, share in enumerate(shares):
            items = cells[share.cell]
            buffers = [memory[part(index, _range(*item))] for item in items]
            deliver(self._source.store, items, buffers)
            for (read, step), buffer in zip(items, buffers, strict=True):
                if not step.copies:
                    read.target[step.target : step.target + len(buffer)] = buffer
            self._meter.advance(sum(map(len, buffers)))


def _range(read: Read, step: Step) -> _Range:
    return read.extent.offset + step.start, read.extent.offset + step.stop


def _hull(ranges: Sequence[_Range]) -> _Range:
    return min(start for start, _ in ranges), max(stop for _, stop in ranges)


def _shares(needs: list[list[Any]]) -> list[_Share]:
    """The cells in which ranks' needs overlap. The ranks that want one take turns to be its reader."""
    cells: defaultdict[_Cell, dict[int, _Range]] = defaultdict(dict)
    for rank, listed in enumerate(needs):
        for file, index, start, stop in listed:
            cells[file, index][rank] = (start, stop)
    loads, shares = [0] * len(needs), []
    # Side by side through the files, so that each round has work for the ranks of every stage.
    for cell, wanted in sorted(cells.items(), key=lambda item: item[0][::-1]):
        start, stop = _hull(list(wanted.values()))
        if sum(end - first for first, end in wanted.values()) > stop - start:
            reader = min(wanted, key=loads.__getitem__)
            loads[reader] += stop - start
            shares.append(_Share(cell, reader, (start, stop), wanted))
    return shares


def _rounds(shares: list[_Share]) -> Iterator[list[_Share]]:
    batch: list[_Share] = []
    held: defaultdict[int, int] = defaultdict(int)
    for share in shares:
        size = share.span[1] - share.span[0]
        if batch and any(held[rank] + size > _ROUND_BYTES for rank in share.wanted):
            yield batch
            batch, held = [], defaultdict(int)
        batch.append(share)
        for rank in share.wanted:
            held[rank] += size
    if batch:
        yield batch
