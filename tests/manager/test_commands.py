import json
import math
import subprocess
import sys

import pytest

import shardfmt as sf
from tests.manager.runs import committed, files, flip, heard, state_at


def command(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "shardfmt", *map(str, arguments)]
    ended = subprocess.run(line, capture_output=True, text=True)
    assert "Traceback" not in ended.stderr and " torch\n" not in ended.stderr
    return ended


@pytest.fixture
def run(root):
    manager = sf.CheckpointManager(root)
    with heard():
        for step, loss in [(1, 3.0), (2, 1.5), (3, math.nan), (4, 2.0), (5, 2.0), (5, 2.5)]:
            manager.save(step, state_at(step), {"loss": loss}, tags=["warm"] * (step == 1))
    return root


def test_list(run):
    rows = [line.split() for line in command("list", run).stdout.splitlines()]
    assert [row[:3] for row in rows[-2:]] == [["5", "step-5", "superseded"], ["5", "step-5.1", "latest"]]
    assert rows[1][-2:] == ["warm", "loss=3"]
    report = json.loads(command("list", run, "--json").stdout)
    assert report["latest"] == 5
    assert [entry["metrics"]["loss"] for entry in report["checkpoints"]] == [3, 1.5, "nan", 2, 2, 2.5]


def test_prune_and_its_dry_run(run):
    stored, policy = files(run), ["--keep-best", 1, "--metric", "loss"]
    planned = json.loads(command("prune", run, *policy, "--dry-run", "--json").stdout)
    assert [entry["step"] for entry in planned["deleted"]] == [3, 4] and files(run) == stored
    assert "deleted 2 folders" in command("prune", run, *policy).stdout
    assert committed(run) == ["step-1", "step-2", "step-5", "step-5.1"]
    assert command("prune", run, "--set-aside").returncode == 0
    assert committed(run) == ["step-1", "step-2", "step-5.1"]


def test_a_slip_deletes_nothing(run):
    stored = files(run)
    for arguments, code, text in [
        (["prune", run, "--keep-best", 1, "--metric", "los"], 2, "they have loss"),
        (["prune", run, "--keep-last", 0], 2, "keep_last"),
        (["prune", run / "step-1", "--keep-last", 1], 2, "not a run"),
        (["list", run / "nowhere"], 3, "not a run"),
    ]:
        ended = command(*arguments)
        assert ended.returncode == code and text in ended.stderr
    assert files(run) == stored


def test_a_prune_that_is_not_complete_fails(run):
    flip(run / "tags/warm.json")
    ended = command("prune", run, "--keep-last", 1)
    assert ended.returncode != 0 and "warm" in ended.stderr and len(committed(run)) == 6
