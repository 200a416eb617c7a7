"""Builds an optimizer's state from a checkpoint, with no dummy step and no cast behind the caller's back."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.limits import MAX_INTEGER
from shardfmt.format.names import escape, unescape
from shardfmt.format.optimizers import GROUPS, MASTER, STATE
from shardfmt.layout.layout import whole_layout
from shardfmt.training import local_state
from shardfmt.training.group_values import SavedNames, group_value
from shardfmt.training.held import Held, local_tensor, stored_dtype
from shardfmt.training.optimizers import (
    FACTORS,
    Group,
    OptimizerView,
    Parameter,
    inner_optimizers,
    is_counter,
    settings_of,
)
from shardfmt.training.per_rank import Position
from shardfmt.training.pour import Claim, poured
from shardfmt.training.saved_optimizer import SavedOptimizer
from shardfmt.training.wants import ABSENT, Wants

# These choose a kernel for the hardware at hand, so they stay as the trainer set them.
_KERNEL_SETTINGS = {"foreach", "fused", "capturable", "differentiable"}
# These tell the algorithms of torch.optim apart.
_SIGNATURE_SETTINGS = {"betas", "dampening", "alpha", "rho", "lr_decay", "beta2_decay", "etas", "ns_steps"}


def bind_optimizer(wants: Wants, name: str, view: OptimizerView, position: Position) -> None:
    _OptimizerBinder(wants, name, view, position).bind()


class _OptimizerBinder:
    def __init__(self, wants: Wants, name: str, view: OptimizerView, position: Position) -> None:
        self._wants, self._saved, self._name, self._view = wants, wants.saved, name, view
        self._old = SavedOptimizer(wants, name, view, position)
        self._names = SavedNames(wants, view)
        self._stock = type(view.optimizer).__module__.startswith("torch.optim")
        self._master_in_state = self._old.master_in_state and not self._stock
        self._weights = {id(fill.held.original): fill.tensor for fill in wants.fills}

    def bind(self) -> None:
        if (extra := self._old.read_extra()) is not ABSENT:
            self._wants.actions.append(partial(_set_extra, self._view, extra))
        for group in self._view.groups:
            if self._old.settings is not None:
                self._bind_settings(group, self._old.settings)
            for parameter in group.parameters:
                self._bind_parameter(parameter, group)

    def _bind_settings(self, group: Group, settings: dict[str, Any]) -> None:
        name, current = f"{self._name}/{GROUPS}", settings_of(group.settings[0])
        saved = group_value(self._wants, name, group, settings, self._names)
        if saved is ABSENT:
            return
        theirs, ours = _SIGNATURE_SETTINGS & saved.keys(), _SIGNATURE_SETTINGS & current.keys()
        if theirs and ours and not theirs & ours:
            kinds = f"has {', '.join(sorted(theirs))} where this one has {', '.join(sorted(ours))}"
            self._wants.problem(self._name, f"saved by another kind of optimizer, which {kinds}")
        self._wants.notes["defaults"] += [f"{name}/{key}" for key in current if key not in saved]
        for target in group.settings:
            self._wants.check_casts(name, saved, target)
            self._wants.actions.append(
                partial(_set_settings, target, copy.deepcopy(saved), self._wants.claim)
            )

    def _bind_parameter(self, parameter: Parameter, group: Group) -> None:
        names = self._names.of(parameter, self._old.parameters)
        prefixes, own = list(map(self._old.prefix, names)), f"{self._name}/{STATE}/{parameter.name}"
        if not names and self._old.settings is not None and self._wants.selected(own):
            self._wants.missing(own)
        if (stepped := parameter.stepped) is None:
            return
        self._bind_master(parameter, stepped, prefixes, f"{own}/{MASTER}")
        if not names:
            return
        state = self._state(parameter, stepped, group, prefixes)
        if (local := self._old.local_state(names[0])) is not None:
            if local_state.fits(stepped, local):
                state.update(local_state.unpack(stepped, local))
            else:
                self._old.refuse_reshard(prefixes[0], "into the shard that saved it")
        self._wants.actions.append(partial(_set_state, self._view, stepped.original, state))

    def _bind_master(self, parameter: Parameter, stepped: Held, prefixes: list[str], own: str) -> None:
        """A stale master or copy would overwrite the loaded weight at the next step, so it follows it."""
        stored = [name for prefix in prefixes if self._saved.tensor(name := f"{prefix}/{MASTER}")]
        weight = self._weights.get(id(parameter.weight.held.original)) if parameter.weight else None
        master = parameter.master
        if weight and (master is None or master.original is not stepped.original) and parameter.is_copy:
            self._wants.fill(own, weight, stepped, exact=False)
        if master is None:
            if stored and not self._master_in_state:
                self._drop_master(stored, weight)
        elif stored and self._wants.selected(stored[0]):
            self._wants.tensor(stored, master)
        elif weight is not None:
            self._wants.notes["defaults"].append(own)
            self._wants.fill(own, weight, master, exact=False)
        elif self._wants.selected(own):
            self._wants.missing(own)

    def _drop_master(self, stored: list[str], weight: TensorInfo | None) -> None:
        for name in stored:
            self._saved.use(name)
        self._wants.notes["unused"].append(stored[0])
        master = self._saved.tensor(stored[0])
        if master and weight and master.dtype.bits > weight.dtype.bits:
            self._wants.notes["warnings"].append(
                f"{self._name} keeps no master weights, so training goes on from the {weight.dtype} weights, "
                f"and the saved {master.dtype} masters are not used"
            )

    def _state(
        self, parameter: Parameter, stepped: Held, group: Group, prefixes: list[str]
    ) -> dict[str, Any]:
        """A parameter's new state: what was saved, and of the current one what a filter protects."""
        current, prefix = self._view.state.get(stepped.original, {}), prefixes[0]
        state = {
            k: item for k, item in current.items() if not self._saved.wanted(f"{prefix}/{escape(str(k))}")
        }
        for part in self._saved.children(prefix):
            key, names = unescape(part), [f"{each}/{part}" for each in prefixes]
            bound_already = key == MASTER and (parameter.master or not self._master_in_state)
            if bound_already or not self._wants.selected(names[0]):
                continue
            if (tensor := self._saved.tensor(names[0])) is None:
                item = self._value(stepped, key, names)
            else:
                item = self._tensor(parameter, stepped, group, key, tensor, names)
            if item is not ABSENT:
                state[key] = item
        return state

    def _value(self, stepped: Held, key: str, names: list[str]) -> Any:
        for name in names:
            self._saved.used.update(map(self._saved.identity, self._saved.leaves(name)))
        value = self._wants.whole(names[0])
        counts_in_tensor = self._stock and not isinstance(self._view.optimizer, torch.optim.SparseAdam)
        if counts_in_tensor and key == "step" and type(value) in (int, float):
            if abs(value) > MAX_INTEGER:
                raise self._wants.malformed(names[0])
            return torch.tensor(float(value), dtype=torch.float32, device="cpu")
        if stepped.split and local_state.holds_tensors(value):
            self._old.refuse_reshard(names[0], "where that parameter is whole")
        # Tensors that have names of their own are not filled yet, and must stay where they are.
        return local_state.on_device(value, stepped.tensor.device) if self._saved.value(names[0]) else value

    def _tensor(
        self,
        parameter: Parameter,
        stepped: Held,
        group: Group,
        key: str,
        tensor: TensorInfo,
        names: list[str],
    ) -> Any:
        """The tensor to fill: the one that the optimizer has, if it is of the right form, or a new one."""
        elementwise = tensor.shape == stepped.layout.unsharded_shape and not is_counter(key, tensor.shape)
        if not elementwise and tensor.shape and key != "step":
            # As elementwise state, it is refused for its shape.
            elementwise = self._was_elementwise(parameter, key, tensor)
            if not elementwise and stepped.split:
                self._saved.use(names[0])
                self._old.refuse_reshard(names[0], "where that parameter is whole")
                return ABSENT
        layout = stepped.layout if elementwise else whole_layout(tensor.shape)
        target = self._view.state.get(stepped.original, {}).get(key)
        if not isinstance(target, torch.Tensor) or local_tensor(target).shape != layout.shape:
            if elementwise:
                target = torch.empty_like(stepped.original, dtype=self._dtype(stepped, tensor))
            else:
                target = _new_whole(stepped, group.settings[0], key, tensor)
        local = local_tensor(target)
        self._wants.tensor(names, Held(local, layout, stored_dtype(local.dtype), target))
        return target

    def _was_elementwise(self, parameter: Parameter, key: str, tensor: TensorInfo) -> bool:
        """Whether state of another shape belonged to a weight of that shape, such as a replaced head."""
        if key in FACTORS:
            return False
        if self._stock:
            return not isinstance(self._view.optimizer, torch.optim.LBFGS)
        names = parameter.weight.names if parameter.weight else []
        weights = [self._saved.tensor(f"{parent}/{short}" if parent else short) for parent, short in names]
        return any(weight and weight.shape == tensor.shape for weight in weights)

    def _dtype(self, stepped: Held, tensor: TensorInfo) -> torch.dtype:
        """torch's own optimizers need state in the parameter's dtype, but it is rounded only on request."""
        follows = self._wants.cast or tensor.dtype.bits <= stepped.dtype.bits
        return (
            stepped.tensor.dtype
            if follows and self._stock and tensor.dtype.floating
            else tensor.dtype.to_torch()
        )


def _new_whole(stepped: Held, settings: Mapping[str, Any], key: str, tensor: TensorInfo) -> torch.Tensor:
    """A tensor of state that is not divided. torch keeps these two on the CPU, unless a kernel reads them."""
    on_cpu = key in ("step", "mu_product") and not (settings.get("capturable") or settings.get("fused"))
    device = "cpu" if on_cpu else stepped.tensor.device
    local = torch.empty(tensor.shape, dtype=tensor.dtype.to_torch(), device=device)
    replicated = [(None, None, None)] * len(getattr(stepped.original, "placements", ()))
    return local_state.on_mesh(stepped, local, tensor.shape, replicated if tensor.shape else None)


def _set_settings(target: dict[str, Any], saved: Mapping[str, Any], claim: Claim) -> None:
    for key, value in saved.items():
        if key in _KERNEL_SETTINGS and key in target:
            continue
        current: Any = target.get(key)
        if isinstance(current, torch.Tensor) and type(value) is float:
            value = torch.full_like(current, value)
        # Groups may share one tensor as their rate. They go on doing so only if their rates are equal.
        target[key] = poured(value, current, claim)


def _set_state(view: OptimizerView, key: torch.Tensor, state: dict[str, Any]) -> None:
    if state:
        view.state[key] = state
    else:
        view.state.pop(key, None)


def _set_extra(view: OptimizerView, extra: Mapping[str, Any]) -> None:
    if "state_dict" in extra:
        _load_keeping_containers(view.optimizer, {**view.optimizer.state_dict(), **extra["state_dict"]})
    view.state.update(extra.get("state", {}))


def _load_keeping_containers(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """torch makes a new `state` and `param_groups`, which would part a wrapper from the optimizer inside."""
    shared = [
        (owner, key, vars(owner)[key])
        for owner in (optimizer, *inner_optimizers(optimizer).values())
        for key in ("state", "param_groups")
        if vars(owner).get(key) is getattr(optimizer, key)
    ]
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(state_dict)
    for owner, key, container in shared:
        vars(owner)[key] = container
    optimizer.param_groups[:] = groups  # the settings go into the old dicts
