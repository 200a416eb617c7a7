"""Plans a prune: what to record as set aside, and what to delete. `deleting` carries the plan out."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardfmt.errors import NotFoundError, UsageError, list_some
from shardfmt.format.strict_json import damaged
from shardfmt.manager.folder import RecordWrite
from shardfmt.manager.listing import UNFINISHED, RunEntry, describe_checkpoint, describe_folder
from shardfmt.manager.retention import Retention
from shardfmt.runs import names, records
from shardfmt.runs.disk import is_link
from shardfmt.runs.files import absent_files
from shardfmt.runs.history import History
from shardfmt.runs.readers import has_lost_its_lease, why_gone
from shardfmt.runs.records import Aside, Link, Marker
from shardfmt.storage import Store

DeleteHook = Callable[[str], object]


@dataclass(frozen=True)
class PruneReport:
    """What `CheckpointManager.prune` deleted, or in a dry run would delete.

    Example:
        >>> manager = sf.CheckpointManager("run")
        >>> for step in (1, 2, 3):
        ...     _ = manager.save(step, {"w": torch.ones(2)})
        >>> report = sf.CheckpointManager("run", keep_last=1).prune()
        >>> [entry.step for entry in report.deleted], report.problems
        ([1, 2], [])
    """

    deleted: list[RunEntry]
    problems: list[str]
    """What could not be done. It is tried again by the next prune."""
    thinned: Sequence[RunEntry] = ()
    """The checkpoints that stay, but lose their optimizer state."""
    shared_bytes: int = 0
    """The size of the shared files that go with them. A dry run leaves out those that thinning would free."""


class Deletion(NamedTuple):
    """One save to delete from a step folder, or with the kind `optimizer`, only its optimizer state."""

    kind: Literal["live", "set aside", "remains", "torn", "optimizer"]
    """Remains have no manifest. A torn save has one, over data that is not all there."""
    save: Link
    """Its id is empty where nothing tells it any more: then all data in the folder goes."""
    record: str
    """The path of the record that marks the data as this run's, which is deleted last."""
    entry: RunEntry
    marker: str = ""
    """The text of that record, if it has yet to be written."""
    keeps_record: bool = False
    """Whether the record stays, to show that a manifest which a stalled writer publishes has no data."""

    @property
    def is_checkpoint(self) -> bool:
        return self.kind in ("live", "set aside", "optimizer")


@dataclass
class PrunePlan:
    """What each keeper is to do, in this order."""

    marks: list[RecordWrite] = field(default_factory=list)
    """Nothing is deleted unless all of these are written, or a superseded checkpoint could count again."""
    chores: list[RecordWrite] = field(default_factory=list)
    update_index: bool = False
    deletions: list[Deletion] = field(default_factory=list)
    positions: list[str] = field(default_factory=list)
    sweep: Literal["no", "by index", "in full"] = "no"
    """Whether to delete the shared files that nothing needs any more, and how to read the run for that."""
    ended_saves: list[str] = field(default_factory=list)
    """The ids of committed saves whose markers and leases can go."""
    problems: list[str] = field(default_factory=list)
    is_out_of_date: bool = False
    """Whether the run has changed while it was planned, so that a new plan may do more."""


def plan_prune(history: History, store: Store, retention: Retention, set_aside: bool = False) -> PrunePlan:
    """Plan from the records alone. With `set_aside`, what is set aside is deleted too."""
    plan = PrunePlan([mark_aside(folder, aside) for folder, aside in history.unrecorded().items()])
    if unreadable := [name for name, links in history.contents.tags.items() if links is None]:
        plan.problems.append(
            f"nothing is pruned while these tags of {history.url} are damaged: {list_some(unreadable)}; "
            "tag or untag them again"
        )
        return plan
    if not history.live:
        return plan
    plan.chores = _spent_claims(history, set_aside)
    deletions = _unwanted(history, retention) + remains(history, _overtaken(history, set_aside))
    if set_aside:
        deletions += _set_aside(history)
    plan.deletions = within_the_run(store, deletions)
    if not retention.keeps_all:
        plan.positions = _orphaned_positions(history, plan.deletions)
    _plan_thinning(plan, history, store, retention)
    if history.contents.has_shared_files:
        plan.sweep = "by index"
    return plan


def plan_clearing(history: History, store: Store, save_ids: Collection[str]) -> PrunePlan:
    """Plan to delete nothing but the remains of these saves, with the shared files that they have written."""
    plan = PrunePlan(deletions=within_the_run(store, remains(history, save_ids)))
    if plan.deletions and history.contents.has_shared_files:
        plan.sweep = "by index"
    return plan


def mark_aside(folder: str, aside: Aside) -> RecordWrite:
    return RecordWrite.of(names.record_path(names.SET_ASIDE, folder), records.encode_aside(aside))


def delete_live(history: History, folder: str) -> Deletion:
    """The deletion of a checkpoint that no record sets aside, and which therefore needs a marker."""
    info = history.steps[folder]
    marker = records.encode_marker(Marker(history.run_id, folder, info.commit)).decode()
    entry = describe_checkpoint(history, folder)
    return Deletion("live", history.link(folder), names.marker_path(info.save_id), entry, marker)


def remains(history: History, save_ids: Collection[str]) -> list[Deletion]:
    """The deletions that clear those of the run's unfinished saves."""
    deletions = []
    last = history.last_commit()
    for save_id, marker in history.unfinished().items():
        if save_id in save_ids and marker.folder not in history.contents.unreachable:
            entry = describe_folder(history, marker.folder, UNFINISHED)
            deletion = Deletion("remains", Link(marker.folder, save_id), names.marker_path(save_id), entry)
            if marker.folder in history.contents.torn:
                deletion = deletion._replace(kind="torn")
            if marker.writer and (last is None or marker.commit >= last.commit):  # it would be the latest
                deletion = deletion._replace(keeps_record=True)
            deletions.append(deletion)
    return deletions


def within_the_run(store: Store, deletions: Iterable[Deletion]) -> list[Deletion]:
    return [deletion for deletion in deletions if not is_link(store, deletion.save.folder)]


def can_rely_on_latest(history: History, store: Store) -> bool:
    """Before deleting at some time other than just after a commit: is the checkpoint that stays all there?

    It is False if that one has been pruned since, or may be about to be cleared. It raises if it is damaged.
    """
    folder = history.latest()
    info = history.steps[folder]
    if info.partial and history.nodes == 1:
        raise UsageError(
            f"{history.url} holds one node's part of a run, and cannot tell what the other nodes have; "
            "prune it on all ranks, with node_local=True"
        )
    if info.save_id in history.markers and has_lost_its_lease(store, info.save_id):
        return False
    checkpoint = store.child(folder)
    try:
        absent = absent_files(checkpoint)
    except NotFoundError:
        return False
    if absent and why_gone(checkpoint, info.save_id, info.thinned) is None:
        fault = "it is missing or has the wrong size, so the checkpoints before it are not pruned"
        raise damaged(absent[0], fault)
    return not absent


def _unwanted(history: History, retention: Retention) -> list[Deletion]:
    kept, protected = retention.kept(history.live_steps()), history.protected()
    folders = [folder for folder in history.live if history.step(folder) not in kept]
    return [
        delete_live(history, folder) for folder in folders if history.owns(folder) and folder not in protected
    ]


def _plan_thinning(plan: PrunePlan, history: History, store: Store, retention: Retention) -> None:
    deleted = {deletion.save.folder for deletion in plan.deletions if deletion.is_checkpoint}
    old_steps = retention.to_thin([history.steps[folder] for folder in history.live if folder not in deleted])
    protected = history.protected()
    folders, mixed = [], []
    for folder in history.live:
        info = history.steps[folder]
        if folder in deleted or not history.owns(folder):
            continue
        is_due = info.step in old_steps and folder not in protected
        was_interrupted = info.thinned and info.save_id in history.markers
        if was_interrupted or (is_due and info.optimizer == "separate"):
            folders.append(folder)
        elif is_due and info.optimizer == "mixed":
            mixed.append(info.step)
    thinnings = [delete_live(history, folder)._replace(kind="optimizer") for folder in folders]
    plan.deletions += within_the_run(store, thinnings)
    if mixed:
        plan.problems.append(
            f"these steps of {history.url} keep their optimizer state, which lies in the same files as other "
            f"state: {list_some(mixed)}. Give the optimizer a top-level key of its own in the state"
        )


def _overtaken(history: History, ahead_too: bool) -> list[str]:
    """A save cannot be in progress any more once the run has committed a later one and reached its step."""
    if not history.owns(history.live[-1]):
        return []
    latest = history.steps[history.live[-1]]
    overtaken = []
    for save_id, marker in history.unfinished().items():
        is_reached = history.step(marker.folder) <= latest.step
        if marker.commit < latest.commit and (is_reached or ahead_too or history.is_revoked(save_id)):
            overtaken.append(save_id)
    return overtaken


def _set_aside(history: History) -> list[Deletion]:
    deletions = []
    for folder in sorted(history.aside.keys() - history.protected(), key=history.by_step):
        info = history.steps[folder]
        if (history.owns(folder) or not info.save_id) and not info.too_new:
            record, entry = names.record_path(names.SET_ASIDE, folder), describe_checkpoint(history, folder)
            deletions.append(Deletion("set aside", history.link(folder), record, entry))
    for folder in sorted(history.recorded.keys() & history.contents.bare):  # half deleted
        record, entry = (
            names.record_path(names.SET_ASIDE, folder),
            describe_folder(history, folder, UNFINISHED),
        )
        deletions.append(Deletion("remains", Link(folder, history.recorded[folder].save_id), record, entry))
    return deletions


def _spent_claims(history: History, set_aside: bool) -> list[RecordWrite]:
    """The holds and notices that have expired. With `set_aside`, also what killed processes left of them."""
    now = time.time()
    holds = [key for key, hold in history.contents.holds.items() if hold.expires <= now]
    paths = [names.record_path(names.HOLDS, key) for key in holds]
    whole = {history.link(folder) for folder, info in history.steps.items() if not info.thinned}
    for key, notice in history.contents.notices.items():
        if notice.expires <= now or (set_aside and whole.isdisjoint(notice.saves)):
            paths.append(names.notice_path(key))
    if set_aside:
        paths += [path for path in history.contents.drafts if path.startswith(f"{names.HOLDS}/")]
    return [RecordWrite(path, None) for path in paths]


def _orphaned_positions(history: History, deletions: list[Deletion]) -> list[str]:
    """The positions of the steps below the latest that will have no checkpoint."""
    deleted = {deletion.save.folder for deletion in deletions if deletion.is_checkpoint}
    staying = {history.step(folder) for folder in history.steps.keys() - deleted}
    staying.update(map(history.step, history.contents.unreachable))
    latest = history.step(history.live[-1])
    steps = {name: names.parse_folder(name)[0] for name in history.contents.positions}
    return [name for name, step in steps.items() if step < latest and step not in staying]
