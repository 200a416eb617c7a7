"""The types of what ranks send each other, and how it is encoded.

A message is a `NamedTuple`, a dataclass or a `msgspec.Struct` of strings, numbers, booleans, bytes, None,
lists, tuples, sets, dicts and other such classes. It is rebuilt from its declared type, so its annotations
must resolve at run time. Nothing that arrives is ever unpickled.
"""

import json
import zlib
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

MessageT = TypeVar("MessageT")
ReplyT = TypeVar("ReplyT")
T = TypeVar("T")

_COMPRESS_FROM_BYTES = 1 << 10
_PLAIN, _COMPRESSED = b"j", b"z"


@dataclass(frozen=True)
class Round(Generic[MessageT, ReplyT]):
    """One kind of exchange: what each rank sends to rank 0, and what it gets back.

    Ranks that arrive at rounds with different names are told that they are out of step.
    """

    name: str
    message: type[MessageT]
    reply: type[ReplyT]


def encode(message: object) -> bytes:
    """The bytes of a message."""
    # The standard library writes the JSON, since it keeps NaN and file names that are not valid UTF-8.
    plain = msgspec.to_builtins(message, str_keys=True)
    return json.dumps(plain, separators=(",", ":"), check_circular=False).encode()


def decode(data: bytes, kind: type[T]) -> T:
    """The message that `encode` made `data` from. Raises `ValueError` if it does not have the type `kind`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except ValueError:  # it may be one of those things, which msgspec does not read
        return msgspec.convert(json.loads(data), kind, str_keys=True)


def compress(data: bytes) -> bytes:
    """`data` as it travels. The result is never empty."""
    if len(data) < _COMPRESS_FROM_BYTES:
        return _PLAIN + data
    return _COMPRESSED + zlib.compress(data, 1)


def decompress(data: bytes) -> bytes:
    if data.startswith(_COMPRESSED):
        return zlib.decompress(data[1:])
    return data[1:]
