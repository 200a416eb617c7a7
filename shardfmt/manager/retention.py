"""Which checkpoints to keep: small policies, any one of which is enough to keep a checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardfmt.errors import UsageError, list_some, warn
from shardfmt.format.strict_json import short_repr
from shardfmt.manager.arguments import optional_count
from shardfmt.runs.records import StepInfo


@dataclass
class Retention:
    """A manager's policies. Its methods take the live checkpoints of a run, in the order of their commits."""

    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: str = "min"
    skip_poor: bool = False
    keep_optimizer: int | None = None

    def __post_init__(self) -> None:
        self.keep_last = optional_count(self.keep_last, "keep_last")
        self.keep_best = optional_count(self.keep_best, "keep_best")
        self.keep_every = optional_count(self.keep_every, "keep_every")
        self.keep_optimizer = optional_count(self.keep_optimizer, "keep_optimizer")
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode is 'min' or 'max', not {short_repr(self.mode)}")
        if not isinstance(self.metric, str | None) or (self.keep_best and not self.metric):
            raise UsageError(
                f"metric must name what the best are chosen by, and is {short_repr(self.metric)}"
            )
        if self.skip_poor and (self.keep_last or not self.keep_best):
            raise UsageError("skip_poor needs keep_best, and no keep_last, which keeps every new checkpoint")

    @property
    def keeps_all(self) -> bool:
        return not (self.keep_last or self.keep_best or self.keep_every)

    def kept(self, steps: Sequence[StepInfo]) -> set[int]:
        """The steps that stay. The latest always does."""
        if self.keeps_all:
            return {info.step for info in steps}
        # What only a later release can load stays, but does not stand in for a checkpoint that this one can.
        too_new = [info for info in steps if info.too_new]
        loadable = [info for info in steps if not info.too_new]
        last = loadable[-(self.keep_last or 1) :]
        return {info.step for info in [*too_new, *last, *self._kept_on_merit(loadable)]}

    def to_thin(self, steps: Sequence[StepInfo]) -> set[int]:
        """Of the steps that stay, those that need not keep their optimizer state."""
        if self.keep_optimizer is None:
            return set()
        resumable = [info for info in steps if not info.too_new and info.optimizer != "none"]
        return {info.step for info in resumable[: -self.keep_optimizer]}

    def relied_on(self, steps: Sequence[StepInfo], most: int) -> set[int]:
        """The newest and the best of the steps that stay, up to `most` of each. Others go in their favour."""
        last = steps[-min(max(self.keep_last or 1, self.keep_optimizer or 1) + 1, most) :]
        best = self._ranked(steps)[: min(self.keep_best, most)] if self.keep_best else []
        return {info.step for info in [*last, *best]}

    def skips(self, steps: Sequence[StepInfo], new: StepInfo) -> bool:
        """Whether `new` scores too poorly to be written. A missing score is not a poor one."""
        if not self.skip_poor or self.metric not in new.metrics:
            return False
        rivals = [info for info in steps if info.step < new.step]  # it would supersede the others
        return all(info is not new for info in self._kept_on_merit([*rivals, new]))

    def check_scores(self, steps: Sequence[StepInfo]) -> None:
        """Before pruning by a metric that has not just been given to a save, and so may be misspelt."""
        unscored = [info.step for info in steps if self.metric not in info.metrics]
        if not self.keep_best or not unscored:
            return
        if len(unscored) == len(steps):
            known = list_some(sorted({name for info in steps for name in info.metrics})) or "none"
            raise UsageError(
                f"no checkpoint has the metric {self.metric!r}, so none is pruned; they have {known}"
            )
        warn(f"these steps have no metric {self.metric!r}, so they cannot be the best: {list_some(unscored)}")

    def best(self, steps: Sequence[StepInfo]) -> list[StepInfo]:
        """Those with a score that is not NaN, best first."""
        if self.metric is None:
            raise UsageError("there is no best checkpoint without a metric; pass metric= to the manager")
        return [info for info in self._ranked(steps) if not math.isnan(self._loss(info))]

    def _kept_on_merit(self, steps: Sequence[StepInfo]) -> list[StepInfo]:
        """Those that `keep_best` or `keep_every` keeps, however old they get."""
        kept = []
        if self.keep_best:
            kept += self._ranked(steps)[: self.keep_best]
        if self.keep_every:
            kept += [info for info in steps if info.step % self.keep_every == 0]
        return kept

    def _ranked(self, steps: Sequence[StepInfo]) -> list[StepInfo]:
        """Numbers, then NaN, then no score. The newer wins a tie."""

        def rank(info: StepInfo) -> tuple[int, float, int]:
            if self.metric not in info.metrics:
                return 2, 0.0, -info.step
            if math.isnan(self._loss(info)):
                return 1, 0.0, -info.step
            return 0, self._loss(info), -info.step

        return sorted(steps, key=rank)

    def _loss(self, info: StepInfo) -> float:
        """The score, with its sign set so that less is better."""
        score = info.metrics.get(self.metric or "", math.nan)
        return score if self.mode == "min" else -score
