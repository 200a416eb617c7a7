"""Lets any rank ask for a save, and has all ranks agree on the step, at no cost while nobody asks.

Each rank counts its checks, which are its calls of `should_save`. A thread on each rank waits for one key in
the job's store, the bell. A rank that wants a save sets that key. Then all those threads hold a vote, which
books the first check that no rank has made yet. A check waits only while such a vote is under way, and never
for another rank's training.
"""

import multiprocessing.util
import os
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from shardfmt.distributed.kv_store import StoreClient, StoreLost
from shardfmt.distributed.messages import Round
from shardfmt.distributed.rounds import Call
from shardfmt.distributed.team import RankContext, Team
from shardfmt.errors import CheckpointError, RankError

_ACTION = "should_save"
_CLOSE_SECONDS = 2.0  # for the last vote, which never ends if a rank is dead
_IDLE_SECONDS = 10.0
_POLL_SECONDS = 0.1  # for a store that cannot wake a waiter


class _Vote(NamedTuple):
    checks_made: int
    reasons: set[str]
    closing: bool


_VOTE = Round("vote", _Vote, _Vote)


class SharedTriggers:
    """One rank's part. Every rank makes one at its first check, and there they wait for each other."""

    def __init__(self, context: RankContext, client: StoreClient, timeout: float) -> None:
        with Team(context, _ACTION, timeout) as team:
            self._name = team.from_leader(str, lambda: f"triggers-{os.urandom(8).hex()}")
        self._client, self._listener, self._timeout = client, client.another(), timeout
        self._context = RankContext(self._listener, context.rank, context.size, self._name)

        self._changed = threading.Condition()  # guards all that follows
        self._checks_made = 0
        self._booked: dict[int, set[str]] = {}
        self._wanted: set[str] = set()
        self._vote_number = 0
        self._voting = False
        self._closing = False
        self._closed = False
        self._error: CheckpointError | None = None

        self._thread = threading.Thread(target=self._listen, name="shardfmt-triggers", daemon=True)
        self._thread.start()
        # Unlike `atexit`, this also runs in a rank that `multiprocessing` started, and never in its children.
        self._at_exit = multiprocessing.util.Finalize(None, self._close, exitpriority=0)

    def check(self, reasons: Collection[str]) -> set[str]:
        """Make the next check, and ask for a save for each of `reasons`. Returns the reasons due now."""
        with self._changed:
            self._changed.wait_for(lambda: not self._voting)
            if not self._closed:
                self._wanted = set(reasons).difference(*self._booked.values())
            must_ask, number = bool(self._wanted), self._vote_number
        if must_ask:
            self._ring(number, self._timeout)
        with self._changed:
            if not self._changed.wait_for(lambda: not self._wanted, min(self._timeout + 1, 86_400)):
                raise _store_lost("no vote began")
            self._changed.wait_for(lambda: not self._voting)  # a vote has deadlines of its own
            self._checks_made += 1
            due = self._booked.pop(self._checks_made, set())
            if self._error is not None:
                error = self._error
                if not self._closed:
                    self._error = None
                raise error
            return due

    def close(self) -> None:
        """End the threads of all ranks. Saves that are booked stay due, and no further one is booked."""
        self._at_exit()

    def close_soon(self) -> None:
        """Like `close`, for a caller that must not wait or take a lock, such as a finalizer."""
        self._closing = True

    def _close(self) -> None:
        with self._changed:
            self._closing = True
            number, closed = self._vote_number, self._closed
        if not closed:
            with suppress(RankError):
                self._ring(number, _CLOSE_SECONDS)
        self._thread.join(_CLOSE_SECONDS)

    def _bell(self, number: int) -> str:
        return f"shardfmt/{self._name}/bell/{number}"

    def _ring(self, number: int, timeout: float) -> None:
        try:
            self._client.request(lambda store: store.set(self._bell(number), b"1"), timeout)
        except StoreLost as lost:
            raise _store_lost(lost) from lost

    def _listen(self) -> None:
        try:
            while not self._closed:
                has_rung = self._listener.watch(self._bell(self._vote_number), self._timeout, _POLL_SECONDS)
                while not has_rung(_IDLE_SECONDS):
                    if self._closing:
                        self._ring(self._vote_number, self._timeout)
                self._vote()
        except (StoreLost, RankError) as lost:
            with self._changed:
                self._error = lost if isinstance(lost, RankError) else _store_lost(lost)
                self._closed, self._wanted = True, set()
                self._changed.notify_all()

    def _vote(self) -> None:
        with self._changed:
            number, own = self._vote_number, _Vote(self._checks_made, self._wanted, self._closing)
            self._vote_number, self._voting, self._wanted = number + 1, True, set()
            self._changed.notify_all()
        decided = False
        try:
            with Team(self._context, _ACTION, self._timeout, Call(f"vote {number}")) as team:
                result = team.agree(_VOTE, own, _count)
                decided = True
                with self._changed:
                    if result.reasons:
                        self._booked.setdefault(result.checks_made + 1, set()).update(result.reasons)
                    self._voting, self._closed = False, result.closing
                    self._changed.notify_all()
                if team.leads:
                    self._listener.request(lambda store: store.delete_key(self._bell(number)), self._timeout)
        except CheckpointError as error:
            if not decided:
                with self._changed:
                    self._voting, self._closed, self._error = False, own.closing, error
                    self._changed.notify_all()


def _count(votes: list[_Vote]) -> _Vote:
    reasons: set[str] = set()
    for vote in votes:
        reasons |= vote.reasons
    return _Vote(max(vote.checks_made for vote in votes), reasons, any(vote.closing for vote in votes))


def _store_lost(cause: object) -> RankError:
    return RankError(f"{_ACTION} lost the job's key-value store; has its host died or frozen? ({cause})")
