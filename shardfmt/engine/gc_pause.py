"""Keeps Python's cycle collector out of the way while the trainer waits."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Pauses:
    """The pauses under way in this process. The collector is one for all threads, so the last one ends it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tokens: set[object] = set()
        self.was_enabled = False

    def begin(self) -> object:
        token = object()
        with self.lock:
            if not self.tokens:
                self.was_enabled = gc.isenabled()
            self.tokens.add(token)
            gc.disable()
        return token

    def end(self, token: object) -> None:
        with self.lock:
            if self.tokens == {token} and self.was_enabled:
                gc.enable()
            self.tokens.discard(token)

    def end_all(self) -> None:
        """In a forked child, such as a DataLoader worker, the threads that would end the pauses are gone."""
        self.lock = threading.RLock()
        if self.tokens and self.was_enabled:
            gc.enable()
        self.tokens.clear()


_pauses = _Pauses()
os.register_at_fork(after_in_child=_pauses.end_all)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Switch the cycle collector off for a block.

    A few records per tensor are enough to set off a full collection, which finds nothing to free. With torch
    imported, that takes longer than saving thousands of small tensors.
    """
    token = _pauses.begin()
    try:
        yield
    finally:
        _pauses.end(token)
