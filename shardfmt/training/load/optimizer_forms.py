"""Presents a saved optimizer in the form that the state has: nested or flat, by name or by position.

Only names are moved, and settings regrouped. The forms are described in `format/optimizers.py`.
"""

from collections.abc import Mapping
from typing import Any

from shardfmt.format.names import escape, unescape
from shardfmt.format.optimizers import (
    EXTRA,
    GROUPS,
    MASTER,
    MASTER_IN_STATE,
    STATE,
    flat_optimizers,
    split_state_name,
)
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.strict_json import dumps
from shardfmt.format.values import encode_value
from shardfmt.torch_compat import bare_name
from shardfmt.training.load.new_objects import ABSENT, SavedObjects
from shardfmt.training.load.param_groups import group_values
from shardfmt.training.state.keys import child_name, is_integer_text
from shardfmt.training.state.optimizer_protocol import OptimizerForm
from shardfmt.training.state.optimizers import KERNEL_SETTINGS, settings_of

_MADE = "%made"  # ends the stored name of a value that is made here; no real name has such an escape


def is_torch_groups(groups: object) -> bool:
    """Whether a value is the `param_groups` of torch's state dict, by position or by name."""
    return isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and isinstance(group.get("param_names"), list | tuple | None)
        for group in groups
    )


def _is_flat(objects: SavedObjects, root: str) -> bool:
    return any(part.startswith(f"{GROUPS}.") for part in objects.saved.children(root))


def to_nested(objects: SavedObjects, root: str) -> None:
    """Give the optimizer at `root` one value `param_groups`, and names for each parameter's state."""
    saved = objects.saved
    objects.open_value(root)
    if _is_flat(objects, root):
        _from_flat(objects, root)
    if saved.children(f"{root}/{GROUPS}"):  # a rate that is a tensor has made it a container
        _join(objects, f"{root}/{GROUPS}")
    objects.open_value(f"{root}/{STATE}")


def _join(objects: SavedObjects, name: str) -> None:
    def read(name: str) -> Any:
        if name in objects.saved.stored:
            return objects.read_now(name)
        return objects.container(
            name, {key: read(f"{name}/{part}") for part, key in objects.keys(name).items()}
        )

    objects.saved.replace(list(objects.saved.leaves(name)), {name: (name + _MADE, read(name))})


def _from_flat(objects: SavedObjects, root: str) -> None:
    saved = objects.saved
    flat = flat_optimizers(saved.leaves(root)).get(root)
    if flat is None:
        return
    groups: dict[bytes, tuple[dict[str, Any], list[str]]] = {}
    for parameter, names in flat.settings.items():
        settings: dict[str, Any] = {}
        for path, name in names.items():
            *outer, key = map(unescape, path.split("/"))
            inner = settings
            for each in outer:
                inner = inner.setdefault(each, {})
            if (value := objects.read_now(name)) is not ABSENT:
                inner[key] = value
        settings = settings_of(settings)
        groups.setdefault(dumps(encode_value(settings), sort_keys=True), (settings, []))[1].append(parameter)
    old_names = [name for names in flat.settings.values() for name in names.values()]
    made = {
        f"{root}/{GROUPS}": (f"{root}/{GROUPS}{_MADE}", PerGroup(list(groups.values()))),
        f"{root}/{MASTER_IN_STATE}": (f"{root}/{MASTER_IN_STATE}{_MADE}", True),
    }
    saved.replace(old_names, made)
    saved.use(f"{root}/{MASTER_IN_STATE}")
    moves = {}
    for name, (parameter, key) in flat.state.items():
        moves[name] = f"{root}/{STATE}/{parameter}/{key.replace('.', '/')}"
        if any(map(is_integer_text, key.split("."))):
            objects.plan.notice(
                f"{root}/{STATE}", "the flat form has turned integer keys within it into text", warn=True
            )
    saved.move(moves)


def lift_extra(objects: SavedObjects, root: str, live: Any) -> None:
    """Undo how release 1.0 stored an optimizer whose state dict has a form of its own.

    It stored the optimizer's `state` and `param_groups`, and the state dict itself within `extra`.
    """
    saved, extra = objects.saved, f"{root}/{EXTRA}"
    if not isinstance(objects.peek(f"{root}/{GROUPS}"), PerGroup):
        return
    stored = objects.peek(extra)
    own = stored.get("state_dict") if isinstance(stored, dict) else None
    if isinstance(live, list | tuple) and any(map(saved.wanted, saved.leaves(root))):
        objects.plan.problem(
            root,
            "its state dict is a list, and the checkpoint has one optimizer here. If release 1.0 saved this "
            "object, the state of the optimizers inside it is not in the checkpoint; exclude it",
        )
    if not isinstance(own, dict) or not isinstance(live, Mapping) or own.keys().isdisjoint(live):
        return
    repeated = [extra] if GROUPS in live else list(saved.leaves(root))
    saved.replace(
        repeated, {child_name(root, key): (child_name(extra, key), item) for key, item in own.items()}
    )


def present_as(objects: SavedObjects, root: str, form: OptimizerForm, live: dict[str, Any]) -> None:
    """Make the optimizer saved at `root` fit a live state dict that is a plain dict in the given form."""
    saved = objects.saved
    whole = objects.peek(root)
    if whole is not ABSENT and not (isinstance(whole, dict) and (form == "flat") == (GROUPS in whole)):
        return  # it is one value in the same form, or no optimizer
    is_flat = _is_flat(objects, root) or (isinstance(whole, dict) and form != "flat")
    if not is_flat and whole is ABSENT and not saved.has(f"{root}/{GROUPS}"):
        return
    if form == "flat" and is_flat:
        _make_foreign_optional(objects, root, _members(form, live))
        return
    if form != "flat" and not is_flat and _has_form(objects.peek(f"{root}/{GROUPS}"), form):
        if form == "names":
            _make_foreign_optional(objects, root, _members(form, live))
        return
    to_nested(objects, root)
    _convert(objects, root, form, live)


def _has_form(groups: Any, form: OptimizerForm) -> bool:
    """Whether saved groups need no conversion. Those that are not one value are passed on as they are."""
    if not is_torch_groups(groups):
        return not isinstance(groups, PerGroup)
    kinds = {type(member) for group in groups for member in group["params"]}
    return kinds <= ({int} if form == "positions" else {str})


def _members(form: OptimizerForm, live: dict[str, Any]) -> list[list[str]]:
    """The parameters of each live group. In the flat form, each parameter counts as a group."""
    if form != "flat":
        return [[escape(str(member)) for member in group["params"]] for group in live[GROUPS]]
    flat = flat_optimizers(escape(key) for key in live if type(key) is str).get("")
    return [[parameter] for parameter in flat.settings] if flat else []


def _make_foreign_optional(objects: SavedObjects, root: str, members: list[list[str]]) -> None:
    """State for parameters that this rank's optimizer lacks is another stage's, or else is reported."""
    saved, own = objects.saved, {member for group in members for member in group}
    if flat := flat_optimizers(saved.leaves(root)).get(root):
        foreign = [name for name, (parameter, _) in flat.state.items() if parameter not in own]
        for parameter in flat.settings.keys() - own:
            for name in flat.settings[parameter].values():
                saved.use(name)
                saved.not_offered.add(name)
    else:
        foreign = [f"{root}/{STATE}/{part}" for part in saved.children(f"{root}/{STATE}") if part not in own]
    for name in foreign:
        saved.make_optional(name)


def _convert(objects: SavedObjects, root: str, form: OptimizerForm, live: dict[str, Any]) -> None:
    saved, plan, name = objects.saved, objects.plan, f"{root}/{GROUPS}"
    groups, members = objects.peek(name), _members(form, live)
    by_position = form == "positions"
    if is_torch_groups(groups):
        by_position = by_position or all(
            type(member) is int for group in groups for member in group["params"]
        )
        saved.replace([], {f"{root}/{MASTER_IN_STATE}": (f"{root}/{MASTER_IN_STATE}{_MADE}", True)})
        groups = PerGroup(
            [(settings_of(group), [escape(str(each)) for each in group["params"]]) for group in groups]
        )
    if not isinstance(groups, PerGroup) or not all(
        isinstance(settings, dict) for settings, _ in groups.groups
    ):
        return
    old_names = [parameter for _, names in groups.groups for parameter in names]
    if by_position:
        sizes = [len(names) for _, names in groups.groups]
        fits = (
            sum(sizes) == len(members) and len(sizes) == 1
            if form == "flat"
            else sizes == list(map(len, members))
        )
        if not fits:
            saved.use_all(root)
            plan.problem(root, "one side goes by position, and its groups differ; pass the optimizer itself")
            return
        new_name = dict(zip(old_names, [member for group in members for member in group], strict=True))
    else:
        own = {member for group in members for member in group}
        new_name = {old: old if old in own else escape(bare_name(unescape(old))) for old in old_names}

    old_name = {new: old for old, new in new_name.items()}
    pairs = [[(member, old_name.get(member)) for member in group] for group in members]
    values = group_values(plan, name, groups, pairs)
    made = (
        _flat_settings(root, members, values, live)
        if form == "flat"
        else _nested_settings(root, values, live)
    )
    for group, value in zip(members, values, strict=True):
        plan.findings.missing += [f"{name}/{member}" for member in group if value is ABSENT]
    saved.replace([name], {each: (each + _MADE, value) for each, value in made.items()})
    for each in made:
        saved.use(each)
    _move_state(objects, root, form, new_name)
    _make_foreign_optional(objects, root, members)


def _merged(settings: Any, current: dict[str, Any]) -> dict[str, Any]:
    """The live settings with the saved ones over them. The choice of kernel stays."""
    if settings is ABSENT:
        return current
    return {
        **current,
        **{key: item for key, item in settings.items() if key not in KERNEL_SETTINGS & current.keys()},
    }


def _nested_settings(root: str, values: list[Any], live: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{root}/{GROUPS}": [_merged(value, group) for value, group in zip(values, live[GROUPS], strict=True)]
    }


def _flat_settings(
    root: str, members: list[list[str]], values: list[Any], live: dict[str, Any]
) -> dict[str, Any]:
    flat = flat_optimizers(escape(key) for key in live if type(key) is str)[""]
    made = {}
    for (parameter,), value in zip(members, values, strict=True):
        current = {key: live[unescape(name)] for key, name in flat.settings[parameter].items()}
        for key, item in _merged(value, current).items():
            made[f"{root}/{GROUPS}.{parameter}.{escape(key)}"] = item
    return made


def _move_state(objects: SavedObjects, root: str, form: OptimizerForm, new_name: dict[str, str]) -> None:
    saved, state = objects.saved, f"{root}/{STATE}"
    has_own_masters = f"{root}/{MASTER_IN_STATE}" in saved.stored
    if has_own_masters:
        saved.replace([f"{root}/{MASTER_IN_STATE}"], {})
    saved.containers.pop(state, None)
    if form == "flat":
        moves = {}
        for old in new_name:
            objects.open_value(f"{state}/{old}")
        for name in saved.leaves(state):
            old, path = split_state_name(name[len(state) + 1 :], new_name)
            moves[name] = f"{state}.{new_name.get(old, old)}.{path.replace('/', '.')}"
        saved.move(moves)
    elif saved.has(state):
        saved.move_all({f"{state}/{old}": f"{state}/{new}" for old, new in new_name.items() if old != new})
        if form == "positions":
            saved.containers[state] = "int_keys"
    else:
        saved.replace([], {state: (state + _MADE, {})})
    separator = "." if form == "flat" else "/"
    for new in () if has_own_masters else new_name.values():
        saved.make_optional(separator.join([state, new, MASTER]))
    saved.make_optional(f"{root}/{EXTRA}")
