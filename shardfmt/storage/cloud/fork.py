"""Keeps a forked child from waiting forever on threads that only its parent has.

obstore starts one pool of threads per process at its first request, and every client uses it, even a new
one. This module is imported with the package, so that it also sees forks after a caller's own use of obstore.
"""

import os
import sys
from contextlib import suppress

from shardfmt.errors import StorageError

_owner: int | None = None  # the process in which the pool started


def claim_threads(url: str) -> None:
    """Call before each request."""
    global _owner
    if _owner is None:
        _owner = os.getpid()
    elif _owner != os.getpid():
        raise StorageError(
            f"cannot reach {url}: this process was forked after its parent had used an object store, and "
            "obstore does not survive that; start it with the 'spawn' method, or fork before the first use"
        )


def _notice_threads() -> None:
    global _owner
    if _owner is None and "obstore" in sys.modules:
        with suppress(OSError):  # only Linux lists threads here
            if any(_thread_name(thread).startswith(b"tokio-") for thread in os.listdir("/proc/self/task")):
                _owner = os.getpid()


def _thread_name(thread: str) -> bytes:
    with suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as file:
        return file.read()
    return b""  # it has just ended


os.register_at_fork(before=_notice_threads)
