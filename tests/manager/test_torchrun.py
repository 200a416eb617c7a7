import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

import shardfmt as sf
from tests.manager import trainer
from tests.ranks import run_ranks
from tests.tensors import bits

pytestmark = pytest.mark.slow

ENDLESS = 10**9


def _unbroken(rank, steps):
    state = trainer.build()
    for _ in range(steps):
        trainer.train_step(state)
    return {name: bits(tensor) for name, tensor in state["model"].state_dict().items()}


@contextmanager
def launched(folder, mode, steps=ENDLESS):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *place,
        trainer.__file__,
        folder,
        str(steps),
        mode,
    ]
    with open(folder / "log", "a") as log, subprocess.Popen(command, stdout=log, stderr=log) as job:
        try:
            yield job
        finally:
            job.terminate()  # torchrun then ends the ranks that are left


def test_a_job_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    chance, manager, reached = random.Random(0), sf.CheckpointManager(tmp_path / "run"), 0
    for mode, victims in [("sync", [0]), ("async", [1]), ("async", [0, 1])]:
        with launched(tmp_path, mode) as job:
            while (manager.latest_step() or 0) < reached + 3:
                assert job.poll() is None, (tmp_path / "log").read_text()
                time.sleep(0.01)
            time.sleep(chance.random() * 0.05)
            for rank in victims:
                with suppress(ProcessLookupError):  # torchrun ends the other rank when one dies
                    os.kill(int((tmp_path / f"process-{rank}").read_text()), signal.SIGKILL)
            assert job.wait(100) != 0
        assert (tmp_path / f"start-{reached}").exists()
        reached = manager.latest_step()
    last = reached + 5
    with launched(tmp_path, "sync", last) as job:
        assert job.wait(200) == 0, (tmp_path / "log").read_text()
    assert (tmp_path / f"start-{reached}").exists()
    assert [(entry.step, entry.status) for entry in manager.list()] == [(last, "committed")]
    final = sf.open(tmp_path / "run")
    expected = run_ranks(2, _unbroken, last)[0]
    assert {name: bits(final.read(f"model/{name}")) for name in expected} == expected
