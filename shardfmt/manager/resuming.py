"""Automatic resume: the newest checkpoint that is not damaged."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from shardfmt.errors import DamagedError, StorageError, UsageError, itemize, list_some, warn
from shardfmt.format.manifest import MANIFEST
from shardfmt.manager.folder import RecordWrite
from shardfmt.manager.handle import RunHandle
from shardfmt.manager.pruning import mark_aside
from shardfmt.manager.restoring import Candidate, StepLoader
from shardfmt.manager.tidying import point_to
from shardfmt.runs.history import History
from shardfmt.runs.names import POINTER, SET_ASIDE, record_path
from shardfmt.runs.readers import MAX_ATTEMPTS, pruned_too_fast
from shardfmt.runs.records import DAMAGED, SUPERSEDED, Aside
from shardfmt.runs.scan import LATEST_ONLY
from shardfmt.storage import Store
from shardfmt.training.session import wait_for_saves

if TYPE_CHECKING:
    from shardfmt.training.load.findings import LoadReport

_MAX_DETAIL = 2000  # characters of an error that are recorded; one that names many files can be far longer

_log = logging.getLogger(__name__)


class PassedOver(NamedTuple):
    """A step folder that a resume does not try, and says so if it lies ahead of the step that loads."""

    folder: str
    step: int
    why: str


class Survey(NamedTuple):
    """What rank 0 tells the others of the run."""

    candidates: list[Candidate]
    has_more: bool
    """Whether the run has other checkpoints than these."""
    broken_link: str
    """If not empty, the error to raise in place of falling back past the candidates."""
    passed_over: list[PassedOver]
    traces: list[str]
    """Files that suggest that a run with no checkpoint is not a fresh one."""
    thinned: str = ""
    """What to say of the checkpoints that hold only weights, if no whole one loads."""


def resume(handle: RunHandle, load: Callable[[str], LoadReport]) -> tuple[Candidate, LoadReport] | None:
    """Load the newest checkpoint that is not damaged. Returns None if the run has no checkpoint.

    `load` raises on all ranks or on none, so they try the same folders.
    """
    url = handle.folder.store.url()
    loader = StepLoader(handle, load)
    faults: dict[Candidate, str] = {}
    in_full = False
    wait_for_saves(handle.group)
    for _ in range(MAX_ATTEMPTS):
        scope = replace(LATEST_ONLY, use_index=not in_full)
        look = partial(_survey, handle.folder.store, None if in_full else 1)
        survey = handle.look_up("resume", "resume", Survey, scope, look)
        loader.check_is_newer(next(iter(survey.candidates), None))
        faults = {candidate: faults[candidate] for candidate in survey.candidates if candidate in faults}
        candidate, report = _load_first(loader, survey.candidates, faults)
        if candidate is not None and report is not None:
            _conclude(handle, loader, survey, candidate, report, faults)
            return candidate, report
        # It was pruned, or this is a fallback, for which the index's word on older steps is not enough.
        if candidate is not None or (survey.has_more and not in_full):
            in_full = True
        elif survey.broken_link:
            raise StorageError(survey.broken_link)
        elif faults:
            lines = [*dict.fromkeys(faults.values()), *filter(None, [survey.thinned])]
            raise DamagedError(itemize(f"{url} has checkpoints, but none of them loads", lines))
        else:
            _announce_fresh_start(url, survey.traces)
            return None
    raise pruned_too_fast(url)


def _load_first(
    loader: StepLoader, candidates: list[Candidate], faults: dict[Candidate, str]
) -> tuple[Candidate | None, LoadReport | None]:
    """The first candidate that is not damaged, and its report unless it is gone. Others enter `faults`."""
    for candidate in candidates:
        if candidate.damage:
            faults[candidate] = candidate.damage
        if candidate not in faults:
            try:
                return candidate, loader.load(candidate)
            except DamagedError as error:
                faults[candidate] = str(error)
    return None, None


def _survey(store: Store, most: int | None, history: History) -> Survey:
    history.check_reachable()
    folders, foreign = history.candidates(), history.foreign()
    if history.steps and not folders:
        raise UsageError(
            f"every checkpoint of {history.url} is set aside: {list_some(history.steps)}. Restore one by the "
            "name of its folder, or start a new run in another place"
        )
    if foreign and not folders:
        raise DamagedError(
            f"{history.url} has no checkpoint, but has step folders with no manifest: {list_some(foreign)}. "
            "If they are being copied, let that finish. To start at step 0, move them away"
        )
    if not folders:
        return Survey([], False, "", [], _traces(store, history))
    thinned = [folder for folder in folders if history.steps[folder].thinned]
    folders = [folder for folder in folders if not history.steps[folder].thinned]
    if not folders:
        raise UsageError(f"{history.url} has no checkpoint to resume from. {_only_weights(thinned)}")
    broken_link = ""
    if unreachable := history.unreachable():
        folders = [folder for folder in folders if history.by_step(folder) > history.by_step(unreachable[0])]
        broken_link = str(history.broken_link(unreachable[0]))
    chosen = [Candidate.of(history, folder) for folder in folders[:most]]
    passed_over = [PassedOver(folder, history.step(folder), "have no manifest") for folder in foreign]
    for folder in thinned:
        passed_over.append(PassedOver(folder, history.step(folder), "have lost their optimizer state"))
    for folder, aside in history.unrecorded().items():
        if aside.reason == SUPERSEDED and not history.owns(folder):
            why = "were copied in or renamed, so they count as older than the run's own saves"
            passed_over.append(PassedOver(folder, history.step(folder), why))
    ahead = [item for item in passed_over if chosen and item.step > chosen[-1].step]
    return Survey(chosen, len(chosen) < len(history.steps), broken_link, ahead, [], _only_weights(thinned))


def _only_weights(thinned: list[str]) -> str:
    if not thinned:
        return ""
    return (
        f"These have lost their optimizer state to keep_optimizer: {list_some(thinned)}. To go on with a "
        "fresh optimizer, restore the weights of one by its step, and save"
    )


def _traces(store: Store, history: History) -> list[str]:
    from shardfmt.interop.formats import RUN_POINTERS

    files, folders = store.list()
    traces = [name for name in dict.fromkeys([POINTER, *RUN_POINTERS]) if name in files]
    for folder in folders:
        with suppress(StorageError):  # it is not ours, and may be closed to us as `lost+found` is
            if folder not in history.contents.bare and store.size(f"{folder}/{MANIFEST}") is not None:
                traces.append(f"{folder}/{MANIFEST}")
    return traces


def _announce_fresh_start(url: str, traces: list[str]) -> None:
    _log.info("%s has no checkpoint, so the run starts at step 0", url)
    if traces:
        warn(
            f"STARTING AT STEP 0: {url} has no checkpoint in a folder step-N, but has {list_some(traces)}. "
            "To go on from a checkpoint that lies elsewhere, load it first, or reshard it to such a folder"
        )


def _conclude(
    handle: RunHandle,
    loader: StepLoader,
    survey: Survey,
    loaded: Candidate,
    report: LoadReport,
    faults: dict[Candidate, str],
) -> None:
    """Record what was found damaged or repaired, and warn of all that was passed over."""
    url = handle.folder.store.url()
    _log.info("resumed from step %d of %s", loaded.step, url)
    for why in dict.fromkeys(item.why for item in survey.passed_over):
        if later := [
            item.folder for item in survey.passed_over if item.why == why and item.step > loaded.step
        ]:
            warn(f"these folders of {url} {why}, and are passed over: {list_some(later)}")
    # Storage must know what was found, or retention would count a damaged checkpoint as kept.
    writes = [
        mark_aside(candidate.folder, Aside(DAMAGED, fault[:_MAX_DETAIL], candidate.save_id))
        for candidate, fault in faults.items()
    ]
    in_doubt = loaded.is_set_aside and bool(report.skipped or report.filtered or report.unused)
    if loaded.is_set_aside and not in_doubt:
        writes.append(RecordWrite(record_path(SET_ASIDE, loaded.folder), None))
    if writes and not in_doubt:
        writes.append(point_to(loaded.folder))
    if writes:
        _record(handle, writes)
    if in_doubt:
        warn(
            f"{loaded.folder} of {url} was found damaged, and stays set aside since only part of it was read"
        )
    if not faults:
        loader.warn_of_leftovers(report)
        return
    lines = list(dict.fromkeys(faults.values()))  # a damaged base gives each step on it the same fault
    if leftovers := loader.leftovers(report):
        lines.append(f"it lacks {list_some(leftovers, 200)}, which may now hold what was read from those")
    headline = f"FALLING BACK to step {loaded.step} of {url}: newer checkpoints are damaged, and set aside"
    warn(itemize(headline, lines))


def _record(handle: RunHandle, writes: list[RecordWrite]) -> None:
    tasks = [(write.path, partial(handle.folder.write, write)) for write in writes]
    with handle.meet("resume") as keepers:
        failed = keepers.run("record a fallback", dict[str, str], partial(keepers.attempt, tasks))
    if failed:
        warn(itemize("the run is resumed, but what was found could not be recorded", failed.values()))
