"""Loads a checkpoint into a training state."""

from shardfmt.old_pickles import find_moved


def __getattr__(name: str) -> object:
    """Release 1.0 had a module of this name, and its pickles refer to that."""
    return find_moved(__name__, name)
