"""Strict JSON, and typed access to what it decodes to. Every fault is a `DamagedError`."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from shardfmt.errors import DamagedError, TooNewError, UsageError
from shardfmt.format.limits import MAX_INTEGER, MAX_JSON_DEPTH

Json = Any
T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}


def dumps(tree: Json, *, sort_keys: bool = False) -> bytes:
    return json.dumps(tree, separators=(",", ":"), allow_nan=False, sort_keys=sort_keys).encode()


def loads(data: bytes) -> Json:
    """Parse UTF-8 JSON, refusing duplicate keys, NaN, lone surrogates and deep nesting."""
    if _too_deep(data):
        raise DamagedError(f"its JSON is nested more than {MAX_JSON_DEPTH} deep")
    try:
        tree = json.loads(
            data.decode(), object_pairs_hook=_object, parse_constant=_refuse, parse_float=_float
        )
        if _SURROGATE.search(data):
            json.dumps(tree, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"it is not valid JSON ({error})") from None
    return tree


def _too_deep(data: bytes) -> bool:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    structure = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    return any(map(MAX_JSON_DEPTH.__lt__, itertools.accumulate(map(_STEP.__getitem__, brackets))))


def _object(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    record = dict(pairs)
    if len(record) < len(pairs):
        repeated = next(key for key, _ in pairs if record.pop(key, record) is record)
        raise DamagedError(f"the key {brief(repeated)} appears twice in one object")
    return record


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:40]} is not a finite number")


def _float(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _refuse(text)


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def expect(value: Json, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise DamagedError(f"{what} must be {_KINDS[kind]}, not {brief(value)}")
    return value


def field(record: Json, key: str, kind: type[T], default: T | None = None) -> T:
    """`record[key]`, which must be of `kind`, and must be there unless it has a `default`."""
    if type(record) is dict and type(value := record.get(key)) is kind:  # spares making the messages below
        return value
    if key not in expect(record, dict, f"the record that holds {key!r}"):
        if default is None:
            raise DamagedError(f"the field {key!r} is missing")
        return default
    return expect(record[key], kind, repr(key))


def count(value: Json, what: str, most: int = MAX_INTEGER, least: int = 0) -> int:
    if type(value) is not int or not least <= value <= most:
        raise DamagedError(f"{what} must be an integer from {least} to {most}, not {brief(value)}")
    return value


def counts(value: Json, what: str) -> tuple[int, ...]:
    return tuple([count(item, what) for item in expect(value, list, what)])


def pick(table: list[T], index: Json, what: str) -> T:
    if type(index) is not int or not 0 <= index < len(table):
        raise DamagedError(f"there is no {what} number {brief(index)}")
    return table[index]


@contextmanager
def blame(file: str) -> Iterator[None]:
    """Name `file` in any fault found while decoding it. A layout that it cannot have is damage too."""
    try:
        yield
    except (DamagedError, UsageError) as error:
        raise damaged(file, str(error)) from None
    except TooNewError as error:
        raise TooNewError(f"{file} {error}; upgrade shardfmt to read it") from None


def damaged(file: str, fault: str) -> DamagedError:
    return DamagedError(f"{file} is damaged: {fault}. Restore it from a copy, or use another checkpoint.")
