"""The rounds of one operation on several ranks, and what happens when a rank is late.

A rank that is late for a call finds that the others have given it up, and fails that call too. A rank that
left a call out sees that the failed meeting was for another one, and passes it by. Either way its next call
meets the others' next call.

Saves that overwrite one place have the same name, and joining the wrong one would mix the shards of two
steps. So a rank that finds such a save failed counts as late, even if it has left that one out.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from shardfmt.distributed.channel import Channel, MissedCall, heartbeat_seconds
from shardfmt.distributed.failures import (
    Failure,
    describe,
    rank_failure,
    summarize,
    summarize_decision,
    to_error,
)
from shardfmt.distributed.kv_store import StoreLost
from shardfmt.distributed.meeting import Arrival, CallId, Meeting, MeetingVerdict
from shardfmt.errors import MismatchError, RankError

_END = "end"
_GRACE_SECONDS = 5.0  # how far apart ranks may be that repeat a failed call together

Answer = Callable[[list[bytes]], list[bytes]]


class Call(NamedTuple):
    """What tells one call from the next, for ranks that are late or have left one out."""

    name: str
    """The same on all ranks, such as "save step 5"."""
    repeats: bool = False
    """Whether the next call may have this name and other data, as saves that overwrite one place have."""
    has_successor: Callable[[], bool] | None = None
    """For a call that runs in the background: whether this rank has made a later one."""


class _Outcome(NamedTuple):
    verdict: MeetingVerdict
    reply: bytes = b""
    error: BaseException | None = None
    """What rank 0 raised while it answered."""


class Rounds:
    """Plays the rounds of one call, a meeting for each. The first round that fails ends the call."""

    def __init__(
        self, channel: Channel, action: str, call: Call, collectives: int | None, timeout: float
    ) -> None:
        self._channel, self._rank, self._size = channel, channel.rank, channel.size
        self._action, self._call, self._timeout = action, call, timeout
        self._call_id = CallId(call.name, collectives)
        self._round_number = 0
        self._over = False
        """Whether the other ranks expect no further round."""
        self._ended = False
        self._awaited = channel.next_number
        """The meeting at which the other ranks wait, while this one works."""
        self._last_sign = time.monotonic()
        self._beating = threading.Lock()
        self._lost: StoreLost | None = None

    def play(self, name: str, message: bytes, answer: Answer, error: BaseException | None = None) -> bytes:
        """Play a round, and return this rank's reply. `error` is this rank's failure, if it brings one."""
        failure = None if error is None else describe(error)
        arrival = Arrival(self._call_id, self._action, self._round_number, name, failure)
        self._over = True
        try:
            if self._round_number == 0:
                outcome = self._attend_first(arrival, message, answer)
            else:
                outcome = self._attend(arrival, message, answer)
        except StoreLost as lost:
            raise RankError(self._lost_text(lost)) from error or lost
        if outcome.verdict.failure is not None:
            raise to_error(outcome.verdict.failure, outcome.error or error)
        self._round_number += 1
        self._over = name == _END
        return outcome.reply

    def end(self, error: BaseException | None) -> None:
        """Play the last round, in which all learn whether any rank has failed."""
        self._ended = True
        if self._over:
            return
        if error is None or isinstance(error, Exception):
            self.play(_END, b"", lambda messages: messages, error)
        else:
            self._leave_at_once(error)

    def heartbeat(self) -> None:
        """Give a sign of life at the meeting where the others wait, if the last was a while ago."""
        if self._ended or time.monotonic() - self._last_sign < heartbeat_seconds(self._timeout):
            return
        if self._lost is not None or not self._beating.acquire(blocking=False):
            return
        try:
            if self._channel.join(self._timeout):
                self._channel.client.request(self._channel.meeting(self._awaited).heartbeat, self._timeout)
        except StoreLost as lost:
            self._lost = lost  # the caller may be amid a commit, so the next round reports it
        finally:
            self._last_sign = time.monotonic()
            self._beating.release()

    def wait_while_alive(self, is_done: Callable[[float], bool]) -> bool:
        meeting = self._channel.meeting(self._awaited)
        try:
            return self._channel.wait_while_alive(meeting, is_done, self._timeout, patience=self._timeout)
        except StoreLost as lost:
            self._lost = lost
            raise RankError(self._lost_text(lost)) from lost

    def _attend_first(self, arrival: Arrival, message: bytes, answer: Answer) -> _Outcome:
        """Find the meeting that belongs to this call, past those that failed without this rank."""
        while True:
            if (failure := self._failure_if_late()) is not None:
                return _Outcome(MeetingVerdict(failure, 0))
            outcome = self._attend(arrival, message, answer)
            verdict = outcome.verdict
            if verdict.round_number > 0:
                continue  # the rest of an operation during which this rank lost the store
            if verdict.failure is None:
                return outcome
            others = [call for call in verdict.calls if call.name != self._call.name]
            if self._rank not in verdict.absent and len(others) < len(verdict.calls):
                self._channel.missed += [MissedCall(call, verdict.failure, False) for call in others]
                return outcome
            self._channel.missed += [MissedCall(call, verdict.failure, True) for call in verdict.calls]

    def _failure_if_late(self) -> Failure | None:
        """If the others have already failed this call, and are not repeating it: their failure."""
        names = [missed.call.name for missed in self._channel.missed]
        if self._call.name not in names:
            return None
        index = names.index(self._call.name)
        missed = self._channel.missed[index]
        del self._channel.missed[: index + 1]

        if not (missed.timed_out and self._call.repeats):
            # A call that can be told by its name may safely join the others' second try.
            if self._call.name in [call.name for call in self._await_calls_at(self._channel.next_number)]:
                return None
            return _too_late(missed)
        if self._call.has_successor is not None:
            return self._fail_background_call(missed, self._call.has_successor)
        # A rank that left an overwrite out would stay one behind for good. That shows when the others have
        # waited in vain at the very point where this rank was refused, and both have run collectives since.
        has_left_one_out = missed.call in self._channel.refused and missed.call != self._call_id
        if has_left_one_out and self._advance_to_this_call():
            return None
        self._channel.refused.add(self._call_id)
        return _too_late(missed, "If this rank has left a save out, call dist.barrier() and save again")

    def _advance_to_this_call(self) -> bool:
        """Pass failed meetings by, up to one for this very call. Returns False if there is none."""
        number = self._channel.next_number
        while calls := self._await_calls_at(number):
            if self._call_id in calls:
                self._channel.next_number = number
                return True
            meeting = self._channel.meeting(number)
            if not self._channel.client.request(meeting.has_verdict, self._timeout):
                break
            number += 1
        return False

    def _fail_background_call(self, missed: MissedCall, has_successor: Callable[[], bool]) -> Failure:
        """Fail an asynchronous overwrite. Its successor, if there is one, meets the others' next call."""
        if self._channel.client.poller(has_successor)(self._grace):
            return _too_late(missed)
        calls = self._calls_at(self._channel.next_number)
        if self._call.name not in [call.name for call in calls]:
            return _too_late(missed)

        # They wait for a call that this rank has not made, and may never make. Tell them so. If it does
        # make the call, it finds this verdict.
        failure = Failure(
            MismatchError.__name__,
            f"rank {self._rank} is at an earlier {self._call.name} than the others, since it fell behind or "
            "left a call out, so that place is left as it is; a blocking save puts the ranks in step",
        )
        self._channel.give_up(self._channel.next_number, MeetingVerdict(failure, 0, [self._call_id]))
        self._channel.join(self._timeout)
        return failure

    def _calls_at(self, number: int) -> list[CallId]:
        return self._channel.client.request(self._channel.meeting(number).announced_calls, self._timeout)

    def _await_calls_at(self, number: int) -> list[CallId]:
        """The calls that other ranks bring to a meeting, if they come to it soon."""
        self._channel.client.poller(lambda: bool(self._calls_at(number)))(self._grace)
        return self._calls_at(number)

    @property
    def _grace(self) -> float:
        return min(_GRACE_SECONDS, self._timeout / 4)

    def _attend(self, arrival: Arrival, message: bytes, answer: Answer) -> _Outcome:
        """Attend the next meeting. However this ends, that meeting gets a verdict."""
        number = self._awaited = self._channel.take_number()
        try:
            if self._lost is not None:
                raise self._lost
            if not self._channel.wait_for_session(self._timeout):
                self._channel.give_up(number, self._leader_is_silent())
                return _Outcome(self._leader_is_silent()._replace(absent=()))
            meeting = self._channel.meeting(number)
            if self._rank == 0:
                outcome = self._lead(meeting, arrival, message, answer)
            else:
                outcome = self._follow(meeting, arrival, message)
        except StoreLost as lost:
            self._channel.give_up(number, self._own_failure(rank_failure(self._lost_text(lost))))
            raise
        except BaseException as error:  # Ctrl-C, or an exit from a signal handler
            self._withdraw(number, describe(error), is_last=arrival.round_name == _END)
            raise
        finally:
            self._awaited, self._last_sign = self._channel.next_number, time.monotonic()

        verdict = outcome.verdict
        is_last = verdict.failure is not None or arrival.round_name == _END
        if verdict.failure is None and verdict.round_number == self._round_number:
            with suppress(StoreLost):
                self._channel.all_were_at(number, is_last, self._timeout)
        is_interrupted = outcome.error is not None and not isinstance(outcome.error, Exception)
        if is_last and not is_interrupted:
            self._channel.part(meeting, verdict, self._timeout)
        return outcome

    def _follow(self, meeting: Meeting, arrival: Arrival, message: bytes) -> _Outcome:
        request, rank, timeout = self._channel.client.request, self._rank, self._timeout
        request(lambda store: meeting.post(store, rank, arrival, message), timeout)
        if not self._channel.wait_for_verdict(meeting, timeout):
            request(lambda store: meeting.withdraw(store, self._leader_is_silent()), timeout)
            request(meeting.wake_leader, timeout)
        return _Outcome(*request(lambda store: meeting.outcome(store, rank), timeout))

    def _lead(self, meeting: Meeting, arrival: Arrival, message: bytes, answer: Answer) -> _Outcome:
        request, timeout = self._channel.client.request, self._timeout
        request(lambda store: meeting.announce(store, 0, arrival.call), timeout)
        self._channel.wait_for_ranks(meeting, timeout)
        posted = request(meeting.collect, timeout)
        if posted is None:
            return _Outcome(*request(lambda store: meeting.outcome(store, 0), timeout))
        posted[0] = (arrival, message)

        arrivals = {rank: posted[rank][0] for rank in posted}
        absent = [rank for rank in range(self._size) if rank not in posted]
        failure = self._judge(arrivals, absent)
        replies, error = [b""], None
        if failure is None:
            try:
                replies = answer([posted[rank][1] for rank in range(self._size)])
            except BaseException as raised:
                failure, error = summarize_decision(self._action, raised), raised

        listeners = sum(other.listens for other in arrivals.values()) - 1
        verdict = MeetingVerdict(failure, self._round_number, listeners=listeners)
        if failure is not None:
            calls = list({other.call.name: other.call for other in arrivals.values()}.values())
            verdict = verdict._replace(calls=calls, absent=absent)
        to_others = dict(enumerate(replies[1:], start=1))
        return _Outcome(
            request(lambda store: meeting.decide(store, verdict, to_others), timeout), replies[0], error
        )

    def _judge(self, arrivals: dict[int, Arrival], absent: list[int]) -> Failure | None:
        """Why the round cannot be answered, if it cannot."""
        failures = {rank: arrival.failure for rank, arrival in arrivals.items() if arrival.failure}
        failures.update(dict.fromkeys(absent, self._silence()))
        if not failures:
            own = arrivals[0]
            for rank, arrival in arrivals.items():
                same_round = (arrival.round_number, arrival.round_name) == (own.round_number, own.round_name)
                if arrival.action != own.action or not same_round:
                    failures[rank] = rank_failure(f"out of step, in {arrival.action}")
        if not failures:
            return None
        return summarize(self._action, failures)

    def _withdraw(self, number: int, failure: Failure, is_last: bool) -> None:
        """Leave a meeting that this rank was interrupted in."""
        channel, verdict, timeout = self._channel, self._own_failure(failure), self._grace
        try:
            if not channel.join(timeout):
                channel.give_up(number, verdict)
                return
            meeting = channel.meeting(number)
            verdict = channel.client.request(lambda store: meeting.withdraw(store, verdict), timeout)
            if self._rank == 0:
                channel.client.request(meeting.wake_leader, timeout)
        except StoreLost:
            channel.give_up(number, verdict)
            return
        if verdict.failure is None and not is_last:  # the others have gone on, and must hear at the next one
            self._round_number += 1
            self._over = False

    def _leave_at_once(self, error: BaseException) -> None:
        """Tell the others of Ctrl-C or an exit, and wait for nobody."""
        channel, number, failure = self._channel, self._channel.take_number(), describe(error)
        arrival = Arrival(self._call_id, self._action, self._round_number, _END, failure, listens=False)
        with suppress(StoreLost):
            if self._rank != 0 and channel.join(self._grace):
                # Rank 0 still waits for the rest, since it must not clean up while they write.
                meeting = channel.meeting(number)
                channel.client.request(
                    lambda store: meeting.post(store, self._rank, arrival, b""), self._grace
                )
                return
        channel.give_up(number, self._own_failure(failure))
        with suppress(StoreLost):
            channel.join(self._grace)

    def _own_failure(self, failure: Failure) -> MeetingVerdict:
        return MeetingVerdict(
            summarize(self._action, {self._rank: failure}), self._round_number, [self._call_id]
        )

    def _leader_is_silent(self) -> MeetingVerdict:
        failure = summarize(self._action, {0: self._silence()})
        return MeetingVerdict(failure, self._round_number, [self._call_id], absent=[0])

    def _silence(self) -> Failure:
        return rank_failure(
            f"no sign of life for {self._timeout:g} s; dead, stuck, or never called {self._action}"
        )

    def _lost_text(self, lost: StoreLost) -> str:
        return (
            f"{self._action} lost the job's key-value store; has its host, often rank 0, died, frozen or run "
            f"out of file descriptors? ({lost})"
        )


def _too_late(missed: MissedCall, advice: str = "") -> Failure:
    text = f"the other ranks have given up on this call without this rank: {missed.failure.text}"
    return rank_failure(f"{text}\n{advice}".rstrip())
