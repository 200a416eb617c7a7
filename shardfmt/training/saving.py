"""One save of a training state, whether in the foreground or behind the trainer."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, get_args

from shardfmt.engine.groups import Group
from shardfmt.engine.meter import Meter, ProgressCallback
from shardfmt.engine.saving import Destination, PlanCache, Save
from shardfmt.engine.team import DEFAULT_TIMEOUT, Seat, Team
from shardfmt.errors import UsageError
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.format.strict_json import Json
from shardfmt.format.values import encode_value
from shardfmt.interop.destination import check_hides_nothing
from shardfmt.layout import Mesh
from shardfmt.storage import Location, open_store
from shardfmt.training.collect import Collection
from shardfmt.training.contribution import ReplicaCheck, TensorContribution
from shardfmt.training.held import settle
from shardfmt.training.per_rank import Position, find_position
from shardfmt.training.transfer import follow_queued_work

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Attachments = Mapping[str, bytes | str | os.PathLike[str]]


@dataclass(frozen=True)
class SaveReport:
    """A committed save, as this rank saw it."""

    path: str
    bytes_written: int
    seconds: dict[str, float]
    """By phase: collect, snapshot, plan, write, compare, commit."""


@dataclass(frozen=True)
class SaveOptions:
    group: Group = None
    timeout: float = DEFAULT_TIMEOUT
    mesh: Mesh | DeviceMesh | None = None
    metadata: Mapping[str, Any] | None = None
    attachments: Attachments | None = None
    check_replicas: ReplicaCheck = "sample"
    skip_frozen: bool = False
    node_local: bool = False
    progress: ProgressCallback | None = None


class Target(Protocol):
    """Where a save goes. Both methods run on every rank, and may play rounds with the team."""

    def prepare(self, team: Team) -> Destination | None:
        """None, on all ranks, skips the save."""

    def committed(self, team: Team, destination: Destination) -> None:
        """Runs once every manifest is published."""


class PathTarget:
    def __init__(self, path: Location, overwrite: bool) -> None:
        self._destination: Destination | UsageError
        try:
            self._destination = Destination(open_store(path), overwrite)
        except UsageError as error:  # raised within the team, so that every rank hears of it
            self._destination = error

    def prepare(self, team: Team) -> Destination:
        if isinstance(self._destination, UsageError):
            raise self._destination
        if team.leads and not self._destination.overwrite:
            check_hides_nothing(self._destination.store)
        return self._destination

    def committed(self, team: Team, destination: Destination) -> None:
        pass


class Captured(NamedTuple):
    collection: Collection
    position: Position
    metadata: Json


def capture_state(state: Mapping[str, Any], options: SaveOptions, seat: Seat, meter: Meter) -> Captured:
    """All of a save that must run on the trainer's thread."""
    if options.check_replicas not in get_args(ReplicaCheck):
        raise UsageError(f"check_replicas is 'sample', 'all' or 'none', not {options.check_replicas!r}")
    if not isinstance(options.metadata, Mapping | None):
        raise UsageError(f"metadata is a dict, not a {type(options.metadata).__name__}")
    with meter.phase("collect"):
        collection = Collection(state, options.skip_frozen)
        for name, content in (options.attachments or {}).items():
            collection.attach(
                name, content if isinstance(content, bytes) else _read_attachment(name, content)
            )
        follow_queued_work(held.tensor for held in collection.tensors)
        metadata = encode_value(dict(options.metadata), "metadata") if options.metadata else None
        return Captured(collection, find_position(options.mesh, collection.describer.meshes, seat), metadata)


def _read_attachment(name: str, path: Location) -> bytes:
    folder, file = open_store(path).split()
    size = folder.size(file)
    if size is None or size > MAX_BLOB_BYTES:
        raise UsageError(f"the attachment {name} must be bytes, or the path of a file of up to 1 GiB")
    return folder.read(file, MAX_BLOB_BYTES)


class Alone:
    """Stands for the group of a process that works by itself."""


_caches: weakref.WeakKeyDictionary[object, PlanCache] = weakref.WeakKeyDictionary()


@contextmanager
def _plan_cache(group: object) -> Iterator[PlanCache]:
    cache = _caches.pop(group, None) or PlanCache()  # taken out, since threads may save alone side by side
    try:
        yield cache
    finally:
        _caches[group] = cache


def run_save(
    capture: Callable[[], Captured],
    target: Target,
    options: SaveOptions,
    seat: Seat,
    group: object,
    meter: Meter,
    turn: int = 0,
) -> SaveReport | None:
    """`capture` runs within the team, so that its failure raises on every rank."""
    with _plan_cache(group) as cache, ExitStack() as cleanup, Team(seat, "save", options.timeout) as team:
        meter.beat = team.beat
        collection, position, metadata = capture()
        destination = target.prepare(team)
        if destination is None:
            return None
        destination = destination._replace(
            metadata=metadata or destination.metadata,
            node_local=options.node_local or destination.node_local,
            turn=turn,
        )
        save = Save(team, destination, cache, meter)
        with meter.phase("plan"):
            collection.describer.accept(save.begin(collection.describer.question(), settle))
            contribution = TensorContribution(collection, collection.offer(position), options.check_replicas)
        written = save.finish(contribution, cleanup)
        started = time.perf_counter()
        if not isinstance(target, PathTarget):
            team.agree(None, lambda _: None)
            target.committed(team, destination)
    meter.seconds["commit"] += time.perf_counter() - started
    return SaveReport(destination.store.url(), written, meter.seconds)
