"""Replicas: how they are compared, and which of them an asynchronous save need not stage.

One rank writes each replicated tensor, and the others only compare it. The last plan tells which rank does
what, so a rank copies just what it writes. Of the rest it takes the digest during the call.
"""

import math
import random
import threading
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from xxhash import xxh3_64

from shardfmt.format.dtypes import DType
from shardfmt.layout import Layout
from shardfmt.training.device.to_host import HostReader, Runs, TensorElements
from shardfmt.training.state.local_shard import LocalShard

ReplicaCheck = Literal["sample", "all", "none", "warn"]

_ALWAYS_COMPARED_BYTES = 1 << 20
_SAMPLES = 32  # spread over the tensor, and drawn anew for each save
_SAMPLE_ELEMENTS = 1024

TensorForm = tuple[str, DType, Layout]
"""A tensor's name, dtype and layout: all that decides who writes it."""


class Skips(NamedTuple):
    """The replicas that other ranks write under one plan."""

    forms: list[TensorForm]
    """This rank's tensors when the plan was made."""
    positions: frozenset[int]
    """Which of those it need not stage."""
    seed: str
    """Chooses the samples. All ranks have the same."""


class ReplicaHistory:
    """Passes what one asynchronous save learns from its plan on to the trainer's thread."""

    def __init__(self) -> None:
        self.skips: Skips | None = None
        """For the next save. None after a failure, which may have kept the plan from some ranks."""
        self.settled = threading.Event()
        """Set once the save has its plan, or has ended without one."""


def may_be_replicated(shard: LocalShard, ranks: int) -> bool:
    """Whether `ranks` shards of this size would be well over the whole tensor."""
    return shard.layout._real * ranks >= 1.5 * math.prod(shard.layout.unsharded_shape)


def digests(selections: Sequence[TensorElements], check: ReplicaCheck, seed: str) -> Iterator[str]:
    """Hash each selection: whole, or a sample of it that `seed` chooses, as `check` says."""
    shift = random.Random(seed).getrandbits(62)
    reader = HostReader([each._replace(runs=_compared(each, check, shift)) for each in selections])
    for number in range(len(selections)):
        hasher = xxh3_64()
        for chunk in reader.chunks(number):
            hasher.update(chunk)
        yield hasher.hexdigest()


def _compared(selection: TensorElements, check: ReplicaCheck, shift: int) -> list[Runs] | None:
    """The runs of elements to compare, or None for all."""
    count = selection.layout._numel
    if check == "all" or count * selection.tensor.element_size() <= _ALWAYS_COMPARED_BYTES:
        return None
    if check == "none":
        return []
    last_start = count - _SAMPLE_ELEMENTS
    stride = last_start // _SAMPLES
    both_ends = Runs(0, _SAMPLE_ELEMENTS, 2, last_start)
    return [both_ends, Runs(shift % stride, _SAMPLE_ELEMENTS, _SAMPLES, stride)]
