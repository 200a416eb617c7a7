"""Views of the parts of a shard, by their place in the whole tensor."""

from collections.abc import Iterator

import torch

from shardfmt.layout import Box, Shape
from shardfmt.layout.boxes import box_shape, full_box, intersect
from shardfmt.layout.layout import regions
from shardfmt.training.state.local_shard import LocalShard


def views_within(shard: LocalShard, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
    """The parts of `box` that a shard holds, each with a view of its memory."""
    tensor = shard.tensor.detach()
    for region in regions(shard.layout, tuple(tensor.stride())):
        if (common := intersect(region.box, box)) is not None:
            skipped = zip(common, region.box, region.strides, strict=True)
            offset = region.offset + sum((start - first) * step for (start, _), (first, _), step in skipped)
            yield (
                common,
                tensor.as_strided(box_shape(common), region.strides, int(tensor.storage_offset()) + offset),
            )


def rows(shape: Shape, start: int, stop: int) -> Box:
    return ((start, stop), *full_box(shape[1:]))


@torch.inference_mode()  # which permits writing to parameters and to inference tensors
def copy_from_whole(whole: torch.Tensor, shard: LocalShard) -> None:
    """Fill a shard from the whole tensor in memory. Padding becomes zero, as in a read."""
    if shard.layout._real < shard.layout._numel:
        shard.tensor.zero_()
    for box, view in views_within(shard, full_box(tuple(whole.shape))):
        view.copy_(whole[tuple([slice(*bounds) for bounds in box])])


@torch.inference_mode()
def fill_new_rows(shard: LocalShard, saved_rows: int, source: LocalShard | None) -> None:
    """Set the rows that a checkpoint lacks: to those of `source`, or else to zero."""
    shape = shard.layout.unsharded_shape
    for box, view in views_within(shard, rows(shape, saved_rows, shape[0])):
        if source is None:
            view.zero_()
            continue
        for part, values in views_within(source, box):
            bounds = zip(part, box, strict=True)
            view[tuple([slice(start - first, stop - first) for (start, stop), (first, _) in bounds])].copy_(
                values
            )
