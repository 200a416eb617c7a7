import json
import os
import pickle
import random
from collections import deque
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import shardfmt as sf
from shardfmt.engine.offline.job import start_job
from shardfmt.format.dtypes import dtype_named
from shardfmt.interop.detect import open_source
from shardfmt.interop.single_file.write import write_single_file
from shardfmt.storage import open_store
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor, shard_of

FORMATS = ["torch", "safetensors"]


def write(source, destination, format, *, dtype=None, group=None, **options):
    options = {"optimizer": False, "overwrite": False, "dtype": dtype and dtype_named(dtype), **options}
    with start_job("export", max_memory="1MiB", places=[source], progress=None, group=group) as job:
        return write_single_file(job, open_source(source), open_store(destination), format, **options)


def read(path, format):
    return torch.load(path, weights_only=True) if format == "torch" else load_file(path)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(7, 4)
        self.norm = torch.nn.BatchNorm1d(4)
        self.head = torch.nn.Linear(4, 7)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


def trainer(seed, kind=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = Net()
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    groups = [{"params": vectors, "weight_decay": 0.0, "lr": 0.02}, {"params": [model.embed.weight]}]
    optimizer = kind(groups, lr=0.05 + seed)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps=2):
    for _ in range(steps):
        state["model"](torch.arange(7)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same(actual[name], tensor, name)


def assert_same_future(resumed, unbroken):
    assert_same_weights(train(resumed, 3)["model"].state_dict(), train(unbroken, 3)["model"].state_dict())


@pytest.fixture
def state(tmp_path):
    state = train(trainer(0))
    sf.save({**state, "step": 2, "noise": torch.ones(3)}, tmp_path / "saved")
    return state


@pytest.mark.parametrize("format", FORMATS)
def test_weights_are_a_plain_state_dict(tmp_path, state, format):
    for file in (tmp_path / "saved").rglob("*optimizer*"):
        file.unlink()  # so no moment can have been read
    assert len(list((tmp_path / "saved").rglob("*.safetensors"))) == 2
    report = write(tmp_path / "saved", tmp_path / "out", format)
    assert_same_weights(read(tmp_path / "out", format), state["model"].state_dict())
    assert (report.format, report.bytes_written) == (format, (tmp_path / "out").stat().st_size)
    assert any("noise" in notice for notice in report.notices)
    fresh = Net()
    sf.load({"model": fresh}, tmp_path / "out")
    assert_same_weights(fresh.state_dict(), state["model"].state_dict())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adafactor])
@pytest.mark.parametrize("steps", [0, 2])
def test_plain_torch_continues_bit_for_bit(tmp_path, kind, steps):
    unbroken, resumed = train(trainer(0, kind), steps), trainer(1, kind)
    sf.save(unbroken, tmp_path / "saved")
    write(tmp_path / "saved", tmp_path / "out.pt", "torch", optimizer=True)
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert loaded["optimizer"]["param_groups"] == unbroken["optimizer"].state_dict()["param_groups"]
    for key, owner in resumed.items():
        owner.load_state_dict(loaded[key])
    assert_same_future(resumed, unbroken)


@pytest.mark.parametrize("steps", [0, 2])
def test_an_ordinary_torch_save_is_a_source(tmp_path, steps):
    unbroken, resumed = train(trainer(0), steps), trainer(1)
    torch.save({key: owner.state_dict() for key, owner in unbroken.items()}, tmp_path / "theirs.pt")
    write(tmp_path / "theirs.pt", tmp_path / "again.pt", "torch", optimizer=True)
    again = torch.load(tmp_path / "again.pt", weights_only=True)
    torch.testing.assert_close(again["optimizer"], unbroken["optimizer"].state_dict(), rtol=0, atol=0)
    sf.load(resumed, tmp_path / "theirs.pt")
    assert_same_future(resumed, unbroken)


@pytest.mark.parametrize("format", FORMATS)
def test_load_restores_everything_from_a_single_file(tmp_path, format):
    unbroken, progress = train(trainer(0)), sf.TrainingMetadata(8, 2)
    more = {"rng": sf.RandomState(), "progress": progress, "ema": [torch.ones(2), {3: torch.zeros(1)}]}
    sf.save({**unbroken, **more}, tmp_path / "saved", metadata={"note": (1, 2)})
    draws = (random.random(), numpy.random.rand(), torch.rand(1).item())
    write(tmp_path / "saved", tmp_path / "out", format, optimizer=True)
    ours, theirs = sf.open(tmp_path / "out"), sf.open(tmp_path / "saved")
    assert (set(ours.tensors), set(ours.values)) == (set(theirs.tensors), set(theirs.values))
    assert ours.metadata.custom_metas == {"note": (1, 2)}
    assert pickle.loads(pickle.dumps(ours)).values["rng"].keys() == theirs.values["rng"].keys()
    sf.verify(tmp_path / "out")
    sf.reshard(tmp_path / "out", tmp_path / "back")
    for path in ("out", "back"):
        resumed, restored = trainer(1), sf.TrainingMetadata()
        sf.load({**resumed, **more, "progress": restored}, tmp_path / path)
        assert restored == progress
        assert (random.random(), numpy.random.rand(), torch.rand(1).item()) == draws
    assert_same_future(resumed, unbroken)


def test_values_become_what_weights_only_reads(tmp_path, state):
    values = {
        "array": numpy.arange(4).reshape(2, 2),
        "scalar": numpy.float32(0.5),
        "queue": deque([1]),
        "path": Path("a/b"),
        "frozen": frozenset({1}),
        "dtype": torch.float16,
    }
    more = {"values": values, "progress": sf.TrainingMetadata(8, 2), "pair": (torch.ones(1), "x")}
    sf.save({**state, **more}, tmp_path / "more")
    write(tmp_path / "more", tmp_path / "out.pt", "torch", extras=True)
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert loaded.keys() == {"model", "scheduler", "values", "progress", "pair"}
    plain = {"array": [[0, 1], [2, 3]], "scalar": 0.5, "queue": [1], "path": "a/b", "frozen": {1}}
    assert loaded["values"] == {**plain, "dtype": torch.float16}
    assert (loaded["progress"]["last_train_step"], loaded["pair"]) == (2, (torch.ones(1), "x"))
    assert loaded["scheduler"] == state["scheduler"].state_dict()


@pytest.mark.parametrize("format", FORMATS)
def test_only_floating_weights_are_cast(tmp_path, state, format):
    write(tmp_path / "saved", tmp_path / "out", format, dtype="bf16", optimizer=True)
    out = sf.open(tmp_path / "out")
    for name, tensor in state["model"].state_dict().items():
        assert_same(out.read(f"model/{name}"), tensor.bfloat16() if tensor.is_floating_point() else tensor)
    moment = state["optimizer"].state[state["model"].head.bias]["exp_avg"]
    assert_same(out.read("optimizer/state/head.bias/exp_avg"), moment)


def test_masters_lie_where_torch_ignores_them(tmp_path):
    model = torch.nn.Linear(2, 2, bias=False).bfloat16()
    master = torch.nn.Parameter(torch.rand(2, 2))
    optimizer = sf.OptimizerState(torch.optim.Adam([master]), {"weight": master}, masters=True)
    sf.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    write(tmp_path / "saved", tmp_path / "out.pt", "torch", optimizer=True)
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)["optimizer"]
    assert_same(loaded["master_weights"]["weight"], master)
    assert loaded["state"] == {}
    assert_same(sf.open(tmp_path / "out.pt").read("optimizer/state/weight/master"), master)


@pytest.mark.parametrize("format", FORMATS)
def test_modules_under_other_names(tmp_path, format):
    actor, critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    sf.save({"app": {"actor": actor}}, tmp_path / "one")
    sf.save({"actor": actor, "critic": critic}, tmp_path / "two")
    for name in ("one", "two"):
        write(tmp_path / name, tmp_path / f"{name}.out", format)
        assert sf.open(tmp_path / f"{name}.out").tensors.keys() == sf.open(tmp_path / name).tensors.keys()
    assert_same_weights(read(tmp_path / "one.out", format), actor.state_dict())
    two = read(tmp_path / "two.out", format)
    assert_same(two["critic"]["bias"] if format == "torch" else two["critic/bias"], critic.bias)


class Counting(torch.nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_modules_extra_state_goes_with_its_weights(tmp_path):
    model, fresh = Counting(2, 2), Counting(2, 2)
    model.calls = 5
    torch.save(
        {"state_dict": model.state_dict(), "ema": {"w": torch.ones(1)}, "epoch": 1}, tmp_path / "in.pt"
    )
    report = write(tmp_path / "in.pt", tmp_path / "out.pt", "torch")
    fresh.load_state_dict(read(tmp_path / "out.pt", "torch"))
    assert fresh.calls == 5
    assert report.notices == ["only the weights are taken; left behind: ema, epoch"]


WIDE = random_tensor((301, 700))


def save_and_write(rank, folder):
    mesh = sf.Mesh(tp=2)
    layout = mesh.layout(WIDE.shape, sf.Split("tp", 0, pad_to=2))
    assert layout.shape[0] > 150
    state = {"model": {"w": sf.Shard(shard_of(WIDE, layout), layout)}, "seed": sf.PerRank(10 + rank)}
    sf.save(state, folder / "saved", mesh=mesh)
    report = write(folder / "saved", folder / "out.pt", "torch", extras=True, group=dist.group.WORLD)
    state["seed"] = sf.PerRank(None)
    sf.load(state, folder / "out.pt", mesh=mesh)
    return report, state["seed"].value


def test_several_ranks_write_one_file_without_padding(tmp_path):
    (first, seed), (second, other_seed) = run_ranks(2, save_and_write, tmp_path)
    assert first == second
    assert (seed, other_seed) == (10, 11)
    loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
    assert_same(loaded["model"]["w"], WIDE)
    assert loaded["seed"] == {(0,): 10, (1,): 11}


def save_stage(rank, folder):
    torch.manual_seed(0)
    stage = torch.nn.Module()
    layer = torch.nn.Linear(3, 3)
    stage.add_module(["first", "last"][rank], layer)
    layer.gain = torch.nn.Parameter(torch.ones(3))
    if rank:
        sf.annotate(layer.weight, tied_to="first.weight")
    groups = [{"params": [layer.weight], "lr": 0.1}, {"params": [layer.bias, layer.gain], "lr": 0.2}]
    optimizer = torch.optim.Adam(groups[:: -1 if rank else 1])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    layer(layer.gain).sum().backward()
    optimizer.step()
    sf.save({"model": stage, "optimizer": optimizer, "scheduler": scheduler}, folder, mesh=sf.Mesh(pp=2))


def test_stages_become_one_optimizer_with_a_tied_weight_once(tmp_path):
    run_ranks(2, save_stage, tmp_path / "saved")
    write(tmp_path / "saved", tmp_path / "out.pt", "torch", optimizer=True)
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    groups = [(group["lr"], group["params"]) for group in loaded["optimizer"]["param_groups"]]
    assert groups == [(0.1, [0]), (0.2, [1, 2, 3, 4])]
    assert [loaded["optimizer"]["state"][index]["exp_avg"].dim() for index in range(5)] == [2, 1, 1, 1, 1]
    assert loaded["scheduler"]["base_lrs"] == [0.1, 0.2]


@pytest.mark.parametrize("format", FORMATS)
def test_an_existing_file_survives_refusals_and_failures(tmp_path, state, format):
    out = tmp_path / "folder" / "out"
    write(tmp_path / "saved", out, format)
    before = out.read_bytes()
    with pytest.raises(sf.ExistsError):
        write(tmp_path / "saved", out, format)
    with pytest.raises(sf.UsageError, match="source"):
        sf.export(out, out, format=format, overwrite=True)
    with pytest.raises(sf.UsageError, match="source"):
        sf.export(tmp_path / "saved", tmp_path / "saved" / "manifest.json", format=format, overwrite=True)
    write(tmp_path / "saved", out, format, overwrite=True)
    next((tmp_path / "saved").rglob("*optimizer*")).unlink()
    with pytest.raises(sf.DamagedError):
        write(tmp_path / "saved", out, format, overwrite=True, optimizer=True)
    assert (os.listdir(out.parent), out.read_bytes()) == (["out"], before)


def test_a_source_without_weights_is_refused(tmp_path):
    sf.save({"step": 1}, tmp_path / "saved")
    with pytest.raises(sf.UsageError, match="no weights"):
        write(tmp_path / "saved", tmp_path / "out", "torch")


@pytest.fixture
def exported(tmp_path, state):
    write(tmp_path / "saved", tmp_path / "out", "safetensors", optimizer=True)
    with safe_open(tmp_path / "out", "pt") as file:
        return load_file(tmp_path / "out"), file.metadata()


def test_an_index_that_no_longer_fits_is_set_aside(tmp_path, exported):
    tensors, metadata = exported
    save_file({"w": tensors["noise"]}, tmp_path / "edited.safetensors", metadata)
    assert list(sf.open(tmp_path / "edited.safetensors").tensors) == ["model/w"]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"version": 2}, sf.TooNewError),
        ({"values": {"noise": {"value": 1}}}, sf.DamagedError),
        ({"values": {"x": {}}}, sf.DamagedError),
        ({"values": {"x": {"mesh": {"dp": 3}, "items": [None]}}}, sf.DamagedError),
        ({"containers": {"model": "set"}}, sf.DamagedError),
        ({"tensors": {"a": [[]]}}, sf.DamagedError),
    ],
)
def test_a_broken_index_is_refused(tmp_path, exported, change, error):
    tensors, metadata = exported
    index = json.dumps({**json.loads(metadata["shardfmt.json"]), **change})
    save_file(tensors, tmp_path / "edited.safetensors", {"shardfmt.json": index})
    with pytest.raises(error, match=r"edited\.safetensors"):
        sf.open(tmp_path / "edited.safetensors")


def test_samples_export_with_their_optimizers(samples, tmp_path):
    for case in sorted([*samples.glob("dcp/*/checkpoint"), *samples.glob("nanotron/*/checkpoint")]):
        source = sf.open(case)
        write(case, tmp_path / "out.pt", "torch", optimizer=True, overwrite=True)
        loaded = torch.load(tmp_path / "out.pt", weights_only=True)
        for name, tensor in loaded["model"].items():
            assert_same(tensor, source.read(f"model/{name}"), name)
        for root in {"optim", "optimizer"} & loaded.keys():
            groups = source.values[f"{root}/param_groups"]
            names = groups[0]["params"] if root == "optim" else list(groups.by_parameter())
            for index, name in enumerate(names):
                expected = source.read(f"{root}/state/{name}/exp_avg")
                assert_same(loaded[root]["state"][index]["exp_avg"], expected, f"{case} {name}")


def test_a_cast_leaves_the_codes_and_scales_of_a_quantized_weight_alone(tmp_path):
    layer = {
        "up.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "up.weight_scale": torch.tensor(0.1234567),
    }
    sf.save({"model": {**layer, "up.bias": torch.ones(2)}}, tmp_path / "fp8")
    report = sf.export(tmp_path / "fp8", tmp_path / "cast.pt", format="torch", dtype="bfloat16")
    dtypes = {key: tensor.dtype for key, tensor in torch.load(tmp_path / "cast.pt").items()}
    assert dtypes == {
        "up.weight": torch.float8_e4m3fn,
        "up.weight_scale": torch.float32,
        "up.bias": torch.bfloat16,
    }
    assert report.notices == [
        "model/up.weight, model/up.weight_scale: part of a quantized weight, so not cast"
    ]
