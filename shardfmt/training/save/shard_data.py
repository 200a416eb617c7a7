"""Gives the engine the bytes of this rank's shards, straight from the trainer's tensors."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from shardfmt.engine.tensors import memory_of
from shardfmt.engine.write.global_plan import Assignment
from shardfmt.engine.write.shard_data import PieceBytes, ShardPart, Unstaged
from shardfmt.training.device.to_host import HostReader, TensorElements, lies_in_host_memory
from shardfmt.training.save import replicas
from shardfmt.training.save.flatten import FlatState
from shardfmt.training.save.replicas import ReplicaCheck


class LocalShardData:
    """The `ShardData` of a blocking save. Tensors go by their index in `flat_state.tensors`."""

    live = True
    """Whether the tensors are the trainer's own."""

    def __init__(self, flat_state: FlatState, check: ReplicaCheck) -> None:
        self._flat_state = flat_state
        self._check = check

    def unstaged(self) -> Unstaged | None:
        return None

    def prepare(self, assignment: Assignment, save_id: str, seed: str) -> None:
        pass

    def piece_bytes(self, parts: Sequence[ShardPart]) -> list[PieceBytes]:
        shards = self._flat_state.tensors
        found: list[PieceBytes] = []
        to_copy = []  # the numbers of the parts that need a buffer
        for part in parts:
            shard = shards[part.tensor]
            if not lies_in_host_memory(shard.tensor, shard.layout, part.layout):
                to_copy.append(len(found))
            found.append(PieceBytes(partial(_in_one_chunk, shard.tensor), self.live))
        reader = HostReader(self._selections([parts[number] for number in to_copy]))
        for selection, number in enumerate(to_copy):
            found[number] = PieceBytes(partial(reader.chunks, selection), live=False)
        return found

    def digests(self, parts: Sequence[ShardPart], seed: str) -> Iterator[str]:
        return replicas.digests(self._selections(parts), self._check, seed)

    def _selections(self, parts: Sequence[ShardPart]) -> list[TensorElements]:
        shards = self._flat_state.tensors
        return [
            TensorElements(shards[part.tensor].tensor, shards[part.tensor].layout, part.layout)
            for part in parts
        ]


def _in_one_chunk(tensor: torch.Tensor) -> list[memoryview]:
    return [memory_of(tensor)]
