"""Names of tensors and values, and paths of files."""

import re
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import pairwise

from shardfmt.errors import UsageError
from shardfmt.format.limits import MAX_NAME_BYTES, MAX_NAME_KEYS, MAX_PATH_BYTES
from shardfmt.format.strict_json import short_repr

MANIFEST = "manifest.json"  # marks a checkpoint
RUN_FILE = "shardfmt-run.json"  # marks a run folder

_BAD_ESCAPE = re.compile(r"%(?!25|2F)")
_INDEX = re.compile(r"(0|[1-9][0-9]{0,18})(/|\Z)")
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,18})(/|\Z)")
_NESTED_OPTIMIZER = re.compile(r"/(?:(?:state|param_groups)[/.]|(?:param_groups|local_state|extra)(?:/|\Z))")
_PATH_PART = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,254}")


def escape(key: str) -> str:
    """One key as a part of a name."""
    return key.replace("%", "%25").replace("/", "%2F")


def unescape(part: str) -> str:
    """The key that a part of a name stands for."""
    return part.replace("%2F", "/").replace("%25", "%")


def join_name(*keys: str | int) -> str:
    """The name of what lies under `keys` in a nested state."""
    return "/".join(escape(str(key)) for key in keys)


def split_name(name: str) -> list[str]:
    """The keys in a name, outermost first."""
    return [unescape(part) for part in name.split("/")]


def subtree_of(name: str) -> str:
    """Which data files a name goes in: those of its top-level key, which is "" for a name at the top.

    What looks like an optimizer further down gets files of its own, so that a pruner can delete those. This
    decides only how files are packed, so a wrong guess loses nothing.
    """
    top, slash, rest = name.partition("/")
    if _NESTED_OPTIMIZER.search(rest):
        return f"{top}/optimizer"
    return top if slash else ""


def ancestors(name: str) -> Iterator[str]:
    """The names of the containers around `name`, innermost first."""
    while "/" in name:
        name = name.rpartition("/")[0]
        yield name


def check_name(name: str) -> str:
    """Return `name`. Raises `UsageError` if the format does not allow it."""
    try:
        size = len(name.encode())
    except UnicodeError:
        raise UsageError(f"the name {short_repr(name)} is not valid Unicode") from None
    if size > MAX_NAME_BYTES or name.count("/") >= MAX_NAME_KEYS:
        raise UsageError(
            f"the name {short_repr(name)} has over {MAX_NAME_BYTES} bytes or {MAX_NAME_KEYS} keys"
        )
    if "%" in name and _BAD_ESCAPE.search(name):
        raise UsageError(f"the name {short_repr(name)} has a % that starts neither %25 nor %2F")
    return name


def branches(names: Iterable[str]) -> set[str]:
    """The names of all containers around `names`."""
    parents = {name.rpartition("/")[0] for name in names if "/" in name}
    return parents.union(*map(ancestors, parents))


def check_tree(leaves: Iterable[str], containers: Mapping[str, str]) -> None:
    """Check that the names form a tree, in which each list, tuple or dict of integers has fitting keys.

    It searches the sorted names, since the set that `branches` makes can take 64 times their memory.
    """
    names = sorted(map(check_name, leaves))
    for name, following in pairwise(names):
        if following.startswith(name) and (following == name or _below(name, names)):
            raise UsageError(f"the name {short_repr(name)} is used twice, or also has names below it")
    for container, kind in containers.items():
        inside = _below(container, names)
        if not inside:
            raise UsageError(f"the container {short_repr(container)} has nothing in it")
        key_pattern = _INTEGER if kind == "int_keys" else _INDEX
        for index in inside:
            if not key_pattern.match(names[index], len(container) + 1):
                raise UsageError(
                    f"{short_repr(names[index])} has a key that does not fit its container ({kind})"
                )


def _below(name: str, names: list[str]) -> range:
    """The indices of the sorted `names` that lie below `name`."""
    first = bisect_left(names, f"{name}/")
    end = bisect_left(names, f"{name}0")  # "0" is the character after "/"
    return range(first, end)


def is_under(name: str, roots: Container[str]) -> bool:
    """Whether `name` is one of `roots`, or lies below one."""
    return name in roots or any(ancestor in roots for ancestor in ancestors(name))


def check_path(path: str) -> str:
    """Refuse a path that could leave its folder, or mean something else on another system."""
    if len(path) > MAX_PATH_BYTES or not all(map(_PATH_PART.fullmatch, path.split("/"))):
        raise UsageError(f"{short_repr(path)} is not a plain relative path")
    return path
