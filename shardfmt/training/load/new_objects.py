"""Makes new tensors, containers and values from a checkpoint, for what cannot be filled in place."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import torch

from shardfmt import torch_compat
from shardfmt.errors import DamagedError, UsageError
from shardfmt.format.catalogue import PerRankValue, TensorInfo, UnreadableValue
from shardfmt.format.names import unescape
from shardfmt.format.optimizers import GROUPS
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.plain_data import SCALARS
from shardfmt.format.strict_json import Json, reading_file
from shardfmt.format.values import decode_value
from shardfmt.layout import Shape
from shardfmt.layout.layout import whole_layout
from shardfmt.training.load.homes import CPU, HomeFinder, TensorHome
from shardfmt.training.load.names import DecodedValue
from shardfmt.training.load.plan import Build, LoadPlan
from shardfmt.training.state.keys import child_name, key_part
from shardfmt.training.state.live_types import TypeRestorer
from shardfmt.training.state.local_shard import LocalShard, sharded_tensor_shards, stored_dtype
from shardfmt.training.state.subclasses import DESCRIPTION
from shardfmt.training.state.tensor_forms import empty_with_strides, map_tensors

ABSENT: Any = object()

_SHARD_KEY = re.compile(r"@[0-9,+\[\]-]*")


class LeafMaker(Protocol):
    """Makes the leaves below a name. Each method returns None for one that it has refused."""

    def tensor(self, name: str, tensor: TensorInfo) -> Build | None: ...

    def composite(self, name: str) -> Build | None: ...

    def value(self, name: str) -> Build | None: ...


def constant(value: Any) -> Build:
    return lambda: value


class SavedObjects:
    """Reads values at once, and plans the reading of new tensors."""

    def __init__(self, plan: LoadPlan, homes: HomeFinder) -> None:
        self.plan, self.saved, self.homes = plan, plan.saved, homes
        self._shared: dict[str, tuple[str, TensorHome, Any]] = {}

    def read(self, name: str, maker: LeafMaker) -> Build | None:
        """All that was saved under `name`, or None if there is nothing that the filters let through."""
        if name in self.saved.stored or self.is_composite(name):
            if not self.plan.selected(name):
                return None
            if (tensor := self.saved.tensor(name)) is not None:
                return maker.tensor(name, tensor)
            return maker.value(name) if name in self.saved.stored else maker.composite(name)
        builds, keys, foreign = {}, self.keys(name), self.other_ranks_parts(name) or set()
        for part, key in keys.items():
            if part not in foreign and (build := self.read(f"{name}/{part}", maker)) is not None:
                builds[key] = build
        if not builds and not foreign:
            return None
        self.report_plain_data(name, {"OrderedDict"})
        return lambda: self.container(name, {key: build() for key, build in builds.items()})

    def is_composite(self, name: str) -> bool:
        """Whether a sparse tensor or a tensor subclass was saved there."""
        return self._is_described(name) or self.is_by_shard(name)

    def _is_described(self, name: str) -> bool:
        """A user's own dict may have the key of a description too, with anything under it."""
        key = f"{name}/{DESCRIPTION}"
        if key not in self.saved.stored:
            return False
        description = self.peek(key)
        return isinstance(description, dict) and {"kind", "shape"} <= description.keys()

    def is_by_shard(self, name: str) -> bool:
        parts = self.saved.children(name)
        if not parts or not all(map(_SHARD_KEY.fullmatch, parts)):
            return False
        return any(self._is_described(f"{name}/{part}") for part in parts)

    def keys(self, name: str) -> dict[str, Any]:
        """The key of a container for each part of a name below it, in the order in which they were saved."""
        parts = self.saved.children(name)
        if name in self.saved.containers:
            try:
                keys: dict[str, Any] = {part: int(part) for part in parts}
            except ValueError:
                raise UsageError(f"{name} has integer keys, so no other name can be moved into it") from None
        else:
            keys = {part: unescape(part) for part in parts}
        if not self.saved.notes:
            return keys
        stored = self.saved.stored_name(name)
        noted: dict[str, Any] = {}
        for note in (self.saved.notes.own(stored), *self.saved.notes.of_all_ranks(stored)):
            noted.update((part, key) for part, key in noted_keys(note.keys).items() if part in keys)
        return {**noted, **{part: key for part, key in keys.items() if part not in noted}}

    def keys_by_rank(self, name: str) -> list[dict[str, Any]]:
        """The keys that the ranks saved in a dict, as far as the checkpoint has notes of them."""
        notes = self.saved.notes.of_all_ranks(self.saved.stored_name(name)) if self.saved.notes else []
        return [noted_keys(note.keys) for note in notes if note.keys is not None]

    def other_ranks_parts(self, name: str) -> set[str] | None:
        """The parts below `name` that only other ranks saved, or None if this rank's keys are not known."""
        encoded = self.saved.notes.own(self.saved.stored_name(name)).keys if self.saved.notes else None
        if encoded is None:
            return None
        return set(self.saved.children(name)) - noted_keys(encoded).keys() - self._unnoted_parts(name)

    def _unnoted_parts(self, name: str) -> set[str]:
        """Those that a rename or a tool has added since the save."""
        return set(self.saved.children(name)).difference(*self.keys_by_rank(name))

    def container(self, name: str, items: dict[Any, Any]) -> Any:
        kind = self.saved.containers.get(name)
        if kind not in ("list", "tuple"):
            return OrderedDict(items) if self.saved.note(name).types == ["OrderedDict"] else items
        ordered = [items[index] for index in sorted(items)]
        return ordered if kind == "list" else tuple(ordered)

    def peek(self, name: str) -> Any:
        """A stored value, without ticking it off or reporting anything. ABSENT if it cannot be read."""
        value = self.saved.value(name)
        if isinstance(value, DecodedValue):
            return value.value
        if value is None or isinstance(value, PerRankValue | UnreadableValue):
            return ABSENT
        return self.plan.source.decode(value, name)

    def value(self, name: str, usual_device: torch.device = CPU) -> Any:
        """A stored value with its tensors in their saved forms, or ABSENT after reporting why not."""
        stored = self.saved.value(name)
        self.saved.use(name)
        if isinstance(stored, PerRankValue):
            self.plan.problem(name, "saved for each rank; wrap it in PerRank to load it")
            return ABSENT
        if isinstance(stored, UnreadableValue):
            self.plan.unreadable(name, stored)
            return ABSENT
        return self.with_tensor_forms(name, self.peek(name), usual_device)

    def with_tensor_forms(self, name: str, value: Any, usual_device: torch.device = CPU) -> Any:
        """A decoded value with each tensor on the kind of device, and with the strides, that it had."""
        stored = self.saved.stored_name(name)
        if usual_device.type == "cpu" and not self.saved.notes.mentions(stored):
            return value

        def in_saved_form(where: str, tensor: torch.Tensor) -> torch.Tensor:
            note = self.saved.notes.get(where)
            device = self.homes.device(note.device, usual_device)
            if note.strides is None:
                return tensor.to(device)
            return empty_with_strides(tensor.shape, note.strides, tensor.dtype, device).copy_(tensor)

        return map_tensors(value, stored, in_saved_form)

    def in_live_types(
        self, name: str, value: Any, live: Any, report_keys: bool = True, annotation: Any = None
    ) -> Any:
        """A value in the types that the live one has. What does not fit is reported."""
        restorer = TypeRestorer(self.saved.note(name).types or (), bool(self.saved.catalogue.text_keys))
        value = restorer.annotated(name, restorer.restore(name, value, live), annotation)
        for where, text in restorer.problems:
            self.plan.problem(where, text)
        for where, text in restorer.misfits:
            self.plan.notice(where, f"{text}; it comes back as it was saved", warn=True)
        self.plan.known_keys |= restorer.known_keys
        self.plan.findings.defaults += restorer.defaults
        if report_keys:
            self.plan.findings.dropped += restorer.dropped
        self.report_plain_data(name, restorer.classes)
        return value

    def report_plain_data(self, name: str, restored: set[str]) -> None:
        if lost := [each for each in self.saved.note(name).types or () if each not in restored]:
            outcome = "plain data now"
            if others := sorted(restored.difference(self.saved.note(name).types or ())):
                outcome = f"{' or '.join(others)} now, or plain data"
            text = f"it held {', '.join(lost)}, which the state does not show: it is {outcome}"
            self.plan.notice(name, text, warn=True)

    def open_value(self, name: str) -> bool:
        """Give the items of a stored list or dict names of their own. Returns whether there was one."""
        value = self.peek(name)
        if type(value) in (list, tuple):
            items = dict(enumerate(value))
            self.saved.containers[name] = "list" if type(value) is list else "tuple"
        elif isinstance(value, dict) and set(map(type, value)) in (set(), {str}, {int}):
            items = value
            if value and type(next(iter(value))) is int:
                self.saved.containers[name] = "int_keys"
        else:
            return False
        stored = self.saved.stored[name]
        parts = {child_name(name, key): (child_name(stored, key), item) for key, item in items.items()}
        self.saved.replace([name], parts)
        return True

    def new_tensor(
        self,
        names: list[str],
        tensor: TensorInfo,
        home: TensorHome,
        dtype: torch.dtype,
        resizable: bool = False,
    ) -> Any:
        """A new tensor that will be filled. Two names of one saved tensor give one, as in `torch.load`."""
        # FSDP1 gives the parameters of a unit one step, and each would advance it.
        if tensor.name in self._shared and not names[0].endswith(("/step", ".step")):
            first, first_home, made = self._shared[tensor.name]
            is_other_name = self.saved.stored[first] != self.saved.stored[names[0]]
            if is_other_name and first_home[:2] == home[:2] and made.dtype == dtype:
                self.saved.use(names[0])
                return made
        if tensor.shape == home.layout.unsharded_shape and tensor.name not in self.saved.decoded:
            self._check_backed(tensor, home)
        local = home.empty(dtype)
        if tensor.shape != home.layout.unsharded_shape:
            local.zero_()
        made = home.wrapped(local)
        self.plan.tensor(names, LocalShard(local, home.layout, stored_dtype(dtype), made), resizable)
        if self.saved.catalogue.aliases:
            self._shared.setdefault(tensor.name, (names[0], home, made))
        return made

    def _check_backed(self, tensor: TensorInfo, home: TensorHome) -> None:
        """Before memory is spent on a tensor, see that the files are as large as the manifest says."""
        if home.layout._numel > 1:
            self.plan.source.check_backed(tensor, home.layout)

    def new_sharded_tensor(self, name: str, tensor: TensorInfo, like: Any) -> Any:
        dtype = tensor.dtype.to_torch()
        made = torch_compat.sharded_tensor_like(like, partial(torch.empty_like, dtype=dtype), dtype)
        for shard in sharded_tensor_shards(made):
            self.plan.tensor([name], shard)
        return made

    def whole_tensor(self, name: str, tensor: TensorInfo, device: torch.device = CPU) -> torch.Tensor:
        home = TensorHome(whole_layout(tensor.shape), device)
        made: torch.Tensor = self.new_tensor([name], tensor, home, tensor.dtype.to_torch())
        return made

    def read_now(self, name: str) -> Any:
        """A small tensor or a value, read at once. It is for settings, which the plan itself depends on."""
        if (tensor := self.saved.tensor(name)) is None:
            return self.value(name)
        self.saved.use(name)
        if tensor.name in self.saved.decoded:
            return self.saved.decoded[tensor.name]
        data = bytearray().join(bytes(chunk) for chunk in self.plan.source.stream(tensor, None, 1 << 20))
        if not data:
            return torch.empty(tensor.shape, dtype=tensor.dtype.to_torch())
        return torch.frombuffer(data, dtype=tensor.dtype.to_torch()).view(tensor.shape).clone()

    def description(self, name: str) -> dict[str, Any]:
        """What a composite tensor says of itself. For one that is stored by shard, any shard's."""
        if self.is_by_shard(name):
            names = [f"{name}/{part}/{DESCRIPTION}" for part in self.saved.children(name)]
            name = next(each for each in names if each in self.saved.stored).rpartition("/")[0]
        description = self.peek(f"{name}/{DESCRIPTION}")
        shape = description.get("shape") if isinstance(description, dict) else None
        if type(shape) is not tuple or not all(type(size) is int and size >= 0 for size in shape):
            raise self.plan.malformed(name)
        return dict(description)

    def shape_of(self, name: str) -> Shape:
        shape: Shape = self.description(name)["shape"]
        return shape


def noted_keys(encoded: list[Json] | None) -> dict[str, Any]:
    """The keys in a note, by the parts of names that stand for them. A bad note gives none."""
    try:
        with reading_file("a note"):
            keys = list(map(decode_value, encoded or ()))
        hash(tuple(keys))
    except (DamagedError, TypeError):
        return {}
    return {key_part(key): key for key in keys}


def without_per_group(key: str, value: Any) -> Any:
    """A value with its groups in a form that code of torch takes: as DCP's named groups, or as a list."""
    if isinstance(value, PerGroup):
        if key == GROUPS and all(isinstance(settings, Mapping) for settings, _ in value.groups):
            return [{**settings, "params": list(map(unescape, names))} for settings, names in value.groups]
        return [item for item, _ in value.groups]
    if type(value) is dict and not set(map(type, value.values())) <= SCALARS:
        return {inner: without_per_group(inner, item) for inner, item in value.items()}
    if type(value) is list and not set(map(type, value)) <= SCALARS:
        return [without_per_group("", item) for item in value]
    return value
