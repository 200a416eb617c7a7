"""Builds tensors out of runs of elements that lie in other stored tensors, without reading any of them."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardfmt.errors import UnsupportedError
from shardfmt.format.catalogue import Placement, TensorInfo
from shardfmt.layout import Layout
from shardfmt.layout.layout import window
from shardfmt.layout.planner import CopyPlan


class ElementRun(NamedTuple):
    """Neighbouring elements of one piece of a stored tensor, which make up `layout` of a new tensor."""

    layout: Layout
    stored: TensorInfo
    piece: int
    """The index of the piece."""
    first: int = 0
    """Where the run starts in the piece's row-major order."""


class RunPlacement(Placement):
    """Pieces that are runs of other pieces.

    Where a DCP chunk's elements start is known only once its header is read, so each plan asks the stored
    tensor's own placement.
    """

    def __init__(self, runs: Iterable[ElementRun]) -> None:
        self.runs = tuple(runs)
        super().__init__(
            run.stored.pieces[run.piece]._replace(layout=run.layout, rank=None, strides=None)
            for run in self.runs
        )

    def plan(self, wanted: Layout) -> CopyPlan:
        plan = super().plan(wanted)
        copies = {}
        for index, found in plan.copies.items():
            skip = _start_of(self.runs[index])
            copies[index] = tuple(copy._replace(source=copy.source + skip) for copy in found)
        return CopyPlan(copies, plan.missing)


def _start_of(run: ElementRun) -> int:
    """How many elements after its piece's `offset` the run starts."""
    layout = run.stored.pieces[run.piece].layout
    copies = run.stored.placement.plan(layout).copies[run.piece]
    if len(copies) > 1 or not copies[0].contiguous:
        raise UnsupportedError(
            f"{run.stored.name} is stored with strides, such as those of a transposed tensor, and cannot be "
            "divided or joined; load it in its trainer and save it contiguous"
        )
    return copies[0].source + run.first


class FlatTensor:
    """A stored tensor of one dimension that holds several parameters' shards, one after the other."""

    def __init__(self, tensor: TensorInfo) -> None:
        self.tensor = tensor

    @cached_property
    def _bounds(self) -> Sequence[tuple[int, int, int]]:
        """The start, the stop and the index of each piece, in order."""
        bounds = []
        for index, piece in enumerate(self.tensor.pieces):
            ((start, stop),) = piece.layout._boxes[0][1]
            bounds.append((start, stop, index))
        return sorted(bounds)

    def runs(self, start: int, layout: Layout) -> Iterator[ElementRun]:
        """The runs that give the shard `layout`, whose elements lie here from `start` on."""
        stop = start + layout._numel
        first = bisect.bisect_right(self._bounds, start, key=lambda bound: bound[1])
        for piece_start, piece_stop, index in self._bounds[first:]:
            low, high = max(start, piece_start), min(stop, piece_stop)
            if low >= high:
                return
            yield ElementRun(window(layout, low - start, high - start), self.tensor, index, low - piece_start)
