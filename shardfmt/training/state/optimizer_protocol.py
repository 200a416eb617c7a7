"""Runs the `state_dict` and `load_state_dict` of optimizers, and of the objects that hold optimizers."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from shardfmt import torch_compat
from shardfmt.format.optimizers import GROUPS, STATE
from shardfmt.format.plain_data import SCALARS

OptimizerForm = Literal["positions", "names", "flat"]

_SEARCH_DEPTH = 6
_SEARCH_ITEMS = 4096  # a longer list is data, and not a list of optimizers or stages


def is_stateful(thing: object) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


def optimizer_form(state_dict: object) -> OptimizerForm | None:
    """How a dict refers to parameters, if it has one of the forms of an optimizer's state dict."""
    if not isinstance(state_dict, dict):
        return None
    groups = state_dict.get(GROUPS)
    if type(groups) is not list:
        is_flat = any(type(key) is str and key.startswith(f"{GROUPS}.") for key in state_dict)
        return "flat" if is_flat else None
    has_parameters = all(isinstance(group, dict) and type(group.get("params")) is list for group in groups)
    if not has_parameters or not isinstance(state_dict.get(STATE), dict):
        return None
    kinds = {type(member) for group in groups for member in group["params"]}
    if kinds <= {int}:
        return "positions"
    return "names" if kinds == {str} else None


def group_sizes(groups: object) -> list[int] | None:
    if not isinstance(groups, list) or not all(
        isinstance(each, Mapping) and "params" in each for each in groups
    ):
        return None
    return [len(group["params"]) for group in groups]


@dataclass
class HeldObjects:
    """The modules and optimizers that an object reaches through its attributes, each by its path."""

    modules: dict[str, nn.Module] = field(default_factory=dict)
    optimizers: dict[str, Any] = field(default_factory=dict)
    """With the object itself under the empty path, if it is one. Wrappers with `param_groups` count."""
    objects: list[Any] = field(default_factory=list)
    """All that were searched: the object itself, and those within it that have a `state_dict`."""


def find_held_objects(owner: object) -> HeldObjects:
    held = HeldObjects()
    _search(owner, "", 0, held, seen=set())
    return held


def _search(thing: Any, path: str, depth: int, held: HeldObjects, seen: set[int]) -> None:
    if type(thing) in SCALARS or id(thing) in seen or depth > _SEARCH_DEPTH:
        return
    seen.add(id(thing))
    children: Any = ()
    if isinstance(thing, nn.Module):
        held.modules[path] = thing
    elif type(thing) in (list, tuple, dict):
        if len(thing) <= _SEARCH_ITEMS:
            children = thing.items() if type(thing) is dict else enumerate(thing)
    elif depth == 0 or hasattr(type(thing), "state_dict"):
        held.objects.append(thing)
        attributes = getattr(thing, "__dict__", {})
        if isinstance(thing, torch.optim.Optimizer) or GROUPS in attributes:
            held.optimizers[path] = thing
            attributes = {key: item for key, item in attributes.items() if key not in (STATE, GROUPS)}
        children = attributes.items()
    for key, child in list(children):
        _search(child, f"{path}.{key}" if path else str(key), depth + 1, held, seen)


class StateDictCalls:
    """Tells which optimizer made each dict within an object's state dict, by noting their calls.

    The key `params` in each call's first group becomes a string object of its own. To the object it is the
    same key, but shallow and deep copies keep its identity, in whatever order they are put.
    """

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = [each for each in optimizers if torch_compat.takes_optimizer_hooks(each)]
        self._calls: list[tuple[Any, str]] = []
        self.called: set[int] = set()
        """The ids of the optimizers whose `state_dict` has run."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        def note(optimizer: Any, state_dict: Any) -> None:
            self.called.add(id(optimizer))
            if optimizer_form(state_dict) == "positions" and state_dict[GROUPS]:
                self._calls.append((optimizer, _mark(state_dict[GROUPS][0])))

        with ExitStack() as hooks:
            for optimizer in self._optimizers:
                hooks.callback(optimizer.register_state_dict_post_hook(note).remove)
            yield

    def maker_of(self, state_dict: dict[str, Any]) -> Any:
        """The optimizer whose state dict this is, or None. A wrong guess would swap names."""
        groups = state_dict[GROUPS]
        for optimizer, mark in self._calls:
            is_marked = any(key is mark for group in groups[:1] for key in group)
            if is_marked and group_sizes(optimizer.param_groups) == group_sizes(groups):
                return optimizer
        return None


def _mark(group: dict[str, Any]) -> str:
    """Replace the key `params` by an equal string that nothing else has, and return that."""
    mark = b"params".decode()
    items = {mark if key == mark else key: item for key, item in group.items()}
    group.clear()
    group.update(items)
    return mark


class BareOptimizer:
    """Gives torch's protocol to an optimizer that has nothing but `param_groups` and `state`."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def _parameters(self) -> list[Any]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def has_stray_state(self) -> bool:
        """Whether there is state for a tensor that is in none of the groups."""
        known = set(map(id, self._parameters()))
        states = self._optimizer.state.items()
        return any(isinstance(key, torch.Tensor) and id(key) not in known and state for key, state in states)

    def state_dict(self) -> dict[str, Any]:
        positions = {id(tensor): index for index, tensor in enumerate(self._parameters())}
        groups = [
            {**group, "params": [positions[id(tensor)] for tensor in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        state = {}
        for key, item in getattr(self._optimizer, STATE, {}).items():
            if not isinstance(key, torch.Tensor):
                state[key] = item
            elif id(key) in positions:
                state[positions[id(key)]] = item
        return {STATE: state, GROUPS: groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        tensors = dict(enumerate(self._parameters()))
        for group, saved in zip(self._optimizer.param_groups, state_dict[GROUPS], strict=True):
            group.update({**saved, "params": group["params"]})
        self._optimizer.state.clear()
        self._optimizer.state.update({tensors.get(key, key): item for key, item in state_dict[STATE].items()})


def has_own_state_dict(optimizer: object) -> bool:
    """Whether an optimizer's state dict may be more than its `state` and `param_groups`."""
    is_overridden = getattr(type(optimizer), "state_dict", None) is not torch.optim.Optimizer.state_dict
    is_replaced = "state_dict" in getattr(optimizer, "__dict__", ())
    return is_overridden or is_replaced or torch_compat.has_state_dict_hooks(optimizer)


def may_change_its_state(optimizer: object) -> bool:
    """Whether it is an optimizer whose state dict may differ from the `state` that it holds."""
    return isinstance(optimizer, torch.optim.Optimizer) and has_own_state_dict(optimizer)


def has_own_load(optimizer: object) -> bool:
    is_overridden = (
        getattr(type(optimizer), "load_state_dict", None) is not torch.optim.Optimizer.load_state_dict
    )
    return is_overridden or torch_compat.has_load_hooks(optimizer)


def keys_lost_on_load(optimizer: torch.optim.Optimizer, state_dict: Any) -> list[str]:
    """The keys of state that an optimizer saves from elsewhere, while only torch's code would load them."""
    has_own_setstate = type(optimizer).__setstate__ is not torch.optim.Optimizer.__setstate__
    if has_own_load(optimizer) or has_own_setstate or optimizer_form(state_dict) is None or optimizer.state:
        return []
    states = [state for state in state_dict.get(STATE, {}).values() if isinstance(state, Mapping)]
    return sorted({str(key) for state in states for key in state})


class _Uncast:
    """Hides an item of state from torch's cast, which enters only tensors, dicts and other iterables."""

    def __init__(self, item: Any) -> None:
        self.item = item


@contextmanager
def exact_loading(optimizers: Sequence[Any], exact: Container[int]) -> Iterator[None]:
    """Within the block, `load_state_dict` takes the items of state with these ids as they are.

    torch would cast each tensor to its parameter's dtype, which rounds fp32 moments under bf16 weights and
    turns integer codes into floats. It also makes a new `state` and new groups, which parts an optimizer
    from the wrappers that share those. All overrides, hooks and `__setstate__` still run.
    """
    before = [(each, vars(each).get(STATE), vars(each).get(GROUPS)) for each in optimizers]
    old_groups = [list(groups) if type(groups) is list else [] for *_, groups in before]
    with ExitStack() as stack:
        for optimizer in optimizers:
            if torch_compat.takes_optimizer_hooks(optimizer):
                stack.enter_context(_without_cast(optimizer, exact))
        yield
    replacements: dict[int, Any] = {}
    for (optimizer, state, groups), listed in zip(before, old_groups, strict=True):
        new_state, new_groups = vars(optimizer).get(STATE), vars(optimizer).get(GROUPS)
        pairs = [(state, new_state), (groups, new_groups)]
        if type(new_groups) is list and len(new_groups) == len(listed):
            pairs += zip(listed, new_groups, strict=True)
        replacements.update({id(old): new for old, new in pairs if old is not None and old is not new})
    for optimizer in optimizers if replacements else ():
        _follow_replacements(vars(optimizer), replacements)


def _follow_replacements(attributes: dict[str, Any], replacements: dict[int, Any]) -> None:
    """Point an optimizer that shared another's containers at the new ones."""
    for key in (STATE, GROUPS):
        if id(attributes.get(key)) in replacements:
            attributes[key] = replacements[id(attributes[key])]
    if type(groups := attributes.get(GROUPS)) is list:
        groups[:] = [replacements.get(id(group), group) for group in groups]


@contextmanager
def _without_cast(optimizer: Any, exact: Container[int]) -> Iterator[None]:
    # Code of its own may compare the old groups with the new, so only then are they left to be replaced.
    keeps_containers = not has_own_load(optimizer)

    def hide(item: Any) -> Any:
        return _Uncast(item) if id(item) in exact else item

    def show(item: Any) -> Any:
        return item.item if isinstance(item, _Uncast) else item

    def before_cast(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        return {**state_dict, STATE: _map_items(state_dict[STATE], hide)}

    def after_cast(loaded: dict[str, Any]) -> dict[str, Any]:
        if STATE not in loaded or GROUPS not in loaded:
            return loaded
        loaded[STATE].update(_map_items(loaded[STATE], show))
        return _into_old_containers(optimizer, loaded) if keeps_containers else loaded

    with ExitStack() as stack:
        stack.callback(optimizer.register_load_state_dict_pre_hook(before_cast).remove)
        stack.enter_context(torch_compat.before_setstate(optimizer, after_cast))
        yield


def _map_items(state: Mapping[Any, Any], change: Any) -> dict[Any, Any]:
    """`state` with each item of each parameter's dict changed."""
    changed = {}
    for parameter, items in state.items():
        if type(items) is dict:
            changed[parameter] = {key: change(item) for key, item in items.items()}
        else:
            changed[parameter] = change(items)
    return changed


def _into_old_containers(optimizer: Any, loaded: dict[str, Any]) -> dict[str, Any]:
    """Trainers keep references to an optimizer's `state` and groups, so those stay the same objects."""
    optimizer.state.clear()
    optimizer.state.update(loaded[STATE])
    for old, new in zip(optimizer.param_groups, loaded[GROUPS], strict=True):
        old.clear()
        old.update(new)
    return {**loaded, STATE: optimizer.state, GROUPS: optimizer.param_groups}
