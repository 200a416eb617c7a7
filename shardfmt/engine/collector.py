"""Keeps Python's cycle collector out of the way while the trainer waits."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A few records per tensor are enough to set off a full collection, which finds nothing to free.

    With torch imported, that takes longer than saving thousands of small tensors.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
