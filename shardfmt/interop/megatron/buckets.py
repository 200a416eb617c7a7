"""The distributed optimizer's flat buckets, which have no names, shapes or offsets.

A bucket holds one model-parallel rank's shards in the reverse of the module's order, which depends on how the
model was built. So no order is assumed: each shard is found where the masters, rounded, equal its weight.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shardfmt.errors import DamagedError, UnsupportedError, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import MASTER
from shardfmt.interop.megatron.names import has_known_place, layer_of, module_order
from shardfmt.interop.reassembly.owners import OwnerSearch, ParameterShard, refuse_twins
from shardfmt.interop.reassembly.runs import ElementRun, FlatTensor, RunPlacement
from shardfmt.interop.reassembly.samples import Sample
from shardfmt.interop.reassembly.saved import as_dict, as_list, as_tensor
from shardfmt.interop.torch_save.read import FileTensor
from shardfmt.layout.cover import cover_fault

Bucket = dict[str, TensorInfo]
"""Flat tensors of one length: the masters under `master`, and the moments."""
ShardState = dict[ParameterShard, dict[str, list[ElementRun]]]
"""For each shard, where its master and its moments lie."""

MASTER_KEYS = ("param", "fp32_param")
_ALIGNMENT = 64


def by_module_order(twins: Sequence[ParameterShard], previous: ParameterShard | None) -> ParameterShard:
    """Of shards with equal values, such as norms that are still all ones, the next in reverse order."""
    names = [shard.name for shard in twins]
    if len(set(names)) < len(names) or not all(map(has_known_place, names)):
        return refuse_twins(twins, previous)
    earlier = [
        shard for shard in twins if previous is None or layer_of(shard.name) <= layer_of(previous.name)
    ]
    if not earlier:
        return refuse_twins(twins, previous)
    return max(earlier, key=lambda shard: module_order(shard.name))


def gathered_buffers(saved: object) -> list[list[Bucket]]:
    """The buffers that rank 0 of a data-parallel group has gathered, each as a list of its buckets."""
    buffers = []
    for optimizer in saved if isinstance(saved, list) else [saved]:  # a model with experts has two
        for index, by_dtype in as_dict(optimizer or {}, "the optimizer's state").items():
            if type(index) is int:
                buffers += [_buckets(tensors) for tensors in as_dict(by_dtype, "a buffer").values()]
    return buffers


def _buckets(saved: object) -> list[Bucket]:
    """Early releases keep a list with a tensor for each bucket, and later ones join them."""
    buckets: defaultdict[int, Bucket] = defaultdict(dict)
    for key, item in as_dict(saved, "a buffer").items():
        if key != "numel_unpadded":
            for index, flat in enumerate([item] if isinstance(item, FileTensor) else as_list(item, str(key))):
                buckets[index][state_key(str(key))] = as_tensor(flat, str(key))
    return list(buckets.values())


def state_key(key: str) -> str:
    return MASTER if key in MASTER_KEYS else key


def find_shards(search: OwnerSearch, buckets: Sequence[Bucket]) -> ShardState:
    """The state of the shards in one buffer, whose buckets are given in order."""
    found: ShardState = {}
    for bucket in buckets:
        if MASTER not in bucket:
            raise UnsupportedError("its state has no names, and no masters that would show whose it is")
        if len(bucket[MASTER].shape) != 1 or any(
            flat.shape != bucket[MASTER].shape for flat in bucket.values()
        ):
            raise DamagedError("the masters and the moments of a bucket are not flat tensors of one length")
        flats = {key: FlatTensor(tensor) for key, tensor in bucket.items()}
        for shard, start in search.walk(bucket[MASTER], _ALIGNMENT, by_module_order, list(found)).items():
            found[shard] = {key: list(flat.runs(start, shard.layout)) for key, flat in flats.items()}
    return found


def whole_state(
    weights: Mapping[str, TensorInfo], found: Sequence[ShardState], samples: Mapping[ParameterShard, Sample]
) -> dict[str, dict[str, Any]]:
    """Each parameter's state, joined from its shards'. `samples` are those of all shards of all weights."""
    shards: ShardState = {}
    for buffer in found:
        for shard, runs_by_key in buffer.items():
            shards.setdefault(shard, runs_by_key)  # replicated and tied weights are in several ranks' buckets
    # A weight without state may be frozen. But if it equals one with state, that state may really be its own.
    taken = {samples[shard] for shard in shards}
    if doubtful := [
        shard.name for shard, sample in samples.items() if shard not in shards and sample in taken
    ]:
        raise UnsupportedError(
            f"its state has no names, and other weights have the values of {list_some(doubtful, 3)}, so "
            "their order cannot be proved"
        )

    by_name: defaultdict[str, list[ParameterShard]] = defaultdict(list)
    for shard in shards:
        by_name[shard.name].append(shard)
    state: dict[str, dict[str, Any]] = {}
    for name, own in by_name.items():
        weight, keys = weights[name], shards[own[0]].keys()
        if cover_fault(weight.shape, [shard.layout for shard in own]) or any(
            shards[s].keys() != keys for s in own
        ):
            raise UnsupportedError(f"it has state for only some of the shards of {name}")
        state[name] = {}
        for key in keys:
            runs = [run for shard in own for run in shards[shard][key]]
            if len({run.stored.dtype for run in runs}) > 1:
                raise UnsupportedError(f"the shards of {name} have their {key} in different dtypes")
            state[name][key] = weight._replace(dtype=runs[0].stored.dtype, placement=RunPlacement(runs))
    return state
