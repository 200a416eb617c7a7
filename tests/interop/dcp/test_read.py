import argparse
import json
import pickle
import random
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardfmt as sf
from shardfmt.storage.local import LocalStore
from tests.ranks import outcome, run_ranks
from tests.tensors import assert_same, random_tensor, shard_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")

SHARDED = {
    "rows": (random_tensor((7, 6), seed=1), [Shard(0), Replicate()]),
    "grid": (random_tensor((5, 9), torch.bfloat16, seed=2), [Shard(0), Shard(1)]),
    "short": (random_tensor((1, 3), seed=3), [Shard(0), Shard(1)]),
    "large": (random_tensor((400, 900), seed=4), [Shard(1), Shard(0)]),
}
PLAIN = {
    "turned": random_tensor((4, 6), seed=5).t(),
    "channels_last": random_tensor((2, 3, 4, 5), seed=6).contiguous(memory_format=torch.channels_last),
    "scalar": torch.tensor(3.0),
    "empty": torch.ones(0, 2),
    "fp8": random_tensor((3,), torch.float8_e4m3fn),
}


def save_sharded(rank, path):
    mesh = init_device_mesh("cpu", (2, 2))
    model = {
        name: distribute_tensor(whole, mesh, placements, src_data_rank=None)
        for name, (whole, placements) in SHARDED.items()
    }
    state = {
        "model": model,
        "plain": PLAIN,
        "a.b": {"c/d": [torch.ones(2), {"n": 1}]},
        "pair": (torch.arange(3), "x"),
        "scheduler": {"milestones": Counter({3: 1, 5: 2}), "base_lrs": [0.1], "last_epoch": 4},
        "counts": {1: 2},
        "args": argparse.Namespace(lr=1),
        "step": 12,
    }
    dcp.save(state, checkpoint_id=path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("dcp") / "checkpoint"
    run_ranks(4, save_sharded, path)
    return path


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_tensors_whole_and_in_other_shards(original):
    checkpoint = sf.open(original)
    assert checkpoint.format == "dcp"
    expected = {f"model/{name}": whole for name, (whole, _) in SHARDED.items()}
    expected |= {f"plain/{name}": tensor for name, tensor in PLAIN.items()}
    expected |= {"a.b/c%2Fd/0": torch.ones(2), "pair/0": torch.arange(3)}
    assert checkpoint.tensors.keys() == expected.keys()
    for name, whole in expected.items():
        assert_same(checkpoint.read(name), whole, name)
        for rank in range(3 * (whole.dim() > 1)):
            layout = sf.Mesh(tp=3).layout(whole.shape, sf.Split("tp", 1), rank=rank)
            assert_same(checkpoint.read(name, layout), shard_of(whole, layout), name)


def test_values_keep_their_nesting(original):
    values = sf.open(original).values
    assert (values["step"], values["a.b/c%2Fd/1"], values["pair/1"]) == (12, {"n": 1}, "x")
    assert values["scheduler"] == {"milestones": Counter({3: 1, 5: 2}), "base_lrs": [0.1], "last_epoch": 4}
    assert values["counts"] == {"1": 2}
    with pytest.raises(sf.UsageError, match=r"argparse\.Namespace"):
        values["args"]


def test_conversion_says_what_it_changed(original, tmp_path):
    notices = "\n".join(sf.reshard(original, tmp_path / "ours", max_memory="1MiB").notices)
    assert "args is left behind" in notices
    assert "keys of counts come back as text" in notices
    assert_same(sf.open(tmp_path / "ours").read("model/large"), SHARDED["large"][0])
    assert not sf.verify(original).checksums


@pytest.mark.parametrize("remote", [False, True])
def test_only_needed_chunks_are_touched(original, monkeypatch, remote):
    monkeypatch.setattr(LocalStore, "remote", remote)
    checkpoint, files, read_into = sf.open(original), set(), LocalStore.read_into
    monkeypatch.setattr(
        LocalStore, "read_into", lambda s, path, *a: files.add(path) or read_into(s, path, *a)
    )
    layout = sf.Mesh(a=2, b=2).layout((400, 900), sf.Split("a", 1), sf.Split("b", 0), rank=3)
    assert_same(checkpoint.read("model/large", layout), SHARDED["large"][0][200:, 450:])
    assert files == {"__3_0.distcp"}


def test_an_opened_checkpoint_can_be_pickled(original):
    copy = pickle.loads(pickle.dumps(sf.open(original)))
    assert_same(copy.read("plain/turned"), PLAIN["turned"])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda file: file.unlink(), "lacks '__2_0.distcp'"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "__2_0.distcp is damaged"),
        (lambda file: shutil.copy(file.with_name("__1_0.distcp"), file), "__2_0.distcp is damaged"),
        (lambda file: shutil.copy(file, file.with_name("__4_0.distcp")), "holds __4_0.distcp"),
        (lambda file: file.write_bytes(bytes(file.stat().st_size)), "__2_0.distcp is damaged"),
    ],
    ids=["missing", "short", "swapped", "stray", "zeroed"],
)
def test_damaged_files_are_named(folder, harm, message):
    harm(folder / "__2_0.distcp")
    with pytest.raises(sf.DamagedError, match=message):
        sf.verify(folder)


def grid(metadata):
    return metadata.state_dict_metadata["model.grid"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: grid(m).chunks.pop(), "model/grid.*no piece holds"),
        (lambda m: setattr(grid(m), "size", torch.Size([4, 9])), "outside its shape"),
        (lambda m: setattr(grid(m).properties, "dtype", torch.float16), "model/grid.*bfloat16"),
        (lambda m: m.storage_data.popitem(), "no file holds"),
        (lambda m: setattr(next(iter(m.storage_data.values())), "relative_path", "../x"), "lacks '../x'"),
        (lambda m: m.planner_data.update(step=("model",)), "same place"),
        (lambda m: setattr(m, "storage_data", 3), "not what DCP writes"),
    ],
)
def test_metadata_is_not_trusted(folder, change, message):
    edit_metadata(folder, change)
    with pytest.raises(sf.DamagedError, match=message):
        sf.verify(folder)


def test_compressed_checkpoints_are_explained(folder):
    edit_metadata(
        folder, lambda m: setattr(next(iter(m.storage_data.values())), "transform_descriptors", ["z/1"])
    )
    with pytest.raises(sf.UsageError, match="written through z/1"):
        sf.open(folder)


def test_safetensors_serialization_is_explained(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"w": torch.ones(3)}, storage_writer=writer)
    with pytest.raises(sf.UsageError, match="safetensors serialization"):
        sf.open(tmp_path)


def test_mutated_metadata_is_read_or_refused(tmp_path):
    dcp.save({"m": {"w": torch.ones(2, 3), "l": [torch.ones(1)]}, "n": 1}, checkpoint_id=tmp_path)
    original, generator, outcomes = (tmp_path / ".metadata").read_bytes(), random.Random(0), set()
    for _ in range(1500):
        data = bytearray(original)
        data[generator.randrange(len(data))] = generator.choice(original)
        (tmp_path / ".metadata").write_bytes(data)
        try:
            checkpoint = sf.open(tmp_path)
            for name in checkpoint.tensors:
                assert checkpoint.read(name).eq(1).all()
            outcomes.add("read")
        except sf.CheckpointError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def save_uneven(rank, path):
    torch.manual_seed(0)
    layer, mesh = (
        torch.nn.Linear(4, 7, bias=False),
        init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp")),
    )
    whole = layer.weight.detach().clone()
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    dcp.save({"model": layer.state_dict()}, checkpoint_id=path)
    return whole


def test_uneven_rows_are_right_or_an_error(tmp_path):
    """torch 2.13 loses one of these rows, and saves without complaint."""
    whole = run_ranks(6, save_uneven, tmp_path)[0]
    found = outcome(lambda: sf.open(tmp_path).read("model/weight"))
    if isinstance(found, sf.DamagedError):
        assert "model/weight" in str(found)
    else:
        assert_same(found, whole)


def trainer(seed, mesh=None):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def train(model, optimizer, scheduler):
    for _ in range(2):
        model(torch.ones(2, 3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def save_training(rank, path):
    model, optimizer, scheduler = trainer(0, init_device_mesh("cpu", (2,)))
    train(model, optimizer, scheduler)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments, "scheduler": scheduler, "step": 2}, checkpoint_id=path)
    train(model, optimizer, scheduler)
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def test_load_resumes_a_fresh_unsharded_trainer(tmp_path):
    expected = run_ranks(2, save_training, tmp_path)[0]
    model, optimizer, scheduler = trainer(1)
    state = {"model": model, "optim": optimizer, "scheduler": scheduler, "step": 0}
    sf.load(state, tmp_path)
    assert state["step"] == 2
    train(model, optimizer, scheduler)
    for name, tensor in model.state_dict().items():
        assert_same(tensor, expected[name], name)


def test_a_scheduler_whose_empty_dicts_dcp_dropped(tmp_path):
    saved, fresh = (torch.optim.lr_scheduler.LambdaLR(trainer(0)[1], partial(pow, 0.5)) for _ in range(2))
    saved.optimizer.step()
    saved.step()
    dcp.save({"scheduler": saved}, checkpoint_id=tmp_path)
    sf.load({"scheduler": fresh}, tmp_path)
    assert fresh.state_dict() == saved.state_dict()


def test_sample(samples):
    case = samples / "dcp" / "fsdp2-tp2-adamw"
    checkpoint, expected = sf.open(case / "checkpoint"), load_file(case / "expected.safetensors")
    assert checkpoint.tensors.keys() == expected.keys()
    for key, tensor in expected.items():
        assert_same(checkpoint.read(key), tensor, key)
    (group,) = checkpoint.values["optim/param_groups"]
    found = json.loads(json.dumps({f"optim.param_groups.0.{key}": item for key, item in group.items()}))
    assert found == json.loads((case / "expected_objects.json").read_text())
