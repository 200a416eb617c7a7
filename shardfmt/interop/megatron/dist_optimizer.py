"""The optimizer of the format `torch_dist`: state in its weights' form, or in buckets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, UnsupportedError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import MASTER
from shardfmt.format.strict_json import reading_file
from shardfmt.interop.megatron import buckets
from shardfmt.interop.megatron.items import SortedItems
from shardfmt.interop.megatron.stacked import unstack
from shardfmt.interop.reassembly.owners import OwnerSearch, ParameterShard
from shardfmt.interop.reassembly.samples import can_round, take_sample
from shardfmt.interop.torch_save.read import small_read_threads

_MOST_CHECKED_MASTERS = 256


def read_state(
    source: Source,
    items: SortedItems,
    shards: list[ParameterShard],
    weights: Mapping[str, TensorInfo],
    args: Mapping[str, Any],
) -> dict[str, dict[str, Any]]:
    """Each parameter's master and moments. If they cannot be named, an `UnsupportedError` says why."""
    if items.unknown_state:
        raise UnsupportedError(f"its state is in a form that is not known, such as {items.unknown_state[0]}")
    state = _model_space_state(items, weights)
    if not args.get("fp8_param_gather"):  # such weights have been through 8 bits
        _check_masters(source, state, weights)
    buffers = [[found[index] for index in sorted(found)] for found in items.buffers.values()]
    with reading_file(source.url):
        for saved in items.gathered.values():
            buffers += buckets.gathered_buffers(saved)
    if buffers:
        search = OwnerSearch(source, {shard: weights[shard.name] for shard in shards})
        found = run_all(
            lambda each: buckets.find_shards(search, each), buffers, small_read_threads(source.store)
        )
        state |= buckets.whole_state(weights, found, search.samples)
    return state


def _model_space_state(items: SortedItems, weights: Mapping[str, TensorInfo]) -> dict[str, Any]:
    state: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    shapes = {key: weight.shape for key, weight in items.weights.items()}
    for kind, tensors in items.model_space.items():
        if stray := [key for key in tensors if key not in shapes]:
            raise UnsupportedError(f"it has state for {stray[0]}, which is not among the weights")
        try:
            unstacked = unstack(tensors, shapes)
        except DamagedError as error:  # some optimizers keep state of other shapes
            raise UnsupportedError(str(error)) from None
        for name, tensor in unstacked.items():
            if name not in weights or tensor.shape != weights[name].shape:
                raise UnsupportedError(f"its {kind} of {name} does not have the shape of a weight")
            state[name][kind] = tensor._replace(hint=weights[name].hint)
    return dict(state)


def _check_masters(source: Source, state: Mapping[str, Any], weights: Mapping[str, TensorInfo]) -> None:
    """Hold masters from all over the model against their weights.

    megatron-core 0.16 writes `fully_reshardable` state at wrong offsets once a bucket before the last is
    padded.
    """
    names = [name for name in weights if MASTER in state.get(name, ())]

    def fits(name: str) -> bool:
        master, weight = state[name][MASTER], weights[name]
        if not master.dtype.floating:
            raise UnsupportedError(f"the master of {name} has only the bits that its weight lacks")
        if not can_round(master.dtype, weight.dtype):
            return True
        return take_sample(source, master).rounds_to(take_sample(source, weight))

    checked = names[:: 1 + len(names) // _MOST_CHECKED_MASTERS]
    for name, fit in zip(checked, run_all(fits, checked, small_read_threads(source.store)), strict=True):
        if not fit:
            raise UnsupportedError(
                f"the master of {name}, rounded, is not its weight, so the state is misplaced or from "
                "another step. Megatron can write it so as fully_reshardable, with overlap_grad_reduce"
            )
