"""One file that the ranks of a job write together, each its own range of a draft.

Some mounts cannot seek on write, and some keep only the writes of the last client to close a file. So another
rank reads each range back, and if that or the storage fails, rank 0 writes the file alone.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from shardfmt.engine.job import Job
from shardfmt.engine.output import check_file_destination, write_file
from shardfmt.errors import NotFoundError, StorageError, UsageError
from shardfmt.format.strict_json import Json
from shardfmt.storage import Buffer, Store
from shardfmt.storage.local import LocalStore, draft_name

_GRAIN = 1 << 20  # ranges start at its multiples, so that no two clients share a page, or an element


class JointFile(NamedTuple):
    header: bytes
    size: int
    between: Callable[[int, int], Iterable[Buffer]]
    """Gives the file's bytes from one offset to another."""


def write_jointly(job: Job, destination: Store, file: JointFile, overwrite: bool) -> list[str]:
    """Write the file that `destination` names, and return notices."""
    notices = []
    if job.team.size > 1 and file.size > _GRAIN:
        check_file_destination(job, destination, overwrite)
        obstacle = _try_together(job, destination, file, overwrite)
        if obstacle is None:
            return []
        notices.append(f"rank 0 wrote the file alone: {obstacle}")
    write_file(job, destination, file.size, partial(file.between, 0, file.size), overwrite)
    return notices


def _try_together(job: Job, destination: Store, file: JointFile, overwrite: bool) -> str | None:
    """None once the file is committed, or else what stood in the way."""
    store, name = destination.split()
    if not isinstance(store, LocalStore):
        return "ranks can share a file only in a folder"
    draft = _Draft(job, store, file)
    obstacle = draft.create() or draft.fill() or draft.check()

    def finish(_: list[Json]) -> None:
        if obstacle is None:
            store.rename(draft.path, name, overwrite=overwrite)
        else:
            draft.discard()  # now, since the file that rank 0 writes alone needs its room

    job.team.agree(None, finish)
    return obstacle


class _Draft:
    """Every rank takes each step, and gets the same answer: None, or what went wrong."""

    def __init__(self, job: Job, store: LocalStore, file: JointFile) -> None:
        self._job, self._store, self._file = job, store, file
        self._written = xxh3_64()
        self.path = str(job.team.agree(xxh3_64_hexdigest(file.header), self._name))

    @staticmethod
    def _name(headers: list[Json]) -> str:
        if len(set(headers)) > 1:
            raise UsageError("the ranks would write different files; give all of them the same options")
        return draft_name()

    def create(self) -> str | None:
        def allocate() -> None:
            if self._job.team.leads:
                self._job.cleanup.callback(self.discard)
                self._store.allocate(self.path, self._file.size)

        return self._step(allocate)

    def fill(self) -> str | None:
        start, stop = self._range(self._job.team.rank)

        def chunks() -> Iterator[Buffer]:
            for chunk in self._file.between(start, stop):
                self._written.update(chunk)
                yield chunk
                self._job.meter.advance(len(chunk))

        with self._job.meter.phase("write", stop - start):
            return self._step(lambda: self._store.write_at(self.path, start, chunks()))

    def check(self) -> str | None:
        ranks = self._job.team.size
        shift = ranks // 2  # the farthest rank, which is on another node if any is
        start, stop = self._range((self._job.team.rank + shift) % ranks)

        def compare(digests: list[Json]) -> str | None:
            if all(read == digests[(rank + shift) % ranks][0] for rank, (_, read) in enumerate(digests)):
                return None
            return f"in {self._store.url()}, one rank does not see what another wrote to the same file"

        with self._job.meter.phase("verify", stop - start):
            return self._step(lambda: [self._written.hexdigest(), self._digest(start, stop)], compare)

    def discard(self) -> None:
        with suppress(StorageError):
            self._store.delete(self.path)

    def _range(self, rank: int) -> tuple[int, int]:
        size, ranks = self._file.size, self._job.team.size
        grains = -(-size // _GRAIN)
        return min(grains * rank // ranks * _GRAIN, size), min(grains * (rank + 1) // ranks * _GRAIN, size)

    def _digest(self, start: int, stop: int) -> str:
        digest, buffer = xxh3_64(), memoryview(bytearray(self._job.budget.window))
        with self._store.for_many_reads() as store:
            for offset in range(start, stop, len(buffer)):
                count = store.read_into(self.path, offset, [buffer[: stop - offset]])
                digest.update(buffer[:count])
                self._job.meter.advance(count)
        return digest.hexdigest()

    def _step(
        self, work: Callable[[], Json], judge: Callable[[list[Json]], str | None] = lambda _: None
    ) -> str | None:
        try:
            message = {"result": work()}
        except (NotFoundError, StorageError) as error:
            message = {"obstacle": f"on rank {self._job.team.rank}, {error}"}

        def decide(messages: list[Json]) -> str | None:
            obstacles: list[str] = [each["obstacle"] for each in messages if "obstacle" in each]
            return obstacles[0] if obstacles else judge([each["result"] for each in messages])

        verdict: str | None = self._job.team.agree(message, decide)
        return verdict
