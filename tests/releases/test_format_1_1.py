"""Release 1.0 itself reads what is saved by default today, and leaves what needs format 1.1 alone."""

import json
import os
import subprocess
import sys

import pytest
import torch

import shardfmt as sf
from tests.releases.test_old_release import release  # noqa: F401  (a fixture)
from tools.conformance import corpus

pytestmark = pytest.mark.slow

OLD_PROGRAM = """
import json, sys, warnings, torch, shardfmt as sf
assert sf.__file__.startswith(sys.argv[1])
warnings.simplefilter("ignore")

def outcome(function):
    try:
        return function()
    except sf.CheckpointError as error:
        return type(error).__name__

def load(path):
    state = {"w": torch.zeros(4096)}
    sf.load(state, path)
    return state["w"].sum().item()

found = {}
for name, path in json.loads(sys.argv[2]).items():
    if name.startswith("run"):
        manager = sf.CheckpointManager(path, keep_last=1)
        found[name] = outcome(lambda: manager.restore_or_initialize({"w": torch.zeros(4096)}))
        outcome(lambda: manager.prune(set_aside=True))
    elif name.startswith("valid/"):
        found[name] = outcome(lambda: sf.verify(path).tensors)
    else:
        found[name] = [outcome(lambda: load(path)), outcome(lambda: sf.verify(path).tensors)]
print(json.dumps(found))
"""


def state(step):
    return {"w": torch.full((4096,), float(step))}


def test_it_reads_default_saves_refuses_coded_ones_and_deletes_none(release, tmp_path):  # noqa: F811
    paths = {name: tmp_path / name for name in ("default", "compressed", "made plain", "run compressed")}
    sf.save(state(1), paths["default"])
    sf.save(state(2), paths["compressed"], compress=True)
    sf.reshard(paths["compressed"], paths["made plain"])
    with sf.CheckpointManager(paths["run compressed"], compress=True) as manager:
        for step in (1, 2, 3):
            manager.save(step, state(step))
    paths["run incremental"], paths["thinned"] = tmp_path / "incremental", tmp_path / "thinned/step-1"
    optimizer = {"param_groups": [], "state": {"w": {"exp_avg": torch.ones(2)}}}
    for step in (1, 2, 3):
        sf.CheckpointManager(paths["run incremental"], incremental=True).save(step, state(step))
        sf.CheckpointManager(tmp_path / "thinned", keep_optimizer=1).save(
            step, {**state(step), "adam": optimizer}
        )
    valid = [case["name"] for case in corpus.cases(corpus.CORPUS_1_1) if "content" in case]
    for name in valid:
        paths[name] = corpus.write_files(corpus.files_of(name, corpus.CORPUS_1_1), tmp_path / name) / "step-1"
    before = corpus.stored_files(tmp_path)

    command = [sys.executable, "-c", OLD_PROGRAM, release, json.dumps(paths, default=str)]
    environment = {**os.environ, "PYTHONPATH": str(release)}
    ended = subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout) == {
        "default": [4096, 1],
        "compressed": ["TooNewError", "TooNewError"],
        "made plain": [8192, 1],
        "run compressed": "TooNewError",
        "run incremental": "TooNewError",
        "thinned": [4096, 1],
        **dict.fromkeys(valid, "TooNewError"),
        "valid/members-without-features": 1,
    }
    assert corpus.stored_files(tmp_path) == before
