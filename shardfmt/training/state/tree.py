"""A state as a tree of nodes. `save` flattens it, and `load` fills it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardfmt import torch_compat
from shardfmt.errors import UsageError
from shardfmt.format.limits import MAX_NAME_KEYS
from shardfmt.format.names import escape
from shardfmt.format.plain_data import SCALARS, attributes_of, is_named_tuple, is_omegaconf, is_record
from shardfmt.layout.layout import whole_layout
from shardfmt.training.adapters.known import ADAPTERS
from shardfmt.training.adapters.trainer import TrainerAdapter
from shardfmt.training.state.composite import CompositeNode, composite_node
from shardfmt.training.state.keys import child_name, key_part
from shardfmt.training.state.local_shard import (
    PLAIN_TYPES,
    LayoutResolver,
    LocalShard,
    is_dense,
    sharded_tensor_shards,
    stored_dtype,
)
from shardfmt.training.state.modules import ModuleState
from shardfmt.training.state.nodes import (
    ArrayNode,
    BranchNode,
    LazyNode,
    ModuleNode,
    Node,
    RankZeroNode,
    ShardListNode,
    ValueNode,
)
from shardfmt.training.state.object_walker import ObjectWalker
from shardfmt.training.state.optimizer_protocol import optimizer_form
from shardfmt.training.state.value_sizes import (
    LIST_TENSOR_BYTES,
    check_keys,
    is_deque_of_shards,
    is_large_array,
    tensor_bytes,
)
from shardfmt.training.state.weights import StateWeights
from shardfmt.training.state.wrappers import MustMatch, PerRank, RankZero, Shard, Stages

_TENSOR_TYPES = (torch.Tensor, Shard)  # a union would be made anew for each item


class StateTree:
    """Walks a state once. It calls each `state_dict()` once, and changes nothing.

    With `loading`, objects that have not been initialised yet are accepted, since the load will do that.
    """

    def __init__(
        self, state: Mapping[str, Any], loading: bool = False, adapters: Sequence[TrainerAdapter] = ADAPTERS
    ) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise UsageError(
                f'a state is a dict with string keys, as in {{"model": model}}, not a {type(state).__name__}'
            )
        self.state = state
        self.resolver = LayoutResolver(adapters)
        self.weights = StateWeights(self.resolver)
        self.modules: dict[str, ModuleNode] = {}
        self.optimizer_names: set[str] = set()
        """Where the state has a dict in one of the forms of an optimizer's state."""
        self.subclass_examples: dict[str, torch.Tensor] = {}
        """One live tensor of each subclass, by the name of its class."""
        self._loading, self._adapters = loading, adapters
        self.objects = ObjectWalker(self._node, self.weights, self.resolver, adapters, loading)
        self.nodes = {key: self._node(thing, key_part(key)) for key, thing in state.items()}
        self.objects.finish()

    def _node(self, thing: Any, name: str) -> Node:
        if type(thing) in SCALARS:
            return ValueNode(thing)
        if isinstance(thing, _TENSOR_TYPES):
            return self._tensor(thing, name)
        if isinstance(thing, PerRank | MustMatch):
            return thing
        if name.count("/") >= MAX_NAME_KEYS:
            raise UsageError(f"the state is nested more than {MAX_NAME_KEYS} deep, or contains itself")
        if isinstance(thing, RankZero):
            return RankZeroNode(thing, self._node(thing.value, name))
        if isinstance(thing, nn.Module | Stages):
            return self._module(thing.modules if isinstance(thing, Stages) else [thing], name)
        if is_omegaconf(thing):  # asking a config for an attribute may raise, or add it
            return ValueNode(thing)
        return self.objects.node(thing, name) or self._container(thing, name)

    def _tensor(self, thing: torch.Tensor | Shard, name: str) -> Node:
        if type(thing) not in PLAIN_TYPES:
            if torch_compat.is_sharded_tensor(thing):
                self.weights.add(thing, name, None)
                return ShardListNode(thing, sharded_tensor_shards(thing))
            if self._loading and isinstance(thing, torch.Tensor) and torch.nn.parameter.is_lazy(thing):
                empty = torch.empty(0, dtype=thing.dtype, device=thing.device)
                shard = LocalShard(empty, whole_layout((0,)), stored_dtype(thing.dtype), thing)
                self.weights.add(thing, name, shard)
                return LazyNode(shard)
        shard = self.resolver.resolve(thing, name)
        self.weights.add(shard.original, name, shard)
        if is_dense(shard.tensor):
            return shard
        node = composite_node(shard, name)
        if "class" in node.description:
            self.subclass_examples[node.description["class"]] = shard.tensor
        return node

    def _container(self, thing: Any, name: str) -> Node:
        if isinstance(thing, Mapping):
            return self._mapping(thing, name)
        if is_large_array(thing):
            return ArrayNode(thing)
        if is_deque_of_shards(thing):
            return BranchNode(thing, self._children(enumerate(thing), name), takes_saved_form=True)
        if type(thing) in (list, tuple):
            size = tensor_bytes(thing, self.objects.expects_optimizers)
            if size is None or size > LIST_TENSOR_BYTES:
                return BranchNode(thing, self._children(enumerate(thing), name), size is not None)
        elif (is_record(thing) or is_named_tuple(thing)) and tensor_bytes(
            thing, self.objects.expects_optimizers
        ) != 0:
            items = enumerate(thing) if is_named_tuple(thing) else attributes_of(thing).items()
            return BranchNode(thing, self._children(items, name))
        return ValueNode(thing)

    def _children(self, items: Iterable[tuple[Any, Any]], name: str) -> dict[Any, Node]:
        return {key: self._node(thing, child_name(name, key)) for key, thing in items}

    def _mapping(self, mapping: Mapping[Any, Any], name: str) -> Node:
        if form := optimizer_form(mapping):
            self.optimizer_names.add(name)
        if form == "positions" and (optimizer := self.objects.inner_optimizer(mapping, name)):
            return optimizer
        if set(map(type, mapping.values())) <= SCALARS:
            return ValueNode(mapping)
        has_usual_keys = set(map(type, mapping)) in ({str}, {int})
        if not has_usual_keys:
            size = tensor_bytes(mapping, self.objects.expects_optimizers)
            if size is not None and size <= LIST_TENSOR_BYTES:
                return ValueNode(mapping)
            check_keys(name, mapping)
        children = self._children(mapping.items(), name)
        if all(isinstance(child, ValueNode) for child in children.values()):
            return ValueNode(mapping)
        return BranchNode(mapping, children, not has_usual_keys and size is not None)

    def _module(self, modules: list[nn.Module], name: str) -> ModuleNode:
        node = self.modules[name] = ModuleNode([])
        seen: set[str] = set()
        for module in modules:
            state, nodes = ModuleState(module, self._adapters, self._loading), {}
            self.resolver.meshes.update(dict.fromkeys(state.meshes()))
            self.weights.add_module(name, state)
            self.objects.add_module(state)
            for key, bare, value, is_buffer, tied_to in state.entries():
                full = f"{name}/{escape(bare)}"
                if full in seen:
                    raise UsageError(f"two modules, or two wrappers of one, give the name {full}")
                seen.add(full)
                child = self._node(value, full)
                nodes[key] = (full, child)
                shard = child.outer if isinstance(child, CompositeNode) else child
                if not isinstance(shard, LocalShard):
                    continue
                for adapter in self._adapters if shard.layout._hint else ():
                    adapter.refine_hint(shard.layout, bare, module)
                shard.buffer = is_buffer
                shard.stepped = isinstance(value, nn.Parameter)
                shard.frozen = shard.stepped and not value.requires_grad
                if tied_to is not None and tied_to != bare:
                    shard.tied_to = child_name(name, tied_to)
                    self.weights.ties[id(value)] = (name, escape(tied_to))
            node.parts.append((state, nodes))
        return node
