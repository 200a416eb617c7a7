"""Recognises copies of optimizer state that a load gave to a rank which never updates them.

In distributed Muon, only a parameter's owner keeps its momentum. After a change of mesh a load cannot know
the new owners, so every rank gets a copy. The next save must then take the one copy that has changed.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardfmt.format.plain_data import SCALARS
from shardfmt.training.state.local_shard import is_dense, unwrapped
from shardfmt.training.state.tensor_forms import tensors_within

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK_ELEMENTS = 1 << 22

# For each optimizer and parameter, the fingerprint of each item of state that has not changed since the load.
_loaded = WeakIdKeyDictionary()


def remember_loaded(optimizer: Any, parameter: str, state: Mapping[Any, Any]) -> None:
    _loaded.setdefault(optimizer, {})[parameter] = {key: _fingerprint(item) for key, item in state.items()}


def unchanged_since_load(optimizer: Any, parameter: str, state: Mapping[Any, Any]) -> list[Any]:
    """The keys of the items that are still as a load left them. The others are not looked at again."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return []
    fingerprints = _loaded.get(optimizer, {}).get(parameter, {})
    for key in list(fingerprints):
        if key not in state or _fingerprint(state[key]) != fingerprints[key]:
            del fingerprints[key]
    return list(fingerprints)


def _fingerprint(item: Any) -> object:
    """A sum over the bits, on the tensors' own device. Writes through `.data` leave no other trace."""
    if type(item) in SCALARS:
        return repr(item)
    sums = []
    for _, tensor in tensors_within(item, ""):
        local = unwrapped(tensor)
        if not is_dense(local) or local.element_size() not in _INTEGERS:
            return object()  # equal to nothing, so it never counts as stale
        bits = local.detach().resolve_conj().resolve_neg().view(_INTEGERS[local.element_size()])
        chunks = bits.reshape(-1).split(_CHUNK_ELEMENTS)
        sums.append(int(sum(chunk.sum(dtype=torch.int64) for chunk in chunks)))
    return sums or object()
