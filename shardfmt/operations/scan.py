"""Finds NaN and infinity in a checkpoint. It looks at the bits, so it needs no torch."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardfmt.distributed.process_groups import Group
from shardfmt.engine.offline.job import Job, start_job
from shardfmt.engine.progress import ProgressCallback
from shardfmt.engine.read.source import Source
from shardfmt.format.catalogue import PerRankValue, TensorInfo, UnreadableValue
from shardfmt.format.dtypes import DType
from shardfmt.format.patterns import Filter
from shardfmt.format.values import RawTensor
from shardfmt.operations.inputs import open_to_read
from shardfmt.operations.selection import Selection
from shardfmt.storage import Buffer, Location


@dataclass(frozen=True)
class ScanReport:
    """What `scan` found.

    Example:
        >>> _ = sf.save({"w": torch.tensor([1.0, float("inf")])}, "step-1")
        >>> report = sf.scan("step-1")
        >>> report.finite, report.nan, report.infinite
        (False, {}, {'w': 1})
    """

    path: str
    scanned: int
    """How many tensors of floating-point or complex numbers were read."""
    nan: dict[str, int]
    """How many NaNs each tensor has, if it has any."""
    infinite: dict[str, int]
    """Likewise for infinities of either sign."""
    notices: list[str]
    """What the source holds that was not scanned."""

    @property
    def finite(self) -> bool:
        """Whether every number is finite."""
        return not (self.nan or self.infinite)


class _Counts(NamedTuple):
    nan: int = 0
    infinite: int = 0


class _Encoding(NamedTuple):
    """The bit patterns of a dtype that are no finite numbers."""

    unsigned: str
    """numpy's unsigned integer of the same width."""
    mask: int
    """The bits that count, which is usually all but the sign."""
    infinity: int | None = None
    """Every greater pattern is a NaN."""
    only_nan: int | None = None
    """For a dtype that has no infinity."""


# Lightning's callbacks keep their best score in a tensor, which is infinite until there is a score.
_BEST_SCORE = re.compile(r"callbacks/.*/(kth_value|best_score|best_model_score)")

_FLOAT32 = _Encoding("u4", 0x7FFF_FFFF, infinity=0x7F80_0000)
_ENCODINGS = {
    "F64": _Encoding("u8", 0x7FFF_FFFF_FFFF_FFFF, infinity=0x7FF0_0000_0000_0000),
    "F32": _FLOAT32,
    "C64": _FLOAT32,  # the real and the imaginary part count as two numbers
    "F16": _Encoding("u2", 0x7FFF, infinity=0x7C00),
    "BF16": _Encoding("u2", 0x7FFF, infinity=0x7F80),
    "F8_E5M2": _Encoding("u1", 0x7F, infinity=0x7C),
    "F8_E4M3": _Encoding("u1", 0x7F, only_nan=0x7F),
    "F8_E4M3FNUZ": _Encoding("u1", 0xFF, only_nan=0x80),
    "F8_E5M2FNUZ": _Encoding("u1", 0xFF, only_nan=0x80),
    "F8_E8M0": _Encoding("u1", 0xFF, only_nan=0xFF),
}


def scan(
    path: Location,
    *,
    only: Filter | None = None,
    exclude: Filter | None = None,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> ScanReport:
    """Count the NaNs and infinities in every tensor of a checkpoint, those inside values too.

    Args:
        path: A checkpoint of any format, or a run folder.
        only, exclude: Names to scan or to pass over: glob patterns, each of which also matches all below
            it, or a predicate.
        max_memory: A cap on buffers, in bytes or as text such as `256MiB`.
        progress: Called now and then with a `Progress`, from any thread.
        group: A process group whose ranks all make this call, and divide the work.

    Returns:
        The counts by name. To find some is no error.

    Raises:
        NotFoundError: There is no checkpoint at `path`.
        DamagedError: A tensor does not match its checksum.
        UsageError: A pattern matches no name.

    Example:
        >>> _ = sf.save({"model": torch.nn.Linear(4, 2)}, "step-1")
        >>> sf.scan("step-1").finite
        True
    """
    selection = Selection(only, exclude)
    with start_job("scan", max_memory=max_memory, places=[path], progress=progress, group=group) as job:
        source = open_to_read(job, path)
        selection.check([source])
        source = selection.apply(source)
        tensors = [tensor for tensor in source.catalogue.tensors.values() if tensor.dtype.code in _ENCODINGS]
        counts = job.divide(
            "scan",
            tensors,
            lambda tensor: tensor.nbytes,
            lambda tensor: _count(_chunks(job, source, tensor), tensor.dtype),
            result=_Counts,
        )
        return job.team.from_leader(ScanReport, lambda: _report(source, tensors, counts))


def _chunks(job: Job, source: Source, tensor: TensorInfo) -> Iterator[memoryview]:
    for chunk in source.stream(tensor, None, job.budget.window // 2):  # counting takes as much again
        yield chunk
        job.meter.advance(len(chunk))


def _count(chunks: Iterable[Buffer], dtype: DType) -> _Counts:
    import numpy

    encoding = _ENCODINGS[dtype.code]
    nan = infinite = 0
    for chunk in chunks:
        patterns = numpy.frombuffer(chunk, encoding.unsigned) & encoding.mask
        if encoding.infinity is None:
            nan += int(numpy.count_nonzero(patterns == encoding.only_nan))
        elif patterns.max(initial=0) >= encoding.infinity:
            nan += int(numpy.count_nonzero(patterns > encoding.infinity))
            infinite += int(numpy.count_nonzero(patterns == encoding.infinity))
    return _Counts(nan, infinite)


def _report(source: Source, tensors: list[TensorInfo], counts: list[_Counts]) -> ScanReport:
    found = [(tensor.name, count) for tensor, count in zip(tensors, counts, strict=True)]
    notices = list(source.catalogue.notices)
    for name, value in source.catalogue.values.items():
        if isinstance(value, UnreadableValue):
            notices.append(f"{name} was not scanned: {value.reason}")
            continue
        parts = [item[0] for item in value.items if item] if isinstance(value, PerRankValue) else [value]
        for part in parts:
            for tensor in _tensors_within(source.decode(part, name, torch_types=False)):
                found.append((name, _count([tensor.data], tensor.dtype)))
    nan: Counter[str] = Counter()
    infinite: Counter[str] = Counter()
    for name, count in found:
        nan[name] += count.nan
        if not _BEST_SCORE.fullmatch(name):
            infinite[name] += count.infinite
    # The unary plus drops the names whose count is zero.
    return ScanReport(source.url, len(found), dict(+nan), dict(+infinite), notices)


def _tensors_within(value: Any) -> Iterator[RawTensor]:
    """A short list of small tensors, such as an EMA's, is stored as one value."""
    if isinstance(value, RawTensor):
        if value.dtype.code in _ENCODINGS:
            yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _tensors_within(item)
    elif isinstance(value, list | tuple | deque):
        for item in value:
            yield from _tensors_within(item)
