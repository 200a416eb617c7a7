"""One file that the ranks of a job write together, each its own range of a draft.

Some mounts cannot seek on write, and some keep only the writes of the last client to close a file. So another
rank reads each range back, and if that or the storage fails, rank 0 writes the file alone.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from shardfmt.distributed.messages import Round
from shardfmt.engine.offline.folder import check_file_destination, hash_range, write_file
from shardfmt.engine.offline.job import Job
from shardfmt.errors import NotFoundError, StorageError, UsageError
from shardfmt.integers import ceil_div
from shardfmt.storage import Buffer, Store
from shardfmt.storage.drafts import draft_name
from shardfmt.storage.local import LocalStore

_GRAIN = 1 << 20  # ranges start at its multiples, so that no two clients share a page, or an element


class JointFile(NamedTuple):
    """A file whose bytes can be made range by range."""

    header: bytes
    size: int
    between: Callable[[int, int], Iterable[Buffer]]
    """Gives the file's bytes from one offset to another."""


class _StepReport(NamedTuple):
    """How one rank fared in a step."""

    obstacle: str = ""
    written: str = ""
    """In the last step: the hash of the range that it wrote."""
    read: str = ""
    """In the last step: the hash of the range that it read back."""


_DRAFT_NAME = Round("draft_name", str, str)  # from the hash of each rank's header
_STEP = Round("shared_file_step", _StepReport, str)  # the reply is an obstacle, or empty


def write_jointly(job: Job, destination: Store, file: JointFile, overwrite: bool) -> list[str]:
    """Write the file that `destination` names, and return notices."""
    notices = []
    if job.team.size > 1 and file.size > _GRAIN:
        check_file_destination(job, destination, overwrite)
        obstacle = _try_together(job, destination, file, overwrite)
        if not obstacle:
            return []
        notices.append(f"rank 0 wrote the file alone: {obstacle}")
    write_file(job, destination, file.size, partial(file.between, 0, file.size), overwrite)
    return notices


def _try_together(job: Job, destination: Store, file: JointFile, overwrite: bool) -> str:
    """Commit the file, or else return what stood in the way."""
    store, name = destination.split()
    if not isinstance(store, LocalStore):
        return "ranks can share a file only in a folder"
    draft = _SharedDraft(job, store, file)
    obstacle = draft.create() or draft.fill() or draft.check()

    def finish() -> None:
        if obstacle:
            draft.discard()  # now, since the file that rank 0 writes alone needs its room
        else:
            store.rename(draft.path, name, overwrite=overwrite)

    job.team.on_leader(finish)
    return obstacle


class _SharedDraft:
    """The file under a temporary name. Every rank takes each step, and gets the same obstacle, or none."""

    def __init__(self, job: Job, store: LocalStore, file: JointFile) -> None:
        self._job = job
        self._store = store
        self._file = file
        self._written = xxh3_64()
        self.path = job.team.agree(_DRAFT_NAME, xxh3_64_hexdigest(file.header), self._choose_name)

    @staticmethod
    def _choose_name(headers: list[str]) -> str:
        if len(set(headers)) > 1:
            raise UsageError("the ranks would write different files; give all of them the same options")
        return draft_name()

    def create(self) -> str:
        def allocate() -> _StepReport:
            if self._job.team.leads:
                self._job.cleanup.callback(self.discard)
                self._store.allocate(self.path, self._file.size)
            return _StepReport()

        return self._step(allocate)

    def fill(self) -> str:
        start, stop = self._range(self._job.team.rank)

        def chunks() -> Iterator[Buffer]:
            for chunk in self._file.between(start, stop):
                self._written.update(chunk)
                yield chunk
                self._job.meter.advance(len(chunk))

        def write() -> _StepReport:
            self._store.write_at(self.path, start, chunks())
            return _StepReport()

        with self._job.meter.phase("write", stop - start):
            return self._step(write)

    def check(self) -> str:
        start, stop = self._range(self._partner(self._job.team.rank))

        def read_back() -> _StepReport:
            return _StepReport(
                written=self._written.hexdigest(),
                read=hash_range(self._job, self._store, self.path, start, stop),
            )

        with self._job.meter.phase("verify", stop - start):
            return self._step(read_back)

    def _partner(self, rank: int) -> int:
        """The rank whose range `rank` reads back: the farthest one, which is on another node if any is."""
        ranks = self._job.team.size
        return (rank + ranks // 2) % ranks

    def discard(self) -> None:
        with suppress(StorageError):
            self._store.delete(self.path)

    def _range(self, rank: int) -> tuple[int, int]:
        """The bytes that `rank` writes."""
        size, ranks = self._file.size, self._job.team.size
        grains = ceil_div(size, _GRAIN)
        first, last = grains * rank // ranks, grains * (rank + 1) // ranks
        return min(first * _GRAIN, size), min(last * _GRAIN, size)

    def _step(self, work: Callable[[], _StepReport]) -> str:
        try:
            report = work()
        except (NotFoundError, StorageError) as error:
            report = _StepReport(obstacle=f"on rank {self._job.team.rank}, {error}")
        return self._job.team.agree(_STEP, report, self._first_obstacle)

    def _first_obstacle(self, reports: list[_StepReport]) -> str:
        for report in reports:
            if report.obstacle:
                return report.obstacle
        for rank, report in enumerate(reports):
            if report.read != reports[self._partner(rank)].written:
                return f"in {self._store.url()}, one rank does not see what another wrote to the same file"
        return ""
