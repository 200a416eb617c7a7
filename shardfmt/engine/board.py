"""Messages in a job's key-value store."""

import json
import zlib
from collections.abc import Sequence
from typing import Protocol

from shardfmt.format.strict_json import Json

_COMPRESS_FROM = 1 << 10
_PART_BYTES = 4 << 20  # torch's TCPStore refuses values of over 8 MiB


class KeyValueStore(Protocol):
    """The part of `torch.distributed.Store` that is used. Nothing here ever blocks on an absent key."""

    def set(self, key: str, value: bytes, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def delete_key(self, key: str, /) -> bool: ...


def pack(message: Json) -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return b"z" + zlib.compress(text, 1) if len(text) >= _COMPRESS_FROM else b"j" + text


def unpack(data: bytes) -> Json:
    return json.loads(zlib.decompress(data[1:]) if data[:1] == b"z" else data[1:])


def post(board: KeyValueStore, key: str, data: bytes) -> None:
    if len(data) > _PART_BYTES:
        starts = range(0, len(data), _PART_BYTES)
        for index, start in enumerate(starts):
            board.set(f"{key}/{index}", data[start : start + _PART_BYTES])
        data = b"p%d" % len(starts)
    board.set(key, data)


def take(board: KeyValueStore, keys: Sequence[str]) -> list[Json]:
    """Read and remove messages that are known to be there."""
    messages = []
    for key, data in zip(keys, board.multi_get(list(keys)), strict=True):
        parts = [f"{key}/{index}" for index in range(int(data[1:]))] if data[:1] == b"p" else []
        messages.append(unpack(b"".join(board.multi_get(parts)) if parts else data))
        for used in (key, *parts):
            board.delete_key(used)
    return messages


def peek(board: KeyValueStore, key: str) -> str:
    """The text under `key`, which reads as "-" until it is set."""
    return board.compare_set(key, "", "-").decode()
