"""Hands one rank's collected state to the engine."""

import random
from collections.abc import Iterable
from typing import Literal

from xxhash import xxh3_64

from shardfmt.engine.offers import Offer
from shardfmt.layout import Layout
from shardfmt.storage import Buffer
from shardfmt.training.collect import Collection
from shardfmt.training.transfer import gather

ReplicaCheck = Literal["sample", "all", "none"]

_ALWAYS_COMPARED_BYTES = 1 << 20
_SAMPLES = 32  # spread over the tensor, and drawn anew for each save
_SAMPLE_ELEMENTS = 1024


class TensorContribution:
    def __init__(self, collection: Collection, offer: Offer, check: ReplicaCheck) -> None:
        self.offer, self.values = offer, collection.values
        self._tensors, self._check = collection.tensors, check

    def chunks(self, tensor: int, layout: Layout) -> Iterable[Buffer]:
        return gather(self._tensors[tensor], layout, [(0, layout._numel)])

    def digest(self, tensor: int, layout: Layout, seed: str) -> str:
        held, count = self._tensors[tensor], layout._numel
        if self._check == "all" or count * held.dtype.itemsize <= _ALWAYS_COMPARED_BYTES:
            ranges = [(0, count)]
        else:
            ranges = _sample(count, seed) if self._check == "sample" else []
        hasher = xxh3_64()
        for chunk in gather(held, layout, ranges):
            hasher.update(chunk)
        return hasher.hexdigest()


def _sample(count: int, seed: str) -> list[tuple[int, int]]:
    """Both ends, and a range in each equal part between."""
    stride = (count - _SAMPLE_ELEMENTS) // _SAMPLES
    shift = random.Random(seed).randrange(stride)
    starts = [0, *range(shift, _SAMPLES * stride, stride), count - _SAMPLE_ELEMENTS]
    return [(start, start + _SAMPLE_ELEMENTS) for start in starts]
