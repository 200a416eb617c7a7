"""Builds an optimizer's state from a checkpoint, with no dummy step and no cast behind the caller's back."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from shardfmt.format.catalogue import PerRankValue, TensorInfo
from shardfmt.format.groups import PerGroup
from shardfmt.format.names import escape, unescape
from shardfmt.format.optimizers import GROUPS, MASTER, STATE
from shardfmt.layout.layout import whole_layout
from shardfmt.layout.mesh import describe_axes
from shardfmt.training import local_state
from shardfmt.training.group_values import SavedNames, group_value
from shardfmt.training.held import Held, local_tensor, stored_dtype
from shardfmt.training.optimizers import EXTRA, LOCAL_STATE, Group, OptimizerView, Parameter, settings_of
from shardfmt.training.per_rank import Position, own_item, poured
from shardfmt.training.wants import ABSENT, Wants

# These choose a kernel for the hardware at hand, so they stay as the trainer set them.
_KERNEL_SETTINGS = {"foreach", "fused", "capturable", "differentiable"}
# These tell the algorithms of torch.optim apart.
_SIGNATURE_SETTINGS = {"betas", "dampening", "alpha", "rho", "lr_decay", "beta2_decay", "etas", "ns_steps"}


def bind_optimizer(wants: Wants, name: str, view: OptimizerView, position: Position) -> None:
    _OptimizerBinder(wants, name, view).bind(position)


class _OptimizerBinder:
    def __init__(self, wants: Wants, name: str, view: OptimizerView) -> None:
        self._wants, self._saved, self._name, self._view = wants, wants.saved, name, view
        self._names = SavedNames(wants, view)
        self._stock = type(view.optimizer).__module__.startswith("torch.optim")
        self._weights = {id(fill.held.original): fill.tensor for fill in wants.fills}

    def bind(self, position: Position) -> None:
        self._bind_extra()
        settings = self._saved_settings()
        local = self._saved_local_state(position)
        known = (
            settings if settings is not None else dict.fromkeys(self._saved.children(f"{self._name}/{STATE}"))
        )
        for group in self._view.groups:
            if settings is not None:
                self._bind_settings(group, settings)
            for parameter in group.parameters:
                names = self._names.of(parameter, known)
                if not names and settings is not None and self._wants.selected(self._prefix(parameter.name)):
                    self._wants.missing(self._prefix(parameter.name))
                if parameter.stepped is not None:
                    self._bind_master(parameter, names)
                    if names:
                        self._bind_state(parameter, parameter.stepped, group, names, local.get(names[0]))

    def _prefix(self, saved_name: str) -> str:
        return f"{self._name}/{STATE}/{self._positions.get(saved_name, saved_name)}"

    def _saved_settings(self) -> dict[str, Any] | None:
        """By saved parameter name. torch's own form, by name or by position, is accepted too."""
        name = f"{self._name}/{GROUPS}"
        self._positions: dict[str, int] = {}
        saved = self._wants.whole(name)
        if saved is ABSENT:
            if not any(self._saved.leaves(name)) and self._wants.selected(name):
                self._wants.missing(name)
            return None
        if isinstance(saved, list) and all(
            isinstance(g, dict) and isinstance(g.get("params"), list) for g in saved
        ):
            saved = PerGroup(
                [(settings_of(group), self._listed(saved, index)) for index, group in enumerate(saved)]
            )
        if not isinstance(saved, PerGroup) or not all(isinstance(value, dict) for value, _ in saved.groups):
            self._wants.problem(name, "the state has an optimizer here, but the checkpoint does not")
            return None
        return saved.by_parameter()

    def _listed(self, groups: list[dict[str, Any]], index: int) -> list[str]:
        members = groups[index]["params"]
        if not all(isinstance(member, int) for member in members):
            return [escape(str(member)) for member in members]
        if len(given := groups[index].get("param_names") or ()) == len(members):
            names = [str(name) for name in given]
        elif [len(group["params"]) for group in groups] == [
            len(group.parameters) for group in self._view.groups
        ]:
            names = self._view.groups[index].names
        else:
            self._wants.problem(self._name, "saved by position, with groups of other sizes than it has now")
            return []
        self._positions.update(zip(names, members, strict=True))
        return names

    def _bind_settings(self, group: Group, settings: dict[str, Any]) -> None:
        name = f"{self._name}/{GROUPS}"
        saved, current = (
            group_value(self._wants, name, group, settings, self._names),
            settings_of(group.settings[0]),
        )
        if saved is ABSENT:
            return
        theirs, ours = _SIGNATURE_SETTINGS & saved.keys(), _SIGNATURE_SETTINGS & current.keys()
        if theirs and ours and not theirs & ours:
            kinds = f"has {', '.join(sorted(theirs))} where this one has {', '.join(sorted(ours))}"
            self._wants.problem(self._name, f"saved by another kind of optimizer, which {kinds}")
        self._wants.notes["defaults"] += [f"{name}/{key}" for key in current if key not in saved]
        for target in group.settings:
            self._wants.actions.append(partial(_set_settings, target, saved))

    def _saved_local_state(self, position: Position) -> Mapping[str, Any]:
        name = f"{self._name}/{LOCAL_STATE}"
        saved = self._saved.value(name)
        if not isinstance(saved, PerRankValue) or not self._wants.selected(name):
            return {}
        self._saved.use(name)
        needed, item = own_item(saved, name, None, position)
        if needed is not None:
            self._refuse_reshard(
                name, f"only on ({describe_axes(saved.axes)}), not on ({describe_axes(needed)})"
            )
        local = {} if item is None else self._wants.source.decode(item, name)
        if not isinstance(local, dict):
            raise self._wants.malformed(name)
        return local

    def _refuse_reshard(self, name: str, how: str) -> None:
        self._wants.problem(
            name,
            f"this state is not one value per element of its parameter, so it loads {how}. Resume on the mesh "
            "that saved it, or leave the optimizer out",
        )

    def _bind_extra(self) -> None:
        extra = self._wants.whole(f"{self._name}/{EXTRA}")
        if extra is not ABSENT:
            self._wants.actions.append(partial(_set_extra, self._view, extra))

    def _bind_master(self, parameter: Parameter, names: list[str]) -> None:
        """A stale master would overwrite the loaded weight at the next step, so it follows the weight."""
        stored = [full for name in names if self._saved.tensor(full := f"{self._prefix(name)}/{MASTER}")]
        weight = self._weights.get(id(parameter.weight.held.original)) if parameter.weight else None
        own = f"{self._name}/{STATE}/{parameter.name}/{MASTER}"
        if parameter.master is None:
            if stored and not self._keeps_own_master(parameter):
                self._drop_master(stored, weight)
        elif stored and self._wants.selected(stored[0]):
            self._wants.tensor(stored, parameter.master)
        elif weight is not None:
            self._wants.notes["defaults"].append(own)
            self._wants.fill(own, weight, parameter.master, exact=False)
        elif self._wants.selected(own):
            self._wants.missing(own)

    def _keeps_own_master(self, parameter: Parameter) -> bool:
        """An optimizer of a custom class may have a state key of that name, which it would miss."""
        return (
            not self._stock
            and parameter.master is None
            and isinstance(self._view.optimizer, torch.optim.Optimizer)
        )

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

    def _bind_state(
        self, parameter: Parameter, stepped: Held, group: Group, names: list[str], local: Any
    ) -> None:
        prefixes = [self._prefix(name) for name in names]
        current = self._view.state.get(stepped.original, {})
        state = {
            key: item
            for key, item in current.items()
            if not self._saved.wanted(f"{prefixes[0]}/{escape(str(key))}")
        }
        for part in self._saved.children(prefixes[0]):
            key, full = unescape(part), [f"{prefix}/{part}" for prefix in prefixes]
            if (key == MASTER and not self._keeps_own_master(parameter)) or not self._wants.selected(full[0]):
                continue
            tensor = self._saved.tensor(full[0])
            item = (
                self._plain(key, full) if tensor is None else self._tensor(stepped, group, key, tensor, full)
            )
            if item is not ABSENT:
                state[key] = item
        if local is not None and local_state.fits(stepped, local):
            state.update(local_state.unpack(stepped, local))
        elif local is not None:
            self._refuse_reshard(prefixes[0], "only into the shard that saved it")
        self._wants.actions.append(partial(_set_state, self._view, stepped.original, state))

    def _plain(self, key: str, names: list[str]) -> Any:
        self._saved.used.update(
            self._saved.identity(leaf) for name in names for leaf in self._saved.leaves(name)
        )
        value = self._wants.whole(names[0])
        counter = self._stock and key == "step" and type(value) in (int, float)
        return torch.tensor(float(value), dtype=torch.float32, device="cpu") if counter else value

    def _tensor(self, stepped: Held, group: Group, key: str, tensor: TensorInfo, names: list[str]) -> Any:
        """The tensor to fill: the one that the optimizer has, if it is of the right form, or a new one."""
        existing = self._view.state.get(stepped.original, {}).get(key)
        elementwise = key != "step" and tensor.shape == stepped.layout.unsharded_shape
        layout = stepped.layout if elementwise else whole_layout(tensor.shape)
        if not elementwise and tensor.shape and key != "step" and stepped.split:
            self._saved.use(names[0])
            self._refuse_reshard(names[0], "only where that parameter is whole")
            return ABSENT
        if isinstance(existing, torch.Tensor) and local_tensor(existing).shape == layout.shape:
            target = existing
        elif elementwise:
            # torch's own optimizers cannot step with state in another dtype than the parameter's.
            follow = self._wants.cast and self._stock and tensor.dtype.floating
            target = torch.empty_like(stepped.original, dtype=None if follow else tensor.dtype.to_torch())
        else:
            settings = group.settings[0]
            beside = (
                tensor.shape or settings.get("capturable") or settings.get("fused") or key in ("eta", "mu")
            )
            target = torch.empty(
                tensor.shape, dtype=tensor.dtype.to_torch(), device=stepped.tensor.device if beside else "cpu"
            )
            whole = [(None, None, None)] * len(getattr(stepped.original, "placements", ()))
            target = local_state.on_mesh(stepped, target, tensor.shape, whole if tensor.shape else None)
        local = local_tensor(target)
        self._wants.tensor(names, Held(local, layout, stored_dtype(local.dtype), target))
        return target


def _set_settings(target: dict[str, Any], saved: Mapping[str, Any]) -> None:
    for key, value in saved.items():
        if key not in _KERNEL_SETTINGS or key not in target:
            current = target.get(key)
            if isinstance(current, torch.Tensor) and type(value) is float:
                current.fill_(value)
            else:
                target[key] = (
                    poured(value, current) if isinstance(current, torch.Tensor) else copy.deepcopy(value)
                )


def _set_state(view: OptimizerView, key: torch.Tensor, state: dict[str, Any]) -> None:
    if state:
        view.state[key] = state
    else:
        view.state.pop(key, None)


def _set_extra(view: OptimizerView, extra: Mapping[str, Any]) -> None:
    if "state_dict" in extra:
        groups = list(view.optimizer.param_groups)
        view.optimizer.load_state_dict({**view.optimizer.state_dict(), **extra["state_dict"]})
        view.optimizer.param_groups[:] = groups  # it made new dicts, and the settings go into the old ones
    view.state.update(extra.get("state", {}))
