"""One view of every kind of optimizer: its groups, and each parameter's name, layout and master."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.errors import UsageError, list_some
from shardfmt.format.names import escape
from shardfmt.format.optimizers import GROUPS, STATE, parameter_names
from shardfmt.layout import Layout
from shardfmt.torch_compat import bare_name
from shardfmt.training.adapters.trainer import TrainerAdapter
from shardfmt.training.state.local_shard import LayoutResolver, LocalShard, unwrapped
from shardfmt.training.state.optimizer_protocol import BareOptimizer, has_own_load, has_own_state_dict
from shardfmt.training.state.weights import StateWeights, Weight
from shardfmt.training.state.wrappers import OptimizerState, Shard

# One number for each parameter in torch.optim, even where the parameter is a single number too.
_COUNTERS = {"step", "mu_product", "eta", "mu"}

# Adafactor's factors can have the shape of a very thin shard, and are still not elementwise.
FACTORS = {"row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col"}

# These choose a kernel for the hardware at hand, so a load leaves them as the trainer set them.
KERNEL_SETTINGS = {"foreach", "fused", "capturable", "differentiable"}

# A key of `extra`, with an empty dict: the state is what a hook or an override of `state_dict` gave.
FROM_STATE_DICT = "from_state_dict"


def is_counter(key: object, shape: tuple[int, ...]) -> bool:
    return key == "step" or (key in _COUNTERS and not shape)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def is_zero_redundancy(optimizer: object) -> bool:
    """Whether it is torch's ZeRO-1, which has all settings and an inner optimizer for this rank's share."""
    if not isinstance(optimizer, torch.optim.Optimizer) or not hasattr(optimizer, "consolidate_state_dict"):
        return False
    return hasattr(optimizer, "optim") or torch_compat.overlaps_with_ddp(optimizer)


def _placed_alike(dtensor: Any, other: Any) -> bool:
    return torch_compat.is_dtensor(other) and (dtensor.placements, dtensor.shape) == (
        other.placements,
        other.shape,
    )


@dataclass(eq=False)
class Parameter:
    """One parameter of an optimizer."""

    name: str
    """Within its module, or in full where the optimizer spans several."""
    weight: Weight | None
    stepped: LocalShard | None = None
    """What the optimizer steps, which gives its state a layout. None where other ranks step it all."""
    master: LocalShard | None = None
    tensor: Any = None
    """The tensor in the optimizer's group, which keys its state."""
    index: Any = None
    """Its key in the state dict."""

    def is_elementwise(self, key: object, tensor: torch.Tensor) -> bool:
        """Whether a tensor of its state has one element for each of the parameter's."""
        if self.stepped is None or is_counter(key, tensor.shape) or (key in FACTORS and self.stepped.split):
            return False
        if torch_compat.is_dtensor(tensor) and not _placed_alike(tensor, self.stepped.original):
            return False
        return unwrapped(tensor).shape == self.stepped.layout.shape

    @property
    def is_copy(self) -> bool:
        """Whether the optimizer steps a tensor with memory of its own, and not the weight or a view of it."""
        shard = self.weight.shard if self.weight else None
        if shard is None or self.stepped is None or self.stepped is shard:
            return False
        stepped, weight = self.stepped.tensor, shard.tensor
        apart = stepped.untyped_storage().data_ptr() != weight.untyped_storage().data_ptr()
        return apart and stepped.numel() > 0


@dataclass
class ParameterGroup:
    live: dict[str, Any]
    """The optimizer's own dict for the group."""
    parameters: list[Parameter] = field(default_factory=list)
    mirror: dict[str, Any] | None = None
    """A copy of the settings that a wrapper keeps."""

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]


@dataclass(eq=False)
class OptimizerView:
    """An optimizer, what its `state_dict` gave, and what each position in that stands for."""

    optimizer: Any
    """The one that holds the state."""
    state_dict: dict[str, Any]
    groups: list[ParameterGroup]
    by_position: bool = False
    """Whether its parameters have no names, so that they go by their positions."""
    is_held: bool = False
    """Whether another object's `state_dict` and `load_state_dict` stand between it and us."""

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [parameter for group in self.groups for parameter in group.parameters]

    @cached_property
    def is_stock(self) -> bool:
        """Whether it is one of torch's own, whose state we know the meaning of."""
        return type(self.optimizer).__module__.startswith("torch.optim")

    @cached_property
    def is_unaltered(self) -> bool:
        """Whether it is one of torch's own, and no hook or wrapper can change its state dict on the way."""
        has_hooks = has_own_state_dict(self.optimizer) or has_own_load(self.optimizer)
        return self.is_stock and not has_hooks and not self.is_held

    def settings(self, index: int) -> dict[str, Any]:
        """The settings of a group, as the state dict has them."""
        mirror = self.groups[index].mirror
        return settings_of(self.state_dict[GROUPS][index] if mirror is None else mirror)

    def state_of(self, parameter: Parameter) -> Any:
        """A parameter's state as the state dict has it. Nearly always a dict."""
        return self.state_dict[STATE].get(parameter.index, {})

    def live_state_of(self, parameter: Parameter) -> Mapping[Any, Any]:
        """A parameter's state as the optimizer holds it."""
        state = getattr(self.optimizer, STATE, None)
        own = state.get(parameter.tensor) if isinstance(state, Mapping) else None
        return own if isinstance(own, Mapping) else {}


def set_indexes(view: OptimizerView) -> None:
    """Give each parameter its key in the view's state dict."""
    indexes: dict[int, Any] = {}
    for live, saved in zip(view.optimizer.param_groups, view.state_dict[GROUPS], strict=True):
        indexes.update(zip(map(id, live["params"]), saved["params"], strict=True))
    for parameter in view.parameters:
        parameter.index = indexes.get(id(parameter.tensor))


def extra_of(state_dict: dict[str, Any]) -> dict[str, Any]:
    """What an optimizer's state dict has beside the settings and the state of its parameters."""
    positions = {index for group in state_dict[GROUPS] for index in group["params"]}
    shared = {key: item for key, item in state_dict[STATE].items() if key not in positions}
    further = {key: item for key, item in state_dict.items() if key not in (STATE, GROUPS)}
    return {key: items for key, items in ((STATE, shared), ("state_dict", further)) if items}


class _UnnamedError(UsageError):
    """An optimizer steps a tensor that has no name in the state."""

    def __init__(self, tensor: torch.Tensor, group: int) -> None:
        super().__init__(
            f"a parameter of shape {tuple(tensor.shape)} in group {group} has no name. Put its module in the "
            "same state, build the optimizer after sharding the model, or describe it with OptimizerState"
        )


class OptimizerViewer:
    """Makes the views of one state's optimizers, once all of its weights are known."""

    def __init__(self, weights: StateWeights, resolver: LayoutResolver) -> None:
        self._weights, self._resolver = weights, resolver

    def view(
        self,
        name: str,
        given: Any,
        optimizer: Any,
        state_dict: dict[str, Any],
        adapter: TrainerAdapter | None = None,
        may_lack_names: bool = False,
    ) -> OptimizerView:
        """View `optimizer`, which is `given` or lies within it."""
        by_position = False
        try:
            if isinstance(given, OptimizerState):
                groups = self._described(name, given)
            elif adapter is not None:
                groups = self._adapted(name, given, optimizer, adapter)
            else:
                try:
                    groups = self._named(name, given, optimizer)
                except _UnnamedError:
                    if not may_lack_names and self._weights.any_trains():
                        raise
                    groups, by_position = self._numbered(name, optimizer), True
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        view = OptimizerView(optimizer, state_dict, groups, by_position, is_held=may_lack_names)
        _name_by_weights(view.parameters)
        for repeated, uses in Counter(parameter.name for parameter in view.parameters).most_common(1):
            if uses > 1:
                raise UsageError(f"{name}: two of its parameters have the name {repeated}")
        set_indexes(view)
        return view

    def view_names(self, optimizer: Any) -> OptimizerView | None:
        """The groups of an optimizer that is not in the state itself, or None if they cannot be named."""
        groups = []
        for group in optimizer.param_groups:
            groups.append(ParameterGroup(group))
            for position, tensor in enumerate(group["params"]):
                weight = self._weights.of(tensor)
                if weight is None and "param_names" not in group:
                    return None
                given = "" if weight else escape(bare_name(group["param_names"][position]))
                groups[-1].parameters.append(Parameter(given, weight))
        view = OptimizerView(optimizer, BareOptimizer(optimizer).state_dict(), groups)
        _name_by_weights(view.parameters)
        return view

    def _named(self, name: str, given: Any, optimizer: Any) -> list[ParameterGroup]:
        """An optimizer that steps the state's own tensors, or that was given names for them."""
        outer = given if is_zero_redundancy(given) else optimizer
        stepped_here = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        groups, seen = [], set()
        for index, (group, live) in enumerate(zip(outer.param_groups, optimizer.param_groups, strict=True)):
            groups.append(ParameterGroup(live, mirror=None if outer is optimizer else group))
            for position, tensor in enumerate(group["params"]):
                if id(tensor) in seen:  # torch permits a tied weight twice in one group
                    continue
                seen.add(id(tensor))
                if weight := self._weights.of(tensor):
                    parameter = Parameter("", weight, self._weights.shard_of(weight))
                elif "param_names" in group:
                    own_name = escape(bare_name(group["param_names"][position]))
                    parameter = Parameter(
                        own_name, None, self._resolver.resolve(tensor, f"{name}/{own_name}")
                    )
                else:
                    raise _UnnamedError(tensor, index)
                if id(tensor) in stepped_here:
                    parameter.tensor = tensor
                else:
                    parameter.stepped = None
                groups[-1].parameters.append(parameter)
        return groups

    def _numbered(self, name: str, optimizer: Any) -> list[ParameterGroup]:
        groups, count = [], 0
        for live in optimizer.param_groups:
            groups.append(ParameterGroup(live))
            for tensor in live["params"]:
                shard = self._resolver.resolve(tensor, f"{name}/{count}")
                groups[-1].parameters.append(Parameter(str(count), None, shard, tensor=tensor))
                count += 1
        return groups

    def _described(self, name: str, described: OptimizerState) -> list[ParameterGroup]:
        masters = described.masters if isinstance(described.masters, Mapping) else {}
        if strays := masters.keys() - described.parameters.keys():
            raise UsageError(
                f"it has masters for {list_some(sorted(strays))}, which are not among its parameters"
            )
        parameters = {}
        for given, thing in described.parameters.items():
            tensor = thing.tensor if isinstance(thing, Shard) else thing
            weight = self._weights.named(given) or self._weights.of(tensor)
            if weight is None and self._weights.any_trains():
                raise UsageError(
                    f"{given} names no parameter in the state, or several; put its module's key and / first"
                )
            parameters[id(tensor)] = self._described_parameter(name, described, given, weight)
        groups = []
        for index, live in enumerate(described.optimizer.param_groups):
            for tensor in live["params"]:
                if id(tensor) not in parameters:
                    raise _UnnamedError(tensor, index)
            groups.append(ParameterGroup(live, [parameters.pop(id(tensor)) for tensor in live["params"]]))
        for stray in parameters.values():
            if stray.stepped and stray.stepped.layout._numel:
                raise UsageError(
                    f"the tensor given for {stray.name} is in none of the optimizer's param_groups"
                )
        return groups

    def _described_parameter(
        self, name: str, described: OptimizerState, given: str, weight: Weight | None
    ) -> Parameter:
        thing = described.parameters[given]
        own = self._weights.shard_of(weight) if weight else None
        if own and not isinstance(thing, Shard) and unwrapped(thing).shape == own.tensor.shape:
            stepped = own.follower(thing)
        else:
            stepped = self._resolver.resolve(thing, f"{name}/{given}")
        if own and stepped.layout.unsharded_shape != own.layout.unsharded_shape:
            whole = own.layout.unsharded_shape
            raise UsageError(f"{given} is not a part of its parameter of shape {whole}; give it as a Shard")
        master = stepped.original if described.masters is True else (described.masters or {}).get(given)
        parameter = Parameter(escape(given), weight, stepped, tensor=stepped.original)
        if master is not None:
            if unwrapped(master).shape != stepped.tensor.shape:
                raise UsageError(f"the master of {given} does not have the shape {stepped.layout.shape}")
            parameter.master = stepped.follower(master)
        elif own and stepped.dtype.bits > own.dtype.bits:
            raise UsageError(f"{given} is stepped in higher precision than its weight has; pass masters=True")
        return parameter

    def _adapted(
        self, name: str, given: Any, optimizer: Any, adapter: TrainerAdapter
    ) -> list[ParameterGroup]:
        def weight_named(parameter: str) -> Weight:
            if (weight := self._weights.named(parameter)) is None:
                raise UsageError(f"the layout of {parameter} is unknown; put its model in the same state")
            return weight

        def weight_layout(parameter: str) -> Layout:
            return self._weights.shard_of(weight_named(parameter)).layout

        adapted = adapter.view_optimizer(given, weight_layout)
        groups = []
        for live, parts in zip(optimizer.param_groups, adapted.groups, strict=True):
            groups.append(ParameterGroup(live))
            for part in parts:
                parameter = Parameter(
                    escape(part.parameter), weight_named(part.parameter), tensor=part.tensor
                )
                if part.layout is not None:
                    shard = Shard(part.tensor, part.layout)
                    parameter.stepped = self._resolver.resolve(shard, f"{name}/{part.parameter}")
                    parameter.master = parameter.stepped if adapted.has_masters else None
                groups[-1].parameters.append(parameter)
        return groups


def _name_by_weights(parameters: list[Parameter]) -> None:
    """Tied parameters share a name, unless this optimizer steps both, as on a rank with two stages."""
    named = [(parameter, parameter.weight) for parameter in parameters if parameter.weight]
    uses = Counter(weight.tie or weight.names[0] for _, weight in named)
    places = [weight.tie if weight.tie and uses[weight.tie] == 1 else weight.names[0] for _, weight in named]
    for (parameter, _), name in zip(named, parameter_names(places), strict=True):
        parameter.name = name
