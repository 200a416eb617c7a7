"""The files of the optimizer and the scheduler. nanotron reads them by position, so order is everything."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from shardfmt.engine.output import OutputFile, small_file
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.groups import PerGroup
from shardfmt.format.optimizers import MASTER
from shardfmt.format.strict_json import Json
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.contents import Contents
from shardfmt.interop.nanotron.paths import Rank
from shardfmt.interop.nanotron.target import Target
from shardfmt.interop.nanotron.zero import ZERO_TYPE, flat_layout
from shardfmt.interop.torch_file import StreamedTensor, torch_file_chunks
from shardfmt.layout import Layout
from shardfmt.storage import Buffer

_PER_RANK_SINCE = "1.4"


def has_masters(contents: Contents) -> bool:
    return any(MASTER in entry for entry in contents.state.values())


def optimizer_files(contents: Contents, target: Target, window: int) -> Iterator[OutputFile]:
    merged = contents.groups
    if merged is None:
        return
    _check_state(contents)
    sizes = target.sizes
    stages = [target.groups(merged, Rank(pp=stage)) for stage in range(sizes.pp)]
    loads = [_stage_bytes(contents, target, groups) for groups in stages]

    def chunks(rank: Rank, path: str) -> Iterator[Buffer]:
        state = _state_dict(contents, target, target.groups(merged, rank), rank, window)
        return torch_file_chunks(state, folder=path.rpartition("/")[2].removesuffix(".pt"))[1]

    for rank in sizes.writers(zero=target.zero):
        path = paths.rank_path(paths.OPTIMIZER, rank, sizes, zero=target.zero)
        yield OutputFile(path, loads[rank.pp], partial(chunks, rank, path))
    yield small_file(paths.OPTIMIZER_CONFIG, json.dumps(_config(contents, target, stages[0])).encode())


def _check_state(contents: Contents) -> None:
    masters = has_masters(contents)
    for parameter, entry in contents.state.items():
        if masters and not isinstance(entry.get(MASTER), TensorInfo):
            raise UsageError(
                f"{parameter} has no master weights, and nanotron keeps them for all or for none"
            )
        for item in entry.values():
            if isinstance(item, TensorInfo) and item.shape not in ((), contents.weights[parameter].shape):
                raise UsageError(f"{item.name} does not have its parameter's shape, so it cannot be divided")


def _stage_bytes(contents: Contents, target: Target, groups: PerGroup) -> int:
    """About what one rank's file holds."""
    shards = sum(
        target.shard(name, 0)._numel * item.dtype.itemsize
        for name in groups.by_parameter()
        for item in contents.state[name].values()
        if isinstance(item, TensorInfo) and item.shape
    )
    return shards // (target.sizes.dp if target.zero else 1)


def _layout(target: Target, parameter: str, rank: Rank) -> Layout:
    shard = target.shard(parameter, rank.tp)
    return flat_layout(shard, target.sizes.dp, rank.dp) if target.zero else shard


def _state_dict(
    contents: Contents, target: Target, groups: PerGroup, rank: Rank, window: int
) -> dict[str, Any]:
    def streamed(key: str, item: Any, layout: Layout) -> Any:
        if not isinstance(item, TensorInfo):
            return item
        part = layout if item.shape == layout.unsharded_shape and key != "step" else None
        chunks = partial(contents.source.stream, item, part, window)
        return StreamedTensor(item.dtype, item.shape if part is None else part.shape, chunks)

    layouts = {name: _layout(target, name, rank) for name in groups.by_parameter()}
    # A rank whose range of a parameter is empty leaves the parameter out, but keeps its group.
    held = {name: layout for name, layout in layouts.items() if layout._numel or not target.zero}
    indices = {name: index for index, name in enumerate(held)}
    state = {name: {k: streamed(k, v, held[name]) for k, v in contents.state[name].items()} for name in held}
    masters = {name: entry.pop(MASTER) for name, entry in state.items() if MASTER in entry}
    return {
        "state": {indices[name]: entry for name, entry in state.items() if entry},
        "param_groups": [
            {**settings, "params": [indices[name] for name in names if name in held]}
            for settings, names in groups.groups
        ],
        "names": {indices[name]: name for name, entry in state.items() if entry},
        **({"gradient_accumulator": masters} if has_masters(contents) else {}),
    }


def _config(contents: Contents, target: Target, first_stage: PerGroup) -> Json:
    """Every number in it is a string, and it describes rank 0's parameters alone."""
    sizes = target.sizes
    counts = {"tp_size": sizes.tp, "dp_size": sizes.dp, "pp_size": sizes.pp, "expert_parallel_size": 1}
    parallelism = {key: str(size) for key, size in counts.items()}
    if not target.zero:
        kind = "OptimizerFromGradientAccumulator" if has_masters(contents) else "NamedOptimizer"
        return {"type": kind, "parallelism": parallelism, "configs": {}}

    def offsets(name: str) -> dict[str, list[str]]:
        ranges = (_layout(target, name, Rank(dp=dp)).flat_range or (0, 0) for dp in range(sizes.dp))
        return {str(dp): [str(start), str(stop)] for dp, (start, stop) in enumerate(ranges) if start < stop}

    names = first_stage.by_parameter()
    configs = {
        "param_name_to_dp_rank_offsets": {name: offsets(name) for name in names},
        "orig_param_shapes": {name: list(map(str, target.shard(name, 0).shape)) for name in names},
    }
    return {"type": ZERO_TYPE, "parallelism": parallelism, "configs": configs}


def scheduler_files(contents: Contents, target: Target) -> Iterator[OutputFile]:
    state, dialect, sizes = contents.scheduler, contents.dialect, target.sizes
    if state is None:
        return

    def encode(rank: Rank) -> bytes:
        lists = {
            key: target.groups(value, rank) for key, value in state.items() if isinstance(value, PerGroup)
        }
        plain = state | {key: [item for item, _ in value.groups] for key, value in lists.items()}
        return b"".join(map(bytes, torch_file_chunks(plain)[1]))

    per_rank = dialect.scheduler_per_rank
    if not (dialect.version >= _PER_RANK_SINCE if per_rank is None else per_rank):
        yield small_file(paths.SINGLE_SCHEDULER, encode(Rank()))
        return
    for rank in sizes.writers(zero=False):
        yield small_file(paths.rank_path(paths.SCHEDULER_FOLDER, rank, sizes), encode(rank))
