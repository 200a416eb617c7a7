"""How a memory budget is spent on threads and buffers."""

import re
from typing import NamedTuple

from shardfmt.engine.threads import cores
from shardfmt.errors import UsageError

DEFAULT_MEMORY = 128 << 20
MIN_MEMORY = 1 << 20  # a window, the block that it is read through, and room to hash and cast them

_LOCAL_WINDOW = 2 << 20  # still in cache when it is written
_REMOTE_WINDOW = 8 << 20  # long enough to hide a request's latency
_MIN_WINDOW = 256 << 10
_MAX_THREADS = 8
_THREAD_MEMORY = 16 << 20  # with less than this for each, more threads do not pay
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Budget(NamedTuple):
    """How many threads stream tensors, and how much memory each may use."""

    threads: int
    window: int
    """The bytes of a tensor that one thread holds at a time."""
    upload: int
    """The bytes that the store may buffer for one thread's write."""


def make_budget(max_memory: int | str | None = None, *, remote: bool = False) -> Budget:
    """A quarter of the memory goes to windows, a quarter to reading them, and half to the store."""
    memory = DEFAULT_MEMORY if max_memory is None else parse_size(max_memory)
    if memory < MIN_MEMORY:
        raise UsageError(f"a memory budget of {memory} bytes is too small; allow at least 1 MiB")
    if remote:
        useful_threads = 2  # a remote store has threads of its own
        useful_window = _REMOTE_WINDOW
    else:
        useful_threads = min(cores() + 1, _MAX_THREADS)  # one more, since a sync leaves a core idle
        useful_window = _LOCAL_WINDOW
    threads = max(min(useful_threads, memory // _THREAD_MEMORY), 1)
    window = min(memory // (4 * threads), useful_window)
    return Budget(threads, window - window % _MIN_WINDOW, memory // (2 * threads))


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as `512MB` (powers of 1,000), `2 GiB` or `2g` (of 1,024)."""
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?)\s*(?:([kmgt])(i?))?(b?)", str(size).strip().lower())
    if match is None:
        raise UsageError(f"{size!r} is not a size; write it as 512MiB, 2GB or a number of bytes")
    number, prefix, binary, suffix = match.groups(default="")
    base = 1000 if suffix and not binary else 1024
    return int(float(number) * base ** _UNITS[prefix])
