"""Loads one step of a run on all ranks, and tells damage from pruning and from a slow file system."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from shardfmt.engine.read.headers import read_manifest
from shardfmt.errors import (
    CheckpointError,
    DamagedError,
    MismatchError,
    NotFoundError,
    StorageError,
    list_some,
    warn,
)
from shardfmt.format.optimizers import GROUPS
from shardfmt.manager.handle import RunHandle
from shardfmt.manager.listing import find, scope_to_find
from shardfmt.runs.disk import broken_link_error, broken_link_within
from shardfmt.runs.files import is_whole
from shardfmt.runs.history import History
from shardfmt.runs.names import LATEST
from shardfmt.runs.readers import MAX_ATTEMPTS, pruned_too_fast, why_gone
from shardfmt.storage.visibility import wait_until_visible
from shardfmt.training.session import wait_for_saves

if TYPE_CHECKING:
    from shardfmt.training.load.findings import LoadReport


class Candidate(NamedTuple):
    """A checkpoint that rank 0 has chosen for all ranks to load."""

    folder: str
    step: int
    save_id: str
    commit: int
    damage: str
    """What is wrong with its manifest, if anything is."""
    is_set_aside: bool
    thinned: bool

    @classmethod
    def of(cls, history: History, folder: str) -> Candidate:
        info = history.steps[folder]
        commit = info.commit if history.owns(folder) else 0
        return cls(
            folder, info.step, info.save_id, commit, info.damage, folder in history.aside, info.thinned
        )


class Diagnosis(NamedTuple):
    """What rank 0 finds after a load has failed."""

    why_gone: str | None
    is_whole: bool


class StepLoader:
    """The attempts of one restore, and what those that failed may have left in the state.

    Args:
        load: Loads a step folder into the state. It raises on all ranks or on none.
    """

    def __init__(self, handle: RunHandle, load: Callable[[str], LoadReport]) -> None:
        self._handle = handle
        self._load = load
        self._abandoned: list[str] = []
        self._pruned: Candidate | None = None
        self._why_pruned = ""

    def load(self, candidate: Candidate) -> LoadReport | None:
        """Load a checkpoint. Returns None if it was pruned meanwhile, and raises if it is damaged."""
        try:
            report = self._load(candidate.folder)
        except MismatchError as error:
            if candidate.thinned:
                advice = (
                    "has lost its optimizer state to keep_optimizer; leave the optimizer out of the state"
                )
                raise MismatchError(f"{error}\n  - step {candidate.step} {advice}") from error
            if self._diagnose(candidate).why_gone:  # it may have been thinned since it was chosen
                return None
            raise
        except (DamagedError, NotFoundError) as error:
            self._abandoned.append(candidate.folder)
            diagnosis = self._diagnose(candidate, error)
            if diagnosis.why_gone:
                return None
            if not diagnosis.is_whole:
                raise
            report = self._load(candidate.folder)
        lacks_optimizer = any(GROUPS in name for name in report.missing)  # which `allow_missing` lets pass
        if lacks_optimizer and not candidate.thinned and self._diagnose(candidate).why_gone:
            self._abandoned.append(candidate.folder)
            return None
        return report

    def gone(self) -> NotFoundError:
        """The error for the checkpoint that `load` has last found gone."""
        return NotFoundError(self._why_pruned)

    def check_is_newer(self, latest: Candidate | None) -> None:
        """After the latest checkpoint has gone, only its successor will do. Anything else is a fallback."""
        if self._pruned is not None and (latest is None or latest.commit <= self._pruned.commit):
            raise self.gone()

    def leftovers(self, report: LoadReport) -> list[str]:
        """The names that the last load left alone, and that an abandoned one may have written to."""
        if not self._abandoned:
            return []
        never_read = set.intersection(*map(self._omitted_from, self._abandoned))
        frozen = [name for name in report.frozen if name not in never_read]
        return [*report.missing, *frozen, *report.resized, *report.kept, *report.defaults]

    def warn_of_leftovers(self, report: LoadReport) -> None:
        if leftovers := self.leftovers(report):
            warn(
                f"{report.path} lacks {list_some(leftovers)}, which may now hold what was read from "
                f"{list_some(self._abandoned)} before that was pruned"
            )

    def _omitted_from(self, folder: str) -> set[str]:
        try:
            return set(read_manifest(self._handle.folder.store.child(folder)).omitted)
        except CheckpointError:
            return set()

    def _diagnose(self, candidate: Candidate, error: CheckpointError | None = None) -> Diagnosis:
        """Have rank 0 look at a checkpoint that did not load as expected, and note if it is gone.

        A file that rank 0 sees and another rank does not is a network file system's lag, not damage.
        """
        run = self._handle.folder
        place = run.store.child(candidate.folder)

        def look() -> Diagnosis:
            if link := broken_link_within(run.store, candidate.folder):
                raise broken_link_error(run.store.url(link))
            may_lag = team.size > 1 and not run.node_local and not place.remote
            whole = may_lag and isinstance(error, DamagedError) and is_whole(place)
            return Diagnosis(why_gone(place, candidate.save_id, candidate.thinned), whole)

        with self._handle.meet("resume") as keepers:
            team = keepers.team
            diagnosis = team.from_leader(Diagnosis, look)
            met_the_fault = error is not None and error.__cause__ is not None  # others only heard of it
            lags = diagnosis.is_whole and not diagnosis.why_gone and met_the_fault
            if lags and not wait_until_visible(partial(is_whole, place), team.timeout):
                raise StorageError(f"this rank cannot see all files of {place.url()}, which rank 0 sees")
        if diagnosis.why_gone:
            self._pruned, self._why_pruned = candidate, diagnosis.why_gone
        return diagnosis


def choose(handle: RunHandle, which: int | str) -> Candidate:
    """The checkpoint that `which` names. Rank 0 chooses, and tells the rest."""

    def look_up(history: History) -> Candidate:
        return Candidate.of(history, find(history, which, handle.retention))

    wait_for_saves(handle.group)
    return handle.look_up("restore", f"restore {which!r}", Candidate, scope_to_find(which), look_up)


def restore(
    handle: RunHandle, which: int | str, load: Callable[[str], LoadReport]
) -> tuple[Candidate, LoadReport]:
    """Load the checkpoint that `which` names. Only a latest that is pruned gives way, to its successor."""
    loader = StepLoader(handle, load)
    for _ in range(MAX_ATTEMPTS):
        candidate = choose(handle, which)
        loader.check_is_newer(candidate)
        report = loader.load(candidate)
        if report is not None:
            loader.warn_of_leftovers(report)
            return candidate, report
        if which != LATEST:
            raise loader.gone()
    raise pruned_too_fast(handle.folder.store.url())
