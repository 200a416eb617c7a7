"""A run folder as the ranks of one operation see it: one folder, or one on each node."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from shardfmt.distributed.messages import Round
from shardfmt.distributed.team import Team
from shardfmt.errors import CheckpointError, MismatchError, name_ranks
from shardfmt.runs.contents import RunContents, merge_nodes
from shardfmt.runs.files import StepCache, write_record
from shardfmt.runs.history import History
from shardfmt.runs.names import KEEPER
from shardfmt.runs.scan import Scope, read_history
from shardfmt.runs.shared import Unneeded, find_unneeded
from shardfmt.storage import Store

T = TypeVar("T")

Task = tuple[str, Callable[[], object]]
"""Something that a keeper does to its folder, under the path that a failure is reported for."""

_KEEPER_BYTES = 32

_MERGE = Round("merge", list[dict[str, str]], list[dict[str, str]])


class RecordWrite(NamedTuple):
    """A small file that rank 0 tells each keeper to write, or to delete if it has no text."""

    path: str
    text: str | None

    @classmethod
    def of(cls, path: str, record: bytes) -> "RecordWrite":
        return cls(path, record.decode())


class NodeView(NamedTuple):
    """What a rank has found in its node's folder. Only keepers look."""

    contents: RunContents | None = None
    fault: str = ""


class RunFolder:
    """This process's run folder. It remembers what each manifest said, and checks that before using it."""

    def __init__(self, store: Store, node_local: bool) -> None:
        self.store = store
        self.node_local = node_local
        self._cache: StepCache = {}

    def history(self, scope: Scope) -> History:
        """What this process sees by itself."""
        return read_history(self.store, scope, self._cache)

    def unneeded_shared_files(
        self, scope: Scope, deleted: Collection[str] = (), released: Collection[str] = ()
    ) -> Unneeded:
        return find_unneeded(self.store, scope, self._cache, deleted, released)

    def write(self, write: RecordWrite) -> None:
        if write.text is None:
            self.store.delete(write.path)
        else:
            write_record(self.store, write.path, write.text.encode())


class Keepers:
    """The ranks that read and write the run's records: rank 0, or in the node-local mode one for each folder.

    Work on a run is written once, as a function that `run` calls. With a shared folder only rank 0 runs it,
    and the other methods need no message. In the node-local mode every rank runs it, and they are rounds.

    Unless `exclusive`, each rank is the keeper of its node's folder, for which nothing has to be written.
    """

    def __init__(self, folder: RunFolder, team: Team, *, exclusive: bool = True) -> None:
        self.folder = folder
        self.team = team
        self.last_seen: History | None = None
        """This keeper's own folder, as the last `decide` found it."""
        self._on_nodes = folder.node_local and team.size > 1
        self.keeps = team.leads or self._on_nodes
        """Whether this rank acts on its folder."""
        if self._on_nodes and exclusive:
            self.keeps = self._elect()

    def run(self, request: str, reply: type[T], work: Callable[[], T]) -> T:
        """Give every rank the result of `work`. All must bring the same `request`, such as "save step 5"."""

        def check(requests: list[str]) -> bool:
            if odd := [rank for rank, other in enumerate(requests) if other != request]:
                raise MismatchError(
                    f"rank 0 asks to {request}, but {name_ranks(odd)} to {requests[odd[0]]}; "
                    "every rank must make the same call"
                )
            return True

        def check_and_work(requests: list[str]) -> T:
            check(requests)
            return work()

        if not self._on_nodes:
            return self.team.agree(Round("run", str, reply), request, check_and_work)
        self.team.agree(Round("request", str, bool), request, check)
        return work()

    def decide(
        self,
        reply: type[T],
        scope: Scope,
        choose: Callable[[History], T],
        if_unreadable: Callable[[str], T] | None = None,
    ) -> T:
        """Read the run, and return what `choose` makes of it on rank 0.

        If the run cannot be read, `if_unreadable` gives the answer in place of an error.
        """
        view, self.last_seen = NodeView(), None
        if self.keeps:
            try:
                self.last_seen = self.folder.history(scope)
                view = NodeView(self.last_seen.contents)
            except CheckpointError as error:
                if if_unreadable is None:
                    raise
                view = NodeView(fault=str(error))

        def answer(views: list[NodeView]) -> T:
            faults = [view.fault for view in views if view.fault]
            if faults and if_unreadable is not None:
                return if_unreadable(faults[0])
            nodes = {rank: view.contents for rank, view in enumerate(views) if view.contents is not None}
            return choose(History(self.folder.store.url(), merge_nodes(nodes), len(nodes)))

        if self._on_nodes:
            return self.team.agree(Round("decide", NodeView, reply), view, answer)
        return answer([view]) if self.last_seen is None else choose(self.last_seen)

    def merge(self, *findings: dict[str, str]) -> list[dict[str, str]]:
        """Each of `findings`, together with that of all other keepers. None goes on before all are here."""
        if not self._on_nodes:
            return list(findings)
        return self.team.agree(_MERGE, list(findings), _merged)

    def attempt(self, tasks: Sequence[Task]) -> dict[str, str]:
        """Do the same tasks in each folder. Returns why each failed, for those that failed anywhere."""
        if not tasks:
            return {}
        (faults,) = self.merge(self.attempt_here(tasks))
        return faults

    def attempt_here(self, tasks: Iterable[Task]) -> dict[str, str]:
        """Do the tasks if this rank is a keeper. Returns why each failed, for those that did."""
        faults: dict[str, str] = {}
        for name, task in tasks if self.keeps else ():
            try:
                task()
            except CheckpointError as error:
                faults[name] = str(error)
            except Exception as error:  # a task may be the user's hook
                faults[name] = f"{type(error).__name__}: {error}"
            self.team.heartbeat()
        return faults

    def _elect(self) -> bool:
        """Ranks that share a folder find each other through it: the last to write its name there wins."""
        self.folder.write(RecordWrite(KEEPER, str(self.team.rank)))
        self.team.barrier()
        return self.folder.store.read(KEEPER, _KEEPER_BYTES) == b"%d" % self.team.rank


def _merged(by_rank: list[list[dict[str, str]]]) -> list[dict[str, str]]:
    return [dict(ChainMap(*findings)) for findings in zip(*by_rank, strict=True)]
