"""One save into a run: where it goes, what is cleared to make room for it, and what follows its commit."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from shardfmt.distributed.rounds import Call
from shardfmt.distributed.team import Team
from shardfmt.engine.write.commit import new_save_id
from shardfmt.engine.write.incremental import Incremental
from shardfmt.engine.write.protocol import Destination
from shardfmt.errors import CheckpointError, ExistsError, StorageError, list_some, warn
from shardfmt.format.names import RUN_FILE
from shardfmt.format.strict_json import Json
from shardfmt.manager import tagging, tidying
from shardfmt.manager.deleting import carry_out
from shardfmt.manager.folder import Keepers, RecordWrite, RunFolder
from shardfmt.manager.pruning import (
    DeleteHook,
    PrunePlan,
    can_rely_on_latest,
    delete_live,
    plan_clearing,
    plan_prune,
)
from shardfmt.manager.retention import Retention
from shardfmt.manager.writer import RunWriter, overtaken, run_record
from shardfmt.runs import names, records
from shardfmt.runs.disk import origin_of
from shardfmt.runs.files import is_whole, write_record
from shardfmt.runs.history import History
from shardfmt.runs.index import SHORT_RUN
from shardfmt.runs.records import Link, Marker, StepInfo
from shardfmt.runs.scan import Scope
from shardfmt.storage.drafts import draft_name

_log = logging.getLogger(__name__)


@dataclass
class StepRequest:
    """What a caller asks of one save. It is taken at the call, since an async save runs later."""

    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    required: bool = False
    """Whether it is written however poor its score."""
    base_every: int | None = None
    """For an incremental save: how many saves may share a base."""


class Slot(NamedTuple):
    """Where a save goes. Its folder is empty if the save is skipped."""

    save: Link = Link("", "")
    run_field: dict[str, Json] | None = None
    incremental: Incremental | None = None


@dataclass
class Preparation:
    """What the keepers do before any data is written."""

    slot: Slot = field(default_factory=Slot)
    dead: PrunePlan = field(default_factory=PrunePlan)
    doubtful: PrunePlan = field(default_factory=PrunePlan)
    """Other unfinished saves, which are cleared only if the disk is too full for the records."""
    finish_prune: bool = False
    """Whether the last save was killed before it had pruned."""
    run_record: str = ""
    is_first_record: bool = False
    writes: list[RecordWrite] = field(default_factory=list)


@dataclass
class Judgement:
    """Whether a save stands, and what the keepers do about it."""

    plan: PrunePlan = field(default_factory=PrunePlan)
    refusal: str = ""


class StepSave:
    """The `SaveTarget` of one save into a run. In the async mode its methods run in the background, in order.

    Args:
        after: Called last, on every rank, with the name of the step folder.
        is_snapshot: Whether the run is in memory, where nothing that is superseded is kept.
    """

    def __init__(
        self,
        folder: RunFolder,
        retention: Retention,
        writer: RunWriter,
        request: StepRequest,
        after: Callable[[Team, str], None],
        hook: DeleteHook | None = None,
        is_snapshot: bool = False,
    ) -> None:
        self._folder = folder
        self._retention = retention
        self._writer = writer
        self._request = request
        self._after = after
        self._hook = hook
        self._is_snapshot = is_snapshot
        self._save = Link("", "")
        # What rank 0 found when the save began.
        self._info = StepInfo(request.step)
        self._torn: list[str] = []
        self._leftovers: set[str] = set()
        self._settled_folders: set[str] = set()
        """The step folders in which no other writer can commit unnoticed."""

    def call(self, node_local: bool) -> Call:
        """Names this save alike on all ranks, so that a late rank's shards never join another step's."""
        if self._is_snapshot:
            return Call(f"snapshot of step {self._request.step}")
        place = "each node" if node_local else self._folder.store.url()
        return Call(f"save of step {self._request.step} to {place}")

    def prepare(self, team: Team) -> Destination | None:
        """Choose the step folder, and mark it as this run's. None means that the save is skipped."""
        self._keepers = Keepers(self._folder, team)
        request = f"save step {self._request.step}"
        if self._request.tags:
            request += f" as {list_some(self._request.tags)}"
        slot = self._keepers.run(request, Slot, self._begin)
        if not slot.save.folder:
            return None
        self._save = slot.save
        return Destination(
            self._folder.store.child(slot.save.folder),
            node_local=self._folder.node_local,
            run=slot.run_field,
            save_id=slot.save.save_id,
            incremental=slot.incremental,
            before_commit=self._check_before_commit,
        )

    def committed(self, team: Team, destination: Destination) -> None:
        """Confirm the save, and prune. Once it is confirmed, a failure to tidy up is only a warning."""
        problems = self._keepers.run("prune", list[str], self._end)
        for problem in problems if team.leads else ():
            warn(f"step {self._request.step} is saved, but {problem}")
        self._after(team, self._save.folder)

    def _begin(self) -> Slot:
        keepers = self._keepers
        preparation = keepers.decide(Preparation, Scope(tags=self._request.tags), self._choose)
        self._save = preparation.slot.save
        if not self._save.folder:
            return preparation.slot
        # What cannot be cleared now is reported by the prune after the commit.
        if preparation.finish_prune:
            plan = keepers.decide(
                PrunePlan, self._prune_scope(), self._plan_missed_prune, lambda _: PrunePlan()
            )
            carry_out(keepers, plan, self._hook)
        carry_out(keepers, preparation.dead, self._hook)
        write_records = [("records", partial(self._write_records, preparation))]
        faults = keepers.attempt(write_records)
        if faults and preparation.doubtful.deletions:
            carry_out(keepers, preparation.doubtful, self._hook)
            faults = keepers.attempt(write_records)
        if faults:
            raise StorageError(faults["records"])
        # The run's record and the tags may have been written by another writer since they were read.
        if keepers.team.leads and preparation.run_record:
            self._check_run()
        elif keepers.team.leads and self._request.tags:
            self._check_for_rivals()
        self._settled_folders.add(self._save.folder)  # only one manifest can be published there
        return preparation.slot

    def _choose(self, history: History) -> Preparation:
        request, store = self._request, self._folder.store
        self._writer.begin(history, request.step)
        metric = self._retention.metric
        if metric is not None and metric not in request.metrics:
            warn(f"step {request.step} has no metric {metric!r}, so it cannot be the best")
        may_skip = not request.required and not request.tags
        if may_skip and self._retention.skips(
            history.live_steps(), self._info._replace(metrics=request.metrics)
        ):
            return Preparation()
        record = run_record(history, self._origin(history))
        save = Link(history.free_folder(request.step), new_save_id())
        incremental, base_age = self._choose_bases(history)
        self._info = info = StepInfo(
            request.step,
            save.save_id,
            record.run_id,
            self._writer.next_commit(history),
            request.metrics,
            datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            self._writer.id,
            record.origin,
            tuple(request.tags),
            base_age,
        )
        self._torn, self._leftovers = history.contents.torn, tidying.leftovers(history)
        self._settled_folders = {*history.steps, *history.foreign()}

        preparation = Preparation(Slot(save, records.encode_step_info(info, save.folder), incremental))
        dead = self._writer.dead_saves(history, request.step, info.commit)
        preparation.dead = plan_clearing(history, store, dead)
        preparation.doubtful = plan_clearing(history, store, history.markers.keys() - set(dead))
        if history.live:
            latest = history.steps[history.live[-1]]
            preparation.finish_prune = latest.save_id in history.markers and latest.step < request.step
        if record != history.contents.record:
            preparation.run_record = records.encode_run(record).decode()
            preparation.is_first_record = not history.contents.has_record_file and history.nodes == 1
        marker = Marker(record.run_id, save.folder, info.commit, self._writer.id)
        preparation.writes = [
            RecordWrite(names.lease_path(save.save_id), self._writer.id),  # before anyone can see the marker
            RecordWrite.of(names.marker_path(save.save_id), records.encode_marker(marker)),
            *tagging.tag_before_commit(history, request.tags, save),
        ]
        return preparation

    def _choose_bases(self, history: History) -> tuple[Incremental | None, int]:
        """Whose bases the save may use again, and how many saves will then have done so."""
        if self._request.base_every is None:
            return None, 0
        # Only the latest is safe from pruning while this save runs.
        if history.live and history.owns(history.live[-1]):
            base_age = history.steps[history.live[-1]].base_age + 1
            if base_age < self._request.base_every:
                return Incremental(previous=history.live[-1]), base_age
        return Incremental(previous=None), 0

    def _origin(self, history: History) -> str:
        """A folder has no inode before it exists, so a new run's is made first, by writing a file into it."""
        store = self._folder.store
        if history.contents.has_record_file or store.remote:
            return history.contents.origin
        draft = draft_name()
        store.write(draft, [], 0)
        store.delete(draft)
        return origin_of(store)

    def _write_records(self, preparation: Preparation) -> None:
        if preparation.run_record:
            data, overwrite = preparation.run_record.encode(), not preparation.is_first_record
            with suppress(ExistsError):  # another job has just started this run, as the next check finds
                write_record(self._folder.store, RUN_FILE, data, overwrite=overwrite)
        for write in preparation.writes:
            self._folder.write(write)

    def _plan_missed_prune(self, history: History) -> PrunePlan:
        with suppress(CheckpointError):
            if can_rely_on_latest(history, self._folder.store):
                return plan_prune(history, self._folder.store, self._retention)
        return PrunePlan()

    def _check_scope(self) -> Scope:
        return Scope(tags=self._request.tags, saving=self._save.folder)

    def _prune_scope(self) -> Scope:
        deletes = not self._retention.keeps_all or self._retention.keep_optimizer is not None
        return replace(self._check_scope(), validate=True, pins=deletes, recheck=self._relied_on)

    def _relied_on(self, history: History) -> list[str]:
        """The index's word is not enough for the checkpoints that others are deleted in favour of."""
        steps = self._retention.relied_on(history.live_steps(), SHORT_RUN)
        return [folder for folder in history.live if history.step(folder) in steps]

    def _check_before_commit(self) -> None:
        """Runs on rank 0 when all data is written, which may have taken long enough for a takeover."""
        self._check_for_rivals()
        if self._folder.store.size(names.lease_path(self._save.save_id)) is None:
            raise ExistsError(self._taken_over())

    def _check_for_rivals(self) -> None:
        """Raise if another writer has committed since this save began. One listing nearly always tells."""
        folders = filter(names.is_step_folder, self._folder.store.list().folders)
        if not self._settled_folders.issuperset(folders):
            self._check_run()

    def _check_run(self) -> None:
        """Raise if this writer is stale, and give its tags back. It runs on rank 0 alone."""
        history = self._folder.history(self._check_scope())
        if self._torn:  # one node alone takes them for committed
            steps = {folder: info for folder, info in history.steps.items() if folder not in self._torn}
            history = History(history.url, replace(history.contents, steps=steps))
        judgement = self._judge_before_commit(history)
        for write in judgement.plan.chores:
            with suppress(StorageError):
                self._folder.write(write)
        if judgement.refusal:
            raise ExistsError(judgement.refusal)

    def _judge_before_commit(self, history: History) -> Judgement:
        try:
            self._writer.check(history, self._request.step)
        except ExistsError as error:
            return self._refuse(history, str(error))
        if history.run_id != self._info.run_id:
            return self._refuse(history, self._taken_over())
        return Judgement()

    def _refuse(self, history: History, why: str) -> Judgement:
        return Judgement(
            PrunePlan(chores=tagging.take_tags_back(history, self._request.tags, self._save)), why
        )

    def _taken_over(self) -> str:
        return (
            f"step {self._request.step} is not saved: another writer has taken over "
            f"{self._folder.store.url()} during this save. If this job has been replaced, stop it. To take "
            "the run back, restore from it first"
        )

    def _end(self) -> list[str]:
        """Prune, and return the problems. Raises if the save does not stand."""

        def if_unreadable(fault: str) -> Judgement:
            return Judgement(PrunePlan(problems=[f"the run is left for the next prune: {fault}"]))

        judgement = self._keepers.decide(Judgement, self._prune_scope(), self._judge, if_unreadable)
        if judgement.refusal:
            carry_out(self._keepers, judgement.plan)
            raise ExistsError(judgement.refusal)
        return carry_out(self._keepers, judgement.plan, self._hook).problems

    def _judge(self, history: History) -> Judgement:
        """A save stands if it is the run's last commit, and still has its lease.

        Whoever takes the lease away from now on sees the manifest, and leaves the data alone.
        """
        folder, save_id = self._save
        last, info = history.last_commit(), history.steps.get(folder)
        is_there = info is not None and info.save_id == save_id
        if last is not None and last.writer != self._writer.id and last.commit >= self._info.commit:
            judgement = self._refuse(history, str(overtaken(history.url, self._request.step, last.step)))
        elif save_id not in history.contents.leases:
            judgement = self._refuse(history, self._taken_over())
        else:
            self._writer.committed(self._info.commit)
            return Judgement(self._plan_tidying(history))
        if is_there and not is_whole(self._folder.store.child(folder)):  # it was cleared as remains
            judgement.plan.deletions = [delete_live(history, folder)._replace(kind="torn")]
        elif is_there and folder in history.unrecorded():
            judgement.plan.deletions = [delete_live(history, folder)]
        return judgement

    def _plan_tidying(self, history: History) -> PrunePlan:
        folder, step, store = self._save.folder, self._request.step, self._folder.store
        if history.live[-1:] != [folder]:
            return PrunePlan(
                problems=[f"nothing is pruned, since {history.url} does not show it as the latest"]
            )
        _log.info("step %d is the latest checkpoint of %s", step, history.url)
        tidying.supersede_damaged(history, folder)
        if not self._is_snapshot:
            tidying.warn_of_what_is_set_aside(history, folder)
        plan = plan_prune(history, store, self._retention, set_aside=self._is_snapshot)
        plan.chores += tagging.tag_after_commit(history, self._request.tags, self._save)
        tidying.add_tidying(plan, history, store, self._leftovers)
        return plan
