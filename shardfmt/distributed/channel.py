"""One rank's way through the meetings of a group, which every rank attends in the same order.

The keys of the meetings lie under a session id that rank 0 draws at random. Each other rank asks for it with
a random word of its own. So nothing that an earlier life of a restarted job left in the store is ever taken
for a current message.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shardfmt.distributed.failures import Failure
from shardfmt.distributed.kv_store import KeyValueStore, StoreClient, StoreLost, read
from shardfmt.distributed.meeting import CallId, Meeting, MeetingVerdict

_FAREWELL_SECONDS = 5.0


class MissedCall(NamedTuple):
    """A call that has failed on other ranks, and that this rank may yet make."""

    call: CallId
    failure: Failure
    timed_out: bool
    """Whether the others waited for this rank in vain. Otherwise it came, but from another call."""


def heartbeat_seconds(timeout: float) -> float:
    """How often a rank at work gives a sign of life, and how often one that waits looks for them."""
    return min(timeout, 86_400) / 8


class Channel:
    """The state that one rank keeps from one operation to the next. Its methods raise `StoreLost`."""

    def __init__(self, client: StoreClient, name: str, rank: int, size: int) -> None:
        self.client = client
        self.in_use = threading.Lock()
        self.missed: list[MissedCall] = []
        self.refused: set[CallId] = set()
        """The overwrites that this rank has failed as late, since the ranks last met."""
        self.next_number = 0
        """The first meeting that this rank has not been at."""
        self.rank, self.size = rank, size
        self._lobby_key = f"shardfmt/{name}/lobby"
        self._word = os.urandom(8).hex()
        self._session = self._word if rank == 0 else ""
        self._asked = False
        self._admitted: set[str] = set()
        self._everyone_admitted = False
        self._owed: list[tuple[int, MeetingVerdict]] = []
        self._first_kept = 0
        self._first_kept_was_last = True  # of its operation, for all that this rank knows

    def meeting(self, number: int) -> Meeting:
        return Meeting(self._session, number, self.size)

    def take_number(self) -> int:
        self.next_number += 1
        return self.next_number - 1

    def join(self, timeout: float) -> bool:
        """Do this rank's part in setting up the session, without waiting. Returns whether it knows the id."""
        if self.rank == 0 and not self._everyone_admitted:
            self.client.request_in_group(self._admit, timeout)
        elif not self._session:
            self.client.request_in_group(self._ask, timeout)
        if self._session and self._owed:
            self.client.request(self._settle_owed, timeout)
        return bool(self._session)

    def give_up(self, number: int, verdict: MeetingVerdict) -> None:
        """Fail a meeting as soon as this rank can reach the store and knows the session."""
        self._owed.append((number, verdict))

    def wait_for_ranks(self, meeting: Meeting, timeout: float) -> None:
        """On rank 0: return when all have posted, one has given up, or none shows life for `timeout`."""

        def admit_and_check() -> bool:
            self.join(timeout)
            return self.client.request(lambda store: store.check([meeting.full_key]), timeout)

        if self._everyone_admitted:
            is_full = self.client.watch(meeting.full_key, timeout)
        else:
            is_full = self.client.poller(admit_and_check)
        if not self.wait_while_alive(meeting, is_full, timeout, patience=timeout):
            self.client.request(meeting.wake_leader, timeout)

    def wait_for_session(self, timeout: float) -> bool:
        """Returns False if rank 0 has not come within `timeout`."""
        return self.client.poller(lambda: self.join(timeout))(timeout)

    def wait_for_verdict(self, meeting: Meeting, timeout: float) -> bool:
        """On other ranks than 0. Returns False if no rank shows life any more."""
        # Rank 0 knows who is absent, so its verdict is given time to come first.
        patience = timeout + 2 * heartbeat_seconds(timeout) + 1
        return self.wait_while_alive(
            meeting, self.client.watch(meeting.verdict_key, timeout), timeout, patience
        )

    def all_were_at(self, number: int, is_last: bool, timeout: float) -> None:
        """Note a meeting that every rank came to. Nobody needs the lobby or an earlier meeting any more."""
        self.missed.clear()
        self.refused.clear()
        if self.rank == 0 and not self._everyone_admitted:
            self._everyone_admitted = True
            self._admitted.clear()
            self.client.request_in_group(lambda store: store.delete_key(self._lobby_key), timeout)
        if self.rank == self.size - 1:  # rank 0 has enough to do
            for earlier in range(self._first_kept, number):
                may_be_last = earlier > self._first_kept or self._first_kept_was_last
                self.client.request(partial(self.meeting(earlier).delete, may_be_last=may_be_last), timeout)
            self._first_kept, self._first_kept_was_last = number, is_last

    def part(self, meeting: Meeting, verdict: MeetingVerdict, timeout: float) -> None:
        """End an operation. Rank 0 may host the store and exit next, so it waits for all to hear."""
        if verdict.listeners == 0 or self.rank in verdict.absent:
            return
        with suppress(StoreLost):
            if self.rank != 0:
                self.client.request(lambda store: meeting.leave(store, verdict.listeners), timeout)
            elif not self.client.watch(meeting.all_left_key, timeout)(min(timeout, _FAREWELL_SECONDS)):
                self.client.request(meeting.release_leader, timeout)

    def wait_while_alive(
        self, meeting: Meeting, is_done: Callable[[float], bool], timeout: float, patience: float
    ) -> bool:
        """Repeat `is_done`, which waits up to some seconds, until no rank has shown life for `patience`."""
        deadline = time.monotonic() + patience
        last_signs: object = None
        while not is_done(max(min(heartbeat_seconds(timeout), deadline - time.monotonic()), 0)):
            signs = self.client.request(meeting.signs_of_life, timeout)
            if signs != last_signs:
                last_signs, deadline = signs, time.monotonic() + patience
            elif time.monotonic() >= deadline:
                return False
        return True

    def _admit(self, store: KeyValueStore) -> None:
        words = set(read(store, self._lobby_key).decode().split()) - self._admitted
        if words:
            store.multi_set([_answer_key(word) for word in words], [self._session.encode()] * len(words))
            self._admitted |= words

    def _ask(self, store: KeyValueStore) -> None:
        if not self._asked:
            store.append(self._lobby_key, f"{self._word} ".encode())
            self._asked = True
        if session := read(store, _answer_key(self._word)).decode():
            self._session = session
            store.delete_key(_answer_key(self._word))

    def _settle_owed(self, store: KeyValueStore) -> None:
        owed = list(self._owed)
        for number, verdict in owed:
            self.meeting(number).withdraw(store, verdict)
            self.meeting(number).wake_leader(store)
        self._owed = [debt for debt in self._owed if debt not in owed]


def _answer_key(word: str) -> str:
    return f"shardfmt/session-for/{word}"
