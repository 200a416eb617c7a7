"""Gives an object's load code tensors that are not the object's own, as `torch.load` would.

A load fills an object's tensors in place, and these are also the tensors in its state dict. Load code that
resets the object before it reads the dict would thus erase what was loaded.

Filling them only afterwards would break the objects that count on it, as DCP lets them. So the two kinds of
load code that the filling misleads are recognised by what they leave behind.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardfmt.errors import UsageError, warn
from shardfmt.format.plain_data import SCALARS
from shardfmt.training.state.live_types import mapping_like
from shardfmt.training.state.local_shard import address_of, is_dense
from shardfmt.training.state.optimizer_protocol import optimizer_form
from shardfmt.training.state.tensor_forms import tensors_within
from shardfmt.training.state.weights import StateWeights

_COPY_BYTES = 256 << 20  # for one object. Its larger tensors are handed over as they are
_SEARCH_ITEMS = 4096
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextmanager
def with_own_copies(loaded: Any, live: Any, weights: StateWeights, owner: object, name: str) -> Iterator[Any]:
    """`loaded`, with a copy in the place of each tensor that is also in `live`.

    Afterwards each copy that still equals its original shares the original's memory. So an object that keeps
    the copy stays tied to all that holds the original.
    """
    originals = _choose(loaded, live, weights)
    with torch.inference_mode(False):
        copies = {id(tensor): tensor.clone() for tensor in originals}
    before = _tensor_attributes(owner) if copies else {}
    yield _map_tensors(loaded, lambda tensor: copies.get(id(tensor), tensor)) if copies else loaded
    if before:
        _check_outcome(name, before, _tensor_attributes(owner), copies)
    for tensor in originals:
        if _same_bits(copies[id(tensor)], tensor):
            copies[id(tensor)].data = tensor


def _tensor_attributes(owner: object) -> dict[str, torch.Tensor]:
    """The tensors that an object has as attributes, or directly within those."""
    found = {}
    for attribute, item in getattr(owner, "__dict__", {}).items():
        if isinstance(item, torch.Tensor):
            found[attribute] = item
        elif isinstance(item, dict | list | tuple) and len(item) <= _SEARCH_ITEMS:
            for key, each in item.items() if isinstance(item, dict) else enumerate(item):
                if isinstance(each, torch.Tensor):
                    found[f"{attribute}[{key!r}]"] = each
    return found


def _check_outcome(
    name: str,
    before: dict[str, torch.Tensor],
    after: dict[str, torch.Tensor],
    copies: dict[int, torch.Tensor],
) -> None:
    """Find a sum that has counted the saved tensor twice, and a constant that it has overwritten."""
    filled = {path: tensor for path, tensor in before.items() if id(tensor) in copies and path in after}
    replaced = {id(tensor): path for path, tensor in filled.items() if after[path] is not tensor}
    for path, tensor in filled.items():
        if _is_doubled(after[path], copies[id(tensor)]):
            raise UsageError(
                f"the load_state_dict of {name} adds to `{path}`, which was already filled in place, so the "
                "state is partly loaded; make it assign or copy_ the saved tensor, or call zero_ first"
            )
        if after[path] is tensor and id(tensor) in replaced:
            warn(
                f"{name}: `{path}` was the same tensor as `{replaced[id(tensor)]}`, and was filled in place "
                "with it; if it must keep its value, give it a tensor of its own with clone()"
            )


def _is_doubled(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    is_alike = type(tensor) is torch.Tensor and is_dense(tensor) and tensor.shape == saved.shape
    if tensor is saved or not is_alike or tensor.device != saved.device or _same_bits(tensor, saved):
        return False
    wide = torch.complex64 if tensor.is_complex() or saved.is_complex() else torch.float32
    return bool(saved.to(wide).any()) and torch.equal(tensor.to(wide), 2 * saved.to(wide))


def _choose(loaded: Any, live: Any, weights: StateWeights) -> list[torch.Tensor]:
    """The plain tensors that belong to the object alone, as far as the limit allows."""
    candidates: dict[int, torch.Tensor] = {}
    _map_tensors(loaded, lambda tensor: candidates.setdefault(id(tensor), tensor))
    own = []
    for _, tensor in tensors_within(live, "") if candidates else ():
        is_plain = type(tensor) is torch.Tensor and address_of(tensor) and not tensor.is_inference()
        is_data = is_plain and not tensor.requires_grad and not weights.is_module_address(address_of(tensor))
        if is_data and candidates.pop(id(tensor), None) is not None:
            own.append(tensor)
    chosen, room = [], _COPY_BYTES
    for tensor in sorted(own, key=lambda each: each.nbytes):
        room -= tensor.nbytes
        if room >= 0:
            chosen.append(tensor)
    return chosen


def _map_tensors(item: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A container that changes is made anew, since it may be live. Optimizer state is left alone."""
    if isinstance(item, torch.Tensor):
        return change(item)
    is_dict = isinstance(item, dict) and not optimizer_form(item)
    if not is_dict and type(item) not in (list, tuple):
        return item
    old = list(item.values()) if is_dict else item
    if set(map(type, old)) <= SCALARS:
        return item
    new = [_map_tensors(each, change) for each in old]
    if all(after is before for after, before in zip(new, old, strict=True)):
        return item
    return mapping_like(item, dict(zip(item, new, strict=True))) if is_dict else type(item)(new)


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.device) != (second.dtype, second.device):
        return False
    if first.is_complex():
        return torch.equal(first, second)
    integers = _INTEGERS[first.element_size()]
    return torch.equal(first.resolve_neg().view(integers), second.resolve_neg().view(integers))
