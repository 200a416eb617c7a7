"""The optimizer of a run without ZeRO, which DeepSpeed saves by position, with no names."""

from __future__ import annotations

from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UnsupportedError
from shardfmt.format.optimizers import GROUPS, MASTER, STATE
from shardfmt.format.strict_json import reading_file
from shardfmt.interop.deepspeed.files import read_files
from shardfmt.interop.deepspeed.tag import Tag
from shardfmt.interop.deepspeed.weights import RankState
from shardfmt.interop.reassembly.owners import OwnerSearch, ParameterShard, refuse_twins
from shardfmt.interop.reassembly.positional import PositionalState
from shardfmt.interop.reassembly.saved import as_dict, as_list, as_tensor, plain
from shardfmt.interop.reassembly.state import NamedState
from shardfmt.layout.layout import whole_layout

_INNER, _MASTERS, _FLAT_MASTERS = "optimizer_state_dict", "fp32_groups", "fp32_groups_flat"


def saved_optimizers(tag: Tag, tp_rank: int) -> dict[str, dict[Any, Any]]:
    """The optimizers' state dicts of one tensor-parallel rank, by file."""
    stages = tag.stages(tp_rank)
    saved = {tag.models[0, mp_rank].path: tag.models[0, mp_rank].optimizer for mp_rank in stages}
    paths = [path for (_, mp_rank), path in tag.files.expert_optimizers.items() if mp_rank in stages]
    # With experts, each expert-parallel rank has a file, and the model file repeats that of the first.
    for path, content in read_files(tag.source, paths).items():
        with reading_file(tag.source.store.url(path)):
            saved[path] = as_dict(content, "what it holds").get("optimizer")
    return {path: dict(state) for path, state in saved.items() if isinstance(state, dict)}


def wrapper_settings(saved: dict[Any, Any]) -> dict[Any, Any]:
    """What DeepSpeed's mixed-precision wrapper keeps beside the state, such as the loss scale."""
    return {
        key: plain(item)
        for key, item in saved.items()
        if key not in (_INNER, _MASTERS, _FLAT_MASTERS, STATE, GROUPS)
    }


def name_by_values(source: Source, rank: RankState, saved: dict[str, dict[Any, Any]]) -> list[NamedState]:
    """Each file's state under the names of the weights that its masters equal.

    Raises:
        UnsupportedError: If that does not identify every parameter.
    """
    shards = {ParameterShard(name, whole_layout(each.shape)): each for name, each in rank.weights.items()}
    search = OwnerSearch(source, shards)
    states = []
    for path, optimizer in saved.items():
        if _MASTERS not in optimizer and _FLAT_MASTERS not in optimizer:
            raise UnsupportedError("its state has no names, and no fp32 masters that would show whose it is")
        with reading_file(source.store.url(path)):
            state = PositionalState(source, optimizer.get(_INNER))
            if _MASTERS in optimizer:
                states.append(state.name_by_masters(search, optimizer[_MASTERS], refuse_twins))
            else:
                states.append(state.name_by_flat_masters(search, optimizer[_FLAT_MASTERS], refuse_twins))
    return states


def in_torch_form(saved: dict[Any, Any]) -> dict[str, Any] | None:
    """The state by position, as `torch.optim` saves it, with its masters. None if it has another form."""
    inner = saved.get(_INNER, saved)
    if _FLAT_MASTERS in saved or not isinstance(inner, dict) or not isinstance(inner.get(STATE), dict):
        return None
    state = {position: as_dict(entry, "a parameter's state") for position, entry in inner[STATE].items()}
    groups = as_list(inner.get(GROUPS), repr(GROUPS))
    for group, masters in zip(groups, as_list(saved.get(_MASTERS, []), "its masters"), strict=False):
        positions = as_list(as_dict(group, "a group").get("params"), "a group's 'params'")
        for position, master in zip(positions, as_list(masters, "a group's masters"), strict=False):
            state.setdefault(position, {})[MASTER] = as_tensor(master, "a master")
    return {STATE: state, GROUPS: groups}
