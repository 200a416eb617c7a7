"""Matches dicts, lists and records, whose form in the checkpoint may differ from the live one."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch

from shardfmt.format.plain_data import attributes_of, is_named_tuple, is_omegaconf, is_record
from shardfmt.training.load.changing_keys import ChangingContainer, OpenQuestions, OtherRanks
from shardfmt.training.load.homes import CPU
from shardfmt.training.load.match_leaves import LeafMatcher
from shardfmt.training.load.nesting import Nesting
from shardfmt.training.load.new_objects import SavedObjects
from shardfmt.training.load.optimizer_forms import present_as
from shardfmt.training.load.plan import Build
from shardfmt.training.state.composite import CompositeNode
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.live_types import annotations_of, example_of, is_frozen, takes_attribute
from shardfmt.training.state.local_shard import LocalShard
from shardfmt.training.state.nodes import ArrayNode, BranchNode, Node, ValueNode
from shardfmt.training.state.optimizer_protocol import optimizer_form
from shardfmt.training.state.tree import StateTree


class ContainerMatcher:
    """Plans the load of the containers of one state. `match` takes the nodes within them."""

    def __init__(
        self,
        tree: StateTree,
        objects: SavedObjects,
        leaves: LeafMatcher,
        questions: OpenQuestions,
        match: Callable[[Node, str, Nesting], Build | None],
        ranks: int,
    ) -> None:
        self._tree, self._objects, self._leaves, self._questions = tree, objects, leaves, questions
        self._plan, self._saved = objects.plan, objects.saved
        self._match, self._ranks = match, ranks

    def put(self, container: Any, key: Any, name: str, build: Build | None) -> None:
        """Plan to replace an item of a live container."""
        if build is None:
            return
        if not isinstance(container, MutableMapping | list):
            self._plan.problem(
                name, f"it lies in a {type(container).__name__}, which is read-only; use a dict"
            )
        self._plan.actions.append(lambda: container.__setitem__(key, build()))

    def value(self, current: Any, name: str, within: Nesting) -> Build | None:
        """Match something that holds no shard now. The checkpoint may have anything there."""
        if form := optimizer_form(current):
            present_as(self._objects, name, form, current)
            within = replace(within, in_optimizer=True)
        if not self._saved.has(name):
            nothing = isinstance(current, Mapping) and not current  # as a stage with nothing here has
            if not nothing and self._plan.selected(name):
                self._plan.missing(name)
            return None
        if current is None and self._ranks > 1 and not within.in_optimizer:
            return self._unless_object_elsewhere(name, within)
        if self._saved.value(name) is not None:
            return self._leaves.new_value(name, current, within) if self._plan.selected(name) else None
        if (tensor := self._saved.tensor(name)) is not None:
            if type(current) is torch.Tensor:
                shard = self._tree.resolver.resolve(current, name)
                return self._leaves.tensor(shard, name, replace(within, takes_saved_form=True))
            if isinstance(current, numpy.ndarray) and tensor.dtype.name in numpy.sctypeDict:
                return self._objects.whole_tensor(name, tensor).numpy if self._plan.selected(name) else None
        elif (items := _items_of(current)) is not None and not self._objects.is_composite(name):
            children: dict[Any, Node] = {key: ValueNode(item) for key, item in items.items()}
            return self.branch(BranchNode(current, children, takes_saved_form=True), name, within)
        return self._leaves.read_new(name, CPU, within)

    def _unless_object_elsewhere(self, name: str, within: Nesting) -> Build:
        """None stays None where other ranks have an object, as on a stage without an optimizer."""
        builds: list[Build] = []

        def decide(others: OtherRanks) -> None:
            if name not in others.object_names and (build := self._leaves.read_new(name, CPU, within)):
                builds.append(build)

        self._questions.adoptions.append(decide)
        return lambda: builds[0]() if builds else None

    def branch(self, node: BranchNode, name: str, within: Nesting) -> Build | None:
        container = node.container
        if not within.in_optimizer and (form := optimizer_form(container)):
            present_as(self._objects, name, form, container)
            within = replace(within, in_optimizer=True)
            self._questions.object_names.append(name)
        if self._saved.value(name) is not None:
            is_replaced = _holds_only_values(node) or (within.takes_saved_form and not _holds_objects(node))
            if is_replaced or not self._objects.open_value(name):
                return self._leaves.new_value(name, container, within) if self._plan.selected(name) else None
        elif self._was_another_kind(node, name, within):
            return self._leaves.read_new(name, CPU, within)
        if node.children:
            self._plan.known_keys.add(name)
        if is_record(container) or is_named_tuple(container):
            return self._record(node, name, within)
        if within.takes_saved_form or node.takes_saved_form:
            return self._changing(node, name, replace(within, takes_saved_form=True))

        builds = self._match_children(node, name, within)
        if type(container) is tuple:
            return partial(_rebuilt_tuple, container, builds) if builds else None
        for key, build in builds.items():
            self.put(container, key, child_name(name, key), build)
        return None

    def _was_another_kind(self, node: BranchNode, name: str, within: Nesting) -> bool:
        """Whether a container gives way to a saved tensor, or an object's list to another container."""
        if within.takes_saved_form and (name in self._saved.stored or self._objects.is_composite(name)):
            return True
        is_objects_list = within.owner is not None and type(node.container) in (list, tuple)
        if not is_objects_list or not self._leaves.is_data(node):
            return False
        if (kind := self._saved.containers.get(name)) is not None:
            return bool(self._saved.catalogue.save_id) and kind != type(node.container).__name__
        if self._saved.catalogue.save_id and not node.children:  # our own format records every list
            return True
        return not all(part.isdecimal() for part in self._saved.children(name))

    def _match_children(self, node: BranchNode, name: str, within: Nesting) -> dict[Any, Build]:
        builds = {}
        for key, child in node.children.items():
            if (build := self._match(child, child_name(name, key), within)) is not None:
                builds[key] = build
        return builds

    def _record(self, node: BranchNode, name: str, within: Nesting) -> Build | None:
        """A dataclass, namespace or named tuple that holds tensors or objects, or was saved with some."""
        record, builds = node.container, {}
        annotations, inner = annotations_of(type(record)), replace(within, takes_saved_form=True)
        for key, child in node.children.items():
            full = child_name(name, key)
            if (
                isinstance(child, ValueNode)
                and self._saved.value(full) is not None
                and self._saved.wanted(full)
            ):
                build = self._leaves.new_value(full, child.value, inner, annotation=annotations.get(key))
            else:
                build = self._match(child, full, inner)
            if build is not None:
                builds[key] = build
        if is_record(record) and (gained := self._gained_attributes(record, name, within)):
            self._questions.adoptions.append(partial(self._adopt_attributes, gained, builds, inner))
        elif not builds:
            return None
        if is_named_tuple(record):
            return lambda: record._make(_rebuilt_tuple(record, builds))

        def build_record() -> Any:
            target = copy.copy(record) if within.owner is not None or is_frozen(record) else record
            for key, build in builds.items():
                object.__setattr__(target, key, build())
            return target

        return build_record

    def _gained_attributes(self, record: Any, name: str, within: Nesting) -> dict[str, str]:
        """The names of the attributes that an object's record had when it was saved, and lacks now."""
        current = attributes_of(record)
        saved = self._objects.keys(name).values() if within.owner is not None else ()
        gained = [key for key in saved if key not in current and takes_attribute(record, key, current)]
        return {key: child_name(name, key) for key in gained}

    def _adopt_attributes(
        self, gained: dict[str, str], builds: dict[Any, Build], within: Nesting, others: OtherRanks
    ) -> None:
        for key, name in gained.items():
            is_another_ranks = others.taken.issuperset(self._saved.stored_leaves(name))
            if not is_another_ranks and (build := self._adopted_item(within, None, name)) is not None:
                builds[key] = build

    def _changing(self, node: BranchNode, name: str, within: Nesting) -> Build:
        """A dict or list that comes back with the keys that it was saved with."""
        container = ChangingContainer(self._objects, name, node.container)
        may_lose_keys = not within.in_optimizer and container.may_lose_keys(is_top=name == within.owner)
        for key, child in node.children.items():
            full = child_name(name, key)
            is_gone = not self._saved.has(full) and self._saved.wanted(full) and self._saved.has(name)
            if is_gone and may_lose_keys and self._leaves.is_data(child):
                self._plan.findings.dropped.append(full)
            else:
                container.keep(key, self._match(child, full, within))
        if container.varies_by_rank:
            self._questions.live_keys[name] = container.live_keys_hash
        if container.has_more or container.varies_by_rank:
            example = example_of(
                child.value for child in node.children.values() if isinstance(child, ValueNode)
            )
            self._questions.adoptions.append(
                partial(container.adopt, read=partial(self._adopted_item, within, example))
            )
        return container.build

    def _adopted_item(self, within: Nesting, example: Any, name: str) -> Build | None:
        if self._saved.value(name) is None:
            return self._leaves.read_new(name, CPU, within)
        return self._leaves.new_value(name, None, within, example) if self._plan.selected(name) else None


def _items_of(container: Any) -> Mapping[Any, Any] | None:
    if isinstance(container, Mapping) and not is_omegaconf(container):
        return container
    if is_record(container):
        return attributes_of(container)
    if type(container) in (list, tuple, deque) or is_named_tuple(container):
        return dict(enumerate(container))
    return None


def _rebuilt_tuple(old: tuple[Any, ...], builds: dict[Any, Build]) -> tuple[Any, ...]:
    return tuple([builds[index]() if index in builds else item for index, item in enumerate(old)])


def _holds_only_values(node: Node) -> bool:
    """Whether it would be one value, if its lists of tensors and its arrays were smaller."""
    if isinstance(node, BranchNode):
        return node.takes_saved_form or all(map(_holds_only_values, node.children.values()))
    return isinstance(node, ValueNode | ArrayNode)


def _holds_objects(node: Node) -> bool:
    """Whether anything in it must be loaded by itself, and cannot be replaced by a value."""
    if isinstance(node, BranchNode):
        return any(map(_holds_objects, node.children.values()))
    if isinstance(node, LocalShard):
        return node.split
    return not isinstance(node, ValueNode | ArrayNode | CompositeNode)
