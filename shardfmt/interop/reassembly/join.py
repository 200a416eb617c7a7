"""Joins tensor-parallel shards into whole tensors, without reading them."""

from __future__ import annotations

from collections.abc import Sequence

from shardfmt.format.catalogue import Placement, TensorInfo
from shardfmt.interop.reassembly.runs import RunPlacement
from shardfmt.layout import Box, Hint, Layout
from shardfmt.layout.layout import checked_layout, with_flat_range


def without_repeats(layouts: Sequence[Layout]) -> list[Layout]:
    """The layouts without the boxes that an earlier one has too, as replicated ranks and heads do."""
    seen: set[Box] = set()
    trimmed = []
    for layout in layouts:
        boxes = tuple(pair for pair in layout._boxes if pair[1] not in seen)
        seen.update(whole for _, whole in boxes)
        if len(boxes) < len(layout._boxes):
            layout = checked_layout(layout.unsharded_shape, layout.local_shape, boxes, None)
        trimmed.append(layout)
    return trimmed


def join_shards(shards: Sequence[TensorInfo], layouts: Sequence[Layout], hint: Hint | None) -> TensorInfo:
    """The tensor of which each shard holds its layout. The layouts must not overlap.

    Each piece of a shard is all of it, or a run of its row-major order.
    """
    pieces, runs = [], []
    for shard, layout in zip(shards, layouts, strict=True):
        for index, piece in enumerate(shard.pieces):
            placed = with_flat_range(layout, piece.layout.flat_range)
            if not placed._real:
                continue
            if isinstance(shard.placement, RunPlacement):
                runs.append(shard.placement.runs[index]._replace(layout=placed))
            else:
                pieces.append(piece._replace(layout=placed))
    placement = RunPlacement(runs) if runs else Placement(pieces)
    return shards[0]._replace(shape=layouts[0].unsharded_shape, placement=placement, hint=hint)
