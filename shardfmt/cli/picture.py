"""Draws which rank holds which part of a tensor."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import typer

_WIDTH = 56
_MOST_ROWS = 32
_MOST_CELLS = 16
_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red")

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
    labels = [f"{start}:{stop}" if not padding else "" for start, stop in bands[:_MOST_ROWS]]
    margin = max(map(len, labels), default=0)
    axes = f"dimension {down} down, {across} across; " if len(shape) > 2 else ""
    yield f"{'':{margin}}  {axes}{'the rank that stores' if ranked else 'the piece that holds'} each part"
    for label, (start, stop) in zip(labels, bands, strict=False):
        cells = sorted(
            (box[across][0], box[across][1], holder)
            for box, holder in visible
            if box[down][0] <= start and stop <= box[down][1]
        )
        yield f"{label:>{margin}} {_row(cells, sizes[across])}"
    if len(bands) > _MOST_ROWS:
        yield f"{'':{margin}}  and {len(bands) - _MOST_ROWS} more bands"
    yield f"{'':{margin}} 0{sizes[across]:>{_WIDTH}}"


def _row(cells: Sequence[_Cell], size: int) -> str:
    parts = []
    for start, stop, holder in cells[:_MOST_CELLS]:
        text = str(holder).center(stop * _WIDTH // size - start * _WIDTH // size - 1)
        colour = _COLOURS[holder % len(_COLOURS)]
        parts.append(typer.style(text, fg="black", bg=colour) if sys.stdout.isatty() else text)
    return f"|{'|'.join(parts)}|{' ...' * (len(cells) > _MOST_CELLS)}"
