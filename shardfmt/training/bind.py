"""Matches each node of a state with what the checkpoint has under its name."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, Literal

import torch

from shardfmt.format.catalogue import PerRankValue
from shardfmt.format.names import escape
from shardfmt.format.progress import TrainingMetadata
from shardfmt.format.strict_json import brief, dumps
from shardfmt.format.values import encode_value
from shardfmt.layout import Axes
from shardfmt.layout.mesh import describe_axes
from shardfmt.training.bind_optimizer import bind_optimizer
from shardfmt.training.group_values import Regrouper
from shardfmt.training.held import Held
from shardfmt.training.modules import is_extra
from shardfmt.training.optimizers import Views
from shardfmt.training.per_rank import Position, own_item, refusal, restore
from shardfmt.training.pour import is_placeholder, poured
from shardfmt.training.random_state import RandomState
from shardfmt.training.tree import Branch, Module, Node, Optimizer, Stateful, StateTree, Value, child_name
from shardfmt.training.wants import ABSENT, Wants
from shardfmt.training.wrappers import MustMatch, PerRank

MeshChange = Literal["error", "keep", "all"]
Put = Callable[[Any], None]


class Binder:
    """A node is `elastic` inside an object with `load_state_dict`: it takes the form that was saved."""

    @torch.inference_mode(False)  # or the trainer could not update the tensors that are made here
    def __init__(self, tree: StateTree, wants: Wants, position: Position, on_mesh_change: MeshChange) -> None:
        self._wants, self._saved = wants, wants.saved
        self._views = Views(tree)
        self._position, self._on_mesh_change = position, on_mesh_change
        self._spares: list[tuple[str, Put, Regrouper | None]] = []
        self._optimizers: list[tuple[str, Any]] = []
        self._regrouper: Regrouper | None = None  # while a scheduler's state is bound
        self._last: list[Callable[[], object]] = []
        for key, node in tree.nodes.items():
            self._bind(node, escape(key), self._setter(tree.state, key, key), False)
        for name, owner in self._optimizers:  # last, since masters may have to follow the weights
            bind_optimizer(wants, name, self._views.of(owner, name), position)
        wants.actions += self._last
        wants.close()

    def wishes(self) -> set[str]:
        """What elastic nodes have no place for yet, and would take unless it is another stage's."""
        return {self._saved.identity(leaf) for name, *_ in self._spares for leaf in self._saved.leaves(name)}

    @torch.inference_mode(False)
    def grant(self, taken: set[str]) -> None:
        """`taken` is what other ranks have a place for."""
        for name, put, regrouper in self._spares:
            free = not all(self._saved.identity(leaf) in taken for leaf in self._saved.leaves(name))
            if free and (item := self._wants.whole(name)) is not ABSENT:
                put(item if regrouper is None else regrouper.convert(name, item, None))

    def _setter(self, container: Any, key: Any, name: str) -> Put:
        if not isinstance(container, MutableMapping | list):
            self._wants.problem(
                name, f"it lies in a {type(container).__name__}, which is read-only; use a dict"
            )
        return lambda value: container.__setitem__(key, value)

    def _later(self, action: Callable[..., object], *arguments: Any) -> None:
        self._wants.actions.append(partial(action, *arguments))

    def _bind(self, node: Node, name: str, put: Put, elastic: bool) -> None:
        if isinstance(node, Held):
            self._tensor(node, name, put, elastic)
        elif isinstance(node, Value):
            self._value(node.value, name, put)
        elif isinstance(node, Branch):
            self._branch(node, name, put, elastic)
        elif isinstance(node, Module):
            self._module(node)
        elif isinstance(node, Stateful):
            self._stateful(node, name)
        elif isinstance(node, Optimizer):
            self._optimizers.append((name, node.owner))
        elif isinstance(node, PerRank) and self._wants.selected(name):
            self._per_rank(node, name)
        elif isinstance(node, MustMatch) and self._wants.selected(name):
            self._must_match(node, name)

    def _tensor(self, held: Held, name: str, put: Put, elastic: bool) -> None:
        if not self._wants.selected(name):
            return
        if elastic and type(held.original) is torch.Tensor and not held.split and self._outgrown(held, name):
            self._value(held.original, name, put)
        else:
            self._wants.tensor([name] if held.tied_to is None else [name, held.tied_to], held)

    def _outgrown(self, held: Held, name: str) -> bool:
        """Whether what was saved needs a new object, as after `self.low = self.high = torch.zeros(0)`."""
        if (tensor := self._saved.tensor(name)) is None:
            return any(self._saved.leaves(name))
        twin = self._wants.twin(name, held)
        shared = twin is not None and twin.held.original is held.original and twin.tensor is not tensor
        return shared or is_placeholder(held.tensor, tensor.shape, tensor.dtype.floating)

    def _value(self, current: Any, name: str, put: Put) -> None:
        parts = set(self._saved.children(name)) if isinstance(current, Mapping) else ()
        if parts and not (current and all(map(self._saved.wanted, self._saved.leaves(name)))):
            # Key by key, so as to leave out what is another stage's, and to keep what a filter protects.
            children: dict[Any, Node] = {k: Value(v) for k, v in current.items() if escape(str(k)) in parts}
            self._elastic(Branch(current, children), name, put)
            return
        saved = self._wants.whole(name)
        if saved is ABSENT:
            nothing = isinstance(current, Mapping) and not current  # as a stage with nothing here has
            if not nothing and not any(self._saved.leaves(name)) and self._wants.selected(name):
                self._wants.missing(name)
        elif isinstance(current, TrainingMetadata) and isinstance(saved, TrainingMetadata):
            self._later(vars(current).update, vars(saved))
            self._later(put, current)
        else:
            if self._regrouper is not None:
                saved = self._regrouper.convert(name, saved, current)
            self._wants.check_casts(name, saved, current)
            self._later(lambda: put(poured(saved, current, self._wants.claim)))

    def _branch(self, node: Branch, name: str, put: Put, elastic: bool) -> None:
        if name in self._saved.stored and (elastic or _holds_values(node)):
            self._value(node.container, name, put)
        elif elastic or node.elastic:
            self._elastic(node, name, put)
        else:
            self._rigid(node, name, put)

    def _rigid(self, node: Branch, name: str, put: Put) -> None:
        items = list(node.container) if type(node.container) is tuple else node.container
        for key, child in node.children.items():
            full = child_name(name, key)
            self._bind(child, full, self._setter(items, key, full), False)
        if items is not node.container:
            self._later(lambda: put(tuple(items)))

    def _elastic(self, node: Branch, name: str, put: Put) -> None:
        parts, mapping = set(self._saved.children(name)), isinstance(node.container, Mapping)
        if not mapping and not all(part.isdecimal() for part in parts):
            self._wants.problem(name, "the state has a list here, but the checkpoint has a dict")
        items: dict[Any, Any] = {}
        for key, child in node.children.items():
            if mapping or not parts or str(key) in parts:  # a list may have been shorter
                items[key] = node.container[key]
                self._bind(child, child_name(name, key), partial(items.__setitem__, key), True)
        known = {escape(str(key)) for key in node.children}
        for part in self._saved.children(name):
            if part not in known:
                put_item = partial(items.__setitem__, self._wants.key(name, part))
                self._spares.append((f"{name}/{part}", put_item, self._regrouper))
        self._later(lambda: put(self._rebuilt(node.container, name, items)))

    def _rebuilt(self, old: Any, name: str, items: dict[Any, Any]) -> Any:
        if type(old) in (list, tuple):
            return type(old)(items[index] for index in sorted(items))
        if not old or not isinstance(old, dict):
            return self._wants.container(name, items)
        new = copy.copy(old)  # keeps its class, and what a module's state_dict carries
        new.update(items)
        return new

    def _module(self, node: Module) -> None:
        for state, nodes in node.parts:
            before = self._progress()
            for key, (name, child) in nodes.items():
                own = (
                    isinstance(child, Held)
                    and not is_extra(key)
                    and id(child.original) not in state.resizable
                )
                self._bind(child, name, partial(state.state_dict.__setitem__, key), not own)
            if self._progress() != before and state.needs_loading:
                self._later(state.module.load_state_dict, state.state_dict)

    def _progress(self) -> tuple[int, int, int]:
        return len(self._saved.used), len(self._wants.fills), len(self._spares)

    def _stateful(self, node: Stateful, name: str) -> None:
        before, outer = self._progress(), self._regrouper
        if hasattr(node.owner, "optimizer"):
            self._regrouper = Regrouper(self._wants, self._views.behind(node.owner, name))
        state = [node.state_dict]
        self._bind(node.state, name, partial(state.__setitem__, 0), True)
        self._regrouper = outer
        if self._progress() != before:
            self._later(lambda: node.owner.load_state_dict(state[0]))

    def _per_rank(self, wrapper: PerRank, name: str) -> None:
        saved, wants = self._saved.value(name), self._wants
        if not isinstance(saved, PerRankValue):
            if leaves := list(self._saved.leaves(name)):
                self._saved.used.update(map(self._saved.identity, leaves))
                return wants.problem(name, "the state has a PerRank here, but it was not saved for each rank")
            return wants.missing(name)
        self._saved.use(name)
        needed, item = own_item(saved, name, wrapper.over, self._position)
        if needed is not None:
            return self._mesh_changed(wrapper, name, saved, needed)
        if item is None:
            return wants.missing(name)
        value = wants.source.decode(item, name)
        if reason := refusal(wrapper, value):
            return wants.problem(name, reason)
        wants.check_casts(name, value, wrapper.value)
        # The global generators come last, since loading other state may draw from them.
        actions = self._last if isinstance(wrapper, RandomState) else wants.actions
        return actions.append(partial(restore, wrapper, value, wants.claim))

    def _mesh_changed(self, wrapper: PerRank, name: str, saved: PerRankValue, needed: Axes) -> None:
        if self._on_mesh_change == "error":
            self._wants.problem(
                name,
                f"saved for each rank of ({describe_axes(saved.axes)}), but wanted on "
                f'({describe_axes(needed)}). Pass on_mesh_change="keep" to keep the current state, or "all" '
                "to receive every saved one, or leave it out of the state",
            )
        self._wants.notes["kept"].append(name)
        if self._on_mesh_change == "all":
            self._later(setattr, wrapper, "saved", self._wants.source.decode(saved, name))

    def _must_match(self, wrapper: MustMatch, name: str) -> None:
        saved = self._wants.whole(name)
        if saved is ABSENT:
            return self._wants.missing(name)
        for where, difference in _differences(name, saved, wrapper.value):
            self._wants.problem(where, difference)
        return None


def _holds_values(node: Node) -> bool:
    """Whether it would be one value, if its lists of tensors were smaller."""
    if isinstance(node, Branch):
        return node.elastic or all(map(_holds_values, node.children.values()))
    return isinstance(node, Value)


def _differences(name: str, saved: Any, current: Any) -> Iterator[tuple[str, str]]:
    if isinstance(saved, Mapping) and isinstance(current, Mapping):
        for key in {**saved, **current}:
            yield from _differences(child_name(name, key), saved.get(key, ABSENT), current.get(key, ABSENT))
    elif saved is ABSENT or current is ABSENT or not _same(saved, current, name):
        old, new = ("absent" if value is ABSENT else brief(value) for value in (saved, current))
        yield name, f"must match the saved setting, which is {old}, but it is now {new}"


def _same(saved: Any, current: Any, name: str) -> bool:
    if {type(saved), type(current)} == {int, float}:
        return bool(saved == current)
    return dumps(encode_value(saved), sort_keys=True) == dumps(encode_value(current, name), sort_keys=True)
