"""When to save, with the same answer on every rank."""

import time
import weakref
from collections.abc import Iterable

from shardfmt.distributed.process_groups import Group, rank_context
from shardfmt.errors import UsageError
from shardfmt.manager.shared_triggers import SharedTriggers
from shardfmt.manager.signals import SignalWatch

_CLOCK, _SIGNAL = "clock", "signal"


class Schedule:
    """Answers `should_save`: at multiples of `periods`, after `minutes`, and on one of `signals`.

    Each rank can tell a multiple by itself. Clocks and signals differ between ranks, so for those they agree
    on a step through `SharedTriggers`. Only rank 0's clock counts.
    """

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
        self._triggers: SharedTriggers | None = None
        self._keeps_time = True
        self._last_save_time = time.monotonic()
        self._saved_step: int | None = None
        self._asked_step: int | None = None
        self._reasons: set[str] = set()

    def due(self, step: int) -> bool:
        """Whether to save `step`. Asking again gives the same answer, until the step is saved."""
        if step != self._asked_step:
            self._asked_step, self._reasons = step, self._check_triggers()
        periodic = step > 0 and any(step % period == 0 for period in self._periods)
        return step != self._saved_step and (periodic or bool(self._reasons))

    def urgent(self, step: int) -> bool:
        """Whether a signal asked for this step."""
        return step == self._asked_step and _SIGNAL in self._reasons

    def saved(self, step: int | None) -> None:
        """Note the step that storage holds of the present state, which was just saved or restored."""
        self._saved_step, self._last_save_time = step, time.monotonic()

    def close(self) -> None:
        """Stop listening to the other ranks, and give signals their old handlers back."""
        try:
            if self._triggers is not None:
                self._triggers.close()
        finally:
            self._triggers = None
            self.watch.close()

    def _check_triggers(self) -> set[str]:
        if self._minutes is None and not self.watch.signals:
            return set()
        if self._triggers is None:
            self._join_other_ranks()
        reasons = set()
        if self.watch.received:
            reasons.add(_SIGNAL)
        minutes_since_save = (time.monotonic() - self._last_save_time) / 60
        if self._keeps_time and self._minutes is not None and minutes_since_save >= self._minutes:
            reasons.add(_CLOCK)
        if self._triggers is not None:
            reasons = self._triggers.check(reasons)

        if reasons:
            self._last_save_time = time.monotonic()
        if _SIGNAL in reasons:
            self.preempted, self.watch.received = True, False
        return reasons

    def _join_other_ranks(self) -> None:
        context = rank_context(self._group, "should_save")
        if context.channel is not None:
            self._keeps_time = context.rank == 0
            self._triggers = SharedTriggers(context, context.channel.client, self._timeout)
            weakref.finalize(self, self._triggers.close_soon)
