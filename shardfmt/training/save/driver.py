"""One save of a training state, whether in the foreground or behind the trainer."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, get_args

from shardfmt.distributed.process_groups import Group
from shardfmt.distributed.rounds import Call
from shardfmt.distributed.team import DEFAULT_TIMEOUT, RankContext, Team
from shardfmt.engine.progress import Meter, ProgressCallback
from shardfmt.engine.write.protocol import Destination, PlanCache, Save, shared_name
from shardfmt.engine.write.shard_data import ShardData
from shardfmt.errors import UsageError
from shardfmt.format.strict_json import Json
from shardfmt.format.values import encode_value
from shardfmt.interop.destination import check_hides_nothing
from shardfmt.layout import Mesh
from shardfmt.operations.selection.attachments import Attachments, read_attachment
from shardfmt.storage import Location, open_store
from shardfmt.training.device.streams import follow_queued_work
from shardfmt.training.save.flatten import FlatState
from shardfmt.training.save.replicas import ReplicaCheck
from shardfmt.training.save.shard_data import LocalShardData
from shardfmt.training.state.per_rank import Position, find_position

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveReport:
    """A committed save, as this rank saw it.

    Example:
        >>> report = sf.save({"x": torch.ones(1000)}, "ckpt")
        >>> report.bytes_written > 4000, "write" in report.seconds
        (True, True)
    """

    path: str
    bytes_written: int
    """By this rank, headers included."""
    seconds: dict[str, float]
    """By phase: collect, snapshot, plan, write, compare, commit."""


@dataclass(frozen=True)
class SaveOptions:
    """The options of `async_save`, which explains them. A blocking save has no use for the last two."""

    group: Group = None
    timeout: float = DEFAULT_TIMEOUT
    mesh: Mesh | DeviceMesh | None = None
    metadata: Mapping[str, Any] | None = None
    attachments: Attachments | None = None
    check_replicas: ReplicaCheck = "sample"
    skip_frozen: bool = False
    node_local: bool = False
    progress: ProgressCallback | None = None
    compress: bool = False
    max_in_flight: int = 2
    overlap: bool = False


class SaveTarget(Protocol):
    """Where a save goes. The methods run on every rank, and those that get the team may play rounds."""

    def call(self, node_local: bool) -> Call:
        """What tells this save from others, so that the shards of two never meet."""

    def prepare(self, team: Team) -> Destination | None:
        """None, on all ranks, skips the save."""

    def committed(self, team: Team, destination: Destination) -> None:
        """Runs after the commit. Ranks other than 0 know of that only once they have played a round."""


class PathTarget:
    """The target of a plain save: a folder or a URI."""

    def __init__(self, path: Location, overwrite: bool) -> None:
        self._destination: Destination | UsageError
        try:
            self._destination = Destination(open_store(path), overwrite)
        except UsageError as error:  # raised within the team, so that every rank hears of it
            self._destination = error

    def call(self, node_local: bool) -> Call:
        if isinstance(self._destination, UsageError):
            return Call("save")
        name = shared_name(self._destination.store, node_local)
        return Call(f"save to {name}", repeats=self._destination.overwrite)

    def prepare(self, team: Team) -> Destination:
        if isinstance(self._destination, UsageError):
            raise self._destination
        if team.leads and not self._destination.overwrite:
            check_hides_nothing(self._destination.store)
        return self._destination

    def committed(self, team: Team, destination: Destination) -> None:
        pass


class Captured(NamedTuple):
    """What a save has taken from the state on the trainer's thread."""

    flat_state: FlatState
    shard_data: ShardData
    position: Position
    metadata: Json


def capture_state(
    state: Mapping[str, Any], options: SaveOptions, context: RankContext, meter: Meter
) -> Captured:
    """All of a save that must run on the trainer's thread."""
    if options.check_replicas not in get_args(ReplicaCheck):
        raise UsageError(
            f"check_replicas is 'sample', 'all', 'none' or 'warn', not {options.check_replicas!r}"
        )
    if not isinstance(options.metadata, Mapping | None):
        raise UsageError(f"metadata is a dict, not a {type(options.metadata).__name__}")
    with meter.phase("collect"):
        flat_state = FlatState(state, options.skip_frozen)
        for name, content in (options.attachments or {}).items():
            if not isinstance(content, bytes):
                content = read_attachment(name, content)
            flat_state.attach(name, content)
        follow_queued_work(shard.tensor for shard in flat_state.tensors)
        metadata = encode_value(dict(options.metadata), "metadata") if options.metadata else None
        position = find_position(options.mesh, flat_state.resolver.meshes, context)
        return Captured(flat_state, LocalShardData(flat_state, options.check_replicas), position, metadata)


def run_save(
    capture: Callable[[], Captured],
    target: SaveTarget,
    options: SaveOptions,
    context: RankContext,
    cache: PlanCache,
    meter: Meter,
    has_successor: Callable[[], bool] | None = None,
) -> SaveReport | None:
    """Play this rank's part in a save. Returns None if the target skips it.

    `capture` runs within the team, so that its failure raises on every rank. `has_successor` is given for an
    asynchronous save, and says whether the trainer has started a later save.
    """
    call = target.call(options.node_local)
    if has_successor is not None:
        call = Call(f"asynchronous {call.name}", call.repeats, has_successor)
    with ExitStack() as cleanup, Team(context, "save", options.timeout, call) as team:
        meter.heartbeat = team.heartbeat
        flat_state, shard_data, position, metadata = capture()
        destination = target.prepare(team)
        if destination is None:
            return None
        destination = destination._replace(
            metadata=metadata or destination.metadata,
            node_local=options.node_local or destination.node_local,
            lenient=options.check_replicas == "warn",
            compress=options.compress or destination.compress,
        )
        save = Save(team, destination, cache, meter)
        with meter.phase("plan"):
            flat_state.reconcile(team, save.begin)
            local_plan = flat_state.local_plan(position)
        written = save.finish(local_plan, flat_state.values, shard_data, cleanup)
        started = time.perf_counter()
        if destination.node_local:  # otherwise rank 0 publishes, and the next round waits for it
            team.barrier()
        target.committed(team, destination)
    meter.seconds["commit"] += time.perf_counter() - started
    _log.info("saved %s, of which this rank wrote %d bytes", destination.store.url(), written)
    return SaveReport(destination.store.url(), written, meter.seconds)
