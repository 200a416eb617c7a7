"""Moves elements between bytes and tensors that are not plain memory: strided, cast, or on a GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from shardfmt.engine.tensors import memory_of
from shardfmt.format.dtypes import DType
from shardfmt.layout import Layout, Planner
from shardfmt.layout.boxes import box_shape, volume, window_boxes
from shardfmt.layout.layout import window
from shardfmt.training.held import Held

WINDOW_BYTES = 8 << 20

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_spare: dict[tuple[int, bool], list[torch.Tensor]] = {}  # needs no lock, so a fork cannot break it


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory is its elements, in order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


@contextmanager
def staging(nbytes: int, pinned: bool) -> Iterator[torch.Tensor]:
    """A buffer that is kept for the next use, since fresh pages are slow and pinned ones far slower."""
    spare = _spare.setdefault((nbytes, pinned), [])
    try:
        buffer = spare.pop()
    except IndexError:
        buffer = host_tensor((nbytes,), torch.uint8, pinned)
    try:
        yield buffer
    finally:
        spare.append(buffer)


def host_tensor(shape: Iterable[int], dtype: torch.dtype, pinned: bool) -> torch.Tensor:
    with torch.inference_mode(False):  # or no other thread could write to it
        return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=pinned)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def follow_queued_work(tensors: Iterable[torch.Tensor]) -> None:
    """Order copies of `tensors` after all that the calling thread has queued on their devices."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        _side_stream(device).wait_stream(torch.cuda.current_stream(device))


@contextmanager
def copying(device: torch.device) -> Iterator[None]:
    """Copies in this block run beside the trainer's stream, and are done when it ends."""
    with torch.inference_mode():  # which also permits writing to parameters and to inference tensors
        if device.type != "cuda":
            yield
            return
        stream = _side_stream(device)
        try:
            # A new thread starts on device 0, and must not open a context there.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every device copies bit for bit whatever the dtype."""
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.detach() if lazy else tensor.detach().view(_INTEGERS[tensor.element_size()])


def gather(held: Held, layout: Layout, ranges: Iterable[tuple[int, int]]) -> Iterator[memoryview]:
    """Ranges of the elements of `layout`, which lies within the tensor's own. Padding comes out as zero."""
    tensor, itemsize = held.tensor, held.dtype.itemsize
    if layout == held.layout and layout._real == layout._numel and is_plain(tensor):
        memory = memory_of(tensor)
        yield from (memory[start * itemsize : stop * itemsize] for start, stop in ranges)
        return
    planner, step = Planner([held.layout], [tensor.stride()]), WINDOW_BYTES // itemsize
    with staging(WINDOW_BYTES, tensor.is_cuda) as buffer:
        for first, end in ranges:
            for start in range(first, end, step):
                part = window(layout, start, min(start + step, end))
                _gather_window(tensor, planner, part, buffer[: part._numel * itemsize])
                yield memory_of(buffer)[: part._numel * itemsize]


def _gather_window(tensor: torch.Tensor, planner: Planner, part: Layout, buffer: torch.Tensor) -> None:
    with copying(tensor.device):
        if part._real < part._numel:
            buffer.zero_()
        source = raw(tensor)
        target = buffer.view(source.dtype)
        for copy in planner.plan(part).copies.get(0, ()):
            origin = source.as_strided(copy.size, copy.source_strides, source.storage_offset() + copy.source)
            place = target.as_strided(copy.size, copy.target_strides, copy.target)
            place.copy_(origin, non_blocking=tensor.is_cuda and copy.contiguous)


def spread(buffer: torch.Tensor, stored: DType, held: Held, start: int) -> None:
    """Copy bytes of the dtype `stored` into the tensor, from its row-major element `start` on."""
    target = raw(held.tensor) if stored is held.dtype else held.tensor.detach()
    source = buffer.view(target.dtype if stored is held.dtype else stored.to_torch())
    done = 0
    for box in window_boxes(tuple(target.shape), start, start + len(source)):
        part = source[done : done + volume(box)].view(box_shape(box))
        target[tuple([slice(*bounds) for bounds in box])].copy_(part, non_blocking=target.is_cuda)
        done += volume(box)
