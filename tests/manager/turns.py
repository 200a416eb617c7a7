"""Runs several actors as threads, of which only one moves at a time, and switches at storage calls.

A seeded generator chooses who moves next, so each seed gives one interleaving, and the same one every time.
"""

import random
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

METHODS = ("size", "read", "read_into", "list", "walk", "write", "publish", "delete", "delete_tree")
CHANGES = ("publish", "delete", "delete_tree")  # a data file's `write` is seen by nobody before its commit


class Turns:
    """Calls `check()` whenever an actor has changed something, while all actors stand still."""

    def __init__(self, seed, check):
        self.random = random.Random(seed)
        self.switches = 0
        self._check = check
        self._actor = threading.local()
        self._paused = threading.Semaphore(0)
        self._may_move = {}
        self._changed = False
        self._failures = []

    def play(self, actors):
        threads = []
        for name, act in actors.items():
            self._may_move[name] = threading.Semaphore(0)
            threads.append(threading.Thread(target=self._run, args=(name, act), name=name, daemon=True))
            threads[-1].start()
        while self._may_move and not self._failures:
            name = self.random.choice(sorted(self._may_move))
            self.switches += 1
            # Short bursts mix single calls. Long ones let a whole save or prune pass while the others stall.
            for _ in range(self.random.choice([1, 1, 1, 2, 3, 5, 8, 20, 60, 150])):
                if name not in self._may_move or self._failures:
                    break
                self._may_move[name].release()
                self._paused.acquire()
                if self._changed:
                    self._changed = False
                    self._check()
        if self._failures:
            raise self._failures[0]
        for thread in threads:
            thread.join()

    def _run(self, name, act):
        self._actor.name = name
        self._may_move[name].acquire()
        try:
            act()
        except BaseException as error:
            error.add_note(f"raised by the {name}")
            self._failures.append(error)
        del self._may_move[name]
        self._changed = True
        self._paused.release()

    def pause(self):
        """Let the others move. It does nothing on a thread that is no actor."""
        if name := getattr(self._actor, "name", None):
            self._paused.release()
            self._may_move[name].acquire()

    @contextmanager
    def at_every_call(self, store_class):
        def replacement(method):
            real = getattr(store_class, method)

            def call(*args, **options):
                self.pause()
                try:
                    return real(*args, **options)
                finally:
                    self._changed |= method in CHANGES

            return call

        with ExitStack() as stack:
            for method in METHODS:
                stack.enter_context(mock.patch.object(store_class, method, replacement(method)))
            # One thread for each actor, or its calls would not come in a fixed order.
            stack.enter_context(mock.patch("shardfmt.engine.threads._start_threads", lambda *_: []))
            yield
