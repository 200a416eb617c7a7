"""One view of every kind of optimizer: its groups, and each parameter's name, layout and master."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardfmt.errors import UsageError, some
from shardfmt.format.names import escape
from shardfmt.training import nanotron
from shardfmt.training.held import Held, local_tensor
from shardfmt.training.modules import bare_name
from shardfmt.training.tree import StateTree, Weight
from shardfmt.training.wrappers import OptimizerState, Shard

MASTER_IN_STATE = "master_in_state"  # marks an optimizer that keeps its masters in its own state

# One number for each parameter in torch.optim, even where the parameter is a single number too.
_COUNTERS = {"step", "mu_product", "eta", "mu"}

# Adafactor's factors can have the shape of a very thin shard, and are still not elementwise.
FACTORS = {"row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col"}


@dataclass(eq=False)
class Parameter:
    name: str
    """Within its module, or in full where the optimizer spans several."""
    weight: Weight | None
    stepped: Held | None = None
    """The tensor that keys its state, with the layout of that state. None where other ranks have it all."""
    master: Held | None = None

    def is_elementwise(self, key: str, tensor: torch.Tensor) -> bool:
        """Whether a tensor of its state has one element for each of the parameter's."""
        if self.stepped is None or is_counter(key, tensor.shape) or (key in FACTORS and self.stepped.split):
            return False
        placements = getattr(tensor, "placements", None)
        alike = placements is None or placements == getattr(self.stepped.original, "placements", None)
        return alike and local_tensor(tensor).shape == self.stepped.layout.shape

    @property
    def is_copy(self) -> bool:
        """Whether the optimizer steps a tensor with memory of its own, and not the weight or a view of it."""
        if self.weight is None or self.stepped is None or self.stepped is self.weight.held:
            return False
        stepped, weight = self.stepped.tensor, self.weight.held.tensor
        apart = stepped.untyped_storage().data_ptr() != weight.untyped_storage().data_ptr()
        return apart and stepped.numel() > 0


def is_counter(key: str, shape: tuple[int, ...]) -> bool:
    return key == "step" or (key in _COUNTERS and not shape)


@dataclass
class Group:
    settings: list[dict[str, Any]]
    """The optimizer's own dict for the group, then any copies that it keeps."""
    parameters: list[Parameter] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]


@dataclass
class OptimizerView:
    optimizer: Any
    """The one that holds the state."""
    groups: list[Group]

    @property
    def state(self) -> MutableMapping[Any, Any]:
        state: MutableMapping[Any, Any] = self.optimizer.state
        return state

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for group in self.groups for parameter in group.parameters]

    def count_states(self) -> int:
        return sum(isinstance(key, torch.Tensor) and bool(state) for key, state in self.state.items())

    def extra(self) -> dict[str, Any]:
        """What an optimizer of a custom class keeps beside the state of its parameters."""
        shared = {key: value for key, value in self.state.items() if not isinstance(key, torch.Tensor)}
        more = dict(self.optimizer.state_dict()) if _has_own_state_dict(self.optimizer) else {}
        if hidden := _state_keys(more.get("state")) - _state_keys(self.state):
            raise UsageError(
                f"a {type(self.optimizer).__name__} keeps {some(sorted(hidden))} outside its `state`; put "
                "the optimizer that it wraps in the state instead"
            )
        more = {key: value for key, value in more.items() if key not in ("state", "param_groups")}
        return {key: value for key, value in (("state", shared), ("state_dict", more)) if value}


def _has_own_state_dict(optimizer: object) -> bool:
    return isinstance(optimizer, torch.optim.Optimizer) and (
        type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
        or bool(getattr(optimizer, "_optimizer_state_dict_post_hooks", None))
    )


def inner_optimizers(optimizer: object) -> dict[str, torch.optim.Optimizer]:
    """By attribute."""
    attributes = getattr(optimizer, "__dict__", {})
    return {key: item for key, item in attributes.items() if isinstance(item, torch.optim.Optimizer)}


def _check_nothing_is_hidden(optimizer: Any, tree: StateTree) -> None:
    for key, inner in inner_optimizers(optimizer).items():
        reached = inner.state is getattr(optimizer, "state", None) or _has_own_state_dict(optimizer)
        if not reached and not any(inner is other for other in tree.optimizers):
            raise UsageError(f"its `{key}` is an optimizer with state of its own; put that in the state too")


def _state_keys(state: object) -> set[str]:
    items = state.values() if isinstance(state, Mapping) else ()
    return {str(key) for item in items if isinstance(item, Mapping) for key in item}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def view_optimizer(owner: Any, tree: StateTree, name: str) -> OptimizerView:
    try:
        if isinstance(owner, OptimizerState):
            view = _described(owner, tree, name)
        else:
            view = _nanotron(owner, tree, name) if nanotron.is_optimizer(owner) else _torch(owner, tree, name)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    _name_by_weights(view.parameters)
    for repeated, uses in Counter(parameter.name for parameter in view.parameters).most_common(1):
        if uses > 1:
            raise UsageError(f"{name}: two of its parameters have the name {repeated}")
    return view


def _name_by_weights(parameters: list[Parameter]) -> None:
    """Tied parameters share a name, unless this optimizer steps both, as on a rank with two stages."""
    weights = [parameter.weight for parameter in parameters if parameter.weight]
    qualified = len({weight.names[0][0] for weight in weights}) > 1
    uses = Counter(weight.tie or weight.names[0] for weight in weights)
    for parameter in parameters:
        if (weight := parameter.weight) is not None:
            parent, key = weight.tie if weight.tie and uses[weight.tie] == 1 else weight.names[0]
            parameter.name = f"{parent}/{key}" if qualified and parent else key


def _unnamed(tensor: torch.Tensor, group: int) -> UsageError:
    return UsageError(
        f"a parameter of shape {tuple(tensor.shape)} in group {group} has no name. Put its module in the "
        "same state, build the optimizer after sharding the model, or describe it with OptimizerState"
    )


def _torch(optimizer: Any, tree: StateTree, name: str) -> OptimizerView:
    # ZeroRedundancyOptimizer has all settings, and an inner optimizer for the parameters of this rank.
    inner = getattr(optimizer, "optim", None) if hasattr(optimizer, "consolidate_state_dict") else optimizer
    if inner is None or getattr(optimizer, "_overlap_with_ddp", False):
        raise UsageError("ZeroRedundancyOptimizer with overlap_with_ddp keeps its state out of reach")
    _check_nothing_is_hidden(inner, tree)
    mine = {id(tensor) for group in inner.param_groups for tensor in group["params"]}
    groups = []
    for index, (settings, own) in enumerate(zip(optimizer.param_groups, inner.param_groups, strict=True)):
        groups.append(Group([settings] if own is settings else [settings, own]))
        for position, tensor in enumerate(settings["params"]):
            weight = tree.weights.get(id(tensor))
            if weight is None and "param_names" not in settings:
                raise _unnamed(tensor, index)
            given = "" if weight else escape(bare_name(settings["param_names"][position]))
            held = weight.held if weight else tree.describer.hold(tensor, f"{name}/{given}")
            groups[-1].parameters.append(Parameter(given, weight, held if id(tensor) in mine else None))
    return OptimizerView(inner, groups)


def _weights_by_name(tree: StateTree) -> dict[str, Weight | None]:
    """By full name, and by the name within a module unless several modules have it."""
    found: dict[str, Weight | None] = {}
    for weight in tree.weights.values():
        for parent, key in weight.names:
            found[f"{parent}/{key}"] = weight
            # A parameter outranks a plain tensor of the same name, such as its moving average.
            rival = found.setdefault(key, weight)
            if rival is not None and rival is not weight and _trains(weight) >= _trains(rival):
                found[key] = weight if _trains(weight) > _trains(rival) else None
    for weight in tree.weights.values():
        if weight.tie is not None:
            found.setdefault(weight.tie[1], weight)
    return found


def _weight_named(given: str, weights: dict[str, Weight | None]) -> Weight | None:
    return weights.get(given) or weights.get(escape(given)) or weights.get(escape(bare_name(given)))


def _trains(weight: Weight) -> bool:
    return bool(weight.held.original.requires_grad)


def _described_parameter(
    given: str, described: OptimizerState, weight: Weight | None, tree: StateTree, name: str
) -> Parameter:
    thing, masters = described.parameters[given], described.masters
    if weight and not isinstance(thing, Shard) and local_tensor(thing).shape == weight.held.tensor.shape:
        stepped = weight.held.follower(thing)
    else:
        stepped = tree.describer.hold(thing, f"{name}/{given}")
    if weight and stepped.layout.unsharded_shape != weight.held.layout.unsharded_shape:
        whole = weight.held.layout.unsharded_shape
        raise UsageError(f"{given} is not a part of its parameter of shape {whole}; give it as a Shard")
    master = stepped.original if masters is True else (masters or {}).get(given)
    if master is not None and local_tensor(master).shape != stepped.tensor.shape:
        raise UsageError(f"the master of {given} does not have the shape {stepped.layout.shape}")
    if weight and master is None and stepped.dtype.bits > weight.held.dtype.bits:
        raise UsageError(f"{given} is stepped in higher precision than its weight has; pass masters=True")
    return Parameter(escape(given), weight, stepped, None if master is None else stepped.follower(master))


def _described(described: OptimizerState, tree: StateTree, name: str) -> OptimizerView:
    masters = described.masters if isinstance(described.masters, Mapping) else {}
    if strays := masters.keys() - described.parameters.keys():
        raise UsageError(f"it has masters for {some(sorted(strays))}, which are not among its parameters")
    weights, parameters = _weights_by_name(tree), {}
    for given, thing in described.parameters.items():
        tensor = thing.tensor if isinstance(thing, Shard) else thing
        weight = _weight_named(given, weights) or tree.weights.get(id(tensor))
        if weight is None and any(map(_trains, tree.weights.values())):
            raise UsageError(
                f"{given} names no parameter in the state, or several; put its module's key and / first"
            )
        parameters[id(tensor)] = _described_parameter(given, described, weight, tree, name)
    groups = []
    for index, settings in enumerate(described.optimizer.param_groups):
        for tensor in settings["params"]:
            if id(tensor) not in parameters:
                raise _unnamed(tensor, index)
        groups.append(Group([settings], [parameters.pop(id(tensor)) for tensor in settings["params"]]))
    for stray in parameters.values():
        if stray.stepped and stray.stepped.layout._numel:
            raise UsageError(f"the tensor given for {stray.name} is in none of the optimizer's param_groups")
    return OptimizerView(described.optimizer, groups)


def _nanotron(optimizer: Any, tree: StateTree, name: str) -> OptimizerView:
    layers, weights = list(nanotron.layers(optimizer)), _weights_by_name(tree)
    zero = next((layer for layer in layers if hasattr(layer, "param_name_to_dp_rank_offsets")), None)
    has_masters = any(hasattr(layer, "gradient_accumulator") for layer in layers)
    groups = []
    for index, settings in enumerate(layers[-1].param_groups):
        tensors = {optimizer.id_to_name[id(tensor)]: tensor for tensor in settings["params"]}
        everyone = (
            [given for given, _ in zero.zero_named_param_groups[index]["named_params"]] if zero else tensors
        )
        groups.append(Group([settings]))
        for given in everyone:
            weight = _weight_named(given, weights)
            if weight is None:
                raise UsageError(f"the layout of {given} is unknown; put its model in the same state")
            parameter = Parameter(escape(given), weight)
            if given in tensors:
                layout = nanotron.zero_layout(weight.held.layout, zero, given) if zero else weight.held.layout
                parameter.stepped = tree.describer.hold(Shard(tensors[given], layout), f"{name}/{given}")
                parameter.master = parameter.stepped if has_masters else None
            groups[-1].parameters.append(parameter)
    return OptimizerView(layers[-1], groups)


class Views:
    """The optimizers of one state, each viewed once."""

    def __init__(self, tree: StateTree) -> None:
        self._tree = tree
        self._views: dict[int, OptimizerView] = {}

    def of(self, owner: Any, name: str) -> OptimizerView:
        if id(owner) not in self._views:
            self._views[id(owner)] = view_optimizer(owner, self._tree, name)
        return self._views[id(owner)]

    def behind(self, scheduler: Any, name: str) -> OptimizerView | None:
        """The optimizer that a scheduler drives, if it is one and its parameters can be named."""
        optimizer = getattr(scheduler, "optimizer", None)
        groups = getattr(optimizer, "param_groups", None)
        if not isinstance(groups, list) or hasattr(scheduler, "param_groups"):
            return None
        for owner in self._tree.optimizers:
            if (owner.optimizer if isinstance(owner, OptimizerState) else owner).param_groups is groups:
                return self.of(owner, name)
        try:
            return self.of(optimizer, name)
        except UsageError:
            return None
