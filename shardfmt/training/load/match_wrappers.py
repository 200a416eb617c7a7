"""Matches the wrappers that hold one value: `PerRank` and `MustMatch`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from shardfmt.format.catalogue import PerRankValue, UnreadableValue
from shardfmt.format.strict_json import dumps, short_repr
from shardfmt.format.values import decode_value, encode_value
from shardfmt.layout.mesh import describe_axes
from shardfmt.training.load.dict_metadata import restore_metadata
from shardfmt.training.load.new_objects import ABSENT, SavedObjects
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.per_rank import Position, is_plain_value, own_item, refusal, restore
from shardfmt.training.state.wrappers import MustMatch, PerRank


def match_per_rank(
    objects: SavedObjects, wrapper: PerRank, name: str, position: Position
) -> Callable[[], object] | None:
    """The action that restores this rank's state, or None if there is none to restore."""
    plan, saved = objects.plan, objects.saved.value(name)
    if not isinstance(saved, PerRankValue):
        if objects.saved.has(name) and not isinstance(saved, UnreadableValue):
            objects.saved.use_all(name)
            plan.problem(name, "the state has a PerRank here, but it was not saved for each rank")
        else:
            plan.missing(name)
        return None
    objects.saved.use(name)
    needed, item = own_item(saved, name, wrapper.over, position)
    if needed is not None:
        if plan.options.on_mesh_change == "error":
            plan.problem(
                name,
                f"saved for each rank of ({describe_axes(saved.axes)}), but wanted on "
                f'({describe_axes(needed)}). Pass on_mesh_change="keep" to keep the current state, or "all" '
                "to receive every saved one, or leave it out of the state",
            )
        plan.findings.kept.append(name)
        if plan.options.on_mesh_change == "all":
            return partial(setattr, wrapper, "saved", plan.source.decode(saved, name))
        return None
    if item is None:
        plan.missing(name)
        return None

    value = objects.with_tensor_forms(name, plan.source.decode(item, name))
    if reason := refusal(wrapper, value):
        plan.problem(name, reason)
        return None
    if is_plain_value(wrapper):
        value = objects.in_live_types(name, value, wrapper.value, report_keys=False)
        plan.check_casts(name, value, wrapper.value)
    elif objects.saved.note(name).types:  # only then is the object asked for its state
        value = objects.in_live_types(name, value, wrapper.value.state_dict(), report_keys=False)
    return partial(restore, wrapper, restore_metadata(value, name, objects.saved), plan.reserve)


def match_settings(objects: SavedObjects, wrapper: MustMatch, name: str) -> None:
    """Report each difference between the saved settings and the live ones as a problem."""
    if not objects.saved.has(name):
        objects.plan.missing(name)
    elif (saved := _read_whole(objects, name)) is not ABSENT:
        current = decode_value(encode_value(wrapper.value, name))
        for where, difference in _differences(name, saved, current):
            objects.plan.problem(where, difference)


def _read_whole(objects: SavedObjects, name: str) -> Any:
    if name in objects.saved.stored:
        return objects.read_now(name)
    items = {key: _read_whole(objects, f"{name}/{part}") for part, key in objects.keys(name).items()}
    return objects.container(name, items)


def _differences(name: str, saved: Any, current: Any) -> Iterator[tuple[str, str]]:
    if isinstance(saved, Mapping) and isinstance(current, Mapping):
        for key in {**saved, **current}:
            yield from _differences(child_name(name, key), saved.get(key, ABSENT), current.get(key, ABSENT))
    elif saved is ABSENT or current is ABSENT or not _same(saved, current):
        old, new = ("absent" if value is ABSENT else short_repr(value) for value in (saved, current))
        yield name, f"must match the saved setting, which is {old}, but it is now {new}"


def _same(saved: Any, current: Any) -> bool:
    if {type(saved), type(current)} == {int, float}:
        return bool(saved == current)
    return dumps(encode_value(saved), sort_keys=True) == dumps(encode_value(current), sort_keys=True)
