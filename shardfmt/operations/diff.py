"""Compares two checkpoints by value, whatever their layouts and formats."""

import math
from dataclasses import dataclass

from shardfmt.engine.job import Job, start_job
from shardfmt.engine.meter import ProgressCallback
from shardfmt.engine.source import Source
from shardfmt.engine.tensors import tensor_over
from shardfmt.errors import UsageError
from shardfmt.format import groups
from shardfmt.format.catalogue import PerRankValue, TensorInfo, UnreadableValue, Value
from shardfmt.format.dtypes import DType
from shardfmt.format.patterns import Filter, matcher
from shardfmt.format.strict_json import Json, brief, dumps
from shardfmt.interop.detect import open_source
from shardfmt.storage import Location

_MEASURED_ELEMENTS = 16 << 10  # at a time, since each takes several times its size while it is widened


@dataclass(frozen=True)
class DiffReport:
    compared: int
    """How many names both checkpoints have."""
    different: dict[str, str]
    """How each of those differs, if it does."""
    only_in_first: list[str]
    only_in_second: list[str]

    @property
    def equal(self) -> bool:
        return not (self.different or self.only_in_first or self.only_in_second)


def diff(
    first: Location,
    second: Location,
    *,
    only: Filter | None = None,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
) -> DiffReport:
    """Compare tensors bit for bit, and values. Layouts, meshes and attached files may differ.

    `only` limits the names: glob patterns, each of which also matches all below it, or a predicate.
    """
    with start_job(
        "diff", max_memory=max_memory, places=(first, second), progress=progress, group=None
    ) as job:
        a, b = open_source(first), open_source(second)
        chosen = matcher("*" if only is None else only)
        ours, theirs = (dict.fromkeys(filter(chosen, source.catalogue.names())) for source in (a, b))
        if only is not None and not ours and not theirs:
            raise UsageError(f"only={only!r} matches no name in either checkpoint")
        shared = [name for name in ours if name in theirs]

        def size(name: str) -> int:
            tensor = a.catalogue.tensor(name)
            return tensor.nbytes if tensor else 0

        found = job.divide("compare", shared, size, lambda name: _difference(job, name, a, b))
        return DiffReport(
            len(shared),
            {name: difference for name, difference in zip(shared, found, strict=True) if difference},
            [name for name in ours if name not in theirs],
            [name for name in theirs if name not in ours],
        )


def _difference(job: Job, name: str, a: Source, b: Source) -> str | None:
    ours, theirs = a.catalogue.tensor(name), b.catalogue.tensor(name)
    if ours is None and theirs is None:
        return _value_difference(name, a, b)
    if ours is None or theirs is None:
        return "a tensor in one, and a value in the other"
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype} {ours.shape} against {theirs.dtype} {theirs.shape}"
    return _tensor_difference(job, a, ours, b, theirs)


def _tensor_difference(job: Job, a: Source, ours: TensorInfo, b: Source, theirs: TensorInfo) -> str | None:
    import numpy

    count, largest, window = 0, 0.0, job.budget.window // 2
    for left, right in zip(a.stream(ours, None, window), b.stream(theirs, None, window), strict=True):
        x, y = (numpy.frombuffer(side, f"u{ours.dtype.itemsize}") for side in (left, right))
        if unequal := int(numpy.count_nonzero(x != y)):
            count += unequal
            largest = max(largest, _largest_gap(left, right, ours.dtype)) if ours.dtype.floating else 0.0
        job.meter.advance(len(left))
    gap = f", by up to {largest:.3g}" if ours.dtype.floating else ""
    return f"{count} of {math.prod(ours.shape)} elements differ{gap}" if count else None


def _largest_gap(left: memoryview, right: memoryview, dtype: DType) -> float:
    """A NaN on one side alone counts as an infinite gap."""
    largest = 0.0
    for x, y in zip(
        *(tensor_over(side, dtype).split(_MEASURED_ELEMENTS) for side in (left, right)), strict=True
    ):
        x, y = x.double(), y.double()
        gaps = (x - y).abs().nan_to_num(math.inf, math.inf)
        largest = max(largest, gaps.masked_fill((x == y) | (x.isnan() & y.isnan()), 0).max().item())
    return largest


def _value_difference(name: str, a: Source, b: Source) -> str | None:
    values = [source.catalogue.values[name] for source in (a, b)]
    for value in values:
        if isinstance(value, UnreadableValue):
            return f"cannot be compared: {value.reason}"
    ours, theirs = (_comparable(name, *each) for each in zip((a, b), values, strict=True))
    same = dumps(ours, sort_keys=True) == dumps(theirs, sort_keys=True)
    return None if same else f"{brief(ours)} against {brief(theirs)}"


def _comparable(name: str, source: Source, value: Value) -> Json:
    if isinstance(value, PerRankValue):
        items = [item and _comparable(name, source, item[0]) for item in value.items]
        return {"mesh": [axis for axis in value.axes if axis[1] > 1], "items": items}
    source.decode(value, name, torch_types=False)  # a malformed value is damage, not a difference
    return None if isinstance(value, UnreadableValue) else _ungrouped(source.tree(value))


def _ungrouped(tree: Json) -> Json:
    """Settings go by parameter, since how they are grouped depends on the pipeline stages."""
    if type(tree) is dict and groups.TAG in tree:
        return {name: group["value"] for group in tree[groups.TAG] for name in group["parameters"]}
    if type(tree) is dict:
        return {key: _ungrouped(item) for key, item in tree.items()}
    return [_ungrouped(item) for item in tree] if type(tree) is list else tree
