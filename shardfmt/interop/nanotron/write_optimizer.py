"""The files of the optimizer and the scheduler. nanotron reads them by position, so order is everything."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from shardfmt.engine.offline.folder import OutputFile, small_file
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import MASTER
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.strict_json import Json
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.contents import NanotronContents
from shardfmt.interop.nanotron.paths import Rank
from shardfmt.interop.nanotron.target import OutputTopology
from shardfmt.interop.nanotron.zero import ZERO_TYPE, flat_layout
from shardfmt.interop.torch_save.write import StreamedTensor, torch_file_chunks
from shardfmt.layout import Layout
from shardfmt.layout.layout import whole_layout
from shardfmt.storage import Buffer

_PER_RANK_SINCE = "1.4"


def optimizer_files(contents: NanotronContents, target: OutputTopology, window: int) -> Iterator[OutputFile]:
    """Each rank's file and `optimizer_config.json`, or nothing if the source has no optimizer."""
    merged = contents.groups
    if merged is None:
        return
    _check_state(contents)
    sizes = target.sizes
    stages = [target.groups(merged, Rank(pp=stage)) for stage in range(sizes.pp)]
    file_bytes = [_stage_bytes(contents, target, groups) for groups in stages]

    def chunks(rank: Rank, path: str) -> Iterator[Buffer]:
        state = _state_dict(contents, target, target.groups(merged, rank), rank, window)
        return torch_file_chunks(state, folder=path.rpartition("/")[2].removesuffix(".pt"))[1]

    for rank in sizes.writers(zero=target.zero):
        path = paths.rank_path(paths.OPTIMIZER, rank, sizes, zero=target.zero)
        yield OutputFile(path, file_bytes[rank.pp], partial(chunks, rank, path))
    yield small_file(paths.OPTIMIZER_CONFIG, json.dumps(_config(contents, target, stages[0])).encode())


def _check_state(contents: NanotronContents) -> None:
    for parameter, entry in contents.state.items():
        if contents.has_masters and not isinstance(entry.get(MASTER), TensorInfo):
            raise UsageError(
                f"{parameter} has no master weights, and nanotron keeps them for all or for none"
            )
        for item in entry.values():
            if isinstance(item, TensorInfo) and item.shape not in ((), contents.weights[parameter].shape):
                raise UsageError(f"{item.name} does not have its parameter's shape, so it cannot be divided")


def _stage_bytes(contents: NanotronContents, target: OutputTopology, groups: PerGroup) -> int:
    """About what one rank's file holds."""
    shards = sum(
        target.shard(name, 0)._numel * item.dtype.itemsize
        for name in groups.by_parameter()
        for item in contents.state[name].values()
        if isinstance(item, TensorInfo) and item.shape
    )
    return shards // (target.sizes.dp if target.zero else 1)


def _layout(target: OutputTopology, parameter: str, rank: Rank) -> Layout:
    """The part of a parameter's state that a rank has."""
    shard = target.shard(parameter, rank.tp)
    return flat_layout(shard, target.sizes.dp, rank.dp) if target.zero else shard


def _state_dict(
    contents: NanotronContents, target: OutputTopology, groups: PerGroup, rank: Rank, window: int
) -> dict[str, Any]:
    """What nanotron's optimizer would have saved on one rank."""

    def streamed(key: str, item: Any, layout: Layout) -> Any:
        if not isinstance(item, TensorInfo):
            return item
        if key == "step" or item.shape != layout.unsharded_shape:
            layout = whole_layout(item.shape)
        return StreamedTensor(item.dtype, layout.shape, partial(contents.source.stream, item, layout, window))

    indices: dict[str, int] = {}
    state, names, masters = {}, {}, {}
    for parameter in groups.by_parameter():
        layout = _layout(target, parameter, rank)
        if target.zero and not layout._numel:
            continue  # a rank whose range of a parameter is empty leaves it out, but keeps its group
        index = indices[parameter] = len(indices)
        entry = {key: streamed(key, item, layout) for key, item in contents.state[parameter].items()}
        if MASTER in entry:
            masters[parameter] = entry.pop(MASTER)
        if entry:
            state[index] = entry
            names[index] = parameter

    param_groups = []
    for settings, parameters in groups.groups:
        param_groups.append({**settings, "params": [indices[name] for name in parameters if name in indices]})
    saved: dict[str, Any] = {"state": state, "param_groups": param_groups, "names": names}
    if contents.has_masters:
        saved["gradient_accumulator"] = masters
    return saved


def _config(contents: NanotronContents, target: OutputTopology, first_stage: PerGroup) -> Json:
    """`optimizer_config.json`. Every number in it is a string, and it describes only rank 0's parameters."""
    sizes = target.sizes
    counts = {"tp_size": sizes.tp, "dp_size": sizes.dp, "pp_size": sizes.pp, "expert_parallel_size": 1}
    parallelism = {key: str(size) for key, size in counts.items()}
    if not target.zero:
        kind = "OptimizerFromGradientAccumulator" if contents.has_masters else "NamedOptimizer"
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


def scheduler_files(contents: NanotronContents, target: OutputTopology) -> Iterator[OutputFile]:
    """The scheduler's state: one file for each rank, or in early versions one for all."""
    state, dialect, sizes = contents.scheduler, contents.dialect, target.sizes
    if state is None:
        return

    def encode(rank: Rank) -> bytes:
        plain = dict(state)
        for key, value in state.items():
            if isinstance(value, PerGroup):
                plain[key] = [item for item, _ in target.groups(value, rank).groups]
        return b"".join(map(bytes, torch_file_chunks(plain)[1]))

    per_rank = dialect.scheduler_per_rank
    if per_rank is None:
        per_rank = dialect.version >= _PER_RANK_SINCE
    if not per_rank:
        yield small_file(paths.SINGLE_SCHEDULER, encode(Rank()))
        return
    for rank in sizes.writers(zero=False):
        yield small_file(paths.rank_path(paths.SCHEDULER_FOLDER, rank, sizes), encode(rank))
