"""Finds each parameter's saved name, and with it the saved value for each of today's parameter groups."""

import copy
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import Any

import torch

from shardfmt.errors import list_some
from shardfmt.format.optimizers import below, spellings
from shardfmt.format.param_groups import PerGroup, is_group_list
from shardfmt.format.strict_json import dumps
from shardfmt.format.values import encode_value
from shardfmt.training.load.new_objects import ABSENT
from shardfmt.training.load.plan import LoadPlan
from shardfmt.training.state.optimizers import OptimizerView, Parameter

# The lists with one item for each group that torch's own schedulers have.
_TORCH_LISTS = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}


class SavedParameterNames:
    """Under which names an optimizer's parameters were saved.

    A parameter's weight may since have been renamed, tied or untied. And it was saved by its full name, or by
    the short one within its module, according to how many modules the optimizer spanned then.
    """

    def __init__(self, plan: LoadPlan, view: OptimizerView) -> None:
        self._stored, self._aliases = plan.saved.stored, plan.saved.catalogue.aliases
        self._renamed_away = plan.saved.renamed_away
        self._aliases_of: defaultdict[str, list[str]] = defaultdict(list)
        for alias, target in self._aliases.items():
            self._aliases_of[target].append(alias)
        self._own = {parameter: self._own_names(parameter) for parameter in view.parameters}
        self._owners = Counter(name for names in self._own.values() for name in names)

    def of(self, parameter: Parameter, known: Container[str]) -> list[str]:
        """Those of its names that are `known`. Failing any, that of a parameter that it was tied to."""
        own = self._own[parameter]
        # A short name that several modules share is nobody's.
        names = [name for name in own if name in known and (name == own[0] or self._owners[name] == 1)]
        return names or [name for name in self._tied_names(parameter) if name in known][:1]

    def _own_names(self, parameter: Parameter) -> list[str]:
        """The likeliest first."""
        if parameter.weight is None:
            return [parameter.name]
        full = self._before_renaming(parameter.weight.names)
        short = [spellings(name)[-1] for name in full]
        names = [*full, *short] if "/" in parameter.name else [*short, *full]
        if full and not self._renamed_away:  # the weights of a torch file may have had a wrapper's prefix
            names.append(parameter.name)
        return list(dict.fromkeys(names))

    def _tied_names(self, parameter: Parameter) -> Iterator[str]:
        if (weight := parameter.weight) is None:
            return
        for stored in self._before_renaming([weight.tie, *weight.names] if weight.tie else weight.names):
            target = self._aliases.get(stored, stored)
            for tied in (target, *self._aliases_of.get(target, ())):
                yield from (name for name in (tied, spellings(tied)[-1]) if name not in self._own[parameter])

    def _before_renaming(self, names: list[tuple[str, str]]) -> list[str]:
        """A new weight under a name that `rename` has freed has nothing to do with the one saved under it."""
        full = [below(module, key) for module, key in names]
        return [self._stored.get(name, name) for name in full if name not in self._renamed_away]


def group_values(
    plan: LoadPlan, name: str, saved: PerGroup, members: list[list[tuple[str, str | None]]]
) -> list[Any]:
    """For each of today's groups, the value that its parameters were saved with, or ABSENT if none was.

    `members` has the present and the saved name of each parameter. Empty groups match in order.
    """
    index_of = {parameter: index for index, (_, names) in enumerate(saved.groups) for parameter in names}
    empty = [value for value, names in saved.groups if not names]
    values = []
    for group in members:
        if not group:
            values.append(empty.pop(0) if empty else ABSENT)
            continue
        found: defaultdict[int, list[str]] = defaultdict(list)
        for present, old in group:
            if old in index_of:
                found[index_of[old]].append(present)
        if len(found) > 1:
            _check_equal(plan, name, [(saved.groups[index][0], names) for index, names in found.items()])
        values.append(next((copy.deepcopy(saved.groups[index][0]) for index in found), ABSENT))
    return values


def _check_equal(plan: LoadPlan, name: str, groups: list[tuple[Any, list[str]]]) -> None:
    versions = {dumps(encode_value(value), sort_keys=True): names for value, names in groups}
    if len(versions) > 1:
        sides = " and of ".join(list_some(names, 2) for names in list(versions.values())[:3])
        plan.problem(name, f"the saved settings of {sides} differ, but they are now in one group")


def saved_members(
    view: OptimizerView, names: SavedParameterNames, saved: PerGroup
) -> list[list[tuple[str, str | None]]]:
    """The argument of `group_values` for a live optimizer."""
    known = saved.by_parameter()
    return [
        [(parameter.name, next(iter(names.of(parameter, known)), None)) for parameter in group.parameters]
        for group in view.groups
    ]


def is_regrouped(saved: PerGroup, members: list[list[tuple[str, str | None]]]) -> bool:
    """Whether any parameter is now in a group at another position."""
    index_of = {parameter: index for index, (_, names) in enumerate(saved.groups) for parameter in names}
    return any(
        index_of.get(old or "", index) != index for index, group in enumerate(members) for _, old in group
    )


class GroupReorderer:
    """Puts the per-group lists in a scheduler's saved state into the order of today's groups."""

    def __init__(self, plan: LoadPlan, scheduler: object, view: OptimizerView | None) -> None:
        self._plan, self.view = plan, view
        self._names = SavedParameterNames(plan, view) if view else None
        self._is_torch_scheduler = isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
        self.by_position: list[str] = []
        """The lists of numbers, one for each group by their length, that were left in their saved order."""

    def convert(self, name: str, saved: Any, current: Any) -> Any:
        if isinstance(saved, PerGroup):
            return self._per_group(name, saved, current if isinstance(current, list) else [])
        if type(saved) is dict:
            now = current if isinstance(current, dict) else {}
            if all(item == {} for item in now.get("lr_lambdas", [None])):
                # DCP leaves out empty dicts, and LambdaLR has one for each `functools.partial`.
                saved = {"lr_lambdas": now["lr_lambdas"], **saved}
            return {key: self.convert(f"{name}/{key}", item, now.get(key)) for key, item in saved.items()}
        if type(saved) is not list:
            return saved
        groups = len(self.view.groups) if self.view else None
        if len(saved) == groups and all(type(item) in (int, float) for item in saved) and len(set(saved)) > 1:
            self.by_position.append(name)
        if not isinstance(current, list) or len(current) != len(saved):
            key = name.rpartition("/")[2]
            if groups and key in _TORCH_LISTS and is_group_list(key, current, groups):
                self._plan.problem(name, f"saved for {len(saved)} groups by position, but there are {groups}")
            current = [None] * len(saved)
        return [self.convert(f"{name}/{index}", item, current[index]) for index, item in enumerate(saved)]

    def _per_group(self, name: str, saved: PerGroup, current: list[Any]) -> list[Any]:
        if self.view is None or self._names is None:
            if len(saved.groups) != len(current):
                self._plan.problem(
                    name, "its groups cannot be matched; put the model and optimizer in the same state"
                )
            return [value for value, _ in saved.groups]
        members = saved_members(self.view, self._names, saved)
        values = group_values(self._plan, name, saved, members)
        for index, group in enumerate(self.view.groups):
            if values[index] is ABSENT:
                values[index] = copy.deepcopy(current[index]) if index < len(current) else None
                self._plan.findings.missing += [f"{name}/{member}" for member in group.names]
        is_certain = self._is_torch_scheduler and name.rpartition("/")[2] in _TORCH_LISTS
        if not is_certain and is_regrouped(saved, members):
            self._plan.notice(
                name, "taken by its name for a list with one item per group, and reordered with them"
            )
        return values
