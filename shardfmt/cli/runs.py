"""The commands on run folders: `list` and `prune`."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardfmt.cli.output import counted, print_json, print_table, say, size_text
from shardfmt.errors import NotFoundError, StorageError, itemize

if TYPE_CHECKING:
    from shardfmt.manager import CheckpointManager
    from shardfmt.manager.listing import RunEntry


def list_run(run: str, as_json: bool) -> None:
    """List the checkpoints of a run, with their metrics and tags."""
    manager = _open(run)
    entries = manager.list()
    latest = max((entry.step for entry in entries if entry.status == "committed"), default=None)
    if as_json:
        print_json({"path": manager.root, "latest": latest, "checkpoints": list(map(_record, entries))})
    elif entries:
        _print_entries(entries, latest)
    else:
        say(f"{manager.root} has no checkpoint yet")


def prune(run: str, set_aside: bool, dry_run: bool, as_json: bool, **policies: Any) -> None:
    """Delete the checkpoints that no --keep option keeps, and the remains of killed saves.

    The latest and tagged checkpoints always stay. With no --keep option, all do.
    """
    manager = _open(run, **policies)
    report = manager.prune(dry_run=dry_run, set_aside=set_aside)
    if report.deleted and not as_json:
        _print_entries(report.deleted, None)
    if report.problems:
        done = counted(len(report.deleted), "other folder")
        raise StorageError(itemize(f"{manager.root} is not fully pruned, apart from {done}", report.problems))
    if as_json:
        print_json({"path": manager.root, "dry_run": dry_run, "deleted": list(map(_record, report.deleted))})
    else:
        size = size_text(sum(entry.nbytes for entry in report.deleted))
        say(f"{'would delete' if dry_run else 'deleted'} {counted(len(report.deleted), 'folder')}, {size}")


def _open(run: str, **settings: Any) -> "CheckpointManager":
    """To a manager, a place with nothing in it is a fresh run. On a command line it is a slip."""
    from shardfmt.engine.run import is_run
    from shardfmt.manager import CheckpointManager
    from shardfmt.storage import open_store

    store = open_store(run)
    manager = CheckpointManager(store, group="self", **settings)
    if not is_run(store, store.list()) and not manager.list():
        raise NotFoundError(f"{store.url()} is not a run folder; name the root of a CheckpointManager")
    return manager


def _record(entry: "RunEntry") -> dict[str, Any]:
    from shardfmt.format.run import encode_metrics

    return {**dataclasses.asdict(entry), "metrics": encode_metrics(entry.metrics)}


def _print_entries(entries: Sequence["RunEntry"], latest: int | None) -> None:
    rows = [
        (
            entry.step,
            entry.path.rpartition("/")[2],
            "latest" if (entry.status, entry.step) == ("committed", latest) else entry.status,
            size_text(entry.nbytes) if entry.nbytes else "",
            entry.time,
            ",".join(entry.tags),
            " ".join(f"{name}={value:.6g}" for name, value in entry.metrics.items()),
        )
        for entry in entries
    ]
    print_table([("step", "folder", "status", "size", "saved", "tags", "metrics"), *rows])
