"""Flattens a state into the named tensors and encoded values that this rank has to save."""

from collections.abc import Mapping
from typing import Any

import torch

from shardfmt.engine.offers import INLINE_BYTES, Offer, Schema, TensorOffer, ValueKind, ValueOffer
from shardfmt.errors import UsageError
from shardfmt.format import groups
from shardfmt.format.catalogue import ContainerKind
from shardfmt.format.groups import PerGroup, is_group_list
from shardfmt.format.names import check_name, escape
from shardfmt.format.optimizers import EXTRA, GROUPS, LOCAL_STATE, MASTER, STATE
from shardfmt.format.strict_json import Json, dumps
from shardfmt.format.values import encode_value
from shardfmt.layout import Hint, Layout
from shardfmt.training import local_state
from shardfmt.training.dtensors import is_dtensor
from shardfmt.training.held import Held, check_empty, local_tensor
from shardfmt.training.optimizers import (
    MASTER_IN_STATE,
    OptimizerView,
    Parameter,
    Views,
    settings_of,
)
from shardfmt.training.per_rank import Position, capture
from shardfmt.training.tree import Branch, Module, Node, Optimizer, Stateful, StateTree, Value, child_name
from shardfmt.training.wrappers import PerRank


class Collection:
    """Values are encoded here, so later changes to them are not saved. Tensors are not copied."""

    def __init__(self, state: Mapping[str, Any], skip_frozen: bool) -> None:
        self._tree = StateTree(state)
        self.describer = self._tree.describer
        self.names: list[str] = []
        self.tensors: list[Held] = []
        self.values: list[Json] = []
        self._value_offers: list[ValueOffer] = []
        self._aliases: list[tuple[str, str]] = []
        self._containers: list[tuple[str, ContainerKind]] = []
        self._omitted: list[str] = []
        self._skip_frozen = skip_frozen
        self._views = Views(self._tree)
        self._at_address: dict[int, list[int]] = {}
        self._optimizers: list[tuple[str, Any]] = []
        for key, node in self._tree.nodes.items():
            self._add(node, escape(key), None)
        for name, owner in self._optimizers:  # last, so that shared memory is stored under the weight's name
            self._add_optimizer(name, self._views.of(owner, name))

    def attach(self, name: str, content: bytes) -> None:
        self._value_offers.append(ValueOffer(check_name(name), "attachment"))
        self.values.append(content)

    def offer(self, position: Position) -> Offer:
        slots: dict[tuple[Layout, Hint | None], int] = {}
        tensors = [
            TensorOffer(
                name,
                held.dtype.code,
                slots.setdefault((held.layout, held.layout._hint), len(slots)),
                held.buffer,
            )
            for name, held in zip(self.names, self.tensors, strict=True)
        ]
        hints = [hint if hint and hint.rules else None for _, hint in slots]
        parts: list[Any] = [
            tensors,
            hints,
            self._value_offers,
            self._aliases,
            self._containers,
            self._omitted,
        ]
        schema = Schema._make(map(tuple, parts))
        return Offer(schema, tuple([layout for layout, _ in slots]), position.mesh, position.place)

    def _add(self, node: Node, name: str, driven: OptimizerView | None) -> None:
        """`driven` is the optimizer of the scheduler that `node` belongs to."""
        if isinstance(node, Held):
            self._add_tensor(name, node)
        elif isinstance(node, Value):
            key = name.rpartition("/")[2]
            self._add_value(name, node.value if driven is None else _by_parameter(key, node.value, driven))
        elif isinstance(node, Branch):
            self._add_branch(node, name, driven)
        elif isinstance(node, Module):
            items = [item for _, nodes in node.parts for item in nodes.values()]
            for full, child in items:
                self._add(child, full, None)
        elif isinstance(node, Stateful):
            self._add(node.state, name, self._views.behind(node.owner, name))
        elif isinstance(node, Optimizer):
            self._optimizers.append((name, node.owner))
        elif isinstance(node, PerRank):
            self._add_value(name, capture(node), "per_rank", node.over)
        else:
            self._add_value(name, node.value)

    def _add_branch(self, node: Branch, name: str, driven: OptimizerView | None) -> None:
        before = (len(self.names), len(self.values), len(self._aliases), len(self._optimizers))
        for key, child in node.children.items():
            self._add(child, child_name(name, key), driven)
        if before == (len(self.names), len(self.values), len(self._aliases), len(self._optimizers)):
            return
        if not isinstance(node.container, Mapping):
            self._containers.append((name, "list" if type(node.container) is list else "tuple"))
        elif type(next(iter(node.children))) is int:
            self._containers.append((name, "int_keys"))

    def _add_tensor(self, name: str, held: Held) -> None:
        check_name(name)
        if held.frozen and self._skip_frozen:
            self._omitted.append(name)
            return
        if held.tied_to is not None:
            self._aliases.append((name, check_name(held.tied_to)))
            name = held.tied_to
        # An empty shard has no address, and shows nothing about what its tensor is tied to.
        address = held.tensor.data_ptr()
        if not address:
            check_empty(name, held)
        neighbours = self._at_address.setdefault(address, []) if address else []
        for index in neighbours:
            if same_elements(self.tensors[index], held):
                if name != self.names[index]:
                    self._aliases.append((name, self.names[index]))
                return
        neighbours.append(len(self.tensors))
        self.names.append(name)
        self.tensors.append(held)

    def _add_value(
        self, name: str, value: Any, kind: ValueKind | None = None, over: tuple[str, ...] | None = None
    ) -> None:
        tree = encode_value(value, check_name(name))
        if kind is None:
            text = dumps(tree)
            merged, large = groups.TAG.encode() in text, len(text) > INLINE_BYTES
            empty = isinstance(value, Mapping) and not value
            kind = "merged" if merged else "large" if large else "empty" if empty else "inline"
        self._value_offers.append(ValueOffer(name, kind, over))
        self.values.append(tree)

    def _add_optimizer(self, name: str, view: OptimizerView) -> None:
        settings = [
            (settings_of(group.settings[0]), group.names) for group in view.groups if group.parameters
        ]
        self._add_value(f"{name}/{GROUPS}", PerGroup(settings))
        local, master_in_state, found = {}, False, 0
        for parameter in view.parameters:
            if (stepped := parameter.stepped) is not None:
                state = view.state.get(stepped.original, {})  # a lookup by [] would add to it
                bound = self._add_state(f"{name}/{STATE}/{parameter.name}", parameter, stepped, state)
                local[parameter.name] = local_state.pack(stepped, bound) if bound else None
                master_in_state |= MASTER in state
                found += bool(state)
        if found < len(view.state) and found < view.count_states():
            raise UsageError(
                f"{name} has state for a tensor that is in none of its param_groups; delete that"
            )
        if any(local.values()):
            self._add_value(f"{name}/{LOCAL_STATE}", local, "per_rank")
        if master_in_state:
            self._add_value(f"{name}/{MASTER_IN_STATE}", True)
        if extra := view.extra():
            self._add_value(f"{name}/{EXTRA}", extra)

    def _add_state(
        self, prefix: str, parameter: Parameter, stepped: Held, state: Mapping[Any, Any]
    ) -> dict[str, Any]:
        """Returns the items that make sense only for this rank's shard."""
        bound = {}
        for key, item in state.items():
            if not isinstance(key, str) or (key == MASTER and parameter.master):
                raise UsageError(
                    f"{prefix} has the key {key!r}, which is no string or is taken by the master"
                )
            name = child_name(prefix, key)
            if not isinstance(item, torch.Tensor):
                if stepped.split and local_state.holds_tensors(item):
                    bound[key] = item
                else:
                    self._add_value(name, item)
            elif item.layout is not torch.strided:
                raise UsageError(f"{name} is sparse, and only dense tensors are stored")
            elif parameter.is_elementwise(key, item):
                self._add_tensor(name, stepped.follower(item))
            elif stepped.split and key != "step" and (item.ndim or is_dtensor(item)):
                bound[key] = item
            else:
                self._add_tensor(name, self.describer.hold(local_tensor(item), name))
        if parameter.master is not None:
            self._add_tensor(f"{prefix}/{MASTER}", parameter.master)
        return bound


def same_elements(first: Held, second: Held) -> bool:
    """Whether two tensors that start at one address are the same, as tied weights are."""
    a, b = first.tensor, second.tensor
    if first.layout != second.layout or first.dtype is not second.dtype:
        return False
    return a is b or _form(a) == _form(b)


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.stride(), tensor.device, tensor.is_conj(), tensor.is_neg()


def _by_parameter(key: object, value: Any, view: OptimizerView) -> Any:
    """A scheduler's state, with its per-group lists keyed by parameter."""
    if is_group_list(key, value, len(view.groups)):
        return PerGroup([(item, g.names) for item, g in zip(value, view.groups, strict=True) if g.parameters])
    if type(value) is dict:
        return {inner: _by_parameter(inner, item, view) for inner, item in value.items()}
    return [_by_parameter(None, item, view) for item in value] if type(value) is list else value
