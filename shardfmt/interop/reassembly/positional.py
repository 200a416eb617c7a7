"""Names the state of an optimizer that was saved by position, as `torch.optim` saves it."""

from __future__ import annotations

from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, UnsupportedError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import GROUPS, MASTER, STATE
from shardfmt.format.strict_json import count
from shardfmt.interop.reassembly.owners import Choose, OwnerSearch, ParameterShard
from shardfmt.interop.reassembly.runs import FlatTensor, RunPlacement
from shardfmt.interop.reassembly.saved import as_dict, as_list, as_named, as_number, as_tensor, step_count
from shardfmt.interop.reassembly.state import STEP, NamedGroup, NamedState, group_settings
from shardfmt.interop.torch_save.read import FileTensor


class PositionalState:
    """An optimizer's state dict, whose parameters are the fp32 masters that a wrapper saves beside it."""

    def __init__(self, source: Source, saved: object) -> None:
        self._source = source
        inner = as_dict(saved, "the optimizer's state")
        entries = as_dict(inner.get(STATE), repr(STATE))
        self._settings: list[dict[str, Any]] = []
        self._entries: list[list[dict[str, Any]]] = []
        for group in as_list(inner.get(GROUPS), repr(GROUPS)):
            self._settings.append(group_settings(source, group))
            positions = [count(each, "a position") for each in as_list(group.get("params"), "'params'")]
            self._entries.append([self._entry(entries.get(each, {}), group) for each in positions])

    def _entry(self, saved: object, group: dict[str, Any]) -> dict[str, Any]:
        entry = as_named(saved, "a parameter's state")
        if entry and STEP in group:  # fused optimizers count steps for each group
            entry.setdefault(STEP, group[STEP])
        if STEP in entry:
            entry[STEP] = step_count(self._source, entry[STEP])
        return entry

    def name_by_masters(self, search: OwnerSearch, saved_masters: object, choose: Choose) -> NamedState:
        """For a wrapper that has a list of masters for each group, each in its weight's shape."""
        named = NamedState()
        groups = [as_list(masters, "a group's masters") for masters in as_list(saved_masters, "its masters")]
        if [len(masters) for masters in groups] != [len(entries) for entries in self._entries]:
            raise UnsupportedError(
                "its state has no names, and not every parameter has a master to tell it by"
            )
        for position, group in enumerate(groups):
            masters = [as_tensor(master, "a master") for master in group]
            names = [owner.name for owner in search.owners_of(masters, choose)]
            for name, master, entry in zip(names, masters, self._entries[position], strict=True):
                if name in named.state:
                    raise UnsupportedError(f"its state has no names, and two of its masters equal {name}")
                state = {key: self._shaped(key, item, master) for key, item in entry.items()}
                named.state[name] = {MASTER: master, **state}
            named.groups.append(NamedGroup(position, self._settings[position], names))
        return named

    def name_by_flat_masters(self, search: OwnerSearch, saved_masters: object, choose: Choose) -> NamedState:
        """For a wrapper that has joined each group's masters into one flat parameter."""
        named = NamedState()
        flats = [as_tensor(flat, "a group's masters") for flat in as_list(saved_masters, "its masters")]
        if [1] * len(flats) != [len(entries) for entries in self._entries]:
            raise DamagedError("its groups do not have one flat tensor of masters each")
        for position, (masters, (entry,)) in enumerate(zip(flats, self._entries, strict=True)):
            if len(masters.shape) != 1:
                raise DamagedError("its masters are not flat")
            state = {
                MASTER: masters,
                **{key: self._shaped(key, item, masters) for key, item in entry.items()},
            }
            starts = search.walk(masters, 1, choose)
            for shard, start in starts.items():
                named.state[shard.name] = {key: _cut(item, shard, start) for key, item in state.items()}
            named.groups.append(
                NamedGroup(position, self._settings[position], [each.name for each in starts])
            )
        return named

    def _shaped(self, key: str, item: Any, master: TensorInfo) -> Any:
        """A tensor with one element for each master, or a number."""
        if not isinstance(item, FileTensor):
            return item
        if item.shape == master.shape:
            return as_tensor(item, key)
        if item.shape:
            raise UnsupportedError(f"its state {key!r} does not have one element for each master")
        return as_number(self._source, item)


def _cut(item: Any, shard: ParameterShard, start: int) -> Any:
    if not isinstance(item, TensorInfo):
        return item
    runs = FlatTensor(item).runs(start, shard.layout)
    return TensorInfo(shard.name, item.dtype, shard.layout.shape, RunPlacement(runs))
