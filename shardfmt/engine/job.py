"""What the offline operations that write have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from shardfmt.engine.budget import Budget, make_budget
from shardfmt.engine.groups import Group, take_seat
from shardfmt.engine.meter import Meter, ProgressCallback
from shardfmt.engine.source import Source
from shardfmt.engine.team import DEFAULT_TIMEOUT, Team
from shardfmt.engine.threads import run_all
from shardfmt.errors import MismatchError, UsageError
from shardfmt.format.strict_json import Json
from shardfmt.storage import Location, Store, open_store

T = TypeVar("T")


@dataclass(frozen=True)
class WriteReport:
    """What `reshard`, `export` or `average` wrote."""

    path: str
    format: str
    tensors: int
    bytes_written: int
    notices: list[str]
    """What was added, changed or left behind on the way."""


@dataclass
class Job:
    """One offline operation, in one process or divided among the ranks of a group."""

    team: Team
    budget: Budget
    meter: Meter
    cleanup: ExitStack
    """Closed once no rank is working any more: the place for what removes unfinished output."""

    def same_source(self, source: Source) -> None:
        """Check that every rank opened the same checkpoint."""

        def compare(seen: list[Json]) -> None:
            if any(other != seen[0] for other in seen):
                raise MismatchError(f"the ranks opened different checkpoints for {seen[0][0]}; name one step")

        self.team.agree([source.url, source.catalogue.save_id], compare)

    def divide(
        self, phase: str, tasks: Sequence[T], size: Callable[[T], int], work: Callable[[T], Json]
    ) -> list[Json]:
        """Do each task on one rank, largest first. Rank 0 gets all results in order; others get none."""
        sizes = [size(task) for task in tasks]
        loads, mine = [0] * self.team.size, []
        for index in sorted(range(len(tasks)), key=lambda index: -sizes[index]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[index] + 1
            if rank == self.team.rank:
                mine.append(index)
        with self.meter.phase(phase, sum(sizes[index] for index in mine)):
            done = run_all(lambda index: (index, work(tasks[index])), mine, self.budget.threads)

        def gather(shares: list[Json]) -> list[Json]:
            results = dict(item for share in shares for item in share)
            return [[results[index] for index in range(len(tasks))], *[[]] * (len(shares) - 1)]

        return list(self.team.exchange(done, gather))


@contextmanager
def start_job(
    action: str,
    *,
    max_memory: int | str | None,
    places: Iterable[Location],
    progress: ProgressCallback | None,
    group: Group,
) -> Iterator[Job]:
    """`places` are all that it reads or writes. With no `group`, this process works alone."""
    budget = make_budget(max_memory, remote=any(open_store(place).remote for place in places))
    with ExitStack() as cleanup, Team(take_seat(group or "self"), action, DEFAULT_TIMEOUT) as team:
        yield Job(team, budget, Meter(progress, team.beat), cleanup)


def check_apart(source: Source, destination: Store) -> None:
    """Refuse a destination that is the source or lies around it, since no operation may change its source."""
    target = f"{destination.resolved()}/"
    files = {piece.file for tensor in source.catalogue.tensors.values() for piece in tensor.pieces[:1]}
    if any(f"{source.store.resolved()}/{file}/".startswith(target) for file in (*files, "")):
        raise UsageError(
            f"{destination.url()} holds the source, which is never changed; write somewhere else"
        )
