"""Flattens a state into the named tensors and encoded values that this rank has to save."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardfmt import torch_compat
from shardfmt.distributed.team import Team
from shardfmt.engine.write.local_plan import LocalPlan, Schema, TensorSpec, ValueSpec
from shardfmt.format.names import check_name
from shardfmt.format.optimizers import EXTRA
from shardfmt.format.param_groups import PerGroup, is_group_list
from shardfmt.format.state_notes import Note, NoteWriter
from shardfmt.format.strict_json import Json
from shardfmt.layout import Hint, Layout
from shardfmt.torch_compat import EXTRA_STATE
from shardfmt.training.save.entries import Entries, ValueEntry
from shardfmt.training.save.flatten_optimizer import add_optimizer
from shardfmt.training.save.reconcile import Doubts, FirstRound, reconcile
from shardfmt.training.state.composite import CompositeNode
from shardfmt.training.state.keys import child_name, key_part
from shardfmt.training.state.local_shard import LocalShard
from shardfmt.training.state.nodes import (
    ArrayNode,
    BranchNode,
    ModuleNode,
    Node,
    OptimizerNode,
    RankZeroNode,
    ShardListNode,
    StatefulNode,
    ValueNode,
)
from shardfmt.training.state.optimizer_protocol import optimizer_form
from shardfmt.training.state.optimizers import OptimizerView
from shardfmt.training.state.per_rank import Position, capture
from shardfmt.training.state.tensor_forms import PARAMETER, TensorDescriber
from shardfmt.training.state.tree import StateTree
from shardfmt.training.state.wrappers import MustMatch, PerRank


class FlatState:
    """What one rank brings to a save. Values are encoded here, so later changes to them are not saved."""

    def __init__(self, state: Mapping[str, Any], skip_frozen: bool) -> None:
        tree = StateTree(state)
        self.resolver = tree.resolver
        self._entries, self._doubts = Entries(), Doubts()
        self._values: list[Json] | None = None
        _TreeFlattener(tree, self._entries, self._doubts, skip_frozen).add_all()

    @property
    def names(self) -> list[str]:
        return self._entries.names

    @property
    def tensors(self) -> list[LocalShard]:
        return self._entries.tensors

    @property
    def values(self) -> list[Json]:
        """The encoded values, and the bytes of attached files."""
        if self._values is None:
            self._values = [entry.tree for entry in self._entries.values]
        return self._values

    def attach(self, name: str, content: bytes) -> None:
        self._entries.values.append(ValueEntry(ValueSpec(check_name(name), "attachment"), content))
        self._values = None

    def reconcile(self, team: Team, first_round: FirstRound) -> None:
        """Settle with the other ranks what this rank cannot know alone. This may drop or rename entries."""
        reconcile(self._entries, self._doubts, self.resolver, team, first_round)
        self._values = None

    def forget_state(self) -> None:
        """Drop every reference to the trainer's objects, except `tensor` of each of `tensors`."""
        self.resolver.forget_tensors(set(map(id, self.tensors)))
        for shard in self.tensors:
            shard.original = None

    def local_plan(self, position: Position) -> LocalPlan:
        entries = self._entries
        slots: dict[tuple[Layout, Hint | None], int] = {}
        slot_by_identity: dict[int, int] = {}  # many shards share a layout object, and hints are slow to hash
        tensors = []
        for name, shard in zip(entries.names, entries.tensors, strict=True):
            layout = shard.layout
            if id(layout) not in slot_by_identity:
                slot_by_identity[id(layout)] = slots.setdefault((layout, layout._hint), len(slots))
            tensors.append(TensorSpec(name, shard.dtype.code, slot_by_identity[id(layout)], shard.buffer))
        notes = NoteWriter()
        for name, note in entries.notes.items():
            notes.add(name, note)
        schema = Schema(
            tuple(tensors),
            tuple([hint if hint and hint.rules else None for _, hint in slots]),
            tuple([entry.spec for entry in entries.values]),
            tuple(entries.aliases),
            tuple(entries.containers),
            tuple(entries.omitted),
            notes.texts(),
        )
        return LocalPlan(schema, tuple([layout for layout, _ in slots]), position.mesh, position.place)


class _Surroundings(NamedTuple):
    """What a node lies within."""

    an_object: bool = False
    """An object's state dict, which a fresh object may not have built yet."""
    an_optimizer: bool = False
    """A dict in one of the forms of an optimizer's state."""
    scheduler_of: OptimizerView | None = None
    """The state dict of a scheduler that drives this optimizer."""


class _TreeFlattener:
    """Adds the nodes of one state to `entries`, and holds its optimizers back until the rest is added."""

    def __init__(self, tree: StateTree, entries: Entries, doubts: Doubts, skip_frozen: bool) -> None:
        self._tree, self._entries, self._doubts, self._skip_frozen = tree, entries, doubts, skip_frozen
        self._describer = TensorDescriber()
        self._optimizers: list[tuple[str, StatefulNode]] = []

    def add_all(self) -> None:
        for key, node in self._tree.nodes.items():
            self._add(node, key_part(key), _Surroundings())
        for name, optimizer in self._optimizers:  # last, so that shared memory takes the weight's name
            self._add(optimizer.state, name, _Surroundings(an_object=True))

    def _add(self, node: Node, name: str, within: _Surroundings) -> None:
        if isinstance(node, LocalShard):
            self._add_loose_tensor(node, name)
        elif isinstance(node, CompositeNode | ShardListNode):
            self._add_tensor(node, name)
            shard = node.outer if isinstance(node, CompositeNode) else node.shards[0]
            self._entries.note(name, self._describer.describe(shard))
        elif isinstance(node, ValueNode):
            self._add_value(node.value, name, within)
        elif isinstance(node, BranchNode):
            self._add_branch(node, name, within)
        elif isinstance(node, ModuleNode):
            self._add_module(node, name)
        elif isinstance(node, StatefulNode):
            self._add_stateful(node, name)
        elif isinstance(node, OptimizerNode):
            add_optimizer(self._tree, self._entries, self._doubts, name, node.view)
            if not isinstance(node.extra, ValueNode) or node.extra.value:
                self._add(node.extra, f"{name}/{EXTRA}", _Surroundings(an_object=True))
        elif isinstance(node, ArrayNode):
            self._add_array(node.array, name)
        elif isinstance(node, RankZeroNode):
            self._doubts.rank_zero.append(name)
            with self._entries.droppable():
                self._add(node.inner, name, within)
        elif isinstance(node, PerRank):
            self._entries.add_value(name, capture(node), "per_rank", node.over)
        elif isinstance(node, MustMatch):
            self._entries.add_value(name, node.value)

    def _add_loose_tensor(self, shard: LocalShard, name: str) -> None:
        """A tensor outside a module's node. It may be a module's all the same, as in DCP's `AppState`."""
        weights, tensor = self._tree.weights, shard.original
        is_modules = weights.is_module_memory(shard)
        shard.buffer |= is_modules and not weights.is_parameter_memory(shard)
        self._add_tensor(shard, name)
        self._entries.note(name, self._describer.describe(shard))
        if isinstance(tensor, torch.nn.Parameter):
            self._entries.note(name, Note(types=[PARAMETER], requires_grad=tensor.requires_grad))
        elif type(tensor) is torch.Tensor and tensor.requires_grad and tensor.is_leaf and not is_modules:
            self._entries.note(name, Note(requires_grad=True))

    def _add_tensor(self, node: LocalShard | CompositeNode | ShardListNode, name: str) -> None:
        if isinstance(node, ShardListNode):
            for shard in node.shards:
                self._entries.add_tensor(name, shard)
        elif self._skip_frozen and (node if isinstance(node, LocalShard) else node.outer).frozen:
            self._entries.omitted.append(check_name(name))
        elif isinstance(node, LocalShard):
            self._entries.add_tensor(name, node)
        else:
            self._entries.add_composite(name, node)

    def _add_array(self, array: Any, name: str) -> None:
        if not array.flags.writeable or any(step < 0 or step % array.itemsize for step in array.strides):
            array = array.copy()  # torch cannot view it
        self._entries.add_tensor(name, self._tree.resolver.resolve(torch.from_numpy(array), name))
        self._entries.note(name, Note(numpy=True))

    def _add_value(self, value: Any, name: str, within: _Surroundings) -> None:
        if within.scheduler_of is not None:
            value = _by_parameter(name.rpartition("/")[2], value, within.scheduler_of)
        entry = self._entries.add_value(name, value)
        if not within.an_optimizer:
            self._doubts.consider(entry)

    def _add_branch(self, node: BranchNode, name: str, within: _Surroundings) -> None:
        if not within.an_optimizer and optimizer_form(node.container):
            within = within._replace(an_optimizer=True)
        before = (len(self._entries), len(self._optimizers))
        for key, child in node.children.items():
            self._add(child, child_name(name, key), within)
        if before == (len(self._entries), len(self._optimizers)):
            return
        self._entries.add_container(name, node.container)
        self._entries.note_metadata(name, torch_compat.dict_metadata(node.container))
        if not isinstance(node.container, Mapping):
            if type(node.container) not in (list, tuple):
                self._entries.note(name, Note(types=[type(node.container).__qualname__]))
            elif node.takes_saved_form:  # another rank's list may be longer
                self._entries.note_keys(name, node.children)
        elif within.an_object and not within.an_optimizer and self._holds_data(node):
            self._entries.note_keys(name, node.container)
            if type(node.container) is not dict:
                self._entries.note(name, Note(types=[type(node.container).__qualname__]))

    def _holds_data(self, node: BranchNode) -> bool:
        """Whether a dict's keys are an object's own affair, and not those of a model's weights."""
        weights = self._tree.weights
        for key, child in node.children.items():
            if key in weights.parameter_keys:
                return False
            if isinstance(child, LocalShard) and (child.split or weights.is_module_memory(child)):
                return False
        return True

    def _add_module(self, node: ModuleNode, name: str) -> None:
        metadata = {}
        for state, nodes in node.parts:
            metadata.update(torch_compat.dict_metadata(state.state_dict))
            for key, (full, child) in nodes.items():
                is_tensor = isinstance(child, LocalShard | CompositeNode | ShardListNode)
                if is_tensor and not key.endswith(EXTRA_STATE):  # a fresh module has it already
                    self._add_tensor(child, full)  # type: ignore[arg-type]
                else:
                    self._add(child, full, _Surroundings(an_object=True))
        self._entries.note_metadata(name, metadata)

    def _add_stateful(self, node: StatefulNode, name: str) -> None:
        if node.is_optimizer:
            self._optimizers.append((name, node))
        else:
            driven = self._tree.objects.optimizer_behind(node.owner)
            self._add(node.state, name, _Surroundings(an_object=True, scheduler_of=driven))


def _by_parameter(key: object, value: Any, view: OptimizerView) -> Any:
    """A scheduler's state, with its per-group lists keyed by parameter."""
    if is_group_list(key, value, len(view.groups)):
        return PerGroup([(item, group.names) for item, group in zip(value, view.groups, strict=True)])
    if type(value) is dict:
        return {inner: _by_parameter(inner, item, view) for inner, item in value.items()}
    if type(value) is list:
        return [_by_parameter(None, item, view) for item in value]
    return value
