"""One run folder and the ranks that use it. A manager has one that is durable, and may have one in memory.

`training` is imported only where it is needed, so that listing and pruning do not pay for torch.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardfmt.engine.groups import Group, take_seat
from shardfmt.engine.team import Team
from shardfmt.format.run_history import History
from shardfmt.format.strict_json import Json
from shardfmt.layout import Mesh
from shardfmt.manager.folder import Keepers, RunFolder
from shardfmt.manager.listing import find, live_stamps
from shardfmt.manager.pruning import DeleteHook, PruneReport, carry_out, check_latest, plan_prune
from shardfmt.manager.retention import Retention

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from shardfmt.training.background import PendingSave
    from shardfmt.training.load import LoadReport
    from shardfmt.training.saving import SaveReport, Target

State = Mapping[str, Any]


@dataclass(frozen=True)
class Timeline:
    folder: RunFolder
    retention: Retention
    group: Group
    timeout: float
    mesh: Mesh | DeviceMesh | None

    @contextmanager
    def meet(self, action: str, exclusive: bool = False) -> Iterator[Keepers]:
        with Team(take_seat(self.group), action, self.timeout) as team:
            yield Keepers(self.folder, team, exclusive=exclusive)

    def save(
        self, state: State, target: Target, options: Mapping[str, Any], asynchronous: bool = False
    ) -> SaveReport | PendingSave | None:
        from shardfmt.training.background import async_save_to, save_to
        from shardfmt.training.saving import SaveOptions

        chosen = SaveOptions(group=self.group, node_local=self.folder.node_local, **self._options(options))
        return async_save_to(state, target, chosen) if asynchronous else save_to(state, target, chosen)

    def settle(self, report: bool = False) -> None:
        """Wait for the group's saves in the background. With `report`, raise if one has failed."""
        if background := sys.modules.get("shardfmt.training.background"):  # else there never was one
            (background.finish_saves if report else background.wait_for_saves)(self.group)

    def is_latest(self, name: str) -> bool:
        with self.meet("finish") as keepers:
            return bool(keepers.decide(f"finish at {name or 'a new step'}", lambda h: h.live[-1:] == [name]))

    def choose(self, which: int | str) -> tuple[str, int]:
        """The folder and the step that `which` names. Rank 0 chooses, and tells the rest."""

        def look_up(history: History) -> Json:
            name = find(history, which, self.retention)
            return name, history.step(name)

        self.settle()
        with self.meet("restore") as keepers:
            name, step = keepers.decide(f"restore {which!r}", look_up)
        return name, step

    def load(self, state: State, name: str, options: Mapping[str, Any]) -> LoadReport:
        from shardfmt.training.load import load

        return load(state, self.folder.store.child(name), group=self.group, **self._options(options))

    def _options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"timeout": self.timeout, "mesh": self.mesh, **options}

    def prune(self, hook: DeleteHook | None, dry_run: bool, set_aside: bool) -> PruneReport:
        def plan(history: History) -> Json:
            planned = plan_prune(history, self.folder.store, self.retention, set_aside)
            if planned.doomed:
                self.retention.check_scores(live_stamps(history))
                check_latest(history, self.folder.store)
            return planned

        self.settle()
        with self.meet("prune", exclusive=not dry_run) as keepers:
            request = f"prune with {dry_run=} and {set_aside=}"
            return carry_out(keepers, keepers.decide(request, plan), hook, dry_run)
