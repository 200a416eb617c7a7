"""`CheckpointManager`: saves, restores and prunes the checkpoints of a run."""

from __future__ import annotations

import builtins
import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from shardfmt.distributed.process_groups import Group
from shardfmt.distributed.team import DEFAULT_TIMEOUT, Team
from shardfmt.errors import NotFoundError, UsageError, warn
from shardfmt.format.strict_json import short_repr
from shardfmt.format.training_metadata import DataPosition
from shardfmt.layout import Mesh
from shardfmt.manager import listing, restoring, tagging
from shardfmt.manager.arguments import numeric_metrics, optional_count, tag_names, whole_number
from shardfmt.manager.export_copy import Copies, Fields
from shardfmt.manager.folder import RunFolder
from shardfmt.manager.handle import RunHandle, State
from shardfmt.manager.listing import RunEntry, check_which
from shardfmt.manager.options import AverageKeywords, RestoreKeywords, StepSaveKeywords, check_keywords
from shardfmt.manager.positions import read_position, write_position
from shardfmt.manager.pruning import DeleteHook, PruneReport
from shardfmt.manager.restoring import Candidate
from shardfmt.manager.resuming import resume
from shardfmt.manager.retention import Retention
from shardfmt.manager.schedule import Schedule
from shardfmt.manager.signals import interrupts_held
from shardfmt.manager.step_save import StepRequest, StepSave
from shardfmt.runs.history import History
from shardfmt.runs.holds import DEFAULT_HOLD_SECONDS, Hold
from shardfmt.runs.names import LATEST
from shardfmt.runs.scan import EVERYTHING, LATEST_ONLY
from shardfmt.storage import Location, open_store
from shardfmt.training.session import finish_saves, release_memory, wait_for_saves

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from shardfmt.engine.offline.job import WriteReport
    from shardfmt.training.load.findings import LoadReport
    from shardfmt.training.pending import PendingSave
    from shardfmt.training.save.driver import SaveReport


class CheckpointManager:
    """Saves, finds and prunes the checkpoints of one training run. Storage is its only record.

    Every rank calls the methods that take a state, and `should_save` and `prune`. Any process may call the
    others by itself, also while a trainer writes the run.

    Args:
        root: The run's folder or URI.
        keep_last, keep_best, keep_every: Keep the last N, the best K, and each step that is a multiple of N.
            They combine, and the latest and tagged checkpoints always stay. With none of them, all stay.
        keep_optimizer: Of the checkpoints that stay, all but the last N lose their optimizer state, unless
            they are tagged or held.
        metric, mode: The metric that decides which are best, and whether its `"min"` or `"max"` is.
        skip_poor: Do not write a checkpoint that scores too poorly to be kept.
        delete: Called with the path or URI of a checkpoint, in place of deleting it.
        save_every, save_every_minutes, save_on_signal: When `should_save` says yes.
        compress: As for `shardfmt.save`. Snapshots are not compressed.
        incremental: Store only what has changed since a base, which the steps of the run share.
        base_every: How many incremental saves may share a base. A damaged base harms all of them.
        asynchronous: `save` returns as soon as the state is copied to host memory.
        max_in_flight, overlap: For the async mode, as for `shardfmt.async_save`.
        keep_in_memory: How many of the states given to `snapshot` to keep for `rollback`.
        copy_to: The path or URI of a single-file copy, as a template of `step` and the `fields` of a save.
        copy_every, copy_optimizer, copy_overwrite: The steps to copy besides the one given to `finish`,
            whether a copy has the optimizer, and whether it may replace a file.
        node_local: For nodes that share no folder: each keeps all that its own ranks need.
        group, timeout, mesh: As for `shardfmt.save` and `shardfmt.load`.

    Raises:
        UsageError: An option is out of range, or does not go with another.

    Example:
        >>> state = {"model": torch.nn.Linear(2, 2)}
        >>> with sf.CheckpointManager("run", keep_last=2, save_every=10) as manager:
        ...     for step in range(manager.restore_or_initialize(state) + 1, 31):
        ...         if manager.should_save(step):
        ...             _ = manager.save(step, state)
        >>> manager.steps()
        [20, 30]
    """

    def __init__(
        self,
        root: Location,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        keep_optimizer: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        skip_poor: bool = False,
        delete: DeleteHook | None = None,
        save_every: int | None = None,
        save_every_minutes: float | None = None,
        save_on_signal: int | Iterable[int] = (),
        compress: bool = False,
        incremental: bool = False,
        base_every: int = 10,
        asynchronous: bool = False,
        max_in_flight: int = 2,
        overlap: bool = False,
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
        self._settings = {name: value for name, value in locals().items() if name != "self"}
        if delete is not None and not callable(delete):
            raise UsageError(f"delete is a function of a checkpoint's path, not {short_repr(delete)}")
        if copy_to is not None and node_local:
            raise UsageError("copy_to needs every shard in one place, so it cannot go with node_local")
        self._hook = delete
        base_every = whole_number(base_every, "base_every", least=1)
        self._base_every = base_every if incremental else None
        self._asynchronous = asynchronous
        self._async_options = {
            "max_in_flight": whole_number(max_in_flight, "max_in_flight", 1),
            "overlap": overlap,
        }
        self._retention = Retention(keep_last, keep_best, keep_every, metric, mode, skip_poor, keep_optimizer)
        self._folder = RunFolder(open_store(root), node_local)
        self._durable = RunHandle(self._folder, self._retention, group, timeout, mesh, compress)

        # Snapshots are a second run, in memory. Each process has its own, so there each rank is a node.
        memory = open_store(f"memory://shardfmt-snapshots-{os.urandom(8).hex()}")
        recent = Retention(keep_last=whole_number(keep_in_memory, "keep_in_memory", least=1))
        self._memory = RunHandle(RunFolder(memory, node_local=True), recent, group, timeout, mesh)
        weakref.finalize(self, memory.delete_tree).atexit = False

        self._copies = Copies(copy_to, copy_every, copy_optimizer, copy_overwrite)
        periods = [optional_count(save_every, "save_every"), self._copies.every]
        self._schedule = Schedule(periods, save_every_minutes, save_on_signal, group, timeout)

        # A pickle must name the same folder from any working directory, and cannot hold an iterator.
        self._settings["root"] = self.root if isinstance(root, str | os.PathLike) else self._folder.store
        self._settings["save_on_signal"] = self._schedule.watch.signals
        self._recent: tuple[RunHandle, str] | None = None
        """The step folder that was last saved or restored, on storage or in memory."""
        self._on_storage: tuple[str, int] | None = None
        """The durable folder and step that were last saved or restored, unless memory was restored since."""
        self.load_report: LoadReport | None = None
        """What the last restore left out, cast or renamed."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles as its settings. The copy is a new manager, which learns the rest from storage."""
        if self._settings["group"] not in (None, "self"):
            raise UsageError("a manager with a process group cannot be pickled; make one in each process")
        return partial(type(self), **self._settings), ()

    def __repr__(self) -> str:
        return f"<CheckpointManager {self.root!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def root(self) -> str:
        """The absolute path or the URI of the run."""
        return self._folder.store.url()

    # Saving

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
        **options: Unpack[StepSaveKeywords],
    ) -> SaveReport | PendingSave | None:
        """Commit `state` as the latest checkpoint, and prune. Checkpoints from `step` on are set aside.

        Args:
            metrics: Numbers to record. Those of rank 0 count.
            tags: Names to give this checkpoint, which also keep it from being pruned.
            fields: Values for the template `copy_to`.
            options: Those of `shardfmt.save`, such as `metadata` and `attachments`.

        Returns:
            The report; a `PendingSave` in the async mode; or None if `skip_poor` skipped the save.

        Raises:
            ExistsError: Another writer has committed since this manager last saved or restored.
            CheckpointError: As for `shardfmt.save`. The earlier checkpoints are unharmed.
        """
        check_keywords("save", options, StepSaveKeywords)
        request = self._request(step, metrics, tags, final=False)
        target = self._target(request, fields, final=False)
        with interrupts_held():
            if self._asynchronous:
                saved = self._durable.save(
                    state, target, {**options, **self._async_options}, asynchronous=True
                )
            else:
                saved = self._durable.save(state, target, options)
        self._schedule.saved(request.step)
        return saved

    def finish(
        self,
        step: int,
        state: State,
        metrics: Mapping[str, Any] | None = None,
        *,
        tags: str | Iterable[str] = (),
        fields: Fields | None = None,
        **options: Unpack[StepSaveKeywords],
    ) -> None:
        """End the training: `save`, unless this step is saved already, make the last copy, and wait.

        The arguments and the errors are those of `save`.
        """
        check_keywords("finish", options, StepSaveKeywords)
        request = self._request(step, metrics, tags, final=True)
        target = self._target(request, fields, final=True)
        with interrupts_held():
            wait_for_saves(self._durable.group)
            if folder := self._saved_as_latest(request.step):
                self._finish_saved_step(request, folder, dict(fields or {}))
            else:
                self._durable.save(state, target, options)
            self._schedule.saved(request.step)
            self.wait()

    def snapshot(self, step: int, state: State, **options: Unpack[StepSaveKeywords]) -> None:
        """Keep `state` in this process's memory, for `rollback`. It does not outlive the process."""
        check_keywords("snapshot", options, StepSaveKeywords)
        memory = self._memory

        def after(team: Team, folder: str) -> None:
            self._recent = (memory, folder)

        request = StepRequest(whole_number(step, "a step"))
        target = StepSave(memory.folder, memory.retention, memory.writer, request, after, is_snapshot=True)
        with interrupts_held():
            memory.save(state, target, options)

    def wait(self) -> None:
        """Wait for saves in the background, and raise the error of one that has failed."""
        if self._asynchronous:
            with interrupts_held():
                finish_saves(self._durable.group)

    def close(self) -> None:
        """Wait for saves in the background, free their memory and the snapshots, and give signals back."""
        try:
            self.wait()
        finally:
            self._schedule.close()
            self._memory.folder.store.delete_tree()
            self._recent = None
            release_memory(self._durable.group)

    # Restoring

    def restore_or_initialize(self, state: State, **options: Unpack[RestoreKeywords]) -> int:
        """Load the latest checkpoint into `state`, if the run has one.

        From a damaged checkpoint, and for no other reason, it falls back to an earlier one, with a warning.
        `options` are those of `shardfmt.load`.

        Returns:
            The step that was loaded, or 0 if the run has no checkpoint.

        Raises:
            DamagedError: The run has checkpoints, and none of them loads.
            CheckpointError: As for `shardfmt.load`.
        """
        check_keywords("restore_or_initialize", options, RestoreKeywords)
        loaded = resume(self._durable, partial(self._durable.load, state, options=options))
        if loaded is None:
            self._durable.take_over()
            return 0
        return self._restored(self._durable, *loaded)

    def restore(self, state: State, which: int | str = LATEST, **options: Unpack[RestoreKeywords]) -> int:
        """Load one checkpoint into `state`. It never falls back to another.

        Args:
            state: Only its top-level keys are read, so `{"model": model}` loads the weights alone.
            which: A step, a tag, `"latest"`, `"best"` or the name of a step folder.
            options: Those of `shardfmt.load`.

        Returns:
            The step that was loaded.

        Raises:
            NotFoundError: The run has no such checkpoint, or it was pruned while it was read.
            CheckpointError: As for `shardfmt.load`.
        """
        check_keywords("restore", options, RestoreKeywords)
        return self._restore(self._durable, state, check_which(which), options)

    def rollback(self, state: State, step: int | None = None, **options: Unpack[RestoreKeywords]) -> int:
        """Go back to `step`, from memory if it is there, and return the step. Later snapshots are dropped.

        The default is whatever this manager last saved, snapshotted or restored. The errors are those of
        `restore`.
        """
        check_keywords("rollback", options, RestoreKeywords)
        wait_for_saves(self._durable.group)
        if step is None:
            handle, folder = self._recent or (self._durable, LATEST)
            return self._restore(handle, state, folder, options)
        step = whole_number(step, "a step")
        try:
            return self._restore(self._memory, state, step, options)
        except NotFoundError:
            pass
        return self._restore(self._durable, state, step, options)

    # Finding checkpoints

    def steps(self) -> builtins.list[int]:
        """The committed steps that are not set aside, in ascending order."""
        return _live_steps(self._folder.history(replace(EVERYTHING, pins=False)))

    def latest_step(self) -> int | None:
        """The last of `steps`, or None if the run has no checkpoint."""
        return max(_live_steps(self._folder.history(replace(LATEST_ONLY, validate=True))), default=None)

    def best_step(self) -> int | None:
        """The step with the best score, or None if no checkpoint has a number for the metric."""
        history = self._folder.history(replace(EVERYTHING, pins=False))
        folders = listing.best_folders(history, self._retention)
        return history.step(folders[0]) if folders else None

    def path(self, which: int | str = LATEST) -> str:
        """The path or URI of a step, a tag, `"latest"` or `"best"`. Raises `NotFoundError` without one."""
        which = check_which(which)
        history = self._folder.history(listing.scope_to_find(which))
        return self._folder.store.url(listing.find(history, which, self._retention))

    def list(self) -> builtins.list[RunEntry]:
        """All that the run holds, by step: also what is set aside, unfinished or not the run's own."""
        return listing.entries(self._folder.store, self._folder.history(EVERYTHING))

    # Keeping and pruning

    def tags(self) -> dict[str, int]:
        """The step that each tag leads to."""
        history = self._folder.history(EVERYTHING)
        return {tag: history.step(folder) for tag, folder in history.tags.items()}

    def tag(self, name: str, which: int | str = LATEST) -> None:
        """Name a checkpoint, which keeps it from being pruned. A name that is in use moves.

        Raises:
            NotFoundError: The run has no such checkpoint, or it is being pruned. The tag stays as it was.
        """
        tags = tag_names([name])
        self.wait()
        tagging.add_tags(self._folder, self._retention, tags, check_which(which))

    def untag(self, name: str) -> None:
        """Remove a name, if it is in use. Its checkpoint is then kept or pruned like any other."""
        (name,) = tag_names([name])
        self.wait()
        self._folder.write(tagging.tag_write(name, []))

    def hold(self, which: int | str = LATEST, *, seconds: float = DEFAULT_HOLD_SECONDS) -> Hold:
        """Keep a checkpoint from being pruned for a while, for instance to evaluate it beside the trainer.

        Args:
            which: A step, a tag, `"latest"`, `"best"` or the name of a step folder.
            seconds: When the hold expires, unless it is renewed. So one whose process dies does not stay.

        Returns:
            The `Hold`, with the checkpoint's `step` and `path`. Use it in a `with` block, or `release` it.

        Raises:
            NotFoundError: The run has no such checkpoint, or it is being pruned.
        """
        self.wait()
        hold, _ = tagging.take_hold(self._folder, self._retention, check_which(which), seconds)
        return hold

    def prune(self, *, dry_run: bool = False, set_aside: bool = False) -> PruneReport:
        """Delete what is not to be kept, as each save does. With `set_aside`, also what is set aside.

        Raises:
            DamagedError: A file of the latest checkpoint is missing, so the earlier ones must stay.
        """
        return self._durable.prune(self._hook, dry_run, set_aside)

    def average_best(
        self, output: Location, count: int | None = None, **options: Unpack[AverageKeywords]
    ) -> WriteReport:
        """Write the mean of the weights of the best `count` checkpoints, by default `keep_best` of them.

        The options, the result and the errors are those of `shardfmt.average`.
        """
        from shardfmt.operations.average import average

        check_keywords("average_best", options, AverageKeywords)
        count = optional_count(count, "count") or self._retention.keep_best
        if count is None:
            raise UsageError("say how many checkpoints to average, with count= or the manager's keep_best=")
        self.wait()
        folders = listing.find_best(self._folder.history(EVERYTHING), self._retention)[:count]
        if len(folders) < count:
            warn(f"{count} checkpoints were to be averaged, and {self.root} has {len(folders)} with a score")
        return average([self._folder.store.child(folder) for folder in folders], output, **options)

    # Data loaders that run apart from the trainer

    def save_position(self, step: int, replica: int, position: DataPosition) -> None:
        """Record where one data replica stands at `step`. Do so before that step is saved."""
        write_position(self._folder.store, step, replica, position)

    def load_position(self, step: int, replica: int) -> DataPosition:
        """What `save_position` recorded. Raises `NotFoundError` if it never did."""
        return read_position(self._folder.store, step, replica)

    def _request(
        self, step: int, metrics: Mapping[str, Any] | None, tags: str | Iterable[str], final: bool
    ) -> StepRequest:
        step = whole_number(step, "a step")
        required = final or self._copies.due(step, final) or self._schedule.urgent(step)
        return StepRequest(step, numeric_metrics(metrics, step), tag_names(tags), required, self._base_every)

    def _target(self, request: StepRequest, fields: Fields | None, final: bool) -> StepSave:
        step = request.step
        values = dict(fields or {})  # the caller may change them during an async save
        self._copies.check_template(step, values)

        def after(team: Team, folder: str) -> None:
            self._recent, self._on_storage = (self._durable, folder), (folder, step)
            if self._copies.due(step, final):
                self._copies.write(team, self._folder.store.child(folder), step, values)

        return StepSave(self._folder, self._retention, self._durable.writer, request, after, self._hook)

    def _saved_as_latest(self, step: int) -> str:
        """The folder in which this manager has just saved or restored `step`, if that is still the latest."""
        folder = ""
        if self._on_storage is not None and self._on_storage[1] == step:
            folder = self._on_storage[0]
        request = f"finish at {folder or 'a new step'}"
        if self._durable.look_up("finish", request, bool, LATEST_ONLY, lambda run: run.live[-1:] == [folder]):
            return folder
        return ""

    def _finish_saved_step(self, request: StepRequest, folder: str, fields: Fields) -> None:
        with self._durable.meet("finish") as keepers:
            if keepers.keeps and request.tags:
                tagging.add_tags(self._folder, self._retention, request.tags, folder)
            if self._copies.due(request.step, final=True):
                self._copies.write(
                    keepers.team, self._folder.store.child(folder), request.step, fields, again=True
                )

    def _restore(self, handle: RunHandle, state: State, which: int | str, options: Mapping[str, Any]) -> int:
        loaded = restoring.restore(handle, which, partial(handle.load, state, options=options))
        return self._restored(handle, *loaded)

    def _restored(self, handle: RunHandle, loaded: Candidate, report: LoadReport) -> int:
        """Note that the state is now that of `loaded`, and return its step."""
        self.load_report = report
        self._recent = (handle, loaded.folder)
        snapshots = self._memory.folder
        for folder, info in snapshots.history(EVERYTHING).steps.items():
            if handle is self._durable or info.step > loaded.step:  # it may be of a future that is abandoned
                snapshots.store.delete_tree(folder)
        if handle is self._durable:
            handle.take_over()
            self._on_storage = (loaded.folder, loaded.step)
            self._schedule.saved(loaded.step)
        else:
            self._on_storage = None
            self._schedule.saved(None)
        return loaded.step


def _live_steps(history: History) -> builtins.list[int]:
    history.check_reachable()
    return [history.step(folder) for folder in history.live]
