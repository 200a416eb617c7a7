"""Lets the running operation know that storage is making progress.

Stores report each request, and each stretch of a long write. An operation of several ranks turns
those reports into signs of life, so a step that is slow because of storage never counts as a dead rank.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listeners: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("shardfmt_activity", default=())


@contextmanager
def on_activity(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` for each report made in this block, by this thread or one that copies its context."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def report_activity() -> None:
    """Tell the operations that run on this thread that their work has reached its next step."""
    for listener in _listeners.get():
        listener()
