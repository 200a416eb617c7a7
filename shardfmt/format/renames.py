"""Gives names new beginnings."""

from collections.abc import Callable, Mapping

Rename = Mapping[str, str] | Callable[[str], str]


def begins_with(name: str, prefix: str) -> bool:
    """Whether `name` starts with `prefix` at the end of a word: `layers.1` does not catch `layers.10`."""
    if not name.startswith(prefix):
        return False
    following = name[len(prefix) : len(prefix) + 1]
    return not (prefix[-1:].isalnum() and following.isalnum())


def renamer(rename: Rename) -> Callable[[str], str]:
    """A function from old names to new ones. Of several prefixes that fit a name, the longest is replaced."""
    if callable(rename):
        return rename
    prefixes = sorted(rename, key=len, reverse=True)

    def renamed(name: str) -> str:
        for old in prefixes:
            if begins_with(name, old):
                return rename[old] + name[len(old) :]
        return name

    return renamed
