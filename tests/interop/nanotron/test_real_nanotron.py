"""nanotron 0.4 as the judge. All expected values are taken from its trainer's memory, not from files."""

import dataclasses
import importlib
import json
import math
import os

import pytest
import yaml

import shardfmt as sf
from tests.interop.nanotron.folders import assert_holds, assert_same_folder, assert_same_tree
from tests.interop.nanotron.trainer import joined, run_config, shards, start_trainer, step
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

STEPS = 3
MOVES = {
    "tied stages": ({"tp": 2, "pp": 2}, {"tp": 1, "pp": 2, "dp": 2, "zero": 1}),
    "ZeRO-1 to 0": ({"tp": 2, "dp": 2, "zero": 1}, {"tp": 4}),
    "under DDP": ({"tp": 1, "dp": 2}, {"tp": 2, "dp": 2}),
}


@pytest.fixture(scope="module")
def package():
    folder = os.environ.get("SHARDFMT_NANOTRON")
    if not folder:
        pytest.skip(
            "set SHARDFMT_NANOTRON to a folder made by `pip install --no-deps --target` nanotron==0.4"
        )
    importlib.import_module("torch._dynamo")  # once here, and not by the optimizer of each forked rank
    return folder


def launch(package, config, folder, function, *args):
    folder.mkdir(exist_ok=True)
    (folder / "launch.yaml").write_text(yaml.dump(config))
    size = math.prod(config["parallelism"][axis] for axis in ("tp", "pp", "dp"))
    return run_ranks(size, lambda rank: function(start_trainer(package, folder / "launch.yaml"), *args))


def _state(trainer):
    progress = sf.TrainingMetadata(last_train_step=trainer.iteration_step)
    return {
        "model": trainer.model,
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "progress": progress,
    }


def _train(trainer, folder):
    for number in range(1, STEPS + 1):
        step(trainer, number)
    trainer.save_checkpoint()
    attachments = {
        "model_config.json": json.dumps(dataclasses.asdict(trainer.model_config)).encode(),
        "config.yaml": yaml.dump(trainer.config.as_dict()).encode(),
    }
    sf.save(_state(trainer), folder / "ours", attachments=attachments)
    saved = shards(trainer)
    step(trainer, STEPS + 1)
    return saved, shards(trainer)


@pytest.fixture(scope="module", params=MOVES)
def move(request):
    return MOVES[request.param]


@pytest.fixture(scope="module")
def trained(move, package, tmp_path_factory):
    """A run folder, the state that was saved in it, and the state one step later."""
    folder = tmp_path_factory.mktemp("run")
    ranks = launch(package, run_config(folder, **move[0]), folder, _train, folder)
    return folder, *map(joined, zip(*ranks, strict=True))


@pytest.fixture
def sizes(move):
    return {"pp": 1, "dp": 1, "zero": 0, **move[1]}


def test_both_formats_hold_the_trainer_s_state(trained):
    folder, saved, _ = trained
    assert sum(name.endswith(("/exp_avg", "/exp_avg_sq", "/master")) for name in saved) == 3 * 26
    assert_holds(sf.open(folder), saved)
    assert_holds(sf.open(folder / "ours"), saved)


def _resumed(trainer):
    result = shards(trainer), (trainer.start_iteration_step, trainer.lr_scheduler.last_epoch)
    step(trainer, STEPS + 1)
    return result


def test_nanotron_resumes_exactly_at_another_tp(package, trained, sizes, tmp_path):
    folder, saved, _ = trained
    sf.reshard(folder, tmp_path / "new", **sizes)
    config = yaml.safe_load((tmp_path / "new/config.yaml").read_text())
    config["checkpoints"]["resume_checkpoint_path"] = str(tmp_path / "new")
    held, positions = zip(*launch(package, config, tmp_path, _resumed), strict=True)
    assert_same_tree(joined(held), saved)
    assert set(positions) == {(STEPS, STEPS)}


def test_a_save_from_the_trainer_gives_the_same_nanotron_folder(trained, sizes, tmp_path):
    sf.reshard(trained[0], tmp_path / "from-theirs", **sizes)
    sf.reshard(trained[0] / "ours", tmp_path / "from-ours", format="nanotron", **sizes)
    assert_same_folder(tmp_path / "from-ours", tmp_path / "from-theirs")


def _load_and_step(trainer, paths):
    results = []
    for path in paths:
        state = _state(trainer)
        sf.load(state, path)
        loaded = shards(trainer)
        step(trainer, state["progress"].last_train_step + 1)
        results += [loaded, shards(trainer)]
    return results


def test_the_trainer_loads_either_format_on_another_mesh_and_goes_on_alike(package, trained, sizes, tmp_path):
    folder, saved, later = trained
    ranks = launch(
        package, run_config(tmp_path, **sizes), tmp_path, _load_and_step, [folder / "ours", folder]
    )
    for held, expected in zip(zip(*ranks, strict=True), [saved, later] * 2, strict=True):
        assert_same_tree(joined(held), expected)
