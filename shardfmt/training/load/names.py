"""A checkpoint's names as one load sees them: renamed, filtered, and ticked off as they are used."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Catalogue, Placement, TensorInfo, Value
from shardfmt.format.patterns import Filter, matcher
from shardfmt.format.renames import Rename, renamer
from shardfmt.format.state_notes import NO_NOTE, Note, SavedNotes
from shardfmt.training.state.local_shard import stored_dtype


class DecodedValue(NamedTuple):
    """A value that the load has made itself, from a part of a stored one or from several."""

    value: Any


class SavedNameMap:
    """Maps the names that the state uses to those in the checkpoint.

    The load may move names and add values of its own, to present a checkpoint in the form that the state has.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        notes: SavedNotes,
        only: Filter | None,
        exclude: Filter | None,
        rename: Rename | None,
    ) -> None:
        self.catalogue, self.notes = catalogue, notes
        self._only_given = only
        self._only = None if only is None else matcher(only)
        self._exclude = None if exclude is None else matcher(exclude)
        self.rename = renamer(rename) if rename else str
        self.stored: dict[str, str] = {}
        """From each name as the state has it to the name in the checkpoint."""
        if not rename:
            self.stored = {name: name for name in catalogue.names()}
        else:
            for name in catalogue.names():
                if (other := self.stored.setdefault(self.rename(name), name)) != name:
                    raise UsageError(f"rename gives {other} and {name} the same name")
        self.renamed = {old: new for new, old in self.stored.items() if old != new} if rename else {}
        """For the report: from stored names to the state's."""
        self.renamed_away = set(self.renamed).difference(self.stored)
        self.containers = {self.rename(name): kind for name, kind in catalogue.containers.items()}
        self.omitted = set(map(self.rename, catalogue.omitted))
        self.used: set[str] = set()
        """The stored names that this rank loads."""
        self.optional: set[str] = set()
        """Stored names that are reported, but no error, if no rank loads them."""
        self.not_offered: set[str] = set()
        """Names that an object does not get, although its state dict takes the saved form."""
        self.decoded: dict[str, Any] = {}
        """The values and tensors that the load has made itself, by their stored names."""
        self.is_rearranged = False
        self._children: dict[str, dict[str, None]] | None = None

    def check_only(self) -> None:
        if self._only and not any(map(self._only, self.stored)):
            raise UsageError(f"only={self._only_given!r} matches no name in the checkpoint")

    def wanted(self, name: str) -> bool:
        """Whether the filters let a name through."""
        if self._only is not None and not self._only(name):
            return False
        return self._exclude is None or not self._exclude(name)

    def tensor(self, name: str) -> TensorInfo | None:
        stored = self.stored.get(name)
        if stored is None:
            return None
        if stored not in self.decoded:
            return self.catalogue.tensor(stored)
        made = self.decoded[stored]
        if not isinstance(made, torch.Tensor):
            return None
        return TensorInfo(stored, stored_dtype(made.dtype), tuple(made.shape), Placement(()))

    def value(self, name: str) -> Value | DecodedValue | None:
        stored = self.stored.get(name)
        if stored is None:
            return None
        if stored not in self.decoded:
            return self.catalogue.values.get(stored)
        made = self.decoded[stored]
        return None if isinstance(made, torch.Tensor) else DecodedValue(made)

    def stored_name(self, name: str) -> str:
        """The name in the checkpoint of a tensor, a value, or a container around some."""
        if name in self.stored or not (self.renamed or self.is_rearranged):
            return self.stored.get(name, name)
        for leaf in self.leaves(name):
            if self.stored[leaf].endswith(path := leaf[len(name) :]):
                return self.stored[leaf].removesuffix(path)
        return name

    def note(self, name: str) -> Note:
        return self.notes.get(self.stored_name(name)) if self.notes else NO_NOTE

    def identity(self, stored: str) -> str:
        """One stored name for all those of a tied tensor. Loading any of them counts for all."""
        return self.catalogue.aliases.get(stored, stored)

    def use(self, name: str) -> None:
        self.used.add(self.stored[name])

    def use_all(self, name: str) -> None:
        """Tick off a name and all below it."""
        self.used.update(self.stored_leaves(name))

    def make_optional(self, name: str) -> None:
        """Keep a name and all below it from this rank's objects. If no rank loads them, that is no error."""
        self.not_offered.add(name)
        self.optional.update(self.stored_leaves(name))

    def has(self, name: str) -> bool:
        """Whether there is a tensor, a value or a container of that name."""
        return name in self.stored or name in self._index()

    def children(self, name: str) -> list[str]:
        """The escaped keys directly below `name`."""
        return list(self._index().get(name, ()))

    def leaves(self, name: str) -> Iterator[str]:
        """`name` if it is a tensor or value, or else all of those below it."""
        if name in self.stored:
            yield name
        for part in self._index().get(name, ()):
            yield from self.leaves(f"{name}/{part}")

    def stored_leaves(self, name: str) -> list[str]:
        return [self.stored[leaf] for leaf in self.leaves(name)]

    def _index(self) -> dict[str, dict[str, None]]:
        """The keys of each container. A load of nothing but modules never needs it."""
        if self._children is None:
            self._children = {}
            for name in self.stored:
                _enter(self._children, name)
        return self._children

    def move(self, new_names: Mapping[str, str]) -> None:
        """Give tensors and values other names. Each keeps its place in the order."""
        if new_names:
            self.stored = {new_names.get(name, name): stored for name, stored in self.stored.items()}
            self._children, self.is_rearranged = None, True

    def move_all(self, new_names: Mapping[str, str]) -> None:
        """Like `move`, but each may also be a container, which takes along all that is below it."""
        for old, new in new_names.items():
            for name in [name for name in self.containers if f"{name}/".startswith(f"{old}/")]:
                self.containers[new + name[len(old) :]] = self.containers.pop(name)
        self.move(
            {leaf: new + leaf[len(old) :] for old, new in new_names.items() for leaf in self.leaves(old)}
        )

    def replace(self, old_names: list[str], values: Mapping[str, tuple[str, Any]]) -> None:
        """Put values in place of stored ones, which count as used. Each has a stored name of its own."""
        for name in old_names:
            self.use(name)
            del self.stored[name]
        is_opened = len(old_names) == 1 and any(name.startswith(f"{old_names[0]}/") for name in values)
        if not is_opened:  # then the index would still list the old names
            self._children = None
        for name, (stored, value) in values.items():
            self.stored[name], self.decoded[stored] = stored, value
            if self._children is not None:
                _enter(self._children, name)
        self.is_rearranged = True


def _enter(index: dict[str, dict[str, None]], name: str) -> None:
    while "/" in name:
        name, _, part = name.rpartition("/")
        if name in index:
            index[name][part] = None
            return
        index[name] = {part: None}
