"""Builds the state dict for an optimizer's `load_state_dict`, with no dummy step and no unasked cast."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from shardfmt.errors import MismatchError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import GROUPS, MASTER, STATE
from shardfmt.layout import Shape
from shardfmt.training.load.match_composite import CompositeLoader
from shardfmt.training.load.new_objects import ABSENT, SavedObjects, constant
from shardfmt.training.load.param_groups import SavedParameterNames, group_values, is_regrouped, saved_members
from shardfmt.training.load.parameter_state import ParameterStateReader
from shardfmt.training.load.plan import Build
from shardfmt.training.load.saved_optimizer import SavedOptimizer
from shardfmt.training.load.views import fill_new_rows
from shardfmt.training.state import unshardable
from shardfmt.training.state.in_place import copy_into
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.local_shard import LocalShard
from shardfmt.training.state.optimizers import (
    KERNEL_SETTINGS,
    OptimizerView,
    Parameter,
    ParameterGroup,
    settings_of,
)
from shardfmt.training.state.per_rank import Position
from shardfmt.training.state.stale_copies import remember_loaded

# These tell the algorithms of torch.optim apart.
_SIGNATURE_SETTINGS = {"betas", "dampening", "alpha", "rho", "lr_decay", "beta2_decay", "etas", "ns_steps"}


@dataclass
class Handover:
    """What the optimizers and parameters within one object need around the call of its `load_state_dict`."""

    exact: dict[int, Any] = field(default_factory=dict)
    """By their ids, the items of state that torch must not cast."""
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    suspicions: list[str] = field(default_factory=list)
    """Mismatches that the object may resolve, and that explain its failure if it does not."""
    resized: dict[str, Shape] = field(default_factory=dict)
    """The saved shapes of the parameters that the object has to resize."""


class OptimizerMatcher:
    """Matches one live optimizer with what was saved under its name."""

    def __init__(
        self,
        objects: SavedObjects,
        composites: CompositeLoader,
        name: str,
        view: OptimizerView,
        position: Position,
    ) -> None:
        self._objects, self._composites = objects, composites
        self._plan, self._saved = objects.plan, objects.saved
        self._name, self._view, self._position = name, view, position
        self._old = SavedOptimizer(objects, name, view, position)
        self._names = SavedParameterNames(self._plan, view)
        self._master_in_state = self._old.master_in_state and not view.is_stock
        self._converted: set[tuple[Parameter, Any]] = set()
        self._other_kind: tuple[str, set[str]] | None = None  # the problem, and the settings that show it
        self.is_regrouped = False
        """Whether its groups are no longer those that were saved."""
        self.stray_parameters: list[str] = []
        """Saved members of its groups that it lacks, and that have no state which would show as unused."""

    def match(self, extra: Build, handover: Handover) -> Build:
        """Plan the load. `extra` gives the keys of the state dict that belong to no parameter."""
        groups = self._match_groups()
        states: dict[Parameter, Build] = {}
        place = 0
        for group in self._view.groups:
            for parameter in group.parameters:
                if (state := self._match_parameter(parameter, group, place)) is not None:
                    states[parameter] = state
                place += 1
        before = [dict(group.live) for group in self._view.groups]
        if self._other_kind is not None:
            handover.suspicions.append(f"{self._name}: {self._other_kind[0]}")
            handover.afterwards.append(partial(self._check_replaced, *self._other_kind))
        handover.afterwards.append(partial(self._finish_groups, before))
        if self._position.ranks > 1 and not self._view.is_stock:
            handover.afterwards.append(self._remember_state)
        return partial(self._state_dict, groups, states, extra, handover)

    def _state_dict(
        self, groups: list[dict[str, Any]], states: dict[Parameter, Build], extra: Build, handover: Handover
    ) -> dict[str, Any]:
        more, state = extra(), {}
        for parameter, build in states.items():
            items = build()
            if not isinstance(items, Mapping):
                handover.exact[id(items)] = state[parameter.index] = items
            elif self._view.is_unaltered and items and "step" not in items:
                # The `__setstate__` of most of torch's optimizers fails on state without a step.
                handover.afterwards.append(partial(self._set_state, parameter, items))
            elif items:
                state[parameter.index] = items
                exact = [item for key, item in items.items() if (parameter, key) not in self._converted]
                handover.exact.update(zip(map(id, exact), exact, strict=True))
        return {STATE: {**state, **more.get(STATE, {})}, GROUPS: groups, **more.get("state_dict", {})}

    def _check_replaced(self, problem: str, foreign_settings: set[str]) -> None:
        """The state of another kind of optimizer must not have gone into this one."""
        if any(foreign_settings & group.keys() for group in self._view.optimizer.param_groups):
            raise MismatchError(f"{self._name}: {problem}. Its holder took it, so the state is partly loaded")

    def _set_state(self, parameter: Parameter, items: Mapping[Any, Any]) -> None:
        self._view.optimizer.state[parameter.tensor] = items

    def _remember_state(self) -> None:
        for parameter in self._view.parameters:
            remember_loaded(self._view.optimizer, parameter.name, self._view.live_state_of(parameter))

    def _match_groups(self) -> list[dict[str, Any]]:
        """The `param_groups` of the state dict: today's groups, with the saved settings."""
        name, saved = f"{self._name}/{GROUPS}", self._old.groups
        groups = [dict(group) for group in self._view.state_dict[GROUPS]]
        if saved is None:
            return groups
        members = saved_members(self._view, self._names, saved)
        self.is_regrouped = is_regrouped(saved, members)
        known = saved.by_parameter()
        matched = {old for parameter in self._view.parameters for old in self._names.of(parameter, known)}
        absent = [old for old in known if old not in matched]
        self.stray_parameters = [old for old in absent if not self._saved.has(self._old.prefix(old))]
        for index, settings in enumerate(group_values(self._plan, name, saved, members)):
            if settings is not ABSENT:
                loaded = self._match_settings(name, settings, index)
                kept = groups[index] if self._other_kind is None else {"params": groups[index]["params"]}
                groups[index] = {**kept, **loaded}
            elif not members[index]:
                self._plan.findings.defaults.append(f"{name}/{index}")
        empty = [index for index, (_, names) in enumerate(saved.groups) if not names]
        self._plan.findings.unused += [f"{name}/{index}" for index in empty[members.count([]) :]]
        return groups

    def _match_settings(self, name: str, saved: dict[str, Any], index: int) -> dict[str, Any]:
        group, current = self._view.groups[index], self._view.settings(index)
        theirs, ours = _SIGNATURE_SETTINGS & saved.keys(), _SIGNATURE_SETTINGS & current.keys()
        if theirs and ours and not theirs & ours:
            kinds = f"has {', '.join(sorted(theirs))} where this one has {', '.join(sorted(ours))}"
            text = f"saved by another kind of optimizer, which {kinds}"
            if self._view.is_held:  # its holder may switch to that kind as it loads
                self._other_kind = (text, theirs)
                return saved
            self._plan.problem(self._name, text)
        self._plan.findings.defaults += [child_name(name, key) for key in current if key not in saved]
        kernel = {key: current[key] for key in KERNEL_SETTINGS & current.keys()}
        other_kernel = any(bool(saved.get(key)) != bool(value) for key, value in kernel.items())
        settings = self._objects.in_live_types(name, saved, current, report_keys=False)
        stepped = next((each.stepped for each in group.parameters if each.stepped), None)
        for key, value in settings.items():
            value = _as_live_setting(value, group.live.get(key), other_kernel)
            if isinstance(value, torch.Tensor) and stepped and (value.ndim or kernel.get("capturable")):
                value = value.to(stepped.tensor.device)
            settings[key] = value
        self._plan.check_casts(name, settings, group.live)
        return {**settings, **kernel}

    def _finish_groups(self, before: list[dict[str, Any]]) -> None:
        """Put the settings into the tensors that held them, which a captured CUDA graph goes on reading."""
        groups = zip(self._view.optimizer.param_groups, before, self._view.groups, strict=False)
        for now, old, group in groups:
            # Groups may share one tensor as their rate. They go on doing so only if their rates are equal.
            now.update(copy_into(settings_of(now), old, self._plan.reserve))
            if group.mirror is not None:
                group.mirror.update(settings_of(now))

    def _match_parameter(self, parameter: Parameter, group: ParameterGroup, place: int) -> Build | None:
        """A parameter's new state, or None where another rank steps it."""
        names = self._names.of(parameter, self._old.parameters)
        prefixes, own = list(map(self._old.prefix, names)), f"{self._name}/{STATE}/{parameter.name}"
        if not names and self._old.groups is not None and self._plan.selected(own):
            self._plan.missing(own)
        if (stepped := parameter.stepped) is None:
            return None
        self._match_master(parameter, stepped, prefixes, f"{own}/{MASTER}")
        current = self._view.state_of(parameter)
        if not names:
            return constant(current)
        if self._was_another_ranks(prefixes[0], place):
            return constant({})

        reader = ParameterStateReader(
            self._objects, self._composites, self._old, self._view, group, parameter, stepped, prefixes
        )
        if self._saved.value(prefixes[0]) is not None:
            self._objects.open_value(prefixes[0])
        if prefixes[0] in self._saved.stored or self._objects.is_composite(prefixes[0]):  # it is no dict
            return self._objects.read(prefixes[0], reader) or constant(current)
        builds = self._match_items(parameter, prefixes[0], reader)
        if (local := self._old.local_state(names[0])) is not None:
            if unshardable.fits(stepped, local):
                builds.update(
                    {key: constant(item) for key, item in unshardable.unpack(stepped, local).items()}
                )
            else:
                self._old.refuse_reshard(prefixes[0], "into the shard that saved it")
        return lambda: {key: build() for key, build in builds.items()}

    def _match_items(
        self, parameter: Parameter, prefix: str, reader: ParameterStateReader
    ) -> dict[Any, Build]:
        """The items that were saved, and those of the current state that a filter protects."""
        builds, current = {}, self._view.state_of(parameter)
        for key, item in current.items() if isinstance(current, Mapping) else ():
            if not self._saved.wanted(child_name(prefix, key)):
                builds[key] = constant(item)
        for part, key in self._objects.keys(prefix).items():
            name = f"{prefix}/{part}"
            is_wrappers_master = key == MASTER and (parameter.master or not self._master_in_state)
            if not is_wrappers_master and (build := self._objects.read(name, reader)) is not None:
                builds[key] = build
                if self._saved.note(name).converted:
                    self._converted.add((parameter, key))
        return builds

    def _was_another_ranks(self, prefix: str, place: int) -> bool:
        """Whether this very rank had the parameter at this place without state, as in distributed Muon."""
        notes, saved_mesh = self._saved.notes, self._saved.catalogue.mesh
        if not notes or not notes.same_ranks or self._view.is_stock:
            return False
        same_mesh = not saved_mesh or not self._position.mesh or saved_mesh == self._position.mesh
        return same_mesh and notes.own(self._saved.stored_name(prefix)).stateless_at == place

    def _match_master(self, parameter: Parameter, stepped: LocalShard, prefixes: list[str], own: str) -> None:
        """A stale master or copy would overwrite the loaded weight at the next step, so it follows it."""
        stored = [name for prefix in prefixes if self._saved.tensor(name := f"{prefix}/{MASTER}")]
        weight = self._plan.loaded_from.get(id(parameter.weight.tensor)) if parameter.weight else None
        master = parameter.master
        if weight and (master is None or master.original is not stepped.original) and parameter.is_copy:
            self._fill_copy(own, weight, stepped, parameter, exact=False)
        if master is None:
            if stored and not self._master_in_state:
                self._drop_master(stored, weight)
        elif stored and self._plan.selected(stored[0]):
            for name in stored:
                self._saved.use(name)
                self._fill_copy(name, self._saved.tensor(name), master, parameter, exact=True)
        elif weight is not None:
            self._plan.findings.defaults.append(own)
            self._fill_copy(own, weight, master, parameter, exact=False)
        elif self._plan.selected(own):
            self._plan.missing(own)

    def _fill_copy(
        self, name: str, tensor: TensorInfo | None, copy: LocalShard, parameter: Parameter, exact: bool
    ) -> None:
        """Fill a copy of a weight. Rows that the checkpoint lacks follow the weight."""
        weight = parameter.weight
        if tensor is None:
            return
        resizable = self._plan.is_resizable(name, weight.tensor if weight else None)
        self._plan.fill(name, tensor, copy, exact=exact, resizable=resizable)
        if weight and weight.shard and resizable and tensor.shape[:1] < copy.layout.unsharded_shape[:1]:
            self._plan.copies.append(partial(fill_new_rows, copy, tensor.shape[0], weight.shard))

    def _drop_master(self, stored: list[str], weight: TensorInfo | None) -> None:
        for name in stored:
            self._saved.use(name)
        self._plan.findings.unused.append(stored[0])
        master = self._saved.tensor(stored[0])
        if master and weight and master.dtype.bits > weight.dtype.bits:
            self._plan.findings.warnings.append(
                f"{self._name} keeps no master weights, so training goes on from the {weight.dtype} weights, "
                f"and the saved {master.dtype} masters are not used"
            )


def _as_live_setting(saved: Any, live: Any, other_kernel: bool) -> Any:
    """A rate as a tensor where the optimizer has one, and as a number where its kernel may need one."""
    if type(saved) is tuple and type(live) is tuple and len(saved) == len(live):
        return tuple(
            [_as_live_setting(each, now, other_kernel) for each, now in zip(saved, live, strict=True)]
        )
    if isinstance(live, torch.Tensor) and type(saved) is float:
        return torch.full_like(live, saved)
    if other_kernel and type(live) is float and isinstance(saved, torch.Tensor) and saved.numel() == 1:
        return float(saved)
    return saved
