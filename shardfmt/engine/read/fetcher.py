"""Carries out planned reads: on threads, through reused buffers, with files kept open."""

import bisect
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from shardfmt.engine.progress import Meter
from shardfmt.engine.read.blocks import RUN_BYTES
from shardfmt.engine.read.extents import EntryRead
from shardfmt.engine.read.headers import read_fully
from shardfmt.engine.read.requests import (
    RangeRequest,
    buffers_for,
    check_and_copy,
    merge_reads,
    scratch_bytes,
)
from shardfmt.engine.threads import cores, run_all
from shardfmt.storage import Store

_LOCAL_REQUEST_BYTES = RUN_BYTES
_REMOTE_REQUEST_BYTES = 8 << 20  # long enough to hide a request's latency
_REMOTE_GAP_BYTES = 256 << 10  # cheaper to read through than to make another request
_LEAST_BYTES_A_THREAD = 2 << 20  # under a memory limit, fewer threads are better than shorter requests
_MAX_THREADS = 8
# Each read empties the core's cache, so Python is much quicker at preparing many requests in one go.
_REQUESTS_PER_JOB = 32


class OpenStores(ExitStack):
    """A context manager that keeps files open from one read to the next. Threads may share it."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._opened: dict[int, Store] = {}

    def get(self, store: Store) -> Store:
        """The form of `store` to read from."""
        with self._lock:
            if id(store) not in self._opened:
                self._opened[id(store)] = self.enter_context(store.for_many_reads())
            return self._opened[id(store)]


class Fetcher:
    """Reads for one open checkpoint, and counts the bytes. Threads may share it."""

    def __init__(self, remote: bool) -> None:
        self.bytes_read = 0
        self._remote = remote
        if remote:
            self.threads = _MAX_THREADS
            self._request_bytes, self._gap_bytes = _REMOTE_REQUEST_BYTES, _REMOTE_GAP_BYTES
        else:
            self.threads = min(cores(), _MAX_THREADS)
            self._request_bytes, self._gap_bytes = _LOCAL_REQUEST_BYTES, 0
        self._lock = threading.Lock()
        self._spare_buffers: list[memoryview] = []  # shortest first

    def __reduce__(self) -> tuple[object, ...]:
        """Another process starts with a lock, buffers and a count of its own."""
        return Fetcher, (self._remote,)

    def run(self, reads: Sequence[EntryRead], meter: Meter | None, memory: int | None) -> None:
        """Carry out `reads` on several threads, with no more than `memory` bytes of buffers if given."""
        threads, request_bytes = self.threads, self._request_bytes
        if memory is not None:  # the caller streams, and has threads of its own
            affordable = max(memory // _LEAST_BYTES_A_THREAD, 1)
            threads = min(threads, affordable) if self._remote else 1
            request_bytes = min(request_bytes, memory // threads)
        requests_per_job = 1
        if not self._remote:
            total = sum([block.stop - block.start for read in reads for block in read.blocks])
            for_two_jobs_a_thread = total // (2 * threads * request_bytes)
            requests_per_job = min(max(for_two_jobs_a_thread, 1), _REQUESTS_PER_JOB)
        jobs = _in_groups(merge_reads(reads, request_bytes, self._gap_bytes), requests_per_job)
        with OpenStores() as stores:
            run_all(partial(self._run_job, stores, meter), jobs, threads)

    def run_on_this_thread(self, reads: Sequence[EntryRead], stores: OpenStores, meter: Meter | None) -> None:
        """Carry out `reads` in turn, for a caller that spreads its work over threads by itself."""
        if requests := list(merge_reads(reads, self._request_bytes, self._gap_bytes)):
            self._run_job(stores, meter, requests)

    def _run_job(self, stores: OpenStores, meter: Meter | None, requests: list[RangeRequest]) -> None:
        total = 0
        with self.borrowed(max(map(scratch_bytes, requests))) as scratch:
            prepared = [buffers_for(request, scratch) for request in requests]
            for request, (whole_range, per_block) in zip(requests, prepared, strict=True):
                nbytes = request.stop - request.start
                read_fully(stores.get(request.store), request.file, request.start, whole_range, nbytes)
                total += nbytes + check_and_copy(request.items, per_block)
        self.count(total)
        if meter is not None:
            meter.advance(total)

    def count(self, nbytes: int) -> None:
        with self._lock:
            self.bytes_read += nbytes

    @contextmanager
    def borrowed(self, nbytes: int) -> Iterator[memoryview]:
        """Lend a buffer of at least `nbytes`. They are reused: a fresh page costs more than a copy."""
        if not nbytes:
            yield memoryview(bytearray())
            return
        buffer = self._take_spare(nbytes) or memoryview(bytearray(nbytes))
        yield buffer
        with self._lock:
            bisect.insort(self._spare_buffers, buffer, key=len)

    def _take_spare(self, nbytes: int) -> memoryview | None:
        with self._lock:
            index = bisect.bisect_left(self._spare_buffers, nbytes, key=len)
            if index < len(self._spare_buffers):
                return self._spare_buffers.pop(index)
            del self._spare_buffers[:1]  # the new buffer takes the place of one that is too short
            return None


def _in_groups(requests: Iterator[RangeRequest], size: int) -> Iterator[list[RangeRequest]]:
    while group := list(itertools.islice(requests, size)):
        yield group
