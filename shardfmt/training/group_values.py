"""Finds each parameter's saved name, and with it the saved value for each of today's parameter groups."""

import copy
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import Any

from shardfmt.errors import some
from shardfmt.format.groups import PerGroup, is_group_list
from shardfmt.format.strict_json import dumps
from shardfmt.format.values import encode_value
from shardfmt.training.optimizers import Group, OptimizerView, Parameter
from shardfmt.training.wants import ABSENT, Wants


class SavedNames:
    """Under which names an optimizer's parameters were saved.

    A parameter's weight may since have been renamed, tied or untied. And it was saved by its full name, or by
    the short one within its module, according to how many modules the optimizer spanned then.
    """

    def __init__(self, wants: Wants, view: OptimizerView) -> None:
        self._stored, self._aliases = wants.saved.stored, wants.saved.catalogue.aliases
        self._renamed_away = wants.saved.renamed_away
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
        short = [_short(name) for name in full]
        return list(dict.fromkeys([*full, *short] if "/" in parameter.name else [*short, *full]))

    def _tied_names(self, parameter: Parameter) -> Iterator[str]:
        if (weight := parameter.weight) is None:
            return
        for stored in self._before_renaming([weight.tie, *weight.names] if weight.tie else weight.names):
            target = self._aliases.get(stored, stored)
            for tied in (target, *self._aliases_of.get(target, ())):
                yield from (name for name in (tied, _short(tied)) if name not in self._own[parameter])

    def _before_renaming(self, names: list[tuple[str, str]]) -> list[str]:
        """A new weight under a name that `rename` has freed has nothing to do with the one saved under it."""
        full = [f"{parent}/{key}" if parent else key for parent, key in names]
        return [self._stored.get(name, name) for name in full if name not in self._renamed_away]


def _short(name: str) -> str:
    return name.rpartition("/")[2]


def group_value(wants: Wants, name: str, group: Group, values: dict[str, Any], names: SavedNames) -> Any:
    """The value that the group's parameters were saved with, or ABSENT if none of them was."""
    found: dict[int, tuple[Any, list[str]]] = {}
    for parameter in group.parameters:
        for saved_name in names.of(parameter, values)[:1]:
            found.setdefault(id(values[saved_name]), (values[saved_name], []))[1].append(parameter.name)
    versions = {dumps(encode_value(value), sort_keys=True): members for value, members in found.values()}
    if len(versions) > 1:
        sides = " and of ".join(some(members, 2) for members in list(versions.values())[:3])
        wants.problem(name, f"the saved settings of {sides} differ, but they are now in one group")
    return next((value for value, _ in found.values()), ABSENT)


class Regrouper:
    """Puts the per-group lists in a scheduler's saved state into the order of today's groups."""

    def __init__(self, wants: Wants, view: OptimizerView | None) -> None:
        self._wants, self._groups = wants, view.groups if view else []
        self._names = SavedNames(wants, view) if view else None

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
        if not isinstance(current, list) or len(current) != len(saved):
            if self._groups and is_group_list(_short(name), current, len(self._groups)):
                counts = f"saved for {len(saved)} groups by position, but there are {len(current)}"
                self._wants.problem(name, counts)
            current = [None] * len(saved)
        return [self.convert(f"{name}/{index}", item, current[index]) for index, item in enumerate(saved)]

    def _per_group(self, name: str, saved: PerGroup, current: list[Any]) -> list[Any]:
        if self._names is None:
            if len(saved.groups) != len(current):
                remedy = "put the model and optimizer in the same state"
                self._wants.problem(name, f"its groups cannot be matched; {remedy}")
            return [value for value, _ in saved.groups]
        values, found = saved.by_parameter(), []
        for index, group in enumerate(self._groups):
            value = group_value(self._wants, name, group, values, self._names)
            if value is ABSENT:
                value = current[index] if index < len(current) else None
                self._wants.notes["missing"] += [f"{name}/{member}" for member in group.names]
            found.append(copy.deepcopy(value))  # a group that was split must not share a tensor
        return found
