"""A state as a tree of nodes. `save` flattens it, and `load` fills it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardfmt.errors import UsageError
from shardfmt.format.limits import MAX_NAME_KEYS
from shardfmt.format.names import escape
from shardfmt.training import nanotron
from shardfmt.training.held import Describer, Held
from shardfmt.training.modules import ModuleState
from shardfmt.training.wrappers import ANNOTATION, MustMatch, OptimizerState, PerRank, Shard, Stages

_LIST_TENSOR_BYTES = 1 << 20  # a list with more tensor data than this is stored tensor by tensor
_SCALARS = {int, float, str, bool, bytes, type(None)}


@dataclass(slots=True)
class Value:
    value: Any


@dataclass
class Branch:
    container: Any
    children: dict[Any, Node]
    elastic: bool = False
    """Whether it is a list of plain tensors, which comes back whole however it has grown."""


@dataclass
class Module:
    parts: list[tuple[ModuleState, dict[str, tuple[str, Node]]]]
    """For each module, its state's names and nodes by key."""


@dataclass
class Stateful:
    owner: Any
    state_dict: Any
    state: Node


@dataclass
class Optimizer:
    owner: Any


Node = Held | Value | Branch | Module | Stateful | Optimizer | PerRank | MustMatch


@dataclass
class Weight:
    """A tensor that an optimizer may step: its module's name, and all its names within that module."""

    held: Held
    names: list[tuple[str, str]] = field(default_factory=list)
    tie: tuple[str, str] | None = None
    """The name of the parameter on another stage that it is tied to."""


def child_name(parent: str, key: object) -> str:
    return f"{parent}/{escape(str(key))}"


def is_stateful(thing: object) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


class StateTree:
    """Calls each `state_dict()` once, and changes nothing."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise UsageError(
                f'a state is a dict with string keys, as in {{"model": model}}, not a {type(state).__name__}'
            )
        self.state = state
        self.describer = Describer()
        self.weights: dict[int, Weight] = {}
        """By the id of the tensor object."""
        self.optimizers: list[Any] = []
        self.nodes = {key: self._node(thing, escape(key)) for key, thing in state.items()}

    def _node(self, thing: Any, name: str) -> Node:
        if isinstance(thing, torch.Tensor | Shard):
            held = self.describer.hold(thing, name)
            self._note(held, *name.rpartition("/")[::2])
            return held
        if isinstance(thing, PerRank | MustMatch):
            return thing
        if isinstance(thing, nn.Module | Stages):
            return self._module(thing.modules if isinstance(thing, Stages) else [thing], name)
        if isinstance(thing, torch.optim.Optimizer | OptimizerState) or nanotron.is_optimizer(thing):
            self.optimizers.append(thing)
            return Optimizer(thing)
        if is_stateful(thing):
            state_dict = thing.state_dict()
            return Stateful(thing, state_dict, self._node(state_dict, name))
        if name.count("/") >= MAX_NAME_KEYS:
            raise UsageError(f"the state is nested more than {MAX_NAME_KEYS} deep, or contains itself")
        if isinstance(thing, Mapping):
            return self._mapping(thing, name)
        if type(thing) in (list, tuple):
            size = _tensor_bytes(thing, 0)
            if size is None or size > _LIST_TENSOR_BYTES:
                return Branch(thing, self._children(enumerate(thing), name), elastic=size is not None)
        return Value(thing)

    def _children(self, items: Iterable[tuple[Any, Any]], name: str) -> dict[Any, Node]:
        return {key: self._node(thing, child_name(name, key)) for key, thing in items}

    def _mapping(self, mapping: Mapping[Any, Any], name: str) -> Node:
        if set(map(type, mapping.values())) <= _SCALARS:
            return Value(mapping)
        children = self._children(mapping.items(), name)
        if all(isinstance(child, Value) for child in children.values()):
            return Value(mapping)
        if set(map(type, mapping)) in ({str}, {int}):
            return Branch(mapping, children)
        if _tensor_bytes(mapping, 0) is None:
            raise UsageError(
                f"{name} holds shards or objects, so its keys must be all strings or all integers"
            )
        return Value(mapping)

    def _module(self, modules: list[nn.Module], name: str) -> Module:
        parts = []
        seen: set[str] = set()
        for module in modules:
            state, nodes = ModuleState(module), {}
            self.describer.meshes.update(dict.fromkeys(state.meshes))
            for key, short, value, buffer, tied_to in state.items():
                full = child_name(name, short)
                if full in seen:
                    raise UsageError(f"two modules, or two wrappers of one, give the name {full}")
                seen.add(full)
                node = self._node(value, full)
                if isinstance(node, Held):
                    nanotron.keep_heads_whole(node.layout, short, module)
                    node.buffer = buffer
                    node.frozen = isinstance(value, nn.Parameter) and not value.requires_grad
                    if tied_to is not None and tied_to != short:
                        node.tied_to = child_name(name, tied_to)
                        self.weights[id(value)].tie = (name, escape(tied_to))
                nodes[key] = (full, node)
            parts.append((state, nodes))
        return Module(parts)

    def _note(self, held: Held, parent: str, key: str) -> None:
        weight = self.weights.get(id(held.original))
        if weight is None:
            weight = self.weights[id(held.original)] = Weight(held)
        weight.names.append((parent, key))


def _tensor_bytes(thing: Any, depth: int) -> int | None:
    """The bytes of the plain tensors in `thing`, or None if anything in it needs a name of its own."""
    if isinstance(thing, torch.Tensor):
        dense = type(thing) is torch.Tensor and thing.layout is torch.strided and not thing.is_meta
        trained = thing.requires_grad and thing.is_leaf
        return thing.nbytes if dense and not trained and ANNOTATION not in vars(thing) else None
    if isinstance(thing, Shard | PerRank | MustMatch | Stages | OptimizerState) or is_stateful(thing):
        return None
    items = thing.values() if isinstance(thing, Mapping) else thing if type(thing) in (list, tuple) else ()
    if set(map(type, items)) <= _SCALARS:
        return 0
    if depth > MAX_NAME_KEYS:
        raise UsageError(f"the state is nested more than {MAX_NAME_KEYS} deep, or contains itself")
    total = 0
    for item in items:
        if (size := _tensor_bytes(item, depth + 1)) is None:
            return None
        total += size
    return total
