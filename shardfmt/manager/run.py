"""What can be done with a run that needs no training state."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any

from shardfmt.errors import UsageError, warn
from shardfmt.format.progress import DataPosition
from shardfmt.format.run import LATEST, TAGS, record_path
from shardfmt.manager.arguments import optional_count, tag_names
from shardfmt.manager.listing import RunEntry, best_folders, check_which, entries, find, find_best
from shardfmt.manager.positions import read_position, write_position
from shardfmt.manager.saving import tag_writes
from shardfmt.manager.signals import interrupts_held
from shardfmt.manager.timeline import Timeline
from shardfmt.storage import Location

if TYPE_CHECKING:
    from shardfmt.engine.job import WriteReport


class Run:
    """The half of `CheckpointManager` that any process may use by itself. Each call asks storage."""

    def __init__(self, timeline: Timeline, asynchronous: bool) -> None:
        self._durable, self._asynchronous = timeline, asynchronous
        self._folder, self._retention = timeline.folder, timeline.retention

    @property
    def root(self) -> str:
        return self._folder.store.url()

    def steps(self) -> builtins.list[int]:
        """The committed steps that are not set aside, in ascending order."""
        history = self._folder.history()
        return [history.step(name) for name in history.live]

    def latest_step(self) -> int | None:
        return next(reversed(self.steps()), None)

    def best_step(self) -> int | None:
        """The step with the best score, or None if no checkpoint has a number for the metric."""
        history = self._folder.history()
        return next(map(history.step, best_folders(history, self._retention)), None)

    def path(self, which: int | str = LATEST) -> str:
        """The path or URI of a checkpoint: of a step, a tag, `"latest"` or `"best"`."""
        return self._folder.store.url(find(self._folder.history(), check_which(which), self._retention))

    def list(self) -> builtins.list[RunEntry]:
        """All that the run holds, by step: also what is set aside, unfinished or not the run's own."""
        return entries(self._folder.history())

    def tags(self) -> dict[str, int]:
        history = self._folder.history()
        return {tag: history.step(name) for tag, name in history.tags().items()}

    def tag(self, name: str, which: int | str = LATEST) -> None:
        """Name a checkpoint, which keeps it from being pruned. A name that is in use moves."""
        (name,) = tag_names([name])
        self.wait()
        history = self._folder.history()
        folder = find(history, check_which(which), self._retention)
        self._folder.write(*tag_writes([name], folder, history)[0])

    def untag(self, name: str) -> None:
        """Remove a name, if it is in use. Its checkpoint is then kept or pruned like any other."""
        (name,) = tag_names([name])
        self.wait()
        self._folder.write(record_path(TAGS, name), None)

    def average_best(self, output: Location, count: int | None = None, **options: Any) -> WriteReport:
        """Write the mean of the weights of the best `count` checkpoints, by default `keep_best` of them.

        `options` are those of `average`.
        """
        from shardfmt.operations.average import average

        count = optional_count(count, "count") or self._retention.keep_best
        if count is None:
            raise UsageError("say how many checkpoints to average, with count= or the manager's keep_best=")
        self.wait()
        names = find_best(self._folder.history(), self._retention)[:count]
        if len(names) < count:
            warn(f"{count} checkpoints were to be averaged, and {self.root} has {len(names)} with a score")
        return average([self._folder.store.child(name) for name in names], output, **options)

    def save_position(self, step: int, replica: int, position: DataPosition) -> None:
        """Record where one data replica stands at `step`. Do so before that step is saved."""
        write_position(self._folder.store, step, replica, position)

    def load_position(self, step: int, replica: int) -> DataPosition:
        """What `save_position` recorded. Raises `NotFoundError` if it never did."""
        return read_position(self._folder.store, step, replica)

    def wait(self) -> None:
        """Wait for saves in the background, and raise the error of one that has failed."""
        if self._asynchronous:
            with interrupts_held():
                self._durable.settle(report=True)
