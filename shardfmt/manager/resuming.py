"""Automatic resume: the newest checkpoint that is not damaged."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from shardfmt.engine.commit import VISIBILITY_SECONDS
from shardfmt.engine.run import absent_files
from shardfmt.errors import DamagedError, NotFoundError, StorageError, UsageError, itemize, some, warn
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.run import DAMAGED, POINTER, SET_ASIDE, SUPERSEDED, Aside, record_path
from shardfmt.format.run_history import History
from shardfmt.format.strict_json import Json
from shardfmt.manager.folder import Write
from shardfmt.manager.pruning import mark_aside, unrecorded
from shardfmt.manager.saving import point_to
from shardfmt.manager.timeline import Timeline
from shardfmt.storage import Store

if TYPE_CHECKING:
    from shardfmt.training.load import LoadReport

Load = Callable[[str, int], "LoadReport"]

_MAX_DETAIL = 2000  # characters of an error that are recorded; one that names many files can be far longer
_POINTERS = (POINTER, "latest.txt")  # ours, which DeepSpeed has too, and nanotron's


def resume(timeline: Timeline, load: Load) -> int | None:
    """The step that `load` took from a step folder, or None if the run has no checkpoint.

    `load` raises `DamagedError` on all ranks or on none, so they try the same folders.
    """
    url = timeline.folder.store.url()
    with timeline.meet("resume") as keepers:
        candidates, passed_over, traces = keepers.decide("resume", partial(_survey, timeline.folder.store))
    faults: dict[str, str] = {}
    for folder, step, damage, recorded in candidates:
        try:
            if damage:
                raise DamagedError(damage)
            report = _load_once_visible(timeline, load, folder, step)
        except DamagedError as error:
            faults[folder] = str(error)
            continue
        for why, folders in passed_over.items():
            if later := [name for name, its_step in folders if its_step > step]:
                warn(f"these folders of {url} {why}, and are passed over: {some(later)}")
        in_doubt = recorded and bool(report.skipped or report.filtered or report.unused)
        if faults or (recorded and not in_doubt):
            _record(timeline, None if in_doubt else folder, faults)
        if in_doubt:
            warn(f"{folder} of {url} was found damaged, and stays set aside since only part of it was read")
        if faults:
            headline = f"FALLING BACK to step {step} of {url}: newer checkpoints are damaged, and set aside"
            left = f"it lacks {some(report.missing)}, which may now hold what was read from those"
            warn(itemize(headline, [*faults.values(), *[left] * bool(report.missing)]))
        return int(step)
    if faults:
        raise DamagedError(itemize(f"{url} has checkpoints, but none of them loads", faults.values()))
    if traces:
        warn(
            f"STARTING AT STEP 0: {url} has no checkpoint in a folder step-N, but has {some(traces)}. To go "
            "on from a checkpoint that lies elsewhere, load it first, or reshard it to such a folder"
        )
    return None


def _survey(store: Store, history: History) -> Json:
    folders, foreign = history.candidates(), history.foreign()
    if history.stamps and not folders:
        raise UsageError(
            f"every checkpoint of {history.url} is set aside: {some(history.stamps)}. Restore one by the "
            "name of its folder, or start a new run in another place"
        )
    if foreign and not folders:
        raise DamagedError(
            f"{history.url} has no checkpoint, but has step folders with no manifest: {some(foreign)}. If "
            "they are being copied, let that finish. To start at step 0, move them away"
        )
    outranked = [f for f, a in unrecorded(history).items() if a.reason == SUPERSEDED and not history.owns(f)]
    passed_over = {
        "have no manifest": foreign,
        "were copied in or renamed, so they count as older than the run's own saves": outranked,
    }
    return (
        [(f, history.step(f), history.stamps[f].damage, f in history.aside) for f in folders],
        {why: [(name, history.step(name)) for name in names] for why, names in passed_over.items()},
        [] if folders else _traces(store, history),
    )


def _traces(store: Store, history: History) -> list[str]:
    """What suggests that a run with no checkpoint is not a fresh one."""
    files, folders = store.list()
    manifests = [f"{name}/{MANIFEST}" for name in folders if name not in history.contents.bare]
    return [name for name in _POINTERS if name in files] + [p for p in manifests if store.size(p) is not None]


def _load_once_visible(timeline: Timeline, load: Load, folder: str, step: int) -> LoadReport:
    """A file that rank 0 sees and another rank does not is the network file system's delay, not damage."""
    place = timeline.folder.store.child(folder)
    try:
        return load(folder, step)
    except DamagedError as error:
        with timeline.meet("resume") as keepers:
            team = keepers.team
            may_lag = team.size > 1 and not timeline.folder.node_local and not place.remote
            again = may_lag and team.agree(None, lambda _: _is_whole(place))
            if again and error.__cause__ is not None:  # only a rank that met the fault itself has a cause
                _await_whole(place, min(VISIBILITY_SECONDS, team.timeout / 2))
        if not again:
            raise
    return load(folder, step)


def _is_whole(place: Store) -> bool:
    try:
        return not absent_files(place)
    except (NotFoundError, DamagedError):
        return False


def _await_whole(place: Store, patience: float) -> None:
    deadline = time.monotonic() + patience
    while not _is_whole(place):
        if time.monotonic() > deadline:
            raise StorageError(f"this rank cannot see all files of {place.url()}, which rank 0 sees")
        time.sleep(0.1)


def _record(timeline: Timeline, sound: str | None, faults: dict[str, str]) -> None:
    """Storage must know what was found, or retention would count a damaged checkpoint as kept."""
    writes = [mark_aside(folder, Aside(DAMAGED, fault[:_MAX_DETAIL])) for folder, fault in faults.items()]
    if sound is not None:
        writes += [Write(record_path(SET_ASIDE, sound), None), point_to(sound)]
    with timeline.meet("resume") as keepers:
        failed = keepers.attempt((w.path, partial(keepers.folder.write, *w)) for w in writes)
    if failed:
        warn(itemize("the run is resumed, but what was found could not be recorded", failed.values()))
