"""`average`: checks that the sources have the same weights, and writes their mean."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial

from shardfmt.distributed.process_groups import Group
from shardfmt.engine.offline.checkpoint import WriteOptions, write_checkpoint
from shardfmt.engine.offline.job import WriteReport, start_job
from shardfmt.engine.progress import ProgressCallback
from shardfmt.engine.read.source import Source
from shardfmt.errors import CheckpointError, MismatchError, UnsupportedError, UsageError, itemize, list_some
from shardfmt.format.catalogue import Catalogue, UnreadableValue, Value
from shardfmt.format.patterns import Filter
from shardfmt.format.renames import Rename
from shardfmt.format.versions import FORMAT
from shardfmt.interop.destination import check_hides_nothing
from shardfmt.interop.families.view import renamed
from shardfmt.interop.megatron.names import model_settings
from shardfmt.interop.model_weights import Weights, find_weights
from shardfmt.interop.models.views import view_like
from shardfmt.interop.models.wrappers import without_torch_wrappers
from shardfmt.interop.quantized import quantized_keys
from shardfmt.operations.average.mean import Term, common_chunks, mean_chunks, real_dtype
from shardfmt.operations.average.settings import check_adapters, says_quantized, settings_notices
from shardfmt.operations.inputs import open_inputs, source_notices
from shardfmt.operations.reshard.write import resize
from shardfmt.operations.selection import Attachments, Selection
from shardfmt.storage import Location, Store, open_store


def average(
    sources: Sequence[Location],
    output: Location,
    *,
    weights: Sequence[float] | None = None,
    only: Filter | None = None,
    exclude: Filter | None = None,
    rename: Rename | None = None,
    masters: bool = False,
    tokenizer: Location | None = None,
    attachments: Attachments | None = None,
    compress: bool = False,
    overwrite: bool = False,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> WriteReport:
    """Write the mean of the sources' weights as a shardfmt checkpoint, laid out like the first source.

    Sums are taken in float64, and rounded only at the end. Counters are the first source's. Quantized
    weights have no mean, and must be equal in all sources. Optimizer state is left behind.

    Args:
        sources: Checkpoints of any layouts and formats, whose weights agree in names, shapes and dtypes.
        output: A folder or URI outside the sources.
        weights: One number for each source, none negative. They need not add up to 1.
        only, exclude, rename, masters, tokenizer, attachments: As for `reshard`. They apply to every source.
        compress, overwrite, max_memory, progress, group: As for `reshard`.

    Returns:
        What was written, with notices of what was not averaged.

    Raises:
        MismatchError: The sources have different weights, integer matrices that differ, or adapters that are
            scaled differently.
        UnsupportedError: Weights that are quantized to 8-bit floats differ.
        UsageError: `weights` gives no mean, or a pattern matches no name.
        ExistsError: The output's place is taken.

    Example:
        >>> for step in (1, 3):
        ...     _ = sf.save({"model": {"w": torch.tensor([float(step)])}}, f"step-{step}")
        >>> _ = sf.average(["step-1", "step-3"], "soup")
        >>> sf.open("soup").read("model/w")
        tensor([2.])
    """
    if isinstance(sources, str | os.PathLike | Store) or not (sources := list(sources)):
        raise UsageError("give a list of the checkpoints to average")
    shares = _shares(weights, len(sources))
    selection = Selection(only, exclude, rename, masters, tokenizer, attachments)
    store = open_store(output)
    with start_job(
        "average", max_memory=max_memory, places=(*sources, store), progress=progress, group=group
    ) as job:
        first, *others = open_inputs(job, sources, store, selection, weights_only=True)
        opened = [first, *(view_like(source, first) for source in others)]
        check_hides_nothing(store)
        models = [_unwrapped_weights(source) for source in opened]
        _check_alike([open_store(source).url() for source in sources], models)
        check_adapters(opened)
        quantized = quantized_keys(models[0].tensors, any(map(says_quantized, opened)))
        refusal = _refusal(models[0], quantized)
        catalogue, keys = _result(first.catalogue, models)
        result = first.view(catalogue)
        mesh, planned, _ = resize(job, result, {}, None)
        tensors = []
        for tensor in planned:
            key = keys[tensor.name]
            terms = list(map(Term, opened, [model.tensors[key] for model in models], shares))
            if key in quantized:
                chunks = partial(common_chunks, terms, refusal, job.budget.window)
                tensors.append(tensor._replace(chunks=chunks))
            elif real_dtype(tensor.dtype) is not None:
                tensors.append(tensor._replace(chunks=partial(mean_chunks, terms, job.budget.window)))
            else:  # a counter, which is the first source's
                tensors.append(tensor)
        written = write_checkpoint(job, store, tensors, mesh, result, WriteOptions(overwrite, compress))
        copied = [name for name, key in keys.items() if key in quantized]
        notices = [
            *_notices(first.catalogue, models[0], catalogue, copied),
            *settings_notices(opened),
            *source_notices(opened),
        ]
        return WriteReport(store.url(), FORMAT, len(tensors), written, notices)


def _unwrapped_weights(source: Source) -> Weights:
    """A model is the same one whether or not it was saved inside DDP or `torch.compile`."""
    weights = find_weights(source)
    stored_keys = without_torch_wrappers(weights.names)
    return Weights(
        {key: weights.names[stored] for key, stored in stored_keys.items()},
        {key: weights.tensors[stored] for key, stored in stored_keys.items()},
    )


def _refusal(model: Weights, quantized: set[str]) -> type[CheckpointError]:
    """The error for quantized weights that differ. Release 1.0 has fixed that for integers as a mismatch."""
    if any(real_dtype(model.tensors[key].dtype) is None for key in quantized):
        return MismatchError
    return UnsupportedError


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
    _, exponent = math.frexp(sum(given))
    return [math.ldexp(weight, -exponent) for weight in given]


def _check_alike(places: Sequence[str], models: Sequence[Weights]) -> None:
    """Refuse sources whose weights differ in names, shapes or dtypes, with every difference in one error."""
    first = models[0].tensors
    problems = []
    for place, model in zip(places[1:], models[1:], strict=True):
        if absent := [key for key in first if key not in model.tensors]:
            problems.append(f"{place} lacks {list_some(absent, 20)}")
        if extra := [key for key in model.tensors if key not in first]:
            problems.append(f"{place} also has {list_some(extra, 20)}")
        for key, ours in first.items():
            theirs = model.tensors.get(key, ours)
            if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
                problems.append(
                    f"{place} has {key} as {theirs.dtype} {theirs.shape}, not {ours.dtype} {ours.shape}"
                )
    if problems:
        raise MismatchError(itemize(f"the weights do not match those of {places[0]}", problems))


def _result(first: Catalogue, models: Sequence[Weights]) -> tuple[Catalogue, dict[str, str]]:
    """The catalogue of the mean, and for each of its tensors the key by which the models have it."""
    keys = {name: key for key, name in models[0].names.items()}

    def is_tied_everywhere(alias: str, target: str) -> bool:
        if alias not in keys or target not in keys:
            return False
        return all(model.tensors[keys[alias]].name == model.tensors[keys[target]].name for model in models)

    aliases = {alias: target for alias, target in first.aliases.items() if is_tied_everywhere(alias, target)}
    stored = {name: key for name, key in keys.items() if name not in aliases}
    tensors = {name: renamed(models[0].tensors[key], name) for name, key in stored.items()}
    # A module's extra state belongs to its weights. Progress and the like describe a run that this is not.
    modules = {name.rpartition("/")[0] for name in keys} - {""}
    values: dict[str, Value] = {
        name: value
        for name, value in first.values.items()
        if name.rpartition("/")[0] in modules and not isinstance(value, UnreadableValue)
    }
    values |= {name: first.values[name] for name in model_settings(first)}
    return dataclasses.replace(first, tensors=tensors, aliases=aliases, values=values, metadata=None), stored


def _notices(first: Catalogue, model: Weights, result: Catalogue, quantized: list[str]) -> Iterator[str]:
    integers = [name for name, tensor in result.tensors.items() if real_dtype(tensor.dtype) is None]
    if integers:
        yield f"{list_some(integers, 3)}: not floating point, so taken from the first source"
    if scaled := [name for name in quantized if name not in integers]:
        yield f"{list_some(scaled, 3)}: part of a quantized weight that is equal in all sources, so copied"
    if untied := [name for name in first.aliases if name in result.tensors]:
        yield f"{list_some(untied, 3)}: not tied in every source, so averaged and stored apart"
    yield from model.left_behind(first, result.values)
