"""Draws which rank holds which part of a tensor."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

_WIDTH = 56
_MOST_ROWS = 24
_MOST_CELLS = 16
_END_CELLS, _END_WIDTH = 3, 5
_COLOURS = (46, 43, 42, 45, 44, 41)  # ANSI backgrounds

T = TypeVar("T")
_Cell = tuple[int, int, int]  # start, stop, and the holder's number


def draw(shape: Sequence[int], placement: Sequence[dict[str, Any]]) -> Iterator[str]:
    """The lines of a picture of two dimensions, those that are split first, at index 0 of the others."""
    ranked = all(piece["rank"] is not None for piece in placement)
    padding = [[0, 1]] * max(2 - len(shape), 0)  # a vector is drawn as one row
    boxes = [
        (padding + box, piece["rank"] if ranked else number)
        for number, piece in enumerate(placement)
        for box in piece["holds"]
    ]
    sizes = [1] * len(padding) + list(shape)
    cut = [dim for dim, size in enumerate(sizes) if any(box[dim] != [0, size] for box, _ in boxes)]
    down, across = sorted(list(dict.fromkeys([*cut, *range(len(sizes))]))[:2])
    visible = [
        (box, holder) for box, holder in boxes if all(box[d][0] == 0 for d in cut if d not in (down, across))
    ]
    edges = sorted({edge for box, _ in visible for edge in box[down]})
    bands = list(itertools.pairwise(edges))
    hidden = len(bands) - _MOST_ROWS
    bands = _ends(bands, _MOST_ROWS)
    labels = [f"{start}:{stop}" if not padding else "" for start, stop in bands]
    margin = max(map(len, labels), default=0)
    axes = f"dimension {down} down, {across} across; " if len(shape) > 2 else ""
    yield f"{'':{margin}}  {axes}{'the rank that stores' if ranked else 'the piece that holds'} each part"
    for index, (label, (start, stop)) in enumerate(zip(labels, bands, strict=True)):
        if hidden > 0 and index == _MOST_ROWS // 2:
            yield f"{'':{margin}}  ... {hidden} more bands"
        cells = sorted(
            (box[across][0], box[across][1], holder)
            for box, holder in visible
            if box[down][0] <= start and stop <= box[down][1]
        )
        yield f"{label:>{margin}} {_row(cells, sizes[across])}"
    yield f"{'':{margin}} 0{sizes[across]:>{_WIDTH}}"


def _ends(items: Sequence[T], most: int) -> list[T]:
    return [*items[: most // 2], *items[-most // 2 :]] if len(items) > most else list(items)


def _row(cells: Sequence[_Cell], size: int) -> str:
    """To scale, unless there are too many cells. Then the first and the last few stand for all."""
    if len(cells) <= _MOST_CELLS:
        parts = [_cell(holder, b * _WIDTH // size - a * _WIDTH // size - 1) for a, b, holder in cells]
        return f"|{'|'.join(parts)}|"
    ends = [holder for *_, holder in _ends(cells, 2 * _END_CELLS)]
    parts = [_cell(holder, _END_WIDTH) for holder in ends]
    middle = f"{len(cells) - len(ends)} more".center(_WIDTH - len(ends) * (_END_WIDTH + 1) - 1)
    return f"|{'|'.join([*parts[:_END_CELLS], middle, *parts[_END_CELLS:]])}|"


def _cell(holder: int, width: int) -> str:
    text, colour = str(holder).center(width), _COLOURS[holder % len(_COLOURS)]
    return (
        f"\x1b[30;{colour}m{text}\x1b[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text
    )
