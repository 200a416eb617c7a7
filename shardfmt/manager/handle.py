"""One run folder and the ranks that use it. A manager has one that is durable, and one in memory.

What needs torch is imported only where it is used, so that listing and pruning do not pay for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from shardfmt.distributed.process_groups import Group, rank_context
from shardfmt.distributed.team import Team
from shardfmt.layout import Mesh
from shardfmt.manager.deleting import carry_out, preview
from shardfmt.manager.folder import Keepers, RunFolder
from shardfmt.manager.pruning import DeleteHook, PrunePlan, PruneReport, can_rely_on_latest, plan_prune
from shardfmt.manager.retention import Retention
from shardfmt.manager.writer import RunWriter, Sighting
from shardfmt.runs.history import History
from shardfmt.runs.readers import MAX_ATTEMPTS
from shardfmt.runs.scan import EVERYTHING, Scope
from shardfmt.training.session import wait_for_saves

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from shardfmt.training.load.findings import LoadReport
    from shardfmt.training.pending import PendingSave
    from shardfmt.training.save.driver import SaveReport, SaveTarget

T = TypeVar("T")

State = Mapping[str, Any]


@dataclass
class RunHandle:
    """The calls that every rank makes on one run, with the group, the timeout and the mesh filled in."""

    folder: RunFolder
    retention: Retention
    group: Group
    timeout: float
    mesh: Mesh | DeviceMesh | None
    compress: bool = False
    writer: RunWriter = field(default_factory=RunWriter)
    _sighting: Sighting | None = None

    @contextmanager
    def meet(self, action: str, exclusive: bool = False) -> Iterator[Keepers]:
        """Begin an operation of all ranks. One that changes the run is `exclusive`."""
        with Team(rank_context(self.group), action, self.timeout) as team:
            yield Keepers(self.folder, team, exclusive=exclusive)

    def look_up(
        self, action: str, request: str, reply: type[T], scope: Scope, find: Callable[[History], T]
    ) -> T:
        """Have rank 0 find something in the run, and tell the others."""

        def find_and_remember(history: History) -> T:
            self._sighting = Sighting.of(history)
            return find(history)

        with self.meet(action) as keepers:
            return keepers.run(request, reply, lambda: keepers.decide(reply, scope, find_and_remember))

    def take_over(self) -> None:
        """After a restore: the next save may follow all that `look_up` has last seen, whoever wrote it."""
        self.writer = RunWriter(self._sighting)

    def save(
        self, state: State, target: SaveTarget, options: Mapping[str, Any], asynchronous: bool = False
    ) -> SaveReport | PendingSave | None:
        from shardfmt.training.save.background import async_save_to, save_to
        from shardfmt.training.save.driver import SaveOptions

        options = {"compress": self.compress, **self._options(options)}
        chosen = SaveOptions(group=self.group, node_local=self.folder.node_local, **options)
        if asynchronous:
            return async_save_to(state, target, chosen)
        return save_to(state, target, chosen)

    def load(self, state: State, folder: str, options: Mapping[str, Any]) -> LoadReport:
        from shardfmt.training.load.api import load

        return load(state, self.folder.store.child(folder), group=self.group, **self._options(options))

    def prune(self, hook: DeleteHook | None, dry_run: bool, set_aside: bool) -> PruneReport:
        def make_plan(history: History) -> PrunePlan:
            plan = plan_prune(history, self.folder.store, self.retention, set_aside)
            if plan.sweep != "no":
                plan.sweep = "in full"
            if not plan.deletions:
                return plan
            self.retention.check_scores(history.live_steps())
            if not can_rely_on_latest(history, self.folder.store):
                problem = f"nothing is pruned while a writer replaces the latest checkpoint of {history.url}"
                return PrunePlan(
                    problems=[f"{problem}; prune again after the next save"], is_out_of_date=True
                )
            plan.update_index = True
            return plan

        def plan_and_prune() -> PruneReport:
            for _ in range(MAX_ATTEMPTS):
                plan = keepers.decide(PrunePlan, EVERYTHING, make_plan)
                if not plan.is_out_of_date:
                    break
            if dry_run:
                return preview(self.folder, plan)
            return carry_out(keepers, plan, hook)

        wait_for_saves(self.group)
        with self.meet("prune", exclusive=not dry_run) as keepers:
            return keepers.run(f"prune with {dry_run=} and {set_aside=}", PruneReport, plan_and_prune)

    def _options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"timeout": self.timeout, "mesh": self.mesh, **options}
