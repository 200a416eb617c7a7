"""A catalogue as the plain, unsharded state that torch's own `load_state_dict` methods take."""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from shardfmt.engine.source import Source
from shardfmt.format.catalogue import UnreadableValue
from shardfmt.format.groups import PerGroup
from shardfmt.format.names import ancestors, escape, split_name
from shardfmt.format.optimizers import EXTRA, GROUPS, MASTER, STATE, optimizer_roots, optimizer_states
from shardfmt.format.progress import TrainingMetadata
from shardfmt.interop.pickles import COLLECTIONS, MAPPINGS
from shardfmt.interop.torch_file_writer import MAX_INTEGER_BITS
from shardfmt.interop.trees import Branch, Path, as_list, nest

# Keys of an optimizer's state dict that torch ignores. Inside `state`, it would round masters to the
# dtype of their parameters.
_MASTERS = "master_weights"
_OTHER_STATE = "other_state"


Groups = list[tuple[Any, list[str]]]


class PlainState:
    """Gives each name a place in nested containers, and each value a form that `weights_only` reads."""

    def __init__(self, source: Source, prefix: str, whole: bool) -> None:
        """The containers named by `prefix` are left out. Only a `whole` state has optimizers."""
        self._source, self._catalogue = source, source.catalogue
        self._skip = len(split_name(prefix)) if prefix else 0
        self._states = optimizer_states(self._catalogue)
        self._kinds: dict[Path, type] = {}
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
        stored = self._catalogue.values.get(_below(root, GROUPS))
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
        """Two pipeline stages each have a name for a tied weight. An unsharded optimizer has it once."""
        targets: defaultdict[str, set[str]] = defaultdict(set)
        for name in self._catalogue.names() if self._catalogue.aliases else ():
            if name not in self._states and (tensor := self._catalogue.tensor(name)):
                for short in (name, *(name[len(ancestor) + 1 :] for ancestor in ancestors(name))):
                    targets[short].add(tensor.name)
        # A short name may occur in several modules, and counts as tied only if it is so in each.
        first: dict[object, str] = {}
        kept = [
            (settings, [n for n in names if first.setdefault(frozenset(targets[n]) or n, n) == n])
            for settings, names in groups
        ]
        return [group for group, (_, names) in zip(kept, groups, strict=True) if group[1] or not names]

    def place(self, name: str) -> Path:
        state = self._states.get(name)
        if state is None or state.optimizer not in self._groups or not state.parameter:
            return self._path(name)
        root = self._path(state.optimizer) if state.optimizer else ()
        position = self._positions[state.optimizer].get(state.parameter)
        (key,) = split_name(state.key)
        if key == MASTER:
            return (*root, _MASTERS, state.parameter)
        if position is not None:
            return (*root, STATE, position, key)
        for parameter in ancestors(state.parameter):  # state that is nested, such as a list of tensors
            if (position := self._positions[state.optimizer].get(parameter)) is not None:
                outer = _below(state.optimizer, f"{STATE}/{parameter}")
                return self._path(name, outer, (*root, STATE, position))
        return (*root, _OTHER_STATE, state.parameter, key)

    def _path(self, name: str, outer: str = "", start: Path = ()) -> Path:
        """The keys of `name` below the container `outer`, which lies at `start`."""
        parts, path = name.split("/"), list(start)
        for depth in range(outer.count("/") + 1 if outer else self._skip, len(parts)):
            kind, (key,) = self._catalogue.containers.get("/".join(parts[:depth])), split_name(parts[depth])
            if kind in ("list", "tuple"):
                self._kinds[tuple(path)] = list if kind == "list" else tuple
            path.append(_integer_or_text(key) if kind else key)
        return tuple(path)

    def value(self, name: str) -> Any:
        root = next((root for root in self._groups if name == _below(root, GROUPS)), None)
        if root is None:
            return self.plain(self._source.decode(self._catalogue.values[name], name, torch_types=False))
        positions = self._positions[root]
        return [
            {**self.plain(settings), "params": [positions[name] for name in names]}
            for settings, names in self._groups[root]
        ]

    def plain(self, value: Any) -> Any:
        kind = type(value)
        if kind in MAPPINGS:
            return kind({self._key(key): self.plain(item) for key, item in value.items()})
        if kind in (set, frozenset):
            return set(map(self._key, value))
        if kind in COLLECTIONS:
            return (list if kind is deque else kind)(map(self.plain, value))
        if kind is PerGroup:
            return self.plain(self._per_position(value))
        if kind is TrainingMetadata:
            return dataclasses.asdict(value)
        if isinstance(value, PurePath):
            return str(value)
        if kind.__module__.partition(".")[0] == "numpy":
            return value.tolist() if hasattr(value, "tolist") else value.str
        return hex(value) if kind is int and value.bit_length() > MAX_INTEGER_BITS else value

    def _key(self, key: Any) -> Any:
        if type(key) in (tuple, frozenset):
            return tuple(map(self._key, key if type(key) is tuple else sorted(key, key=repr)))
        return self.plain(key)

    def _per_position(self, value: PerGroup) -> list[Any]:
        """A scheduler's list follows its optimizer's groups, which stages may have merged differently."""
        own, by_parameter = [item for item, _ in value.groups], value.by_parameter()
        for groups in self._groups.values():
            if groups and all(names and names[0] in by_parameter for _, names in groups):
                return [by_parameter[names[0]] for _, names in groups]
        return own

    def tree(self, leaves: Iterable[tuple[Path, Any]]) -> Any:
        return self._containers(nest(leaves), ())

    def _containers(self, node: Any, path: Path) -> Any:
        if type(node) is not Branch:
            return node
        items = {key: self._containers(child, (*path, key)) for key, child in node.items()}
        if GROUPS in items:
            return _optimizer(items)
        listed = as_list(items) if path in self._kinds else None
        return items if listed is None else self._kinds[path](listed)


def _optimizer(items: dict[Any, Any]) -> dict[Any, Any]:
    """One that never stepped needs a `state` too, and one of a custom class wants its own keys back."""
    items, extra = {STATE: {}, **items}, items.get(EXTRA)
    if not isinstance(extra, dict) or not all(
        isinstance(part, dict) for part in (items[STATE], *extra.values())
    ):
        return items
    return {**extra.get("state_dict", {}), **items, STATE: {**extra.get(STATE, {}), **items[STATE]}}


def _below(root: str, name: str) -> str:
    return f"{root}/{name}" if root else name


def _integer_or_text(key: str) -> str | int:
    try:
        return int(key)
    except ValueError:
        return key
