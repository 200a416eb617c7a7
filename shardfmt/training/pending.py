"""The handle of an asynchronous save. This module does not import torch."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from concurrent.futures import Future
from typing import TYPE_CHECKING

from shardfmt.errors import CheckpointError

if TYPE_CHECKING:
    from shardfmt.training.save.driver import SaveReport

_log = logging.getLogger(__name__)


class PendingSave:
    """A save that runs in the background. `async_save` and an asynchronous manager return one.

    Example:
        >>> pending = sf.async_save({"x": torch.ones(3)}, "ckpt")
        >>> pending.result().bytes_written > 0
        True
        >>> pending.done()
        True
    """

    def __init__(self) -> None:
        self._future: Future[SaveReport | None] = Future()
        self._pid = os.getpid()
        self._reported = False  # whether the caller has been given its result or its error

    def done(self) -> bool:
        """Return whether the save has committed or failed."""
        return self._future.done()

    def result(self, timeout: float | None = None) -> SaveReport | None:
        """Wait for the commit.

        Returns:
            The save's report, or None if a manager chose to skip it.

        Raises:
            CheckpointError: Whatever made the save fail.
            TimeoutError: After `timeout` seconds. The save goes on.
        """
        if os.getpid() != self._pid and not self.done():
            raise CheckpointError("this save runs in the parent process; wait for it there")
        self._future.exception(timeout)
        self._reported = True
        return self._future.result()

    def _wait(self) -> BaseException | None:
        """Wait for its end, and return its error if the caller has not been told of that."""
        error = self._future.exception()
        return None if self._reported else error

    def _succeed(self, report: SaveReport | None) -> None:
        self._future.set_result(report)

    def _fail(self, error: BaseException) -> None:
        _log.error("an asynchronous save failed: %s", error)
        _failures[:] = [*unreported_failures(), self]
        self._future.set_exception(error)


# A failure must be told at exit, even when its process group and its handle are long gone.
_failures: list[PendingSave] = []
os.register_at_fork(after_in_child=_failures.clear)


def unreported_failures() -> list[PendingSave]:
    """The saves of this process that have failed without the caller being told."""
    return [save for save in _failures if not save._reported]


@atexit.register
def _report_at_exit() -> None:
    for save in unreported_failures():
        print(f"shardfmt: a checkpoint was NOT saved: {save._wait()}", file=sys.stderr)
