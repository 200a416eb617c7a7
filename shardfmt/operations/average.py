"""The mean of the weights of several checkpoints: a model soup."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from shardfmt.engine.cast import SERIAL_ELEMENTS, cast_values
from shardfmt.engine.groups import Group
from shardfmt.engine.job import WriteReport, start_job
from shardfmt.engine.meter import ProgressCallback
from shardfmt.engine.rewrite import OutputTensor, write_checkpoint
from shardfmt.engine.source import Request, Source
from shardfmt.engine.tensors import memory_of, tensor_over
from shardfmt.errors import MismatchError, UsageError, itemize, some
from shardfmt.format.catalogue import Catalogue, TensorInfo, UnreadableValue, Value
from shardfmt.format.dtypes import BY_CODE, DType
from shardfmt.format.versions import FORMAT
from shardfmt.interop.destination import check_hides_nothing, check_outside
from shardfmt.interop.detect import open_source
from shardfmt.interop.model_weights import Weights, find_weights
from shardfmt.layout import Layout
from shardfmt.layout.layout import window
from shardfmt.operations.relayout import new_hints, resized_mesh, stages
from shardfmt.operations.verify import check_hints, check_sizes
from shardfmt.storage import Location, Store, open_store

_WORKING_BYTES = 16  # for one number: its sum, and the term that is added to it


class _Term(NamedTuple):
    source: Source
    tensor: TensorInfo
    weight: float


def average(
    sources: Sequence[Location],
    output: Location,
    *,
    weights: Sequence[float] | None = None,
    overwrite: bool = False,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> WriteReport:
    """Write the mean of the sources' weights as a shardfmt checkpoint, laid out like the first source.

    The sources may differ in layout and format. Sums are taken in float64, and rounded only at the end.
    Integer and boolean buffers are the first source's. Optimizer state is not read.

    Args:
        weights: One number for each source, none negative. They need not add up to 1.
        max_memory: A cap on buffers, in bytes or as text such as `256MiB`.
        group: A process group whose ranks all make this call, and divide the work.
    """
    if isinstance(sources, str | os.PathLike | Store) or not (sources := list(sources)):
        raise UsageError("give a list of the checkpoints to average")
    shares = _shares(weights, len(sources))
    store = open_store(output)
    with start_job(
        "average", max_memory=max_memory, places=(*sources, store), progress=progress, group=group
    ) as job:
        opened = [open_source(source) for source in sources]
        for source, named in zip(opened, sources, strict=True):
            job.same_source(source)
            check_outside(source, store, named)
            check_sizes(source)
        check_hides_nothing(store)
        check_hints(opened[0])
        models = [find_weights(source) for source in opened]
        _check_alike([open_store(source).url() for source in sources], models)
        catalogue, keys = _result(opened[0].catalogue, models)
        mesh = resized_mesh(catalogue, {}, None)
        hints, homes = new_hints(catalogue, mesh, {}, None), stages(catalogue, dict(mesh).get("pp", 1))
        tensors = []
        for name, key in keys.items():
            terms = list(map(_Term, opened, [model.tensors[key] for model in models], shares))
            _, dtype, shape, *_ = terms[0].tensor
            stage = homes.get(name) if hints[name].axes == mesh else None
            chunks = partial(_mean if _parts(dtype) else _first, terms, job.budget.window)
            tensors.append(OutputTensor(name, dtype, shape, hints[name], stage, chunks))
        written = write_checkpoint(job, store, tensors, mesh, Source(opened[0].store, catalogue), overwrite)
        return WriteReport(
            store.url(), FORMAT, len(tensors), written, list(_notices(opened, models, catalogue))
        )


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    """The weights, scaled to a sum below 1 so that no sum overflows. A power of two does that exactly."""
    try:
        given = [1.0] * count if weights is None else [float(weight) for weight in weights]
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"the weights must be numbers, not {weights!r}") from None
    if len(given) != count:
        raise UsageError(f"there are {len(given)} weights for {count} checkpoints; give one for each")
    if not (min(given) >= 0 and 0 < sum(given) < math.inf):
        raise UsageError(f"the weights {given} must be finite, none negative, and not all zero")
    return [math.ldexp(weight, -math.frexp(sum(given))[1]) for weight in given]


def _check_alike(places: Sequence[str], models: Sequence[Weights]) -> None:
    first, problems = models[0].tensors, []
    for where, (_, other) in zip(places[1:], models[1:], strict=True):
        if absent := [key for key in first if key not in other]:
            problems.append(f"{where} lacks {some(absent, 20)}")
        if extra := [key for key in other if key not in first]:
            problems.append(f"{where} also has {some(extra, 20)}")
        problems += [
            f"{where} has {key} as {other[key].dtype} {other[key].shape}, not {tensor.dtype} {tensor.shape}"
            for key, tensor in first.items()
            if key in other and (other[key].dtype, other[key].shape) != (tensor.dtype, tensor.shape)
        ]
    if problems:
        raise MismatchError(itemize(f"the weights do not match those of {places[0]}", problems))


def _result(first: Catalogue, models: Sequence[Weights]) -> tuple[Catalogue, dict[str, str]]:
    """The first source's weights, and each one's key. Names stay tied if every source ties them."""
    names = models[0].names
    keys = {name: key for key, name in names.items()}
    aliases = {
        alias: target
        for alias, target in first.aliases.items()
        if alias in keys
        and target in keys
        and all(model.tensors[keys[alias]].name == model.tensors[keys[target]].name for model in models)
    }
    stored = {name: key for name, key in keys.items() if name not in aliases}
    tensors = {name: models[0].tensors[key]._replace(name=name) for name, key in stored.items()}
    # A module's extra state belongs to its weights. Progress and the like describe a run that this is not.
    modules = {name.rpartition("/")[0] for name in keys} - {""}
    values: dict[str, Value] = {
        name: value
        for name, value in first.values.items()
        if name.rpartition("/")[0] in modules and not isinstance(value, UnreadableValue)
    }
    return dataclasses.replace(first, tensors=tensors, aliases=aliases, values=values, metadata=None), stored


def _notices(sources: Sequence[Source], models: Sequence[Weights], result: Catalogue) -> Iterator[str]:
    if copied := [name for name, tensor in result.tensors.items() if not _parts(tensor.dtype)]:
        yield f"{some(copied, 3)}: not floating point, so taken from the first source"
    if untied := [name for name in sources[0].catalogue.aliases if name in result.tensors]:
        yield f"{some(untied, 3)}: not tied in every source, so averaged and stored apart"
    yield from models[0].left_behind(sources[0].catalogue, result.values)


def _parts(dtype: DType) -> DType | None:
    """The dtype of the real numbers that make up an element, if their mean makes sense."""
    if dtype.code == "C64":
        return BY_CODE["F32"]
    return dtype if dtype.floating and dtype.code != "F8_E8M0" else None


def _windows(terms: Sequence[_Term], layout: Layout, window_bytes: int) -> Iterator[Iterator[memoryview]]:
    """For each window of `layout`, the terms' bytes in turn. They share one buffer, however many they are."""
    itemsize = terms[0].tensor.dtype.itemsize
    step = window_bytes // _WORKING_BYTES
    buffer = memoryview(bytearray(min(step, layout._numel) * itemsize))

    def read(part: Layout, term: _Term) -> memoryview:
        target = buffer[: part._numel * itemsize]
        term.source.read([Request(term.tensor, part, target)], memory=window_bytes // len(terms))
        return target

    for start in range(0, layout._numel, step):
        yield map(partial(read, window(layout, start, min(start + step, layout._numel))), terms)


def _mean(terms: Sequence[_Term], window_bytes: int, layout: Layout) -> Iterator[memoryview]:
    import torch

    _, (name, stored, *_), _ = terms[0]
    dtype = _parts(stored) or stored
    counted = [term for term in terms if term.weight]  # zero times an infinity would be NaN
    divisor = math.fsum(term.weight for term in counted)
    room = min(window_bytes // _WORKING_BYTES, layout._numel) * stored.itemsize // dtype.itemsize
    sums = torch.empty(room, dtype=torch.float64, device="cpu")
    for contents in _windows(counted, layout, window_bytes):
        for term, content in zip(counted, contents, strict=True):
            values = tensor_over(content, dtype)
            totals = sums[: len(values)].split(SERIAL_ELEMENTS)
            for total, part in zip(totals, values.split(SERIAL_ELEMENTS), strict=True):
                if term is counted[0]:
                    total.copy_(part).mul_(term.weight)
                else:
                    total.add_(part.double().mul_(term.weight))
        for total in totals:
            result = cast_values(total.div_(divisor), dtype, name)
            yield memory_of(result)


def _first(terms: Sequence[_Term], window_bytes: int, layout: Layout) -> Iterator[bytes]:
    """Counters may differ. A matrix of integers that differs holds quantized weights, which have no mean."""
    compared = terms if len(layout.unsharded_shape) > 1 else terms[:1]
    for contents in _windows(compared, layout, window_bytes):
        first = bytes(next(contents))
        for content, (source, tensor, _) in zip(contents, compared[1:], strict=True):
            if bytes(content) != first:
                raise MismatchError(
                    f"{tensor.name} in {source.store.url(tensor.pieces[0].file)} differs from the first "
                    f"source's, and a matrix of {tensor.dtype} has no mean; if it is quantized, average first"
                )
        yield first
