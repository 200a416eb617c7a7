"""Every rank's side of a save, from its local plan to the commit.

1. Begin: agree on the destination and an id.
2. Plan: send the local plan, unless it is that of the last save, and get an assignment.
3. Write the files. Report their hashes, and the digests of replicas.
4. One rank per folder publishes the manifest.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import NoneType
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shardfmt.distributed.messages import Round
from shardfmt.distributed.team import Team
from shardfmt.engine.gc_pause import gc_paused
from shardfmt.engine.progress import Meter
from shardfmt.engine.write.commit import Commit, check_destination, data_folder, new_save_id
from shardfmt.engine.write.data_file import check_blob_size
from shardfmt.engine.write.entries import file_entries, shard_part, value_bytes
from shardfmt.engine.write.global_plan import Assignment, GlobalPlan, NodeManifest, WriteResult
from shardfmt.engine.write.incremental import Bases, Incremental
from shardfmt.engine.write.local_plan import EncodedLocalPlan, LocalPlan, LocalPlanDecoder, encode_local_plan
from shardfmt.engine.write.rank_files import FileOptions, RankFile, write_files
from shardfmt.engine.write.shard_data import ShardData, Unstaged
from shardfmt.errors import ExistsError, MismatchError, UsageError, list_some, name_ranks, warn
from shardfmt.format.catalogue import FileRecord
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.strict_json import Json
from shardfmt.storage import Store

_log = logging.getLogger(__name__)


class Destination(NamedTuple):
    """Where a save goes, and what its manifest says beside the state."""

    store: Store
    overwrite: bool = False
    node_local: bool = False
    metadata: Json = None
    run: dict[str, Json] | None = None
    save_id: str = ""
    """Chosen in advance by a caller that must know this save's data folder. By default it is random."""
    compress: bool = False
    incremental: Incremental | None = None
    before_commit: Callable[[], None] | None = None
    """Runs on rank 0 when all data is written. If it raises, the save fails and nothing is published."""
    lenient: bool = False
    """Whether values, vectors and scalars may differ between ranks, at the price of a warning."""


class KnownPlan(NamedTuple):
    """The plan of a save, as one rank knows it."""

    token: str
    """The id of the save that made the plan. Ranks with the same token hold parts of the same plan."""
    local_plan: LocalPlan
    assignment: Assignment
    global_plan: GlobalPlan | None
    """Only rank 0 has it."""


@dataclass
class PlanCache:
    """What a rank keeps from one save to the next. It never holds a tensor.

    A save reads it once, and replaces its content only when rank 0 has made the manifest. So a save that
    fails leaves it as it was, and threads may share one.
    """

    plan: KnownPlan | None = None


class _Terms(NamedTuple):
    """What all ranks must give alike."""

    call: str
    place: str
    node_local: bool
    overwrite: bool


class _BeginRequest(NamedTuple):
    terms: _Terms
    question: bytes


class _BeginReply(NamedTuple):
    save_id: str
    plan_token: str | None
    answer: bytes


class _NodeState(NamedTuple):
    publisher: int
    has_checkpoint: bool


class PlanRequest(NamedTuple):
    local_plan: EncodedLocalPlan | None
    """None if rank 0 has it from the last save."""
    publisher: int
    value_digests: list[str]
    value_sizes: list[int]
    unstaged: Unstaged | None = None


class PlanReply(NamedTuple):
    assignment: Assignment | None
    """None if it is that of the last save."""
    values_to_send: list[int]
    sample_seed: str
    """Chooses the elements by which large replicas are compared."""


class CommitReply(NamedTuple):
    differing_buffers: list[str]
    manifest: NodeManifest | None = None


_BEGIN = Round("begin", _BeginRequest, _BeginReply)
_CHECK_NODES = Round("check nodes", _NodeState, NoneType)
PLAN = Round("plan", PlanRequest, PlanReply)
COMMIT = Round("commit", WriteResult, CommitReply)


class Save:
    """One rank's part in one save: call `begin`, and then `finish`."""

    def __init__(self, team: Team, destination: Destination, cache: PlanCache, meter: Meter) -> None:
        self._team, self._destination, self._cache, self._meter = team, destination, cache, meter
        self._differing_values: list[str] = []
        self._store = destination.store
        self._id = ""
        self._known = cache.plan
        self._global_plan = None if cache.plan is None else cache.plan.global_plan

    def begin(self, question: bytes, answer: Callable[[list[bytes]], bytes]) -> bytes:
        """Play the first round. The caller's `question` rides along, and `answer` answers it on rank 0."""
        destination = self._destination
        place = shared_name(self._store, destination.node_local)
        terms = _Terms(self._team.call.name, place, destination.node_local, destination.overwrite)

        def decide(requests: list[_BeginRequest]) -> _BeginReply:
            _check_terms([request.terms for request in requests])
            check_destination(self._store, destination.overwrite)
            token = None if self._known is None else self._known.token
            answered = answer([request.question for request in requests])
            return _BeginReply(destination.save_id or new_save_id(), token, answered)

        reply = self._team.agree(_BEGIN, _BeginRequest(terms, question), decide)
        self._id = reply.save_id
        if self._known is not None and self._known.token != reply.plan_token:
            self._known = None
        return reply.answer

    def finish(self, local_plan: LocalPlan, values: list[Json], data: ShardData, cleanup: ExitStack) -> int:
        """Plan, write and commit. Returns the bytes that this rank wrote.

        Args:
            values: The encoded values and the bytes of attached files, in the order of the plan's schema.
            cleanup: Must be closed after the team, when no rank is writing any more.
        """
        shares_files = self._destination.incremental is not None
        commit = Commit(self._store, self._id, self._destination.overwrite, shares_files)
        publisher = self._elect_publisher() if self._destination.node_local else 0
        if publisher == self._team.rank:
            cleanup.enter_context(commit.guard())
        with self._meter.phase("plan"):
            plan, planned = self._plan(local_plan, values, data.unstaged(), publisher)
        data.prepare(plan.assignment, self._id, planned.sample_seed)
        records, bases = self._write(plan, values, data)
        with self._meter.phase("compare"):
            digests = self._digests(plan, data, planned.sample_seed)
        with self._meter.phase("commit"):
            sent = {index: values[index] for index in planned.values_to_send}
            reply = self._team.exchange(
                COMMIT, WriteResult(records, digests, sent, bases), self.answer_results
            )
            self._cache.plan = plan
            if reply.differing_buffers and self._destination.lenient:
                warn(
                    "these differ between ranks, and only one rank's is saved: "
                    f"{list_some(reply.differing_buffers)}; wrap in PerRank what each rank must get back"
                )
            elif reply.differing_buffers:
                warn(
                    "these buffers differ between ranks, and the lowest rank's are saved: "
                    f"{list_some(reply.differing_buffers)}"
                )
            if reply.manifest is not None:
                text, sizes, shared_sizes = reply.manifest
                commit.publish(text.encode(), sizes, self._team.timeout, shared_sizes)
        return sum(record.size for record in records)

    def _elect_publisher(self) -> int:
        """The rank that publishes for this folder. Ranks that share a folder find each other through it."""
        marker, own_rank = f"{data_folder(self._id)}/publisher", b"%d" % self._team.rank
        with suppress(ExistsError):
            self._store.publish(marker, [own_rank], len(own_rank), overwrite=False)
        self._team.barrier()
        publisher = int(self._store.read(marker, 32))
        if publisher == self._team.rank:
            check_destination(self._store, self._destination.overwrite)
        if self._destination.overwrite:
            state = _NodeState(publisher, self._store.size(MANIFEST) is not None)
            self._team.agree(_CHECK_NODES, state, _refuse_torn_overwrite)
        return publisher

    def _plan(
        self, local_plan: LocalPlan, values: list[Json], unstaged: Unstaged | None, publisher: int
    ) -> tuple[KnownPlan, PlanReply]:
        """This save's plan, and the rest of rank 0's reply."""
        known = self._known
        reusable = known is not None and known.local_plan == local_plan
        if known is not None and reusable and unstaged is not None:
            pieces = (piece for file in known.assignment.files for piece in file.pieces)
            reusable = not any(unstaged.includes(piece.tensor) for piece in pieces)
        request = PlanRequest(
            None if reusable else encode_local_plan(local_plan), publisher, [], [], unstaged
        )
        for spec, value in zip(local_plan.schema.values, values, strict=True):
            content = value_bytes(value, sort_keys=True)
            check_blob_size(spec.name, len(content))
            request.value_digests.append(xxh3_64_hexdigest(content))
            request.value_sizes.append(len(content))

        reply = self._team.exchange(PLAN, request, self.answer_plans)
        if reply.assignment is not None:
            return KnownPlan(self._id, local_plan, reply.assignment, self._global_plan), reply
        if known is None:
            raise RuntimeError("rank 0 reused a plan that this rank does not have")
        return known, reply

    @gc_paused()
    def answer_plans(self, requests: list[PlanRequest]) -> list[PlanReply]:
        """On rank 0: make the global plan or reuse the last, and check this save's values against it."""
        publishers = [request.publisher for request in requests]
        plan = self._global_plan
        assignments: Sequence[Assignment | None] = [None] * len(requests)
        if plan is None or plan.publishers != publishers or any(request.local_plan for request in requests):
            unstaged = {rank: request.unstaged for rank, request in enumerate(requests) if request.unstaged}
            plan = self._global_plan = GlobalPlan(self._local_plans(requests), publishers, unstaged)
            assignments = plan.assignments
            _log.debug("made a new plan for %d ranks", len(requests))

        digests = [request.value_digests for request in requests]
        senders, self._differing_values = plan.senders(digests, self._destination.lenient)
        sizes = [request.value_sizes for request in requests]
        plan.check_manifest_size(senders, sizes, self._destination.metadata, self._destination.run)
        seed = _sample_seed(requests) or self._id
        return [PlanReply(*reply, seed) for reply in zip(assignments, senders, strict=True)]

    def _local_plans(self, requests: list[PlanRequest]) -> list[LocalPlan]:
        decode = LocalPlanDecoder()
        local_plans = []
        for rank, request in enumerate(requests):
            if request.local_plan is not None:
                local_plans.append(decode(request.local_plan))
            else:
                local_plans.append(self._leader_plan().local_plans[rank])
        return local_plans

    def _leader_plan(self) -> GlobalPlan:
        if self._global_plan is None:
            raise RuntimeError("rank 0 has no global plan")
        return self._global_plan

    def _write(
        self, plan: KnownPlan, values: list[Json], data: ShardData
    ) -> tuple[list[FileRecord], dict[str, FileRecord]]:
        """Write this rank's files. Returns their records, and by path those of the bases that they use."""
        compress, incremental = self._destination.compress, self._destination.incremental
        bases = None
        if incremental is not None and plan.assignment.files:
            bases = Bases.of(self._store, incremental, plan.local_plan.mesh)
        options = FileOptions(
            self._store, data_folder(self._id), self._team.rank, compress, incremental is not None, bases
        )
        # All files are laid out first, so that one which breaks a limit stops the others too.
        files = [
            RankFile(
                task.name, file_entries(task, plan.local_plan, plan.assignment.renames, values, data), options
            )
            for task in plan.assignment.files
        ]
        records = write_files(files, self._store.remote, self._meter)
        if bases is None:
            return records, {}
        known = bases.source.catalogue.files
        return records, {record.base: known[record.base] for record in records if record.base is not None}

    def _digests(self, plan: KnownPlan, data: ShardData, seed: str) -> list[str]:
        """For each check, the digests of its tensors. They are taken in one go, to keep a device busy."""
        checks = plan.assignment.checks
        parts = [shard_part(plan.local_plan, index, check.box) for check in checks for index in check.tensors]
        digests = data.digests(parts, seed)
        joined = []
        for check in checks:
            of_check = []
            for _ in check.tensors:
                of_check.append(next(digests))
                self._team.heartbeat()
            joined.append("".join(of_check))
        return joined

    @gc_paused()
    def answer_results(self, results: list[WriteResult]) -> list[CommitReply]:
        """On rank 0: compare the replicas, and give each publisher its manifest."""
        plan, destination = self._leader_plan(), self._destination
        buffers = [*plan.compare_replicas(results, destination.lenient), *self._differing_values]
        manifests = plan.manifests(results, self._id, destination.metadata, destination.run)
        if destination.before_commit is not None:
            destination.before_commit()
        replies = [CommitReply(buffers)] * len(results)
        for publisher, manifest in manifests.items():
            replies[publisher] = CommitReply(buffers, manifest)
        return replies


def shared_name(store: Store, node_local: bool) -> str:
    """What all ranks call a destination. Nodes that share no folder may keep theirs in different places."""
    if node_local:
        return store.split()[1]
    return store.url()


def _check_terms(terms: list[_Terms]) -> None:
    differing = [rank for rank, own in enumerate(terms) if own != terms[0]]
    if differing:
        raise MismatchError(
            f"rank 0 saves to {terms[0].place}, but {name_ranks(differing)} to {terms[differing[0]].place} "
            "or with other options; every rank must call save with the same ones"
        )


def _refuse_torn_overwrite(states: list[_NodeState]) -> None:
    several_nodes = len({state.publisher for state in states}) > 1
    if several_nodes and any(state.has_checkpoint for state in states):
        raise UsageError(
            "a checkpoint on several nodes cannot be overwritten: a failure between their commits would "
            "leave neither the old nor the new one; save to another place, or use CheckpointManager"
        )


def _sample_seed(requests: list[PlanRequest]) -> str | None:
    """The seed with which some ranks have already taken their samples, if any have."""
    seeds = {request.unstaged.seed for request in requests if request.unstaged is not None}
    if len(seeds) > 1:
        raise MismatchError(
            "the ranks staged their states by the plans of different saves, so nothing was committed; the "
            "next save plans afresh"
        )
    return next(iter(seeds), None)
