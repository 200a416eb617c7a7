"""Reads the bytes of tensors for a save. The next buffer is copied while this one is hashed and written."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from shardfmt.engine.tensors import as_integers, is_plain, memory_of
from shardfmt.layout import Layout, Planner
from shardfmt.layout.layout import window
from shardfmt.training.device.ring import BufferRing, HostBuffer, element_ranges, pack

_BUFFERS = 2  # a copy is far quicker than a write, so one buffer ahead is enough


class Runs(NamedTuple):
    """`number` runs of `length` elements each. The first begins at `start`, and each `stride` after it."""

    start: int
    length: int
    number: int = 1
    stride: int = 0

    def starts(self) -> list[int]:
        return [self.start + index * self.stride for index in range(self.number)]


class TensorElements(NamedTuple):
    """Elements of a local tensor, counted in the row-major order of `layout`."""

    tensor: torch.Tensor
    own_layout: Layout
    """What the tensor holds."""
    layout: Layout
    """The same, or a part of that."""
    runs: Sequence[Runs] | None = None
    """A sample, each of whose items fits a buffer. None selects all elements."""


class _SelectionPart(NamedTuple):
    """As much of a selection as goes into one buffer."""

    selection: TensorElements
    runs: Runs


class HostReader:
    """Gives the bytes of several selections, copying ahead while they are asked for in order.

    Padding reads as zero.
    """

    def __init__(self, selections: Sequence[TensorElements]) -> None:
        self._selections = selections
        self._copied = {
            number: selection
            for number, selection in enumerate(selections)
            if not lies_in_host_memory(selection.tensor, selection.own_layout, selection.layout)
        }
        self._following = dict(itertools.pairwise(self._copied))
        self._chunks: Iterator[memoryview] = iter(())
        self._up_next: int | None = None  # the selection with which `_chunks` goes on

    def chunks(self, number: int) -> Iterator[memoryview]:
        """The bytes of one selection. Each chunk is valid until the next is asked for."""
        selection = self._selections[number]
        if number not in self._copied:
            yield from _own_memory(selection)
            return
        if number != self._up_next:  # the first, or an upload has begun anew
            self._chunks = _copy_through_ring(
                [each for later, each in self._copied.items() if later >= number]
            )
        self._up_next = None
        yield from itertools.islice(self._chunks, len(_cut_to_buffers(selection)))
        self._up_next = self._following.get(number)


def _is_all_of_shard(own_layout: Layout, layout: Layout) -> bool:
    return (layout is own_layout or layout == own_layout) and layout._real == layout._numel


def lies_in_host_memory(tensor: torch.Tensor, own_layout: Layout, layout: Layout) -> bool:
    """Whether the memory of a tensor that holds `own_layout` is just the bytes to store for `layout`."""
    return is_plain(tensor) and _is_all_of_shard(own_layout, layout)


def _own_memory(selection: TensorElements) -> Iterator[memoryview]:
    memory = memory_of(selection.tensor)
    if selection.runs is None:
        yield memory
        return
    itemsize = selection.tensor.element_size()
    for runs in selection.runs:
        for start in runs.starts():
            yield memory[start * itemsize : (start + runs.length) * itemsize]


def _cut_to_buffers(selection: TensorElements) -> Sequence[Runs]:
    if selection.runs is not None:
        return selection.runs
    ranges = element_ranges(selection.layout._numel, selection.tensor.element_size())
    return [Runs(start, stop - start) for start, stop in ranges]


def _copy_through_ring(selections: list[TensorElements]) -> Iterator[memoryview]:
    """Yield the chunks of all selections in order."""
    parts = [
        (_SelectionPart(selection, runs), runs.number * runs.length * selection.tensor.element_size())
        for selection in selections
        for runs in _cut_to_buffers(selection)
    ]
    waiting = deque(pack(parts))
    under_way: deque[tuple[HostBuffer, list[tuple[_SelectionPart, slice]]]] = deque()
    ring = BufferRing(_BUFFERS, waiting, {each.tensor.device for each in selections})
    while waiting or under_way:
        while waiting and len(under_way) < _BUFFERS:
            buffer, contents = ring.take(), waiting.popleft()
            _queue_copies(contents, buffer)
            under_way.append((buffer, contents))
        buffer, contents = under_way.popleft()
        buffer.copies.wait()
        for _, place in contents:
            yield buffer.memory[place]
        ring.give_back(buffer)


def _queue_copies(contents: list[tuple[_SelectionPart, slice]], buffer: HostBuffer) -> None:
    for device, on_device in itertools.groupby(contents, lambda item: item[0].selection.tensor.device):
        with buffer.copies.on(device) as non_blocking:
            for part, place in on_device:
                _copy_runs(part.selection, part.runs, buffer.tensor[place], non_blocking)


def _copy_runs(selection: TensorElements, runs: Runs, buffer: torch.Tensor, non_blocking: bool) -> None:
    source = as_integers(selection.tensor)
    target = buffer.view(source.dtype).view(runs.number, runs.length)
    if source.is_contiguous() and _is_all_of_shard(selection.own_layout, selection.layout):
        offset = int(source.storage_offset()) + runs.start
        target.copy_(source.as_strided(target.shape, (runs.stride, 1), offset), non_blocking=non_blocking)
        return
    planner = Planner([selection.own_layout], [source.stride()])
    for row, start in zip(target, runs.starts(), strict=True):
        _copy_window(source, planner, window(selection.layout, start, start + runs.length), row, non_blocking)


def _copy_window(
    source: torch.Tensor, planner: Planner, part: Layout, target: torch.Tensor, non_blocking: bool
) -> None:
    """Copy any part of a strided or padded tensor into the flat tensor `target`."""
    if part._real < part._numel:
        target.zero_()
    for copy in planner.plan(part).copies.get(0, ()):
        # The planner orders dimensions by the source's strides. In the target's order, a transposed tensor
        # lands in contiguous memory, which a device can fill without blocking.
        order = sorted(range(len(copy.size)), key=lambda dim: -copy.target_strides[dim])
        origin = source.as_strided(copy.size, copy.source_strides, source.storage_offset() + copy.source)
        place = target.as_strided(copy.size, copy.target_strides, target.storage_offset() + copy.target)
        place, origin = place.permute(order), origin.permute(order)
        place.copy_(origin, non_blocking=non_blocking and place.is_contiguous())
