"""Draws which rank holds which part of a tensor."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

_WIDTH = 56
_MOST_ROWS = 24
_MOST_CELLS = 16
_END_CELLS = 3  # drawn at each end of a row that has too many
_END_WIDTH = 5
_COLOURS = (46, 43, 42, 45, 44, 41)  # ANSI backgrounds

T = TypeVar("T")


class _OwnedBox(NamedTuple):
    box: list[list[int]]
    """A start and a stop for each dimension."""
    owner: int


class _RowCell(NamedTuple):
    start: int
    stop: int
    owner: int


def draw(shape: Sequence[int], placement: Sequence[dict[str, Any]]) -> Iterator[str]:
    """The lines of a picture of a tensor, from the `placement` that `inspect` gives.

    It shows two dimensions, those that are split if there are any, at index 0 of all others.
    """
    knows_ranks = all(piece["rank"] is not None for piece in placement)
    added_dims = max(2 - len(shape), 0)  # a vector is drawn as one row
    sizes = [1] * added_dims + list(shape)
    boxes = []
    for number, piece in enumerate(placement):
        owner = piece["rank"] if knows_ranks else number
        boxes += [_OwnedBox([[0, 1]] * added_dims + box, owner) for box in piece["holds"]]

    split_dims = [dim for dim, size in enumerate(sizes) if any(box[dim] != [0, size] for box, _ in boxes)]
    whole_dims = [dim for dim in range(len(sizes)) if dim not in split_dims]
    down, across = sorted([*split_dims, *whole_dims][:2])
    visible = [item for item in boxes if all(item.box[dim][0] == 0 for dim in split_dims[2:])]

    edges = sorted({edge for box, _ in visible for edge in box[down]})
    all_bands = list(itertools.pairwise(edges))
    bands = _first_and_last(all_bands, _MOST_ROWS)
    labels = ["" if added_dims else f"{start}:{stop}" for start, stop in bands]
    margin = max(map(len, labels), default=0)
    indent = " " * margin

    title = "the rank that stores each part" if knows_ranks else "the piece that holds each part"
    if len(shape) > 2:
        title = f"dimension {down} down, {across} across; {title}"
    yield f"{indent}  {title}"
    for index, (start, stop) in enumerate(bands):
        if len(bands) < len(all_bands) and index == _MOST_ROWS // 2:
            yield f"{indent}  ... {len(all_bands) - len(bands)} more bands"
        cells = [
            _RowCell(box[across][0], box[across][1], owner)
            for box, owner in visible
            if box[down][0] <= start and stop <= box[down][1]
        ]
        yield f"{labels[index]:>{margin}} {_row(sorted(cells), sizes[across])}"
    yield f"{indent} 0{sizes[across]:>{_WIDTH}}"


def _first_and_last(items: Sequence[T], most: int) -> list[T]:
    if len(items) <= most:
        return list(items)
    half = most // 2
    return [*items[:half], *items[-half:]]


def _row(cells: Sequence[_RowCell], size: int) -> str:
    """One row, to scale. If it has too many cells, the first and the last few stand for all."""
    if len(cells) <= _MOST_CELLS:
        parts = []
        for start, stop, owner in cells:
            width = stop * _WIDTH // size - start * _WIDTH // size
            parts.append(_cell(owner, width - 1))  # the border takes one column
    else:
        parts = [_cell(cell.owner, _END_WIDTH) for cell in _first_and_last(cells, 2 * _END_CELLS)]
        room = _WIDTH - len(parts) * (_END_WIDTH + 1) - 1
        parts.insert(_END_CELLS, f"{len(cells) - len(parts)} more".center(room))
    return f"|{'|'.join(parts)}|"


def _cell(owner: int, width: int) -> str:
    text = str(owner).center(width)
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[30;{_COLOURS[owner % len(_COLOURS)]}m{text}\x1b[0m"
