"""What one rank will read and do in a load, and all that stands in the way. Nothing is changed here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec
import torch

from shardfmt.engine.cast import check_range
from shardfmt.engine.read.source import Source
from shardfmt.format.catalogue import TensorInfo, UnreadableValue
from shardfmt.format.dtypes import F4_X2, DType
from shardfmt.format.names import ancestors
from shardfmt.format.patterns import Filter, matcher
from shardfmt.format.strict_json import damaged
from shardfmt.layout import Shape
from shardfmt.layout.layout import box_layout
from shardfmt.training.load.findings import Findings
from shardfmt.training.load.names import SavedNameMap
from shardfmt.training.load.views import copy_from_whole, rows, views_within
from shardfmt.training.state.in_place import casts
from shardfmt.training.state.local_shard import LocalShard, check_empty, same_elements, stored_dtype
from shardfmt.training.state.weights import StateWeights

MeshChange = Literal["error", "keep", "all"]

Build = Callable[[], Any]
"""Gives the object that a load puts into the state. It is called once all tensors are filled."""

_COMPARE_BYTES = 8 << 20


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load` that decide how a state is matched."""

    cast: bool
    allow_missing: bool
    allow_unused: bool
    on_mesh_change: MeshChange
    common_rows: Filter | None


class TensorLoad(msgspec.Struct):
    """A saved tensor, and the live shard that it fills."""

    name: str
    tensor: TensorInfo
    shard: LocalShard


class LoadPlan:
    """The tensors to fill, the actions that hand the rest over, and the findings."""

    def __init__(
        self, source: Source, saved: SavedNameMap, weights: StateWeights, options: LoadOptions
    ) -> None:
        self.source, self.saved, self.options = source, saved, options
        self.loads: list[TensorLoad] = []
        self.copies: list[Callable[[], object]] = []
        """Fills from tensors that lay inside values. They run before the actions."""
        self.actions: list[Callable[[], object]] = []
        """What to do, in order, once the tensors are filled."""
        self.findings = Findings()
        self.late_findings = Findings()
        """What only the load hooks of modules can tell, as they run."""
        self.expects_late_findings = False
        self.loaded_from: dict[int, TensorInfo] = {}
        """By the id of a live tensor, the saved one that fills it."""
        self.known_keys: set[str] = set()
        """The dicts for which the live state shows whether the keys are integers or text."""
        self.weights = weights
        self._resizable = None if options.common_rows is None else matcher(options.common_rows)
        self._at_address: dict[int, TensorLoad] = {}
        self._more_at_address: dict[int, list[TensorLoad]] = {}
        self._reserved: set[int] = set()
        self._absent: list[tuple[str, LocalShard]] = []

    def problem(self, name: str, text: str) -> None:
        self.findings.problems.append(f"{name}: {text}")

    def notice(self, name: str, text: str, warn: bool = False) -> None:
        self.findings.notices.append(f"{name}: {text}")
        if warn:
            self.findings.warnings.append(f"{name}: {text}")

    def selected(self, name: str) -> bool:
        """Whether the filters let a name through. If not, it is reported as filtered."""
        if not (wanted := self.saved.wanted(name)):
            self.findings.filtered.append(name)
        return wanted

    def missing(self, name: str) -> None:
        if name in self.saved.omitted:
            self.findings.frozen.append(name)
            return
        for outer in (name, *ancestors(name)):
            if isinstance(value := self.saved.value(outer), UnreadableValue):
                self.unreadable(outer, value)
                return
        self.findings.missing.append(name)

    def unreadable(self, name: str, value: UnreadableValue) -> None:
        self.saved.use(name)
        if value.damaged:
            self.source.decode(value, name)  # which raises the error for damage
        self.problem(name, f"{value.reason}; leave it out of the state, or exclude it")

    def tensor(self, names: Sequence[str], shard: LocalShard, resizable: bool = False) -> None:
        """Fill `shard` from the tensor that the checkpoint has under any of `names`."""
        found = False
        for name in names:
            if (tensor := self.saved.tensor(name)) is not None:
                found = True
                self.saved.use(name)
                self.fill(name, tensor, shard, resizable=resizable)
        if found:
            return
        if isinstance(self.saved.value(names[0]), UnreadableValue) or not self.saved.has(names[0]):
            self._absent.append((names[0], shard))
        else:
            self.saved.use_all(names[0])
            self.problem(
                names[0], "the state has a tensor here, but the checkpoint has another kind of value"
            )

    def fill(
        self, name: str, tensor: TensorInfo, shard: LocalShard, *, exact: bool = True, resizable: bool = False
    ) -> None:
        """Fill `shard` from `tensor`. Unless it must be `exact`, it is converted without being asked."""
        wanted = shard.layout.unsharded_shape
        if tensor.shape != wanted and not self.may_resize(name, tensor.shape, shard, resizable):
            text = f"saved with the shape {tensor.shape}, but wanted as {wanted}"
            if _differ_in_rows(tensor.shape, wanted):
                text += "; common_rows= loads the rows that both have"
            self.problem(name, text)
            return
        if tensor.dtype is not shard.dtype and exact and not self._may_cast(name, tensor.dtype, shard.dtype):
            return
        if not shard.tensor.is_contiguous() and _is_expanded(shard.tensor):
            self.problem(name, "its elements share their memory, as after expand(); clone() it")
            return
        self.loaded_from[id(shard.original)] = tensor
        if tensor.shape == wanted:
            self._add_load(TensorLoad(name, tensor, shard))
            return
        self.findings.resized.append(name)
        for box, view in views_within(shard, rows(wanted, 0, min(wanted[0], tensor.shape[0]))):
            part = LocalShard(view, box_layout(tensor.shape, box), shard.dtype, shard.original)
            self._add_load(TensorLoad(name, tensor, part))

    def may_resize(self, name: str, saved: Shape, shard: LocalShard, resizable: bool = False) -> bool:
        """Whether `common_rows` applies to a tensor that was saved with another shape."""
        if self._resizable is None or not _differ_in_rows(saved, shard.layout.unsharded_shape):
            return False
        return resizable or self.is_resizable(name, shard.original)

    def is_resizable(self, name: str, live: Any) -> bool:
        """Whether `common_rows` chooses a name, or any name of the live tensor."""
        if self._resizable is None:
            return False
        weight = self.weights.of(live) if isinstance(live, torch.Tensor) else None
        return any(map(self._resizable, [name, *(weight.full_names if weight else ())]))

    def _add_load(self, load: TensorLoad) -> None:
        name, tensor, shard = load.name, load.tensor, load.shard
        if tensor.name in self.saved.decoded:
            whole = self.saved.decoded[tensor.name]
            check_range(whole, shard.tensor.dtype, name)
            self.copies.append(partial(copy_from_whole, whole, shard))
            return
        if self.source.catalogue.partial and tensor.placement.plan(shard.layout).missing:
            self.problem(name, str(self.source.incomplete(tensor)))
            return
        address = _address(name, shard)
        if self._at_address.setdefault(address, load) is not load:
            if (twin := self.twin(name, shard)) is not None:
                if twin.tensor.name != tensor.name and not self._are_equal(twin.tensor, tensor, shard):
                    self.problem(name, f"tied to {twin.name} in the state, but saved with other values")
                return
            self._more_at_address.setdefault(address, []).append(load)
        self.loads.append(load)

    def _may_cast(self, name: str, saved: DType, wanted: DType) -> bool:
        change = f"saved as {saved}, but wanted as {wanted}"
        if F4_X2 in (saved, wanted) or saved.to_torch().is_complex:
            self.problem(name, change)
            return False
        if self.options.cast:
            self.findings.cast.append(name)
        else:
            self.problem(name, f"{change}; pass cast=True to convert it")
        return self.options.cast

    def check_casts(self, name: str, saved: Any, current: Any) -> None:
        """Apply the rule on dtypes to the tensors inside a value."""
        for where, tensor, dtype in casts(name, saved, current):
            if self._may_cast(where, stored_dtype(tensor.dtype), stored_dtype(dtype)):
                check_range(tensor, dtype, where)

    def reserve(self, address: int) -> bool:
        """Reserve a memory address for a tensor inside a value. Returns False if it is already taken."""
        free = address not in self._reserved and address not in self._at_address
        self._reserved.add(address)
        return free

    def twin(self, name: str, shard: LocalShard) -> TensorLoad | None:
        """The load that already writes these very elements."""
        address = _address(name, shard)
        if address not in self._at_address:
            return None
        loads = (self._at_address[address], *self._more_at_address.get(address, ()))
        return next((load for load in loads if same_elements(load.shard, shard)), None)

    def _are_equal(self, first: TensorInfo, second: TensorInfo, shard: LocalShard) -> bool:
        if first.dtype is not second.dtype:
            return False
        streams = [self.source.stream(tensor, shard.layout, _COMPARE_BYTES) for tensor in (first, second)]
        return all(bytes(a) == bytes(b) for a, b in zip(*streams, strict=True))

    def report_absent_tensors(self) -> None:
        """Call it after matching, since a tied tensor is missing only if none of its names is there."""
        for name, shard in self._absent:
            if id(shard.original) not in self.loaded_from and self.twin(name, shard) is None:
                self.missing(name)
        self._absent.clear()

    def malformed(self, name: str) -> Exception:
        return damaged(self.source.store.url(), f"{name} does not have the form that shardfmt gives it")


def _differ_in_rows(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) > 0 and first[1:] == second[1:]


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))


def _address(name: str, shard: LocalShard) -> int:
    if address := shard.tensor.data_ptr():
        return address
    check_empty(name, shard)
    return id(shard.original)
