"""The threads on which requests to the key-value store run."""

import multiprocessing
import threading

from shardfmt.distributed import kv_store
from shardfmt.distributed.kv_store import on_thread


def test_a_request_never_waits_behind_one_that_blocks():
    release = threading.Event()
    on_thread(int).result(60)
    blocked = [on_thread(release.wait) for _ in range(3)]
    try:
        assert on_thread(lambda: 7).result(60) == 7
        assert not any(future.done() for future in blocked)
    finally:
        release.set()


def test_no_request_is_lost_to_a_thread_that_is_just_ending(monkeypatch):
    monkeypatch.setattr(kv_store, "_LINGER_SECONDS", 1e-5)
    assert [on_thread(lambda number=number: number).result(60) for number in range(300)] == list(range(300))


def test_a_forked_child_does_not_count_on_the_threads_of_its_parent(monkeypatch):
    monkeypatch.setattr(kv_store, "_LINGER_SECONDS", 5)
    on_thread(int).result(60)
    child = multiprocessing.get_context("fork").Process(target=lambda: on_thread(int).result(30))
    child.start()
    child.join()
    assert child.exitcode == 0
