"""Tidies a run: records what is set aside, and deletes what is not to be kept.

Rank 0 plans from the records alone. The keepers then act in two rounds, so that on every node a deletion is
marked before it begins, and nothing is deleted while a checkpoint that it supersedes is still unrecorded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

from shardfmt.engine.commit import data_folder
from shardfmt.engine.run import absent_files, read_stamp
from shardfmt.errors import StorageError, UsageError, some
from shardfmt.format import run
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.run import Aside, Marker, record_path
from shardfmt.format.run_history import History
from shardfmt.format.strict_json import Json, damaged
from shardfmt.manager.folder import Keepers, RunFolder, Write
from shardfmt.manager.listing import UNFINISHED, RunEntry, describe, live_stamps
from shardfmt.manager.retention import Retention
from shardfmt.storage import Store

DeleteHook = Callable[[str], object]


@dataclass(frozen=True)
class PruneReport:
    """What `prune` deleted, or in a dry run would delete."""

    deleted: list[RunEntry]
    problems: list[str]
    """What could not be done. It is tried again by the next prune."""


class Doomed(NamedTuple):
    folder: str
    save_id: str
    """Empty where no manifest tells it any more: then all data in the folder goes."""
    marker: str | None
    """The record to write first, unless the folder has one that marks it as ours."""
    record: str
    """The path of that record, which is deleted last."""
    entry: dict[str, Json]


class Plan(NamedTuple):
    """Plain data, which rank 0 sends to all."""

    marks: Sequence[Write] = ()
    """Must be written before anything is deleted."""
    chores: Sequence[Write] = ()
    doomed: Sequence[Doomed] = ()
    positions: Sequence[str] = ()
    problems: Sequence[str] = ()


def plan_prune(history: History, store: Store, retention: Retention, set_aside: bool = False) -> Plan:
    marks = [mark_aside(folder, aside) for folder, aside in unrecorded(history).items()]
    if unread := [name for name, links in history.contents.tags.items() if links is None]:
        problem = f"nothing is pruned while these tags of {history.url} are damaged: {some(unread)}"
        return Plan(marks, problems=[f"{problem}; tag or untag them again"])
    if not history.live:
        return Plan(marks)
    doomed = [*_unwanted(history, retention), *_remains(history, set_aside)]
    doomed += _set_aside(history) if set_aside else ()
    doomed = [item for item in doomed if _lies_within(store, item.folder)]
    gone = {item.folder for item in doomed if item.entry["status"] != UNFINISHED}
    steps = {history.step(folder) for folder in history.stamps.keys() - gone}
    positions = [
        name
        for name in history.contents.positions
        if (step := run.parse_folder(name)[0]) < history.step(history.live[-1]) and step not in steps
    ]
    return Plan(marks, [], doomed, [] if retention.keeps_all else positions)


def unrecorded(history: History) -> dict[str, Aside]:
    recorded = {folder: aside.reason for folder, aside in history.contents.aside.items()}
    return {folder: aside for folder, aside in history.aside.items() if recorded.get(folder) != aside.reason}


def mark_aside(folder: str, aside: Aside) -> Write:
    return Write.of(record_path(run.SET_ASIDE, folder), run.encode_aside(aside))


def _unwanted(history: History, retention: Retention) -> Iterator[Doomed]:
    kept, tagged = retention.kept(live_stamps(history)), set(history.tags().values())
    for folder in history.live:
        stamp = history.stamps[folder]
        if history.owns(folder) and stamp.step not in kept and folder not in tagged:
            marker = run.encode_marker(Marker(history.run_id, folder, stamp.commit)).decode()
            path = record_path(run.UNFINISHED, stamp.save_id)
            yield Doomed(folder, stamp.save_id, marker, path, asdict(describe(history, folder)))


def _remains(history: History, ahead_too: bool) -> Iterator[Doomed]:
    """A save cannot be in progress any more once the run has committed a later one and reached its step."""
    latest = history.stamps[history.live[-1]]
    for save_id, (_, folder, commit) in history.unfinished().items():
        overtaken = history.owns(history.live[-1]) and commit < latest.commit
        if overtaken and (ahead_too or history.step(folder) <= latest.step):
            entry = asdict(describe(history, folder, UNFINISHED))
            yield Doomed(folder, save_id, None, record_path(run.UNFINISHED, save_id), entry)


def _set_aside(history: History) -> Iterator[Doomed]:
    tagged = set(history.tags().values())
    for folder in sorted(history.aside.keys() - tagged, key=history.by_step):
        save_id = history.stamps[folder].save_id
        if history.owns(folder) or not save_id:
            entry = asdict(describe(history, folder))
            yield Doomed(folder, save_id, None, record_path(run.SET_ASIDE, folder), entry)
    for folder in sorted(history.contents.aside.keys() & history.contents.bare):  # half deleted
        entry = asdict(describe(history, folder, UNFINISHED))
        yield Doomed(folder, "", None, record_path(run.SET_ASIDE, folder), entry)


def _lies_within(store: Store, folder: str) -> bool:
    """False for a link, which leads to something that is not this run's to delete."""
    return store.child(folder).resolved() == f"{store.resolved().rstrip('/')}/{folder}"


def check_latest(history: History, store: Store) -> None:
    """Before deleting at some time other than just after a commit: is the checkpoint that stays all there?"""
    folder = history.latest()
    if history.stamps[folder].partial and history.nodes == 1:
        raise UsageError(
            f"{history.url} holds one node's part of a run, and cannot tell what the other nodes have; "
            "prune it on all ranks, with node_local=True"
        )
    if absent := absent_files(store.child(folder)):
        fault = "it is missing or has the wrong size, so the checkpoints before it are not pruned"
        raise damaged(store.url(f"{folder}/{absent[0]}"), fault)


def carry_out(keepers: Keepers, message: Json, hook: DeleteHook | None, dry_run: bool = False) -> PruneReport:
    plan, folder = Plan(*message), keepers.folder
    doomed = [Doomed(*item) for item in plan.doomed]
    if dry_run:
        return PruneReport([RunEntry(**item.entry) for item in doomed], list(plan.problems))
    writes = [(path, partial(folder.write, path, text)) for path, text in (*plan.marks, *plan.chores)]
    markers = [("", partial(_mark, folder, item)) for item in doomed if item.marker and hook is None]
    faults = keepers.attempt([*writes, *markers])
    if any(path in faults for path, _ in plan.marks):
        doomed = []
    elif doomed or plan.positions:
        paths = [f"{run.POSITIONS}/{name}" for name in plan.positions]
        deletions = [(item.folder, partial(_delete, folder.store, item, hook)) for item in doomed]
        faults |= keepers.attempt([*deletions, *((p, partial(folder.store.delete_tree, p)) for p in paths)])
    problems = [f"{folder.store.url(path)} is left for the next prune: {why}" for path, why in faults.items()]
    deleted = [RunEntry(**item.entry) for item in doomed if item.folder not in faults]
    return PruneReport(deleted, [*plan.problems, *problems])


def _mark(folder: RunFolder, item: Doomed) -> None:
    with suppress(StorageError):  # a full disk has no room for a marker, and is when pruning is needed most
        folder.write(item.record, item.marker)


def _delete(store: Store, item: Doomed, hook: DeleteHook | None) -> None:
    """Only the manifest and data of that one save go. Whatever else was put in its folder stays."""
    place = store.child(item.folder)
    checkpoint = item.entry["status"] != UNFINISHED
    if hook is not None and checkpoint:
        hook(place.url())
        return
    stamp = read_stamp(store, item.folder, {})
    if stamp is not None and (checkpoint if stamp.damage else stamp.save_id == item.save_id):
        if not (checkpoint or stamp.partial):
            return  # it was committed while the run was being read
        place.delete(MANIFEST)
    elif stamp is not None and not item.save_id:
        return  # it was repaired or replaced since the plan was made
    files, folders = place.list()
    for name in folders:
        save_id = name.rpartition("-")[2]
        if name == data_folder(item.save_id or save_id) and run.ID.fullmatch(save_id):
            place.delete_tree(name)
    for name in filter(run.DRAFT.fullmatch, files):
        place.delete(name)
    if not any(place.list()):
        store.delete_tree(item.folder)
    store.delete(item.record)
