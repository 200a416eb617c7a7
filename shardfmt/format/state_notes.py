"""Notes on the objects that a checkpoint was saved from, such as a tensor's strides or its kind of device.

They let a load rebuild what the live state has not made yet. They lie in the manifest's `extensions`, so
a reader may ignore them and a tool may drop them: no saved value depends on them. See spec/hints.md.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from shardfmt.format.names import branches
from shardfmt.format.strict_json import Json, loads
from shardfmt.format.values import encode_value

EXTENSION = "shardfmt.state"

# What nearly every module has as its entry in a state dict's `_metadata`.
FIRST_VERSION = {"version": 1}


class Note(msgspec.Struct, omit_defaults=True):
    """What was special about the tensors, values or containers with these names."""

    names: list[str] = []
    device: str | None = None
    """The kind of device, such as `cuda`."""
    strides: list[int] | None = None
    mesh: list[str] | None = None
    """For a DTensor, the names of its mesh's axes. For a ShardedTensor, an empty list."""
    placements: list[tuple[int, int] | None] | None = None
    """For each of those axes, the dimension that it splits and the split factor, or None for a replica."""
    local: bool = False
    """This optimizer state was a plain tensor, although its parameter was a DTensor."""
    numpy: bool = False
    """The tensor was a numpy array."""
    requires_grad: bool = False
    """The tensor needed a gradient, and was a leaf but no parameter."""
    converted: bool = False
    """The optimizer holds this state in another dtype than its `state_dict` gave."""
    keys: list[Any] | None = None
    """The keys of a dict in order, as encoded values."""
    types: list[str] | None = None
    """The classes, such as enums and dataclasses, that were stored as plain data."""
    metadata: dict[str, Any] | None = None
    """For a module or a state dict: torch's `_metadata`, encoded, less the submodules at `FIRST_VERSION`."""
    module: str | None = None
    """For an optimizer, the module that it steps, where another has weights of the same names."""
    stateless_at: int | None = None
    """A parameter had this position in its optimizer, and no state on these ranks."""
    none: bool = False
    """These ranks had None here, where others had a container or an object."""


NO_NOTE = Note()


def metadata_note(metadata: Mapping[Any, Any], name: str) -> Note:
    """The note for a state dict's `_metadata`. Raises `UsageError` if that is no plain data."""
    label = f"the _metadata of {name}"
    entries = {
        str(path): encode_value(entry, label)
        for path, entry in metadata.items()
        if path == "" or entry != FIRST_VERSION
    }
    return Note(metadata=entries or None)


class _RankedNote(msgspec.Struct):
    ranks: list[tuple[int, int]]
    note: Note


class _Extension(msgspec.Struct):
    size: int
    notes: list[_RankedNote]


class NoteWriter:
    """Collects one rank's notes. Names with equal notes share one."""

    def __init__(self) -> None:
        self._names: defaultdict[bytes, list[str]] = defaultdict(list)

    def add(self, name: str, note: Note) -> None:
        if note != NO_NOTE:
            self._names[msgspec.json.encode(note)].append(name)

    def texts(self) -> tuple[str, ...]:
        """Each note as JSON text, which `merge_notes` takes."""
        texts = []
        for encoded, names in self._names.items():
            note = msgspec.json.decode(encoded, type=Note)
            note.names = names
            texts.append(msgspec.json.encode(note).decode())
        return tuple(texts)


def merge_notes(by_ranks: Iterable[tuple[Sequence[str], Sequence[int]]], size: int) -> dict[str, Json]:
    """The `extensions` of a manifest, from the notes of each set of ranks in a job of `size` ranks."""
    holders: defaultdict[str, list[int]] = defaultdict(list)
    for texts, ranks in by_ranks:
        for text in texts:
            holders[text] += ranks
    if not holders:
        return {}
    entries = [{"ranks": _as_ranges(ranks), "note": loads(text.encode())} for text, ranks in holders.items()]
    return {EXTENSION: {"size": size, "notes": entries}}


def _as_ranges(ranks: Iterable[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for rank in sorted(ranks):
        if ranges and ranges[-1][1] == rank:
            ranges[-1][1] = rank + 1
        else:
            ranges.append([rank, rank + 1])
    return ranges


def _extension_in(extensions: dict[str, Json]) -> _Extension:
    try:
        return msgspec.convert(extensions.get(EXTENSION), _Extension)
    except msgspec.ValidationError:
        return _Extension(0, [])


def renamed_notes(extensions: dict[str, Json], new_name: Callable[[str], str | None]) -> dict[str, Json]:
    """`extensions` with just the notes, under new names. A name for which `new_name` gives None loses its."""
    extension = _extension_in(extensions)
    for entry in extension.notes:
        note = entry.note
        note.names = list(filter(None, map(new_name, note.names)))
        if note.module is not None:
            note.module = new_name(note.module)
    extension.notes = [entry for entry in extension.notes if entry.note.names]
    return {EXTENSION: loads(msgspec.json.encode(extension))} if extension.notes else {}


class SavedNotes:
    """The notes of a checkpoint, as one rank of a job with `size` ranks sees them.

    Notes that do not have the expected form are ignored, as any extension may be.
    """

    def __init__(self, extensions: dict[str, Json], rank: int = 0, size: int = 1) -> None:
        extension = _extension_in(extensions)
        self.same_ranks = extension.size == size
        """Whether as many ranks saved the notes as there are now."""
        self._all: defaultdict[str, list[Note]] = defaultdict(list)
        self._own: dict[str, Note] = {}
        for entry in extension.notes:
            is_own = self.same_ranks and any(start <= rank < stop for start, stop in entry.ranks)
            for name in entry.note.names:
                self._all[name].append(entry.note)
                if is_own:
                    self._own[name] = entry.note

    def __bool__(self) -> bool:
        return bool(self._all)

    @cached_property
    def _containers(self) -> set[str]:
        return branches(self._all)

    def mentions(self, name: str) -> bool:
        """Whether there is a note for a name, or for any below it."""
        return name in self._all or name in self._containers

    @cached_property
    def _around_metadata(self) -> set[str]:
        names = [name for name, notes in self._all.items() if any(note.metadata for note in notes)]
        return branches(names).union(names)

    def mentions_metadata(self, name: str) -> bool:
        """Whether a name, or any below it, has a note with `metadata`."""
        return name in self._around_metadata

    def own(self, name: str) -> Note:
        """The note that this very rank saved for a name, or an empty one."""
        return self._own.get(name, NO_NOTE)

    def of_all_ranks(self, name: str) -> list[Note]:
        return self._all.get(name, [])

    def get(self, name: str) -> Note:
        """This rank's note for a name, or else any rank's, or else an empty one."""
        if name in self._own:
            return self._own[name]
        return self._all[name][0] if name in self._all else NO_NOTE
