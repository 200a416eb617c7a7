"""Turns the planner's copies into steps over whole blocks, and carries those out."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

from shardfmt.layout import Copy, Shape

RUN_BYTES = 2 << 20  # still in cache when it is hashed


class Step(NamedTuple):
    """Bytes `start` to `stop` of an entry, and where they go.

    They are read straight to the byte offset `target` when there are no `copies`. Otherwise they are read to
    a buffer, which the copies' sources count from.
    """

    start: int
    stop: int
    target: int
    copies: tuple[Copy, ...]


@lru_cache(maxsize=256)
def block_steps(copies: tuple[Copy, ...], itemsize: int, block: int, nbytes: int | None) -> list[Step]:
    """The steps for the blocks that the copies touch.

    With `nbytes`, the size of a checksummed entry, steps take whole blocks, so that they can be hashed.
    """
    per_block = block // itemsize
    parts: defaultdict[int, list[Copy]] = defaultdict(list)
    for copy in copies:
        for index in range(copy.source // per_block, (copy.source + copy.span - 1) // per_block + 1):
            parts[index] += copy.clip(index * per_block, (index + 1) * per_block)
    steps: list[Step] = []
    for index, inside in sorted(parts.items()):
        if not inside:
            continue
        if nbytes is None:
            first, end = min(copy.source for copy in inside), max(copy.source + copy.span for copy in inside)
        else:
            first, end = index * per_block, min((index + 1) * per_block, nbytes // itemsize)
        if len(inside) == 1 and inside[0].contiguous and inside[0].span == end - first:
            _extend(steps, Step(first * itemsize, end * itemsize, inside[0].target * itemsize, ()))
        else:
            moved = tuple([copy._replace(source=copy.source - first) for copy in inside])
            steps.append(Step(first * itemsize, end * itemsize, 0, moved))
    return steps


def _extend(steps: list[Step], step: Step) -> None:
    """Blocks that go straight to neighbouring places are one step."""
    if steps and step.start % RUN_BYTES:
        start, stop, target, copies = steps[-1]
        if not copies and (step.start, step.target) == (stop, target + stop - start):
            steps[-1] = Step(start, step.stop, target, ())
            return
    steps.append(step)


def scatter(copies: tuple[Copy, ...], itemsize: int, source: memoryview, target: memoryview) -> None:
    for copy in copies:
        if copy.contiguous:
            start, to, length = copy.source * itemsize, copy.target * itemsize, copy.span * itemsize
            target[to : to + length] = source[start : start + length]
        else:
            view = _strided(source, itemsize, copy.size, copy.source, copy.source_strides)
            _strided(target, itemsize, copy.size, copy.target, copy.target_strides)[...] = view


def _strided(memory: memoryview, itemsize: int, size: Shape, offset: int, strides: Shape) -> Any:
    """Elements are moved as unsigned integers, so that every dtype takes this one path, bit for bit."""
    import numpy  # slow to import, and most commands never get here

    return numpy.ndarray(
        size, f"u{itemsize}", memory, offset * itemsize, [step * itemsize for step in strides]
    )


def zero(memory: memoryview) -> None:
    import numpy

    numpy.frombuffer(memory, "u1").fill(0)
