"""The commands `list`, `prune` and `tag`. None of them imports torch."""

import json
import math
import subprocess
import sys

import pytest
import torch

import shardfmt as sf
from tests.manager.runs import committed, files, flip, heard, state_at


def command(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "shardfmt", *map(str, arguments)]
    ended = subprocess.run(line, capture_output=True, text=True)
    assert "Traceback" not in ended.stderr and " torch\n" not in ended.stderr
    return ended


@pytest.fixture
def run(tmp_path):
    root = tmp_path / "run"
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


def test_tag_moves_and_deletes(run):
    assert command("tag", run, "release", 2).stdout == "release is step 2\n"
    assert json.loads(command("tag", run, "release", "--json").stdout)["tags"] == {"release": 5, "warm": 1}
    assert command("tag", run, "release", 77).returncode == 3
    assert command("tag", run, "warm", "--delete").returncode == 0
    assert sf.CheckpointManager(run).tags() == {"release": 5}


def test_tag_takes_a_step_folder_as_a_shell_completes_it(run):
    assert command("tag", run, "a", "step-2/").stdout == "a is step 2\n"
    assert command("tag", run, "b", f"{run}/step-4/").stdout == "b is step 4\n"
    assert "not a step of the run" in command("tag", run, "c", run.parent / "other/step-4").stderr
    assert "shardfmt list" in command("tag", run, "c", "best").stderr
    assert sf.CheckpointManager(run).tags() == {"a": 2, "b": 4, "warm": 1}


def test_list_shows_the_steps_of_another_trainer(tmp_path):
    for step in (20, 100):
        sf.save({"model": {"w": torch.ones(2)}}, tmp_path / "source", overwrite=True)
        sf.reshard(tmp_path / "source", tmp_path / f"titan/step-{step}", format="dcp")
    (tmp_path / "titan/step-100/.metadata").unlink()
    rows = [line.split() for line in command("list", tmp_path / "titan").stdout.splitlines()]
    assert rows[1:] == [["20", "step-20", "latest", "dcp"], ["100", "step-100", "unfinished", "dcp"]]
    assert json.loads(command("list", tmp_path / "titan", "--json").stdout)["latest"] == 20


def test_sizes_and_thinning(tmp_path):
    manager = sf.CheckpointManager(tmp_path, incremental=True)
    optimizer = {"param_groups": [], "state": {"w": {"exp_avg": torch.ones(1000)}}}
    for step in (1, 2):
        manager.save(step, {"model": {"w": torch.ones(1000)}, "optimizer": optimizer})
    assert command("list", tmp_path).stdout.split()[3:6] == ["logical", "stored", "exclusive"]
    assert "exclusive to this step" in command("inspect", tmp_path).stdout
    planned = command("prune", tmp_path, "--keep-optimizer", 1, "--dry-run").stdout
    assert planned == "would delete the optimizer state of these steps: 1\n"
    report = json.loads(command("prune", tmp_path, "--keep-optimizer", 1, "--json").stdout)
    assert [entry["step"] for entry in report["thinned"]] == [1]
    listed = json.loads(command("list", tmp_path, "--json").stdout)["checkpoints"]
    assert [(entry["thinned"], entry["logical_bytes"]) for entry in listed] == [(True, 4000), (False, 8000)]
