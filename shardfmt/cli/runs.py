"""The commands on run folders: `list`, `prune` and `tag`."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardfmt.cli.output import counted, print_json, print_table, say, size_text
from shardfmt.errors import NotFoundError, StorageError, UsageError, itemize

if TYPE_CHECKING:
    from shardfmt.interop.foreign_runs import ForeignStep
    from shardfmt.manager import CheckpointManager
    from shardfmt.manager.listing import RunEntry
    from shardfmt.storage import Store


def list_run(run: str, as_json: bool) -> None:
    """List the checkpoints of a run, with their metrics and tags. Other trainers' runs are listed too."""
    from shardfmt.format.names import RUN_FILE
    from shardfmt.format.versions import FORMAT
    from shardfmt.interop.foreign_runs import foreign_steps
    from shardfmt.runs.scan import is_run
    from shardfmt.storage import open_store

    store = open_store(run)
    listing = store.list()
    if RUN_FILE not in listing.files:
        # torchtitan names its steps as we do, and one of its runs can hold both formats.
        steps = foreign_steps(store)
        has_other_format = any(step.finished and step.format != FORMAT for step in steps)
        if steps and (has_other_format or not is_run(store, listing)):
            _list_foreign(store, steps, as_json)
            return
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
    if report.thinned and not as_json:
        steps = ", ".join(str(entry.step) for entry in report.thinned)
        say(f"{'would delete' if dry_run else 'deleted'} the optimizer state of these steps: {steps}")
    if report.problems:
        done = counted(len(report.deleted), "other folder")
        raise StorageError(itemize(f"{manager.root} is not fully pruned, apart from {done}", report.problems))
    if as_json:
        print_json(
            {
                "path": manager.root,
                "dry_run": dry_run,
                "deleted": list(map(_record, report.deleted)),
                "thinned": list(map(_record, report.thinned)),
                "shared_bytes": report.shared_bytes,
            }
        )
    elif report.deleted or not report.thinned:  # the size leaves out the optimizers' own files
        size = size_text(sum(entry.exclusive_bytes for entry in report.deleted) + report.shared_bytes)
        say(f"{'would delete' if dry_run else 'deleted'} {counted(len(report.deleted), 'folder')}, {size}")


def tag(run: str, name: str, which: str = "latest", delete: bool = False, as_json: bool = False) -> None:
    """Give a checkpoint a name, which keeps it from being pruned. A name that is in use moves."""
    manager = _open(run)
    if delete:
        manager.untag(name)
    else:
        manager.tag(name, _checkpoint_name(manager, which))
    tags = manager.tags()
    if as_json:
        print_json({"path": manager.root, "tags": tags})
    elif name in tags:
        say(f"{name} is step {tags[name]}")
    else:
        say(f"{manager.root} has no tag {name} now")


def _checkpoint_name(manager: "CheckpointManager", which: str) -> str:
    """The manager's name for WHICH. A shell completes a step's folder as `step-2/` or `run/step-2/`."""
    from shardfmt.storage import open_store

    if which == "best":
        raise UsageError("a run does not record which is best; find that step with `shardfmt list`")
    if "/" not in which.rstrip("/"):
        return which.rstrip("/")
    run, folder = open_store(which).split()
    if run.url() != manager.root:
        raise UsageError(f"{which} is not a step of the run {manager.root}")
    return folder


def _open(run: str, **settings: Any) -> "CheckpointManager":
    """To a manager, a place with nothing in it is a fresh run. On a command line it is a typing mistake."""
    from shardfmt.manager import CheckpointManager
    from shardfmt.runs.scan import is_run
    from shardfmt.storage import open_store

    store = open_store(run)
    manager = CheckpointManager(store, group="self", **settings)
    if not is_run(store, store.list()) and not manager.list():
        raise NotFoundError(
            f"{store.url()} is not a run folder of shardfmt; name the root of a CheckpointManager. "
            "Other trainers' runs can be listed, but not tagged or pruned"
        )
    return manager


def _list_foreign(store: "Store", steps: Sequence["ForeignStep"], as_json: bool) -> None:
    records, rows = [], []
    for step in steps:
        status = "committed" if step.finished else "unfinished"
        records.append(
            {"step": step.step, "path": store.url(step.path), "status": status, "format": step.format}
        )
        if step.latest and step.finished:
            status = "latest"
        rows.append(("" if step.step is None else step.step, step.path, status, step.format))
    if as_json:
        latest = next((step.step for step in steps if step.latest), None)
        print_json({"path": store.url(), "latest": latest, "checkpoints": records})
    else:
        print_table([("step", "folder", "status", "format"), *rows])


def _record(entry: "RunEntry") -> dict[str, Any]:
    from shardfmt.runs.records import encode_metrics

    return {**dataclasses.asdict(entry), "metrics": encode_metrics(entry.metrics)}


def _print_entries(entries: Sequence["RunEntry"], latest: int | None) -> None:
    rows = []
    for entry in entries:
        folder = entry.path.rpartition("/")[2]
        status = "latest" if (entry.status, entry.step) == ("committed", latest) else entry.status
        if entry.thinned:
            status += ",thinned"
        sizes = ["", "", ""]
        if entry.nbytes:
            sizes = list(map(size_text, (entry.logical_bytes, entry.nbytes, entry.exclusive_bytes)))
        metrics = " ".join(f"{name}={value:.6g}" for name, value in entry.metrics.items())
        rows.append((entry.step, folder, status, *sizes, entry.time, ",".join(entry.tags), metrics))
    print_table(
        [("step", "folder", "status", "logical", "stored", "exclusive", "saved", "tags", "metrics"), *rows]
    )
