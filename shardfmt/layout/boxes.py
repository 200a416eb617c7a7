"""Geometry of boxes: one half-open interval per dimension."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from shardfmt.errors import UsageError

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]

# Real layouts take a few steps per box and dimension. Only contrived ones, which would take hours, get near.
_SWEEP_STEPS = 1 << 16
_SWEEP_STEPS_PER_INTERVAL = 16


def full_box(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def box_shape(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return math.prod(box_shape(box))


def describe(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"


def intersect(first: Box, second: Box) -> Box | None:
    """The box that both cover, or None if they share no element."""
    common = []
    for (start, stop), (other_start, other_stop) in zip(first, second, strict=True):
        # This is the planner's innermost loop, and `max` and `min` would double its time.
        if other_start > start:
            start = other_start
        if other_stop < stop:
            stop = other_stop
        if start >= stop:
            return None
        common.append((start, stop))
    return tuple(common)


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous tensor."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


def window_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """The boxes, in order, that make up elements `start` to `stop` of the row-major order of `shape`."""
    if start >= stop:
        return []
    if not shape:
        return [()]
    inner, row = shape[1:], math.prod(shape[1:])

    def within(index: int, low: int, high: int) -> list[Box]:
        """The boxes of elements `low` to `high` of one row."""
        return [((index, index + 1), *box) for box in window_boxes(inner, low, high)]

    first, head = divmod(start, row)
    last, tail = divmod(stop, row)
    if first == last:
        return within(first, head, tail)
    boxes = []
    if head:  # the window starts within a row
        boxes += within(first, head, row)
        first += 1
    if first < last:
        boxes.append(((first, last), *full_box(inner)))
    return boxes + within(last, 0, tail)


def partition(shape: Shape, boxes: Sequence[Box]) -> Iterator[tuple[Box, Sequence[int]]]:
    """Cut `shape` into cells along the edges of `boxes`, and give each with the indices of the boxes over it.

    A cell under no box is a hole, and one under several is an overlap. The boxes must not be empty.
    """
    steps = _SWEEP_STEPS + _SWEEP_STEPS_PER_INTERVAL * len(boxes) * len(shape)

    def sweep(cell: Box, members: Sequence[int]) -> Iterator[tuple[Box, Sequence[int]]]:
        """Cut the next dimension of a cell whose first dimensions are fixed, and lie under `members`."""
        nonlocal steps
        dim = len(cell)
        if dim == len(shape) or not members:
            yield cell + full_box(shape[dim:]), members
            return
        # At each edge, the boxes that start or stop there.
        toggles: defaultdict[int, list[int]] = defaultdict(list, {0: [], shape[dim]: []})
        for member in members:
            for edge in boxes[member][dim]:
                toggles[edge].append(member)
        active: set[int] = set()
        for interval in pairwise(sorted(toggles)):
            active.symmetric_difference_update(toggles[interval[0]])
            steps -= len(active) + 1
            if steps < 0:
                raise UsageError(f"{len(boxes)} slices interlock too finely to check; use simpler layouts")
            yield from sweep((*cell, interval), sorted(active))

    if all(shape):
        yield from sweep((), range(len(boxes)))
