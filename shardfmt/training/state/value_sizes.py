"""Tells what can be stored within one value from what needs a name of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch

from shardfmt.errors import UsageError
from shardfmt.format.limits import MAX_NAME_KEYS
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.plain_data import SCALARS, attributes_of, is_named_tuple, is_omegaconf, is_record
from shardfmt.training.state.keys import key_part
from shardfmt.training.state.local_shard import is_dense
from shardfmt.training.state.optimizer_protocol import is_stateful, optimizer_form
from shardfmt.training.state.tensor_forms import tensors_within
from shardfmt.training.state.wrappers import (
    ANNOTATION,
    MustMatch,
    OptimizerState,
    PerRank,
    RankZero,
    Shard,
    Stages,
)

LIST_TENSOR_BYTES = 1 << 20  # a list with more tensor data than this is stored tensor by tensor
_ARRAY_BYTES = 4 << 20  # a numpy array of more than this is stored as a tensor
_ARRAY_DTYPES = {
    numpy.dtype(code) for code in ["?", "b", "B", "h", "H", "i", "I", "q", "Q", "e", "f", "d", "F"]
}
_WRAPPERS = (Shard, PerRank, MustMatch, RankZero, Stages, OptimizerState)


def check_keys(name: str, mapping: Mapping[Any, Any]) -> None:
    """Refuse a dict whose keys cannot each be a part of a name."""
    if any(isinstance(key, torch.Tensor) for key in mapping):
        raise UsageError(f"{name} has tensors as keys, which no file can tell apart; use names or positions")
    if len(set(map(key_part, mapping))) < len(mapping):
        raise UsageError(f"{name} has two keys that are equal as text; give all its keys one type")


def is_large_array(thing: Any) -> bool:
    return type(thing) is numpy.ndarray and thing.nbytes > _ARRAY_BYTES and thing.dtype in _ARRAY_DTYPES


def is_deque_of_shards(thing: Any) -> bool:
    """A deque is one value however long it is, as a replay buffer may be, unless a value cannot hold it."""
    if type(thing) is not deque:
        return False
    return any(type(tensor) is not torch.Tensor for _, tensor in tensors_within(thing, ""))


def tensor_bytes(thing: Any, names_optimizers: bool, depth: int = 0) -> int | None:
    """The bytes of the plain tensors in `thing`, or None if anything in it needs a name of its own."""
    if isinstance(thing, torch.Tensor):
        if type(thing) is not torch.Tensor or not is_dense(thing) or thing.is_meta:
            return None
        is_trained = thing.requires_grad and thing.is_leaf
        return None if is_trained or hasattr(thing, ANNOTATION) else thing.nbytes
    if is_large_array(thing):
        return int(thing.nbytes)
    if is_omegaconf(thing) or isinstance(thing, PerGroup):
        return 0
    if isinstance(thing, _WRAPPERS) or is_stateful(thing) or is_deque_of_shards(thing):
        return None
    if names_optimizers and optimizer_form(thing) == "positions":
        return None
    is_fixed = is_record(thing) or is_named_tuple(thing)
    items: Iterable[Any] = ()
    if isinstance(thing, Mapping):
        items = thing.values()
    elif is_record(thing):
        items = attributes_of(thing).values()
    elif is_fixed or type(thing) in (list, tuple):
        items = thing
    if set(map(type, items)) <= SCALARS:
        return 0
    if depth > MAX_NAME_KEYS:
        raise UsageError(f"the state is nested more than {MAX_NAME_KEYS} deep, or contains itself")
    total = 0
    for item in items:
        if (size := tensor_bytes(item, names_optimizers, depth + 1)) is None:
            return None
        total += size
    return None if is_fixed and total else total
