"""What a tensor was beyond its elements: its kind of device, its strides and its mesh.

A save notes these for tensors that a fresh object may not have made yet, and a load makes them alike.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.format.plain_data import NOT_PLAIN, SCALARS, plain_form
from shardfmt.format.state_notes import NO_NOTE, Note
from shardfmt.training.adapters.dtensor import mesh_of, plain_placements
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.local_shard import LocalShard, is_dense

PARAMETER = "Parameter"  # in the `types` of a tensor's note

_MAX_SPAN = 64  # times its elements: a thinner slice of a larger tensor comes back compact


def form_of(
    local: torch.Tensor, usual_device: str = "cpu", usual_strides: Sequence[int] | None = None
) -> Note:
    """What sets a dense tensor apart from a usual one, which is contiguous by default."""
    note = Note()
    if local.device.type != usual_device:
        note.device = local.device.type
    if not is_dense(local):
        return note
    is_usual = local.is_contiguous() if usual_strides is None else local.stride() == tuple(usual_strides)
    if not is_usual and local.numel():
        note.strides = list(local.stride())
    return note


def add_mesh(note: Note, original: Any) -> Note:
    """Add how a DTensor or ShardedTensor is divided. Any other tensor leaves the note as it is."""
    if torch_compat.is_dtensor(original):
        note.mesh = list(mesh_of(original.device_mesh).sizes)
        known = all(each.is_replicate() or torch_compat.split_factor(each) for each in original.placements)
        note.placements = plain_placements(original) if known else None
    elif torch_compat.is_sharded_tensor(original):
        note.mesh = []
    return note


class TensorDescriber:
    """Makes the notes for tensors that belong to no module and no optimizer. Like DTensors share one."""

    def __init__(self) -> None:
        self._of_dtensors: dict[tuple[object, ...], Note] = {}

    def describe(self, shard: LocalShard) -> Note:
        local, original = shard.tensor, shard.original
        has_usual_strides = is_dense(local) and local.is_contiguous()
        if local is original and local.is_cpu and has_usual_strides:
            return NO_NOTE
        if not torch_compat.is_dtensor(original):
            return add_mesh(form_of(local), original)
        mesh = original.device_mesh
        if not has_usual_strides:
            return add_mesh(form_of(local, mesh.device_type), original)
        key = (id(mesh), original.placements, original.ndim, local.device)
        note = self._of_dtensors.get(key)
        if note is None:
            note = self._of_dtensors[key] = add_mesh(form_of(local, mesh.device_type), original)
        return note


def tensors_within(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors inside a value, each with the name that it would have if it were stored by itself."""
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    if type(value) in SCALARS:
        return
    plain = value if type(value) in (dict, list, tuple, deque) else plain_form(value)
    if plain is NOT_PLAIN or not isinstance(plain, dict | list | tuple | deque):
        return
    for key, item in plain.items() if isinstance(plain, dict) else enumerate(plain):
        if type(item) not in SCALARS:
            yield from tensors_within(item, child_name(name, key))


def dicts_within(value: Any, name: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    """A value if it is a dict, and the dicts in its dicts, lists and tuples, each with its name."""
    if isinstance(value, dict):
        yield name, value
    elif not isinstance(value, list | tuple):
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) not in SCALARS:
            yield from dicts_within(item, child_name(name, key))


def map_tensors(value: Any, name: str, change: Callable[[str, torch.Tensor], Any]) -> Any:
    """A decoded value with each of its tensors changed. Its lists and dicts are changed in place."""
    if isinstance(value, torch.Tensor):
        return change(name, value)
    if not isinstance(value, dict | list | deque) and type(value) is not tuple:
        return value
    items: Any = list(value) if type(value) is tuple else value
    for key in list(items) if isinstance(items, Mapping) else range(len(items)):
        if type(items[key]) not in SCALARS:
            items[key] = map_tensors(items[key], child_name(name, key), change)
    return tuple(items) if type(value) is tuple else items


def empty_with_strides(
    shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A tensor with these strides, or with its dimensions in their order if the strides do not fit it."""
    if strides is None or len(strides) != len(shape) or not all(0 < step < 1 << 60 for step in strides):
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True) if size)
    if not may_overlap(shape, strides) and span <= _MAX_SPAN * math.prod(shape):
        return torch.empty(span, dtype=dtype, device=device).as_strided(tuple(shape), tuple(strides))
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    compact = torch.empty([shape[dim] for dim in order], dtype=dtype, device=device)
    return compact.permute([order.index(dim) for dim in range(len(shape))])


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether several elements may share one place in memory, as after `expand` or `unfold`."""
    span = 1
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1:
            if step < span:
                return True
            span += (size - 1) * step
    return False


def has_strides(tensor: torch.Tensor, strides: Sequence[int] | None) -> bool:
    """Whether a live tensor has the strides of a note. Any will do if the note has none."""
    return strides is None or list(tensor.stride()) == list(strides)
