"""Reads into a state's tensors: straight where they are plain memory, and else through a ring of buffers.

Each thread takes a buffer, reads and checks its bytes, queues the copy to the device, and goes on to the
next. So there are as many reads under way as for tensors in host memory, and nothing waits for a copy until
the end.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardfmt.engine.progress import Meter
from shardfmt.engine.read.fetcher import OpenStores
from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.tensors import is_plain, memory_of
from shardfmt.engine.threads import run_all
from shardfmt.layout.layout import window
from shardfmt.training.device.from_host import copy_into_shard
from shardfmt.training.device.ring import BufferRing, HostBuffer, element_ranges, pack
from shardfmt.training.device.streams import follow_queued_work, has_streams
from shardfmt.training.load.plan import TensorLoad

SharedRead = Callable[[list[Request]], None]
"""Reads together with other ranks, which pass each other the blocks that several of them need."""

_TENSORS_AT_A_TIME = 4096  # the plan of their reads takes about a kilobyte for each
_SPARE_BUFFERS = 2  # are being copied from while every thread reads into another
_SHARED_BUFFERS = 6  # are filled by one shared read


class _LoadPart(NamedTuple):
    """Elements `start` to `stop` of a tensor to load."""

    load: TensorLoad
    start: int
    stop: int


_Contents = list[tuple[_LoadPart, slice]]
"""The parts in one buffer, and their places in it."""


def read_tensors(
    loads: Sequence[TensorLoad], source: Source, meter: Meter, shared_read: SharedRead | None = None
) -> None:
    """Fill every tensor. When this returns or raises, no copy is under way any more."""
    direct: list[TensorLoad] = []
    staged: list[TensorLoad] = []
    for load in loads:
        shard = load.shard
        if load.tensor.dtype is shard.dtype and is_plain(shard.tensor):
            direct.append(load)
        else:
            staged.append(load)
    # Writing through raw memory would hide the change from autograd's checks.
    torch.autograd.graph.increment_version([load.shard.tensor for load in loads])
    follow_queued_work(load.shard.tensor for load in staged)
    if shared_read is None:
        for first in range(0, len(direct), _TENSORS_AT_A_TIME):
            source.read(_direct_requests(direct[first : first + _TENSORS_AT_A_TIME]), meter)
        _read_staged(staged, source, meter)
    else:
        shared_read(_direct_requests(direct))
        _read_staged_together(staged, shared_read)


def _direct_requests(loads: Sequence[TensorLoad]) -> list[Request]:
    return [Request(load.tensor, load.shard.layout, memory_of(load.shard.tensor)) for load in loads]


def _read_staged(loads: Sequence[TensorLoad], source: Source, meter: Meter) -> None:
    devices = {load.shard.tensor.device for load in loads}
    threads = source.threads
    if not all(device.type == "cpu" or has_streams(device) for device in devices):
        threads = 1  # a device without streams, such as Apple's, may not be used from several threads
    if source.catalogue.files:  # so that the threads do not each read the same header
        needed = (source.pieces_for(load.tensor, load.shard.layout) for load in loads)
        source.open_files(piece.file for pieces in needed for piece in pieces)
    packed = list(pack(_parts(loads)))
    with BufferRing(threads + _SPARE_BUFFERS, packed, devices) as ring, OpenStores() as stores:

        def read_and_copy(contents: _Contents) -> None:
            buffer = ring.take()
            try:
                source.read_on_this_thread(_requests(contents, buffer), stores, meter)
                _queue_copies(contents, buffer)
            finally:
                ring.give_back(buffer)

        run_all(read_and_copy, packed, threads)


def _read_staged_together(loads: Sequence[TensorLoad], shared_read: SharedRead) -> None:
    """Ranks take the steps of a shared read together, so one thread makes them, for several buffers each."""
    packed = list(pack(_parts(loads)))
    with BufferRing(
        _SHARED_BUFFERS + _SPARE_BUFFERS, packed, {load.shard.tensor.device for load in loads}
    ) as ring:
        for first in range(0, len(packed), _SHARED_BUFFERS):
            batch = [(contents, ring.take()) for contents in packed[first : first + _SHARED_BUFFERS]]
            try:
                shared_read(
                    [request for contents, buffer in batch for request in _requests(contents, buffer)]
                )
                for contents, buffer in batch:
                    _queue_copies(contents, buffer)
            finally:
                for _, buffer in batch:
                    ring.give_back(buffer)


def _parts(loads: Sequence[TensorLoad]) -> Iterator[tuple[_LoadPart, int]]:
    """The parts of all tensors, with their sizes in bytes."""
    for load in loads:
        itemsize = load.tensor.dtype.itemsize
        for start, stop in element_ranges(load.shard.layout._numel, itemsize):
            yield _LoadPart(load, start, stop), (stop - start) * itemsize


def _requests(contents: _Contents, buffer: HostBuffer) -> list[Request]:
    return [
        Request(load.tensor, window(load.shard.layout, start, stop), buffer.memory[place])
        for (load, start, stop), place in contents
    ]


def _queue_copies(contents: _Contents, buffer: HostBuffer) -> None:
    for device, on_device in itertools.groupby(contents, lambda item: item[0].load.shard.tensor.device):
        with buffer.copies.on(device) as non_blocking:
            for (load, start, _), place in on_device:
                data = buffer.tensor[place]
                copy_into_shard(load.name, load.shard, start, data, load.tensor.dtype, non_blocking)
