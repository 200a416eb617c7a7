"""Starts saves in their turn: on the calling thread, or on one of their own behind the trainer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from shardfmt.distributed.process_groups import rank_context
from shardfmt.engine.gc_pause import gc_paused
from shardfmt.engine.progress import Meter
from shardfmt.errors import UsageError
from shardfmt.training.pending import PendingSave as PendingSave
from shardfmt.training.save.driver import (
    Captured,
    SaveOptions,
    SaveReport,
    SaveTarget,
    capture_state,
    run_save,
)
from shardfmt.training.save.staged_data import StagedShardData
from shardfmt.training.save.staging import StagingBuffers
from shardfmt.training.session import SaveSession, in_background_save, session_of

_CHANNEL = "save"  # blocking and asynchronous saves take turns, so they share one


@gc_paused()
def save_to(state: Mapping[str, Any], target: SaveTarget, options: SaveOptions) -> SaveReport | None:
    """Save on this thread, after the group's asynchronous saves. Returns None if the target skips it."""
    session = session_of(options.group)
    session.calls += 1
    session.wait()
    context, meter = rank_context(options.group, _CHANNEL), Meter(options.progress)
    report = run_save(
        lambda: capture_state(state, options, context, meter), target, options, context, session.plans, meter
    )
    session.raise_unreported()
    return report


@gc_paused()
def async_save_to(state: Mapping[str, Any], target: SaveTarget, options: SaveOptions) -> PendingSave:
    """Copy the state to host memory, and leave the rest of the save to a thread of its own."""
    if type(options.max_in_flight) is not int or options.max_in_flight < 1:
        raise UsageError(f"max_in_flight is a whole number of at least 1, not {options.max_in_flight!r}")
    session = session_of(options.group)
    session.calls += 1
    session.wait(leave_running=options.max_in_flight - 1)
    pending = _BackgroundSave(session, target, options).start(state)
    session.raise_unreported(except_for=pending)
    return pending


class _BackgroundSave:
    """One asynchronous save. `start` runs on the trainer's thread, and all else on the save's own."""

    def __init__(self, session: SaveSession, target: SaveTarget, options: SaveOptions) -> None:
        self._session, self._target, self._options = session, target, options
        self._number = session.calls
        self._context = rank_context(options.group, _CHANNEL)
        self._meter = Meter(options.progress)
        self._pending = PendingSave()
        self._earlier = session.queue[-1:]

    def start(self, state: Mapping[str, Any]) -> PendingSave:
        session, options = self._session, self._options
        try:
            captured = capture_state(state, options, self._context, self._meter)
            data = StagedShardData(
                captured.flat_state,
                options.check_replicas,
                options.overlap,
                self._context.size,
                options.timeout,
            )
        except Exception as error:  # the other ranks must hear of it, and that happens in the background
            session.replicas = None
            self._start_thread(partial(self._tell_failure, error))
            return self._pending
        buffers = session.take_buffers(options.max_in_flight) or StagingBuffers()
        self._start_thread(partial(self._save, captured._replace(shard_data=data), data, buffers))
        earlier, session.replicas = session.replicas, data.history
        with self._meter.phase("snapshot"):
            data.stage(buffers, earlier)
        return self._pending

    def _start_thread(self, work: Callable[[], SaveReport | None]) -> None:
        # Not a daemon, so that a normal exit waits for the commit.
        threading.Thread(target=self._run, args=(work,), name="shardfmt-save", daemon=False).start()
        self._session.queue.append(self._pending)

    def _run(self, work: Callable[[], SaveReport | None]) -> None:
        in_background_save.set(True)
        try:
            self._pending._succeed(work())
        except BaseException as error:
            self._pending._fail(error)

    def _save(self, captured: Captured, data: StagedShardData, buffers: StagingBuffers) -> SaveReport | None:
        try:
            data.wait_until_needed()
            return self._play_in_turn(lambda: captured)
        except BaseException:
            data.history.skips = None
            raise
        finally:
            data.history.settled.set()
            data.wait_for_copies()
            self._session.spare_buffers.append(buffers)

    def _tell_failure(self, error: Exception) -> SaveReport | None:
        def capture() -> Captured:
            raise error

        return self._play_in_turn(capture)

    def _play_in_turn(self, capture: Callable[[], Captured]) -> SaveReport | None:
        for save in self._earlier:
            save._wait()
        session = self._session

        def has_successor() -> bool:
            return session.calls > self._number

        return run_save(
            capture, self._target, self._options, self._context, session.plans, self._meter, has_successor
        )
