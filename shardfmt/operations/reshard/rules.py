"""Gives tensors the split rules that their checkpoint does not record: from a plan file, or a config.json."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, itemize, list_some
from shardfmt.format.catalogue import Catalogue, TensorInfo
from shardfmt.format.optimizers import STATE, spellings, state_entries, state_parameters
from shardfmt.format.strict_json import short_repr
from shardfmt.interop.families.splits import FamilySplits, family_splits
from shardfmt.layout import Flat, Hint, Rule
from shardfmt.layout.rules import apply_rules
from shardfmt.operations.reshard.plan_file import PlanFile, did_you_mean, read_plan

_Rules = dict[str, tuple[Rule, ...]]

_MOST_CANDIDATES = 5000  # names that are searched for a suggestion


def apply_plan(source: Source, plan: str | os.PathLike[str] | None) -> Source:
    """`source` with hints for resharding. They say how to write each tensor, not how it is stored.

    A plan file replaces the splits of the tensors that it names. The config of a known family
    serves for the others, unless the checkpoint has rules for tp of its own. Optimizer state follows its
    parameter.
    """
    catalogue = source.catalogue
    planned: _Rules = {}
    if plan is not None:
        planned = _planned_rules(catalogue, read_plan(plan, ["pp", "dp", "tp", *_sizes(catalogue)]))
    splits = None if _has_tp_rules(catalogue) else family_splits(source)
    rules = {**_from_config(catalogue, splits, planned), **planned}
    if not rules:
        return source
    followers = state_parameters(catalogue)
    for name, parameter in followers.items():
        if parameter.name in rules and name not in planned:
            rules[name] = rules[parameter.name]
    result = _with_rules(catalogue, rules)
    result.notices = [*result.notices, *_unruled(result, {*rules, *followers}, splits)]
    return source.view(result)


def _stored(tensor: TensorInfo) -> tuple[Rule, ...]:
    return tensor.hint.rules if tensor.hint else ()


def _sizes(catalogue: Catalogue) -> dict[str, int]:
    """The size of each axis that the checkpoint knows, on its own mesh or on that of some tensors."""
    meshes = dict.fromkeys(tensor.hint.axes for tensor in catalogue.tensors.values() if tensor.hint)
    return {axis: size for axes in (*meshes, catalogue.mesh) for axis, size in axes}


def _has_tp_rules(catalogue: Catalogue) -> bool:
    return any(rule.axis == "tp" for tensor in catalogue.tensors.values() for rule in _stored(tensor))


def _from_config(catalogue: Catalogue, splits: FamilySplits | None, planned: _Rules) -> _Rules:
    """The rules that an attached config gives the weights for which the plan has none."""
    if splits is None:
        return {}
    settled = {*planned, *state_entries(catalogue)}
    return {
        name: (*rules, *_stored(tensor))
        for name, tensor in catalogue.tensors.items()
        if name not in settled and (rules := splits.rules(tensor))
    }


def _planned_rules(catalogue: Catalogue, plan: PlanFile) -> _Rules:
    """The rules of each tensor that a pattern names. The first pattern wins, and each must name something."""
    tensors = {name: tensor for name in catalogue.names() if (tensor := catalogue.tensor(name))}
    optimizer_state = state_entries(catalogue)
    all_names = {name: spellings(name) for name in tensors}
    weight_names = {name: forms for name, forms in all_names.items() if name not in optimizer_state}
    found: _Rules = {}
    claimed: set[str] = set()
    problems = []
    for pattern, rules in plan.rules.items():
        # A pattern must ask for optimizer state, or `*.q_proj.*` would also split step counters.
        names_state = f"{STATE}/" in pattern or re.search(rf"/{STATE}\.", pattern)
        candidates = all_names if names_state else weight_names
        names = _matching(pattern, candidates, re.NOFLAG) or _matching(pattern, candidates, re.IGNORECASE)
        unclaimed = [name for name in names if name not in claimed]
        claimed.update(unclaimed)
        if not names:
            problems.append(f"{short_repr(pattern)} matches no tensor{_suggestion(pattern, candidates)}")
        elif not unclaimed:
            problems.append(f"{short_repr(pattern)} matches only what earlier patterns took; move it up")
        elif fault := _fault(rules, (tensors[name] for name in unclaimed)):
            problems.append(f"{short_repr(pattern)} does not fit {fault}")
        for name in unclaimed:
            found.setdefault(tensors[name].name, rules)
    if problems:
        raise UsageError(itemize(f"the plan {plan.url} does not fit the checkpoint", problems))
    return found


def _matching(pattern: str, candidates: Mapping[str, list[str]], flags: re.RegexFlag) -> list[str]:
    """The names that `pattern` matches, with or without their leading keys."""
    matches = re.compile(fnmatch.translate(pattern), flags).match
    return [name for name, forms in candidates.items() if any(map(matches, forms))]


def _suggestion(pattern: str, candidates: Mapping[str, list[str]]) -> str:
    if _matching(f"*{pattern}*", candidates, re.IGNORECASE):
        return " (it must match a whole name; put * where more may follow or come before)"
    # People write patterns without the first key, which is usually `model/`.
    choices = [name.partition("/")[2] or name for name in list(candidates)[:_MOST_CANDIDATES]]
    if pattern.startswith("*."):
        words = pattern.count(".")
        choices = sorted({"*." + ".".join(choice.split(".")[-words:]) for choice in choices})
    return did_you_mean(pattern, choices) or f"; the names are {list_some(candidates, 3)}"


def _fault(rules: tuple[Rule, ...], tensors: Iterable[TensorInfo]) -> str | None:
    """The first of `tensors` whose shape `rules` cannot split, and why."""
    for shape, name in {tensor.shape: tensor.name for tensor in tensors}.items():
        try:
            apply_rules(shape, rules, {rule.axis: (1, 0) for rule in rules})
        except UsageError as error:
            return f"{name}: {error}"
    return None


def _with_rules(catalogue: Catalogue, rules: _Rules) -> Catalogue:
    """`catalogue` with `rules` in place of the stored splits. ZeRO's flat rules stay.

    An axis that is new joins the mesh with the size 1, which leaves every rank where it was.
    """
    old_sizes = _sizes(catalogue)
    new_axes = {rule.axis: 1 for given in rules.values() for rule in given if rule.axis not in old_sizes}
    sizes = old_sizes | new_axes
    mesh = dict(catalogue.mesh or old_sizes) | new_axes
    tensors = dict(catalogue.tensors)
    for name, given in rules.items():
        used = {rule.axis for rule in given}
        flat = [rule for rule in _stored(tensors[name]) if isinstance(rule, Flat) and rule.axis not in used]
        combined = (*given, *flat)
        axes = mesh | {rule.axis: sizes[rule.axis] for rule in combined}
        tensors[name] = tensors[name]._replace(hint=Hint(tuple(axes.items()), combined))
    return dataclasses.replace(catalogue, tensors=tensors, mesh=tuple(mesh.items()))


def _unruled(catalogue: Catalogue, ruled: set[str], splits: FamilySplits | None) -> Iterator[str]:
    """A notice of matrices with no rule, which would otherwise show only as a wrong shape in the trainer."""
    names = [
        name
        for name, tensor in catalogue.tensors.items()
        if name not in ruled and not tensor.hint and len(tensor.shape) > 1
    ]
    if splits is not None:
        names = [name for name in names if not splits.is_replicated(name)]
    if names:
        yield f"there is no rule for {list_some(names, 3)}, so every rank holds all of it"
