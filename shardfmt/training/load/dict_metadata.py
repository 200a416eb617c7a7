"""Gives loaded state dicts the `_metadata` that they were saved with, as `torch.load` does.

It has an entry for the path of each submodule. Load code reads the version there to tell whether the state
needs a migration, and tensordict keeps its batch sizes there. A fresh object's entries would mislead both.
"""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardfmt import torch_compat
from shardfmt.errors import DamagedError
from shardfmt.format.names import unescape
from shardfmt.format.state_notes import FIRST_VERSION
from shardfmt.format.strict_json import reading_file
from shardfmt.format.values import decode_value
from shardfmt.training.load.names import SavedNameMap
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.modules import bare_name


def restore_metadata(item: Any, name: str, saved: SavedNameMap) -> Any:
    """An object's loaded state, with the saved metadata on each dict in it. It changes those in place."""
    if not isinstance(item, dict | list) and type(item) is not tuple:
        return item
    if not saved.notes or not saved.notes.mentions_metadata(saved.stored_name(name)):
        return item
    if isinstance(item, tuple):
        return tuple(restore_metadata(list(item), name, saved))
    for key, child in list(item.items() if isinstance(item, dict) else enumerate(item)):
        restored = restore_metadata(child, child_name(name, key), saved)
        if restored is not child:
            item[key] = restored
    if isinstance(item, dict) and _saved_entries(saved, name):
        item = OrderedDict(item) if type(item) is dict else item
        use_saved_metadata(item, name, {key: child_name(name, key) for key in item}, saved)
    return item


def use_saved_metadata(state_dict: Any, name: str, names: Mapping[Any, str], saved: SavedNameMap) -> None:
    """Replace the metadata of a state dict, whose items have `names`, by what was saved under `name`.

    A submodule keeps today's entry if the load renames, excludes or lacks all of its items, since the saved
    entry would not describe those. Either side may have been wrapped, as by DDP.
    """
    entries = _saved_entries(saved, name)
    if not entries or type(state_dict) is dict:  # which takes no attribute
        return
    as_saved: set[str] = set()
    others: set[str] = set()
    for key, item_name in names.items():
        paths = as_saved if _is_as_saved(saved, name, item_name) else others
        paths.update(_paths_around(str(key)))

    live = torch_compat.dict_metadata(state_dict)
    by_bare_path = {_bare_path(path): entry for path, entry in entries.items()}
    is_of_a_module = "version" in entries.get("", {})
    metadata = entries | live
    for path in {*live, *as_saved} - (others - as_saved):
        if entry := by_bare_path.get(_bare_path(path), FIRST_VERSION if is_of_a_module else None):
            metadata[path] = dict(entry)
    torch_compat.set_dict_metadata(state_dict, metadata)


def _saved_entries(saved: SavedNameMap, name: str) -> dict[str, Any]:
    """The entries that any rank saved for a dict or a module. This rank's own come last, and win."""
    stored, encoded = saved.stored_name(name), {}
    for note in (*saved.notes.of_all_ranks(stored), saved.notes.own(stored)):
        encoded.update(note.metadata or {})
    entries = {}
    for path, entry in encoded.items():
        with suppress(DamagedError), reading_file("a note"):  # any extension may be ignored
            if isinstance(decoded := decode_value(entry), dict):
                entries[path] = decoded
    return entries


def _is_as_saved(saved: SavedNameMap, container: str, name: str) -> bool:
    """Whether an item of a state dict comes from the checkpoint, and has the key that it had there."""
    if not saved.wanted(name):
        return False
    if not saved.has(name):
        return container in saved.stored  # the dict was saved as one value
    stored = saved.stored_name(name)
    return stored == name or _bare_key(stored) == _bare_key(name)


def _bare_key(name: str) -> str:
    return bare_name(unescape(name.rpartition("/")[2]))


def _bare_path(path: str) -> str:
    return bare_name(f"{path}.").removesuffix(".")


def _paths_around(key: str) -> list[str]:
    """The paths of the modules that hold an item: for "a.b.weight", those are "", "a" and "a.b"."""
    parts = key.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]
