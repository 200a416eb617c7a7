"""Names of tensors and values, and paths of files."""

import re
from collections.abc import Container, Iterable, Iterator

from shardfmt.errors import UsageError
from shardfmt.format.limits import MAX_NAME_BYTES, MAX_NAME_KEYS, MAX_PATH_BYTES
from shardfmt.format.strict_json import brief

_BAD_ESCAPE = re.compile(r"%(?!25|2F)")
_PATH_PART = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,254}")


def escape(key: str) -> str:
    """One key as a part of a name."""
    return key.replace("%", "%25").replace("/", "%2F")


def unescape(part: str) -> str:
    return part.replace("%2F", "/").replace("%25", "%")


def join_name(*keys: str | int) -> str:
    return "/".join(escape(str(key)) for key in keys)


def split_name(name: str) -> list[str]:
    return [unescape(part) for part in name.split("/")]


def ancestors(name: str) -> Iterator[str]:
    """The names of the containers around `name`, innermost first."""
    while "/" in name:
        name = name.rpartition("/")[0]
        yield name


def check_name(name: str) -> str:
    try:
        size = len(name.encode())
    except UnicodeError:
        raise UsageError(f"the name {brief(name)} is not valid Unicode") from None
    if size > MAX_NAME_BYTES or name.count("/") >= MAX_NAME_KEYS:
        raise UsageError(f"the name {brief(name)} has over {MAX_NAME_BYTES} bytes or {MAX_NAME_KEYS} keys")
    if "%" in name and _BAD_ESCAPE.search(name):
        raise UsageError(f"the name {brief(name)} has a % that starts neither %25 nor %2F")
    return name


def branches(names: Iterable[str]) -> set[str]:
    """The names of all containers around `names`."""
    parents = {name.rpartition("/")[0] for name in names if "/" in name}
    return parents.union(*map(ancestors, parents))


def is_under(name: str, roots: Container[str]) -> bool:
    """Whether `name` is one of `roots`, or lies below one."""
    return name in roots or any(ancestor in roots for ancestor in ancestors(name))


def check_path(path: str) -> str:
    """Refuse a path that could leave its folder, or mean something else on another system."""
    if len(path) > MAX_PATH_BYTES or not all(map(_PATH_PART.fullmatch, path.split("/"))):
        raise UsageError(f"{brief(path)} is not a plain relative path")
    return path
