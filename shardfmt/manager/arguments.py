"""Checks what callers pass, and turns it into plain data."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from shardfmt.errors import UsageError, warn
from shardfmt.format.limits import MAX_INTEGER
from shardfmt.format.run import is_tag
from shardfmt.format.strict_json import brief


def whole_number(value: Any, what: str, least: int = 0) -> int:
    """Takes numpy's and torch's integers too."""
    try:
        if not isinstance(value, bool) and least <= operator.index(value) <= MAX_INTEGER:
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{what} is an integer from {least} to 2**53 - 1, not {brief(value)}")


def optional_count(value: object, what: str) -> int | None:
    return None if value is None else whole_number(value, what, least=1)


def tag_names(tags: str | Iterable[str]) -> list[str]:
    names = [tags] if isinstance(tags, str) or not isinstance(tags, Iterable) else list(tags)
    for name in names:
        if not isinstance(name, str) or not is_tag(name):
            raise UsageError(
                f"{brief(name)} cannot be a tag: use up to 128 letters, digits, '.', '_' and '-', starting "
                "with a letter or digit, and not 'latest', 'best' or the name of a step folder"
            )
    return sorted(set(names))


def numeric_metrics(metrics: Mapping[str, Any] | None, step: int) -> dict[str, float]:
    """A metric that is not a number is left out, since it is no reason to go without a checkpoint."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UsageError(f"metrics is a mapping from names to numbers, not {brief(metrics)}")
    numbers = {}
    for name, value in (metrics or {}).items():
        number = _number(value)
        if number is not None and isinstance(name, str) and name.isprintable():
            numbers[name] = number
        else:
            warn(
                f"step {step} is saved without the metric {brief(name)}: {brief(value)} is not a named number"
            )
    return numbers


def _number(value: Any) -> float | None:
    try:
        plain = value.item() if hasattr(value, "item") else value
        return None if isinstance(plain, str | bytes) else float(plain)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's, for several elements
        return None
