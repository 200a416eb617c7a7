"""Settings of an optimizer's parameter groups, keyed by parameter so that they outlive the groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardfmt.errors import MismatchError
from shardfmt.format.strict_json import Json, dumps, short_repr

TAG = "$per_group"


@dataclass
class PerGroup:
    """For each parameter group in order: its value, and the names of its parameters in order.

    It is what a checkpoint has for an optimizer's `param_groups`, and for a scheduler's per-group lists.

    Example:
        >>> model = torch.nn.Linear(2, 2)
        >>> _ = sf.save({"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.5)}, "step-0")
        >>> groups = sf.open("step-0").values["optimizer/param_groups"]
        >>> groups.by_parameter()["bias"]["lr"]
        0.5
    """

    groups: list[tuple[Any, list[str]]]

    def by_parameter(self) -> dict[str, Any]:
        """The value of each parameter's group, by the parameter's name."""
        return {name: value for value, names in self.groups for name in names}


def is_group_list(key: object, value: object, groups: int) -> bool:
    """Whether an item of a scheduler's state is taken for a list with one entry per parameter group.

    The length alone would also catch a list of milestones that happens to be as long. For torch's own
    schedulers the answer is certain. For others it is a guess, so a load reports each list that it reorders.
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
            raise MismatchError(f"one has {short_repr(first)} where another has {short_repr(tree)}")
    return first


def _text(tree: Json) -> bytes:
    return dumps(tree, sort_keys=True)


def _merge_groups(stages: list[list[Json]]) -> list[Json]:
    """Rebuild the groups of an unsharded optimizer, for the formats that go by position.

    A stage's group joins the one that shares a parameter with it, or else one with equal settings, unless
    every parameter has a group of its own. A group that is empty on a stage stays only if no other has its
    settings.
    """
    one_each = all(len(group["parameters"]) <= 1 for stage in stages for group in stage)
    merged: list[Json] = []
    texts: list[bytes] = []
    group_of: dict[str, int] = {}
    for stage in stages:
        # The earlier stages' groups that none of this stage has joined yet.
        joinable = [] if one_each else list(range(len(merged)))
        for group in stage:
            text, names = _text(group["value"]), group["parameters"]
            shared = [name for name in names if name in group_of]
            for name in shared:
                if texts[group_of[name]] != text:
                    values = f"{short_repr(merged[group_of[name]]['value'])} and {short_repr(group['value'])}"
                    raise MismatchError(f"the parameter {name} has both {values}")
            if shared:
                index = group_of[shared[0]]
            else:
                index = next((other for other in joinable if texts[other] == text), len(merged))
            if index == len(merged):
                merged.append({"value": group["value"], "parameters": []})
                texts.append(text)
            elif index in joinable:
                joinable.remove(index)
            new_names = [name for name in names if name not in group_of]
            merged[index]["parameters"] += new_names
            group_of.update(dict.fromkeys(new_names, index))
    return _without_repeated_empty_groups(merged, texts)


def _without_repeated_empty_groups(groups: list[Json], texts: list[bytes]) -> list[Json]:
    seen = {text for group, text in zip(groups, texts, strict=True) if group["parameters"]}
    kept = []
    for group, text in zip(groups, texts, strict=True):
        if group["parameters"] or text not in seen:
            kept.append(group)
            seen.add(text)
    return kept
