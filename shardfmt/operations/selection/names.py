"""Drops and renames the names of a catalogue, and keeps all that refers to them in step."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError
from shardfmt.format import param_groups
from shardfmt.format.catalogue import Blob, Catalogue, InlineValue, Value
from shardfmt.format.names import ancestors, branches, check_tree
from shardfmt.format.optimizers import (
    GROUPS,
    LOCAL_STATE,
    STATE,
    below,
    flat_optimizers,
    parameter_weights,
    state_entries,
)
from shardfmt.format.state_notes import renamed_notes
from shardfmt.format.strict_json import Json
from shardfmt.interop.families.view import renamed as renamed_tensor


def keep_names(catalogue: Catalogue, is_wanted: Callable[[str], bool]) -> Catalogue:
    """`catalogue` with only the wanted names. A tied tensor stays if any of its names does."""
    first_alias: dict[str, str] = {}
    for alias, target in catalogue.aliases.items():
        if is_wanted(alias):
            first_alias.setdefault(target, alias)
    tensors, now_called = {}, {}
    for name, tensor in catalogue.tensors.items():
        kept = name if is_wanted(name) else first_alias.get(name)
        if kept is not None:
            tensors[kept] = renamed_tensor(tensor, kept)
            now_called[name] = kept
    aliases = {
        alias: now_called[target]
        for alias, target in catalogue.aliases.items()
        if is_wanted(alias) and alias not in tensors
    }
    values = {name: value for name, value in catalogue.values.items() if is_wanted(name)}
    inner = branches([*tensors, *aliases, *values])
    return dataclasses.replace(
        catalogue,
        tensors=tensors,
        aliases=aliases,
        values=values,
        containers={name: kind for name, kind in catalogue.containers.items() if name in inner},
        omitted=list(filter(is_wanted, catalogue.omitted)),
    )


class Renames(NamedTuple):
    """A user's renaming, and what follows from it for optimizers."""

    rename: Callable[[str], str]
    parameters: dict[str, dict[str, str]]
    """For each optimizer, the new name of each of its parameters."""
    followers: dict[str, str]
    """New names for optimizer state and settings, where the parameter's name is a part of theirs."""

    def new_name(self, name: str) -> str:
        return self.followers.get(name) or self.rename(name)


def plan_renames(catalogue: Catalogue, rename: Callable[[str], str]) -> Renames:
    """Make each optimizer follow its weights, or its state would belong to no parameter any more."""
    parameters: dict[str, dict[str, str]] = {}
    for optimizer, weights in parameter_weights(catalogue).items():
        parameters[optimizer] = {}
        for parameter, weight in weights.items():
            keys = parameter.count("/") + 1
            parameters[optimizer][parameter] = "/".join(rename(weight).split("/")[-keys:])

    followers = {}

    def follow(name: str, optimizer: str, lead: str, parameter: str) -> None:
        """`name` is `<optimizer>/<lead><parameter><rest>`."""
        old_tail = name.removeprefix(below(optimizer, ""))
        rest = old_tail.removeprefix(lead + parameter)
        new_parameter = parameters[optimizer].get(parameter, parameter)
        renamed = rename(name)
        if renamed.endswith(old_tail):  # else the user has given this name a new form already
            followers[name] = renamed.removesuffix(old_tail) + lead + new_parameter + rest

    for name, entry in state_entries(catalogue).items():
        follow(name, entry.optimizer, f"{STATE}." if entry.flat else f"{STATE}/", entry.parameter)
    for optimizer, flat in flat_optimizers(catalogue.names()).items():
        for parameter, settings in flat.settings.items():
            for name in settings.values():
                follow(name, optimizer, f"{GROUPS}.", parameter)
    return Renames(rename, parameters, followers)


def with_new_names(source: Source, renames: Renames) -> Catalogue:
    """The catalogue of `source` under new names."""
    catalogue = source.catalogue
    new = _new_names(catalogue, renames)
    values = {new[name]: value for name, value in _values_with_new_parameters(source, renames).items()}
    inner = branches(new.values())
    containers = {}
    for name, kind in catalogue.containers.items():
        # A prefix that ends in a slash moves a container's items, though it does not fit its own name.
        for moved in (renames.new_name(name), renames.rename(f"{name}/").removesuffix("/")):
            if moved in inner:
                containers[moved] = kind
    try:
        check_tree(new.values(), containers)
    except UsageError as error:
        raise UsageError(f"after rename, {error}") from None
    return dataclasses.replace(
        catalogue,
        tensors={new[name]: renamed_tensor(tensor, new[name]) for name, tensor in catalogue.tensors.items()},
        aliases={new[alias]: new[target] for alias, target in catalogue.aliases.items()},
        values=values,
        containers=containers,
        omitted=list(map(renames.new_name, catalogue.omitted)),
        extensions=renamed_notes(catalogue.extensions, _Moves(new).new_name),
    )


class _Moves:
    """Where a renaming takes each tensor and value, and each container that keeps exactly its items."""

    def __init__(self, new_names: dict[str, str]) -> None:
        self._items = new_names
        old_sizes = Counter(container for name in new_names for container in ancestors(name))
        new_sizes = Counter(container for name in new_names.values() for container in ancestors(name))
        items_moved = Counter(
            (source, target)
            for old, new in new_names.items()
            for source, target in zip(ancestors(old), ancestors(new), strict=False)
            if old.removeprefix(source) == new.removeprefix(target)
        )
        self._containers = {
            source: target
            for (source, target), count in items_moved.items()
            if count == old_sizes[source] == new_sizes[target]
        }

    def new_name(self, name: str) -> str | None:
        """The new name of an item, a container or a part of a value. None if a container has changed."""
        for item in (name, *ancestors(name)):
            if item in self._items:
                return self._items[item] + name.removeprefix(item)
        return self._containers.get(name)


def _new_names(catalogue: Catalogue, renames: Renames) -> dict[str, str]:
    new_names: dict[str, str] = {}
    old_names: dict[str, str] = {}
    for old in catalogue.names():
        new = new_names[old] = renames.new_name(old)
        if not isinstance(new, str) or (new != old and "" in new.split("/")):
            raise UsageError(
                f"rename turns {old} into {new!r}; to remove a key, take its slash with it, as in app/="
            )
        if old_names.setdefault(new, old) != old:
            raise UsageError(f"rename gives {old_names[new]} and {old} the same name, {new}")
    return new_names


def _values_with_new_parameters(source: Source, renames: Renames) -> dict[str, Value]:
    """The values, with the parameters that optimizers' groups and schedulers list renamed."""
    values = dict(source.catalogue.values)
    changed = [root for root, names in renames.parameters.items() if any(a != b for a, b in names.items())]
    for optimizer in changed:
        if (local := below(optimizer, LOCAL_STATE)) in values:
            raise UsageError(f"{local} is bound to the old names of its parameters; exclude it, or keep them")
    if not changed:
        return values
    own_names = {below(optimizer, GROUPS): names for optimizer, names in renames.parameters.items()}
    for name, value in source.catalogue.values.items():
        if not isinstance(value, InlineValue | Blob):
            continue
        tree = source.tree(value)
        source.decode(value, name, torch_types=False)  # after this, its tags are known to be well formed
        if name in own_names and type(tree) is list:
            renamed = [_renamed_torch_group(group, own_names[name]) for group in tree]
        elif name in own_names:
            renamed = _renamed_groups(tree, [own_names[name]])
        else:
            renamed = _renamed_groups(tree, list(renames.parameters.values()))
        if renamed != tree:
            values[name] = InlineValue(renamed)
    return values


def _renamed_torch_group(group: Json, names: Mapping[str, str]) -> Json:
    """A group in torch's own form, as DCP saves it."""
    if type(group) is not dict or type(group.get("params")) is not list:
        return group
    members = [names.get(member, member) if type(member) is str else member for member in group["params"]]
    return {**group, "params": members}


def _renamed_groups(tree: Json, optimizers: list[dict[str, str]]) -> Json:
    """Rename the parameters of each per-group value, as the optimizer that has most of them does."""
    if type(tree) is list:
        return [_renamed_groups(item, optimizers) for item in tree]
    if type(tree) is not dict:
        return tree
    if param_groups.TAG not in tree:
        return {key: _renamed_groups(item, optimizers) for key, item in tree.items()}
    groups = tree[param_groups.TAG]
    members = {member for group in groups for member in group["parameters"]}
    names = max(optimizers, key=lambda names: len(members & names.keys()))
    return {
        param_groups.TAG: [
            {**group, "parameters": [names.get(member, member) for member in group["parameters"]]}
            for group in groups
        ]
    }
