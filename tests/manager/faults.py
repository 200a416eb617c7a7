"""Puts a test's own function in front of every call that reaches the disk."""

import itertools
import multiprocessing
import os
import signal
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from shardfmt import StorageError
from shardfmt.storage.local import LocalStore

READS = ("size", "read_into", "list")
CHANGES = ("write", "publish", "delete", "delete_tree")


@contextmanager
def intercepted(around, methods=READS + CHANGES):
    """Each call becomes `around(method, url, proceed, args)`, where `proceed(*args)` is the real one."""

    def replacement(method):
        real = getattr(LocalStore, method)

        def call(store, path="", *args, **options):
            return around(method, store.url(path), lambda *given: real(store, path, *given, **options), args)

        return call

    with ExitStack() as stack:
        for method in methods:
            stack.enter_context(mock.patch.object(LocalStore, method, replacement(method)))
        yield


def before(action, methods, part=""):
    """Calls `action()` before each of `methods` on a path that has `part` in it."""

    def around(method, url, proceed, args):
        if part in url:
            action()
        return proceed(*args)

    return intercepted(around, methods)


@contextmanager
def meanwhile(action, method, part):
    """Calls `action()` once, as another process would act, before the first such call. There must be one."""
    done = []

    def once():
        if not done:
            done.append(True)
            action()

    with before(once, [method], part):
        yield
    assert done


def killed(action, method, part):
    """Runs `action()` in a child, which is killed before the first such call."""

    def act():
        with before(lambda: os.kill(os.getpid(), signal.SIGKILL), [method], part):
            action()

    process = multiprocessing.get_context("fork").Process(target=act)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def fail():
    raise StorageError("cannot do it: No space left on device")


class Trap:
    """Springs at one call: `before` it, `during` the writing of its bytes, or `after` its effect."""

    def __init__(self, index, when, action, methods=READS + CHANGES):
        self.sprung = False
        self._index, self._when, self._action = index, when, action
        self._calls = itertools.count()
        self.set = intercepted(self._around, methods)

    def _around(self, method, url, proceed, args):
        if next(self._calls) != self._index:
            return proceed(*args)
        self.sprung = True
        if self._when == "during" and method in ("write", "publish"):
            proceed(self._cut(args[0]), *args[1:])
        elif self._when != "before":
            proceed(*args)
        return self._action()

    def _cut(self, chunks):
        first = bytes(next(iter(chunks)))
        yield first[: len(first) // 2]
        self._action()


def calls(work):
    """How many storage calls of each kind `work` makes. Those on a manifest count as a kind of their own."""
    counted = Counter()

    def around(method, url, proceed, args):
        counted["manifest" if url.endswith("manifest.json") else method] += 1
        return proceed(*args)

    with intercepted(around):
        work()
    return counted
