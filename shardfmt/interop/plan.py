"""Gives tensors the split rules that their checkpoint does not record: from a plan file, or a config.json."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Iterable, Mapping

from shardfmt.engine.source import Source
from shardfmt.errors import UsageError, itemize, some
from shardfmt.format.catalogue import Catalogue, TensorInfo
from shardfmt.format.names import ancestors
from shardfmt.format.optimizers import STATE, optimizer_states, state_parameters
from shardfmt.format.strict_json import brief
from shardfmt.interop.hf_config import family_rules, splittable_heads
from shardfmt.interop.plan_file import Plan, did_you_mean, read_plan
from shardfmt.layout import Flat, Hint, Rule
from shardfmt.layout.rules import apply_rules

_Rules = dict[str, tuple[Rule, ...]]

_MOST_CANDIDATES = 5000  # names that are searched for a suggestion


def apply_plan(source: Source, plan: str | os.PathLike[str] | None) -> Source:
    """`source` with hints for resharding. They say how to write each tensor, not how it is stored.

    A plan file replaces the splits of the tensors that it names. An attached Llama, Mistral or Qwen2 config
    serves for the others, unless the checkpoint has rules for tp of its own. Optimizer state follows its
    parameter.
    """
    catalogue = source.catalogue
    planned = (
        {} if plan is None else _match(catalogue, read_plan(plan, ["pp", "dp", "tp", *_sizes(catalogue)]))
    )
    rules = {**_from_config(source, planned), **planned}
    if not rules:
        return source
    followers = state_parameters(catalogue)
    for name, parameter in followers.items():
        if parameter.name in rules and name not in planned:
            rules[name] = rules[parameter.name]
    result = _with_rules(catalogue, rules)
    result.notices = [*result.notices, *_unruled(result, {*rules, *followers})]
    return type(source)(source.store, result)


def _stored(tensor: TensorInfo) -> tuple[Rule, ...]:
    return tensor.hint.rules if tensor.hint else ()


def _sizes(catalogue: Catalogue) -> dict[str, int]:
    """The size of each axis that the checkpoint knows, on its own mesh or on that of some tensors."""
    meshes = dict.fromkeys(tensor.hint.axes for tensor in catalogue.tensors.values() if tensor.hint)
    return {axis: size for axes in (*meshes, catalogue.mesh) for axis, size in axes}


def _from_config(source: Source, planned: _Rules) -> _Rules:
    catalogue = source.catalogue
    if any(rule.axis == "tp" for tensor in catalogue.tensors.values() for rule in _stored(tensor)):
        return {}
    heads = splittable_heads(source)
    if heads is None:
        return {}
    settled = {*planned, *optimizer_states(catalogue)}
    return {
        name: (*rules, *_stored(tensor))
        for name, tensor in catalogue.tensors.items()
        if name not in settled and (rules := family_rules(tensor, heads))
    }


def _match(catalogue: Catalogue, plan: Plan) -> _Rules:
    """The rules of each tensor that a pattern names. The first pattern wins, and each must serve."""
    states = optimizer_states(catalogue)
    tensors = {name: tensor for name in catalogue.names() if (tensor := catalogue.tensor(name))}
    spellings = {name: [name, *(name[len(a) + 1 :] for a in ancestors(name))] for name in tensors}
    found: _Rules = {}
    claimed: set[str] = set()
    problems = []
    for pattern, rules in plan.rules.items():
        # Or else `*.q_proj.*` would also split the step counters of those parameters.
        open_to = {n: s for n, s in spellings.items() if n not in states or f"{STATE}/" in pattern}
        names = _matching(pattern, open_to, re.NOFLAG) or _matching(pattern, open_to, re.IGNORECASE)
        fresh = [name for name in names if name not in claimed]
        claimed.update(fresh)
        if not names:
            problems.append(f"{brief(pattern)} matches no tensor{_suggestion(pattern, open_to)}")
        elif not fresh:
            problems.append(f"{brief(pattern)} matches only what earlier patterns took; move it up")
        elif fault := _fault(rules, (tensors[name] for name in fresh)):
            problems.append(f"{brief(pattern)} does not fit {fault}")
        for name in fresh:
            found.setdefault(tensors[name].name, rules)
    if problems:
        raise UsageError(itemize(f"the plan {plan.url} does not fit the checkpoint", problems))
    return found


def _matching(pattern: str, spellings: Mapping[str, list[str]], flags: re.RegexFlag) -> list[str]:
    matches = re.compile(fnmatch.translate(pattern), flags).match
    return [name for name, forms in spellings.items() if any(map(matches, forms))]


def _suggestion(pattern: str, spellings: Mapping[str, list[str]]) -> str:
    if _matching(f"*{pattern}*", spellings, re.IGNORECASE):
        return " (it must match a whole name; put * where more may follow or come before)"
    leaves = [forms[1 % len(forms)] for forms in list(spellings.values())[:_MOST_CANDIDATES]]
    tails = {"*." + ".".join(leaf.split(".")[-pattern.count(".") :]) for leaf in leaves}
    close = did_you_mean(pattern, sorted(tails) if pattern.startswith("*.") else leaves)
    return close or f"; the names are {some(spellings, 3)}"


def _fault(rules: tuple[Rule, ...], tensors: Iterable[TensorInfo]) -> str | None:
    for shape, name in {tensor.shape: tensor.name for tensor in tensors}.items():
        try:
            apply_rules(shape, rules, {rule.axis: (1, 0) for rule in rules})
        except UsageError as error:
            return f"{name}: {error}"
    return None


def _with_rules(catalogue: Catalogue, rules: _Rules) -> Catalogue:
    """An axis that is new joins the mesh with the size 1, which leaves every rank where it was."""
    sizes = _sizes(catalogue)
    new = {rule.axis: 1 for each in rules.values() for rule in each if rule.axis not in sizes}
    mesh = dict(catalogue.mesh or sizes) | new
    tensors = dict(catalogue.tensors)
    for name, given in rules.items():
        used = {rule.axis for rule in given}
        flat = [rule for rule in _stored(tensors[name]) if isinstance(rule, Flat) and rule.axis not in used]
        axes = mesh | {rule.axis: (sizes | new)[rule.axis] for rule in (*given, *flat)}
        tensors[name] = tensors[name]._replace(hint=Hint(tuple(axes.items()), (*given, *flat)))
    return dataclasses.replace(catalogue, tensors=tensors, mesh=tuple(mesh.items()))


def _unruled(catalogue: Catalogue, ruled: set[str]) -> list[str]:
    """A forgotten matrix would otherwise show only as a wrong shape in the trainer."""
    names = [n for n, t in catalogue.tensors.items() if n not in ruled and not t.hint and len(t.shape) > 1]
    return [f"there is no rule for {some(names, 3)}, so every rank holds all of it"] if names else []
