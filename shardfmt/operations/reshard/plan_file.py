"""Reads a plan file: TOML that gives split rules to patterns of tensor names."""

import dataclasses
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardfmt.errors import DamagedError, NotFoundError, UsageError
from shardfmt.format.lenient_text import read_typed_text
from shardfmt.format.strict_json import short_repr
from shardfmt.layout import Split
from shardfmt.storage import open_store

_MAX_PLAN_BYTES = 1 << 20  # a line for each of ten thousand tensors
_REPLICATE = ("replicate", "replicated")
_EXAMPLE = '"*.q_proj.weight" = { dim = 0, unit = 64 }'
_OPTIONS = [option.name for option in dataclasses.fields(Split)]
_TYPES: dict[str, tuple[type, str]] = {
    "axis": (str, "a name in quotes"),
    "repeat": (bool, "true or false"),
    "balanced": (bool, "true or false"),
}
_PER_CHUNK = ("chunks", "unit", "repeat")

# What a word processor or a web page makes of quotes and spaces.
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ", "\u200b")
_STRING_OR_FLAG = re.compile(r"""("[^"\n]*"|'[^'\n]*')|\b(?:true|false)\b""", re.IGNORECASE)


class PlanFile(NamedTuple):
    """A plan file that has been read."""

    url: str
    rules: dict[str, tuple[Split, ...]]
    """For each pattern, in the file's order."""


def read_plan(path: str | os.PathLike[str], axes: Iterable[str]) -> PlanFile:
    """Read and check a plan file. It may write the known `axes` in another letter case."""
    location = open_store(path)
    store, name = location.split()
    spellings = {axis.lower(): axis for axis in axes}
    try:
        table = _parse(read_typed_text(store.read(name, _MAX_PLAN_BYTES)))
        entries = _with_clean_keys(table, str.strip)
        rules = {pattern: _rules(pattern, entry, spellings) for pattern, entry in entries.items()}
    except NotFoundError:
        raise UsageError(f"there is no plan file {location.url()}") from None
    except (DamagedError, UsageError) as error:
        raise UsageError(f"the plan {location.url()} cannot be used: {error}") from None
    if not rules:
        raise UsageError(f"the plan {location.url()} is empty; give it lines such as {_EXAMPLE}")
    return PlanFile(location.url(), rules)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), 1)
    return f" (did you mean {close[0]}?)" if close else ""


def _parse(text: str) -> dict[str, Any]:
    """Parse TOML as people type it: with curly quotes, or with Python's `True`."""
    plain = _STRING_OR_FLAG.sub(lambda found: found[1] or found[0].lower(), text.translate(_TYPOGRAPHY))
    try:
        return tomllib.loads(plain)
    except (ValueError, RecursionError) as error:
        lines = text.rstrip().split("\n")
        line = lines[-1]
        if number := re.search(r"at line (\d+)", str(error)):
            line = lines[min(int(number[1]), len(lines)) - 1]
        raise UsageError(
            f"it is not TOML: {error}, in {short_repr(line.strip())}. Name each pattern once, and in quotes, "
            f"as in {_EXAMPLE}"
        ) from None


def _with_clean_keys(table: dict[str, Any], clean: Callable[[str], str]) -> dict[str, Any]:
    keys = [clean(key) for key in table]
    if len(set(keys)) < len(keys):
        raise UsageError(f"{short_repr(max(keys, key=keys.count))} is given twice")
    return dict(zip(keys, table.values(), strict=True))


def _option_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _rules(pattern: str, entry: Any, spellings: dict[str, str]) -> tuple[Split, ...]:
    if isinstance(entry, str) and entry.strip().lower() in _REPLICATE:
        return ()
    items = entry if isinstance(entry, list) else [entry]
    try:
        return tuple([_rule(item, spellings) for item in items])
    except UsageError as error:
        raise UsageError(f"for {short_repr(pattern)}, {error}") from None


def _rule(entry: Any, spellings: dict[str, str]) -> Split:
    if not isinstance(entry, dict):
        raise UsageError(f'write a rule such as {{ dim = 0 }}, or "replicate", not {short_repr(entry)}')
    options = _with_clean_keys(entry, _option_name)
    for key, value in options.items():
        _check_option(key, value)
    if "dim" not in options:
        raise UsageError("the rule lacks dim, the dimension to split")
    axis = options.pop("axis", "tp").strip()
    return Split(spellings.get(axis.lower(), axis), **options)


def _check_option(key: str, value: Any) -> None:
    if key not in _OPTIONS:
        if isinstance(value, dict):
            raise UsageError(
                f"{short_repr(key)} is no option; put a whole pattern in quotes, as in {_EXAMPLE}"
            )
        raise UsageError(
            f"{short_repr(key)} is no option{did_you_mean(key, _OPTIONS)}; there are {', '.join(_OPTIONS)}"
        )
    if key == "chunks" and not isinstance(value, list):
        raise UsageError(f"chunks is a list of sizes, such as [4096, 1024, 1024], not {short_repr(value)}")
    kind, wanted = _TYPES.get(key, (int, "a whole number"))
    items = value if isinstance(value, list) and key in _PER_CHUNK else [value]
    if any(type(item) is not kind for item in items):
        raise UsageError(f"{key} takes {wanted}, not {short_repr(value)}")
