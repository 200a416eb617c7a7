"""Compares two checkpoints by value, whatever their layouts and formats."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfmt.engine.offline.job import Job, start_job
from shardfmt.engine.progress import ProgressCallback
from shardfmt.engine.read.source import Source
from shardfmt.engine.tensors import tensor_over
from shardfmt.errors import UsageError
from shardfmt.format import param_groups
from shardfmt.format.catalogue import PerRankValue, TensorInfo, UnreadableValue, Value
from shardfmt.format.dtypes import DType
from shardfmt.format.optimizers import GROUPS
from shardfmt.format.patterns import Filter, matcher
from shardfmt.format.renames import Rename, renamer
from shardfmt.format.strict_json import Json, dumps, short_repr
from shardfmt.format.values import decode_value
from shardfmt.interop.models.views import in_common_layout
from shardfmt.operations.inputs import open_to_read, source_notices
from shardfmt.operations.selection import Selection
from shardfmt.storage import Location

_MEASURED_ELEMENTS = 16 << 10  # at a time, since each takes several times its size while it is widened


@dataclass(frozen=True)
class DiffReport:
    """How two checkpoints differ.

    Example:
        >>> _ = sf.save({"step": 1, "loss": 0.5}, "a")
        >>> _ = sf.save({"step": 2}, "b")
        >>> report = sf.diff("a", "b")
        >>> report.different, report.only_in_first
        ({'step': '1 against 2'}, ['loss'])
    """

    compared: int
    """How many names both checkpoints have."""
    different: dict[str, str]
    """How each of those differs, if it does."""
    only_in_first: list[str]
    only_in_second: list[str]
    notices: Sequence[str] = field(default=(), compare=False)  # a report that 1.0 pickled has none
    """What either source holds that was not compared."""

    @property
    def equal(self) -> bool:
        """Whether both have the same names, and nothing differs."""
        return not (self.different or self.only_in_first or self.only_in_second)


class _Tolerance(NamedTuple):
    rtol: float
    atol: float


def diff(
    first: Location,
    second: Location,
    *,
    only: Filter | None = None,
    exclude: Filter | None = None,
    rename: Rename | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
) -> DiffReport:
    """Compare the tensors and values of two checkpoints. Layouts, meshes and attached files may differ.

    Args:
        first, second: Checkpoints of any formats, or run folders.
        only, exclude: Names to compare or to pass over: glob patterns, each of which also matches all below
            it, or a predicate.
        rename: New beginnings for the names of either checkpoint, or a function from old names to new.
        rtol, atol: Without these, numbers must be equal bit for bit. With either, floating-point numbers
            may have any dtypes, and are equal if `abs(a - b) <= atol + rtol * abs(b)` or both are NaN.
        max_memory: A cap on buffers, in bytes or as text such as `256MiB`.
        progress: Called now and then with a `Progress`, from any thread.

    Returns:
        The differences by name. To find some is no error.

    Raises:
        NotFoundError: One of the two holds no checkpoint.
        DamagedError: A tensor does not match its checksum.
        UsageError: A pattern matches no name, or a tolerance is negative.

    Example:
        >>> _ = sf.save({"w": torch.tensor([0.1])}, "full")
        >>> _ = sf.save({"w": torch.tensor([0.1]).bfloat16()}, "half")
        >>> sf.diff("full", "half").equal, sf.diff("full", "half", rtol=0.01).equal
        (False, True)
    """
    tolerance = _tolerance(rtol, atol)
    selection = Selection(only, exclude, rename)
    with start_job(
        "diff", max_memory=max_memory, places=(first, second), progress=progress, group=None
    ) as job:
        sources = in_common_layout(open_to_read(job, first), open_to_read(job, second))
        selection.check(sources, one_pattern_will_do=True)
        notices = source_notices(sources)
        a, b = map(_for_both(selection, sources).apply, sources)
        names_a, names_b = dict.fromkeys(a.catalogue.names()), dict.fromkeys(b.catalogue.names())
        shared = [name for name in names_a if name in names_b]
        comparison = _Comparison(job, a, b, tolerance)
        differences = job.divide("compare", shared, comparison.size, comparison.difference, result=str)
        return DiffReport(
            len(shared),
            {name: text for name, text in zip(shared, differences, strict=True) if text},
            [name for name in names_a if name not in names_b],
            [name for name in names_b if name not in names_a],
            notices,
        )


def _for_both(selection: Selection, sources: Sequence[Source]) -> Selection:
    """`selection`, where a pattern that fits a name on one side also fits its counterpart on the other."""
    if not selection.rename or not selection.drops_names:
        return selection
    rename = renamer(selection.rename)
    names = [name for source in sources for name in source.catalogue.names()]

    def widened(patterns: Filter | None) -> Filter | None:
        if patterns is None:
            return None
        common_names = set(map(rename, filter(matcher(patterns), names)))
        return lambda name: rename(name) in common_names

    return Selection(widened(selection.only), widened(selection.exclude), selection.rename)


def _tolerance(rtol: float | None, atol: float | None) -> _Tolerance | None:
    if rtol is None and atol is None:
        return None
    for name, number in (("rtol", rtol), ("atol", atol)):
        if number is not None and not (isinstance(number, int | float) and 0 <= number < math.inf):
            raise UsageError(f"{name} is a finite number that is not negative, such as 1e-5, not {number!r}")
    return _Tolerance(rtol or 0.0, atol or 0.0)


class _Comparison:
    """Compares two open checkpoints name by name. A difference is a sentence, and none is the empty one."""

    def __init__(self, job: Job, first: Source, second: Source, tolerance: _Tolerance | None) -> None:
        self._job = job
        self._first = first
        self._second = second
        self._tolerance = tolerance

    def size(self, name: str) -> int:
        tensor = self._first.catalogue.tensor(name)
        return tensor.nbytes if tensor else 0

    def difference(self, name: str) -> str:
        a, b = self._first.catalogue.tensor(name), self._second.catalogue.tensor(name)
        if a is None and b is None:
            return self._value_difference(name)
        if a is None or b is None:
            return "a tensor in one, and a value in the other"
        if a.shape != b.shape or not self._can_compare(a.dtype, b.dtype):
            return f"{a.dtype} {a.shape} against {b.dtype} {b.shape}"
        count, gap = self._count_unequal(self._windows(a, b), a.dtype, b.dtype)
        if not count:
            return ""
        text = f"{count} of {math.prod(a.shape)} elements differ"
        if a.dtype.floating:
            text += f", by up to {gap:.3g}"
        return text

    def _can_compare(self, a: DType, b: DType) -> bool:
        return a is b or (self._tolerance is not None and a.floating and b.floating)

    def _windows(self, a: TensorInfo, b: TensorInfo) -> Iterable[tuple[memoryview, memoryview]]:
        """The same elements of both tensors, a few at a time."""
        elements = self._job.budget.window // (2 * max(a.dtype.itemsize, b.dtype.itemsize))
        windows_a = self._first.stream(a, None, elements * a.dtype.itemsize)
        windows_b = self._second.stream(b, None, elements * b.dtype.itemsize)
        for window_a, window_b in zip(windows_a, windows_b, strict=True):
            yield window_a, window_b
            self._job.meter.advance(len(window_a))

    def _count_unequal(
        self, windows: Iterable[tuple[memoryview, memoryview]], dtype_a: DType, dtype_b: DType
    ) -> tuple[int, float]:
        """How many elements differ, and by how much at most."""
        count, largest = 0, 0.0
        has_fractions = dtype_a.floating or dtype_a.code == "C64"
        for a, b in windows:
            unequal = _count_unequal_bits(a, b, dtype_a) if dtype_a is dtype_b else None
            if unequal != 0 and has_fractions:  # torch is imported only now
                beyond, gap = _measure(a, dtype_a, b, dtype_b, self._tolerance or _Tolerance(0.0, 0.0))
                largest = max(largest, gap)
                if self._tolerance is not None:
                    unequal = beyond
            count += unequal or 0
        return count, largest

    def _value_difference(self, name: str) -> str:
        trees = []
        for source in (self._first, self._second):
            value = source.catalogue.values[name]
            if isinstance(value, UnreadableValue):
                return f"cannot be compared: {value.reason}"
            trees.append(_comparable(source, name, value))
        a, b = trees
        if self._same_value(a, b):
            return ""
        return f"{short_repr(a)} against {short_repr(b)}"

    def _same_value(self, a: Json, b: Json) -> bool:
        """Whether two encoded values are equal."""
        if dumps(a, sort_keys=True) == dumps(b, sort_keys=True):
            return True
        if self._tolerance is None or type(a) is not type(b):
            return False
        if type(a) is float:
            return bool(abs(a - b) <= self._tolerance.atol + self._tolerance.rtol * abs(b))
        if type(a) is list:
            return len(a) == len(b) and all(map(self._same_value, a, b))
        if type(a) is not dict or a.keys() != b.keys():
            return False
        if "$tensor" not in a:
            return all(self._same_value(a[key], b[key]) for key in a)
        x, y = decode_value(a, torch_types=False), decode_value(b, torch_types=False)
        if x.shape != y.shape or not self._can_compare(x.dtype, y.dtype):
            return False
        windows = [(memoryview(bytearray(x.data)), memoryview(bytearray(y.data)))] if x.data else []
        return self._count_unequal(windows, x.dtype, y.dtype)[0] == 0


def _count_unequal_bits(a: memoryview, b: memoryview, dtype: DType) -> int:
    import numpy

    unsigned = f"u{dtype.itemsize}"
    return int(numpy.count_nonzero(numpy.frombuffer(a, unsigned) != numpy.frombuffer(b, unsigned)))


def _measure(
    a: memoryview, dtype_a: DType, b: memoryview, dtype_b: DType, tolerance: _Tolerance
) -> tuple[int, float]:
    """How many numbers lie beyond the tolerance, and their largest gap. A lone NaN is an infinite gap."""
    import torch

    wide = torch.float64 if dtype_a.floating else torch.complex128
    count, largest = 0, 0.0
    parts_a = tensor_over(a, dtype_a).split(_MEASURED_ELEMENTS)
    parts_b = tensor_over(b, dtype_b).split(_MEASURED_ELEMENTS)
    for part_a, part_b in zip(parts_a, parts_b, strict=True):
        x, y = part_a.to(wide), part_b.to(wide)
        close = torch.isclose(x, y, tolerance.rtol, tolerance.atol, equal_nan=True)
        gaps = (x - y).abs().nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(close, 0)
        count += close.numel() - int(close.sum())
        largest = max(largest, float(gaps.max()))
    return count, largest


def _comparable(source: Source, name: str, value: Value) -> Json:
    """An encoded value, without what depends only on how the run was divided."""
    if isinstance(value, PerRankValue):
        items = [None if item is None else _comparable(source, name, item[0]) for item in value.items]
        return {"mesh": [[axis, size] for axis, size in value.axes if size > 1], "items": items}
    if isinstance(value, UnreadableValue):
        return None
    source.decode(value, name, torch_types=False)  # a malformed value is damage, not a difference
    tree = source.tree(value)
    if name.rpartition("/")[2] == GROUPS and type(tree) is list and all(map(_is_named_group, tree)):
        return {member: _without_members(group) for group in tree for member in group["params"]}
    return _ungrouped(tree)


def _ungrouped(tree: Json) -> Json:
    """Key settings by parameter, since how they are grouped depends on the pipeline stages."""
    if type(tree) is list:
        return [_ungrouped(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if param_groups.TAG in tree:
        return {name: group["value"] for group in tree[param_groups.TAG] for name in group["parameters"]}
    return {key: _ungrouped(item) for key, item in tree.items()}


def _is_named_group(group: Json) -> bool:
    """Whether this is a parameter group in torch's own form, which lists its parameters by name."""
    members = group.get("params") if type(group) is dict else None
    return type(members) is list and bool(members) and all(type(member) is str for member in members)


def _without_members(group: Json) -> Json:
    return {key: setting for key, setting in group.items() if key != "params"}
