"""Strict JSON, and typed access to what it decodes to. Every fault is a `DamagedError`."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import msgspec

from shardfmt.errors import DamagedError, TooNewError, UnsupportedError, UsageError
from shardfmt.format.limits import MAX_INTEGER, MAX_JSON_DEPTH

Json = Any
T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BRACKETS_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: 1 and -1
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPED_COLON = re.compile(rb"\\u003[aA]")
_NEEDS_ESCAPE = re.compile("[^ -~]+")
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}


def dumps(tree: Json, *, sort_keys: bool = False) -> bytes:
    """Compact JSON in ASCII, as every file of the format has it."""
    return json.dumps(tree, separators=(",", ":"), allow_nan=False, sort_keys=sort_keys).encode()


def dumps_records(tree: Json) -> bytes:
    """The same text as `dumps`, about ten times sooner. `tree` may hold `msgspec.Struct`s.

    It must hold no floats, which msgspec spells differently.
    """
    try:
        data = msgspec.json.encode(tree)
    except UnicodeEncodeError:  # a lone surrogate
        return dumps(msgspec.to_builtins(tree))
    if data.isascii() and b"\x7f" not in data:
        return data
    return _NEEDS_ESCAPE.sub(lambda match: json.dumps(match[0])[1:-1], data.decode()).encode()


def loads(data: bytes) -> Json:
    """Parse UTF-8 JSON, refusing duplicate keys, NaN, lone surrogates and deep nesting."""
    if _depth(data) > MAX_JSON_DEPTH:
        raise DamagedError(f"its JSON is nested more than {MAX_JSON_DEPTH} deep")
    with suppress(ValueError, RecursionError):
        tree = msgspec.json.decode(data)
        if _kept_every_key(data, tree):
            return tree
    return _loads_slowly(data)


def _kept_every_key(data: bytes, tree: Json) -> bool:
    """Whether `data`, which was parsed to `tree`, surely has no duplicate key.

    msgspec keeps the last of two equal keys. The other takes its colon with it, so the tree would be written
    with fewer colons than `data` has. Only a colon that `data` spells as an escape could make up for that.
    """
    if b"\\" in data and _ESCAPED_COLON.search(data):
        return False
    return msgspec.json.encode(tree).count(b":") == data.count(b":")


def _loads_slowly(data: bytes) -> Json:
    """Parse with the standard library, whose hooks see every key, and say what is wrong."""
    try:
        tree = json.loads(
            data.decode(), object_pairs_hook=_object, parse_constant=_refuse, parse_float=_finite_float
        )
        if _SURROGATE.search(data):
            json.dumps(tree, ensure_ascii=False).encode()  # raises if a surrogate has no partner
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"it is not valid JSON ({error})") from None
    return tree


def _depth(data: bytes) -> int:
    """How deep the brackets of a JSON text nest. It is found without parsing, which would recurse."""
    if b"\\" in data:  # drop the escapes, so that every remaining quote starts or ends a string
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes_and_brackets = data.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(quotes_and_brackets.split(b'"')[::2])
    steps = memoryview(outside_strings.translate(_BRACKETS_TO_STEPS)).cast("b")
    return max(itertools.accumulate(steps), default=0)


def _object(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    record = {}
    for key, value in pairs:
        if key in record:
            raise DamagedError(f"the key {short_repr(key)} appears twice in one object")
        record[key] = value
    return record


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:40]} is not a finite number")


def _finite_float(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        _refuse(text)
    return number


def short_repr(value: object) -> str:
    """A value for a message, cut to fit a line."""
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def expect(value: Json, kind: type[T], what: str) -> T:
    """`value`, which must be exactly of `kind`: a boolean is no integer. `what` names it in the error."""
    if type(value) is not kind:
        raise DamagedError(f"{what} must be {_KINDS[kind]}, not {short_repr(value)}")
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
    """`value`, which must be an integer from `least` to `most`."""
    if type(value) is not int or not least <= value <= most:
        raise DamagedError(f"{what} must be an integer from {least} to {most}, not {short_repr(value)}")
    return value


def matching(pattern: re.Pattern[str], text: str, what: str) -> str:
    """`text`, all of which must match `pattern`."""
    if not pattern.fullmatch(text):
        raise DamagedError(f"{what} must match {pattern.pattern}, and is {short_repr(text)}")
    return text


def counts(value: Json, what: str) -> tuple[int, ...]:
    """`value`, which must be an array of integers that are not negative."""
    return tuple([count(item, what) for item in expect(value, list, what)])


def pick(table: list[T], index: Json, what: str) -> T:
    """The item of `table` that a file refers to by its number."""
    if type(index) is not int or not 0 <= index < len(table):
        raise DamagedError(f"there is no {what} number {short_repr(index)}")
    return table[index]


@contextmanager
def reading_file(file: str) -> Iterator[None]:
    """Name `file` in any fault found while decoding it. A layout that it cannot have is damage too."""
    try:
        yield
    except UnsupportedError as error:
        if str(error).startswith(file):
            raise
        raise UnsupportedError(f"{file} cannot be read: {error}") from None
    except (DamagedError, UsageError) as error:
        raise damaged(file, str(error)) from None
    except TooNewError as error:
        raise TooNewError(f"{file} {error}; upgrade shardfmt to read it") from None


def damaged(file: str, fault: str) -> DamagedError:
    """The error for a `fault` in `file`, with advice."""
    return DamagedError(f"{file} is damaged: {fault}. Restore it from a copy, or use another checkpoint.")
