"""Opens the folder of a DeepSpeed tag as a catalogue."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UnsupportedError, list_some
from shardfmt.format.catalogue import Catalogue, UnreadableValue
from shardfmt.format.names import join_name
from shardfmt.format.optimizers import GROUPS, MASTER
from shardfmt.format.param_groups import is_group_list
from shardfmt.format.strict_json import reading_file
from shardfmt.interop.deepspeed import universal, without_zero
from shardfmt.interop.deepspeed.pipeline import name_tied_layers
from shardfmt.interop.deepspeed.tag import Tag
from shardfmt.interop.deepspeed.tensor_parallel import join_ranks, recorded_rules
from shardfmt.interop.deepspeed.tp_rules import TpRules
from shardfmt.interop.deepspeed.weights import RankState, read_weights, rounded_weight
from shardfmt.interop.deepspeed.zero import ZeroStage
from shardfmt.interop.reassembly.saved import encoded, plain
from shardfmt.interop.reassembly.state import (
    MODEL,
    OPTIMIZER,
    SCHEDULER,
    NamedState,
    add_other_keys,
    add_progress,
    add_settings,
    as_value,
    refuse_optimizer,
)
from shardfmt.interop.torch_save.flatten import Flattener, add_tree
from shardfmt.storage import Listing, Store

FORMAT = "deepspeed"


def open_deepspeed(store: Store, listing: Listing) -> Source:
    """Reads each file's pickle, and a few elements of some tensors to see that the files belong together."""
    source = Source(store, Catalogue(FORMAT, ""))
    catalogue = source.catalogue
    tag = Tag(source, listing)
    version = re.match(r"[0-9]+(\.[0-9]+)*", str(tag.first.run.get("ds_version")))
    catalogue.version = version[0] if version else ""
    catalogue.mesh = tag.axes

    ranks = [read_weights(tag, tp_rank) for tp_rank in range(tag.tp)]
    if universal.FOLDER in listing.folders and not tag.files.zero:
        state = universal.UniversalState(tag)
        joined = _join_for_universal(tag, ranks, state)
        wrapper = state.rest
    else:
        wrapper = _add_zero(tag, ranks) if tag.files.zero else _add_without_zero(tag, ranks)
        joined = join_ranks(tag, ranks, recorded_rules(tag))

    _note_absent_weights(tag, ranks[0], joined)
    order = dict.fromkeys([*ranks[0].order, *joined.weights])
    joined.weights = {name: joined.weights[name] for name in order if name in joined.weights}
    joined.add_to(catalogue)
    for name, item in ranks[0].others.items():
        Flattener(source).add((MODEL, name), plain(item))
    _add_run(tag, joined, wrapper)
    return source


def _join_for_universal(tag: Tag, ranks: Sequence[RankState], state: universal.UniversalState) -> NamedState:
    """The masters are whole already, so a trained weight never needs the rules for tensor parallelism."""
    try:
        joined = join_ranks(tag, ranks, recorded_rules(tag))
    except UnsupportedError:
        for rank in ranks:
            for name in state.state.keys() & rank.weights.keys():
                rank.placeholders[name] = rank.weights.pop(name).dtype
        joined = join_ranks(tag, ranks, TpRules({}))
    state.complete(joined, ranks[0])
    return joined


def _add_zero(tag: Tag, ranks: Sequence[RankState]) -> dict[str, Any]:
    """Add the partitioned optimizer to each rank. Returns what its wrapper keeps beside the state."""
    prefix = "bf16_" if next(iter(tag.files.zero.values())).startswith("bf16_") else ""
    form = prefix + "zero_pp_rank_{dp}_mp_rank_{mp:02}_optim_states.pt"
    tag.files.check_grid(tag.files.zero, tag.dp, tag.mp, form)
    all_stages = []
    for tp_rank, rank in enumerate(ranks):
        stages = [ZeroStage(tag, mp_rank, rank) for mp_rank in tag.stages(tp_rank)]
        if tag.first.pipeline:
            name_tied_layers(tag, rank, stages)
        rank.take_optimizer(stages)
        _add_weights_from_masters(tag, rank)
        all_stages += stages

    catalogue = tag.source.catalogue
    if refusal := next((stage.refusal for stage in all_stages if stage.refusal), None):
        for rank in ranks:
            rank.state = {name: {MASTER: entry[MASTER]} for name, entry in rank.state.items()}
            rank.groups = []
        refuse_optimizer(catalogue, f"{refusal}; only its masters are read")
    elif not all_stages[0].first.settings:
        catalogue.notices.append(
            "an elastic checkpoint has no settings of parameter groups, so an optimizer that loads it keeps "
            "its own, the learning rate included"
        )
    return all_stages[0].first.rest


def _add_weights_from_masters(tag: Tag, rank: RankState) -> None:
    unmatched = [name for name in rank.state if name not in rank.weights and name not in rank.aliases]
    if tag.files.weights_partitioned:
        for name in unmatched:
            dtype = rank.placeholders.pop(name, None)
            rank.weights[name] = rounded_weight(tag, rank.state[name][MASTER], dtype)
    elif unmatched and (tag.first.pipeline or tag.first.expert_counts):
        raise tag.files.incomplete(f"the file with {name}" for name in unmatched)
    elif unmatched:
        tag.source.catalogue.notices.append(
            f"the optimizer has state for {list_some(unmatched, 3)}, and the model no such names"
        )


def _add_without_zero(tag: Tag, ranks: Sequence[RankState]) -> dict[str, Any]:
    """Add the optimizer that lies in the model files, if any. Returns what its wrapper keeps beside it."""
    source, catalogue = tag.source, tag.source.catalogue
    if tag.files.weights_partitioned:
        raise tag.files.incomplete(["its *_optim_states.pt files, which under ZeRO-3 hold the weights too"])
    if tag.first.pipeline and not tag.files.layers:
        raise tag.files.incomplete(["its layer_*-model_states.pt files"])
    if tag.first.param_shapes:
        fault = str(tag.files.incomplete(["its *_optim_states.pt files"]))
        catalogue.values[join_name(OPTIMIZER, GROUPS)] = UnreadableValue(fault, damaged=True)
        catalogue.notices.append("the optimizer's files are not in the folder, so only the weights are read")
        return {}

    saved = [without_zero.saved_optimizers(tag, tp_rank) for tp_rank in range(tag.tp)]
    if not saved[0]:
        return {}
    first = next(iter(saved[0].values()))
    try:
        named = [without_zero.name_by_values(source, *pair) for pair in zip(ranks, saved, strict=True)]
    except UnsupportedError as error:
        _add_by_position(tag, first, str(error))
    else:
        for rank, stages in zip(ranks, named, strict=True):
            rank.take_optimizer(stages)
    return without_zero.wrapper_settings(first)


def _add_by_position(tag: Tag, saved: dict[Any, Any], reason: str) -> None:
    """Positions mean something only where one rank has the whole optimizer."""
    with reading_file(tag.first.url):
        state = without_zero.in_torch_form(saved)
    if state is None or tag.mp > 1 or len(tag.files.expert_optimizers) > 1:
        refuse_optimizer(tag.source.catalogue, reason)
        return
    add_tree(tag.source, {OPTIMIZER: state})
    tag.source.catalogue.notices.append(f"the optimizer is kept by position: {reason}")


def _note_absent_weights(tag: Tag, rank: RankState, joined: NamedState) -> None:
    """Name the parameters that are in no file."""
    catalogue = tag.source.catalogue
    dangling = [alias for alias, name in joined.aliases.items() if name not in joined.weights]
    joined.aliases = {alias: name for alias, name in joined.aliases.items() if alias not in dangling}
    if absent := [*rank.placeholders, *dangling]:
        catalogue.omitted = [join_name(MODEL, name) for name in absent]
        catalogue.notices.append(
            f"no file holds {list_some(absent)}: ZeRO-3 saves only what is frozen, or is in the optimizer"
        )
    if tag.first.frozen_excluded:
        catalogue.notices.append(
            "it was saved with exclude_frozen_parameters, so any frozen weights are in no file; take them "
            "from the model that the run started from"
        )


def _add_run(tag: Tag, joined: NamedState, wrapper: dict[str, Any]) -> None:
    """Add the progress, the scheduler, DeepSpeed's own settings and the trainer's client state."""
    source, first = tag.source, tag.first
    add_progress(source.catalogue, first.run.get("global_steps"), first.run.get("global_samples"))
    if first.scheduler is not None:
        source.catalogue.values[SCHEDULER] = as_value(_by_parameter(plain(first.scheduler), joined))
    add_settings(source, FORMAT, {**first.run, "optimizer": wrapper})

    # Each model file has the client state of the rank that wrote it.
    client_state = {key: plain(item) for key, item in first.client_state.items()}
    texts = {key: encoded(item) for key, item in client_state.items()}
    others = {}
    for model in list(tag.models.values())[1:]:
        own = {key: plain(item) for key, item in model.client_state.items()}
        differing = {key: item for key, item in own.items() if not _is_same(item, texts.get(key))}
        if differing:
            others[model.path.removesuffix("_model_states.pt")] = differing
    add_other_keys(source, client_state, if_taken="client_state")
    if others:
        add_other_keys(source, {"client_state_by_rank": others}, if_taken="other_ranks")


def _is_same(item: Any, text: bytes | None) -> bool:
    return text is not None and encoded(item) == text


def _by_parameter(scheduler: Any, joined: NamedState) -> Any:
    """Key a scheduler's lists by parameter, so that they load into any order of groups."""
    if type(scheduler) is not dict or not joined.groups:
        return scheduler
    groups = 1 + max(group.position for group in joined.groups)
    keyed = dict(scheduler)
    for key, item in scheduler.items():
        if is_group_list(key, item, groups):
            keyed[key] = joined.per_group(item[group.position] for group in joined.groups)
    return keyed
