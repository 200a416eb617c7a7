"""`CheckpointManager`: saves, restores and prunes the checkpoints of a run."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from shardfmt.engine.groups import Group
from shardfmt.engine.team import DEFAULT_TIMEOUT, Team
from shardfmt.errors import NotFoundError, UsageError
from shardfmt.format.run import LATEST
from shardfmt.format.strict_json import brief
from shardfmt.layout import Mesh
from shardfmt.manager.arguments import numeric_metrics, tag_names, whole_number
from shardfmt.manager.copies import Copies, Fields
from shardfmt.manager.folder import RunFolder
from shardfmt.manager.listing import check_which
from shardfmt.manager.pruning import DeleteHook, PruneReport
from shardfmt.manager.resuming import resume
from shardfmt.manager.retention import Retention
from shardfmt.manager.run import Run
from shardfmt.manager.saving import StepSave, tag_writes
from shardfmt.manager.schedule import Schedule
from shardfmt.manager.signals import interrupts_held
from shardfmt.manager.timeline import State, Timeline
from shardfmt.storage import Location, open_store

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from shardfmt.training.background import PendingSave
    from shardfmt.training.load import LoadReport
    from shardfmt.training.saving import SaveReport


class CheckpointManager(Run):
    """The checkpoints of one run, in the folder or URI `root`. Storage is its only record.

    Every rank calls the methods that take a state, and `should_save` and `prune`. Any process may call the
    others by itself.

    Args:
        keep_last, keep_best, keep_every: Keep the last N, the best K, and each step that is a multiple of N.
            They combine, and the latest and tagged checkpoints always stay. With none of them, all stay.
        metric, mode: The metric that decides which are best, and whether its `"min"` or `"max"` is.
        skip_poor: Do not write a checkpoint that scores too poorly to be kept.
        delete: Called with the path or URI of a checkpoint, in place of deleting it.
        save_every, save_every_minutes, save_on_signal: When `should_save` says yes.
        asynchronous: `save` returns as soon as the state is copied to host memory.
        keep_in_memory: How many of the states given to `snapshot` to keep for `rollback`.
        copy_to: The path or URI of a single-file copy, as a template of `step` and the `fields` of a save.
        copy_every, copy_optimizer, copy_overwrite: The steps to copy besides the one given to `finish`,
            whether a copy has the optimizer, and whether it may replace a file.
        node_local: For nodes that share no folder: each keeps all that its own ranks need.
        group, timeout, mesh: As for `save` and `load`.
    """

    def __init__(
        self,
        root: Location,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        skip_poor: bool = False,
        delete: DeleteHook | None = None,
        save_every: int | None = None,
        save_every_minutes: float | None = None,
        save_on_signal: int | Iterable[int] = (),
        asynchronous: bool = False,
        keep_in_memory: int = 1,
        copy_to: str | os.PathLike[str] | None = None,
        copy_every: int | None = None,
        copy_optimizer: bool = True,
        copy_overwrite: bool = False,
        node_local: bool = False,
        group: Group = None,
        timeout: float = DEFAULT_TIMEOUT,
        mesh: Mesh | DeviceMesh | None = None,
    ) -> None:
        self._settings = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        if delete is not None and not callable(delete):
            raise UsageError(f"delete is a function of a checkpoint's path, not {brief(delete)}")
        if copy_to is not None and node_local:
            raise UsageError("copy_to needs every shard in one place, so it cannot go with node_local")
        retention = Retention(keep_last, keep_best, keep_every, metric, mode, skip_poor)
        folder = RunFolder(open_store(root), node_local)
        super().__init__(Timeline(folder, retention, group, timeout, mesh), asynchronous)
        # Each process has a memory of its own, so there each rank is a node.
        memory = RunFolder(open_store(f"memory://shardfmt-snapshots-{os.urandom(8).hex()}"), node_local=True)
        recent = Retention(whole_number(keep_in_memory, "keep_in_memory", least=1))
        self._memory = Timeline(memory, recent, group, timeout, mesh)
        weakref.finalize(self, memory.store.delete_tree).atexit = False
        self._hook = delete
        self._copies = Copies(copy_to, copy_every, copy_optimizer, copy_overwrite)
        periods = [
            None if save_every is None else whole_number(save_every, "save_every", 1),
            self._copies.every,
        ]
        self._schedule = Schedule(periods, save_every_minutes, save_on_signal, group, timeout)
        self._settings.update(root=self._folder.store, save_on_signal=self._schedule.watch.signals)
        self._recent: tuple[Timeline, str] | None = None
        """What was last saved or restored, anywhere."""
        self._on_storage: tuple[str, int] | None = None
        """The durable checkpoint that was last saved or restored, unless memory has been restored since."""
        self.load_report: LoadReport | None = None
        """What the last restore left out, cast or renamed."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles as its settings. It holds nothing else that storage does not."""
        if self._settings["group"] not in (None, "self"):
            raise UsageError("a manager with a process group cannot be pickled; make one in each process")
        return partial(type(self), **self._settings), ()

    def __repr__(self) -> str:
        return f"<CheckpointManager {self.root!r}>"

    def should_save(self, step: int) -> bool:
        """Whether a save is due. Every rank asks at every step and gets the same answer, without waiting."""
        return self._schedule.due(whole_number(step, "a step"))

    @property
    def preempted(self) -> bool:
        """Whether `should_save` has answered a signal to any rank. It turns true at one step on all."""
        return self._schedule.preempted

    def save(
        self,
        step: int,
        state: State,
        metrics: Mapping[str, Any] | None = None,
        *,
        tags: str | Iterable[str] = (),
        fields: Fields | None = None,
        **options: Any,
    ) -> SaveReport | PendingSave | None:
        """Commit `state` as the latest checkpoint, and prune. Checkpoints from `step` on are set aside.

        Returns a `PendingSave` in the async mode, and None if `skip_poor` skipped it.

        Args:
            metrics: Numbers to record. Rank 0's count.
            tags: Names to give this checkpoint, which also keep it from being pruned.
            fields: Values for the template `copy_to`.
            options: Those of `shardfmt.save`, such as `metadata` and `attachments`.
        """
        target = self._target(step, metrics, tags, fields, final=False)
        with interrupts_held():
            saved = self._durable.save(state, target, options, self._asynchronous)
        self._schedule.saved(target.step)
        return saved

    def finish(
        self,
        step: int,
        state: State,
        metrics: Mapping[str, Any] | None = None,
        *,
        tags: str | Iterable[str] = (),
        fields: Fields | None = None,
        **options: Any,
    ) -> None:
        """End the training: `save`, unless this step is saved already, make the last copy, and wait."""
        target = self._target(step, metrics, tags, fields, final=True)
        with interrupts_held():
            self._durable.settle()
            name, saved_step = self._on_storage or ("", None)
            if self._durable.is_latest(name if saved_step == target.step else ""):
                self._complete(target, name, dict(fields or {}))
            else:
                self._durable.save(state, target, options)
            self._schedule.saved(target.step)
            self.wait()

    def restore_or_initialize(self, state: State, **options: Any) -> int:
        """Load the latest checkpoint into `state` and return its step, or return 0 if the run has none.

        From a damaged checkpoint, and for no other reason, it falls back to an earlier one, with a warning.
        `options` are those of `shardfmt.load`.
        """
        self._durable.settle()
        return resume(self._durable, partial(self._load, self._durable, state, options)) or 0

    def restore(self, state: State, which: int | str = LATEST, **options: Any) -> int:
        """Load one checkpoint and return its step. It never falls back to another.

        `which` is a step, a tag, `"latest"`, `"best"` or the name of a step folder. Only the top-level keys
        of `state` are read, so `{"model": model}` loads the weights alone. `options` are those of `load`.
        """
        name, step = self._durable.choose(check_which(which))
        self._load(self._durable, state, options, name, step)
        return step

    def snapshot(self, step: int, state: State, **options: Any) -> None:
        """Keep `state` in this process's memory, for `rollback`. It does not outlive the process."""
        memory = self._memory

        def after(team: Team, name: str) -> None:
            self._recent = (memory, name)

        target = StepSave(
            memory.folder, memory.retention, whole_number(step, "a step"), after, keeps_aside=False
        )
        with interrupts_held():
            memory.save(state, target, options)

    def rollback(self, state: State, step: int | None = None, **options: Any) -> int:
        """Go back to `step`, from memory if it is there, and return the step.

        The default is whatever this manager last saved, snapshotted or restored. Later snapshots are dropped.
        """
        self._durable.settle()
        timeline, which = self._recent or (self._durable, LATEST)
        if step is None:
            name, step = timeline.choose(which)
        else:
            try:
                timeline, (name, step) = self._memory, self._memory.choose(whole_number(step, "a step"))
            except NotFoundError:
                timeline, (name, step) = self._durable, self._durable.choose(whole_number(step, "a step"))
        self._load(timeline, state, options, name, step)
        return step

    def prune(self, *, dry_run: bool = False, set_aside: bool = False) -> PruneReport:
        """Delete what is not to be kept, as each save does. With `set_aside`, also what is set aside."""
        return self._durable.prune(self._hook, dry_run, set_aside)

    def close(self) -> None:
        """Wait for saves in the background, free the snapshots, and give signals their old handlers back."""
        try:
            self.wait()
        finally:
            self._schedule.watch.close()
            self._memory.folder.store.delete_tree()
            self._recent = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _target(
        self,
        step: int,
        metrics: Mapping[str, Any] | None,
        tags: str | Iterable[str],
        fields: Fields | None,
        final: bool,
    ) -> StepSave:
        """Takes what it needs now, since the caller may change its arguments during an async save."""
        step, values = whole_number(step, "a step"), dict(fields or {})
        copied = self._copies.due(step, final)
        self._copies.foresee(step, values)

        def after(team: Team, name: str) -> None:
            self._recent, self._on_storage = (self._durable, name), (name, step)
            if copied:
                self._copies.write(team, self._folder.store.child(name), step, values)

        numbers, required = numeric_metrics(metrics, step), final or copied or self._schedule.urgent(step)
        return StepSave(
            self._folder, self._retention, step, after, numbers, tag_names(tags), required, self._hook
        )

    def _complete(self, target: StepSave, name: str, fields: Fields) -> None:
        """What `finish` has left to do for a step that is saved already."""
        with self._durable.meet("finish") as keepers:
            keepers.write(keepers.decide("finish", partial(tag_writes, target.tags, name)))
            if self._copies.due(target.step, final=True):
                self._copies.write(
                    keepers.team, self._folder.store.child(name), target.step, fields, again=True
                )

    def _load(
        self, timeline: Timeline, state: State, options: Mapping[str, Any], name: str, step: int
    ) -> LoadReport:
        self.load_report = timeline.load(state, name, options)
        durable = timeline is self._durable
        snapshots = self._memory.folder
        for folder, stamp in snapshots.history().stamps.items():
            if durable or stamp.step > step:  # it may be of a future that is now abandoned
                snapshots.store.delete_tree(folder)
        self._recent, self._on_storage = (timeline, name), (name, step) if durable else None
        self._schedule.saved(step if durable else None)
        return self.load_report
