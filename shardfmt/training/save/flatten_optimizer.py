"""Stores an optimizer's state dict by the names of its parameters, with their layouts."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.errors import UsageError
from shardfmt.format.optimizers import GROUPS, LOCAL_STATE, MASTER, MASTER_IN_STATE, STATE
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.state_notes import Note
from shardfmt.training.adapters.dtensor import is_partial
from shardfmt.training.save.entries import Entries
from shardfmt.training.save.reconcile import Doubts
from shardfmt.training.state import unshardable
from shardfmt.training.state.composite import composite_node
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.local_shard import LocalShard, is_dense
from shardfmt.training.state.optimizers import OptimizerView, Parameter
from shardfmt.training.state.stale_copies import unchanged_since_load
from shardfmt.training.state.tensor_forms import add_mesh, form_of, tensors_within
from shardfmt.training.state.tree import StateTree
from shardfmt.training.state.value_sizes import check_keys


def add_optimizer(tree: StateTree, entries: Entries, doubts: Doubts, name: str, view: OptimizerView) -> None:
    """Add the settings and the state of every parameter. See spec/conventions.md for their names."""
    entries.add_value(f"{name}/{GROUPS}", _groups(view))
    _note_module(tree, entries, name, view)
    before = len(entries)
    local: dict[str, Any] = {}
    master_in_state = False
    for position, parameter in enumerate(view.parameters):
        if parameter.stepped is None:
            continue
        prefix, state = f"{name}/{STATE}/{parameter.name}", view.state_of(parameter)
        flattener = _StateFlattener(tree, entries, view, parameter, parameter.stepped)
        if isinstance(state, Mapping):
            bound = flattener.add_state(prefix, state, doubts)
            local[parameter.name] = unshardable.pack(parameter.stepped, bound) if bound else None
            master_in_state = master_in_state or MASTER in state
            if not state and not view.is_stock and parameter.tensor.requires_grad:
                entries.note(prefix, Note(stateless_at=position))
        else:
            flattener.add_item(prefix, None, state, in_list=False)
        if parameter.master is not None:
            parameter.master.stepped = True
            entries.add_tensor(f"{prefix}/{MASTER}", parameter.master)
    if view.by_position and len(entries) > before:
        entries.containers.append((f"{name}/{STATE}", "int_keys"))
    if any(local.values()):
        device = next(each.stepped.tensor.device.type for each in view.parameters if each.stepped)
        entries.add_value(f"{name}/{LOCAL_STATE}", local, "per_rank", usual_device=device)
    if master_in_state:
        entries.add_value(f"{name}/{MASTER_IN_STATE}", True)


def _groups(view: OptimizerView) -> PerGroup | list[dict[str, Any]]:
    groups = [(view.settings(index), group.names) for index, group in enumerate(view.groups)]
    if view.by_position:
        return [{**settings, "params": list(map(int, names))} for settings, names in groups]
    return PerGroup(groups)


def _note_module(tree: StateTree, entries: Entries, name: str, view: OptimizerView) -> None:
    """Say which module the optimizer steps, if another has a weight of the same name."""
    for parameter in view.parameters[:1]:
        if parameter.weight and len(tree.weights.modules_with(parameter.name)) > 1:
            entries.note(name, Note(module=parameter.weight.names[0][0]))


class _StateFlattener:
    """Adds the state of one parameter."""

    def __init__(
        self,
        tree: StateTree,
        entries: Entries,
        view: OptimizerView,
        parameter: Parameter,
        stepped: LocalShard,
    ) -> None:
        self._tree, self._entries, self._view = tree, entries, view
        self._parameter, self._stepped = parameter, stepped

    def add_state(self, prefix: str, state: Mapping[Any, Any], doubts: Doubts) -> dict[Any, Any]:
        """Returns the items that make sense only for this rank's shard, which are not added."""
        if MASTER in state and self._parameter.master:
            raise UsageError(f"{prefix} has the key {MASTER!r}, which is taken by the master")
        has_text_keys = all(type(key) is str for key in state)
        if not has_text_keys:
            check_keys(prefix, state)
        live = self._view.live_state_of(self._parameter)
        unchanged = (
            []
            if self._view.is_stock
            else unchanged_since_load(self._view.optimizer, self._parameter.name, live)
        )
        bound = {}
        for key, item in state.items():
            if not self._can_be_resharded(key, item, in_list=False):
                bound[key] = item
                continue
            name = child_name(prefix, key)
            if key in unchanged:
                doubts.stale.append(name)
            with self._entries.droppable() if key in unchanged else nullcontext():
                self.add_item(name, key, item, in_list=False)
            held = live.get(key)
            if isinstance(item, torch.Tensor) and isinstance(held, torch.Tensor) and held.dtype != item.dtype:
                self._entries.note(name, Note(converted=True))
        if not has_text_keys and len(bound) < len(state):
            self._entries.add_container(prefix, state)
        return bound

    def _is_elementwise(self, key: object, tensor: torch.Tensor, in_list: bool) -> bool:
        # A list usually has one factor for each dimension, which has the shard's shape only by chance.
        if in_list and self._stepped.split and not torch_compat.is_dtensor(tensor):
            return False
        return self._parameter.is_elementwise(key, tensor)

    def _can_be_resharded(self, key: object, item: Any, in_list: bool) -> bool:
        if isinstance(item, torch.Tensor):
            if self._is_elementwise(key, item, in_list):
                return True
            if torch_compat.is_dtensor(item):
                return not is_partial(item)
            return not self._stepped.split or key == "step" or not item.ndim
        if type(item) is dict:
            return all(self._can_be_resharded(inner, each, in_list) for inner, each in item.items())
        if type(item) in (list, tuple):
            return all(self._can_be_resharded(key, each, True) for each in item)
        return not self._stepped.split or not any(tensor.ndim for _, tensor in tensors_within(item, ""))

    def add_item(self, name: str, key: object, item: Any, in_list: bool) -> None:
        if isinstance(item, torch.Tensor):
            self._add_tensor(name, key, item, in_list)
        elif type(item) not in (dict, list, tuple) or not unshardable.holds_tensors(item):
            self._entries.add_value(name, item, usual_device=self._stepped.tensor.device.type)
        elif type(item) is dict:
            check_keys(name, item)
            for inner, each in item.items():
                self.add_item(child_name(name, inner), inner, each, in_list)
            self._entries.add_container(name, item)
        else:
            for index, each in enumerate(item):
                self.add_item(f"{name}/{index}", key, each, in_list=True)
            self._entries.add_container(name, item)

    def _add_tensor(self, name: str, key: object, tensor: torch.Tensor, in_list: bool) -> None:
        elementwise = self._is_elementwise(key, tensor, in_list)
        if elementwise:
            try:
                shard = self._stepped.follower(tensor)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
        else:
            shard = self._tree.resolver.resolve(tensor, name)
            shard.stepped = True
        if is_dense(shard.tensor):
            self._entries.add_tensor(name, shard)
        else:
            self._entries.add_composite(name, composite_node(shard, name, may_be_split_later=True))
        if not self._view.is_stock or (not elementwise and tensor.ndim):
            self._entries.note(name, self._describe(key, shard, elementwise))
        elif not elementwise and type(tensor) is not torch.Tensor:
            self._entries.note(name, add_mesh(Note(), tensor))

    def _describe(self, key: object, shard: LocalShard, elementwise: bool) -> Note:
        """How a tensor differs from what a load would make without a note."""
        stepped = self._stepped.tensor
        usual_device = "cpu" if key == "step" else stepped.device.type
        usual_strides = stepped.stride() if elementwise and is_dense(stepped) else None
        note = form_of(shard.tensor, usual_device, usual_strides)
        is_dtensor = torch_compat.is_dtensor(shard.original)
        if not is_dtensor:
            note.local = torch_compat.is_dtensor(self._stepped.original) and shard.tensor.ndim > 0
        elif not elementwise:
            add_mesh(note, shard.original)
        return note
