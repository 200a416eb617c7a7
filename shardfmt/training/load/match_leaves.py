"""Matches single tensors and values: in place where they fit, and else as new objects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.training_metadata import TrainingMetadata
from shardfmt.layout import Shape
from shardfmt.training.load.homes import home_like
from shardfmt.training.load.match_composite import CompositeLoader
from shardfmt.training.load.match_module import adopt_shape
from shardfmt.training.load.nesting import Nesting
from shardfmt.training.load.new_objects import ABSENT, SavedObjects, constant, without_per_group
from shardfmt.training.load.plan import Build
from shardfmt.training.state.in_place import copy_into, is_placeholder
from shardfmt.training.state.live_types import update_in_place
from shardfmt.training.state.local_shard import PLAIN_TYPES, LocalShard
from shardfmt.training.state.nodes import ArrayNode, BranchNode, Node, ValueNode
from shardfmt.training.state.optimizer_protocol import optimizer_form
from shardfmt.training.state.tensor_forms import PARAMETER, has_strides
from shardfmt.training.state.tree import StateTree


class LeafMatcher:
    """Plans the load of the leaves of one state."""

    def __init__(self, tree: StateTree, objects: SavedObjects, composites: CompositeLoader) -> None:
        self._tree, self._objects, self._composites = tree, objects, composites
        self._plan, self._saved = objects.plan, objects.saved
        # By the id of a new tensor, which several names may share.
        self._parameters: dict[int, torch.nn.Parameter] = {}

    def tensor(self, shard: LocalShard, name: str, within: Nesting) -> Build | None:
        if not self._plan.selected(name):
            return None
        if (shape := self._resized_shape(shard, name, within)) is not None:
            mismatch = f"{name}: saved with the shape {shape}, but wanted as {shard.layout.unsharded_shape}"
            within.handover.suspicions.append(mismatch)
            within.handover.resized[name] = shape
            adopt_shape(shard, shape)
            return self.read_new(name, shard.tensor.device, within)
        if within.takes_saved_form and self._needs_new_tensor(shard, name, within):
            if self._objects.is_composite(name) and shard.split:
                return self._composites.build(name, home_like(shard))
            return self.read_new(name, shard.tensor.device, within)
        self._plan.tensor([name] if shard.tied_to is None else [name, shard.tied_to], shard)
        return None

    def _resized_shape(self, shard: LocalShard, name: str, within: Nesting) -> Shape | None:
        """The saved shape of a parameter that only its object can resize, as a cloud of points that grows."""
        if within.owner is None or within.in_optimizer or (tensor := self._saved.tensor(name)) is None:
            return None
        if tensor.shape == shard.layout.unsharded_shape or self._plan.may_resize(name, tensor.shape, shard):
            return None
        if (
            type(shard.original) not in PLAIN_TYPES
            or shard.split
            or self._tree.weights.is_module_memory(shard)
        ):
            return None
        is_parameter = isinstance(shard.original, torch.nn.Parameter) or self._tree.objects.is_stepped(shard)
        return tensor.shape if is_parameter else None

    def is_replaceable(self, shard: LocalShard, within: Nesting) -> bool:
        is_parameter = isinstance(
            shard.original, torch.nn.Parameter
        ) or self._tree.weights.is_parameter_memory(shard)
        return within.takes_saved_form and not is_parameter

    def _needs_new_tensor(self, shard: LocalShard, name: str, within: Nesting) -> bool:
        """Whether what was saved does not fit the live tensor, as after `low = high = torch.zeros(0)`."""
        if (tensor := self._saved.tensor(name)) is None:
            return self._saved.has(name) and self.is_replaceable(shard, within)
        is_plain = type(shard.original) is torch.Tensor and not shard.split
        twin = self._plan.twin(name, shard)
        if twin is not None and twin.tensor is not tensor:
            is_tied_weight = self._tree.weights.is_module_memory(shard) and twin.name.startswith(
                f"{within.owner}/"
            )
            return not is_tied_weight and (is_plain or torch_compat.is_dtensor(shard.original))
        if not is_plain or not self.is_replaceable(shard, within):
            return False
        if tensor.shape != shard.layout.shape and self._plan.may_resize(name, tensor.shape, shard):
            return False
        if is_placeholder(shard.tensor, tensor.shape, tensor.dtype.floating):
            return True
        if within.owner is None or within.in_optimizer or self._tree.weights.is_module_memory(shard):
            return False
        note = self._saved.note(name)
        if note.types == [PARAMETER] and not shard.tensor.requires_grad:
            return True
        other_dtype = tensor.dtype is not shard.dtype and not self._plan.options.cast
        other_device = self._objects.homes.device(note.device, shard.tensor.device) != shard.tensor.device
        return other_dtype or other_device or not has_strides(shard.tensor, note.strides)

    def lazy(self, shard: LocalShard, name: str) -> Build | None:
        if (tensor := self._saved.tensor(name)) is None:
            self._plan.missing(name)
            return None
        adopt_shape(shard, tensor.shape)
        made = self._objects.new_tensor([name], tensor, home_like(shard), shard.tensor.dtype)
        self._plan.loaded_from[id(shard.original)] = tensor
        return constant(made)

    def read_new(self, name: str, device: torch.device, within: Nesting) -> Build | None:
        return self._objects.read(name, _NewLeaves(self, device, within))

    def new_tensor(self, name: str, tensor: TensorInfo, device: torch.device, within: Nesting) -> Build:
        objects, in_object = self._objects, within.owner is not None or within.in_optimizer
        if self._saved.note(name).numpy:
            return objects.whole_tensor(name, tensor).numpy
        if in_object or self._saved.note(name).mesh is not None:
            like = objects.homes.weight_like(name, tensor.shape, by_shape=False)
            if like is not None and torch_compat.is_sharded_tensor(like.tensor):
                return constant(objects.new_sharded_tensor(name, tensor, like.tensor))
        home = objects.homes.home(name, tensor.shape, in_object, device)
        made = objects.new_tensor([name], tensor, home, tensor.dtype.to_torch())
        note = self._saved.note(name)
        needs_grad = note.requires_grad and (made.is_floating_point() or made.is_complex())
        if note.types == [PARAMETER]:
            return constant(self._parameters.setdefault(id(made), torch.nn.Parameter(made, needs_grad)))
        return made.requires_grad_ if needs_grad else constant(made)

    def new_composite(self, name: str, device: torch.device, within: Nesting) -> Build | None:
        home = self._objects.homes.home(name, self._objects.shape_of(name), within.owner is not None, device)
        return self._composites.build(name, home)

    def new_value(
        self, name: str, current: Any, within: Nesting, example: Any = None, annotation: Any = None
    ) -> Build | None:
        """A stored value, in the types of the live one, or else in those of an `example` from beside it."""
        if (value := self._objects.value(name)) is ABSENT:
            return None
        if within.reorderer is not None:
            value = within.reorderer.convert(name, value, current)
        elif within.owner is not None:
            value = without_per_group(name.rpartition("/")[2], value)
        live = example if current is None else current
        value = self._objects.in_live_types(name, value, live, current is not None, annotation)
        # An object's own `load_state_dict` decides what becomes of its tensors and records.
        is_objects_affair = within.owner is not None and not isinstance(current, TrainingMetadata)
        keep_form = is_objects_affair and not self._plan.options.cast
        if not keep_form:
            self._plan.check_casts(name, value, current)

        def build() -> Any:
            loaded = copy_into(value, current, self._plan.reserve, keep_form)
            return loaded if is_objects_affair else update_in_place(current, loaded)

        return build

    def is_data(self, node: Node) -> bool:
        """Whether a live item may simply go if it was not saved. A weight or an object is missed instead."""
        if isinstance(node, BranchNode):
            return not optimizer_form(node.container) and all(map(self.is_data, node.children.values()))
        if isinstance(node, LocalShard):
            return (
                type(node.original) is torch.Tensor
                and not node.split
                and not self._tree.weights.is_module_memory(node)
            )
        if isinstance(node, ValueNode):  # DCP leaves out empty dicts, so their absence means nothing
            is_empty = isinstance(node.value, dict) and not node.value
            return not is_empty or bool(self._saved.catalogue.save_id)
        return isinstance(node, ArrayNode)


@dataclass
class _NewLeaves:
    """The `LeafMaker` for a place where the live state has nothing to go by."""

    matcher: LeafMatcher
    device: torch.device
    within: Nesting

    def tensor(self, name: str, tensor: TensorInfo) -> Build | None:
        return self.matcher.new_tensor(name, tensor, self.device, self.within)

    def composite(self, name: str) -> Build | None:
        return self.matcher.new_composite(name, self.device, self.within)

    def value(self, name: str) -> Build | None:
        return self.matcher.new_value(name, None, self.within)
