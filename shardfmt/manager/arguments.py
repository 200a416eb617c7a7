"""Checks what callers pass, and turns it into plain data."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from shardfmt.errors import UsageError, warn
from shardfmt.format.limits import MAX_INTEGER
from shardfmt.format.strict_json import short_repr
from shardfmt.runs.names import is_tag


def whole_number(value: Any, what: str, least: int = 0) -> int:
    """`value` as an int, which may be numpy's or torch's. `what` names it in the error."""
    try:
        if not isinstance(value, bool) and least <= operator.index(value) <= MAX_INTEGER:
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{what} is an integer from {least} to 2**53 - 1, not {short_repr(value)}")


def optional_count(value: object, what: str) -> int | None:
    """None, or a positive int."""
    return None if value is None else whole_number(value, what, least=1)


def tag_names(tags: str | Iterable[str]) -> list[str]:
    """One tag or several, as a sorted list."""
    names: list[Any] = [tags]
    if isinstance(tags, Iterable) and not isinstance(tags, str):
        names = list(tags)
    for name in names:
        if not isinstance(name, str) or not is_tag(name):
            raise UsageError(
                f"{short_repr(name)} cannot be a tag: use up to 128 letters, digits, '.', '_' and '-', "
                "starting "
                "with a letter or digit, and not 'latest', 'best' or the name of a step folder"
            )
    return sorted(set(names))


def numeric_metrics(metrics: Mapping[str, Any] | None, step: int) -> dict[str, float]:
    """A metric that is not a number is left out, since it is no reason to go without a checkpoint."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UsageError(f"metrics is a mapping from names to numbers, not {short_repr(metrics)}")
    numbers = {}
    for name, value in (metrics or {}).items():
        number = _number(value)
        if number is not None and isinstance(name, str) and name.isprintable():
            numbers[name] = number
        else:
            warn(
                f"step {step} is saved without the metric {short_repr(name)}: {short_repr(value)} is not "
                "a named number"
            )
    return numbers


def _number(value: Any) -> float | None:
    try:
        if hasattr(value, "item"):  # a tensor, or a numpy value
            value = value.item()
        if isinstance(value, str | bytes):
            return None
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's, for several elements
        return None
