"""A run's checkpoints as callers see and name them."""

import re
from dataclasses import dataclass, replace

from shardfmt.errors import DamagedError, NotFoundError, list_some
from shardfmt.format.strict_json import damaged, short_repr
from shardfmt.manager.arguments import whole_number
from shardfmt.manager.retention import Retention
from shardfmt.runs.history import History
from shardfmt.runs.names import BEST, LATEST, TAGS, record_path
from shardfmt.runs.records import DAMAGED
from shardfmt.runs.scan import EVERYTHING, LATEST_ONLY, Scope
from shardfmt.runs.shared import exclusive_bytes
from shardfmt.storage import Store

# The statuses of a step folder that shows no checkpoint.
UNFINISHED = "unfinished"
FOREIGN = "foreign"
UNREACHABLE = "unreachable"


@dataclass(frozen=True)
class RunEntry:
    """A checkpoint of a run, or a step folder that holds none. `CheckpointManager.list` gives these.

    Example:
        >>> manager = sf.CheckpointManager("run")
        >>> _ = manager.save(10, {"w": torch.ones(2)}, {"loss": 0.5}, tags="warm")
        >>> [(entry.step, entry.status, entry.metrics, entry.tags) for entry in manager.list()]
        [(10, 'committed', {'loss': 0.5}, ['warm'])]
    """

    step: int
    path: str
    status: str
    """`committed`; `superseded` or `damaged` (set aside); `unfinished`, `foreign` or `unreachable`."""
    detail: str
    """Why it is set aside, or is not pruned."""
    metrics: dict[str, float]
    tags: list[str]
    time: str
    """When its save began, in UTC. Nothing depends on it."""
    nbytes: int
    """The size on storage of all files that it needs, including those that it shares with other steps."""
    logical_bytes: int = 0
    """The size of its tensors in memory."""
    exclusive_bytes: int = 0
    """The part of `nbytes` that no other checkpoint needs, which deleting it would free."""
    thinned: bool = False
    """Whether `keep_optimizer` has deleted its optimizer state."""


def describe_checkpoint(history: History, folder: str) -> RunEntry:
    info = history.steps[folder]
    tags = [name for name, target in history.tags.items() if target == folder]
    path, status, detail = _path(history, folder), history.status(folder), _detail(history, folder)
    sizes = (info.nbytes, info.logical_bytes, info.own_bytes)
    return RunEntry(
        info.step, path, status, detail, dict(info.metrics), tags, info.time, *sizes, info.thinned
    )


def describe_folder(history: History, folder: str, status: str) -> RunEntry:
    """The entry of a step folder that shows no checkpoint."""
    return RunEntry(history.step(folder), _path(history, folder), status, "", {}, [], "", 0)


def entries(run: Store, history: History) -> list[RunEntry]:
    """All that a run holds, by step."""
    foreign, unreachable = history.foreign(), history.contents.unreachable
    unfinished = set(history.contents.bare).difference(history.contents.empty)
    unfinished.update(
        mark.folder for key, mark in history.unfinished().items() if not history.is_revoked(key)
    )
    found = [
        (folder, replace(describe_checkpoint(history, folder), exclusive_bytes=nbytes))
        for folder, nbytes in exclusive_bytes(run, history).items()
    ]
    for status, folders in [
        (UNFINISHED, unfinished.difference(foreign, unreachable)),
        (FOREIGN, foreign),
        (UNREACHABLE, unreachable),
    ]:
        found += [(folder, describe_folder(history, folder, status)) for folder in folders]
    found.sort(key=lambda item: history.by_step(item[0]))
    return [entry for _, entry in found]


def check_which(which: object) -> int | str:
    """A step, or a name, which may come straight from the file `latest` with its line ending."""
    if isinstance(which, str):
        return which.strip()
    return whole_number(which, "a step")


def scope_to_find(which: int | str) -> Scope:
    """How much of a run must be read for `find`."""
    return LATEST_ONLY if which == LATEST else EVERYTHING


def find(history: History, which: int | str, retention: Retention) -> str:
    """The folder of a step, of `latest` or `best`, of a tag, or of that name. It never gives another."""
    if isinstance(which, int):
        return _find_step(history, which)
    if which == LATEST:
        return history.latest()
    if which == BEST:
        return find_best(history, retention)[0]
    if which in history.steps:
        return which
    tagged = [link.folder for link in history.contents.tags.get(which) or ()]
    for folder in [which, *tagged[:1]]:
        if folder in history.contents.unreachable:
            raise history.broken_link(folder)
    if which in history.tags:
        return history.tags[which]
    if history.contents.tags.get(which, ()) is None:
        raise damaged(f"{history.url}/{record_path(TAGS, which)}", "the tag cannot be read")
    if re.fullmatch(r"[0-9]{1,16}", which):  # a step from a command line
        return _find_step(history, int(which))
    raise NotFoundError(
        f"the run {history.url} has no checkpoint named {short_repr(which)}; give a step, "
        f"a step folder, or one of {list_some([LATEST, BEST, *history.tags])}"
    )


def best_folders(history: History, retention: Retention) -> list[str]:
    """The folders of the checkpoints that have a score, best first."""
    for folder in history.unreachable():
        raise history.broken_link(folder)
    folders = {history.step(folder): folder for folder in history.live}
    return [folders[info.step] for info in retention.best(history.live_steps())]


def find_best(history: History, retention: Retention) -> list[str]:
    """Like `best_folders`, but raises if there is none, or if unreported damage may hide the best."""
    for folder, aside in history.aside.items():
        if aside.reason == DAMAGED and folder not in history.recorded:
            raise DamagedError(aside.detail)
    if folders := best_folders(history, retention):
        return folders
    raise NotFoundError(f"no checkpoint of {history.url} has a number for the metric {retention.metric!r}")


def _find_step(history: History, step: int) -> str:
    candidates = [folder for folder in history.candidates() if history.step(folder) == step]
    for folder in candidates:
        if folder not in history.aside:
            return folder
    for folder in history.unreachable():
        if history.step(folder) == step:
            raise history.broken_link(folder)
    if candidates:
        return candidates[0]  # it was found damaged, which loading it will show
    aside = sorted(folder for folder in history.aside if history.step(folder) == step)
    if aside:
        advice = f"name its folder, {list_some(aside)}, to use what was set aside"
    else:
        advice = f"it has {list_some(map(history.step, reversed(history.live))) or 'none'}"
    raise NotFoundError(f"the run {history.url} has no step {step}; {advice}")


def _path(history: History, folder: str) -> str:
    return f"{history.url.rstrip('/')}/{folder}"


def _detail(history: History, folder: str) -> str:
    if folder in history.aside:
        return history.aside[folder].detail
    if not history.owns(folder):
        return "copied in, so never pruned"
    if history.steps[folder].too_new:
        return "from a later release, so never pruned"
    if folder in history.held():
        return "held by a reader"
    return ""
