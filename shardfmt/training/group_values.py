"""Finds each parameter's saved name, and with it the saved value for each of today's parameter groups."""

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
    """The names that a parameter may have had: it can be tied, renamed, or qualified by its module."""

    def __init__(self, wants: Wants, view: OptimizerView) -> None:
        self._saved = wants.saved
        self._ties: defaultdict[str, list[str]] = defaultdict(list)
        for alias, target in wants.saved.catalogue.aliases.items():
            self._ties[target].append(alias)
        self._candidates = {parameter: dict.fromkeys(self._names(parameter)) for parameter in view.parameters}
        self._claims = Counter(name for names in self._candidates.values() for name in names)
        self._taken = {self._first(parameter) for parameter in view.parameters}

    def _stored(self, parameter: Parameter) -> Iterator[tuple[str, str]]:
        for parent, key in parameter.weight.names if parameter.weight else ():
            full = f"{parent}/{key}" if parent else key
            yield full, self._saved.stored.get(full, full)

    def _first(self, parameter: Parameter) -> str:
        """Its own name, as it was before any renaming."""
        for full, stored in self._stored(parameter):
            return stored if parameter.name == full else stored.rpartition("/")[2]
        return parameter.name

    def _names(self, parameter: Parameter) -> Iterator[str]:
        yield self._first(parameter)
        for _, stored in self._stored(parameter):
            root = self._saved.catalogue.aliases.get(stored, stored)
            for name in (stored, root, *self._ties.get(root, ())):
                yield from (name, name.rpartition("/")[2])

    def of(self, parameter: Parameter, known: Container[str]) -> list[str]:
        """Those of its names that are `known`. A short name that several modules share is nobody's."""
        first, *others = self._candidates[parameter]
        if first in known:
            return [
                first,
                *(
                    name
                    for name in others
                    if name in known and name not in self._taken and self._claims[name] == 1
                ),
            ]
        tied = parameter.weight is not None and any(
            self._ties.get(self._saved.catalogue.aliases.get(s, s)) for _, s in self._stored(parameter)
        )
        return [name for name in others if name in known and (tied or self._claims[name] == 1)]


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


def scheduler_state(wants: Wants, name: str, current: Any, view: OptimizerView | None) -> Any:
    """A scheduler's saved state, with its per-group lists in the order of today's groups."""
    saved = wants.whole(name)
    if saved is ABSENT:
        if not any(wants.saved.leaves(name)) and wants.selected(name):
            wants.missing(name)
        return ABSENT
    names = SavedNames(wants, view) if view else None

    def convert(key: object, old: Any, now: Any) -> Any:
        if isinstance(old, PerGroup):
            return per_group(f"{name}/{key}", old, now if isinstance(now, list) else [])
        if view and type(old) is list and is_group_list(key, now, len(view.groups)) and len(old) != len(now):
            wants.problem(
                f"{name}/{key}", f"saved for {len(old)} groups by position, but there are {len(now)}"
            )
        if type(old) is dict:
            if isinstance(now, dict) and "lr_lambdas" in now and "lr_lambdas" not in old:
                # DCP leaves out empty dicts, and LambdaLR has one for each `functools.partial`.
                stateless = all(item == {} for item in now["lr_lambdas"])
                old = {**old, "lr_lambdas": now["lr_lambdas"]} if stateless else old
            return {
                k: convert(k, item, now.get(k) if isinstance(now, dict) else None) for k, item in old.items()
            }
        if type(old) is list:
            others = now if isinstance(now, list) and len(now) == len(old) else [None] * len(old)
            return [convert(None, item, other) for item, other in zip(old, others, strict=True)]
        return old

    def per_group(where: str, old: PerGroup, now: list[Any]) -> list[Any]:
        if view is None or names is None:
            if len(old.groups) != len(now):
                wants.problem(
                    where, "its groups cannot be matched; put the model and optimizer in the same state"
                )
            return [value for value, _ in old.groups]
        values = old.by_parameter()
        found = [group_value(wants, where, group, values, names) for group in view.groups]
        for index, group in enumerate(view.groups):
            if found[index] is ABSENT:
                found[index] = now[index] if index < len(now) else None
                wants.notes["missing"] += [f"{where}/{member}" for member in group.names]
        return found

    return convert(name.rpartition("/")[2], saved, current)
