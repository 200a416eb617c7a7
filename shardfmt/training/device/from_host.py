"""Copies bytes that a load has read into a tensor."""

import torch

from shardfmt.engine.cast import check_range
from shardfmt.engine.tensors import as_integers
from shardfmt.format.dtypes import DType
from shardfmt.layout.boxes import box_shape, volume, window_boxes
from shardfmt.training.state.local_shard import LocalShard


def copy_into_shard(
    name: str, shard: LocalShard, start: int, data: torch.Tensor, stored: DType, non_blocking: bool
) -> None:
    """Copy `data`, the bytes of elements of the dtype `stored`, into a shard from its element `start` on.

    Raises:
        UsageError: If the shard has another dtype, and a value does not fit that.
    """
    if stored is shard.dtype:
        target = as_integers(shard.tensor)
        source = data.view(target.dtype)
    else:
        target = shard.tensor.detach()
        source = data.view(stored.to_torch())
        check_range(source, target.dtype, name)
    if target.is_contiguous():
        target.view(-1)[start : start + len(source)].copy_(source, non_blocking=non_blocking)
        return
    done = 0
    for box in window_boxes(tuple(target.shape), start, start + len(source)):
        part = source[done : done + volume(box)].view(box_shape(box))
        target[tuple([slice(*bounds) for bounds in box])].copy_(part, non_blocking=non_blocking)
        done += volume(box)
