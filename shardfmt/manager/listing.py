"""A run's checkpoints as callers see and name them."""

import re
from dataclasses import dataclass

from shardfmt.errors import DamagedError, NotFoundError, some
from shardfmt.format.run import BEST, DAMAGED, LATEST, TAGS, Stamp, record_path
from shardfmt.format.run_history import History
from shardfmt.format.strict_json import brief, damaged
from shardfmt.manager.arguments import whole_number
from shardfmt.manager.retention import Retention

UNFINISHED, FOREIGN = "unfinished", "foreign"


@dataclass(frozen=True)
class RunEntry:
    """A checkpoint of a run, or a step folder that holds none."""

    step: int
    path: str
    status: str
    """`committed`; `superseded` or `damaged`, which are set aside; `unfinished`; or `foreign`."""
    detail: str
    metrics: dict[str, float]
    tags: list[str]
    time: str
    """When its save began, in UTC. Nothing depends on it."""
    nbytes: int


def describe(history: History, folder: str, status: str = "") -> RunEntry:
    """The checkpoint in `folder`, or with a `status`, whatever else is there."""
    path = f"{history.url.rstrip('/')}/{folder}"
    if status:
        return RunEntry(history.step(folder), path, status, "", {}, [], "", 0)
    stamp, aside = history.stamps[folder], history.aside.get(folder)
    detail = aside.detail if aside else "" if history.owns(folder) else "copied in, so never pruned"
    tags = [name for name, target in history.tags().items() if target == folder]
    metrics = dict(stamp.metrics)
    return RunEntry(stamp.step, path, history.status(folder), detail, metrics, tags, stamp.time, stamp.nbytes)


def entries(history: History) -> list[RunEntry]:
    ours = {marker.folder for marker in history.unfinished().values()}
    foreign = history.foreign()
    ours.update(folder for folder in history.contents.bare if folder not in foreign)
    found = [
        *((folder, "") for folder in history.stamps),
        *((folder, UNFINISHED) for folder in ours),
        *((folder, FOREIGN) for folder in foreign),
    ]
    return [describe(history, *item) for item in sorted(found, key=lambda item: history.by_step(item[0]))]


def live_stamps(history: History) -> list[Stamp]:
    return [history.stamps[folder] for folder in history.live]


def best_folders(history: History, retention: Retention) -> list[str]:
    folders = {history.step(folder): folder for folder in history.live}
    return [folders[stamp.step] for stamp in retention.best(live_stamps(history))]


def check_which(which: object) -> int | str:
    """A name may come straight from the file `latest`, with its line ending."""
    return which.strip() if isinstance(which, str) else whole_number(which, "a step")


def find(history: History, which: int | str, retention: Retention) -> str:
    """The folder of a step, of `latest` or `best`, of a tag, or of that name. It never gives another."""
    if isinstance(which, int):
        return _find_step(history, which)
    if which == LATEST:
        return history.latest()
    if which == BEST:
        return find_best(history, retention)[0]
    if folder := which if which in history.stamps else history.tagged(which):
        return folder
    if history.contents.tags.get(which, ()) is None:
        raise damaged(f"{history.url}/{record_path(TAGS, which)}", "the tag cannot be read")
    if re.fullmatch(r"[0-9]{1,16}", which):  # a step from a command line
        return _find_step(history, int(which))
    raise NotFoundError(
        f"the run {history.url} has no checkpoint named {brief(which)}; give a step, "
        f"a step folder, or one of {some([LATEST, BEST, *history.tags()])}"
    )


def find_best(history: History, retention: Retention) -> list[str]:
    """A checkpoint whose scores cannot be read may have been the best, so it is not passed over unseen."""
    for folder, aside in history.aside.items():
        if aside.reason == DAMAGED and folder not in history.contents.aside:
            raise DamagedError(aside.detail)
    if folders := best_folders(history, retention):
        return folders
    raise NotFoundError(f"no checkpoint of {history.url} has a number for the metric {retention.metric!r}")


def _find_step(history: History, step: int) -> str:
    candidates = [folder for folder in history.candidates() if history.step(folder) == step]
    if candidates:
        return next((folder for folder in candidates if folder in history.live), candidates[0])
    aside = sorted(folder for folder in history.aside if history.step(folder) == step)
    steps = some(map(history.step, reversed(history.live))) or "none"
    advice = f"name its folder, {some(aside)}, to use what was set aside" if aside else f"it has {steps}"
    raise NotFoundError(f"the run {history.url} has no step {step}; {advice}")
