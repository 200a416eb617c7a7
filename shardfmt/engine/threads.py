"""Work on threads that live only as long as the call, so that a forked child inherits nothing broken."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """This process's share of the node's cores."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")  # set by torchrun
    return max(available // (int(neighbours) or 1 if neighbours.isdecimal() else 1), 1)


def run_all(work: Callable[[T], R], jobs: Iterable[T], threads: int) -> list[R]:
    """The results of `work` on each job, in order. After a failure, waits for running jobs and raises it."""
    queue = iter(jobs)
    first = list(itertools.islice(queue, threads))
    if len(first) <= 1:
        return [work(job) for job in itertools.chain(first, queue)]
    numbered = enumerate(itertools.chain(first, queue))
    lock = threading.Lock()
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def drain() -> None:
        try:
            while not failures:
                with lock:
                    item = next(numbered, None)
                if item is None:
                    return
                results[item[0]] = work(item[1])
        except BaseException as error:
            failures.append(error)

    helpers = _start(drain, len(first) - 1)
    drain()
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as error:  # Ctrl-C must not leave a thread writing into the caller's memory
                failures.insert(0, error)
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(results))]


def _start(target: Callable[[], None], count: int) -> list[threading.Thread]:
    started = []
    for _ in range(count):
        thread = threading.Thread(target=target, name="shardfmt-io")
        try:
            thread.start()
        except RuntimeError:  # the interpreter is shutting down: the calling thread does the work alone
            break
        started.append(thread)
    return started
