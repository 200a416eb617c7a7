"""Plans what only the writer may do, just after its commit, besides the prune that anybody may."""

from collections.abc import Collection

from shardfmt.errors import list_some, warn
from shardfmt.manager.folder import RecordWrite
from shardfmt.manager.pruning import PrunePlan, remains, within_the_run
from shardfmt.runs import names, records
from shardfmt.runs.history import History
from shardfmt.storage import Store


def supersede_damaged(history: History, latest: str) -> None:
    """Where a manifest cannot be read, only its step tells that the latest has taken its place."""
    for folder, aside in history.aside.items():
        if aside.reason == records.DAMAGED and history.step(folder) >= history.step(latest):
            history.aside[folder] = history.superseded_by(folder, latest)


def warn_of_what_is_set_aside(history: History, latest: str) -> None:
    folders = sorted(history.aside.keys() - history.recorded.keys(), key=history.by_step)
    if folders:
        named = list_some(f"{folder} ({history.aside[folder].reason})" for folder in folders)
        warn(
            f"{latest} is now the latest checkpoint of {history.url}. These are set aside, and stay until "
            f"`shardfmt prune --set-aside` deletes them: {named}"
        )


def add_tidying(plan: PrunePlan, history: History, store: Store, old_leftovers: Collection[str]) -> None:
    """Add the writer's chores to the prune that follows its commit.

    Args:
        old_leftovers: What `leftovers` gave when the save began. What outlasts a save is no live process's.
    """
    folder = history.live[-1]
    latest = history.steps[folder]
    # A save that comes later in the order of commits, but not in steps, would be refused.
    later = [
        save_id
        for save_id, marker in history.unfinished().items()
        if marker.commit >= latest.commit and history.step(marker.folder) <= latest.step
    ]
    plan.deletions += within_the_run(store, remains(history, later))
    plan.chores.append(point_to(folder))
    spent = _stale_aside_records(history) + sorted(leftovers(history).intersection(old_leftovers))
    plan.chores += [RecordWrite(path, None) for path in spent]
    plan.update_index = True
    being_deleted = {link.save_id for link in history.being_deleted()}
    plan.ended_saves = sorted(history.markers.keys() - history.unfinished().keys() - being_deleted)


def point_to(folder: str) -> RecordWrite:
    """Update the file that names the latest checkpoint for shell scripts."""
    return RecordWrite(names.POINTER, f"{folder}\n")


def leftovers(history: History) -> set[str]:
    """The paths of drafts, and of leases without a marker."""
    orphans = set(history.contents.leases) - history.contents.markers.keys()
    return {*history.contents.drafts, *map(names.lease_path, orphans)}


def _stale_aside_records(history: History) -> list[str]:
    """The paths of the set-aside records whose checkpoint is gone."""
    contents = history.contents
    folders = {*contents.steps, *contents.bare, *contents.unreachable}
    in_use = (history.recorded.keys() & folders) | history.aside.keys()
    return [names.record_path(names.SET_ASIDE, folder) for folder in sorted(contents.aside.keys() - in_use)]
