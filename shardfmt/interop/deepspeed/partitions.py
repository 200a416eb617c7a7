"""Undoes ZeRO: finds each parameter's elements in the flat partitions of the data-parallel ranks."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from shardfmt.errors import UnsupportedError, list_some
from shardfmt.format.catalogue import PieceInfo, Placement, TensorInfo
from shardfmt.format.optimizers import MASTER
from shardfmt.format.strict_json import damaged
from shardfmt.integers import ceil_div
from shardfmt.interop.deepspeed.model_file import Shapes
from shardfmt.interop.deepspeed.zero_file import FlatPartition
from shardfmt.interop.reassembly.state import outline
from shardfmt.interop.torch_save.read import FileTensor
from shardfmt.layout import Layout, Shape
from shardfmt.layout.layout import whole_layout, window
from shardfmt.storage import Store

_MOST_END_PADDING = 8  # for each rank; releases have aligned partitions to 1, 2 or 4 elements


class Fragment(NamedTuple):
    """Elements `start` to `stop` of a flattened parameter, which lie in one rank's partition from `at` on."""

    rank: int
    at: int
    start: int
    stop: int


def cut_each_parameter(shapes: Shapes, ranks: int) -> tuple[dict[str, list[Fragment]], int]:
    """ZeRO-3: each parameter is padded and cut into equal parts. Also returns the size of a partition."""
    fragments, at = {}, 0
    for name, shape in shapes.items():
        numel = math.prod(shape)
        each = ceil_div(numel, ranks)
        starts = range(0, numel, each or 1)
        fragments[name] = [Fragment(r, at, start, min(start + each, numel)) for r, start in enumerate(starts)]
        at += each
    return fragments, at


def cut_joined(shapes: Shapes, gaps: Sequence[int], sizes: Sequence[int]) -> dict[str, list[Fragment]]:
    """ZeRO 1 and 2: the parameters are joined, each followed by its gap, and cut into parts of `sizes`."""
    bounds = list(itertools.accumulate(sizes, initial=0))
    fragments: dict[str, list[Fragment]] = {}
    first = 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        end = first + math.prod(shape)
        fragments[name] = []
        for rank in range(bisect.bisect_right(bounds, first) - 1, bisect.bisect_left(bounds, end)):
            low, high = max(first, bounds[rank]), min(end, bounds[rank + 1])
            if low < high:
                fragments[name].append(Fragment(rank, low - bounds[rank], low - first, high - first))
        first = end + gap
    return fragments


@lru_cache(maxsize=1 << 16)
def _flat_layout(shape: Shape, start: int, stop: int) -> Layout:
    """Layers of one shape share these, and so do a master and its moments."""
    return window(whole_layout(shape), start, stop)


def joined_tensor(
    name: str, shape: Shape, fragments: list[Fragment], flats: Sequence[FileTensor]
) -> TensorInfo:
    """The tensor whose fragments lie in the flat tensors of the ranks."""
    dtype, pieces = flats[fragments[0].rank if fragments else 0].dtype, []
    for rank, at, start, stop in fragments:
        offset = flats[rank].offset + at * dtype.itemsize
        pieces.append(PieceInfo(_flat_layout(shape, start, stop), flats[rank].file, offset=offset))
    return TensorInfo(name, dtype, shape, Placement(pieces))


def reshaped(tensor: TensorInfo, shape: Shape) -> TensorInfo:
    """The same elements in another shape. The tensor's pieces must be row-major runs of it."""
    pieces = []
    for piece in tensor.pieces:
        start, stop = piece.layout.flat_range or (0, piece.layout._numel)
        pieces.append(piece._replace(layout=_flat_layout(shape, start, stop)))
    return tensor._replace(shape=shape, placement=Placement(pieces))


def unflatten(
    store: Store, partitions: Sequence[FlatPartition], shapes: Shapes, gaps: Sequence[int] | None
) -> dict[str, dict[str, Any]]:
    """The master and the state of each parameter in one flat tensor. `gaps` is None under ZeRO-3."""
    sizes = [partition.masters.shape[0] for partition in partitions]
    if gaps is None:
        fragments, size = cut_each_parameter(shapes, len(partitions))
        expected = [size] * len(sizes)
    else:
        expected = _joined_sizes(sum(map(math.prod, shapes.values())) + sum(gaps), sizes)
        fragments = cut_joined(shapes, gaps, expected)
    for partition, size, wanted in zip(partitions, sizes, expected, strict=True):
        if size != wanted or partition.masters.dtype != partitions[0].masters.dtype:
            raise damaged(
                store.url(partition.path),
                f"it has {size} masters for {list_some(shapes, 2)}, where the model file gives it {wanted}, "
                "so the files come from different saves",
            )

    flats, numbers = _sort_state(store, partitions)
    state = {}
    for name, shape in shapes.items():
        tensors = {key: joined_tensor(name, shape, fragments[name], each) for key, each in flats.items()}
        state[name] = {**numbers, **tensors}
    return state


def _joined_sizes(total: int, stored: Sequence[int]) -> list[int]:
    """How many masters each rank must have. Some optimizers drop the padding at the end, and some keep it."""
    least = ceil_div(total, len(stored))
    each = max(stored)
    if not min(least, total) <= each <= least + _MOST_END_PADDING:
        # No alignment explains it, so the sizes that DeepSpeed uses today will differ.
        each = least + least % 2
    if min(stored) == each and each >= least:
        return list(stored)
    return [min(max(total - rank * each, 0), each) for rank in range(len(stored))]


def _sort_state(
    store: Store, partitions: Sequence[FlatPartition]
) -> tuple[dict[str, list[FileTensor]], dict[str, Any]]:
    """The ranks' tensors that have one element for each master, and the numbers that all ranks share."""
    first = partitions[0]
    flats = {MASTER: [partition.masters for partition in partitions]}
    numbers = {key: item for key, item in first.state.items() if not isinstance(item, FileTensor)}
    holders = [partition for partition in partitions if partition.masters.shape[0]]
    for partition in holders:
        if outline(partition.state) != outline(first.state):
            raise damaged(store.url(partition.path), f"it comes from another step than {first.path}")
    for key, tensor in first.state.items():
        if key in numbers:
            continue
        for partition in holders:
            _check_elementwise(partition, key, tensor, first.masters.shape[0])
        flats[key] = [partition.state.get(key, tensor) for partition in partitions]
    return flats, numbers


def _check_elementwise(partition: FlatPartition, key: str, first: FileTensor, full_size: int) -> None:
    """Moments may keep the padding that the masters have lost."""
    tensor = partition.state[key]
    is_flat = isinstance(tensor, FileTensor) and len(tensor.shape) == 1 and not tensor.strides
    most = full_size + _MOST_END_PADDING
    if (
        not is_flat
        or tensor.dtype != first.dtype
        or not partition.masters.shape[0] <= tensor.shape[0] <= most
    ):
        raise UnsupportedError(
            f"its state {key!r} in {partition.path} does not have one element for each master, so it cannot "
            "be divided among the parameters"
        )
