"""Which checkpoints to keep: small policies, any one of which is enough to keep a checkpoint."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardfmt.errors import UsageError, some, warn
from shardfmt.format.run import Stamp
from shardfmt.format.strict_json import brief
from shardfmt.manager.arguments import optional_count


@dataclass
class Retention:
    """Its methods take the stamps of a run in the order of their commits."""

    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: str = "min"
    skip_poor: bool = False

    def __post_init__(self) -> None:
        self.keep_last = optional_count(self.keep_last, "keep_last")
        self.keep_best = optional_count(self.keep_best, "keep_best")
        self.keep_every = optional_count(self.keep_every, "keep_every")
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode is 'min' or 'max', not {brief(self.mode)}")
        if not isinstance(self.metric, str | None) or (self.keep_best and not self.metric):
            raise UsageError(f"metric must name what the best are chosen by, and is {brief(self.metric)}")
        if self.skip_poor and (self.keep_last or not self.keep_best):
            raise UsageError("skip_poor needs keep_best, and no keep_last, which keeps every new checkpoint")

    @property
    def keeps_all(self) -> bool:
        return not (self.keep_last or self.keep_best or self.keep_every)

    def kept(self, stamps: Sequence[Stamp]) -> set[int]:
        """The steps that stay. The latest always does."""
        policies = (stamps if self.keeps_all else stamps[-(self.keep_last or 1) :], self._earned(stamps))
        return {stamp.step for policy in policies for stamp in policy}

    def skips(self, stamps: Sequence[Stamp], new: Stamp) -> bool:
        """Whether `new` scores too poorly to be written. A missing score is not a poor one."""
        rivals = [stamp for stamp in stamps if stamp.step < new.step]  # it would supersede the others
        scored = self.skip_poor and self.metric in new.metrics
        return scored and all(stamp is not new for stamp in self._earned([*rivals, new]))

    def check_scores(self, stamps: Sequence[Stamp]) -> None:
        """Before pruning by a metric that has not just been given to a save, and so may be misspelt."""
        unscored = [stamp.step for stamp in stamps if self.keep_best and self.metric not in stamp.metrics]
        if unscored and len(unscored) == len(stamps):
            known = some(sorted({name for stamp in stamps for name in stamp.metrics})) or "none"
            raise UsageError(
                f"no checkpoint has the metric {self.metric!r}, so none is pruned; they have {known}"
            )
        if unscored:
            warn(f"these steps have no metric {self.metric!r}, so they cannot be the best: {some(unscored)}")

    def best(self, stamps: Sequence[Stamp]) -> list[Stamp]:
        """Those with a score that is not NaN, best first."""
        if self.metric is None:
            raise UsageError("there is no best checkpoint without a metric; pass metric= to the manager")
        return [stamp for stamp in self._ranked(stamps) if not math.isnan(self._loss(stamp))]

    def _earned(self, stamps: Sequence[Stamp]) -> Iterator[Stamp]:
        if self.keep_best:
            yield from self._ranked(stamps)[: self.keep_best]
        if self.keep_every:
            yield from (stamp for stamp in stamps if stamp.step % self.keep_every == 0)

    def _ranked(self, stamps: Sequence[Stamp]) -> list[Stamp]:
        """Numbers, then NaN, then no score. The newer wins a tie."""

        def rank(stamp: Stamp) -> tuple[bool, bool, float, int]:
            loss = self._loss(stamp)
            unusable = math.isnan(loss)
            return self.metric not in stamp.metrics, unusable, 0 if unusable else loss, -stamp.step

        return sorted(stamps, key=rank)

    def _loss(self, stamp: Stamp) -> float:
        score = stamp.metrics.get(self.metric or "", math.nan)
        return score if self.mode == "min" else -score
