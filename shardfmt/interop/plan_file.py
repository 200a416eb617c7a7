"""Reads a plan file: TOML that gives split rules to patterns of tensor names."""

import dataclasses
import difflib
import os
import re
import tomllib
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardfmt.errors import DamagedError, NotFoundError, UsageError
from shardfmt.format.strict_json import brief
from shardfmt.format.typed import read_typed_text
from shardfmt.layout import Split
from shardfmt.storage import open_store

_MAX_PLAN_BYTES = 1 << 20  # a line for each of ten thousand tensors
_REPLICATE = ("replicate", "replicated")
_EXAMPLE = '"*.q_proj.weight" = { dim = 0, unit = 64 }'
_OPTIONS = [option.name for option in dataclasses.fields(Split)]
_FLAGS = ("repeat", "balanced")
_PER_CHUNK = ("chunks", "unit", "repeat")

# What a word processor or a web page makes of quotes and spaces.
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ", "\u200b")
_STRING_OR_FLAG = re.compile(r"""("[^"\n]*"|'[^'\n]*')|\b(?:true|false)\b""", re.IGNORECASE)


class Plan(NamedTuple):
    url: str
    rules: dict[str, tuple[Split, ...]]
    """For each pattern, in the file's order."""


def read_plan(path: str | os.PathLike[str], axes: Iterable[str]) -> Plan:
    """`axes` are the known names of axes, which the file may write in another letter case."""
    location = open_store(path)
    store, name = location.split()
    spellings = {axis.lower(): axis for axis in axes}
    try:
        table = _parse(read_typed_text(store.read(name, _MAX_PLAN_BYTES)))
        rules = {pattern: _rules(pattern, entry, spellings) for pattern, entry in _stripped(table).items()}
    except NotFoundError:
        raise UsageError(f"there is no plan file {location.url()}") from None
    except (DamagedError, UsageError) as error:
        raise UsageError(f"the plan {location.url()} cannot be used: {error}") from None
    if not rules:
        raise UsageError(f"the plan {location.url()} is empty; give it lines such as {_EXAMPLE}")
    return Plan(location.url(), rules)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), 1)
    return f" (did you mean {close[0]}?)" if close else ""


def _parse(text: str) -> dict[str, Any]:
    plain = _STRING_OR_FLAG.sub(lambda found: found[1] or found[0].lower(), text.translate(_TYPOGRAPHY))
    try:
        return tomllib.loads(plain)
    except (ValueError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        lines = text.rstrip().split("\n")
        line = lines[min(int(number[1]), len(lines)) - 1 if number else -1]
        raise UsageError(
            f"it is not TOML: {error}, in {brief(line.strip())}. Name each pattern once, and in quotes, "
            f"as in {_EXAMPLE}"
        ) from None


def _stripped(table: dict[str, Any], lower: bool = False) -> dict[str, Any]:
    keys = [key.strip().lower().replace("-", "_") if lower else key.strip() for key in table]
    if len(set(keys)) < len(keys):
        raise UsageError(f"{brief(max(keys, key=keys.count))} is given twice")
    return dict(zip(keys, table.values(), strict=True))


def _rules(pattern: str, entry: Any, spellings: dict[str, str]) -> tuple[Split, ...]:
    if isinstance(entry, str) and entry.strip().lower() in _REPLICATE:
        return ()
    try:
        return tuple([_rule(item, spellings) for item in (entry if isinstance(entry, list) else [entry])])
    except UsageError as error:
        raise UsageError(f"for {brief(pattern)}, {error}") from None


def _rule(entry: Any, spellings: dict[str, str]) -> Split:
    if not isinstance(entry, dict):
        raise UsageError(f'write a rule such as {{ dim = 0 }}, or "replicate", not {brief(entry)}')
    options = _stripped(entry, lower=True)
    for key, value in options.items():
        _check_option(key, value)
    if "dim" not in options:
        raise UsageError("the rule lacks dim, the dimension to split")
    axis = options.pop("axis", "tp").strip()
    return Split(spellings.get(axis.lower(), axis), **options)


def _check_option(key: str, value: Any) -> None:
    if key not in _OPTIONS:
        if isinstance(value, dict):
            raise UsageError(f"{brief(key)} is no option; put a whole pattern in quotes, as in {_EXAMPLE}")
        raise UsageError(
            f"{brief(key)} is no option{did_you_mean(key, _OPTIONS)}; there are {', '.join(_OPTIONS)}"
        )
    kind: type
    kind, wanted = (bool, "true or false") if key in _FLAGS else (int, "a whole number")
    if key == "axis":
        kind, wanted = str, "a name in quotes"
    items = value if isinstance(value, list) and key in _PER_CHUNK else [value]
    if key == "chunks" and items is not value:
        raise UsageError(f"chunks is a list of sizes, such as [4096, 1024, 1024], not {brief(value)}")
    if any(type(item) is not kind for item in items):
        raise UsageError(f"{key} takes {wanted}, not {brief(value)}")
