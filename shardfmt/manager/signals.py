"""Signal handlers: one that notes a preemption, and one that holds Ctrl-C back."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from shardfmt.errors import UsageError, warn

# So many presses of Ctrl-C get through. One press can arrive twice: from the terminal and from torchrun.
_INSISTENT = 3


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Deliver Ctrl-C only when the block has ended, unless the user insists."""
    previous = signal.getsignal(signal.SIGINT)
    if previous in (None, signal.SIG_IGN) or not _on_main_thread():  # None: Python could not put it back
        yield
        return
    held = 0

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal held
        held += 1
        if held >= _INSISTENT:
            release()

    def release() -> None:
        nonlocal held
        signal.signal(signal.SIGINT, previous)
        if held:
            held = 0
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        release()


class SignalWatch:
    """Sets `received` when one of the signals comes, in place of what they did before.

    `DataLoader` workers that start before `close` ignore those signals. Other child processes end of them.
    """

    def __init__(self, signals: int | Iterable[int]) -> None:
        self.signals = _catchable(signals)
        self.received = False
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}
        self._unshield_workers: Callable[[], object] | None = None
        if not self.signals:
            return
        if not _on_main_thread():
            warn("save_on_signal does nothing in this process: Python sets handlers only on the main thread")
            return
        from shardfmt.manager.loader_workers import shield_workers  # this imports torch

        self._previous = {number: signal.signal(number, self._note) for number in self.signals}
        self._unshield_workers = shield_workers(self.signals)

    def close(self) -> None:
        """Put the old handlers back, unless somebody has set others since."""
        if self._unshield_workers is not None:
            self._unshield_workers()
        while self._previous and _on_main_thread():
            number, handler = self._previous.popitem()
            if signal.getsignal(number) == self._note:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if os.getpid() != self._process:  # a forked child never saves, and must still end when told to
            self.close()
            signal.raise_signal(number)


def _catchable(signals: int | Iterable[int]) -> tuple[signal.Signals, ...]:
    try:
        listed = [signals] if isinstance(signals, int) else signals
        distinct = tuple(dict.fromkeys(map(signal.Signals, listed)))
    except (TypeError, ValueError):
        raise UsageError(f"save_on_signal takes signals, such as signal.SIGTERM, not {signals!r}") from None
    if signal.SIGKILL in distinct or signal.SIGSTOP in distinct:
        raise UsageError("save_on_signal cannot have SIGKILL or SIGSTOP, which no program can catch")
    return distinct
