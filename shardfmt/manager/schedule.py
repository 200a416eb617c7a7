"""When to save, with the same answer on every rank.

Clocks and signals differ between ranks, so those triggers go through one key in the job's store. It holds the
number of the furthest check that any rank has made, and the checks at which a save is due. A rank that wants
a save books the first check that nobody has made yet. So each step costs one request, and no rank waits.
"""

import json
import os
import time
from collections.abc import Iterable, Sequence

from shardfmt.engine.board import KeyValueStore
from shardfmt.engine.groups import Group, take_seat
from shardfmt.engine.team import Team
from shardfmt.errors import RankError, UsageError
from shardfmt.format.strict_json import Json
from shardfmt.manager.signals import SignalWatch

_CLOCK, _SIGNAL = "clock", "signal"
_BOOKINGS = 32  # ranks meet at every save, so none is anywhere near this many saves behind


class Ledger:
    """The shared key. Without a `board`, this process is alone."""

    def __init__(self, board: KeyValueStore | None, key: str) -> None:
        self._board, self._key = board, key
        self._checks = 0
        self._seen = ""

    def check(self, wants: Sequence[str]) -> set[str]:
        """Make the next check, and book a save for each reason in `wants`. Returns the reasons due now."""
        self._checks += 1
        while True:
            furthest, booked = json.loads(self._seen or "[0, []]")
            coming = {reason for check, reason in booked if check >= self._checks}
            new: Json = [
                [max(furthest + 1, self._checks), reason] for reason in wants if reason not in coming
            ]
            if furthest >= self._checks and not new:
                return {reason for check, reason in booked if check == self._checks}
            desired = json.dumps([max(furthest, self._checks), [*booked, *new][-_BOOKINGS:]])
            self._seen = self._swap(desired)

    def _swap(self, desired: str) -> str:
        """What the key holds, after it is set to `desired` if nobody else has changed it."""
        if self._board is None:
            return desired
        try:
            return self._board.compare_set(self._key, self._seen, desired).decode()
        except RuntimeError as error:  # torch's errors for a store whose host has gone
            raise RankError("should_save lost the job's key-value store; has its host died?") from error


class Schedule:
    def __init__(
        self,
        periods: Iterable[int | None],
        minutes: float | None,
        signals: int | Iterable[int],
        group: Group,
        timeout: float,
    ) -> None:
        if minutes is not None and not (isinstance(minutes, int | float) and minutes > 0):
            raise UsageError(f"save_every_minutes is a positive number, not {minutes!r}")
        self._periods = [period for period in periods if period]
        self._minutes, self._group, self._timeout = minutes, group, timeout
        self.watch = SignalWatch(signals)
        self.preempted = False
        self._ledger: Ledger | None = None
        self._keeps_time = False
        self._since = time.monotonic()
        self._saved: int | None = None
        self._asked: int | None = None
        self._reasons: set[str] = set()

    def due(self, step: int) -> bool:
        if step != self._asked:
            self._asked, self._reasons = step, self._check()
        periodic = step > 0 and any(step % period == 0 for period in self._periods)
        return step != self._saved and (periodic or bool(self._reasons))

    def urgent(self, step: int) -> bool:
        """Whether a signal asked for this step."""
        return step == self._asked and _SIGNAL in self._reasons

    def saved(self, step: int | None) -> None:
        """Note the step that storage holds of the present state, which was just saved or restored."""
        self._saved, self._since = step, time.monotonic()

    def _check(self) -> set[str]:
        if self._minutes is None and not self.watch.signals:
            return set()
        self._ledger = self._ledger or self._open()
        late = self._keeps_time and time.monotonic() - self._since >= 60 * (self._minutes or 0)
        reasons = self._ledger.check([_CLOCK] * late + [_SIGNAL] * self.watch.received)
        if reasons:
            self._since = time.monotonic()
        if _SIGNAL in reasons:
            self.preempted, self.watch.received = True, False
        return reasons

    def _open(self) -> Ledger:
        """The key is new, so nothing of another manager or an earlier life of the job is found under it."""
        seat = take_seat(self._group)
        self._keeps_time = seat.rank == 0 and self._minutes is not None
        with Team(seat, "should_save", self._timeout) as team:
            return Ledger(seat.board, team.agree(None, lambda _: f"shardfmt/due/{os.urandom(8).hex()}"))
