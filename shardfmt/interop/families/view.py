"""Tensors that are made of parts of other tensors, without reading any of them."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardfmt.format.catalogue import PieceInfo, Placement, TensorInfo
from shardfmt.layout import Layout, Shape
from shardfmt.layout.boxes import Box, box_shape, intersect, volume
from shardfmt.layout.layout import Region
from shardfmt.layout.planner import CopyPlan

# Reordered rows take a region each. Kept for every layer, their plans would outgrow a memory budget.
_MOST_CACHED_REGIONS = 8


class Block(NamedTuple):
    """A box of a view, and where its elements lie in one of the tensors behind the view."""

    box: Box
    part: int
    """Which of those tensors."""
    origin: Shape
    """The index, in that tensor, of the box's first element."""
    dims: tuple[int | None, ...]
    """For each dimension of that tensor, the view's dimension that runs along it. None if none does."""

    def source_box(self, box: Box) -> Box:
        """Where `box`, a part of this block, lies in the tensor behind it."""
        intervals = []
        for start, dim in zip(self.origin, self.dims, strict=True):
            if dim is None:
                intervals.append((start, start + 1))
            else:
                shift = start - self.box[dim][0]
                intervals.append((box[dim][0] + shift, box[dim][1] + shift))
        return tuple(intervals)

    def inverted(self) -> "Block":
        """The same elements as a block of the tensor behind the view, taken from the view."""
        along = {dim: index for index, dim in enumerate(self.dims)}
        return Block(
            box=self.source_box(self.box),
            part=0,
            origin=tuple(start for start, _ in self.box),
            dims=tuple(along.get(dim) for dim in range(len(self.box))),
        )


def make_view(name: str, shape: Shape, parts: Sequence[TensorInfo], blocks: Sequence[Block]) -> TensorInfo:
    """A tensor whose elements come from `parts`, which have one dtype.

    The blocks cover `shape` once, in the order of their first dimension. Along that dimension, two blocks
    have either the same interval or none in common.
    """
    return TensorInfo(name, parts[0].dtype, shape, _ViewPlacement(parts, blocks))


def renamed(tensor: TensorInfo, name: str) -> TensorInfo:
    """`tensor` under another name, still read from where it is stored."""
    return tensor._replace(name=name, stored_name=tensor.stored_name or tensor.name)


def _stored_pieces(tensor: TensorInfo) -> list[PieceInfo]:
    """The pieces of `tensor`. Those in our own files are looked up by name, so they are given it."""
    pieces = []
    for piece in tensor.pieces:
        if piece.offset is None and piece.stored_name is None:
            piece = piece._replace(stored_name=tensor.stored_name or tensor.name)
        pieces.append(piece)
    return pieces


class _ViewPlacement(Placement):
    """The pieces of all parts, with their own layouts. Each part's placement plans its share of a read."""

    def __init__(self, parts: Sequence[TensorInfo], blocks: Sequence[Block]) -> None:
        super().__init__(piece for part in parts for piece in _stored_pieces(part))
        self._parts = parts
        self._blocks = blocks
        self._first_pieces = list(itertools.accumulate((len(part.pieces) for part in parts), initial=0))

    def plan(self, wanted: Layout) -> CopyPlan:
        regions_by_part: defaultdict[int, list[Region]] = defaultdict(list)
        for region in wanted._regions:
            for block in self._blocks_near(region.box):
                common = intersect(block.box, region.box)
                if common is not None:
                    regions_by_part[block.part].append(_source_region(block, common, region))

        copies = {}
        missing = 0
        for index, regions in regions_by_part.items():
            part = self._parts[index]
            scattered = _Scattered(part.shape, regions)
            plan = part.placement.plan(scattered)
            if len(regions) > _MOST_CACHED_REGIONS:
                part.placement._plans.pop(scattered, None)
            missing += plan.missing
            for piece, piece_copies in plan.copies.items():
                copies[self._first_pieces[index] + piece] = piece_copies
        return CopyPlan(copies, missing)

    def _blocks_near(self, box: Box) -> Sequence[Block]:
        """The blocks that share some of the first dimension with `box`."""
        start, stop = box[0]
        first = bisect.bisect_right(self._blocks, start, key=lambda block: block.box[0][1])
        last = bisect.bisect_left(self._blocks, stop, key=lambda block: block.box[0][0])
        return self._blocks[first:last]


def _source_region(block: Block, box: Box, wanted: Region) -> Region:
    """The elements behind `box` of a view, with their places in the memory that `wanted` describes."""
    offset = wanted.offset
    for (start, _), (first, _), stride in zip(box, wanted.box, wanted.strides, strict=True):
        offset += (start - first) * stride
    strides = tuple(0 if dim is None else wanted.strides[dim] for dim in block.dims)
    return Region(block.source_box(box), offset, strides)


class _Scattered(Layout):
    """Regions of a tensor that are wanted at any places and strides in memory. It serves only for planning.

    Slice pairs cannot say that: they neither transpose nor add a dimension.
    """

    def __init__(self, shape: Shape, regions: list[Region]) -> None:
        self.unsharded_shape = shape
        self._regions = regions
        self._real = sum(volume(region.box) for region in regions)
        self._hash = hash((shape, *regions))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Scattered):
            return False
        return (self.unsharded_shape, self._regions) == (other.unsharded_shape, other._regions)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        shapes = [box_shape(region.box) for region in self._regions[:4]]
        return f"<{len(self._regions)} regions of {self.unsharded_shape}: {shapes}>"
