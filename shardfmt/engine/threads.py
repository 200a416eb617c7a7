"""Work on threads that live only as long as the call, so that a forked child inherits nothing broken."""

import contextvars
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """This process's share of the node's cores."""
    available = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        available = len(os.sched_getaffinity(0))
    ranks_on_node = os.environ.get("LOCAL_WORLD_SIZE", "")  # set by torchrun
    if ranks_on_node.isdecimal() and int(ranks_on_node) > 0:
        available //= int(ranks_on_node)
    return max(available, 1)


def run_all(work: Callable[[T], R], jobs: Iterable[T], threads: int) -> list[R]:
    """Call `work` on each job, on up to `threads` threads, and return the results in order.

    The calling thread is one of them, and the others see its context variables. After a failure no more jobs
    start, and the failure is raised once the running ones have ended.
    """
    remaining = iter(jobs)
    first_jobs = list(itertools.islice(remaining, threads))
    if len(first_jobs) <= 1:
        return [work(job) for job in itertools.chain(first_jobs, remaining)]
    numbered = enumerate(itertools.chain(first_jobs, remaining))
    lock = threading.Lock()
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def take_jobs() -> None:
        try:
            while not failures:
                with lock:
                    item = next(numbered, None)
                if item is None:
                    return
                index, job = item
                results[index] = work(job)
        except BaseException as error:
            failures.append(error)

    helpers = _start_threads(take_jobs, len(first_jobs) - 1)
    take_jobs()
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as error:  # Ctrl-C must not leave a thread writing into the caller's memory
                failures.insert(0, error)
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(results))]


def _start_threads(target: Callable[[], None], count: int) -> list[threading.Thread]:
    started = []
    for _ in range(count):
        thread = threading.Thread(target=contextvars.copy_context().run, args=(target,), name="shardfmt-io")
        try:
            thread.start()
        except RuntimeError:  # the interpreter is shutting down: the calling thread does the work alone
            break
        started.append(thread)
    return started
