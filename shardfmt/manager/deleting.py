"""Carries out a prune's plan. The plan is out of date by now, so each deletion checks again.

The keepers finish each phase on all nodes before any begins the next. So a deletion is marked everywhere
before it starts, and nothing is deleted while a checkpoint that it supersedes is still unrecorded.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from shardfmt.engine.read.headers import read_manifest_bytes
from shardfmt.engine.write.commit import data_folder, is_data_folder
from shardfmt.errors import CheckpointError, NotFoundError, StorageError, list_some, warn
from shardfmt.format.file_records import SHARED_FOLDER, shared_folder
from shardfmt.format.manifest import MANIFEST, decode_manifest
from shardfmt.manager.folder import Keepers, RecordWrite, RunFolder, Task
from shardfmt.manager.pruning import DeleteHook, Deletion, PrunePlan, PruneReport
from shardfmt.runs import names
from shardfmt.runs.disk import remove_if_empty
from shardfmt.runs.files import is_whole, read_step, write_record
from shardfmt.runs.holds import DeletionNotice
from shardfmt.runs.index import update_index
from shardfmt.runs.readers import is_thinned
from shardfmt.runs.records import Link
from shardfmt.runs.scan import Scope
from shardfmt.runs.thinning import thinned_manifest
from shardfmt.storage import Store
from shardfmt.storage.drafts import is_draft

_DATA_ENDINGS = (".safetensors", ".coded")
_SWEEP_SCOPES = {
    "by index": Scope(validate=True, pins=True),
    "in full": Scope(use_index=False, validate=True),
}

_log = logging.getLogger(__name__)


def carry_out(keepers: Keepers, plan: PrunePlan, hook: DeleteHook | None = None) -> PruneReport:
    """Do what can be done, and report the rest as problems. Call it within `Keepers.run`."""
    store = keepers.folder.store
    tasks = _record_tasks(keepers, [*plan.marks, *plan.chores])
    if plan.update_index:
        tasks.append((names.INDEX, partial(_update_index, keepers, plan)))
    faults = keepers.attempt(tasks)
    done = []
    may_delete = not any(mark.path in faults for mark in plan.marks)
    if may_delete and (plan.deletions or plan.positions):
        deleter = _Deleter(keepers, plan.deletions, hook)
        done = deleter.delete_all()
        paths = [f"{names.POSITIONS}/{name}" for name in plan.positions if not deleter.spared_step(name)]
        faults |= deleter.faults | keepers.attempt(
            [(path, partial(store.delete_tree, path)) for path in paths]
        )
    sweep = _Sweep(keepers.folder, plan, hook)
    if may_delete and plan.sweep != "no":
        faults |= keepers.attempt([(SHARED_FOLDER, partial(sweep.run, _released(keepers, done)))])
    # These go last, so that a marker beside the latest checkpoint tells of a prune that did not finish.
    half_deleted = {deletion.save.save_id for deletion in plan.deletions if deletion.save.folder in faults}
    ended = [save_id for save_id in plan.ended_saves if save_id not in half_deleted]
    faults |= keepers.attempt([(names.marker_path(key), partial(_end_save, store, key)) for key in ended])
    for deletion in done if keepers.team.leads else ():
        _log.info("pruned %s (%s)", deletion.entry.path, deletion.kind)
    problems = [f"{store.url(path)} is left for the next prune: {why}" for path, why in faults.items()]
    return _report(done, [*plan.problems, *problems], sweep.nbytes)


def preview(folder: RunFolder, plan: PrunePlan) -> PruneReport:
    """What `carry_out` would report, as far as this rank's folder tells."""
    shared_bytes = 0
    if plan.sweep != "no":
        deleted = [item.save.folder for item in plan.deletions if item.kind in ("live", "set aside")]
        shared_bytes = sum(folder.unneeded_shared_files(_SWEEP_SCOPES[plan.sweep], deleted).files.values())
    return _report(plan.deletions, plan.problems, shared_bytes)


def _report(deletions: list[Deletion], problems: list[str], shared_bytes: int) -> PruneReport:
    deleted = [deletion.entry for deletion in deletions if deletion.kind != "optimizer"]
    thinned = [deletion.entry for deletion in deletions if deletion.kind == "optimizer"]
    return PruneReport(deleted, problems, thinned, shared_bytes)


def _record_tasks(keepers: Keepers, writes: list[RecordWrite]) -> list[Task]:
    return [(write.path, partial(keepers.folder.write, write)) for write in writes]


def _update_index(keepers: Keepers, plan: PrunePlan) -> None:
    if keepers.last_seen is None:
        return
    deleting = {deletion.save.folder for deletion in plan.deletions if deletion.is_checkpoint}
    try:
        update_index(keepers.folder.store, keepers.last_seen, deleting)
    except CheckpointError as error:  # without it, the next scan is only slower
        _log.debug("the run's index is not updated: %s", error)


def _released(keepers: Keepers, deletions: list[Deletion]) -> set[str]:
    """The shared folders that these saves wrote or listed in this keeper's folder."""
    steps = keepers.last_seen.steps if keepers.last_seen else {}
    released = set()
    for folder, save_id in (deletion.save for deletion in deletions):
        released.add(shared_folder(data_folder(save_id)))
        if folder in steps:
            released.update(steps[folder].bases)
    return released


def _end_save(store: Store, save_id: str) -> None:
    store.delete(names.marker_path(save_id))
    store.delete(names.lease_path(save_id))  # second, since a marker without its lease means a revoked save


class _Sweep:
    """Deletes the shared files of one keeper's folder that nothing needs any more."""

    def __init__(self, folder: RunFolder, plan: PrunePlan, hook: DeleteHook | None) -> None:
        self._folder = folder
        self._plan = plan
        self._hook = hook
        self.nbytes = 0

    def run(self, released: set[str]) -> None:
        store = self._folder.store
        unneeded = self._folder.unneeded_shared_files(_SWEEP_SCOPES[self._plan.sweep], released=released)
        if unneeded.problem:
            raise CheckpointError(unneeded.problem)
        if unneeded.awaited and self._plan.sweep == "in full":  # a writer will look again by itself
            warn(
                f"the bases in {store.url(SHARED_FOLDER)} stay until the next save has ended, since an "
                f"unfinished one may need them. If no job is writing the run, delete "
                f"{list_some(map(store.url, unneeded.awaited))} and prune again"
            )
        # A hook may have moved the steps to an archive, so it also decides what becomes of their bases.
        for folder in unneeded.folders:
            if self._hook is None:
                store.delete_tree(folder)
            else:
                self._hook(store.url(folder))
        for path, size in unneeded.files.items():
            in_deleted_folder = path.rpartition("/")[0] in unneeded.folders
            if not in_deleted_folder and self._hook is None:
                store.delete(path)
            if in_deleted_folder or self._hook is None:
                self.nbytes += size


class _Deleter:
    """The deletions of one prune, as one keeper does them in its folder."""

    def __init__(self, keepers: Keepers, deletions: list[Deletion], hook: DeleteHook | None) -> None:
        self._keepers = keepers
        self._store = keepers.folder.store
        self._deletions = deletions
        self._hook = hook
        checkpoints = [deletion.save for deletion in deletions if deletion.is_checkpoint]
        self._notice = DeletionNotice(self._store, checkpoints)
        self._spared: dict[str, str] = {}
        """The step folder of each deletion that was called off, by the path of its record."""
        self.faults: dict[str, str] = {}

    def delete_all(self) -> list[Deletion]:
        """Returns the deletions that were done in every folder."""
        try:
            checkpoints = [deletion for deletion in self._deletions if deletion.is_checkpoint]
            self._on_each(checkpoints, self._announce)
            self._on_each(self._pending(), self._delete)
        finally:
            self._notice.withdraw()
        return self._pending()

    def spared_step(self, folder: str) -> bool:
        """Whether a checkpoint of the same step as `folder` has stayed after all."""
        step = names.parse_folder(folder)[0]
        return any(names.parse_folder(spared)[0] == step for spared in self._spared.values())

    def _pending(self) -> list[Deletion]:
        return [
            deletion
            for deletion in self._deletions
            if deletion.record not in self._spared and deletion.save.folder not in self.faults
        ]

    def _on_each(self, deletions: list[Deletion], phase: Callable[[Deletion], None]) -> None:
        """Do one phase in every folder, and learn what any keeper has spared or failed at."""
        if deletions:
            faults = self._keepers.attempt_here(
                (item.save.folder, partial(phase, item)) for item in deletions
            )
            faults, self._spared = self._keepers.merge(faults, self._spared)
            self.faults |= faults

    def _spare(self, deletion: Deletion) -> None:
        self._spared[deletion.record] = deletion.save.folder

    def _announce(self, deletion: Deletion) -> None:
        if self._notice.is_protected(deletion.save):
            self._spare(deletion)
        elif deletion.marker and (self._hook is None or deletion.kind == "optimizer"):
            with suppress(StorageError):  # a full disk has no room for it, and is when pruning is needed most
                self._keepers.folder.write(RecordWrite(deletion.record, deletion.marker))

    def _delete(self, deletion: Deletion) -> None:
        if deletion.kind == "optimizer":
            with suppress(NotFoundError):  # another pruner has deleted the whole step
                self._thin(deletion)
            self._store.delete(deletion.record)
        elif deletion.is_checkpoint:
            self._delete_checkpoint(deletion)
        else:
            self._delete_remains(deletion)

    def _delete_checkpoint(self, deletion: Deletion) -> None:
        folder, save_id = deletion.save
        info = read_step(self._store, folder, validate=True)
        if info is not None:
            was_replaced = info.save_id != save_id and bool(info.save_id)
            is_newly_damaged = bool(info.damage) and deletion.kind == "live"
            if was_replaced or is_newly_damaged or info.too_new or self._notice.is_protected(deletion.save):
                self._spare(deletion)
                return
            if self._hook is not None:
                with self._notice.ignored_by_this_thread():
                    self._hook(self._store.url(folder))
                return
            self._store.delete(f"{folder}/{MANIFEST}")
        self._delete_data(deletion)

    def _thin(self, deletion: Deletion) -> None:
        """Replace the manifest by one without the optimizer. Then delete the files that it does not list."""
        folder, save_id = deletion.save
        place = self._store.child(folder)
        manifest = read_manifest_bytes(place)
        catalogue = decode_manifest(manifest)
        if catalogue.save_id != save_id:
            self._spare(deletion)
            return
        if not is_thinned(catalogue.run):
            if self._notice.is_protected(deletion.save) or not is_whole(place):
                self._spare(deletion)
                return
            manifest = thinned_manifest(manifest)
            write_record(place, MANIFEST, manifest)
            if not is_whole(place):  # another pruner has deleted the step meanwhile, and this brought it back
                place.delete(MANIFEST)
                remove_if_empty(self._store, folder)
                return
        listed = decode_manifest(manifest).files
        data = data_folder(save_id)
        for name in place.list(data).files:
            if f"{data}/{name}" not in listed and name.endswith(_DATA_ENDINGS):
                place.delete(f"{data}/{name}")
        for name in filter(is_draft, place.list().files):
            place.delete(name)

    def _delete_remains(self, deletion: Deletion) -> None:
        """Clear a save that seems dead, although its writer may only have stalled.

        A writer publishes its manifest and then looks at its lease. This takes the lease and then looks for
        the manifest. So a save that loses its data never reports success.
        """
        folder, save_id = deletion.save
        if save_id:
            self._store.delete(names.lease_path(save_id))
        info = read_step(self._store, folder, validate=False)
        if info is not None and save_id in (info.save_id, ""):
            if deletion.kind != "torn":  # it was committed, or repaired, since the plan was made
                self._spare(deletion)
                return
            self._store.delete(f"{folder}/{MANIFEST}")
        self._delete_data(deletion)

    def _delete_data(self, deletion: Deletion) -> None:
        """Only the data of that one save goes. Whatever else was put in its folder stays."""
        place = self._store.child(deletion.save.folder)
        files, folders = place.list()
        data = [name for name in folders if is_data_folder(name)]
        own = [name for name in data if self._belongs_to(name, deletion.save)]
        for name in own:
            place.delete_tree(name)
        if own == data:  # else a draft may be the manifest of a save in progress
            for name in filter(is_draft, files):
                place.delete(name)
        self._delete_late_manifest(deletion.save)
        remove_if_empty(self._store, deletion.save.folder)
        if not deletion.keeps_record:
            self._store.delete(deletion.record)

    def _belongs_to(self, name: str, save: Link) -> bool:
        if save.save_id:
            return name == data_folder(save.save_id)
        return self._store.size(names.lease_path(name.rpartition("-")[2])) is None

    def _delete_late_manifest(self, save: Link) -> None:
        """A stalled writer, or a pruner that thins it, may have published while the data was deleted."""
        info = read_step(self._store, save.folder, validate=False)
        if info is not None and save.save_id and info.save_id == save.save_id:
            self._store.delete(f"{save.folder}/{MANIFEST}")
