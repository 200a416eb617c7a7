"""How optimizers appear in a catalogue, and which parameter each item of their state belongs to.

An optimizer under the name `X` has one of two forms:

- Nested: the value `X/param_groups`, and its state under `X/state/<parameter>/<key>`.
- Flat, as DCP's `flatten_optimizer_state_dict` and torchtitan give it: `X/param_groups.<parameter>.<setting>`
  and `X/state.<parameter>.<key>`.

`<parameter>` is the weight's name within its module, or its full name where the optimizer spans several
modules. A file of torch's may have a position there instead.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfmt.format.catalogue import Catalogue, InlineValue, TensorInfo, Value
from shardfmt.format.names import ancestors, escape, is_under
from shardfmt.format.param_groups import TAG
from shardfmt.format.state_notes import SavedNotes
from shardfmt.torch_compat import EXTRA_STATE

GROUPS = "param_groups"
STATE = "state"
MASTER = "master"
MASTER_IN_STATE = "master_in_state"
LOCAL_STATE = "local_state"
EXTRA = "extra"

# The keys under which trainers keep a model, the most usual first.
MODEL_KEYS = ("model", "model_state_dict", "state_dict", "module")

_OWN_KEYS = (GROUPS, STATE, MASTER_IN_STATE, LOCAL_STATE, EXTRA)

_GROUPS_NAME = re.compile(rf"(?:(.*?)/)?{GROUPS}(/[0-9]+(?:/.*)?)?$")
_FLAT_SETTING = re.compile(rf"(?:(.*?)/)?{GROUPS}\.([^/]+)\.([^/.]+(?:/.*)?)$")
_FLAT_STATE = re.compile(rf"(?:(.*?)/)?{STATE}\.(.*)$")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|average|shadow|teacher|ref|reference|target)(?![a-z])")


class StateEntry(NamedTuple):
    """The place of one tensor or value in an optimizer's state."""

    optimizer: str
    parameter: str
    path: str
    """The escaped keys within the parameter's state, joined by `/`. Usually one, such as `exp_avg`."""
    flat: bool = False


@dataclass
class FlatOptimizer:
    """The names of an optimizer in the flat form."""

    settings: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each parameter, the name of each of its settings."""
    state: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each name of its state, the parameter and the key."""


def below(root: str, name: str) -> str:
    """The full name of `name` within `root`, which is empty for the checkpoint itself."""
    return f"{root}/{name}" if root else name


def parameter_names(weights: Sequence[tuple[str, str]]) -> list[str]:
    """The names under which an optimizer saves its parameters, given each weight's module and key."""
    if len({module for module, _ in weights}) > 1:
        return [below(module, key) for module, key in weights]
    return [key for _, key in weights]


def spellings(weight: str) -> list[str]:
    """The names that an optimizer may have for the weight with this full name, the longest first."""
    parts = weight.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def flat_optimizers(names: Iterable[str]) -> dict[str, FlatOptimizer]:
    """The optimizers in the flat form, by their names."""
    found: defaultdict[str, FlatOptimizer] = defaultdict(FlatOptimizer)
    states = []
    for name in names:
        if f"{GROUPS}." in name and (match := _FLAT_SETTING.match(name)):
            root, parameter, setting = match.groups("")
            found[root].settings.setdefault(parameter, {})[setting] = name
        elif f"{STATE}." in name and (match := _FLAT_STATE.match(name)):
            states.append((name, *match.groups("")))
    for name, root, rest in states:
        if root in found:
            found[root].state[name] = _split_flat(rest, found[root].settings)
    return dict(found)


def _split_flat(rest: str, parameters: Container[str]) -> tuple[str, str]:
    """Parameters and nested keys both have dots, so only the known parameters tell where one ends."""
    dotted = rest.partition("/")[0]
    parameter = dotted.rpartition(".")[0]
    while parameter and parameter not in parameters:
        parameter = parameter.rpartition(".")[0]
    parameter = parameter or dotted.rpartition(".")[0]
    return parameter, rest[len(parameter) :].removeprefix(".")


def optimizer_roots(catalogue: Catalogue) -> list[str]:
    """The names of the optimizers in the nested form. One that is the whole checkpoint has the empty name.

    Only values tell, since a module may have a weight that is called `param_groups`.
    """
    roots = []
    for name, value in catalogue.values.items():
        match = _GROUPS_NAME.match(name) if GROUPS in name else None
        if match and (match[2] or _may_be_groups(value)):
            roots.append(match[1] or "")
    return list(dict.fromkeys(roots))


def _may_be_groups(value: Value) -> bool:
    if not isinstance(value, InlineValue):
        return True
    if isinstance(value.tree, list):
        return all(isinstance(group, dict) for group in value.tree)
    return isinstance(value.tree, dict) and TAG in value.tree


def optimizer_names(catalogue: Catalogue) -> set[str]:
    """Every tensor and value that is surely part of an optimizer, in either form.

    What else lies beside an optimizer's keys may be weights, as in `{"model": ..., **optimizer_state}`.
    """
    places: set[str] = set()
    for root in optimizer_roots(catalogue):
        places.update(below(root, key) for key in (_OWN_KEYS if root else (STATE, GROUPS)))
    names = {name for name in catalogue.names() if is_under(name, places)}
    for flat in flat_optimizers(catalogue.names()).values():
        parameters = {key for key, settings in flat.settings.items() if _has_a_setting(catalogue, settings)}
        names.update(name for name, (parameter, _) in flat.state.items() if parameter in parameters)
        for parameter in parameters:
            names.update(flat.settings[parameter].values())
    return names


def _has_a_setting(catalogue: Catalogue, settings: dict[str, str]) -> bool:
    """A submodule that is called `param_groups` has only tensors, and perhaps torch's extra state."""
    return any(name in catalogue.values and not key.startswith(EXTRA_STATE) for key, name in settings.items())


def split_state_name(rest: str, parameters: Container[str]) -> tuple[str, str]:
    """The parameter and the path of the name `X/state/<rest>`, given the optimizer's parameters."""
    for parameter in (rest, *ancestors(rest)):
        if parameter in parameters:
            return parameter, rest[len(parameter) + 1 :]
    position, _, path = rest.partition("/")
    if position.isdecimal():
        return position, path
    parameter, _, key = rest.rpartition("/")
    return parameter, key


def _group_members(catalogue: Catalogue, root: str) -> list[str]:
    """The parameters that an optimizer's groups name, if the manifest itself holds those."""
    value = catalogue.values.get(below(root, GROUPS))
    if not isinstance(value, InlineValue):
        return []
    if isinstance(value.tree, dict):  # our form, whose names are escaped already
        return _listed_in(value.tree.get(TAG), "parameters")
    return [escape(member) for member in _listed_in(value.tree, "params")]


def _listed_in(groups: object, key: str) -> list[str]:
    """What each group lists under `key`. Anything that does not have that form is passed over."""
    if not isinstance(groups, list):
        return []
    members: list[str] = []
    for group in groups:
        if isinstance(group, dict) and isinstance(group.get(key), list):
            members.extend(map(str, group[key]))
    return members


def state_entries(catalogue: Catalogue) -> dict[str, StateEntry]:
    """Every tensor and value that is the state of one parameter, with its place."""
    roots = {below(root, STATE): root for root in optimizer_roots(catalogue)}
    members = {root: set(_group_members(catalogue, root)) for root in roots.values()}
    entries = {}
    for name in catalogue.names() if roots else ():
        prefix = next((ancestor for ancestor in ancestors(name) if ancestor in roots), None)
        if prefix is not None:
            root = roots[prefix]
            entries[name] = StateEntry(root, *split_state_name(name[len(prefix) + 1 :], members[root]))
    for root, flat in flat_optimizers(catalogue.names()).items():
        for name, (parameter, key) in flat.state.items():
            entries[name] = StateEntry(root, parameter, key, flat=True)
    return entries


def parameter_weights(catalogue: Catalogue) -> dict[str, dict[str, str]]:
    """For each optimizer, the name of each parameter's weight, where the catalogue has that."""
    entries = state_entries(catalogue)
    tensors: defaultdict[str, dict[str, list[TensorInfo]]] = defaultdict(dict)
    for root in optimizer_roots(catalogue):
        tensors[root].update({member: [] for member in _group_members(catalogue, root)})
    for root, flat in flat_optimizers(catalogue.names()).items():
        tensors[root].update({parameter: [] for parameter in flat.settings})
    for name, entry in entries.items():
        own = tensors[entry.optimizer].setdefault(entry.parameter, [])
        if (tensor := catalogue.tensors.get(name)) and tensor.shape:
            own.append(tensor)

    candidates: defaultdict[str, list[str]] = defaultdict(list)
    for name in (*catalogue.tensors, *catalogue.aliases) if tensors else ():
        if name not in entries:
            for spelling in spellings(name):
                candidates[spelling].append(name)
    return {root: _choose_weights(catalogue, root, state, candidates) for root, state in tensors.items()}


def _choose_weights(
    catalogue: Catalogue, root: str, state: dict[str, list[TensorInfo]], candidates: dict[str, list[str]]
) -> dict[str, str]:
    """Where several modules have a parameter's name, as a model and its moving average do, pick one.

    A note of the save says which it is. Failing that, it is the module that fits the state best.
    """
    fit: defaultdict[str, int] = defaultdict(int)
    for parameter, tensors in state.items():
        for name in candidates.get(parameter, ()):
            weight = catalogue.tensors[catalogue.aliases.get(name, name)]
            same_shape = [tensor for tensor in tensors if tensor.shape == weight.shape]
            same_split = [tensor for tensor in same_shape if tensor.hint == weight.hint]
            fit[name.removesuffix(parameter).rstrip("/")] += 1 + bool(same_shape) + bool(same_split)
    noted = SavedNotes(catalogue.extensions).get(root).module if len(fit) > 1 else None

    def preference(module: str) -> tuple[bool, int, bool, bool, bool]:
        is_sibling = module.rpartition("/")[0] == root.rpartition("/")[0]
        is_average = _AVERAGE.search(module.lower()) is not None
        return (
            module == noted,
            fit[module],
            not is_average,
            is_sibling,
            module.rpartition("/")[2] in MODEL_KEYS,
        )

    modules = sorted(fit, key=preference, reverse=True)
    weights = {}
    for parameter in state:
        names = (below(module, parameter) for module in modules)
        if chosen := next((name for name in names if name in candidates.get(parameter, ())), None):
            weights[parameter] = chosen
    return weights


def state_parameters(catalogue: Catalogue) -> dict[str, TensorInfo]:
    """For each tensor of optimizer state that has its parameter's shape, that parameter."""
    weights = parameter_weights(catalogue)
    parameters = {}
    for name, entry in state_entries(catalogue).items():
        tensor = catalogue.tensors.get(name)
        if tensor is None or not tensor.shape or entry.parameter not in weights[entry.optimizer]:
            continue
        weight = catalogue.tensor(weights[entry.optimizer][entry.parameter])
        if weight is not None and weight.shape == tensor.shape:
            parameters[name] = weight
    return parameters
