"""How the parts of a sparse tensor or a tensor subclass are divided among the ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from shardfmt.errors import UsageError
from shardfmt.layout import Layout, Shape
from shardfmt.layout.boxes import full_box
from shardfmt.layout.layout import box_layout, whole_layout
from shardfmt.training.state.local_shard import LocalShard, is_dense, logical_dtype, unwrapped
from shardfmt.training.state.subclasses import Description, parts_by_rows, take_apart

SHARD_MARK = "@"


@dataclass
class CompositeNode:
    """A tensor that is stored as its parts."""

    outer: LocalShard
    """The tensor itself. It gives the layout, but has no memory to save or fill."""
    description: Description
    parts: dict[str, LocalShard | CompositeNode]
    by_shard: bool = False
    """Whether its parts make sense only for this shard, so that each shard is stored by itself."""


def composite_node(outer: LocalShard, name: str, may_be_split_later: bool = False) -> CompositeNode:
    """The parts of a tensor that is not dense, each with its layout."""
    try:
        description, tensors = take_apart(outer.tensor)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    by_rows = None
    if (outer.split and _is_even_share_of_rows(outer.layout)) or (may_be_split_later and not outer.split):
        by_rows = parts_by_rows(outer.tensor)
    by_shard = outer.split and by_rows is None
    description["shape"] = tuple(outer.layout.unsharded_shape)
    if by_rows:
        description["by_rows"] = by_rows

    parts: dict[str, LocalShard | CompositeNode] = {}
    for attribute, tensor in tensors.items():
        local = unwrapped(tensor)
        layout = whole_layout(local.shape)
        if outer.split and attribute in (by_rows or ()):
            rows = len(local) * outer.layout.unsharded_shape[0] // outer.layout.shape[0]
            layout = part_layout(outer.layout, (rows, *local.shape[1:])) or layout
        shard = LocalShard(local, layout, logical_dtype(local), tensor, buffer=outer.buffer)
        parts[attribute] = shard if is_dense(local) else composite_node(shard, f"{name}/{attribute}")
    return CompositeNode(outer, description, parts, by_shard)


def _row_range(layout: Layout) -> tuple[int, int] | None:
    """The rows that a layout holds, if it is a run of whole rows and nothing else."""
    if len(layout._boxes) != 1 or layout.flat_range is not None or not layout.shape:
        return None
    local, (rows, *others) = layout._boxes[0]
    is_whole_rows = local == full_box(layout.shape) and tuple(others) == full_box(layout.unsharded_shape[1:])
    return rows if is_whole_rows else None


def _is_even_share_of_rows(layout: Layout) -> bool:
    """With equal shards, every rank comes to the same answer on how the parts are divided."""
    if layout._hint is None or _row_range(layout) is None:
        return False
    axes, rules = layout._hint
    shards = math.prod(dict(axes)[rule.axis] for rule in rules)
    return layout.shape[0] * shards == layout.unsharded_shape[0]


def part_layout(outer: Layout, whole_part: Shape) -> Layout | None:
    """The share of a part that goes with the rows of `outer`. None if those end inside one of its rows."""
    if outer == whole_layout(outer.unsharded_shape):
        return whole_layout(whole_part)
    if (rows := _row_range(outer)) is None or not whole_part:
        return None
    if whole_part == outer.unsharded_shape:
        return outer
    start, start_rest = divmod(rows[0] * whole_part[0], outer.unsharded_shape[0])
    stop, stop_rest = divmod(rows[1] * whole_part[0], outer.unsharded_shape[0])
    if start_rest or stop_rest:
        return None
    layout = box_layout(whole_part, ((start, stop), *full_box(whole_part[1:])))
    if outer.mesh is not None:
        try:  # with its rules, it can be resharded offline too
            by_rules = outer.mesh.layout(whole_part, *outer.rules)
        except UsageError:
            return layout
        return by_rules if by_rules == layout else layout
    return layout


def shard_key(layout: Layout) -> str:
    """The part of a name that tells one shard of a tensor from the others, such as `@0-64,0-128`."""
    boxes = [",".join(f"{start}-{stop}" for start, stop in whole) for _, whole in layout._boxes[:4]]
    flat = "" if layout.flat_range is None else "[{}-{}]".format(*layout.flat_range)
    return SHARD_MARK + "+".join(boxes) + flat


def is_composite(tensor: torch.Tensor) -> bool:
    return not is_dense(unwrapped(tensor))
