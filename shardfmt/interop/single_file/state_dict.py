"""A catalogue as the plain, unsharded state that torch's own `load_state_dict` methods take."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from shardfmt import torch_compat
from shardfmt.engine.read.source import Source
from shardfmt.format.catalogue import UnreadableValue
from shardfmt.format.dict_metadata import bare_path, entries_at, paths_around, saved_entries
from shardfmt.format.names import escape, split_name
from shardfmt.format.optimizers import (
    EXTRA,
    GROUPS,
    MASTER,
    STATE,
    below,
    optimizer_roots,
    spellings,
    split_state_name,
    state_entries,
)
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.state_notes import SavedNotes
from shardfmt.format.training_metadata import TrainingMetadata
from shardfmt.interop.torch_save.flatten import NestedDict, Path, as_list, nest
from shardfmt.interop.torch_save.unpickler import COLLECTIONS, MAPPINGS
from shardfmt.interop.torch_save.write import MAX_INTEGER_BITS

# Keys of an optimizer's state dict that torch ignores. Inside `state`, it would round masters to the
# dtype of their parameters.
_MASTERS = "master_weights"
_OTHER_STATE = "other_state"
_SEQUENCES: dict[str | None, type] = {"list": list, "tuple": tuple}


Groups = list[tuple[Any, list[str]]]
"""The settings of each of an optimizer's groups, with the names of its parameters."""


def in_group_order(value: PerGroup, optimizers: Iterable[Groups]) -> list[Any]:
    """A scheduler's list, in the order of its optimizer's groups, which stages may have merged anew."""
    by_parameter = value.by_parameter()
    for groups in optimizers:
        if groups and all(names and names[0] in by_parameter for _, names in groups):
            return [by_parameter[names[0]] for _, names in groups]
    return [item for item, _ in value.groups]


class PlainState:
    """Gives each name a place in nested containers, and each value a form that `weights_only` reads."""

    def __init__(self, source: Source, prefix: str, whole: bool) -> None:
        """The containers that `prefix` names are left out.

        Optimizers are converted only in a `whole` state.
        """
        self._source = source
        self._catalogue = source.catalogue
        self._skip = len(split_name(prefix)) if prefix else 0
        self._states = state_entries(self._catalogue)
        self._notes = SavedNotes(self._catalogue.extensions)
        self._kinds: dict[Path, type] = {}
        self._container_names: dict[Path, str] = {}
        self._groups: dict[str, Groups] = {}
        self._positions: dict[str, dict[str, int]] = {}
        for root in optimizer_roots(self._catalogue) if whole else ():
            if (groups := self._named_groups(root)) is not None:
                self._groups[root] = groups
                names = [name for _, members in groups for name in members]
                self._positions[root] = {
                    spelling: index for index, name in enumerate(names) for spelling in (escape(name), name)
                }

    def _named_groups(self, root: str) -> Groups | None:
        """An optimizer's groups, unless they go by position already."""
        stored = self._catalogue.values.get(below(root, GROUPS))
        if stored is None or isinstance(stored, UnreadableValue):
            return None
        value = self._source.decode(stored, root, torch_types=False)
        if isinstance(value, PerGroup):
            found = self._untied(value.groups)
        elif type(value) is list and all(
            isinstance(g, dict) and type(g.get("params")) is list for g in value
        ):
            found = [(group, group["params"]) for group in value]
        else:
            return None
        named = all(isinstance(g, dict) and all(type(name) is str for name in names) for g, names in found)
        return found if named else None

    def _untied(self, groups: Groups) -> Groups:
        """Keep one name of a tied weight. Two pipeline stages each have it, and one optimizer has it once."""
        if not self._catalogue.aliases:
            return groups
        # A short name may occur in several modules, and counts as tied only if it is so in each.
        tensors_named: defaultdict[str, set[str]] = defaultdict(set)
        for name in self._catalogue.names():
            if name not in self._states and (tensor := self._catalogue.tensor(name)):
                for spelling in spellings(name):
                    tensors_named[spelling].add(tensor.name)
        first_names: dict[object, str] = {}
        untied = []
        for settings, names in groups:
            kept = []
            for name in names:
                identity = frozenset(tensors_named[name]) or name
                if first_names.setdefault(identity, name) == name:
                    kept.append(name)
            if kept or not names:
                untied.append((settings, kept))
        return untied

    def place(self, name: str) -> Path:
        """The keys that lead to a tensor or a value. An optimizer's state goes by position."""
        entry = self._states.get(name)
        if entry is None or entry.flat or entry.optimizer not in self._groups:
            return self._path(name)
        root = self._path(entry.optimizer) if entry.optimizer else ()
        state, positions = below(entry.optimizer, STATE), self._positions[entry.optimizer]
        parameter, path = split_state_name(name.removeprefix(f"{state}/"), positions)
        if not parameter:
            return self._path(name)
        if path == MASTER:
            return (*root, _MASTERS, parameter)
        if parameter not in positions:
            return (*root, _OTHER_STATE, parameter, *split_name(path))
        return self._path(name, f"{state}/{parameter}", (*root, STATE, positions[parameter]))

    def _path(self, name: str, outer: str = "", start: Path = ()) -> Path:
        """The keys of `name` below the container `outer`, which lies at `start`."""
        parts = name.split("/")
        path = list(start)
        first = len(outer.split("/")) if outer else self._skip
        for depth in range(first, len(parts)):
            container = "/".join(parts[:depth])
            self._container_names[tuple(path)] = container
            kind = self._catalogue.containers.get(container)
            (key,) = split_name(parts[depth])
            if kind in _SEQUENCES:
                self._kinds[tuple(path)] = _SEQUENCES[kind]
            path.append(_integer_or_text(key) if kind else key)
        return tuple(path)

    def value(self, name: str) -> Any:
        """The value of this name as plain data. An optimizer's groups list positions."""
        root = next((root for root in self._groups if name == below(root, GROUPS)), None)
        if root is None:
            return self.plain(self._source.decode(self._catalogue.values[name], name, torch_types=False))
        positions = self._positions[root]
        return [
            {**self.plain(settings), "params": [positions[name] for name in names]}
            for settings, names in self._groups[root]
        ]

    def plain(self, value: Any) -> Any:
        """`value` in types that `torch.load(weights_only=True)` reads."""
        kind = type(value)
        if kind in MAPPINGS:
            return kind({self._key(key): self.plain(item) for key, item in value.items()})
        if kind in (set, frozenset):
            return set(map(self._key, value))
        if kind is deque:
            return list(map(self.plain, value))
        if kind in COLLECTIONS:
            return kind(map(self.plain, value))
        if kind is PerGroup:
            return self.plain(in_group_order(value, self._groups.values()))
        if kind is TrainingMetadata:
            return dataclasses.asdict(value)
        if isinstance(value, PurePath):
            return str(value)
        if kind.__module__.partition(".")[0] == "numpy":
            return value.tolist() if hasattr(value, "tolist") else value.str
        if kind is int and value.bit_length() > MAX_INTEGER_BITS:
            return hex(value)
        return value

    def _key(self, key: Any) -> Any:
        if type(key) is frozenset:
            key = tuple(sorted(key, key=repr))
        if type(key) is tuple:
            return tuple(map(self._key, key))
        return self.plain(key)

    def tree(self, leaves: Iterable[tuple[Path, Any]]) -> Any:
        """The nested state with each leaf at the place that `place` gave it."""
        return self._containers(nest(leaves), ())

    def _containers(self, node: Any, path: Path) -> Any:
        if type(node) is not NestedDict:
            return node
        items = {key: self._containers(child, (*path, key)) for key, child in node.items()}
        if GROUPS in items:
            return _optimizer(items)
        listed = as_list(items) if path in self._kinds else None
        return self._with_metadata(items, path) if listed is None else self._kinds[path](listed)

    def _with_metadata(self, items: dict[Any, Any], path: Path) -> dict[Any, Any]:
        """Without the saved versions, a module's load code would take its state for old, and migrate it."""
        if path not in self._container_names:
            return items
        entries = saved_entries(self._notes, self._container_names[path], torch_types=False)
        if not entries:
            return items
        submodules = [around for key in items for around in paths_around(str(key))]
        metadata = entries_at(entries, [*submodules, *entries, *map(bare_path, entries)])
        state_dict = OrderedDict(items)
        torch_compat.set_dict_metadata(state_dict, self.plain(metadata))
        return state_dict


def _optimizer(items: dict[Any, Any]) -> dict[Any, Any]:
    """An optimizer's state dict: with a `state` even before its first step, and with its class's own keys."""
    items = {STATE: {}, **items}
    extra = items.get(EXTRA)
    if not isinstance(extra, dict):
        return items
    if not all(isinstance(part, dict) for part in (items[STATE], *extra.values())):
        return items
    return {**extra.get("state_dict", {}), **items, STATE: {**extra.get(STATE, {}), **items[STATE]}}


def _integer_or_text(key: str) -> str | int:
    try:
        return int(key)
    except ValueError:
        return key
