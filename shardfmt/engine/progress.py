"""Counts the bytes and the time of one operation."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_REPORT_SECONDS = 0.05

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """How far this process has come in one phase of its work. A `progress=` callback receives these.

    Example:
        >>> seen = []
        >>> _ = sf.save({"x": torch.zeros(100)}, "ckpt", progress=seen.append)
        >>> seen[-1]
        Progress(phase='write', done_bytes=400, total_bytes=400)
    """

    phase: str
    done_bytes: int
    total_bytes: int


ProgressCallback = Callable[[Progress], object]


class Meter:
    """Times the phases of one operation, and reports its progress.

    Args:
        callback: The user's, which receives a `Progress`.
        heartbeat: Tells the other ranks that this one is alive.
    """

    def __init__(
        self, callback: ProgressCallback | None = None, heartbeat: Callable[[], None] | None = None
    ) -> None:
        self.seconds: dict[str, float] = {}
        self.heartbeat = heartbeat
        self._callback = callback
        self._lock = threading.Lock()
        self._phase = ""
        self._done = 0
        self._total = 0
        self._reported = 0.0  # when the callback last ran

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
        elapsed = time.perf_counter() - started
        self.seconds[name] = self.seconds.get(name, 0.0) + elapsed
        _log.debug("the phase %s took %.3f s", name, elapsed)

    def advance(self, nbytes: int) -> None:
        """Count bytes as done. Any thread may call this."""
        with self._lock:
            self._done = min(self._done + nbytes, self._total)
            if time.monotonic() - self._reported >= _REPORT_SECONDS:
                self._report()

    def _report(self) -> None:
        self._reported = time.monotonic()
        if self.heartbeat is not None:
            self.heartbeat()
        if self._callback is not None and self._phase:
            self._callback(Progress(self._phase, self._done, self._total))
