"""Forks ranks, and times contenders in turn."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import re
import socket
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

TOUCHED_BYTES = 2 << 30  # twice the model
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's options for `mallopt`

_keeps_memory = False


class Sample(NamedTuple):
    seconds: float
    memory: int | None = None
    """How far the resident memory of any one rank rose."""
    read: int | None = None
    """The bytes that all ranks read."""


class Case(NamedTuple):
    """One kind of work, and each contender's samples."""

    title: str
    samples: Mapping[str, list[Sample]]
    note: str = ""

    def median(self, contender: str) -> float:
        return statistics.median(sample.seconds for sample in self.samples[contender])


class Contender(NamedTuple):
    """Only `run` is timed. It may return the bytes that it read, where the kernel cannot count them."""

    run: Callable[[], object]
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None


def _kernel(file: str, field: str) -> int:
    """One of the kernel's counts for this process, or 0 where a sandbox does not keep it."""
    path = Path("/proc/self", file)
    found = re.search(rf"{field}:\s+(\d+)", path.read_text()) if path.exists() else None
    return int(found[1]) if found else 0


def resident_bytes() -> int:
    return 1024 * _kernel("status", "VmRSS")


def without_bytes_read(samples: list[Sample]) -> list[Sample]:
    return [sample._replace(read=None) for sample in samples]


def with_kept_memory(function: Callable[..., Case], *arguments: Any) -> Case:
    """Run a case with an allocator that keeps what is freed, for the rest of this process.

    DCP reads into fresh buffers. By default each of their pages faults, which takes half of its time.
    """
    global _keeps_memory
    _keeps_memory = True
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    case = function(*arguments)
    # What was kept hides each contender's own need for memory.
    samples = {name: [each._replace(memory=None) for each in found] for name, found in case.samples.items()}
    return case._replace(samples=samples)


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


def touch_free_memory(nbytes: int) -> None:
    """A virtual machine hands free pages back to its host, and their next use is several times slower.

    Left alone, that strikes a contender at random. Touched just before, they are there for each.
    """
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as memory:  # not malloc, which may keep it
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(nbytes // mmap.PAGESIZE)


def _sample(contender: Contender) -> Sample:
    contender.before()
    if not torch.cuda.is_initialized():
        touch_free_memory(TOUCHED_BYTES // dist.get_world_size())
    gc.collect()
    if not _keeps_memory:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier run freed would hide this one's
    with suppress(OSError):  # some sandboxes lack it, and then the memory is too high
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, read = _kernel("status", "VmRSS"), _kernel("io", "rchar")
    _wait_for_gpu()
    dist.barrier()
    started = time.perf_counter()
    counted = contender.run()
    _wait_for_gpu()
    seconds = time.perf_counter() - started
    read = counted if type(counted) is int else _kernel("io", "rchar") - read
    own = (seconds, 1024 * (_kernel("status", "VmHWM") - resident), read)
    dist.barrier()
    contender.after()
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    times, memories, reads = zip(*everyone, strict=True)
    return Sample(max(times), max(memories), sum(reads))


def alternate(
    contenders: Mapping[str, Any], repeats: int, sample: Callable[[Any], Sample] = _sample
) -> dict[str, list[Sample]]:
    """Each round runs every contender once, starting with another. The first round only warms up."""
    names = list(contenders)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for turn in range(repeats + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(sample(contenders[name]))
    return {name: found[1:] for name, found in samples.items()}


def on_ranks(size: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Rank 0's result. The ranks are set up as torchrun would, with a TCP store on loopback."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def run(rank: int) -> None:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(size))
            torch.set_num_threads(1)
            host = {"master_listen_fd": os.dup(listener.fileno())} if rank == 0 else {}
            store = dist.TCPStore("127.0.0.1", listener.getsockname()[1], size, rank == 0, **host)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
            result = function(*arguments)
            dist.barrier()
            if rank == 0:
                results.put(result)

        ranks = [context.Process(target=run, args=(rank,)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        try:
            while results.empty():
                if any(rank.exitcode for rank in ranks):
                    raise SystemExit("a rank of the benchmark failed")
                time.sleep(0.2)
            return results.get()
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
