"""Reads into a state's tensors: straight where they are plain memory, and else through a staging buffer."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch

from shardfmt.engine.source import Request
from shardfmt.engine.tensors import memory_of
from shardfmt.layout.layout import window
from shardfmt.training.transfer import copying, follow_queued_work, is_plain, spread, staging
from shardfmt.training.wants import Fill

_STAGING_BYTES = 32 << 20  # enough for every reading thread to have a request under way
_ALIGNMENT = 64

_Part = tuple[Fill, int, int, int]  # elements `start` to `stop` of a fill, and where they are staged


def fill_tensors(fills: Sequence[Fill], read: Callable[[list[Request]], None]) -> None:
    direct: list[Fill] = []
    staged: list[Fill] = []
    for fill in fills:
        plain = fill.tensor.dtype is fill.held.dtype and is_plain(fill.held.tensor)
        (direct if plain else staged).append(fill)
    # Writing through raw memory would hide the change from autograd's checks.
    torch.autograd.graph.increment_version([fill.held.tensor for fill in fills])
    read([Request(tensor, held.layout, memory_of(held.tensor)) for _, tensor, held in direct])
    if staged:
        follow_queued_work(fill.held.tensor for fill in staged)
        with staging(_STAGING_BYTES, any(fill.held.tensor.is_cuda for fill in staged)) as buffer:
            for wave in _waves(staged):
                _fill_wave(wave, buffer, read)


def _waves(fills: Sequence[Fill]) -> Iterator[list[_Part]]:
    wave: list[_Part] = []
    used = 0
    for fill in fills:
        start, count, itemsize = 0, fill.held.layout._numel, fill.tensor.dtype.itemsize
        while start < count:
            stop = min(start + (_STAGING_BYTES - used) // itemsize, count)
            wave.append((fill, start, stop, used))
            used += -(-(stop - start) * itemsize // _ALIGNMENT) * _ALIGNMENT
            start = stop
            if used == _STAGING_BYTES:
                yield wave
                wave, used = [], 0
    if wave:
        yield wave


def _fill_wave(wave: list[_Part], buffer: torch.Tensor, read: Callable[[list[Request]], None]) -> None:
    slices = [slice(at, at + (stop - start) * fill.tensor.dtype.itemsize) for fill, start, stop, at in wave]
    memory = memory_of(buffer)
    parts = list(zip(wave, slices, strict=True))
    read(
        [
            Request(f.tensor, window(f.held.layout, start, stop), memory[where])
            for (f, start, stop, _), where in parts
        ]
    )
    for device, run in groupby(parts, key=lambda part: part[0][0].held.tensor.device):
        with copying(device):
            for (fill, start, _, _), where in run:
                spread(buffer[where], fill.tensor.dtype, fill.held, start)
