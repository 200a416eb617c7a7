"""The `_metadata` of a saved state dict, from the checkpoint's notes.

It has an entry for the path of each submodule. Load code reads the version there to tell whether the state
needs a migration, and tensordict keeps its batch sizes there.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from shardfmt.errors import DamagedError
from shardfmt.format.state_notes import FIRST_VERSION, SavedNotes
from shardfmt.format.strict_json import reading_file
from shardfmt.format.values import decode_value
from shardfmt.torch_compat import bare_name


def saved_entries(notes: SavedNotes, name: str, *, torch_types: bool = True) -> dict[str, Any]:
    """The entries that any rank saved for a dict or a module. This rank's own come last, and win."""
    encoded = {}
    for note in (*notes.of_all_ranks(name), notes.own(name)):
        encoded.update(note.metadata or {})
    entries = {}
    for path, entry in encoded.items():
        with suppress(DamagedError), reading_file("a note"):  # any extension may be ignored
            if isinstance(decoded := decode_value(entry, torch_types=torch_types), dict):
                entries[path] = decoded
    return entries


def entries_at(entries: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """What the submodules at `paths` had among saved `entries`. Either side may be wrapped, as by DDP."""
    by_bare_path = {bare_path(path): entry for path, entry in entries.items()}
    is_of_a_module = "version" in entries.get("", {})
    found = {}
    for path in paths:
        if entry := by_bare_path.get(bare_path(path), FIRST_VERSION if is_of_a_module else None):
            found[path] = dict(entry)
    return found


def bare_path(path: str) -> str:
    """The path of a submodule, as it would be without wrappers."""
    return bare_name(f"{path}.").removesuffix(".")


def paths_around(key: str) -> list[str]:
    """The paths of the modules that hold an item: for "a.b.weight", those are "", "a" and "a.b"."""
    parts = key.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]
