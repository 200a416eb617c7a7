"""Requests to the job's key-value store, each with a deadline.

torch's client blocks for as long as the store's host is silent, and Ctrl-C does not reach it. So each request
runs on another thread, which the caller abandons when its time is up.
"""

from __future__ import annotations

import importlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_ABSENT = b"\0absent"  # no value that we store begins like this
_LONGEST_BLOCK = timedelta(days=7)  # torch logs a warning whenever a wait of its own times out
_LEAST_REQUEST_SECONDS = 2.0  # a short timeout is meant for late ranks, not for a busy host
_LINGER_SECONDS = 0.2  # how long a thread waits for another request before it ends


class KeyValueStore(Protocol):
    """The part of `torch.distributed.Store` that is used.

    With a `TCPStore`, the first three methods send without waiting for an answer. Each of the others is one
    round trip. The store handles the requests of one connection in order.
    """

    def set(self, key: str, value: bytes, /) -> None: ...
    def multi_set(self, keys: list[str], values: list[bytes], /) -> None: ...
    def append(self, key: str, value: bytes, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def wait(self, keys: list[str], timeout: timedelta, /) -> None: ...
    def compare_set(self, key: str, expected: bytes, desired: bytes, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def delete_key(self, key: str, /) -> bool: ...


class StoreLost(Exception):
    """The key-value store failed, or did not answer in time."""


def read(store: KeyValueStore, key: str) -> bytes:
    """The value of `key`, which is empty if it is not set. Unlike `get`, this never blocks."""
    value = store.compare_set(key, _ABSENT, _ABSENT)
    return b"" if value == _ABSENT else value


def set_once(store: KeyValueStore, key: str, value: bytes) -> bytes:
    """Set `key` unless another rank has. Returns the value that holds."""
    holds = store.compare_set(key, b"", value)
    store.set(key, holds)  # a host without libuv wakes nobody for `compare_set`
    return holds


class StoreClient:
    """One process's access to the store of a process group of `ranks` ranks. Any thread may use it.

    It connects to a `TCPStore` by itself, so that neither we nor the trainer wait behind the other. One
    connection is kept, and more are opened only while requests overlap. Other stores, such as a `FileStore`,
    have no host that could wake a waiter, so they are shared with the trainer and polled.
    """

    def __init__(self, store: KeyValueStore, ranks: int) -> None:
        self._store = store
        self._ranks = ranks
        self._tcp_store = _tcp_store_below(store)
        self._idle: list[KeyValueStore] = []

    def another(self) -> StoreClient:
        """A client that keeps a connection of its own, for a caller that waits nearly all the time."""
        return StoreClient(self._store, self._ranks)

    def connect(self) -> KeyValueStore:
        """A connection for the caller alone. It may lack the group's prefix, so use it for unique keys."""
        if self._tcp_store is None:
            return self._store
        if self._can_clone:
            store: Any = self._store
            connection: KeyValueStore = store.clone()
        else:
            host = self._tcp_store
            connection = type(host)(host.host, host.port, is_master=False, timeout=host.timeout)
        return connection

    def request(self, work: Callable[[KeyValueStore], T], timeout: float) -> T:
        """The result of `work`, which must not block on an absent key. Raises `StoreLost`."""
        return _result(on_thread(lambda: self._with_connection(work)), timeout)

    def request_in_group(self, work: Callable[[KeyValueStore], T], timeout: float) -> T:
        """Like `request`, for keys that are not unique, and so must lie under the group's own prefix."""
        if self._can_clone:
            return self.request(work, timeout)
        return _result(on_thread(lambda: work(self._store)), timeout)

    def watch(self, key: str, timeout: float, poll_seconds: float = 0) -> Callable[[float], bool]:
        """Start to wait for `key`. Returns a function that waits up to some seconds and says if it is set.

        A caller that stops waiting must set the key, which ends the thread and frees its connection. Where
        the store is polled, the pauses grow to `poll_seconds` or more.
        """
        # Once the interpreter is shutting down, a new thread may be refused.
        if self._tcp_store is None or not threading.main_thread().is_alive():
            return self.poller(lambda: self.request(lambda store: store.check([key]), timeout), poll_seconds)
        waiting = on_thread(lambda: self._with_connection(lambda store: _block_on(store, key)))

        def is_set(seconds: float) -> bool:
            if not _ends_within(waiting, seconds):
                return False
            _result(waiting, timeout)
            return True

        return is_set

    def poller(self, check: Callable[[], bool], poll_seconds: float = 0) -> Callable[[float], bool]:
        """A function that repeats `check` at growing intervals, for up to some seconds, until it says yes."""
        started = time.monotonic()
        shortest = 1e-5 * self._ranks
        longest = max(min(0.005 * self._ranks, 1.0), poll_seconds)  # one store serves every rank's polls

        def poll(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while not check():
                now = time.monotonic()
                if now >= deadline:
                    return False
                time.sleep(min(shortest + (now - started) / 16, longest, deadline - now))
            return True

        return poll

    @property
    def _can_clone(self) -> bool:
        return hasattr(self._store, "clone")  # older releases of torch, such as 2.6, cannot

    def _with_connection(self, work: Callable[[KeyValueStore], T]) -> T:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.connect()
        result = work(connection)  # a connection that has failed is not used again
        if not self._idle:
            self._idle.append(connection)
        return result


def _tcp_store_below(store: Any) -> Any:
    """The `TCPStore` that `store` is or adds prefixes to, if any."""
    dist: Any = importlib.import_module("torch.distributed")

    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def _block_on(store: KeyValueStore, key: str) -> None:
    while True:
        try:
            return store.wait([key], _LONGEST_BLOCK)
        except RuntimeError:
            if store.check([key]):  # raises in turn, unless the wait had only timed out
                return None


_Job = Callable[[], None]

_idle_threads: list[SimpleQueue[_Job]] = []
"""The inbox of each. Starting a thread for every request would take longer than the requests do."""
os.register_at_fork(after_in_child=_idle_threads.clear)


def _serve(inbox: SimpleQueue[_Job]) -> None:
    """Run the jobs that come to `inbox`, until none has come for a while."""
    while True:
        try:
            inbox.get(timeout=_LINGER_SECONDS)()
        except Empty:
            with suppress(ValueError):  # a caller has just taken this inbox, so a job is on its way
                _idle_threads.remove(inbox)
                return
        else:
            _idle_threads.append(inbox)


def on_thread(work: Callable[[], T]) -> Future[T]:
    """Start a call that may block in torch for good. The process can exit without it."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), name="shardfmt-wait", daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down, and a last save must still commit
            run()
            return future
    inbox.put(run)
    return future


def _ends_within(future: Future[T], seconds: float) -> bool:
    try:
        future.exception(seconds)
    except TimeoutError:
        return False
    return True


def _result(future: Future[T], timeout: float) -> T:
    seconds = min(max(timeout, _LEAST_REQUEST_SECONDS), threading.TIMEOUT_MAX)
    if not _ends_within(future, seconds):
        raise StoreLost(f"no answer for {seconds:g} s")
    try:
        return future.result()
    except RuntimeError as error:  # all of torch's errors for a store
        raise StoreLost(str(error).partition("\n")[0]) from error
