"""Runs a function on several real gloo ranks, forked from the test's process."""

import multiprocessing
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

DEAD = "dead"


def run_ranks(size, function, *args, may_die=False, seconds=120):
    """What `function(rank, *args)` returns on each rank. With `may_die`, a rank that exits gives DEAD."""
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(target=_rank, args=(rank, size, folder, function, args)) for rank in range(size)
        ]
        for process in processes:
            process.start()
        try:
            _wait(processes, Path(folder), time.monotonic() + seconds)
        finally:
            for process in processes:
                process.kill()
                process.join()
        files = [Path(folder, f"result-{rank}") for rank in range(size)]
        assert may_die or all(file.exists() for file in files), [process.exitcode for process in processes]
        return [pickle.loads(file.read_bytes()) if file.exists() else DEAD for file in files]


def _wait(processes, folder, deadline):
    while True:
        running = any(process.is_alive() for process in processes)
        for failure in sorted(folder.glob("failure-*")):
            raise AssertionError(f"{failure.name}:\n{failure.read_text()}")
        if not running:
            return
        assert time.monotonic() < deadline, "the ranks hang"
        time.sleep(0.01)


def _rank(rank, size, folder, function, args):
    try:
        torch.set_num_threads(1)
        _give_gloo_one_worker()
        store = dist.FileStore(f"{folder}/store", size + 1)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60)
        )
        store.set(f"connected/{rank}", "")
        store.wait([f"connected/{other}" for other in range(size)])
        name, content = "result", pickle.dumps(function(rank, *args))
    except BaseException:
        name, content = "failure", traceback.format_exc().encode()
    Path(folder, f"draft-{rank}").write_bytes(content)
    Path(folder, f"draft-{rank}").rename(Path(folder, f"{name}-{rank}"))


def _give_gloo_one_worker():
    """Have the groups that torch creates run their collectives on one thread, not two.

    In torch 2.13, each worker records the name of its last collective in one shared string, with no lock.
    When two end a DTensor's all-gather at the same moment, they corrupt the heap and the rank aborts.
    """
    stock_init = dist.ProcessGroupGloo.__init__

    def init(backend, *args, timeout=None):
        if timeout is None:  # only torch passes it by name, so shardfmt's own group stays as users get it
            return stock_init(backend, *args)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        options._timeout = timeout
        options._threads = 1
        return stock_init(backend, *args, options)

    dist.ProcessGroupGloo.__init__ = init


def outcome(function, *args, **kwargs):
    """What a call returns, or the exception that it raises."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error
