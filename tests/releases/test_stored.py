"""What release 1.0 stored opens whole."""

import shutil

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.releases import contents
from tests.releases.contents import FIXTURES, MOMENTS, SHAPES, step_weight, whole

COPIES = ["sharded", "export.pt", "export.safetensors"]


def expected_tensors():
    tensors = {"model/head": whole("embedding", "weight")}
    for name in SHAPES:
        tensors[f"model/{name}"] = whole(name, "weight")
        tensors[f"optimizer/state/{name}/step"] = torch.tensor(float(contents.STEP))
        for kind in ("master", *MOMENTS):
            tensors[f"optimizer/state/{name}/{kind}"] = whole(name, kind)
    return tensors


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", COPIES)
def test_every_tensor_and_value_reads_back(name):
    checkpoint = sf.open(FIXTURES / name)
    assert_same({name: checkpoint.read(name) for name in checkpoint.tensors}, expected_tensors())
    values = checkpoint.values
    assert set(values) == {"progress", "settings", "optimizer/param_groups", "position", "seed"}
    assert values["progress"] == sf.TrainingMetadata(consumed_train_samples=201, last_train_step=7)
    assert values["settings"] == {"betas": (0.9, 0.95), "name": "tiny"}
    assert values["seed"] == {(0, 0): 50, (0, 1): 51, (1, 0): 52, (1, 1): 53}
    assert {place: saved["consumed_samples"] for place, saved in values["position"].items()} == {
        (0,): 100,
        (1,): 101,
    }
    assert values["optimizer/param_groups"].by_parameter()["qkv"]["lr"] == contents.LEARNING_RATE
    sf.verify(FIXTURES / name)


def test_the_sharded_checkpoint_keeps_its_mesh_tie_and_attachment():
    checkpoint = sf.open(FIXTURES / "sharded")
    assert checkpoint.metadata.mesh == {"dp": 2, "tp": 2}
    assert checkpoint.metadata.custom_metas == {"commit": "3f2a"}
    assert checkpoint.aliases == {"model/head": "model/embedding"}
    assert dict(checkpoint.attachments) == {"config.json": b"{}\n"}
    assert len(checkpoint.tensors["optimizer/state/qkv/exp_avg"].pieces) == 4


@pytest.mark.parametrize("name", COPIES)
def test_one_process_resumes_from_it(name):
    model = nn.Module()
    for parameter, shape in SHAPES.items():
        model.register_parameter(parameter, nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)))
    model.head = model.embedding
    masters = {parameter: torch.zeros(shape) for parameter, shape in SHAPES.items()}
    adam = torch.optim.AdamW(masters.values())

    sf.load({"model": model, "optimizer": sf.OptimizerState(adam, masters, masters=True)}, FIXTURES / name)

    assert adam.param_groups[0]["lr"] == contents.LEARNING_RATE
    for parameter, master in masters.items():
        assert_same(model.get_parameter(parameter).data, whole(parameter, "weight"))
        assert_same(master, whole(parameter))
        assert adam.state[master]["step"] == contents.STEP
        for kind in MOMENTS:
            assert_same(adam.state[master][kind], whole(parameter, kind))


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "run", tmp_path / "run")


def test_the_run_has_its_steps_tags_and_positions(run):
    manager = sf.CheckpointManager(run, metric="loss")
    assert [(entry.step, entry.status, entry.metrics) for entry in manager.list()] == [
        (10, "committed", {"loss": 3.0}),
        (20, "committed", {"loss": 1.0}),
        (30, "superseded", {"loss": 0.5}),
        (30, "committed", {"loss": 2.0}),
    ]
    assert manager.tags() == {"warm": 10, "release": 20}
    assert manager.load_position(20, 1) == sf.DataPosition(episode=2, consumed_samples=440)
    state = {"w": torch.zeros(4)}
    for which, weight in [
        ("latest", step_weight(30, attempt=1)),
        ("step-30", step_weight(30)),
        ("best", step_weight(20)),
        ("warm", step_weight(10)),
    ]:
        manager.restore(state, which)
        assert_same(state["w"], weight)
    assert_same(sf.open(run).read("w"), step_weight(30, attempt=1))


def test_the_run_goes_on_and_is_pruned(run):
    manager = sf.CheckpointManager(run, keep_last=1)
    manager.untag("warm")
    assert manager.restore_or_initialize({"w": torch.zeros(4)}) == 30
    manager.save(40, {"w": step_weight(40)})
    assert sorted(folder.name for folder in run.glob("step-*")) == ["step-20", "step-30", "step-40"]
    assert manager.steps() == [20, 40]
