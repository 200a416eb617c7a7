"""Automatic resume: the newest checkpoint that is not damaged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from shardfmt.errors import DamagedError, UsageError, itemize, some, warn
from shardfmt.format.run import DAMAGED, SET_ASIDE, Aside, record_path
from shardfmt.format.run_history import History
from shardfmt.format.strict_json import Json
from shardfmt.manager.folder import Write
from shardfmt.manager.pruning import mark_aside
from shardfmt.manager.saving import point_to
from shardfmt.manager.timeline import Timeline

if TYPE_CHECKING:
    from shardfmt.training.load import LoadReport

_MAX_DETAIL = 2000  # characters of an error that are recorded; one that names many files can be far longer


def resume(timeline: Timeline, load: Callable[[str, int], LoadReport]) -> int | None:
    """The step that `load` took from a step folder, or None if the run has no checkpoint.

    `load` raises `DamagedError` on all ranks or on none, so they try the same folders.
    """
    url = timeline.folder.store.url()
    with timeline.meet("resume") as keepers:
        candidates, foreign = keepers.decide("resume", _survey)
    faults: dict[str, str] = {}
    for folder, step, damage, recorded in candidates:
        try:
            if damage:
                raise DamagedError(damage)
            report = load(folder, step)
        except DamagedError as error:
            faults[folder] = str(error)
            continue
        _warn_of_foreign(url, [name for name, its_step in foreign if its_step > step])
        if faults or recorded:
            _record(timeline, folder, faults)
        if faults:
            headline = f"FALLING BACK to step {step} of {url}: newer checkpoints are damaged, and set aside"
            left = f"it lacks {some(report.missing)}, which may now hold what was read from those"
            warn(itemize(headline, [*faults.values(), *[left] * bool(report.missing)]))
        return int(step)
    if faults:
        raise DamagedError(itemize(f"{url} has checkpoints, but none of them loads", faults.values()))
    _warn_of_foreign(url, [name for name, _ in foreign])
    return None


def _survey(history: History) -> Json:
    folders = history.candidates()
    if history.stamps and not folders:
        raise UsageError(
            f"every checkpoint of {history.url} is set aside: {some(history.stamps)}. Restore one by the "
            "name of its folder, or start a new run in another place"
        )
    candidates = [(f, history.step(f), history.stamps[f].damage, f in history.aside) for f in folders]
    return candidates, [(folder, history.step(folder)) for folder in history.foreign()]


def _warn_of_foreign(url: str, folders: list[str]) -> None:
    if folders:
        warn(f"these folders of {url} have no manifest, and are passed over: {some(folders)}")


def _record(timeline: Timeline, loaded: str, faults: dict[str, str]) -> None:
    """Storage must know what was found, or retention would count a damaged checkpoint as kept."""
    marks = [mark_aside(folder, Aside(DAMAGED, fault[:_MAX_DETAIL])) for folder, fault in faults.items()]
    writes = [*marks, Write(record_path(SET_ASIDE, loaded), None), point_to(loaded)]
    with timeline.meet("resume") as keepers:
        failed = keepers.attempt((w.path, partial(keepers.folder.write, *w)) for w in writes)
    if failed:
        warn(itemize("the run is resumed, but what was found could not be recorded", failed.values()))
