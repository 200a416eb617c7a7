"""Copies the tensors inside a loaded value into the memory that the trainer already holds for them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.local_shard import is_dense
from shardfmt.training.state.tensor_forms import may_overlap

Reserve = Callable[[int], bool]
"""Reserves a memory address for this load. Returns False if it is already taken."""


def is_placeholder(tensor: torch.Tensor, shape: tuple[int, ...], floating: bool) -> bool:
    """Whether `tensor` cannot take saved elements even by a cast, as a sum that starts at an integer 0."""
    if tensor.is_meta or tensor.shape != shape or (floating and not tensor.is_floating_point()):
        return True
    return not tensor.is_contiguous() and may_overlap(tensor.shape, tensor.stride())


def _can_take(current: Any, saved: torch.Tensor) -> bool:
    is_plain = not torch_compat.is_dtensor(current) and is_dense(current)
    return is_plain and not is_placeholder(current, saved.shape, saved.is_floating_point())


def casts(name: str, saved: Any, current: Any) -> Iterator[tuple[str, torch.Tensor, torch.dtype]]:
    """The saved tensors whose dtype `copy_into` would change, each with its name and its new dtype."""
    are_tensors = isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor)
    if are_tensors and saved.dtype != current.dtype and _can_take(current, saved):
        yield name, saved, current.dtype
    for key in _shared_keys(saved, current):
        yield from casts(child_name(name, key), saved[key], current[key])


def copy_into(saved: Any, current: Any, reserve: Reserve, keep_form: bool = False) -> Any:
    """`saved`, but with its tensors copied into those of `current` that have the same place and shape.

    With `keep_form`, a live tensor is used only if it also has the saved dtype and strides.
    """
    if isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor):
        return _copy_tensor(saved, current, reserve, keep_form)
    keys = _shared_keys(saved, current)
    if not keys:
        return saved
    items = list(saved) if type(saved) is tuple else saved
    for key in keys:
        items[key] = copy_into(saved[key], current[key], reserve, keep_form)
    return tuple(items) if type(saved) is tuple else items


def _shared_keys(saved: Any, current: Any) -> list[Any]:
    """Where both have something that may be or hold a tensor."""
    if type(saved) in (list, tuple) and type(current) in (list, tuple):
        keys: Any = range(min(len(saved), len(current)))
    elif isinstance(saved, dict) and isinstance(current, dict):
        keys = [key for key in saved if key in current]
    else:
        return []
    return [key for key in keys if isinstance(saved[key], torch.Tensor | dict | list | tuple)]


def _copy_tensor(
    saved: torch.Tensor, current: torch.Tensor, reserve: Reserve, keep_form: bool
) -> torch.Tensor:
    with torch.inference_mode(False):
        if not current.is_meta and not (keep_form and not saved.is_cpu):
            saved = saved.to(current.device)
        if not _can_take(current, saved):
            return saved
        has_other_strides = not saved.is_contiguous() and saved.stride() != current.stride()
        if keep_form and (
            has_other_strides or (saved.dtype, saved.device) != (current.dtype, current.device)
        ):
            return saved
        saved = saved.to(current.dtype)
    if not reserve(current.data_ptr()):  # one tensor in two places, as in `[t] * n`, can take one value
        return current if torch.equal(current, saved) else saved
    with torch.inference_mode():  # which permits writing to parameters and to inference tensors
        current.detach().copy_(saved)
    return current
