"""Preemption as it really arrives: the signal reaches the DataLoader's workers too."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import shardfmt as sf
from tests.distributed.stores import wait_until
from tests.manager import preempted_trainer

pytestmark = pytest.mark.slow


def test_torchrun_is_terminated_while_its_ranks_have_workers(tmp_path):
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/meeting"]
    options = ["--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    command = [sys.executable, "-m", "torch.distributed.run", *options, preempted_trainer.__file__, tmp_path]
    environment = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    log = tmp_path / "log"
    with open(log, "w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as job:
        try:
            wait_until(lambda: (tmp_path / "training").exists() or job.poll() is not None, seconds=200)
        finally:
            job.terminate()
    assert (tmp_path / "ended-0").exists() and "forcefully" not in log.read_text(), log.read_text()
    step = int((tmp_path / "ended-0").read_text())
    assert (tmp_path / "ended-1").read_text() == str(step)
    assert sf.CheckpointManager(tmp_path / "run").steps() == [step]
    assert sf.open(tmp_path / "run").read("total").item() == step * (step + 1)


def in_own_process_group(function, *args):
    def run():
        os.setpgid(0, 0)
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(100)
    try:
        assert process.exitcode == 0
    finally:
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)


def signal_from_outside(number):
    """torch ignores who sent a signal unless it was the worker's parent, so another process sends it."""
    group = os.getpgid(0)
    subprocess.run(["sh", "-c", f"kill -{int(number)} -{group}"], start_new_session=True, check=True)


_kept = []


def _train(root, number, closes, workers=2):
    manager = sf.CheckpointManager(root, save_on_signal=number)
    batches = iter(DataLoader(range(100), num_workers=workers))
    _kept.append(batches)  # so that the exit must terminate its workers
    assert [next(batches).item() for _ in range(2)] == [0, 1]
    signal_from_outside(number)
    assert [next(batches).item() for _ in range(20)] == list(range(2, 22))
    assert manager.should_save(1) and manager.preempted
    manager.save(1, {"w": torch.ones(1)})
    if closes:
        manager.close()
        for worker in multiprocessing.active_children():
            worker.terminate()
            worker.join()


@pytest.mark.parametrize(
    ("number", "closes"), [(signal.SIGTERM, True), (signal.SIGTERM, False), (signal.SIGUSR1, False)]
)
def test_workers_outlive_the_signal_and_can_be_ended_afterwards(root, number, closes):
    in_own_process_group(_train, root, number, closes)
    assert sf.CheckpointManager(root).steps() == [1]


_SCRIPT = """
import multiprocessing, signal, sys
from tests.manager.test_loader_workers import _train
multiprocessing.set_start_method(sys.argv[2])
_train(sys.argv[1], signal.SIGTERM, closes=True, workers=1)
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_outlive_the_signal(root, method):
    subprocess.run(
        [sys.executable, "-c", _SCRIPT, root, method], start_new_session=True, check=True, timeout=200
    )
    assert sf.CheckpointManager(root).steps() == [1]


def test_a_closed_manager_leaves_new_workers_alone(root):
    def load():
        sf.CheckpointManager(root, save_on_signal=signal.SIGUSR1).close()
        handlers = DataLoader([0], num_workers=1, collate_fn=lambda _: signal.getsignal(signal.SIGUSR1))
        assert list(handlers) == [signal.SIG_DFL]

    in_own_process_group(load)
