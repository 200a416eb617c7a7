"""A ring of host buffers, so that one is copied while others are read, hashed or written."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

import torch

from shardfmt.engine.tensors import memory_of
from shardfmt.integers import round_up
from shardfmt.training.device.streams import QueuedCopies, has_streams

# One request to an object store, and a size that torch's pinned allocator does not pad.
BUFFER_BYTES = 8 << 20
ALIGNMENT = 64  # of each tensor within a buffer: a cache line, and a multiple of every element size

T = TypeVar("T")


class HostBuffer:
    """One buffer of a ring, and the copies that still use it."""

    def __init__(self, nbytes: int, pinned: bool) -> None:
        with torch.inference_mode(False):  # or no other thread could write to it
            self.tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self.memory = memory_of(self.tensor)
        self.copies = QueuedCopies()


class BufferRing:
    """Lends up to `count` buffers, the one that came back first before the others. Threads may share it.

    It lives for one call. torch keeps pinned memory that is freed, so the next ring costs nothing to make.
    As a context manager, it waits for all copies at its end.
    """

    def __init__(
        self, count: int, packed: Iterable[list[tuple[T, slice]]], devices: Iterable[torch.device]
    ) -> None:
        """`packed` is what `pack` gave, from which the buffers take their size."""
        self._unmade = count
        self._nbytes = max((contents[-1][1].stop for contents in packed), default=0)
        self._pinned = any(map(has_streams, devices))
        self._returned: deque[HostBuffer] = deque()
        self._lock = threading.Lock()

    def take(self) -> HostBuffer:
        """Borrow a buffer that no copy uses any more. At most `count` may be out at once."""
        with self._lock:
            if self._unmade:
                self._unmade -= 1
                return HostBuffer(self._nbytes, self._pinned)
            buffer = self._returned.popleft()
        buffer.copies.wait()
        return buffer

    def give_back(self, buffer: HostBuffer) -> None:
        """Return a buffer. Copies from it may still be queued."""
        with self._lock:
            self._returned.append(buffer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for buffer in self._returned:
            buffer.copies.wait()


def pack(parts: Iterable[tuple[T, int]]) -> Iterator[list[tuple[T, slice]]]:
    """Pack parts, each with its size of up to `BUFFER_BYTES`, into buffers in order.

    Yields the parts of each buffer, with their places in it.
    """
    packed: list[tuple[T, slice]] = []
    used = 0
    for part, nbytes in parts:
        if used + nbytes > BUFFER_BYTES:
            yield packed
            packed, used = [], 0
        packed.append((part, slice(used, used + nbytes)))
        used += round_up(nbytes, ALIGNMENT)
    if packed:
        yield packed


def element_ranges(count: int, itemsize: int) -> Iterator[tuple[int, int]]:
    """Cut `count` elements into ranges that each fit a buffer."""
    step = BUFFER_BYTES // itemsize
    for start in range(0, count, step):
        yield start, min(start + step, count)
