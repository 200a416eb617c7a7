"""The ranks, the memory budget and the progress of one offline operation."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import GenericAlias, NoneType
from typing import Any, NamedTuple, TypeVar

from shardfmt.distributed.messages import Round
from shardfmt.distributed.process_groups import Group, rank_context
from shardfmt.distributed.team import DEFAULT_TIMEOUT, Team
from shardfmt.engine.budget import Budget, make_budget
from shardfmt.engine.progress import Meter, ProgressCallback
from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import MismatchError
from shardfmt.storage import Location, open_store

Task = TypeVar("Task")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WriteReport:
    """What `reshard`, `export`, `average` or `copy` wrote.

    Example:
        >>> _ = sf.save({"model": torch.nn.Linear(4, 2), "step": 7}, "step-7")
        >>> report = sf.reshard("step-7", "dp2", dp=2)
        >>> report.format, report.tensors
        ('shardfmt', 2)
    """

    path: str
    format: str
    tensors: int
    bytes_written: int
    notices: list[str]
    """What was added, changed or left behind on the way."""


class _OpenedSource(NamedTuple):
    url: str
    save_id: str


_SAME_SOURCE = Round("same_source", _OpenedSource, NoneType)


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

        def compare(opened: list[_OpenedSource]) -> None:
            if len(set(opened)) > 1:
                raise MismatchError(
                    f"the ranks opened different checkpoints for {opened[0].url}; name one step"
                )

        self.team.agree(_SAME_SOURCE, _OpenedSource(source.url, source.catalogue.save_id), compare)

    def divide(
        self,
        phase: str,
        tasks: Sequence[Task],
        size: Callable[[Task], int],
        work: Callable[[Task], Result],
        *,
        result: type[Result] | Any = Any,
        threads: int | None = None,
    ) -> list[Result]:
        """Do each task on one of the ranks, which must all give the same `tasks`.

        `result` is the type of what `work` returns, unless that is plain JSON. Rank 0 gets all results, in
        the order of the tasks. The other ranks get an empty list. `threads` replaces the budget's number.
        """
        sizes = [size(task) for task in tasks]
        mine = self._own_tasks(sizes)
        total_bytes = sum(sizes[index] for index in mine)
        _log.debug("%s: %d of %d tasks, with %d bytes", phase, len(mine), len(tasks), total_bytes)
        with self.meter.phase(phase, total_bytes):
            results = run_all(lambda index: work(tasks[index]), mine, threads or self.budget.threads)

        def gather(shares: list[dict[int, Result]]) -> list[list[Result]]:
            by_task = {index: item for share in shares for index, item in share.items()}
            replies: list[list[Result]] = [[] for _ in shares]
            replies[0] = [by_task[index] for index in range(len(tasks))]
            return replies

        message: Any = GenericAlias(dict, (int, result))
        reply: Any = GenericAlias(list, result)
        gathered: list[Result] = self.team.exchange(
            Round(phase, message, reply), dict(zip(mine, results, strict=True)), gather
        )
        return gathered

    def _own_tasks(self, sizes: Sequence[int]) -> list[int]:
        """This rank's share. The largest task comes first, and each goes to the rank with least to do."""
        loads = [(0, rank) for rank in range(self.team.size)]
        mine = []
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + sizes[index] + 1, rank))  # an empty task is some work too
            if rank == self.team.rank:
                mine.append(index)
        return mine


@contextmanager
def start_job(
    action: str,
    *,
    max_memory: int | str | None,
    places: Iterable[Location],
    progress: ProgressCallback | None,
    group: Group,
) -> Iterator[Job]:
    """Run an operation that reads or writes `places`. With no `group`, this process works alone."""
    budget = make_budget(max_memory, remote=any(open_store(place).remote for place in places))
    with ExitStack() as cleanup, Team(rank_context(group or "self"), action, DEFAULT_TIMEOUT) as team:
        yield Job(team, budget, Meter(progress, team.heartbeat), cleanup)
