"""What a process keeps from one save to the next, for each process group. It does not import torch."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from shardfmt.distributed.process_groups import Group, resolve_group
from shardfmt.engine.write.protocol import PlanCache
from shardfmt.training.pending import PendingSave, unreported_failures

if TYPE_CHECKING:
    from shardfmt.training.save.replicas import ReplicaHistory
    from shardfmt.training.save.staging import StagingBuffers

in_background_save: ContextVar[bool] = ContextVar("in_background_save", default=False)
"""True on the threads of an asynchronous save, and so in its hooks and its progress callback."""


class SaveSession:
    """Owns one group's queue of asynchronous saves, its cached plan and its staging buffers."""

    def __init__(self) -> None:
        self.queue: list[PendingSave] = []
        """Oldest first. A save stays here until a later one finds it done."""
        self.calls = 0
        """How many saves this rank has started, blocking ones included."""
        self.plans = PlanCache()
        self.replicas: ReplicaHistory | None = None
        self.spare_buffers: list[StagingBuffers] = []

    def wait(self, leave_running: int = 0) -> None:
        """Wait for all saves but the newest `leave_running`."""
        for save in self.queue[: max(len(self.queue) - leave_running, 0)]:
            save._wait()

    def raise_unreported(self, except_for: PendingSave | None = None) -> None:
        """Raise the error of an earlier save, if nobody has seen it.

        Call this after starting the current save, so that it is not lost and the ranks stay in step.
        """
        for save in [save for save in self.queue if save.done() and save is not except_for]:
            self.queue.remove(save)
            if (error := save._wait()) is not None:
                error.add_note(
                    "This is the failure of an earlier asynchronous save. The current save went ahead."
                )
                save.result()

    def take_buffers(self, max_in_flight: int) -> StagingBuffers | None:
        """Take the buffers of a save that has ended, if any. Those beyond `max_in_flight` are freed."""
        self.free_buffers(keep=max_in_flight)
        with suppress(IndexError):  # threads that save side by side may each have seen the last
            return self.spare_buffers.pop()
        return None

    def free_buffers(self, keep: int = 0) -> None:
        """Give the memory of all but `keep` of the staging buffers that are not in use back to the system."""
        with suppress(IndexError):
            while len(self.spare_buffers) > keep:
                self.spare_buffers.pop().free()


class _Alone:
    """Stands for the group of a process that works by itself."""


_sessions: weakref.WeakKeyDictionary[object, SaveSession] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_sessions.clear)


def session_of(group: Group) -> SaveSession:
    """The group's session. Code that a background save calls gets a new one, so as not to wait for it."""
    key = resolve_group(group) or _Alone
    if in_background_save.get():
        return SaveSession()
    return _sessions.setdefault(key, SaveSession())


def wait_for_saves(group: Group) -> None:
    """Wait until the group's asynchronous saves have committed or failed."""
    for session in _sessions_of(group):
        session.wait()


def finish_saves(group: Group) -> None:
    """Wait likewise, and raise the first failure that nobody has been told of."""
    wait_for_saves(group)
    saves = [save for session in _sessions_of(group) for save in session.queue]
    if not _can_name(group):
        saves = [*unreported_failures(), *saves]
    for save in saves:
        if save._wait() is not None:
            save.result()


def release_memory(group: Group) -> None:
    """Wait likewise, and free the group's staging buffers and its cached plan."""
    for session in _sessions_of(group):
        session.wait()
        session.free_buffers()
        session.plans, session.replicas = PlanCache(), None


def _can_name(group: Group) -> bool:
    """Saves outlive `destroy_process_group`, after which their groups cannot be told apart."""
    dist = sys.modules.get("torch.distributed")  # a process that has not imported it has no groups
    running = dist is not None and dist.is_available() and dist.is_initialized()
    return running or group == "self" or in_background_save.get()


def _sessions_of(group: Group) -> list[SaveSession]:
    if _can_name(group):
        return [session_of(group)]
    return list(_sessions.values())
