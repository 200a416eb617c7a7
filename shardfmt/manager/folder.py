"""A run folder as the ranks of one operation see it: one folder, or one on each node."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from shardfmt.engine.run import StampCache, read_contents, read_history
from shardfmt.engine.team import Team
from shardfmt.errors import CheckpointError, MismatchError, UsageError, name_ranks
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.run import KEEPER
from shardfmt.format.run_history import Contents, History, merge_nodes
from shardfmt.format.strict_json import Json
from shardfmt.storage import Store

_KEEPER_BYTES = 32


class Write(NamedTuple):
    """A small file that rank 0 tells each keeper to write, or to delete if it has no text."""

    path: str
    text: str | None

    @classmethod
    def of(cls, path: str, record: bytes) -> "Write":
        return cls(path, record.decode())


class RunFolder:
    def __init__(self, store: Store, node_local: bool) -> None:
        self.store, self.node_local = store, node_local
        self._cache: StampCache = {}

    def history(self) -> History:
        """What this process sees by itself."""
        self._check()
        return read_history(self.store, self._cache)

    def contents(self) -> Contents:
        self._check()
        return read_contents(self.store, self._cache)

    def write(self, path: str, text: str | None) -> None:
        if text is None:
            self.store.delete(path)
        else:
            self.store.publish(path, [text.encode()], len(text), overwrite=True)

    def _check(self) -> None:
        """Either mistake would otherwise pass for a fresh run."""
        if self.store.is_file():
            raise UsageError(f"{self.store.url()} is a file, and a run is a folder")
        if self.store.size(MANIFEST) is not None:
            raise UsageError(
                f"{self.store.url()} is one checkpoint, not a run; use load for it, or name the run's folder"
            )


class Keepers:
    """The ranks that read and write the run's records: rank 0, or in the node-local mode one per folder.

    Unless `exclusive`, each rank is the keeper of its node's folder, which needs nothing to be written.
    """

    def __init__(self, folder: RunFolder, team: Team, *, exclusive: bool = True) -> None:
        self.folder, self.team = folder, team
        self._keeps = team.leads or (folder.node_local and not exclusive)
        if folder.node_local and exclusive and team.size > 1:
            self._keeps = self._elect()

    def _elect(self) -> bool:
        """Ranks that share a folder find each other through it: the last to write its name there wins."""
        self.folder.write(KEEPER, str(self.team.rank))
        self.team.agree(None, lambda _: None)
        return self.folder.store.read(KEEPER, _KEEPER_BYTES) == b"%d" % self.team.rank

    def decide(
        self, request: str, choose: Callable[[History], Json], excuse: Callable[[str], Json] | None = None
    ) -> Json:
        """What `choose` makes of the run, on rank 0. Every rank must bring the same `request`.

        If the run cannot be read, `excuse` gives the answer in place of an error.
        """
        contents, fault = None, ""
        try:
            contents = self.folder.contents() if self._keeps else None
        except CheckpointError as error:
            if excuse is None:
                raise
            fault = str(error)

        def answer(messages: list[Json]) -> Json:
            requests, views, faults = zip(*messages, strict=True)
            if odd := [rank for rank, other in enumerate(requests) if other != request]:
                raise MismatchError(
                    f"rank 0 asks to {request}, but {name_ranks(odd)} to {requests[odd[0]]}; "
                    "every rank must make the same call"
                )
            if excuse is not None and any(faults):
                return excuse(next(filter(None, faults)))
            nodes = {rank: Contents.from_lists(view) for rank, view in enumerate(views) if view is not None}
            return choose(History(self.folder.store.url(), merge_nodes(nodes), len(nodes)))

        return self.team.agree([request, contents, fault], answer)

    def write(self, writes: Iterable[Json]) -> None:
        for path, text in writes if self._keeps else ():
            self.folder.write(path, text)
            self.team.beat()

    def attempt(self, tasks: Iterable[tuple[str, Callable[[], object]]]) -> dict[str, str]:
        """Do named tasks in each folder. Every rank learns which of them failed anywhere, and why."""
        faults: dict[str, str] = {}
        for name, task in tasks if self._keeps else ():
            try:
                task()
            except Exception as error:  # a task may be the user's hook
                own = isinstance(error, CheckpointError)
                faults[name] = str(error) if own else f"{type(error).__name__}: {error}"
            self.team.beat()
        return dict(self.team.agree(faults, lambda all_: {k: v for some in all_ for k, v in some.items()}))
