"""Shows a checkpoint with its model in another layout, for a load, a diff or an average.

Each function gives its source back unchanged where there is nothing to convert, or no known way to. What
does not match is then reported by the caller, under the stored names.
"""

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, MismatchError, UsageError
from shardfmt.format.catalogue import Catalogue, TensorInfo
from shardfmt.format.names import escape
from shardfmt.format.optimizers import below
from shardfmt.interop.families.config import read_config
from shardfmt.interop.families.convert import ConvertedTensors
from shardfmt.interop.families.layouts import ModelLayout
from shardfmt.interop.families.view import renamed
from shardfmt.interop.hf.files import ADAPTER_CONFIG
from shardfmt.interop.model_weights import Weights, find_weights, weights_root
from shardfmt.interop.models.adapter import PEFT_PREFIX, is_live_adapter_key, live_adapter_name, live_key
from shardfmt.interop.models.find import FoundModel, find_model, may_hold_model
from shardfmt.interop.models.optimizer_view import convert_optimizers

logger = logging.getLogger(__name__)


class _Recognised(NamedTuple):
    """A checkpoint whose weights are those of a known family."""

    source: Source
    weights: Weights
    model: FoundModel

    @property
    def naming(self) -> tuple[ModelLayout, str, bool]:
        """All that decides what its parameters are called, and how their rows are ordered."""
        return self.model.stored.layout, self.model.prefix, self.model.is_trunk


def view_for_load(
    source: Source,
    wanted: Collection[str],
    rename: Callable[[str], str],
    add_up: Callable[[list[int]], list[int]],
) -> Source:
    """`source` with its model in whichever of transformers' layouts has the most of the `wanted` names.

    Every rank of a load calls this, and all get the same layout, whatever part of the model they have. A PEFT
    folder gets the names that its adapter has in a live model.

    Args:
        wanted: The names of this rank's tensors.
        rename: From a name in the checkpoint to that in the state.
        add_up: Sums lists of numbers over the ranks. It is not called unless a config is attached.
    """
    catalogue = source.catalogue
    if catalogue.partial or not may_hold_model(catalogue):
        return source

    def count_missing(candidate: Catalogue) -> int:
        available = {rename(name) for name in candidate.names()}
        return sum(name not in available for name in wanted)

    def best_of(candidates: list[Source]) -> int | None:
        """The candidate that lacks the fewest names, unless none does better than the checkpoint as it is."""
        counts = add_up([count_missing(candidate.catalogue) for candidate in candidates])
        return counts.index(min(counts)) if min(counts, default=missing) < missing else None

    (missing,) = add_up([count_missing(catalogue)])
    if not missing:
        return source
    if ADAPTER_CONFIG in catalogue.attachments:
        candidates = _live_adapters(source, wanted)
        best = best_of(candidates)
        return source if best is None else _with_frozen_base(candidates[best], wanted, rename)

    recognised = _recognise(source)
    if recognised is None:
        return source
    model = recognised.model
    layouts = [layout for layout in model.stored.architecture.family.layouts if layout != model.stored.layout]
    best = best_of([_convert(recognised, layout, model, optimizers=False) for layout in layouts])
    if best is None:
        return source
    logger.info(
        "loading %s from the layout %r into %r", source.url, model.stored.layout.name, layouts[best].name
    )
    return _convert(recognised, layouts[best], model, optimizers=True)


def _live_adapters(source: Source, wanted: Collection[str]) -> list[Source]:
    """A PEFT folder under the names of a PeftModel, and under those of a model that had the adapter added."""
    catalogue = source.catalogue
    config = read_config(source, ADAPTER_CONFIG) or {}
    adapter = live_adapter_name(wanted)
    start = below(weights_root(catalogue), PEFT_PREFIX)
    if any(map(is_live_adapter_key, catalogue.tensors)):
        return []

    candidates = []
    for new_start in (start, start.removesuffix(PEFT_PREFIX)):
        tensors = {}
        for name, tensor in _all_tensors(catalogue).items():
            if name.startswith(start):
                name = new_start + live_key(name.removeprefix(start), config, adapter)
            tensors[name] = tensor
        candidates.append(source.view(with_tensors(catalogue, tensors)))
    return candidates


def _with_frozen_base(adapter: Source, wanted: Collection[str], rename: Callable[[str], str]) -> Source:
    """An adapter's folder leaves out the model under it on purpose, so that is not missing."""
    catalogue = adapter.catalogue
    start = below(rename(weights_root(catalogue)), "")
    available = {rename(name) for name in catalogue.names()}
    base = [name for name in wanted if name.startswith(start) and not is_live_adapter_key(name)]
    return adapter.view(
        dataclasses.replace(catalogue, omitted=[name for name in base if name not in available])
    )


def _all_tensors(catalogue: Catalogue) -> dict[str, TensorInfo]:
    return {name: tensor for name in catalogue.names() if (tensor := catalogue.tensor(name))}


def view_like(source: Source, reference: Source) -> Source:
    """`source` with its weights named, fused and ordered as those of `reference` are."""
    ours, theirs = _recognise(source), _recognise(reference)
    if ours is None or theirs is None or ours.naming == theirs.naming:
        return source
    return _convert(ours, theirs.model.stored.layout, theirs.model, optimizers=False)


def in_common_layout(first: Source, second: Source) -> tuple[Source, Source]:
    """Both checkpoints with their models in one layout: that of one of them, or else the published one."""
    one, other = _recognise(first), _recognise(second)
    if one is None or other is None or one.naming == other.naming:
        return first, second
    # A trainer's layout may call for padding that the other checkpoint lacks.
    if one.model.trainer is None:
        return first, _convert(other, one.model.stored.layout, one.model, optimizers=True)
    if other.model.trainer is None:
        return _convert(one, other.model.stored.layout, other.model, optimizers=True), second
    published = one.model.stored.architecture.family.layouts[0]
    return (
        _convert(one, published, one.model, optimizers=True),
        _convert(other, published, one.model, optimizers=True),
    )


def _recognise(source: Source) -> _Recognised | None:
    if not may_hold_model(source.catalogue):
        return None
    try:
        weights = find_weights(source)
        model = find_model(source, weights.tensors)
    except (DamagedError, MismatchError, UsageError) as error:
        # A trainer may attach any file as its config, and the stored names serve without it.
        logger.debug("the model of %s cannot be converted: %s", source.url, error)
        return None
    return None if model is None else _Recognised(source, weights, model)


def _convert(recognised: _Recognised, layout: ModelLayout, like: FoundModel, optimizers: bool) -> Source:
    """The checkpoint with its model in `layout`, and inside the same wrapper as the model `like`."""
    source, weights, model = recognised
    converted = model.stored.in_layout(layout)
    tensors = _all_tensors(source.catalogue)
    values = dict(source.catalogue.values)
    if optimizers:
        convert_optimizers(source, model, layout, like, tensors, values)

    for key in converted.used():
        tensors.pop(weights.names.get(model.outer_key(key), ""), None)
    tensors = _catalogue_names(weights_root(source.catalogue), like, converted) | tensors
    return source.view(with_tensors(dataclasses.replace(source.catalogue, values=values), tensors))


def _catalogue_names(root: str, like: FoundModel, converted: ConvertedTensors) -> dict[str, TensorInfo]:
    return {below(root, escape(like.outer_key(key))): tensor for key, tensor in converted.tensors.items()}


def with_tensors(catalogue: Catalogue, tensors: Mapping[str, TensorInfo]) -> Catalogue:
    """`catalogue` with just these tensors, under these names. A tensor's further names become aliases."""
    first_names: dict[str, str] = {}
    stored, aliases = {}, {}
    for name, tensor in tensors.items():
        first_name = first_names.setdefault(tensor.name, name)
        if first_name == name:
            stored[name] = renamed(tensor, name)
        else:
            aliases[name] = first_name
    return dataclasses.replace(catalogue, tensors=stored, aliases=aliases)
