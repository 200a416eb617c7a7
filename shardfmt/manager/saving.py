"""One save into a run: where it goes, and what follows its commit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from shardfmt.engine.commit import new_save_id
from shardfmt.engine.saving import Destination
from shardfmt.engine.team import Team
from shardfmt.errors import some, warn
from shardfmt.format import run
from shardfmt.format.run import Link, Marker, Stamp, record_path
from shardfmt.format.run_history import History, superseded_by
from shardfmt.format.strict_json import Json
from shardfmt.manager.folder import Keepers, RunFolder, Write
from shardfmt.manager.listing import live_stamps
from shardfmt.manager.pruning import DeleteHook, Plan, carry_out, plan_prune, unrecorded
from shardfmt.manager.retention import Retention


@dataclass
class StepSave:
    """The `Target` of a save. In the async mode both its methods run in the background, in order."""

    folder: RunFolder
    retention: Retention
    step: int
    after: Callable[[Team, str], None]
    """Called last, on every rank, with the name of the step folder."""
    metrics: dict[str, float] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    required: bool = False
    """Whether it is written however poor its score."""
    hook: DeleteHook | None = None
    keeps_aside: bool = True

    def prepare(self, team: Team) -> Destination | None:
        self._keepers = Keepers(self.folder, team)
        request = f"save step {self.step}" + (f" as {some(self.tags)}" if self.tags else "")
        chosen = self._keepers.decide(request, self._choose)
        if chosen is None:
            return None
        name, save_id, record, writes = chosen
        self._keepers.write(writes)  # the first round of the save ends only when every keeper has done so
        store = self.folder.store.child(name)
        return Destination(store, node_local=self.folder.node_local, run=record, save_id=save_id)

    def committed(self, team: Team, destination: Destination) -> None:
        """The checkpoint is safe, so a failure to tidy up is only a warning."""
        name = destination.store.split()[1]
        plan = self._keepers.decide(
            "prune",
            lambda history: self._tidy(history, name),
            lambda fault: Plan(problems=[f"the run is left for the next prune: {fault}"]),
        )
        problems = carry_out(self._keepers, plan, self.hook).problems
        for problem in problems if team.leads else ():
            warn(f"step {self.step} is saved, but {problem}")
        self.after(team, name)

    def _choose(self, history: History) -> Json:
        metric, time = self.retention.metric, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        if metric is not None and metric not in self.metrics:
            warn(f"step {self.step} has no metric {metric!r}, so it cannot be the best")
        run_id, name = history.run_id or new_save_id(), history.free_folder(self.step)
        stamp = Stamp(self.step, new_save_id(), run_id, history.next_commit(), self.metrics, time)
        if not (self.required or self.tags) and self.retention.skips(live_stamps(history), stamp):
            return None
        marker = run.encode_marker(Marker(run_id, name, stamp.commit))
        writes = [] if history.contents.run_id else [Write.of(run.RUN_FILE, run.encode_run(run_id))]
        writes.append(Write.of(record_path(run.UNFINISHED, stamp.save_id), marker))
        for tag in self.tags:  # it leads to its old checkpoint until this one is committed
            links = [Link(name, stamp.save_id), *_settled(history, tag)]
            writes.append(Write.of(record_path(run.TAGS, tag), run.encode_tag(links)))
        return name, stamp.save_id, run.encode_stamp(stamp, name), writes

    def _tidy(self, history: History, name: str) -> Plan:
        if history.live[-1:] != [name]:
            return Plan(problems=[f"nothing is pruned, since {history.url} does not show it as the latest"])
        # Where a manifest cannot be read, only its step tells that this save has taken its place.
        for folder, aside in history.aside.items():
            if aside.reason == run.DAMAGED and history.step(folder) >= self.step:
                history.aside[folder] = superseded_by(name)
        fresh = {f: a for f, a in unrecorded(history).items() if f not in history.contents.aside}
        plan = plan_prune(history, self.folder.store, self.retention, set_aside=not self.keeps_aside)
        if fresh and self.keeps_aside:
            named = some(f"{f} ({fresh[f].reason})" for f in sorted(fresh, key=history.by_step))
            warn(
                f"{name} is now the latest checkpoint of {history.url}. These are set aside, and stay until "
                f"`shardfmt prune --set-aside` deletes them: {named}"
            )
        return plan._replace(chores=[point_to(name), *_chores(history, plan)])


def tag_writes(tags: list[str], folder: str, history: History) -> list[Write]:
    """Gives tags to a checkpoint that is committed."""
    record = run.encode_tag([Link(folder, history.stamps[folder].save_id)])
    return [Write.of(record_path(run.TAGS, tag), record) for tag in tags]


def point_to(folder: str) -> Write:
    return Write(run.POINTER, f"{folder}\n")


def _chores(history: History, plan: Plan) -> Iterator[Write]:
    """What only the run's one writer may do, since a save in progress would make each of them wrong."""
    for tag, links in history.contents.tags.items():
        if links is not None and (settled := _settled(history, tag)) != links:
            yield Write(record_path(run.TAGS, tag), run.encode_tag(settled).decode() if settled else None)
    needed = {*history.unfinished(), *(item.save_id for item in plan.doomed)}
    for save_id in history.markers.keys() - needed:
        yield Write(record_path(run.UNFINISHED, save_id), None)
    for folder in history.contents.aside.keys() - {*history.stamps, *history.contents.bare}:
        yield Write(record_path(run.SET_ASIDE, folder), None)
    yield from (Write(path, None) for path in history.contents.drafts)


def _settled(history: History, tag: str) -> list[Link]:
    """A tag's link, without those to saves that failed or that it has moved on from."""
    links = [
        link for link in history.contents.tags.get(tag) or () if link.save_id not in history.unfinished()
    ]
    return ([link for link in links if link.folder == history.tagged(tag)] or links)[:1]
