"""The keys of a state's containers as parts of names."""

import re
from typing import Any

from shardfmt.format.names import escape
from shardfmt.format.plain_data import NOT_PLAIN, SCALARS, plain_form

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def plain_key(key: Any) -> Any:
    """A key as it comes back from a checkpoint: an enum as its value, a named tuple as a tuple."""
    if type(key) in SCALARS or type(key).__module__ == "numpy":
        return key
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    plain = plain_form(key)
    return key if plain is NOT_PLAIN or isinstance(plain, dict) else plain


def key_part(key: object) -> str:
    """The part of a name that stands for a key."""
    return escape(key if type(key) is str else str(plain_key(key)))


def child_name(parent: str, key: object) -> str:
    if type(key) is str and "/" not in key and "%" not in key:  # the usual key, which needs no escapes
        return f"{parent}/{key}"
    return f"{parent}/{key_part(key)}"


def is_integer_text(key: object) -> bool:
    return type(key) is str and _INTEGER.fullmatch(key) is not None
