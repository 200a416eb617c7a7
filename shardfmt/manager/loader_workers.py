"""Keeps `DataLoader` workers alive through a signal that asks the trainer to save.

torchrun signals each rank's whole process group, and Slurm every process of the job. torch lets its workers
die of that, and then raises in the trainer, before the step ends and the save begins.

So workers that start while a manager watches a signal ignore it. Each holds the reading end of a pipe. When
the trainer closes the other end, because the manager is closed or the process ends, torch's own handlers
return, and the worker can be terminated as usual.

A fork server would die of the signal too, and its workers with it. So those are spawned instead, which needs
the same of the dataset and the script.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerProcess, SpawnProcess
from types import FrameType
from typing import Any, NamedTuple

from shardfmt.torch_compat import after_worker_sets_signals, wrap_worker_loop


class _Shield(NamedTuple):
    """What a worker needs to know of one manager."""

    signals: Sequence[int]
    pipe: Connection


_open: dict[Connection, _Shield] = {}  # by the writing end of each pipe
_ask_fork_server = ForkServerProcess._Popen


def shield_workers(signals: Sequence[int]) -> Callable[[], object]:
    """Have the workers that start from now on ignore `signals`. Returns the function that ends this."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    _open[writer] = _Shield(signals, reader)
    _update_worker_entry()

    def end() -> None:
        del _open[writer]
        writer.close()
        reader.close()
        _update_worker_entry()

    # At exit this runs before `multiprocessing` terminates the workers and waits for them.
    return multiprocessing.util.Finalize(None, end, exitpriority=0)


def _update_worker_entry() -> None:
    """A spawned worker inherits nothing, so it gets the shields along with the function that it runs."""
    wrapper = partial(_run_worker, list(_open.values())) if _open else None
    wrap_worker_loop(wrapper)
    process_class: Any = ForkServerProcess
    process_class._Popen = staticmethod(_spawn_if_worker if _open else _ask_fork_server)


def _spawn_if_worker(process: Any) -> Any:
    if hasattr(process._target, "plain_loop"):  # it runs the loop that `wrap_worker_loop` has wrapped
        return SpawnProcess._Popen(process)
    return _ask_fork_server(process)


def _run_worker(shields: list[_Shield], loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    after_worker_sets_signals(partial(_ignore_signals, shields))
    loop(*args, **kwargs)


def _after_fork() -> None:
    """This also serves loaders with a worker loop of their own, such as torchdata's."""
    shields = list(_open.values())
    for writer in _open:
        writer.close()  # or the pipe would outlive the trainer's end
    _open.clear()
    if shields and "torch.utils.data" in sys.modules:
        wrap_worker_loop(None)
        after_worker_sets_signals(partial(_ignore_signals, shields))


os.register_at_fork(after_in_child=_after_fork)


def _ignore_signals(shields: list[_Shield], restore_handlers: Callable[[], None]) -> None:
    def on_signal(number: int, frame: FrameType | None) -> None:
        # The trainer may terminate this worker before the thread below has woken.
        if number == signal.SIGTERM and all(shield.pipe.poll() for shield in shields):
            os._exit(0)

    def restore_at_the_end() -> None:
        for shield in shields:
            shield.pipe.poll(None)
        restore_handlers()  # these also end a worker that is stuck outside Python

    for shield in shields:
        for number in shield.signals:
            signal.signal(number, on_signal)
    threading.Thread(target=restore_at_the_end, name="shardfmt-shield", daemon=True).start()
