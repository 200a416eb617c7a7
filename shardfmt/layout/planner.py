"""The planner: intersects the layouts that are stored with the one that is wanted."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardfmt.integers import ceil_div
from shardfmt.layout.boxes import Box, Shape, box_shape, intersect, volume
from shardfmt.layout.layout import Layout, Region, regions


class Copy(NamedTuple):
    """A strided copy, counted in elements. Dimensions come in falling order of source stride."""

    size: Shape
    source: int
    source_strides: Shape
    target: int
    target_strides: Shape

    @property
    def span(self) -> int:
        """The distance in the source from the first element to just past the last."""
        return 1 + sum([(n - 1) * stride for n, stride in zip(self.size, self.source_strides, strict=True)])

    @property
    def contiguous(self) -> bool:
        return not self.size or self.source_strides == self.target_strides == (1,)

    def clip(self, low: int, high: int) -> Iterator[Copy]:
        """The parts of this copy whose source lies from `low` up to `high`."""
        end = self.source + self.span
        if end <= low or high <= self.source:
            return
        if low <= self.source and end <= high:
            yield self
            return
        count, stride = self.size[0], self.source_strides[0]
        row_span = end - self.source - (count - 1) * stride

        def rows_starting_before(position: int) -> int:
            return min(max(ceil_div(position - self.source, stride), 0), count)

        # Rows that lie wholly inside stay one copy. Those that cross a bound are clipped one by one.
        touched_from = rows_starting_before(low - row_span + 1)
        touched_to = rows_starting_before(high)
        inside_from = rows_starting_before(low)
        inside_to = max(rows_starting_before(high - row_span + 1), inside_from)
        for row in range(touched_from, inside_from):
            yield from self._rows(row, row + 1).clip(low, high)
        if inside_from < inside_to:
            yield self._rows(inside_from, inside_to)
        for row in range(inside_to, touched_to):
            yield from self._rows(row, row + 1).clip(low, high)

    def _rows(self, start: int, stop: int) -> Copy:
        size, source, source_strides, target, target_strides = self
        source, target = source + start * source_strides[0], target + start * target_strides[0]
        if stop - start == 1:
            return Copy(size[1:], source, source_strides[1:], target, target_strides[1:])
        return Copy((stop - start, *size[1:]), source, source_strides, target, target_strides)


class CopyPlan(NamedTuple):
    """The copies out of each stored layout, by its index, and how many wanted elements none of them holds."""

    copies: dict[int, tuple[Copy, ...]]
    missing: int


class Planner:
    """Plans reads from stored layouts that do not overlap.

    `strides` gives the memory order of each stored tensor, where it is not row-major.
    """

    def __init__(self, stored: Sequence[Layout], strides: Sequence[Shape | None] | None = None) -> None:
        found: list[tuple[Region, int]] = []
        for index, layout in enumerate(stored):
            own_strides = strides[index] if strides else None
            found += [(region, index) for region in _regions(layout, own_strides)]
        # Sorted along the dimension that is cut most often, a search skips most regions.
        dims = range(len(found[0][0].box)) if found else ()
        self._dim = max(dims, key=lambda dim: len({region.box[dim] for region, _ in found}), default=None)
        self._stored = sorted(found, key=lambda item: self._interval(item[0].box))
        self._starts = [self._interval(region.box)[0] for region, _ in self._stored]
        stops = (self._interval(region.box)[1] for region, _ in self._stored)
        self._reach = list(itertools.accumulate(stops, max))  # how far any region up to each one reaches

    def _interval(self, box: Box) -> tuple[int, int]:
        return (0, 1) if self._dim is None else box[self._dim]

    def plan(self, wanted: Layout, strides: Shape | None = None) -> CopyPlan:
        """How to fill a tensor that has the layout `wanted`, and `strides` if it is not row-major."""
        copies = defaultdict(list)
        missing = wanted._real
        for target in _regions(wanted, strides):
            start, stop = self._interval(target.box)
            near = slice(bisect.bisect_right(self._reach, start), bisect.bisect_left(self._starts, stop))
            for source, index in self._stored[near]:
                if (common := intersect(source.box, target.box)) is not None:
                    copies[index].append(_copy(common, source, target))
                    missing -= volume(common)
        return CopyPlan({index: _joined(found) for index, found in copies.items()}, missing)


def _regions(layout: Layout, strides: Shape | None) -> list[Region]:
    if strides:
        return regions(layout, strides)
    return layout._regions  # those of row-major memory are cached


def _offset(box: Box, region: Region) -> int:
    """Where the first element of `box`, a part of `region`, lies in the region's memory."""
    steps = zip(box, region.box, region.strides, strict=True)
    return region.offset + sum([(start - origin) * stride for (start, _), (origin, _), stride in steps])


def _copy(box: Box, source: Region, target: Region) -> Copy:
    """The copy of `box`, in as few dimensions as the two memory orders allow."""
    sizes: list[int] = []
    source_strides: list[int] = []
    target_strides: list[int] = []
    dimensions = zip(source.strides, target.strides, box_shape(box), strict=True)
    for source_stride, target_stride, size in sorted(dimensions, reverse=True):
        if size == 1:
            continue
        if (
            sizes
            and source_strides[-1] == size * source_stride
            and target_strides[-1] == size * target_stride
        ):
            # On both sides this dimension fills one step of the one before, so the two are one.
            sizes[-1] *= size
            source_strides[-1], target_strides[-1] = source_stride, target_stride
        else:
            sizes.append(size)
            source_strides.append(source_stride)
            target_strides.append(target_stride)
    return Copy(
        tuple(sizes), _offset(box, source), tuple(source_strides), _offset(box, target), tuple(target_strides)
    )


def _joined(copies: list[Copy]) -> tuple[Copy, ...]:
    """Join contiguous neighbours, so that a shard read in the layout it was saved in is one copy."""
    joined: list[Copy] = []
    for copy in sorted(copies, key=lambda copy: copy.source):
        if joined and copy.contiguous and (last := joined[-1]).contiguous:
            length = last.span
            if (copy.source, copy.target) == (last.source + length, last.target + length):
                joined[-1] = Copy((length + copy.span,), last.source, (1,), last.target, (1,))
                continue
        joined.append(copy)
    return tuple(joined)
