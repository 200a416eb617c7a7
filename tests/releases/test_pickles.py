"""What release 1.0 pickled still loads, and works. Its pickles name private modules, which must stay."""

import os
import pickle
import signal

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.releases import contents
from tests.releases.contents import FIXTURES, SHAPES, whole

QKV = sf.Split("tp", 0, chunks=(8, 2, 2))


def unpickled(name):
    return pickle.loads((FIXTURES / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("kind", [*contents.MANAGER_ROOTS, "client"])
def test_a_manager_finds_its_root(kind, monkeypatch):
    if kind not in ("local", "memory"):
        pytest.importorskip("obstore")
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in contents.CLOUD_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    root = contents.MANAGER_ROOTS.get(kind, "s3://bucket/run")
    manager = unpickled(f"manager-{kind}")
    assert type(manager) is sf.CheckpointManager
    assert manager.root == root
    assert pickle.loads(pickle.dumps(manager)).root == root


def test_a_manager_keeps_its_options():
    handler = signal.getsignal(signal.SIGUSR1)
    with unpickled("manager-options") as manager:
        assert signal.getsignal(signal.SIGUSR1) is not handler
        assert [step for step in range(11) if manager.should_save(step)] == [5, 10]
        for step, accuracy in [(50, 0.9), (100, 0.1), (105, 0.2), (110, 0.3), (115, 0.4)]:
            pending = manager.save(step, {"w": torch.full((2,), step)}, {"accuracy": accuracy})
        assert isinstance(pending, sf.PendingSave)
    assert manager.steps() == [50, 100, 110, 115]
    assert sf.open("memory://release-1.0/copies/50.pt").read("w").tolist() == [50, 50]
    assert unpickled("manager-other-options").root == manager.root


def test_a_parameter_keeps_its_annotation(tmp_path):
    model = nn.ParameterDict({"qkv": unpickled("parameter")})
    rows = [4, 5, 6, 7, 9, 11]  # the second half of q, of k and of v
    assert torch.equal(model["qkv"], whole("qkv")[rows])
    sf.save({"model": nn.ParameterDict({"other": -whole("qkv")})}, tmp_path / "saved")
    sf.load({"model": model}, tmp_path / "saved")  # it is tied to "other"
    assert torch.equal(model["qkv"], -whole("qkv")[rows])


def test_public_objects_keep_their_classes_and_contents():
    objects = unpickled("objects")
    assert [
        name for name, value in objects.items() if getattr(sf, type(value).__name__) is not type(value)
    ] == []
    mesh = sf.Mesh(dp=2, tp=2)
    assert objects["mesh"].sizes == mesh.sizes
    assert objects["layout"] == mesh.layout(SHAPES["qkv"], QKV, sf.Flat("dp", balanced=True), rank=3)
    assert objects["shard"].layout.pairs == (sf.SlicesPair((slice(0, 2),), (slice(2, 4),)),)
    assert (objects["per rank"].value, objects["per rank"].over) == (3, ("dp",))
    assert objects["per group"].by_parameter() == {"w": 0.5}
    assert objects["must match"] == sf.MustMatch({"seed": 0})
    assert objects["position"] == sf.DataPosition(episode=2)
    assert objects["progress"] == sf.TrainingMetadata(600, 80, 0, [sf.DataStageMetadata("web", 1, 600)])
    assert objects["run entry"].metrics == {"loss": 1.0}
    assert objects["diff report"].equal
    assert str(objects["error"]) == "cut short"
    for value in objects.values():
        assert repr(value)  # a dataclass that has gained a field without a default fails here


def test_a_pickled_random_state_saves_and_restores(tmp_path):
    state = {"rng": unpickled("objects")["random state"]}
    sf.save(state, tmp_path / "saved")
    drawn = torch.rand(3)
    sf.load(state, tmp_path / "saved")
    assert torch.equal(torch.rand(3), drawn)
