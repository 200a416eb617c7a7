"""The part of the walk over a state that calls the `state_dict` of optimizers and other objects."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardfmt import torch_compat
from shardfmt.errors import UsageError, list_some, warn
from shardfmt.format.optimizers import EXTRA, GROUPS, STATE
from shardfmt.training.adapters.fsdp1 import Fsdp1Optimizer
from shardfmt.training.adapters.trainer import TrainerAdapter
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.local_shard import LayoutResolver, LocalShard
from shardfmt.training.state.modules import NOT_READY, ModuleTensors
from shardfmt.training.state.nodes import Node, OptimizerNode, StatefulNode
from shardfmt.training.state.optimizer_protocol import (
    BareOptimizer,
    StateDictCalls,
    find_held_objects,
    group_sizes,
    has_own_state_dict,
    is_stateful,
    keys_lost_on_load,
    may_change_its_state,
    optimizer_form,
)
from shardfmt.training.state.optimizers import (
    FROM_STATE_DICT,
    OptimizerView,
    OptimizerViewer,
    extra_of,
    is_zero_redundancy,
)
from shardfmt.training.state.weights import StateWeights
from shardfmt.training.state.wrappers import OptimizerState

logger = logging.getLogger(__name__)


class ObjectWalker:
    """Makes the nodes of one state's objects. `walk` makes those of what their state dicts hold."""

    def __init__(
        self,
        walk: Callable[[Any, str], Node],
        weights: StateWeights,
        resolver: LayoutResolver,
        adapters: Sequence[TrainerAdapter],
        loading: bool,
    ) -> None:
        # `walk` is a method of this walker's owner. A cycle would keep the state's temporaries alive.
        self._walk = weakref.WeakMethod(walk)
        self._weights, self._adapters, self._loading = weights, adapters, loading
        self._viewer = OptimizerViewer(weights, resolver)
        self._optimizers: list[tuple[str, StatefulNode]] = []
        self._views: list[tuple[Any, OptimizerView]] = []
        self._make_views: list[Callable[[], None]] = []
        self._fsdp1_models: dict[int, nn.Module] = {}  # by the id of each tensor that they hold
        self._calls: StateDictCalls | None = None  # while the state dict of an object is walked
        self._called: set[int] = set()

    def node(self, thing: Any, name: str) -> StatefulNode | None:
        """The node of an optimizer or another object with a state dict, or None for anything else."""
        if isinstance(thing, torch.optim.Optimizer | OptimizerState) or self._adapter_of(thing):
            self._optimizers.append((name, StatefulNode(thing, thing, is_optimizer=True)))
            return self._optimizers[-1][1]
        return self._walk_stateful(StatefulNode(thing, thing), name) if is_stateful(thing) else None

    def add_module(self, module: ModuleTensors) -> None:
        """Note the FSDP1 units of a module, whose optimizers need FSDP1's own functions."""
        for unit in module.fsdp1_units:
            self._fsdp1_models.update(dict.fromkeys(map(id, torch_compat.fsdp1_tensors(unit)), module.module))

    @property
    def expects_optimizers(self) -> bool:
        """Whether the state dict that is being walked may hold those of optimizers."""
        return self._calls is not None and bool(self._calls.called)

    def inner_optimizer(self, state_dict: Any, name: str) -> OptimizerNode | None:
        """The node of a dict in torch's form within an object's state dict, if its optimizer is known."""
        if self._calls is None or (optimizer := self._calls.maker_of(state_dict)) is None:
            return None
        return self._optimizer_node(name, optimizer, optimizer, optimizer, state_dict, may_lack_names=True)

    def finish(self) -> None:
        """Walk the optimizers. They come last, since their state takes the names and layouts of weights."""
        for name, node in self._optimizers:
            self._walk_optimizer(node, name)
        for make_view in self._make_views:
            make_view()
        self._make_views.clear()
        for name, node in () if self._loading else self._optimizers:
            self._check_nothing_is_hidden(node, name)

    def _node(self, thing: Any, name: str) -> Node:
        walk = self._walk()
        assert walk is not None
        return walk(thing, name)

    def _adapter_of(self, thing: Any) -> TrainerAdapter | None:
        if type(thing) in (dict, list, tuple):
            return None
        return next((each for each in self._adapters if each.inner_optimizer(thing) is not None), None)

    def _walk_stateful(self, node: StatefulNode, name: str) -> StatefulNode:
        """Call an object's `state_dict`, and walk what it gave."""
        held = find_held_objects(node.owner)
        node.optimizers = list(held.optimizers.values())
        node.held_objects, node.holds_modules = held.objects, bool(held.modules)
        for path, module in held.modules.items():
            self._weights.add_module(child_name(name, path), ModuleTensors(module))
        calls = StateDictCalls(node.optimizers)
        node.state_dict = self._call_state_dict(node, name, calls)
        self._called |= calls.called

        outer_calls, self._calls = self._calls, calls
        if node.is_optimizer and _is_state_dict_of(node.owner, node.state_dict):
            optimizer = calls.maker_of(node.state_dict) or node.owner
            # A wrapper may step copies of the weights, and save those itself.
            may_lack_names = optimizer is not node.owner and node.given is node.owner
            node.state = self._optimizer_node(
                name, node.given, node.owner, optimizer, node.state_dict, may_lack_names
            )
        else:
            node.state = self._node(node.state_dict, name)
        self._calls = outer_calls
        return node

    def _call_state_dict(self, node: StatefulNode, name: str, calls: StateDictCalls) -> Any:
        try:
            with calls.recording():
                return node.owner.state_dict()
        except NOT_READY as error:
            is_stock = isinstance(node.owner, torch.optim.Optimizer) and not has_own_state_dict(node.owner)
            if is_stock and isinstance(error, KeyError):  # torch's answer to any state under a stray tensor
                return self._bare_state_dict(node.owner, name)
            if not self._loading:
                raise
        # torch's own resume never asks a fresh object for its state, so some cannot give it.
        logger.debug("%s has no state dict yet, so it gets all that was saved", name, exc_info=True)
        if node.is_optimizer and group_sizes(getattr(node.owner, GROUPS, None)):
            return BareOptimizer(node.owner).state_dict()
        return None

    def _bare_state_dict(self, optimizer: Any, name: str) -> dict[str, Any]:
        if not self._loading and BareOptimizer(optimizer).has_stray_state():
            raise UsageError(
                f"{name} has state for a tensor that is in none of its param_groups; delete that"
            )
        return BareOptimizer(optimizer).state_dict()

    def _walk_optimizer(self, node: StatefulNode, name: str) -> None:
        given = node.given
        if isinstance(given, OptimizerState):
            node.owner = given.optimizer
        elif adapter := self._adapter_of(given):
            node.owner = adapter.inner_optimizer(given)
        elif is_zero_redundancy(given):
            if torch_compat.overlaps_with_ddp(given):
                raise UsageError(
                    f"{name}: ZeroRedundancyOptimizer with overlap_with_ddp keeps its state out of reach"
                )
            if not self._loading and _adds_to_zero_redundancy(given):
                warn(
                    f"{name}: the optimizer within a {type(given).__name__} is saved shard by shard, so its "
                    "own state_dict and hooks do not run; put anything that they add in the state by itself"
                )
            node.owner = given.optim
        elif (model := self._fsdp1_model_of(given)) is not None:
            node.owner = Fsdp1Optimizer(model, given)
            self._walk_stateful(node, name)
            return

        optimizer = node.owner
        is_described = optimizer is not given
        if not is_described or isinstance(optimizer, torch.optim.Optimizer):
            self._walk_stateful(node, name)
            if is_described and not isinstance(node.state, OptimizerNode):
                raise UsageError(
                    f"{name}: the state_dict of a {type(optimizer).__name__} does not have torch's form; "
                    "describe each of the optimizers inside it instead"
                )
            return
        if is_stateful(optimizer) and _is_state_dict_of(optimizer, state_dict := optimizer.state_dict()):
            node.state_dict = state_dict
            node.optimizers = list(find_held_objects(optimizer).optimizers.values())
        else:
            node.owner, node.state_dict = BareOptimizer(optimizer), self._bare_state_dict(optimizer, name)
        node.state = self._optimizer_node(
            name, given, node.owner, optimizer, node.state_dict, may_lack_names=False
        )

    def _fsdp1_model_of(self, optimizer: Any) -> nn.Module | None:
        for group in getattr(optimizer, GROUPS, ()) if self._fsdp1_models else ():
            for tensor in group["params"]:
                if id(tensor) in self._fsdp1_models:
                    return self._fsdp1_models[id(tensor)]
        return None

    def _optimizer_node(
        self,
        name: str,
        given: Any,
        owner: Any,
        optimizer: Any,
        state_dict: dict[str, Any],
        may_lack_names: bool,
    ) -> OptimizerNode:
        """`owner` gave the state dict. It is `given` or lies within that, and is or wraps `optimizer`."""
        extra = extra_of(state_dict)
        if not self._loading and any(map(may_change_its_state, (owner, optimizer))):
            extra[FROM_STATE_DICT] = {}
        node = OptimizerNode(self._node(extra, f"{name}/{EXTRA}"))

        def make_view() -> None:
            adapter = None if isinstance(given, OptimizerState) else self._adapter_of(given)
            node.view = self._viewer.view(name, given, optimizer, state_dict, adapter, may_lack_names)
            self._views.append((given, node.view))

        self._make_views.append(make_view)
        return node

    def _check_nothing_is_hidden(self, node: StatefulNode, name: str) -> None:
        """Refuse an optimizer that wraps another one, and leaves its saving or its loading to torch."""
        if not isinstance(node.owner, torch.optim.Optimizer):
            return
        if has_own_state_dict(node.owner):
            if keys := keys_lost_on_load(node.owner, node.state_dict):
                raise UsageError(
                    f"{name}: a {type(node.owner).__name__} keeps {list_some(keys)} outside its `state`, "
                    "and has no load_state_dict that puts that back; put the optimizer that it wraps in the "
                    "state instead"
                )
            return
        for path, inner in find_held_objects(node.owner).optimizers.items():
            state = getattr(inner, STATE, None)
            if state and state is not node.owner.state and id(inner) not in self._called:
                raise UsageError(
                    f"{name}: its `{path}` is an optimizer with state of its own; put that in the state too"
                )

    def is_stepped(self, shard: LocalShard) -> bool:
        """Whether an optimizer of the state updates this shard."""
        return any(parameter.stepped is shard for _, view in self._views for parameter in view.parameters)

    def optimizer_behind(self, scheduler: Any) -> OptimizerView | None:
        """The optimizer that a scheduler drives, if it is one and its parameters can be named."""
        optimizer = getattr(scheduler, "optimizer", None)
        groups = getattr(optimizer, GROUPS, None)
        if group_sizes(groups) is None or hasattr(scheduler, GROUPS):
            return None
        for given, view in self._views:
            if view.optimizer.param_groups is groups or getattr(given, GROUPS, None) is groups:
                return None if view.by_position else view
        return self._viewer.view_names(optimizer)


def _adds_to_zero_redundancy(optimizer: Any) -> bool:
    """Whether a hook or a subclass has a say in a state dict that only one rank could give."""
    author = next(kind for kind in type(optimizer).__mro__ if "state_dict" in vars(kind))
    return "consolidate_state_dict" not in vars(author) or torch_compat.has_state_dict_hooks(optimizer)


def _is_state_dict_of(optimizer: Any, state_dict: Any) -> bool:
    if optimizer_form(state_dict) != "positions":
        return False
    return group_sizes(state_dict[GROUPS]) == group_sizes(getattr(optimizer, GROUPS, None))
