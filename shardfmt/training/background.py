"""Saves that run behind the trainer: one after another for each group, and to their end at exit."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from shardfmt.engine.collector import collector_paused
from shardfmt.engine.groups import Group, resolve_group, take_seat
from shardfmt.engine.meter import Meter
from shardfmt.errors import CheckpointError
from shardfmt.training.saving import Alone, Captured, SaveOptions, SaveReport, Target, capture_state, run_save
from shardfmt.training.snapshot import Snapshot

MAX_IN_FLIGHT = 2  # each holds a copy of the state; one more call waits for the oldest

_THREAD = "shardfmt-save"

_log = logging.getLogger("shardfmt")


class PendingSave:
    """A save that runs in the background."""

    def __init__(self) -> None:
        self._future: Future[SaveReport | None] = Future()
        self._pid = os.getpid()
        self._reported = False

    def done(self) -> bool:
        """Whether it has committed or failed."""
        return self._future.done()

    def result(self, timeout: float | None = None) -> SaveReport | None:
        """Wait for the commit, or raise what went wrong. None means that a manager chose to skip the save.

        Raises `TimeoutError` after `timeout` seconds, and the save goes on.
        """
        if os.getpid() != self._pid and not self.done():
            raise CheckpointError("this save runs in the parent process; wait for it there")
        self._future.exception(timeout)
        self._reported = True
        return self._future.result()


class _Queue:
    def __init__(self) -> None:
        self.saves: list[PendingSave] = []
        self.spare: list[Snapshot] = []
        self.turn = 0

    def wait(self, in_flight: int) -> None:
        for save in self.saves[: max(len(self.saves) - in_flight, 0)]:
            save._future.exception()

    def raise_unreported(self) -> None:
        """Called after the caller's own save has started, so that it is not lost and ranks stay in step."""
        for save in [save for save in self.saves if save.done()]:
            self.saves.remove(save)
            if not save._reported and (error := save._future.exception()) is not None:
                save._reported = True
                error.add_note(
                    "This is the failure of an earlier asynchronous save. The current save went ahead."
                )
                raise error


_queues: weakref.WeakKeyDictionary[object, _Queue] = weakref.WeakKeyDictionary()
_failed: list[PendingSave] = []
os.register_at_fork(after_in_child=_queues.clear)
os.register_at_fork(after_in_child=_failed.clear)


def _within_a_save() -> bool:
    """Whether the caller is a hook or a callback, which must not wait for the save that runs it."""
    return threading.current_thread().name == _THREAD


def _queue(group: Group) -> tuple[object, _Queue]:
    key = resolve_group(group) or Alone
    return key, _Queue() if _within_a_save() else _queues.setdefault(key, _Queue())


@collector_paused()
def save_to(state: Mapping[str, Any], target: Target, options: SaveOptions) -> SaveReport | None:
    key, queue = _queue(options.group)
    queue.wait(0)
    seat, meter = take_seat(options.group), Meter(options.progress)
    report = run_save(lambda: capture_state(state, options, seat, meter), target, options, seat, key, meter)
    queue.turn = 0
    queue.raise_unreported()
    return report


def _saves(group: Group) -> list[PendingSave]:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    if running or group == "self" or _within_a_save():
        return list(_queue(group)[1].saves)
    # Saves outlive `destroy_process_group`, after which their groups cannot be told apart.
    return [*_failed, *(save for queue in list(_queues.values()) for save in queue.saves)]


def wait_for_saves(group: Group) -> None:
    for save in _saves(group):
        save._future.exception()


def finish_saves(group: Group) -> None:
    """Wait, and raise the first failure that nobody has been told of."""
    wait_for_saves(group)
    for save in _saves(group):
        if not save._reported:
            save.result()


@collector_paused()
def async_save_to(state: Mapping[str, Any], target: Target, options: SaveOptions) -> PendingSave:
    key, queue = _queue(options.group)
    queue.turn = turn = queue.turn + 1
    queue.wait(MAX_IN_FLIGHT - 1)
    seat, meter = take_seat(options.group, "background"), Meter(options.progress)
    snapshot = queue.spare.pop() if queue.spare else Snapshot()
    captured: Future[Captured] = Future()
    try:
        found = capture_state(state, options, seat, meter)
        with meter.phase("snapshot"):
            snapshot.take(found.collection.tensors)
        captured.set_result(found)
    except Exception as error:  # the other ranks must hear of it, and that happens in the background
        captured.set_exception(error)

    def work() -> SaveReport | None:
        try:
            return run_save(captured.result, target, options, seat, key, meter, turn)
        finally:
            queue.spare.append(snapshot)

    pending = PendingSave()
    # Not a daemon, so that a normal exit waits for the commit.
    threading.Thread(target=_run, args=(work, queue.saves[-1:], pending), name=_THREAD, daemon=False).start()
    queue.saves.append(pending)
    queue.raise_unreported()
    return pending


def _run(work: Callable[[], SaveReport | None], earlier: list[PendingSave], pending: PendingSave) -> None:
    for save in earlier:
        save._future.exception()
    try:
        pending._future.set_result(work())
    except BaseException as error:
        _log.error("an asynchronous save failed: %s", error)
        _failed[:] = [*(save for save in _failed if not save._reported), pending]
        pending._future.set_exception(error)


@atexit.register
def _report_at_exit() -> None:
    for save in _failed:
        if not save._reported:
            print(f"shardfmt: a checkpoint was NOT saved: {save._future.exception()}", file=sys.stderr)
