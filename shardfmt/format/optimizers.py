"""How optimizers appear in a catalogue.

An optimizer under the name `X` has the value `X/param_groups`, a `PerGroup` of settings, and its state
under `X/state/<parameter>/<key>`. `<parameter>` is the name within its module, or the full name where the
optimizer spans several modules.
"""

import re
from typing import NamedTuple

from shardfmt.format.catalogue import Catalogue, TensorInfo
from shardfmt.format.names import ancestors

GROUPS = "param_groups"
STATE = "state"
MASTER = "master"
LOCAL_STATE = "local_state"
EXTRA = "extra"

_GROUPS_NAME = re.compile(rf"(?:(.*?)/)?{GROUPS}(?:/|$)")


class StateName(NamedTuple):
    optimizer: str
    parameter: str
    key: str


def optimizer_roots(catalogue: Catalogue) -> list[str]:
    """The names of the optimizers. One that is the whole checkpoint has the empty name."""
    found = (_GROUPS_NAME.match(name) for name in catalogue.names() if GROUPS in name)
    return list(dict.fromkeys(match[1] or "" for match in found if match))


def optimizer_states(catalogue: Catalogue) -> dict[str, StateName]:
    """Every tensor and value that is the state of one parameter."""
    prefixes = {f"{root}/{STATE}" if root else STATE: root for root in optimizer_roots(catalogue)}
    states = {}
    for name in catalogue.names() if prefixes else ():
        prefix = next((ancestor for ancestor in ancestors(name) if ancestor in prefixes), None)
        if prefix is not None:
            parameter, _, key = name[len(prefix) + 1 :].rpartition("/")
            states[name] = StateName(prefixes[prefix], parameter, key)
    return states


def state_parameters(catalogue: Catalogue) -> dict[str, TensorInfo]:
    """For each optimizer tensor that has its parameter's shape, that parameter."""
    states = optimizer_states(catalogue)
    candidates: dict[str, list[TensorInfo]] = {}
    for name in (*catalogue.tensors, *catalogue.aliases) if states else ():
        if name not in states and (tensor := catalogue.tensor(name)):
            for short in (name, *(name[len(ancestor) + 1 :] for ancestor in ancestors(name))):
                candidates.setdefault(short, []).append(tensor)
    parameters = {}
    for name, state in states.items():
        if (tensor := catalogue.tensors.get(name)) and tensor.shape:
            fitting = [other for other in candidates.get(state.parameter, ()) if other.shape == tensor.shape]
            if fitting:
                parameters[name] = fitting[0]
    return parameters
