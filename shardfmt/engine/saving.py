"""Every rank's side of a save, from its offer to the commit.

1. `begin`: agree on the destination and an id.
2. Offer what each rank holds, unless it is what it offered last time, and get an assignment.
3. Write the files. Report their hashes, and those of replicas.
4. One rank per folder publishes the manifest.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_hexdigest

from shardfmt.engine.budget import make_budget
from shardfmt.engine.collector import collector_paused
from shardfmt.engine.commit import VISIBILITY_SECONDS, Commit, check_destination, data_folder, new_save_id
from shardfmt.engine.coordinator import Assignment, Coordinator, Outcome
from shardfmt.engine.meter import Meter
from shardfmt.engine.offers import Offer, OfferDecoder, encode_offer
from shardfmt.engine.team import Team
from shardfmt.engine.threads import run_all
from shardfmt.engine.writer import Entry, blob_entry, write_data_file
from shardfmt.errors import ExistsError, MismatchError, UsageError, name_ranks, some, warn
from shardfmt.format.dtypes import BY_CODE
from shardfmt.format.header import EntryInfo, attachment_key, piece_key, value_key
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.strict_json import Json, dumps
from shardfmt.layout import Layout
from shardfmt.layout.layout import box_layout
from shardfmt.storage import Buffer, Store


class Contribution(Protocol):
    """What one rank brings to a save. Tensors and values go by their index in the offer's schema."""

    offer: Offer
    values: list[Json]
    """Encoded values, and the bytes of attached files."""

    def chunks(self, tensor: int, layout: Layout) -> Iterable[Buffer]:
        """The bytes of `layout`, which is the tensor's own or lies within it."""

    def digest(self, tensor: int, layout: Layout, seed: str) -> str:
        """A hash of the real elements of `layout`, or of a sample of them that `seed` chooses."""


class Destination(NamedTuple):
    store: Store
    overwrite: bool = False
    node_local: bool = False
    metadata: Json = None
    run: dict[str, Json] | None = None
    save_id: str = ""
    """Chosen in advance by a caller that must know this save's data folder. By default it is random."""
    turn: int = 0
    """How many asynchronous saves this rank has started since its last blocking one."""


@dataclass
class PlanCache:
    """What a rank keeps from one save to the next. It never holds a tensor."""

    token: str = ""
    offer: Offer | None = None
    assignment: Assignment = field(default_factory=lambda: Assignment([], [], []))
    coordinator: Coordinator | None = None


class Save:
    def __init__(self, team: Team, destination: Destination, cache: PlanCache, meter: Meter) -> None:
        self._team, self._destination, self._cache, self._meter = team, destination, cache, meter
        self._store = destination.store
        self._id = self._token = ""

    def begin(self, question: Json, settle: Callable[[list[Json]], Json]) -> Json:
        """The first round. The caller's `question` rides along, and `settle` answers it on rank 0."""
        place = self._store.split()[1] if self._destination.node_local else self._store.url()
        terms = [place, self._destination.node_local, self._destination.overwrite]

        def decide(messages: list[Json]) -> Json:
            all_terms, turns, questions = zip(*messages, strict=True)
            if odd := [rank for rank, other in enumerate(all_terms) if other != terms]:
                raise MismatchError(
                    f"rank 0 saves to {place}, but {name_ranks(odd)} to {all_terms[odd[0]][0]} or with "
                    "other options; every rank must call save with the same ones"
                )
            self._check_turns(turns)
            check_destination(self._store, self._destination.overwrite)
            save_id = self._destination.save_id or new_save_id()
            return save_id, self._cache.token, settle(list(questions))

        self._id, self._token, answer = self._team.agree([terms, self._destination.turn, question], decide)
        return answer

    def _check_turns(self, turns: Sequence[int]) -> None:
        """Where a place is saved to again and again, nothing else tells one save's shards from the next's."""
        if self._destination.overwrite and (odd := [r for r, turn in enumerate(turns) if turn != turns[0]]):
            raise MismatchError(
                f"rank 0 and {name_ranks(odd)} are at different calls of async_save, since one fell behind "
                f"or left one out, so {self._store.url()} is left as it is; a blocking save puts them in step"
            )

    def finish(self, contribution: Contribution, cleanup: ExitStack) -> int:
        """Plan, write and commit. Returns the bytes that this rank wrote.

        `cleanup` must be closed after the team, when no rank is writing any more.
        """
        commit = Commit(self._store, self._id, self._destination.overwrite)
        node = self._elect() if self._destination.node_local else 0
        if node == self._team.rank:
            cleanup.enter_context(commit.guard())
        with self._meter.phase("plan"):
            assignment, to_send = self._plan(contribution, node)
        records = self._write(contribution, assignment)
        with self._meter.phase("compare"):
            digests = [self._digests(contribution, *check) for check in assignment.checks]
        with self._meter.phase("commit"):
            outcome = Outcome(records, digests, [(index, contribution.values[index]) for index in to_send])
            buffers, manifest, sizes = self._team.exchange(outcome, self._conclude)
            if buffers:
                warn(f"these buffers differ between ranks, and the lowest rank's are saved: {some(buffers)}")
            if manifest is not None:
                commit.publish(manifest.encode(), sizes, min(VISIBILITY_SECONDS, self._team.timeout / 2))
        return sum(record[0] for record in records)

    def _elect(self) -> int:
        """The rank that publishes for this folder. Ranks that share a folder find each other through it."""
        marker, mine = f"{data_folder(self._id)}/publisher", b"%d" % self._team.rank
        with suppress(ExistsError):
            self._store.publish(marker, [mine], len(mine), overwrite=False)
        self._team.agree(None, lambda _: None)
        node = int(self._store.read(marker, 32))
        if node == self._team.rank:
            check_destination(self._store, self._destination.overwrite)
        if self._destination.overwrite:
            self._team.agree([node, self._store.size(MANIFEST) is not None], _refuse_torn_overwrite)
        return node

    def _plan(self, contribution: Contribution, node: int) -> tuple[Assignment, list[int]]:
        cache, offer = self._cache, contribution.offer
        unchanged = bool(self._token) and cache.token == self._token and cache.offer == offer
        digests = [xxh3_64_hexdigest(_content(value, sort_keys=True)) for value in contribution.values]
        sent = None if unchanged else offer if self._team.size == 1 else encode_offer(offer)
        token, assignment, to_send = self._team.exchange([sent, node, digests], self._assign)
        if assignment is not None:
            cache.token, cache.offer, cache.assignment = token, offer, Assignment(*assignment)
        return cache.assignment, to_send

    @collector_paused()
    def _assign(self, messages: list[Json]) -> list[Json]:
        sent, nodes, digests = zip(*messages, strict=True)
        cache, known = self._cache, self._cache.coordinator
        if known is not None and not any(sent) and known.nodes == nodes:
            return [[cache.token, None, to_send] for to_send in known.senders(digests)]
        decode = OfferDecoder()
        offers = [
            known.offers[rank]
            if known and offer is None
            else offer
            if isinstance(offer, Offer)
            else decode(offer)
            for rank, offer in enumerate(sent)
        ]
        coordinator = Coordinator(offers, nodes)
        replies = [
            [self._id, *reply]
            for reply in zip(coordinator.assignments, coordinator.senders(digests), strict=True)
        ]
        cache.coordinator, cache.token, cache.offer = coordinator, self._id, None
        return replies

    def _write(self, contribution: Contribution, assignment: Assignment) -> list[Json]:
        renames = dict(assignment.renames)
        files = [
            (
                f"{data_folder(self._id)}/{name}",
                [_piece_entry(contribution, renames, *piece) for piece in pieces]
                + [_blob_entry(contribution, *blob) for blob in blobs],
            )
            for name, pieces, blobs in assignment.files
        ]
        budget = make_budget(remote=self._store.remote)

        def write(file: tuple[str, list[Entry]]) -> Json:
            return write_data_file(self._store, *file, self._team.rank, self._meter, budget.upload)

        with self._meter.phase("write", sum(entry.info.nbytes for _, entries in files for entry in entries)):
            return run_all(write, files, budget.threads)

    def _digests(self, contribution: Contribution, tensors: list[int], box: Json) -> str:
        digests = []
        for index in tensors:
            digests.append(contribution.digest(index, _part_layout(contribution.offer, index, box), self._id))
            self._team.beat()
        return "".join(digests)

    @collector_paused()
    def _conclude(self, messages: list[Json]) -> list[Json]:
        coordinator = self._cache.coordinator or Coordinator([], [])
        outcomes = [Outcome(*message) for message in messages]
        buffers = coordinator.compare_replicas(outcomes)
        replies: list[Json] = [[buffers, None, None]] * len(messages)
        manifests = coordinator.manifests(
            outcomes, self._id, self._destination.metadata, self._destination.run
        )
        for node, (manifest, sizes) in manifests.items():
            replies[node] = [buffers, manifest.decode(), sizes]
        return replies


def _refuse_torn_overwrite(messages: list[Json]) -> None:
    nodes, taken = zip(*messages, strict=True)
    if len(set(nodes)) > 1 and any(taken):
        raise UsageError(
            "a checkpoint on several nodes cannot be overwritten: a failure between their commits would "
            "leave neither the old nor the new one; save to another place, or use CheckpointManager"
        )


def _content(value: Json, sort_keys: bool = False) -> bytes:
    return value if isinstance(value, bytes) else dumps(value, sort_keys=sort_keys)


def _part_layout(offer: Offer, index: int, box: Json) -> Layout:
    layout = offer.layouts[offer.schema.tensors[index].slot]
    return layout if box is None else box_layout(layout.unsharded_shape, tuple(map(tuple, box)))


def _piece_entry(
    contribution: Contribution, renames: dict[str, str], index: int, part: int, box: Json
) -> Entry:
    name, dtype, _, _ = contribution.offer.schema.tensors[index]
    layout = _part_layout(contribution.offer, index, box)
    info = EntryInfo(piece_key(renames.get(name, name), part), BY_CODE[dtype], layout.shape, layout)
    return Entry(info, partial(contribution.chunks, index, layout))


def _blob_entry(contribution: Contribution, index: int, place: int) -> Entry:
    name, kind, _ = contribution.offer.schema.values[index]
    key = attachment_key(name) if kind == "attachment" else value_key(name, place)
    return blob_entry(key, _content(contribution.values[index]))
