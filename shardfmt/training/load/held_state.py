"""Loads optimizer state that never went through the optimizer's own `state_dict`.

Release 1.0 stored `state` and `param_groups` as the optimizer held them, even where a hook or an override
would have changed them. The load code that undoes such a change must then not see them. Later releases mark
what an optimizer's own code gave, with `FROM_STATE_DICT`.
"""

from dataclasses import replace
from typing import Any

from shardfmt.format.optimizers import GROUPS, STATE
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.plain_data import SCALARS
from shardfmt.training.load.new_objects import SavedObjects
from shardfmt.training.load.saved_optimizer import extra_keys
from shardfmt.training.state.modules import NOT_READY
from shardfmt.training.state.optimizer_protocol import BareOptimizer, optimizer_form
from shardfmt.training.state.optimizers import FROM_STATE_DICT, OptimizerView, set_indexes


def was_saved_as_held(objects: SavedObjects, name: str) -> bool:
    if not isinstance(objects.peek(f"{name}/{GROUPS}"), PerGroup):
        return False  # torch's own forms come from a state dict
    return FROM_STATE_DICT not in extra_keys(objects, name)


def view_as_held(view: OptimizerView) -> OptimizerView:
    held = replace(view, state_dict={**view.state_dict, **BareOptimizer(view.optimizer).state_dict()})
    set_indexes(held)
    return held


class HeldStateLoader:
    """Stands in for `owner`, whose state lies in `optimizer`. They are one object, unless it is a wrapper."""

    def __init__(self, owner: Any, optimizer: Any) -> None:
        self._owner, self._bare = owner, BareOptimizer(optimizer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._would_be_changed(state_dict):
            self._owner.load_state_dict(state_dict)
            return
        if further := {key: item for key, item in state_dict.items() if key not in (STATE, GROUPS)}:
            self._owner.load_state_dict({**self._owner.state_dict(), **further})
        self._bare.load_state_dict(state_dict)

    def _would_be_changed(self, held: dict[str, Any]) -> bool:
        """Whether the owner's `state_dict` gives something else, when it is tried on this state."""
        before = self._bare.state_dict()
        copies = {key: dict(item) if type(item) is dict else item for key, item in held[STATE].items()}
        self._bare.load_state_dict({**held, STATE: copies})
        try:
            given = self._owner.state_dict()
        except NOT_READY:  # another class saved it, and the load code may know how to convert it
            return False
        finally:
            self._bare.load_state_dict(before)
        if optimizer_form(given) != "positions" or (held[STATE] and not given[STATE]):
            return False  # the owner keeps its state elsewhere
        return not _is_within(held[STATE], given[STATE]) or not _is_within(held[GROUPS], given[GROUPS])


def _is_within(held: Any, given: Any) -> bool:
    """Whether `given` has all of `held`, with the very same tensors."""
    if isinstance(held, dict) and isinstance(given, dict):
        return all(key in given and _is_within(item, given[key]) for key, item in held.items())
    if isinstance(held, list | tuple) and isinstance(given, list | tuple):
        return len(held) == len(given) and all(map(_is_within, held, given))
    return held is given or (type(held) in SCALARS and type(held) is type(given) and held == given)
