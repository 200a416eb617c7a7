"""The planner: intersects the layouts that are stored with the one that is wanted."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
        touched_from = max((low - self.source - row_span) // stride + 1, 0)
        touched_to = min(-((self.source - high) // stride), count)
        inside_from = min(max(-((self.source - low) // stride), touched_from), touched_to)
        inside_to = max(min((high - self.source - row_span) // stride + 1, touched_to), inside_from)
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


class Plan(NamedTuple):
    """The copies out of each stored layout, by its index, and how many wanted elements none of them holds."""

    copies: dict[int, tuple[Copy, ...]]
    missing: int


class Planner:
    """Plans reads from stored layouts that do not overlap.

    `strides` gives the memory order of each stored tensor, where it is not row-major.
    """

    def __init__(self, stored: Sequence[Layout], strides: Sequence[Shape | None] | None = None) -> None:
        found = [
            (region, index)
            for index, layout in enumerate(stored)
            for region in (regions(layout, strides[index]) if strides and strides[index] else layout._regions)
        ]
        # Sorted along the dimension that is cut most often, a search skips most regions.
        dims = range(len(found[0][0].box)) if found else ()
        self._dim = max(dims, key=lambda dim: len({region.box[dim] for region, _ in found}), default=None)
        self._stored = sorted(found, key=lambda item: self._interval(item[0].box))
        self._starts = [self._interval(region.box)[0] for region, _ in self._stored]
        stops = (self._interval(region.box)[1] for region, _ in self._stored)
        self._reach = list(itertools.accumulate(stops, max))

    def _interval(self, box: Box) -> tuple[int, int]:
        return (0, 1) if self._dim is None else box[self._dim]

    def plan(self, wanted: Layout, strides: Shape | None = None) -> Plan:
        """How to fill a tensor that has the layout `wanted`, and `strides` if it is not row-major."""
        copies = defaultdict(list)
        missing = wanted._real
        for target in regions(wanted, strides) if strides else wanted._regions:
            start, stop = self._interval(target.box)
            near = slice(bisect.bisect_right(self._reach, start), bisect.bisect_left(self._starts, stop))
            for source, index in self._stored[near]:
                if (common := intersect(source.box, target.box)) is not None:
                    copies[index].append(_copy(common, source, target))
                    missing -= volume(common)
        return Plan({index: _joined(found) for index, found in copies.items()}, missing)


def _offset(box: Box, region: Region) -> int:
    steps = zip(box, region.box, region.strides, strict=True)
    return region.offset + sum([(start - origin) * stride for (start, _), (origin, _), stride in steps])


def _copy(box: Box, source: Region, target: Region) -> Copy:
    """The copy of `box`, in as few dimensions as the two memory orders allow."""
    dims: list[tuple[int, int, int]] = []
    for here, there, size in sorted(zip(source.strides, target.strides, box_shape(box), strict=True))[::-1]:
        if size == 1:
            continue
        if dims and dims[-1][1:] == (size * here, size * there):
            size *= dims.pop()[0]
        dims.append((size, here, there))
    sizes, source_strides, target_strides = zip(*dims, strict=True) if dims else ((), (), ())
    return Copy(sizes, _offset(box, source), source_strides, _offset(box, target), target_strides)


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
