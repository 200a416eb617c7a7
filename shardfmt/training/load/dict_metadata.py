"""Gives loaded state dicts the `_metadata` that they were saved with, as `torch.load` does.

A fresh object's entries would tell its load code that the saved state needs no migration.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from shardfmt import torch_compat
from shardfmt.format.dict_metadata import entries_at, paths_around, saved_entries
from shardfmt.format.names import unescape
from shardfmt.torch_compat import bare_name
from shardfmt.training.load.names import SavedNameMap
from shardfmt.training.state.keys import child_name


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
    if isinstance(item, dict) and saved_entries(saved.notes, saved.stored_name(name)):
        item = OrderedDict(item) if type(item) is dict else item
        use_saved_metadata(item, name, {key: child_name(name, key) for key in item}, saved)
    return item


def use_saved_metadata(state_dict: Any, name: str, names: Mapping[Any, str], saved: SavedNameMap) -> None:
    """Replace the metadata of a state dict, whose items have `names`, by what was saved under `name`.

    A submodule keeps today's entry if the load renames, excludes or lacks all of its items, since the saved
    entry would not describe those. Either side may have been wrapped, as by DDP.
    """
    entries = saved_entries(saved.notes, saved.stored_name(name))
    if not entries or type(state_dict) is dict:  # which takes no attribute
        return
    as_saved: set[str] = set()
    others: set[str] = set()
    for key, item_name in names.items():
        paths = as_saved if _is_as_saved(saved, name, item_name) else others
        paths.update(paths_around(str(key)))

    live = torch_compat.dict_metadata(state_dict)
    described = {*live, *as_saved} - (others - as_saved)
    torch_compat.set_dict_metadata(state_dict, entries | live | entries_at(entries, described))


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
