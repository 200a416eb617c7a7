"""Rules that divide a tensor among the ranks of one mesh axis."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardfmt.errors import UsageError
from shardfmt.integers import ceil_div, round_up
from shardfmt.layout.boxes import Shape
from shardfmt.layout.layout import IntervalPair, Layout, as_shape, cross

MAX_CHUNKS = 1 << 16  # multiplied over a tensor's rules, which bounds its slice pairs
MAX_PADDING = 1 << 20  # `pad_to`, multiplied likewise: a few real elements must not make a huge shard

# A run of indices along one dimension: where it starts in the whole tensor (None for padding), its length.
_Run = tuple[int | None, int]


@dataclass(frozen=True)
class Split:
    """Divide dimension `dim` among the ranks of `axis`. Uneven sizes fall as in `torch.chunk`.

    Args:
        axis: The name of a mesh axis.
        dim: The dimension of the tensor.
        chunks: The sizes of fused parts, such as q, k and v. Each is divided by itself.
        unit: The size of an indivisible unit, such as a head; one for all chunks, or one each. Every
            rank must get the same number of units, unless `balanced` is set. So `unit=1` means "evenly".
        repeat: Let neighbouring ranks share a unit when ranks outnumber units, as KV heads do; one flag
            for all chunks, or one each.
        pad_to: Pad each chunk at its end, so that every rank holds the same multiple of this.
        balanced: Spread the remainder (7 over 3 is 3, 2, 2).

    Raises:
        UsageError: If an option has the wrong type or is out of range.

    Example:
        Fused q, k and v of 8, 4 and 4 rows. Rank 1 of 2 holds the second half of each:

        >>> qkv = sf.Split("tp", 0, chunks=(8, 4, 4))
        >>> sf.Mesh(tp=2).layout((16,), qkv, rank=1)
        <Layout (8,) of (16,): [0:4] at [4:8]; [4:6] at [10:12]; [6:8] at [14:16]>
    """

    axis: str
    dim: int
    chunks: Sequence[int] | None = None
    unit: int | Sequence[int] | None = field(default=None, kw_only=True)
    repeat: bool | Sequence[bool] = field(default=False, kw_only=True)
    pad_to: int | None = field(default=None, kw_only=True)
    balanced: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _normalize_axis_and_balance(self)
        try:
            _set_field(self, "dim", operator.index(self.dim))
            if self.chunks is not None:
                _set_field(self, "chunks", tuple(map(operator.index, self.chunks)))
            count = chunk_count(self)
            if self.unit is not None:
                _set_field(self, "unit", _per_chunk(self.unit, operator.index, count))
            _set_field(self, "repeat", _per_chunk(self.repeat, bool, count))
            if self.pad_to is not None:
                _set_field(self, "pad_to", operator.index(self.pad_to))
        except (TypeError, ValueError):
            raise UsageError(
                f"{self}: sizes are integers; give one unit and repeat, or one per chunk"
            ) from None
        if self.chunks is not None and min(self.chunks, default=-1) < 0:
            raise UsageError(f"{self}: chunks must hold at least one size, and none below zero")
        if any(size is not None and size < 1 for size in (*_each(self.unit, count), self.pad_to)):
            raise UsageError(f"{self}: unit and pad_to must be positive")


@dataclass(frozen=True)
class Flat:
    """Flatten the local tensor and divide its elements among the ranks of `axis`, as ZeRO-1 does.

    Args:
        axis: The name of a mesh axis.
        balanced: Spread the remainder as nanotron does (7 over 3 is 3, 2, 2), and not as `torch.chunk` does
            (3, 3, 1).

    Raises:
        UsageError: If an option has the wrong type.

    Example:
        >>> sf.Mesh(dp=3).layout((7, 1), sf.Flat("dp", balanced=True), rank=2).flat_range
        (5, 7)
    """

    axis: str
    balanced: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _normalize_axis_and_balance(self)


Rule = Split | Flat


def _set_field(rule: Rule, name: str, value: object) -> None:
    """Replace a field of a frozen rule by its plain form, which is what a manifest stores.

    Rules that are equal share cached layouts, and 1 equals True. So no rule may keep a form of its own.
    """
    object.__setattr__(rule, name, value)


def _normalize_axis_and_balance(rule: Rule) -> None:
    if not isinstance(rule.axis, str):
        raise UsageError(f"{rule}: axis is the name of a mesh axis")
    if rule.balanced not in (True, False, None):
        raise UsageError(f"{rule}: balanced is True or False")
    _set_field(rule, "axis", str.__str__(rule.axis))  # the text, also of an enum that subclasses str
    _set_field(rule, "balanced", bool(rule.balanced))


def _per_chunk(option: Any, convert: Any, count: int) -> Any:
    """Convert an option that is one value for all chunks, or one for each."""
    if not isinstance(option, Sequence):
        return convert(option)
    if len(option) != count:
        raise ValueError(option)
    return tuple(map(convert, option))


def _each(option: Any, count: int) -> Sequence[Any]:
    """Such an option as one value for each chunk."""
    return option if isinstance(option, tuple) else [option] * count


def split_range(total: int, ranks: int, index: int, balanced: bool = False) -> tuple[int, int]:
    """The half-open range of `total` items that rank `index` of `ranks` gets."""
    if balanced:
        each, extra = divmod(total, ranks)
        return index * each + min(index, extra), (index + 1) * each + min(index + 1, extra)
    each = ceil_div(total, ranks)
    return min(index * each, total), min((index + 1) * each, total)


def _chunk_share(
    rule: Split, size: int, unit: int | None, repeat: bool, ranks: int, index: int
) -> tuple[int, int]:
    """This rank's range of one chunk. It reaches past `size` where there is padding."""
    step = unit or 1
    if size % step:
        raise UsageError(f"a size of {size} is not a whole number of units of {unit}")
    units = size // step
    if repeat and 0 < units < ranks and ranks % units == 0:
        first = index // (ranks // units)
        return first * step, (first + 1) * step
    if rule.pad_to is not None:
        multiple = ranks * math.lcm(rule.pad_to, step)
        units = round_up(size, multiple) // step
    if unit is not None and units % ranks and not rule.balanced:
        what = f"is uneven: {units} indices"
        if unit > 1:
            what = f"would cut a head: {units} units of {unit}"
        raise UsageError(f"{rule.axis}={ranks} {what} along dimension {rule.dim} do not divide by {ranks}")
    start, stop = split_range(units, ranks, index, rule.balanced)
    return start * step, stop * step


def _take(runs: Sequence[_Run], start: int, stop: int) -> Iterator[_Run]:
    """Indices `start` to `stop` of `runs`, counted as if those lay end to end."""
    position = 0
    for origin, length in runs:
        low, high = max(start - position, 0), min(stop - position, length)
        if low < high:
            yield None if origin is None else origin + low, high - low
        position += length


def _split(rule: Split, runs: Sequence[_Run], ranks: int, index: int) -> list[_Run]:
    """Apply `rule` to one dimension, which holds `runs` so far. Returns those that rank `index` keeps."""
    length = sum(size for _, size in runs)
    chunks = rule.chunks or (length,)
    if sum(chunks) != length:
        raise UsageError(f"the chunks {chunks} do not add up to {length}, the size of dimension {rule.dim}")
    kept: list[_Run] = []
    bases = itertools.accumulate(chunks, initial=0)
    options = zip(chunks, _each(rule.unit, len(chunks)), _each(rule.repeat, len(chunks)), bases, strict=False)
    for size, unit, repeat, base in options:
        start, stop = _chunk_share(rule, size, unit, repeat, ranks, index)
        kept += _take(runs, base + start, base + min(stop, size))
        padding = stop - max(start, size)
        if padding > 0:
            kept.append((None, padding))
    return kept


def _intervals(runs: Sequence[_Run]) -> list[IntervalPair]:
    """The local and the global interval of each run that is not padding."""
    pairs = []
    start = 0
    for origin, length in runs:
        if origin is not None and length:
            pairs.append(((start, start + length), (origin, origin + length)))
        start += length
    return pairs


def apply_rules(shape: Shape, rules: Sequence[Rule], position: Mapping[str, tuple[int, int]]) -> Layout:
    """The layout of the rank at `position`, which gives each axis its size and the rank's index on it."""
    check_rules(rules, position)
    check_dimensions(rules, shape)
    dims: list[list[_Run]] = [[(0, size)] for size in shape]
    for rule in rules:
        if isinstance(rule, Split):
            dims[rule.dim] = _split(rule, dims[rule.dim], *position[rule.axis])
    local = as_shape(sum(length for _, length in runs) for runs in dims)
    flat = None
    for rule in rules:
        if isinstance(rule, Flat):
            base, end = flat or (0, math.prod(local))
            start, stop = split_range(end - base, *position[rule.axis], rule.balanced)
            flat = (base + start, base + stop)
    intervals = [_intervals(runs) for runs in dims]
    return Layout._from_boxes(shape, local, tuple(cross(intervals)), flat)


def check_rules(rules: Sequence[Rule], axes: Mapping[str, object]) -> None:
    """Refuse rules that fit no tensor on a mesh with these axes."""
    flattened, chunks, padding = False, 1, 1
    for rule in rules:
        if not isinstance(rule, Split | Flat):
            raise UsageError(f"a rule is a Split or a Flat, not {rule!r}")
        if rule.axis not in axes:
            raise UsageError(f"{rule} names an axis that the mesh lacks; it has {', '.join(axes) or 'none'}")
        if isinstance(rule, Flat):
            flattened = True
        elif flattened:
            raise UsageError(f"{rule} follows a Flat; split first, then flatten")
        else:
            chunks, padding = chunks * chunk_count(rule), padding * (rule.pad_to or 1)
        if chunks > MAX_CHUNKS or padding > MAX_PADDING:
            raise UsageError(
                f"multiplied over a tensor's rules, the number of chunks may be {MAX_CHUNKS} at most, "
                f"and pad_to {MAX_PADDING}"
            )
    if len({rule.axis for rule in rules}) < len(rules):
        raise UsageError("two rules use the same axis, so no rank would hold some of the elements")


def check_dimensions(rules: Sequence[Rule], shape: Shape) -> None:
    for rule in rules:
        if isinstance(rule, Split) and not -len(shape) <= rule.dim < len(shape):
            raise UsageError(f"{rule} names a dimension that the shape {shape} lacks")


def chunk_count(rule: Rule) -> int:
    return len(rule.chunks) if isinstance(rule, Split) and rule.chunks else 1
