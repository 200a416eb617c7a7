"""A layout: where the elements of one local tensor lie in the whole tensor."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from shardfmt.errors import UsageError
from shardfmt.layout import boxes as geometry
from shardfmt.layout.boxes import Box, Shape

if TYPE_CHECKING:
    from shardfmt.layout.mesh import Hint, Mesh
    from shardfmt.layout.rules import Rule

MAX_DIMS = 32  # what every version of numpy can view
MAX_PAIRS = 1 << 18  # every second row of a vocabulary of half a million
MAX_ELEMENTS = 1 << 50  # at eight bytes each, offsets stay exact in any JSON parser

IntervalPair = tuple[tuple[int, int], tuple[int, int]]
"""Along one dimension: a half-open interval of the local tensor, and the one of the whole that it holds."""


@dataclass(frozen=True)
class SlicesPair:
    """Says that `local[local_slices]` holds `whole[global_slices]`. Slices may have steps.

    Example:
        A shard of two rows that holds rows 4 and 5 of the whole tensor:

        >>> pair = sf.SlicesPair(local_slices=(slice(0, 2),), global_slices=(slice(4, 6),))
        >>> sf.Layout((8, 3), (2, 3), [pair])
        <Layout (2, 3) of (8, 3): [0:2, 0:3] at [4:6, 0:3]>
    """

    local_slices: tuple[slice, ...]
    global_slices: tuple[slice, ...]

    def __hash__(self) -> int:
        return hash(tuple((s.start, s.stop, s.step) for s in (*self.local_slices, *self.global_slices)))


class Region(NamedTuple):
    """A box of the whole tensor, and where its elements lie in the memory of a local one."""

    box: Box
    offset: int
    strides: Shape


class Layout:
    """The part of a whole tensor that one local tensor holds.

    `Mesh.layout` makes the usual ones. Layouts are equal when they hold the same pairs, however they were
    made.

    Args:
        unsharded_shape: The shape of the whole tensor.
        local_shape: The shape of this rank's tensor, before any flattening.
        pairs: Where its elements lie in the whole tensor. Local elements that no pair covers are padding.
        flat_range: For a flattened shard, as under ZeRO-1: the local tensor is elements `start` to `stop` of
            `local_shape`, in row-major order.

    Raises:
        UsageError: If a pair lies outside a shape, its two sides differ in size, or two pairs claim the same
            local element.

    Example:
        A rank that holds every second element:

        >>> layout = sf.Layout((6,), (3,), [sf.SlicesPair((slice(None),), (slice(1, None, 2),))])
        >>> _ = sf.save({"x": torch.arange(6)}, "ckpt")
        >>> sf.open("ckpt").read("x", layout)
        tensor([1, 3, 5])
    """

    mesh: Mesh | None = None
    rules: tuple[Rule, ...] = ()

    def __init__(
        self,
        unsharded_shape: Sequence[int],
        local_shape: Sequence[int],
        pairs: Iterable[SlicesPair],
        flat_range: tuple[int, int] | None = None,
    ) -> None:
        whole, local = as_shape(unsharded_shape), as_shape(local_shape)
        expanded = (boxes for pair in pairs for boxes in _expand(pair, local, whole))
        self._set(whole, local, tuple(itertools.islice(expanded, MAX_PAIRS + 1)), _as_range(flat_range))
        self._check()

    @classmethod
    def _from_boxes(
        cls, whole: Shape, local: Shape, boxes: tuple[tuple[Box, Box], ...], flat: tuple[int, int] | None
    ) -> Layout:
        """Skips the checks: for boxes that are right by construction."""
        layout = cls.__new__(cls)
        layout._set(whole, local, boxes, flat)
        return layout

    def _set(
        self, whole: Shape, local: Shape, boxes: tuple[tuple[Box, Box], ...], flat: tuple[int, int] | None
    ) -> None:
        self.unsharded_shape = whole
        self.local_shape = local
        self.flat_range = flat
        self.shape: Shape = local if flat is None else (flat[1] - flat[0],)
        """The shape of the tensor that holds this layout."""
        self._numel = math.prod(self.shape)  # padding included
        self._boxes = boxes  # the pairs, each as a local and a global box
        self._key = (whole, local, boxes, flat)
        self._hash = hash((whole, local, boxes, flat or ()))
        self._hint: Hint | None = None

    def _check(self) -> None:
        if len(self.local_shape) != len(self.unsharded_shape):
            raise UsageError(
                f"the local shape {self.local_shape} and the unsharded shape {self.unsharded_shape} differ "
                "in their number of dimensions; describe a flattened shard with flat_range"
            )
        if len(self._boxes) > MAX_PAIRS:
            raise UsageError(f"a layout may have {MAX_PAIRS} slice pairs at most, stepped slices expanded")
        flat = self.flat_range
        if flat is not None and not 0 <= flat[0] <= flat[1] <= math.prod(self.local_shape):
            raise UsageError(f"the flat range {flat} lies outside the local shape {self.local_shape}")
        if len(self._boxes) > 1:
            for cell, members in geometry.partition(self.local_shape, [local for local, _ in self._boxes]):
                if len(members) > 1:
                    raise UsageError(f"two slice pairs claim the local elements {geometry.describe(cell)}")

    @property
    def pairs(self) -> tuple[SlicesPair, ...]:
        """The slice pairs, with plain bounds and no steps."""
        return tuple(SlicesPair(_slices(local), _slices(whole)) for local, whole in self._boxes)

    @cached_property
    def _regions(self) -> list[Region]:
        return regions(self)

    @cached_property
    def _real(self) -> int:
        """The number of elements that are not padding."""
        return sum(geometry.volume(region.box) for region in self._regions)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        pairs = "; ".join(f"{geometry.describe(a)} at {geometry.describe(b)}" for a, b in self._boxes[:4])
        more = "; ..." if len(self._boxes) > 4 else ""
        flat = f", flat_range={self.flat_range}" if self.flat_range else ""
        return f"<Layout {self.local_shape} of {self.unsharded_shape}: {pairs}{more}{flat}>"


def as_shape(sizes: Iterable[int]) -> Shape:
    """Check `sizes` against the limits for a tensor, and return them as a tuple of plain integers."""
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise UsageError(f"a shape is a sequence of integers, not {sizes!r}") from None
    if len(shape) > MAX_DIMS:
        raise UsageError(f"a tensor may have {MAX_DIMS} dimensions at most, not {len(shape)}")
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise UsageError(f"the shape {shape} has a negative size or more than 2**50 elements")
    return shape


def _as_range(flat_range: tuple[int, int] | None) -> tuple[int, int] | None:
    if flat_range is None:
        return None
    try:
        start, stop = map(operator.index, flat_range)
    except (TypeError, ValueError):
        raise UsageError(f"flat_range is (start, stop) or None, not {flat_range!r}") from None
    return start, stop


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def _ranges(slices: Sequence[slice], shape: Shape) -> list[range]:
    """The indices that `slices` select. Unlike indexing, a bound past the end is an error."""
    try:
        left_out = [slice(None)] * (len(shape) - len(slices))
        padded = list(zip([*slices, *left_out], shape, strict=True))
        ranges = [range(*part.indices(size)) for part, size in padded]
    except (AttributeError, TypeError, ValueError):
        raise UsageError(f"{slices!r} is not a tuple of slices for the shape {shape}") from None
    if all(ranges) and any(_reaches_outside(part, size) for part, size in padded):
        raise UsageError(f"the slices {slices} reach outside the shape {shape}")
    return ranges


def _reaches_outside(part: slice, size: int) -> bool:
    start, stop, step = part.start or 0, part.stop or 0, part.step or 1
    # A stepped slice often names a stop that lies up to one step past the end.
    past_the_end = stop >= size + abs(step)
    before_the_start = min(start, stop) < -size - 1
    return past_the_end or before_the_start


def _expand(pair: SlicesPair, local: Shape, whole: Shape) -> Iterator[tuple[Box, Box]]:
    """`pair` as pairs of boxes: one per index along each stepped dimension, and none if it is empty."""
    if not (hasattr(pair, "local_slices") and hasattr(pair, "global_slices")):
        raise UsageError(f"pairs holds SlicesPair objects, not {pair!r}")
    if len(local) != len(whole):
        return
    here, there = _ranges(pair.local_slices, local), _ranges(pair.global_slices, whole)
    sizes, other_sizes = tuple(map(len, here)), tuple(map(len, there))
    if sizes != other_sizes:
        raise UsageError(f"{pair} selects {sizes} of the local tensor but {other_sizes} of the whole one")
    if not all(sizes):
        return
    yield from cross([_interval_pairs(*ranges) for ranges in zip(here, there, strict=True)])


def _interval_pairs(local: range, whole: range) -> list[IntervalPair]:
    if local.step == whole.step == 1:
        return [((local.start, local.stop), (whole.start, whole.stop))]
    # One pair more than the limit is enough to have the layout refused.
    indices = zip(local[: MAX_PAIRS + 1], whole, strict=False)
    return [((here, here + 1), (there, there + 1)) for here, there in indices]


def cross(per_dim: Sequence[Sequence[IntervalPair]]) -> Iterator[tuple[Box, Box]]:
    """Every pair of boxes made of one (local, global) pair of intervals from each dimension."""
    for choice in itertools.product(*per_dim):
        yield tuple([local for local, _ in choice]), tuple([whole for _, whole in choice])


def checked_layout(
    whole: Shape, local: Shape, boxes: tuple[tuple[Box, Box], ...], flat_range: tuple[int, int] | None
) -> Layout:
    """A layout from (local, global) boxes that are not empty and lie within their shapes."""
    layout = Layout._from_boxes(whole, local, boxes, flat_range)
    layout._check()
    return layout


def box_layout(shape: Shape, box: Box) -> Layout:
    """The layout of a tensor that holds just `box` of the whole."""
    local = geometry.box_shape(box)
    if not all(local):
        return Layout._from_boxes(shape, local, (), None)
    return Layout._from_boxes(shape, local, ((geometry.full_box(local), box),), None)


@lru_cache(maxsize=4096)
def whole_layout(shape: Shape) -> Layout:
    """The layout of an unsharded tensor."""
    shape = as_shape(shape)
    return box_layout(shape, geometry.full_box(shape))


def is_whole(layout: Layout) -> bool:
    return layout == whole_layout(layout.unsharded_shape)


def with_flat_range(layout: Layout, flat_range: tuple[int, int] | None) -> Layout:
    return Layout._from_boxes(layout.unsharded_shape, layout.local_shape, layout._boxes, flat_range)


def window(layout: Layout, start: int, stop: int) -> Layout:
    """Elements `start` to `stop` of the flattened local tensor. This is how large tensors are streamed."""
    if start == 0 and stop == layout._numel:
        return layout
    base = layout.flat_range[0] if layout.flat_range else 0
    return with_flat_range(layout, (base + start, base + stop))


def regions(layout: Layout, strides: Shape | None = None) -> list[Region]:
    """The real elements of a local tensor whose memory has `strides` (row-major by default)."""
    if layout.flat_range is None:
        windows = [geometry.full_box(layout.local_shape)]
        base = 0
        if strides is None:
            strides = geometry.row_major(layout.local_shape)
    else:
        # The memory is one row with one stride, and starts `base` elements into the unflattened tensor.
        step = strides[0] if strides else 1
        windows = geometry.window_boxes(layout.local_shape, *layout.flat_range)
        base = layout.flat_range[0] * step
        strides = tuple([stride * step for stride in geometry.row_major(layout.local_shape)])
    found = []
    for local, whole in layout._boxes:
        for part in windows:
            if (common := geometry.intersect(local, part)) is not None:
                offset = sum([start * stride for (start, _), stride in zip(common, strides, strict=True)])
                found.append(Region(_to_global(common, local, whole), offset - base, strides))
    return found


def _to_global(box: Box, local: Box, whole: Box) -> Box:
    """Where a part of the box `local` lies in the whole tensor, given that `local` lies at `whole`."""
    moved = []
    for (start, stop), (local_start, _), (whole_start, _) in zip(box, local, whole, strict=True):
        shift = whole_start - local_start
        moved.append((start + shift, stop + shift))
    return tuple(moved)
