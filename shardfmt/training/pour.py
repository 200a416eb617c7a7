"""Puts the tensors inside a loaded value into the memory that the trainer already holds for them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardfmt.training.tree import child_name

Claim = Callable[[int], bool]
"""Whether this load has not yet written to an address. From then on, it has."""


def is_placeholder(tensor: torch.Tensor, shape: tuple[int, ...], floating: bool) -> bool:
    """Whether `tensor` cannot take saved elements even by a cast, as a sum that starts at an integer 0."""
    expanded = any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
    return (
        expanded or tensor.is_meta or tensor.shape != shape or (floating and not tensor.is_floating_point())
    )


def casts(name: str, saved: Any, current: Any) -> Iterator[tuple[str, torch.dtype, torch.dtype]]:
    """The tensors whose dtype `poured` would change."""
    tensors = isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor)
    differ = tensors and saved.dtype != current.dtype
    if differ and not is_placeholder(current, saved.shape, saved.is_floating_point()):
        yield name, saved.dtype, current.dtype
    for key in _shared_keys(saved, current):
        yield from casts(child_name(name, key), saved[key], current[key])


def poured(saved: Any, current: Any, claim: Claim) -> Any:
    """`saved`, but with its tensors copied into those of `current` that have the same place and shape."""
    if isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor):
        return _poured_tensor(saved, current, claim)
    items = list(saved) if type(saved) is tuple else saved
    for key in _shared_keys(saved, current):
        items[key] = poured(saved[key], current[key], claim)
    if type(saved) is dict and type(current) is defaultdict:
        return defaultdict(current.default_factory, items)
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


def _poured_tensor(saved: torch.Tensor, current: torch.Tensor, claim: Claim) -> torch.Tensor:
    with torch.inference_mode(False):
        saved = saved if current.is_meta else saved.to(current.device)
        if is_placeholder(current, saved.shape, saved.is_floating_point()):
            return saved
        saved = saved.to(current.dtype)
    if not claim(current.data_ptr()):  # one tensor in two places, as in `[t] * n`, can take one value
        return current if torch.equal(current, saved) else saved
    with torch.inference_mode():  # which permits writing to parameters and to inference tensors
        current.detach().copy_(saved)
    return current
