"""Finds the weight that an unnamed master belongs to, by comparing their values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import UnsupportedError, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.dtypes import DType
from shardfmt.interop.reassembly.samples import SAMPLE_ELEMENTS, Sample, rounded, take_sample
from shardfmt.interop.torch_save.read import small_read_threads
from shardfmt.layout import Layout
from shardfmt.layout.layout import whole_layout, window


class ParameterShard(NamedTuple):
    """What one model-parallel rank holds of a weight."""

    name: str
    layout: Layout


Choose = Callable[[Sequence[ParameterShard], ParameterShard | None], ParameterShard]
"""Picks one of several shards with equal values, given the shard that came before, or refuses."""


def refuse_twins(twins: Sequence[ParameterShard], previous: ParameterShard | None) -> ParameterShard:
    """The `Choose` for optimizers whose order of parameters is unknown."""
    names = list_some([shard.name for shard in twins], 3)
    raise UnsupportedError(f"its state has no names, and {names} have equal values, so either may own it")


class OwnerSearch:
    """Weights' shards, indexed by their first elements. Safe to use from several threads."""

    def __init__(self, source: Source, shards: Mapping[ParameterShard, TensorInfo]) -> None:
        """Each shard comes with its whole weight, or with a tensor that holds just that shard."""

        def sample_of(shard: ParameterShard) -> Sample:
            is_alone = shards[shard].shape == shard.layout.shape
            return take_sample(source, shards[shard], None if is_alone else shard.layout)

        self._source = source
        listed = [shard for shard, weight in shards.items() if shard.layout._numel and weight.dtype.floating]
        samples = run_all(sample_of, listed, small_read_threads(source.store))
        self.samples = dict(zip(listed, samples, strict=True))
        self._by_head: defaultdict[tuple[DType, bytes | None], list[ParameterShard]] = defaultdict(list)
        for shard, sample in self.samples.items():
            self._by_head[sample.dtype, sample.head].append(shard)
        self._head_forms = {(each.dtype, min(each.numel, SAMPLE_ELEMENTS)) for each in samples}

    def _starting_as(self, master: Sample) -> list[ParameterShard]:
        found = []
        for dtype, count in self._head_forms:
            if count <= master.numel:
                head = rounded(master.head[: count * master.dtype.itemsize], master.dtype, dtype)
                found += self._by_head.get((dtype, head), [])
        return found

    def owners_of(self, masters: Sequence[TensorInfo], choose: Choose) -> list[ParameterShard]:
        """The owner of each master, where those have their shards' shapes.

        They are taken from the last to the first, so that `choose` meets them in the order of a bucket.
        """
        owners: list[ParameterShard] = []
        for position, master in reversed(list(enumerate(masters))):
            sample = take_sample(self._source, master)
            fitting = [
                shard
                for shard in self._starting_as(sample)
                if shard.layout.shape == master.shape and sample.rounds_to(self.samples[shard])
            ]
            unused = [shard for shard in fitting if shard not in owners]
            if not unused:
                raise UnsupportedError(
                    f"its state has no names, and master number {position}, rounded, equals no weight"
                )
            owners.append(_pick(unused, owners[-1] if owners else None, choose))
        return owners[::-1]

    def walk(
        self, masters: TensorInfo, alignment: int, choose: Choose, before: Sequence[ParameterShard] = ()
    ) -> dict[ParameterShard, int]:
        """Where each shard starts in a flat tensor of masters. All of that tensor must be accounted for.

        A shard starts at the next multiple of `alignment`. Where buckets were joined without their padding,
        it starts right after the shard before it, and the multiples count from there on. `before` has the
        shards of the buckets before this one.
        """
        starts: dict[ParameterShard, int] = {}
        used, previous = set(before), before[-1] if before else None
        position = origin = 0
        while position < masters.shape[0]:
            aligned = position + (origin - position) % alignment
            if aligned == masters.shape[0]:  # only padding is left
                break
            start, fitting = aligned, self._fitting_at(masters, aligned, used)
            if not fitting and aligned != position:
                start = origin = position
                fitting = self._fitting_at(masters, start, used)
            if not fitting:
                after = f", after {previous.name}," if previous else ""
                raise UnsupportedError(
                    f"its state has no names, and the masters from element {position} on{after} equal no "
                    "weight when rounded, so their order cannot be proved"
                )
            previous = _pick(fitting, previous, choose)
            starts[previous] = start
            used.add(previous)
            position = start + previous.layout._numel
        return starts

    def _fitting_at(
        self, masters: TensorInfo, start: int, used: Container[ParameterShard]
    ) -> list[ParameterShard]:
        """The shards whose masters can start at `start`. Short ones may fit by chance, so long ones win."""
        whole, room = whole_layout(masters.shape), masters.shape[0] - start
        if room <= 0:
            return []
        head = take_sample(self._source, masters, window(whole, start, start + min(room, SAMPLE_ELEMENTS)))
        unused = [shard for shard in self._starting_as(head) if shard not in used]
        for numel in sorted({shard.layout._numel for shard in unused}, reverse=True):
            if numel <= room:
                sample = take_sample(self._source, masters, window(whole, start, start + numel))
                if fitting := [shard for shard in unused if sample.rounds_to(self.samples[shard])]:
                    return fitting
        return []


def _pick(
    fitting: Sequence[ParameterShard], previous: ParameterShard | None, choose: Choose
) -> ParameterShard:
    if len(fitting) == 1:
        return fitting[0]
    return choose(fitting, previous)
