"""Settings of an optimizer's parameter groups, keyed by parameter so that they outlive the groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardfmt.errors import MismatchError
from shardfmt.format.strict_json import Json, brief, dumps

TAG = "$per_group"


@dataclass
class PerGroup:
    """For each parameter group in order: its value, and the names of its parameters in order."""

    groups: list[tuple[Any, list[str]]]

    def by_parameter(self) -> dict[str, Any]:
        return {name: value for value, names in self.groups for name in names}


def is_group_list(key: object, value: object, groups: int) -> bool:
    """Whether an item of a scheduler's state is a list with one entry per parameter group.

    The length alone would also catch a list of milestones that happens to be as long.
    """
    endings = ("lr", "lrs", "lr_lambdas", "momentums", "weight_decays")
    return isinstance(key, str) and key.endswith(endings) and type(value) is list and len(value) == groups


def merge_trees(trees: Sequence[Json]) -> Json:
    """One encoded value from those of several pipeline stages, which may differ only in their groups."""
    first = trees[0]
    if all(type(tree) is dict and tree.keys() == {TAG} for tree in trees):
        return {TAG: _merge_groups([tree[TAG] for tree in trees])}
    if all(type(tree) is dict and tree.keys() == first.keys() for tree in trees):
        return {key: merge_trees([tree[key] for tree in trees]) for key in first}
    if all(type(tree) is list and len(tree) == len(first) for tree in trees):
        return [merge_trees(items) for items in zip(*trees, strict=True)]
    for tree in trees:
        if _text(tree) != _text(first):
            raise MismatchError(f"one has {brief(first)} where another has {brief(tree)}")
    return first


def _text(tree: Json) -> bytes:
    return dumps(tree, sort_keys=True)


def _merge_groups(stages: list[list[Json]]) -> list[Json]:
    """Rebuild the groups of an unsharded optimizer, for the formats that go by position.

    A stage's group joins the one that shares a parameter with it, or else one with equal settings, unless
    every parameter has a group of its own.
    """
    singles = all(len(group["parameters"]) <= 1 for stage in stages for group in stage)
    merged: list[Json] = []
    texts: list[bytes] = []
    homes: dict[str, int] = {}
    for stage in stages:
        free = [] if singles else list(range(len(merged)))
        for group in stage:
            text, names = _text(group["value"]), group["parameters"]
            known = [name for name in names if name in homes]
            for name in known:
                if texts[homes[name]] != text:
                    values = f"{brief(merged[homes[name]]['value'])} and {brief(group['value'])}"
                    raise MismatchError(f"the parameter {name} has both {values}")
            home = homes[known[0]] if known else next((i for i in free if texts[i] == text), len(merged))
            if home == len(merged):
                merged.append({"value": group["value"], "parameters": []})
                texts.append(text)
            elif home in free:
                free.remove(home)
            merged[home]["parameters"] += [name for name in names if name not in homes]
            homes.update({name: home for name in names if name not in homes})
    return merged
