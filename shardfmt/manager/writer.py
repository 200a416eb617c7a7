"""Keeps a manager that another has taken over from out of the run, such as that of a preempted job.

Two things do that. A manager refuses to save once it finds a commit that it knows nothing of. And since a
save can stall between that check and its commit, a manager's first save skips far ahead in the order of
commits, so that whatever an earlier manager still commits comes before it, and sets nothing aside.
"""

from dataclasses import dataclass

from shardfmt.engine.write.commit import new_save_id
from shardfmt.errors import ExistsError
from shardfmt.runs.history import History
from shardfmt.runs.records import Marker, RunRecord, StepInfo

_TAKEOVER_GAP = 1_000_000  # more saves than an earlier manager can make while it has not noticed
_SPARE_ORIGINS = 64  # earlier origins that are remembered although no checkpoint has them any more


@dataclass(frozen=True)
class Sighting:
    """What a manager saw of a run when it restored from it, or else when it first saved."""

    commit: int
    writers: frozenset[str]
    unfinished: frozenset[str]

    @classmethod
    def of(cls, history: History) -> "Sighting":
        steps = [info for folder, info in history.steps.items() if history.owns(folder)]
        writers = {info.writer for info in steps} | {marker.writer for marker in history.markers.values()}
        commit = max((info.commit for info in steps), default=0)
        return cls(commit, frozenset(writers), frozenset(history.unfinished()))


class RunWriter:
    """One manager's saves since it last restored. Only rank 0's is used."""

    def __init__(self, sighting: Sighting | None = None) -> None:
        self.id = new_save_id()
        self._sighting = sighting
        self._last_commit = 0
        self._seen_unfinished = sighting.unfinished if sighting else frozenset()

    def begin(self, history: History, step: int) -> None:
        """Start a save, or raise if this writer is stale. One that has never looked is a new job."""
        if self._sighting is None:
            history.check_reachable()
            self._sighting = Sighting.of(history)
        self.check(history, step)

    def check(self, history: History, step: int) -> None:
        """Raise if another writer has committed since this one last saved or restored."""
        last, seen = history.last_commit(), self._sighting
        if last is None or last.writer == self.id or seen is None:
            return
        if last.writer in seen.writers:
            if last.commit <= max(seen.commit, self._last_commit):
                return
            # A preempted job's last save may land after its successor has resumed. The successor goes on,
            # as long as it sets nothing aside that it has not seen. Release 1.0 does not name its writers.
            if last.writer and not self._last_commit and last.step < step:
                return
        raise overtaken(history.url, step, last.step)

    def next_commit(self, history: History) -> int:
        """The place of this writer's next save in the order of commits."""
        # A fork's checkpoints count too, since release 1.0 takes them for the run's own.
        steps = [info for info in history.steps.values() if info.run_id == history.run_id]
        saves: list[StepInfo | Marker] = [*steps, *history.markers.values()]
        if self._last_commit or any(info.writer == self.id for info in steps):
            # It must not get ahead of a later writer whose first save is in progress.
            markers = [
                marker
                for save_id, marker in history.markers.items()
                if marker.writer in (self.id, "") or history.is_revoked(save_id)
            ]
            commits = [info.commit for info in steps] + [marker.commit for marker in markers]
            return max([self._last_commit, *commits]) + 1
        if not saves:
            return 1
        newest = max(saves, key=lambda save: save.commit)
        if newest.writer in (self.id, ""):  # a gap would not stop release 1.0, which follows the highest
            return newest.commit + 1
        return newest.commit + _TAKEOVER_GAP

    def committed(self, commit: int) -> None:
        self._last_commit = commit

    def dead_saves(self, history: History, step: int, commit: int) -> list[str]:
        """The unfinished saves to clear before this one is written, since the disk may have no room for both.

        A save that turns out to be alive loses its lease, and fails.
        """
        unfinished = history.unfinished()
        newest = max((marker.commit for marker in unfinished.values()), default=0)
        dead = []
        for save_id, marker in unfinished.items():
            is_old = marker.writer == self.id or save_id in self._seen_unfinished or marker.commit < newest
            is_replaced = marker.commit < commit and history.step(marker.folder) <= step
            if is_old or is_replaced:
                dead.append(save_id)
        self._seen_unfinished = frozenset(unfinished)
        return dead


def overtaken(url: str, step: int, other_step: int) -> ExistsError:
    return ExistsError(
        f"step {step} is not saved: another writer has committed step {other_step} to {url} since this "
        "manager last saved or restored. If this job has been replaced, stop it. To take the run over, "
        "restore from it first"
    )


def run_record(history: History, origin: str) -> RunRecord:
    """The record that a run must have before it is saved to at `origin`."""
    record = history.contents.record
    if record is not None and record.origin == origin:
        return record
    # The folder is new, or was moved or copied. What its old place saves from now on belongs to a fork.
    earlier = dict(record.earlier_origins) if record else {}
    own = [info for folder, info in history.steps.items() if history.owns(folder)]
    if record is not None and record.origin:
        saves: list[StepInfo | Marker] = [*own, *history.markers.values()]
        earlier[record.origin] = max((save.commit for save in saves), default=0)
    for info in own:
        earlier[info.origin] = max(info.commit, earlier.get(info.origin, 0))
    needed = {info.origin for info in own}.union(sorted(earlier, key=earlier.__getitem__)[-_SPARE_ORIGINS:])
    earlier = {key: commit for key, commit in earlier.items() if key in needed and key not in ("", origin)}
    return RunRecord(history.run_id or new_save_id(), origin, earlier)
