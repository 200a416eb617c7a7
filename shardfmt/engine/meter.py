"""Counts the bytes and the time of one operation."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_REPORT_SECONDS = 0.05


@dataclass(frozen=True)
class Progress:
    """How far this process has come in one phase of its work."""

    phase: str
    done_bytes: int
    total_bytes: int


ProgressCallback = Callable[[Progress], object]


class Meter:
    """`callback` is the user's, and `beat` tells other ranks that this one is alive."""

    def __init__(
        self, callback: ProgressCallback | None = None, beat: Callable[[], None] | None = None
    ) -> None:
        self.seconds: dict[str, float] = {}
        self.beat = beat
        self._callback = callback
        self._lock = threading.Lock()
        self._phase, self._done, self._total, self._reported = "", 0, 0, 0.0

    @contextmanager
    def phase(self, name: str, total_bytes: int | None = None) -> Iterator[None]:
        """Time a phase. One with `total_bytes` is also reported to the callback."""
        started = time.perf_counter()
        if total_bytes is not None:
            self._phase, self._done, self._total = name, 0, total_bytes
            self._report()
        yield
        if total_bytes is not None:
            self._done = self._total
            self._report()
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - started

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done = min(self._done + nbytes, self._total)
            if time.monotonic() - self._reported >= _REPORT_SECONDS:
                self._report()

    def _report(self) -> None:
        self._reported = time.monotonic()
        if self.beat is not None:
            self.beat()
        if self._callback is not None and self._phase:
            self._callback(Progress(self._phase, self._done, self._total))
