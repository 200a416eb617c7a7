"""Matches each node of a state with what the checkpoint has under its name.

Matching changes nothing. It adds to the plan the tensors to fill and the actions that hand the rest over.
For a node that cannot be filled in place it returns a `Build`, and the container around the node takes that.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.errors import CheckpointError, MismatchError, list_some
from shardfmt.format.names import ancestors
from shardfmt.format.optimizers import EXTRA, GROUPS, STATE
from shardfmt.layout import Shape
from shardfmt.training.load.added_groups import has_added_positions, with_added_groups
from shardfmt.training.load.changing_keys import OpenQuestions, OtherRanks
from shardfmt.training.load.dict_metadata import restore_metadata
from shardfmt.training.load.held_state import HeldStateLoader, view_as_held, was_saved_as_held
from shardfmt.training.load.homes import CPU, HomeFinder
from shardfmt.training.load.match_composite import CompositeLoader
from shardfmt.training.load.match_containers import ContainerMatcher
from shardfmt.training.load.match_leaves import LeafMatcher
from shardfmt.training.load.match_module import ModuleMatcher, find_saved_keys
from shardfmt.training.load.match_optimizer import Handover, OptimizerMatcher
from shardfmt.training.load.match_wrappers import match_per_rank, match_settings
from shardfmt.training.load.nesting import Nesting
from shardfmt.training.load.new_objects import SavedObjects, constant
from shardfmt.training.load.optimizer_forms import lift_extra
from shardfmt.training.load.own_copies import with_own_copies
from shardfmt.training.load.param_groups import GroupReorderer
from shardfmt.training.load.plan import Build, LoadPlan
from shardfmt.training.state.composite import CompositeNode
from shardfmt.training.state.keys import child_name, key_part
from shardfmt.training.state.local_shard import LocalShard
from shardfmt.training.state.nodes import (
    ArrayNode,
    BranchNode,
    LazyNode,
    ModuleNode,
    Node,
    OptimizerNode,
    RankZeroNode,
    ShardListNode,
    StatefulNode,
    ValueNode,
)
from shardfmt.training.state.optimizer_protocol import exact_loading, may_change_its_state
from shardfmt.training.state.optimizers import extra_of
from shardfmt.training.state.per_rank import Position, refill
from shardfmt.training.state.random_state import RandomState
from shardfmt.training.state.tensor_forms import tensors_within
from shardfmt.training.state.tree import StateTree
from shardfmt.training.state.wrappers import MustMatch, PerRank


class StateMatcher:
    """Fills a `LoadPlan` for one rank's state."""

    def __init__(self, tree: StateTree, plan: LoadPlan, position: Position, given_mesh: Any) -> None:
        self._tree, self._plan, self._saved, self._position = tree, plan, plan.saved, position
        self.questions = OpenQuestions()
        self.module_holders: list[str] = []
        """The names of the objects that hold modules."""
        self._objects = SavedObjects(plan, HomeFinder(plan, tree, given_mesh, position.ranks))
        self._composites = CompositeLoader(self._objects, tree.subclass_examples)
        self._leaves = LeafMatcher(tree, self._objects, self._composites)
        self._containers = ContainerMatcher(
            tree, self._objects, self._leaves, self.questions, self._match, position.ranks
        )
        self._statefuls: list[tuple[StatefulNode, str, list[Callable[[], object]]]] = []
        self._optimizers: list[tuple[StatefulNode, str]] = []
        self._generators: list[Callable[[], object]] = []
        self._reorderers: list[GroupReorderer] = []
        self._regrouped: set[int] = set()  # the ids of the optimizers whose groups have changed

    @torch.inference_mode(False)  # or the trainer could not update the tensors that are made here
    def match_state(self) -> None:
        """Tensors and modules come first. Objects may share their memory, and optimizers follow them."""
        plan = self._plan
        for name, module in self._tree.modules.items():
            find_saved_keys(plan, self._tree, module, name)
        for key, node in self._tree.nodes.items():
            self._containers.put(
                self._tree.state, key, key_part(key), self._match(node, key_part(key), Nesting())
            )
        in_order = plan.actions
        for stateful, name, actions in self._statefuls:
            plan.actions = actions
            self._stateful(stateful, name)
        plan.actions = in_order
        for optimizer, name in self._optimizers:
            self._stateful(optimizer, name)
        plan.actions += self._generators  # last, since loading other state may draw from them
        self._saved.check_only()
        self._report()

    @torch.inference_mode(False)
    def adopt(self, others: OtherRanks) -> None:
        """Take the saved items that this rank has no place for yet, unless they are another rank's."""
        while self.questions.adoptions:
            self.questions.adoptions.pop(0)(others)
        self._report()

    def close(self) -> None:
        """Break the cycles through the planned actions, which would keep replaced tensors alive.

        Trainers switch the collector off, so the memory of a device would stay taken for many steps.
        """
        for pending in (self._plan.actions, self._plan.copies, self.questions.adoptions, self._generators):
            pending.clear()
        self._statefuls.clear()
        del self._containers

    def _report(self) -> None:
        self._plan.report_absent_tensors()
        for reorderer in self._reorderers:
            if reorderer.view is not None and id(reorderer.view.optimizer) in self._regrouped:
                for name in reorderer.by_position:
                    self._plan.notice(
                        name, "left in its saved order, although the optimizer's groups have changed"
                    )
        if not self.questions.adoptions:
            self._report_text_keys()

    def _report_text_keys(self) -> None:
        saved = self._saved
        for name in map(saved.rename, saved.catalogue.text_keys):
            leaves = [*saved.leaves(name), *(outer for outer in ancestors(name) if outer in saved.stored)]
            if name not in self._plan.known_keys and any(saved.stored[leaf] in saved.used for leaf in leaves):
                text = "its keys come back as text, since DCP does not record whether they were integers"
                self._plan.notice(name, text, warn=True)

    def _match(self, node: Node, name: str, within: Nesting) -> Build | None:
        if self._was_none_here(node, name):
            return constant(None) if self._plan.selected(name) else None
        if isinstance(node, LocalShard):
            return self._leaves.tensor(node, name, within)
        if isinstance(node, ValueNode):
            return self._containers.value(node.value, name, within)
        if isinstance(node, BranchNode):
            return self._containers.branch(node, name, within)
        if isinstance(node, OptimizerNode):
            return self._optimizer(node, name, within)
        if isinstance(node, ArrayNode):
            return self._containers.value(node.array, name, within)
        if isinstance(node, ModuleNode):
            self._module(node, name)
        elif isinstance(node, StatefulNode):
            self._queue_stateful(node, name, within)
        elif isinstance(node, RankZeroNode):
            self._rank_zero(node, name, within)
        elif self._plan.selected(name):
            return self._special_leaf(node, name, within)
        return None

    def _was_none_here(self, node: Node, name: str) -> bool:
        """Whether this very rank saved None where the checkpoint has the data of other ranks."""
        notes = self._saved.notes
        if self._position.ranks == 1 or not notes or not isinstance(node, ValueNode | BranchNode):
            return False
        saved_mesh = self._saved.catalogue.mesh
        same_mesh = not saved_mesh or not self._position.mesh or saved_mesh == self._position.mesh
        return same_mesh and notes.own(self._saved.stored_name(name)).none and self._leaves.is_data(node)

    def _special_leaf(
        self, node: CompositeNode | LazyNode | ShardListNode | PerRank | MustMatch, name: str, within: Nesting
    ) -> Build | None:
        if isinstance(node, CompositeNode):
            return self._composites.match(node, name, self._leaves.is_replaceable(node.outer, within))
        if isinstance(node, LazyNode):
            return self._leaves.lazy(node.shard, name)
        if isinstance(node, ShardListNode):
            for shard in node.shards:
                self._plan.tensor([name], shard)
        elif isinstance(node, MustMatch):
            match_settings(self._objects, node, name)
        elif action := match_per_rank(self._objects, node, name, self._position):
            (self._generators if isinstance(node, RandomState) else self._plan.actions).append(action)
        return None

    def _rank_zero(self, node: RankZeroNode, name: str, within: Nesting) -> None:
        wrapper = node.wrapper
        if (build := self._match(node.inner, name, within)) is None:
            return

        def restore() -> None:
            loaded = build()
            if loaded is not wrapper.value and not refill(wrapper.value, loaded):
                wrapper.value = loaded

        self._plan.actions.append(restore)

    def _module(self, node: ModuleNode, name: str) -> None:
        self.questions.object_names.append(name)
        own = Nesting(owner=name, takes_saved_form=True)

        def match(child: Node, full: str, replaceable: bool) -> Build | None:
            is_tensor = isinstance(child, LocalShard | CompositeNode)
            return self._match(child, full, own if replaceable or not is_tensor else Nesting())

        def read_new(full: str, device: torch.device) -> Build | None:
            return self._leaves.read_new(full, device, own)

        all_names = {full for _, nodes in node.parts for full, _ in nodes.values()}
        for state, nodes in node.parts:
            matcher = ModuleMatcher(self._objects, state, name, match, read_new)
            matcher.match(nodes, all_names)
            if matcher.candidates:
                self.questions.adoptions.append(partial(self._adopt_for_module, matcher))

    def _adopt_for_module(self, matcher: ModuleMatcher, others: OtherRanks) -> None:
        saved = self._saved
        taken = set(map(saved.identity, others.taken | saved.used))
        matcher.adopt(lambda name: taken.issuperset(map(saved.identity, saved.stored_leaves(name))))

    def _queue_stateful(self, node: StatefulNode, name: str, within: Nesting) -> None:
        self.questions.object_names.append(name)
        if node.holds_modules and not node.is_optimizer:
            self.module_holders.append(name)
        if node.is_optimizer:
            self._optimizers.append((node, name))
        elif within.owner is not None:
            self._stateful(node, name)
        else:  # it is matched later, but its actions keep their place in the order of the state
            actions: list[Callable[[], object]] = []
            self._statefuls.append((node, name, actions))
            self._plan.actions.append(partial(_run_all, actions))

    def _stateful(self, node: StatefulNode, name: str) -> None:
        reorderer = None
        if (
            not node.is_optimizer
            and hasattr(node.owner, "optimizer")
            and not hasattr(node.owner, "param_groups")
        ):
            reorderer = GroupReorderer(
                self._plan, node.owner, self._tree.objects.optimizer_behind(node.owner)
            )
            self._reorderers.append(reorderer)
        if node.is_optimizer and not isinstance(node.state, OptimizerNode):
            lift_extra(self._objects, name, node.state_dict)
        elif isinstance(node.state, OptimizerNode) and node.is_optimizer:
            self._check_saved_as_held(node, node.state, name)
        within = Nesting(owner=name, takes_saved_form=True, reorderer=reorderer)
        build = self._match(node.state, name, within) or constant(node.state_dict)
        if any(map(self._saved.wanted, self._saved.leaves(name))):
            self._plan.actions.append(partial(self._hand_over, node, name, build, within.handover))

    def _check_saved_as_held(self, node: StatefulNode, state: OptimizerNode, name: str) -> None:
        optimizer = state.view.optimizer
        has_state = isinstance(getattr(optimizer, STATE, None), dict)
        if has_state and may_change_its_state(node.owner) and was_saved_as_held(self._objects, name):
            state.view, node.owner = view_as_held(state.view), HeldStateLoader(node.owner, optimizer)

    def _hand_over(self, node: StatefulNode, name: str, build: Build, handover: Handover) -> None:
        state_dict = restore_metadata(build(), name, self._saved)
        for held in node.held_objects:
            torch_compat.forget_idle_iterator(held)
        try:
            with (
                with_own_copies(state_dict, node.state_dict, self._tree.weights, node.owner, name) as given,
                exact_loading(node.optimizers, handover.exact),
            ):
                node.owner.load_state_dict(given)
        except CheckpointError:
            raise
        except Exception as error:
            if handover.suspicions:
                raise MismatchError(
                    f"{'; '.join(handover.suspicions)}. The load_state_dict of {name} raised "
                    f"{type(error).__name__}: {error}, so the state is partly loaded"
                ) from error
            gone = [each for each in self._plan.findings.dropped if each.startswith(f"{name}/")]
            lacking = (
                f"; the checkpoint lacks {list_some(gone)}, which allow_missing=True keeps" if gone else ""
            )
            raise CheckpointError(
                f"{type(error).__name__}: {error} (raised by the load_state_dict of {name}, so the state is "
                f"partly loaded{lacking})"
            ) from error
        if handover.resized:
            _check_resized(node.owner, name, handover.resized)
        for action in handover.afterwards:
            action()

    def _optimizer(self, node: OptimizerNode, name: str, within: Nesting) -> Build | None:
        if node.view.is_held and not self._plan.options.allow_unused:  # its holder may add groups as it loads
            saved_groups = self._objects.peek(f"{name}/{GROUPS}")
            if has_added_positions(node.view, saved_groups):
                return self._leaves.read_new(name, CPU, replace(within, in_optimizer=True))
            node.view = with_added_groups(node.view, saved_groups, self._tree.weights)
        matcher = OptimizerMatcher(self._objects, self._composites, name, node.view, self._position)
        self._plan.known_keys.add(f"{name}/{STATE}")
        extra, live = f"{name}/{EXTRA}", extra_of(node.view.state_dict)
        build_extra = None
        if self._saved.has(extra):
            build_extra = self._match(node.extra, extra, Nesting(owner=extra, takes_saved_form=True))
        elif self._saved.has(name) and self._saved.wanted(extra):
            self._plan.findings.defaults += [
                child_name(name, key) for items in live.values() for key in items
            ]
        build = matcher.match(build_extra or constant(live), within.handover)
        self.questions.stray_parameters[name] = matcher.stray_parameters
        if matcher.is_regrouped:
            self._regrouped.add(id(node.view.optimizer))
        return build


def _check_resized(owner: Any, name: str, saved_shapes: dict[str, Shape]) -> None:
    """An object that counts on being filled in place, as under DCP, would ignore a new tensor."""
    shapes = {where: tuple(tensor.shape) for where, tensor in tensors_within(owner.state_dict(), name)}
    for where, saved in saved_shapes.items():
        if shapes.get(where) != saved:
            raise MismatchError(
                f"{where}: saved with the shape {saved}, which the load_state_dict of {name} did not give "
                "it, so the state is partly loaded"
            )


def _run_all(actions: list[Callable[[], object]]) -> None:
    for action in actions:
        action()
