"""Reads the `lr_scheduler` folder, and keys its per-group lists by parameter."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError
from shardfmt.format.catalogue import UnreadableValue, Value
from shardfmt.format.param_groups import PerGroup, is_group_list
from shardfmt.format.strict_json import expect, reading_file
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.model import groups_of
from shardfmt.interop.nanotron.paths import Rank, Topology
from shardfmt.interop.nanotron.read_optimizer import mapping, merged_value
from shardfmt.interop.torch_save.read import read_torch_file
from shardfmt.interop.torch_save.unpickler import Refused
from shardfmt.storage import Store

_MIRRORED = {"base_lrs": "initial_lr", "_last_lr": "lr"}  # what a group's own settings call these


def read_scheduler(
    store: Store,
    sizes: Topology,
    stages: Sequence[PerGroup] | Sequence[list[str]],
    on_first_rank: Container[str],
    threads: int,
) -> tuple[Value, bool] | None:
    """The state, and whether each rank has a file for it. None if there is no scheduler.

    `stages` has each stage's groups, or just its parameters if the checkpoint has no optimizer.
    Only tp rank 0 has the parameters in `on_first_rank`.
    """
    found = paths.files_in(store, paths.SCHEDULER_FOLDER)
    if not found:
        return None
    per_rank = list(found) != [paths.SINGLE_SCHEDULER]
    ranks = {paths.SINGLE_SCHEDULER: Rank()}
    if per_rank:
        ranks = {paths.rank_path(paths.SCHEDULER_FOLDER, r, sizes): r for r in sizes.writers(zero=False)}
    paths.check_files(store, found, ranks)
    saved = run_all(lambda path: read_torch_file(store, path), ranks, threads)
    if refused := next(_refusals(saved), None):
        return UnreadableValue(refused.reason), per_rank
    states = []
    for (path, rank), state in zip(ranks.items(), saved, strict=True):
        stage = _without(stages[rank.pp], on_first_rank) if rank.tp else stages[rank.pp]
        with reading_file(store.url(path)):
            keyed = _keyed(mapping(state, "what it holds"), stage)
            if keyed is None and isinstance(stage, PerGroup):
                raise DamagedError("it is for another number of parameter groups than its stage has")
        if keyed is None:
            return UnreadableValue("without the optimizer, its groups cannot be told apart"), per_rank
        states.append(keyed)
    if not per_rank:
        states += [_for_stage(states[0], stages[0], stage) for stage in stages[1:]]
    return merged_value(store.url(paths.SCHEDULER_FOLDER), states), per_rank


def _without(stage: PerGroup | list[str], absent: Container[str]) -> PerGroup | list[str]:
    if isinstance(stage, PerGroup):
        return groups_of(stage, [name for name in stage.by_parameter() if name not in absent])
    return [name for name in stage if name not in absent]


def _refusals(node: object) -> Iterator[Refused]:
    """The objects in a tree that could not be read without running code."""
    if isinstance(node, Refused):
        yield node
    elif isinstance(node, dict):
        yield from _refusals(list(node.values()))
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _refusals(item)


def _keyed(state: dict[str, Any], stage: PerGroup | list[str]) -> dict[str, Any] | None:
    """`state` with the parameters of each item of its lists. None if it does not fit the stage's groups."""
    length = len(expect(state.get("base_lrs"), list, "'base_lrs'"))
    members = [names for _, names in _groups(stage, length).groups]
    if length != len(members):
        return None
    keyed = dict(state)
    for key, value in state.items():
        if is_group_list(key, value, length):
            keyed[key] = PerGroup(list(zip(value, members, strict=True)))
    return keyed


def _groups(stage: PerGroup | list[str], length: int) -> PerGroup:
    """nanotron makes one group of all parameters, or one of each."""
    if isinstance(stage, PerGroup):
        return stage
    if length == 1:
        return PerGroup([({}, stage)])
    return PerGroup([({}, [name]) for name in stage])


def _for_stage(
    state: dict[str, Any], first: PerGroup | list[str], other: PerGroup | list[str]
) -> dict[str, Any]:
    """What a later stage would have saved, in the versions in which only rank 0 saves its scheduler."""
    length = len(state["base_lrs"].groups)
    known = [settings for settings, _ in _groups(first, length).groups]

    def item(key: str, saved: PerGroup, settings: dict[str, Any]) -> Any:
        if settings in known:
            return saved.groups[known.index(settings)][0]
        if _MIRRORED.get(key) in settings:
            return settings[_MIRRORED[key]]
        return saved.groups[0][0] if saved.groups else None

    groups = _groups(other, length).groups
    result = dict(state)
    for key, value in state.items():
        if isinstance(value, PerGroup):
            result[key] = PerGroup([(item(key, value, settings), names) for settings, names in groups])
    return result
