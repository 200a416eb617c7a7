"""The data of an asynchronous save: copied on the trainer's thread, and given to the engine on another."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait

import torch

from shardfmt.engine.write.global_plan import Assignment
from shardfmt.engine.write.shard_data import ShardPart, Unstaged
from shardfmt.errors import MismatchError, list_some
from shardfmt.storage.activity import report_activity
from shardfmt.training.device.streams import QueuedCopies, has_streams
from shardfmt.training.device.to_host import TensorElements
from shardfmt.training.save import replicas
from shardfmt.training.save.flatten import FlatState
from shardfmt.training.save.overlap import OverlappedCopies
from shardfmt.training.save.replicas import ReplicaCheck, ReplicaHistory, Skips
from shardfmt.training.save.shard_data import LocalShardData
from shardfmt.training.save.staging import StagingBuffers, queue_copies

_MIN_SKIPPED_TENSOR_BYTES = 64 << 10  # a smaller replica is as quick to copy as to hash
_MIN_REPLICATED_BYTES = 8 << 20  # with fewer in all, it does not pay to wait for a plan

# How long the trainer waits for a plan before it stages everything. The more memory is at stake, the longer.
_MIN_PATIENCE_SECONDS = 2.0
_MAX_PATIENCE_SECONDS = 60.0
_PATIENCE_BYTES_A_SECOND = 200e6

_NO_MEMORY = torch.empty(0, device="meta")


class StagedShardData(LocalShardData):
    """The `ShardData` of an asynchronous save.

    The trainer's thread calls `stage`. The save's thread starts after that, or during it if the trainer needs
    a plan. The first round can drop tensors and so change their indices, so this class goes by their
    *positions* from before that.
    """

    live = False

    def __init__(
        self, flat_state: FlatState, check: ReplicaCheck, overlap: bool, ranks: int, timeout: float
    ) -> None:
        super().__init__(flat_state, check)
        self.history = ReplicaHistory()
        """What this save leaves for the next."""
        self._shards = list(flat_state.tensors)
        self._forms = [
            (name, shard.dtype, shard.layout)
            for name, shard in zip(flat_state.names, self._shards, strict=True)
        ]
        self._overlapping = self._find_overlapping() if overlap else {}
        flat_state.forget_state()

        replicated_bytes = 0
        if ranks > 1 and check != "all":
            replicated_bytes = sum(
                shard.tensor.nbytes for shard in self._shards if replicas.may_be_replicated(shard, ranks)
            )
        self._worth_skipping = replicated_bytes >= _MIN_REPLICATED_BYTES
        patience = _MIN_PATIENCE_SECONDS + replicated_bytes / _PATIENCE_BYTES_A_SECOND
        self._patience = min(patience, _MAX_PATIENCE_SECONDS, timeout / 4)

        self._from_last_plan: Skips | None = None
        self._from_own_plan: Skips | None = None
        self._digests: dict[int, str] = {}  # of the replicas that were not staged, by position
        self._overlapped: OverlappedCopies | None = None
        self._staged: Future[None] = Future()
        self._thread_may_start = threading.Event()

    def _find_overlapping(self) -> dict[int, list[torch.Tensor]]:
        """By position, the tensors that only an optimizer's step changes: each as every object for it."""
        found = {}
        for position, shard in enumerate(self._shards):
            if shard.stepped and has_streams(shard.tensor.device) and not shard.tensor.is_inference():
                objects = (shard.tensor, shard.original)
                found[position] = [each for each in objects if isinstance(each, torch.Tensor)]
        return found

    def stage(self, buffers: StagingBuffers, earlier: ReplicaHistory | None) -> None:
        """On the trainer's thread: copy what this rank may have to write, and hash the other replicas."""
        try:
            skips = self._choose_skips(earlier) if self._worth_skipping else None
            if skips is not None:
                self._hash_and_drop(skips)
            self._copy(buffers)
        except BaseException as error:
            self._staged.set_exception(error)
            if not isinstance(error, Exception):  # any other is raised by the save, on every rank
                raise
        else:
            self._staged.set_result(None)
        finally:
            self._thread_may_start.set()

    def _choose_skips(self, earlier: ReplicaHistory | None) -> Skips | None:
        # All ranks must go by the same plan. So this waits for the last save's, though it knows an older one.
        if earlier is not None and earlier.settled.wait(self._patience):
            self.history.skips = earlier.skips  # stays so if a manager skips this save
            if earlier.skips is not None and earlier.skips.forms == self._forms:
                self._from_last_plan = earlier.skips
                return earlier.skips
        self._thread_may_start.set()
        self.history.settled.wait(self._patience)
        return self._from_own_plan

    def _hash_and_drop(self, skips: Skips) -> None:
        positions = sorted(skips.positions)
        layouts = [self._forms[position][2] for position in positions]
        selections = [
            TensorElements(self._shards[position].tensor, layout, layout)
            for position, layout in zip(positions, layouts, strict=True)
        ]
        self._digests = dict(
            zip(positions, replicas.digests(selections, self._check, skips.seed), strict=True)
        )
        for position in positions:
            self._shards[position].tensor = _NO_MEMORY
            self._overlapping.pop(position, None)

    def _copy(self, buffers: StagingBuffers) -> None:
        positions = [position for position in range(len(self._shards)) if position not in self._digests]
        tensors = [self._shards[position].tensor for position in positions]
        host_copies = buffers.room_for(tensors)
        at_once: list[tuple[torch.Tensor, torch.Tensor]] = []
        overlapping: list[tuple[torch.Tensor, torch.Tensor]] = []
        for position, tensor, host_copy in zip(positions, tensors, host_copies, strict=True):
            pairs = overlapping if position in self._overlapping else at_once
            pairs.append((tensor, host_copy))
            self._shards[position].tensor = host_copy
        first, later = QueuedCopies(), QueuedCopies()
        try:
            queue_copies(at_once, first)
            queue_copies(overlapping, later)
        finally:  # also after a failure, since the buffers may be freed next
            watched = {self._forms[position][0]: objects for position, objects in self._overlapping.items()}
            self._overlapping = {}
            if watched:
                self._overlapped = OverlappedCopies(later, watched)
            first.wait()

    def wait_until_needed(self) -> None:
        """On the save's thread, first: wait until the trainer needs a plan, or has staged the state."""
        self._thread_may_start.wait()
        if self._staged.done():
            self.wait_for_copies()

    def wait_for_copies(self) -> None:
        """Wait until nothing writes to the staging buffers any more."""
        while wait([self._staged], timeout=0.1).not_done:
            report_activity()
        if self._overlapped is not None:
            self._overlapped.wait()

    def unstaged(self) -> Unstaged | None:
        if self._from_last_plan is None:
            return None
        skipped = self._from_last_plan.positions
        indices = [index for index, position in enumerate(self._positions()) if position in skipped]
        return Unstaged.of(indices, self._from_last_plan.seed)

    def prepare(self, assignment: Assignment, save_id: str, seed: str) -> None:
        """Tell the trainer and the next save what they can skip, and wait for the copies."""
        positions = self._positions()
        needed_whole = {piece.tensor for file in assignment.files for piece in file.pieces}
        needed_whole |= {
            index for check in assignment.checks if check.box is not None for index in check.tensors
        }
        if self._worth_skipping:
            compared = {index for check in assignment.checks for index in check.tensors}
            skippable = [positions[index] for index in compared - needed_whole]
            skipped = frozenset(position for position in skippable if self._is_large(position))
            self._from_own_plan = Skips(self._forms, skipped, seed)
            self.history.skips = Skips(self._forms, skipped, save_id)
        self.history.settled.set()

        self.wait_for_copies()
        self._staged.result()
        if self._overlapped is not None:
            self._overlapped.check()
        lacking = sorted(self._digests.keys() & {positions[index] for index in needed_whole})
        if lacking:
            names = list_some(self._forms[position][0] for position in lacking)
            raise MismatchError(
                f"this rank did not copy {names}, since another rank wrote that in the last save, and now "
                "no longer holds the same elements. Nothing was committed; the next save plans afresh"
            )

    def digests(self, parts: Sequence[ShardPart], seed: str) -> Iterator[str]:
        positions = self._positions()
        of_copies = super().digests(
            [part for part in parts if positions[part.tensor] not in self._digests], seed
        )
        for part in parts:
            yield self._digests.get(positions[part.tensor]) or next(of_copies)

    def _is_large(self, position: int) -> bool:
        _, dtype, layout = self._forms[position]
        return layout._numel * dtype.itemsize >= _MIN_SKIPPED_TENSOR_BYTES

    def _positions(self) -> list[int]:
        """The position of each tensor, by the index that the engine knows it by."""
        by_identity = {id(shard): position for position, shard in enumerate(self._shards)}
        return [by_identity[id(shard)] for shard in self._flat_state.tensors]
