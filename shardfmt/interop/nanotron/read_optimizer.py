"""Reads the `optimizer` folder. Its files have no slice pairs: each tensor lies as its weight does."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfmt.engine.read.headers import read_range
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, MismatchError, list_some
from shardfmt.format import strict_json
from shardfmt.format.catalogue import InlineValue, PieceInfo, Placement, TensorInfo
from shardfmt.format.lenient_text import MAX_TYPED_BYTES, read_typed_json
from shardfmt.format.optimizers import MASTER
from shardfmt.format.param_groups import PerGroup, merge_trees
from shardfmt.format.strict_json import Json, count, damaged, expect, reading_file, short_repr
from shardfmt.format.values import encode_value
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.paths import Rank, Topology
from shardfmt.interop.nanotron.read_weights import SavedWeight, first_rank_only
from shardfmt.interop.nanotron.zero import FLAT, ZERO_TYPE, flat_layout
from shardfmt.interop.torch_save.read import FileTensor, read_archive
from shardfmt.interop.torch_save.zip import Archive
from shardfmt.layout import Hint, Layout, Rule
from shardfmt.layout.layout import whole_layout
from shardfmt.layout.mesh import MAX_RANKS
from shardfmt.storage import Store

_SIZE_KEYS = ("pp_size", "dp_size", "tp_size", "expert_parallel_size")


class _OptimizerFile(NamedTuple):
    """The content of one rank's file. Its tensors have not been read."""

    rank: Rank
    path: str
    groups: PerGroup
    state: dict[str, dict[str, Any]]
    """For each parameter that the rank holds some of: its moments, its step and its master."""
    step: bytes
    """The step count of its first parameter."""


@dataclass
class OptimizerFiles:
    """The optimizer of all ranks, with its tensors and values under their names in the catalogue."""

    sizes: Topology
    groups: list[PerGroup] = field(default_factory=list)
    """Those of each stage."""
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    values: dict[str, InlineValue] = field(default_factory=dict)


def read_optimizer(
    store: Store,
    sizes: Topology,
    weights: Mapping[str, SavedWeight],
    assumed: Sequence[list[str]],
    threads: int,
) -> OptimizerFiles | None:
    """Read every rank's file, and check that they belong together. None if there is no optimizer at all.

    Args:
        assumed: Each stage's parameters as the model's config implies them, for files that name none.
    """
    found = paths.files_in(store, paths.OPTIMIZER)
    if not found:
        return None
    if found.pop(paths.OPTIMIZER_CONFIG, None) is None:
        raise paths.incomplete(store, [paths.OPTIMIZER_CONFIG])
    sizes, zero = _read_config(store, sizes)
    ranks = {
        paths.rank_path(paths.OPTIMIZER, rank, sizes, zero=zero): rank for rank in sizes.writers(zero=zero)
    }
    paths.check_files(store, found, ranks)
    on_first_rank = first_rank_only(weights)

    def read(path: str) -> _OptimizerFile:
        rank = ranks[path]
        parameters = [name for name in assumed[rank.pp] if rank.tp == 0 or name not in on_first_rank]
        return _read_file(store, path, rank, parameters)

    files = run_all(read, ranks, threads)
    optimizer = OptimizerFiles(sizes)
    for _, stage in itertools.groupby(files, key=lambda file: file.rank.pp):
        _add_stage(store, optimizer, list(stage), weights, zero)
    if stale := [file.path for file in files if file.step and files[0].step and file.step != files[0].step]:
        raise damaged(store.url(stale[0]), f"it comes from another step than {files[0].path}")
    optimizer.values[paths.GROUPS_VALUE] = merged_value(store.url(paths.OPTIMIZER), optimizer.groups)
    return optimizer


def merged_value(folder: str, stages: Sequence[Any]) -> InlineValue:
    """One value from those of several ranks, which may differ only in their parameters."""
    try:
        with reading_file(folder):
            return InlineValue(merge_trees([encode_value(stage, "what it holds") for stage in stages]))
    except MismatchError as error:
        raise damaged(folder, f"its files disagree: {error}") from None


def _read_config(store: Store, known: Topology) -> tuple[Topology, bool]:
    """The sizes that `optimizer_config.json` states, and whether it is that of ZeRO-1."""
    data = store.read(paths.OPTIMIZER_CONFIG, MAX_TYPED_BYTES)
    with reading_file(store.url(paths.OPTIMIZER_CONFIG)):
        config = read_typed_json(data)
        stated = {"expert_parallel_size": 1, **strict_json.field(config, "parallelism", dict)}
        sizes = Topology(*(_number(stated.get(key), key) for key in _SIZE_KEYS))
        zero = strict_json.field(config, "type", str) == ZERO_TYPE
        if sizes[:3] != known[:3] or known.expert not in (1, sizes.expert):
            raise DamagedError(f"it is for {sizes}, and the rest of the checkpoint for {known}")
        return sizes.checked(), zero


def _number(text: Json, key: str) -> int:
    """nanotron writes these numbers as strings."""
    if type(text) is str and re.fullmatch("[0-9]{1,8}", text):
        text = int(text)
    return count(text, repr(key), MAX_RANKS, least=1)


def _read_file(store: Store, path: str, rank: Rank, assumed: list[str]) -> _OptimizerFile:
    archive = Archive(store, path)
    if paths.name_other_ranks(archive.saved_as, path):  # nothing else in a file tells whose shards it holds
        raise damaged(archive.url, f"it is another rank's, saved as {short_repr(archive.saved_as)}")
    saved = read_archive(archive)
    with reading_file(store.url(path)):
        saved = mapping(saved, "what it holds")
        masters = mapping(saved.get("gradient_accumulator", {}), "'gradient_accumulator'")
        groups = [mapping(group, "a group") for group in strict_json.field(saved, "param_groups", list)]
        members = [strict_json.counts(group.pop("params", None), "a group's 'params'") for group in groups]
        names = _names(list(itertools.chain(*members)), saved.get("names"), list(masters) or assumed)
        moments = mapping(saved.get("state"), "'state'")
        if moments.keys() - names.keys() or (masters and masters.keys() != set(names.values())):
            raise DamagedError("its state, its masters and its groups are not for the same parameters")
        state = {
            name: mapping(moments.get(index, {}), "a parameter's state") for index, name in names.items()
        }
        if any(type(key) is not str or key == MASTER for entry in state.values() for key in entry):
            raise DamagedError(f"the keys of a parameter's state must be strings other than {MASTER!r}")
    for name, master in masters.items():
        state[name][MASTER] = master
    named = [(group, [names[i] for i in indices]) for group, indices in zip(groups, members, strict=True)]
    return _OptimizerFile(rank, path, PerGroup(named), state, _first_step(store, state))


def mapping(saved: Any, what: str) -> dict[Any, Any]:
    """A plain copy of what must be some kind of dict."""
    if not isinstance(saved, dict):
        raise DamagedError(f"{what} must be a dict, not {short_repr(saved)}")
    return dict(saved)


def _names(indices: list[int], saved: Any, assumed: list[str]) -> dict[int, str]:
    """The parameter at each index. nanotron names only those with state, so none before the first step."""
    names = {index: expect(name, str, "a name") for index, name in mapping(saved, "'names'").items()}
    if len(names) < len(indices) == len(assumed):
        names = dict(zip(indices, assumed, strict=True)) | names
    if names.keys() != set(indices) or len(set(names.values())) != len(indices):
        raise DamagedError("its names do not match the parameters of its groups one to one")
    return {index: names[index] for index in indices}


def _first_step(store: Store, state: Mapping[str, Mapping[str, Any]]) -> bytes:
    """The bytes of the first parameter's step count, by which files of different steps are told apart."""
    step = next(iter(state.values()), {}).get("step")
    if not isinstance(step, FileTensor) or step.shape:
        return b""
    return read_range(store, step.file, step.offset, step.dtype.itemsize)


def _add_stage(
    store: Store,
    optimizer: OptimizerFiles,
    files: list[_OptimizerFile],
    weights: Mapping[str, SavedWeight],
    zero: bool,
) -> None:
    """Add the state that the files of one pipeline stage hold."""
    first = files[0]  # the first data replica has some of every parameter
    if missing := [name for name in first.state if name not in weights]:
        raise paths.incomplete(store, [f"the weight {name}, which {first.path} names" for name in missing])
    settings = first.groups.by_parameter()
    for file in files:
        if odd := [name for name, group in file.groups.by_parameter().items() if settings.get(name) != group]:
            raise damaged(store.url(file.path), f"it disagrees with {first.path} on {list_some(odd, 3)}")
    on_earlier_stages = {name for groups in optimizer.groups for name in groups.by_parameter()}
    optimizer.groups.append(first.groups)

    on_first_rank = first_rank_only(weights)
    flat_dp = optimizer.sizes.dp if zero else None
    for parameter in first.state:
        owners = [file for file in files if file.rank.tp == 0 or parameter not in on_first_rank]
        holders = list(_holders(store, owners, parameter, weights[parameter], flat_dp))
        if parameter not in on_earlier_stages:  # each stage of a tied parameter keeps a copy of its state
            _add_state(store, optimizer, first, holders, parameter, weights[parameter], zero)


def _add_state(
    store: Store,
    optimizer: OptimizerFiles,
    first: _OptimizerFile,
    holders: list[tuple[_OptimizerFile, Layout]],
    parameter: str,
    weight: SavedWeight,
    zero: bool,
) -> None:
    """Add one parameter's state. What is the same on all ranks is taken from the stage's `first` file."""
    sizes = optimizer.sizes
    rules: tuple[Rule, ...] = weight.rules or ()
    if zero and weight.rules is not None:
        rules = (*rules, FLAT)
    hint = Hint(sizes.axes, rules) if rules else None

    for key, saved in first.state[parameter].items():
        name = paths.state_name(parameter, key)
        if not isinstance(saved, FileTensor):
            with reading_file(store.url(first.path)):
                optimizer.values[name] = InlineValue(encode_value(saved, name))
        elif key == "step" or (not saved.shape and weight.shape):
            piece = saved.piece(whole_layout(saved.shape), sizes.number(first.rank))
            optimizer.tensors[name] = TensorInfo(name, saved.dtype, saved.shape, Placement([piece]))
        else:
            placement = _placement(store, holders, parameter, key, sizes)
            optimizer.tensors[name] = TensorInfo(name, saved.dtype, weight.shape, placement, hint)


def _holders(
    store: Store, files: list[_OptimizerFile], parameter: str, weight: SavedWeight, dp: int | None
) -> Iterator[tuple[_OptimizerFile, Layout]]:
    """The files that hold some of a parameter's state, and which part. `dp` is given under ZeRO-1."""
    keys = files[0].state[parameter].keys()
    for file in files:
        layout = weight.layout(file.rank)
        if dp is not None:
            layout = flat_layout(layout, dp, file.rank.dp)
            if not layout._numel:
                continue
        if parameter not in file.state or file.state[parameter].keys() != keys:
            raise damaged(store.url(file.path), f"it does not hold exactly {list_some(keys)} for {parameter}")
        yield file, layout


def _placement(
    store: Store, holders: list[tuple[_OptimizerFile, Layout]], parameter: str, key: str, sizes: Topology
) -> Placement:
    """Of the replicas of a shard, the lowest rank's is read."""
    pieces: dict[Layout, PieceInfo] = {}
    for file, layout in holders:
        saved, first = file.state[parameter][key], holders[0][0].state[parameter][key]
        if not isinstance(saved, FileTensor) or (saved.dtype, saved.shape) != (first.dtype, layout.shape):
            fault = f"{key} of {parameter} is not a {first.dtype} tensor of the shape {layout.shape}"
            raise damaged(store.url(file.path), fault)
        if layout not in pieces:
            pieces[layout] = saved.piece(layout, sizes.number(file.rank))
    return Placement(pieces.values())
