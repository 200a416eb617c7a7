"""Release 1.0 itself reads, prunes and continues a run that is written today with default settings."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import shardfmt as sf
from tests.manager.faults import killed
from tests.manager.runs import files, flip, heard

pytestmark = pytest.mark.slow

RELEASE_1_0 = "97e791c1d4ca716276c81aefe5913ff63792ac2e"

OLD_JOB = """
import json, sys, warnings, torch, shardfmt as sf
assert sf.__file__.startswith(sys.argv[1])
root, state = sys.argv[2], {"w": torch.zeros(2)}
warnings.simplefilter("error")
manager = sf.CheckpointManager(root, metric="loss")
found = {
    "resumed": [manager.restore_or_initialize(state), state["w"].tolist()],
    "best": manager.best_step(),
    "tags": manager.tags(),
    "list": [[entry.step, entry.status] for entry in manager.list()],
    "verified": [sf.verify(manager.path(step)).tensors for step in manager.steps()],
}
report = sf.CheckpointManager(root, keep_last=10).prune(set_aside=True)
found["pruned"] = [[entry.step for entry in report.deleted], report.problems]

# It rolls back, and uses folders again that the index of the later release knows as other saves.
warnings.simplefilter("ignore")
manager.save(12, {"w": torch.full((2,), -12.0)}, {"loss": 0})
manager.prune(set_aside=True)
manager.save(13, {"w": torch.full((2,), -13.0)}, {"loss": 0})
print(json.dumps(found))
"""


OLD_PRUNER = """
import sys, shardfmt as sf
assert sf.__file__.startswith(sys.argv[1])
for root in sys.argv[2:]:
    for call in (sf.open, lambda root: sf.CheckpointManager(root, keep_last=1).prune(set_aside=True)):
        try:
            call(root)
            print("done")
        except sf.CheckpointError as error:
            print(type(error).__name__)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the package as it was released."""
    git = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE_1_0, "shardfmt"]
    archive = subprocess.run(git, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with the history back to release 1.0")
    folder = tmp_path_factory.mktemp("release-1.0")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def run_with(release, program, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(release)}
    command = [sys.executable, "-c", program, release, *arguments]
    ended = subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def save(manager, step, **options):
    manager.save(step, {"w": torch.full((2,), float(step))}, {"loss": abs(step - 6)}, **options)


def test_it_reads_prunes_and_continues_a_run(release, tmp_path):
    root = tmp_path / "run"
    first, second = sf.CheckpointManager(root), sf.CheckpointManager(root)
    for step in (*range(1, 10), 50):
        save(first, step, tags=["warm"] * (step == 2))
    with heard():
        for step in range(10, 15):
            save(second, step)
    killed(lambda: save(second, 15), "publish", "manifest")
    second.tag("release", 7)
    assert (root / "shardfmt-index.json").exists()

    assert json.loads(run_with(release, OLD_JOB, root)) == {
        "resumed": [14, [14, 14]],
        "best": 6,
        "tags": {"release": 7, "warm": 2},
        "list": [*([step, "committed"] for step in range(1, 15)), [15, "unfinished"], [50, "superseded"]],
        "verified": [1] * 14,
        "pruned": [[1, 3, 4, 50], []],
    }

    assert sf.open(root).read("w").tolist() == [-13, -13]
    with pytest.raises(sf.ExistsError, match="another writer has committed step 13"):
        save(second, 16)
    third = sf.CheckpointManager(root, keep_last=2)
    assert third.restore_or_initialize({"w": torch.zeros(2)}) == 13
    save(third, 16)
    assert [(entry.step, entry.status) for entry in third.list()] == [
        (n, "committed") for n in (2, 7, 13, 16)
    ]


def test_it_refuses_a_run_of_format_1_1_and_deletes_nothing_that_it_needs(release, tmp_path):
    modes = {"compressed": {"compress": True}, "incremental": {"incremental": True}}
    for name, options in modes.items():
        for step in (1, 2, 3):
            save(sf.CheckpointManager(tmp_path / name, **options), step)
    stored = files(tmp_path)
    assert run_with(release, OLD_PRUNER, *(tmp_path / name for name in modes)).split() == ["TooNewError"] * 4
    assert files(tmp_path) == stored

    # Once no manifest says that it is too new, 1.0 prunes the run, and still leaves the bases alone.
    root = tmp_path / "incremental"
    save(sf.CheckpointManager(root), 4)
    for step in (1, 2, 3):
        flip(root / f"step-{step}/manifest.json")
    shared = files(root / "shared")
    assert run_with(release, OLD_PRUNER, root).split() == ["done", "done"]
    assert shared and files(root / "shared") == shared and not (root / "step-1").exists()
