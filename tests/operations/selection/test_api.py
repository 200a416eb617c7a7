"""`only`, `exclude`, `rename`, `masters` and `tokenizer`, on the commands that write."""

import copy

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import shardfmt as sf
from tests.interop.hf_models import write_hf
from tests.tensors import assert_same
from tests.training.objects import Box

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def names(path):
    checkpoint = sf.open(path)
    return {*checkpoint.tensors, *checkpoint.values}


def run(body="layers", seed=0):
    torch.manual_seed(seed)
    model = nn.ModuleDict({body: nn.Linear(2, 2), "head": nn.Linear(2, 1)})
    groups = [{"params": model[body].parameters(), "lr": 0.5}, {"params": model["head"].parameters()}]
    optimizer = torch.optim.Adam(groups)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state):
    sum(parameter.square().sum() for parameter in state["model"].parameters()).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    return state


@pytest.mark.parametrize("command", [sf.reshard, sf.copy])
def test_only_and_exclude_use_the_sources_names_and_keep_ties(tmp_path, command):
    tied = torch.arange(3.0)
    model = {"embed": tied, "head": tied, "again": tied, "layer.1": tied + 1, "layer.10": tied + 10}
    sf.save({"model": model, "step": 1, "other": 2}, tmp_path / "all")
    report = command(
        tmp_path / "all",
        tmp_path / "some",
        only=["model", "step"],
        exclude="*/embed",
        rename={"model/layer.1": "model/first", "step": "progress/step"},
    )
    some = sf.open(tmp_path / "some")
    assert {name: some.read(name)[0].item() for name in some.tensors} == {
        "model/head": 0,
        "model/again": 0,
        "model/first": 1,
        "model/layer.10": 10,
    }
    assert (some.aliases, dict(some.values)) == ({"model/again": "model/head"}, {"progress/step": 1})
    assert report.notices == ["left out on request: model/embed, other"]


def test_two_names_can_be_swapped(tmp_path):
    sf.save({"a": torch.zeros(2), "b": torch.ones(2), "c": [sf.PerRank(1), 2]}, tmp_path / "old")
    sf.reshard(tmp_path / "old", tmp_path / "new", rename={"a": "b", "b": "a", "c/": "d/"})
    state = {"a": torch.empty(2), "b": torch.empty(2), "d": [sf.PerRank(0), 0]}
    sf.load(state, tmp_path / "new")
    assert (state["a"].tolist(), state["b"].tolist(), state["d"][0].value) == ([1, 1], [0, 0], 1)


@pytest.mark.parametrize("form", ["shardfmt", "dcp"])
def test_the_optimizer_and_the_scheduler_follow_renamed_weights(tmp_path, form):
    old = train(run())
    if form == "dcp":
        weights, moments = get_state_dict(old["model"], old["optimizer"])
        dcp.save({**old, "model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "old")
    else:
        sf.save(old, tmp_path / "old")
    sf.reshard(tmp_path / "old", tmp_path / "new", rename={"model/layers.": "model/blocks."})
    new = run("blocks", seed=1)
    sf.load(new, tmp_path / "new")
    for ours, theirs in zip(train(new)["model"].parameters(), train(old)["model"].parameters(), strict=True):
        assert_same(ours, theirs)
    assert new["scheduler"].state_dict() == old["scheduler"].state_dict()


def test_flat_optimizer_state_follows_renamed_weights(tmp_path):
    def flat(state):
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        weights, moments = get_state_dict(state["model"], state["optimizer"], options=options)
        return {**weights, "optimizer": moments}

    dcp.save(flat(train(run())), checkpoint_id=tmp_path / "old")
    dcp.save(flat(train(run("blocks"))), checkpoint_id=tmp_path / "expected")
    sf.reshard(tmp_path / "old", tmp_path / "new", rename={"layers": "blocks"})
    assert sf.diff(tmp_path / "new", tmp_path / "expected").equal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": ["model", "optimiser"]}, "did you mean optimizer"),
        ({"exclude": "head"}, r"as '\*head\.\*' fits model/head.weight"),
        ({"only": "model", "exclude": "model"}, "leave nothing"),
        ({"only": 3}, "takes a pattern"),
        ({"rename": "a=b"}, "takes a dict"),
        ({"rename": {"mode": "x"}}, "no name begins with 'mode'"),
        ({"rename": {"model": ""}}, "take its slash with it"),
        ({"rename": {"model/head": "model/layers"}}, "the same name"),
        ({"rename": {"scheduler": "model"}}, "has names below it"),
        ({"masters": True}, "has no master weights"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, options, message):
    sf.save(train(run()), tmp_path / "old")
    with pytest.raises(sf.UsageError, match=message):
        sf.reshard(tmp_path / "old", tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def save_mixed_precision(path, seed):
    """A bf16 model behind its moving average, with a frozen bias. Returns the master of its weight."""
    torch.manual_seed(seed)
    model = nn.Linear(3, 2)
    master = model.weight.detach().clone().requires_grad_()
    model.bfloat16().bias.requires_grad_(False)
    optimizer = sf.OptimizerState(torch.optim.Adam([master]), {"model/weight": master}, masters=True)
    sf.save({"ema": copy.deepcopy(model), "model": model, "optimizer": optimizer}, path)
    return master.detach()


def test_weights_come_from_their_masters(tmp_path):
    masters = [save_mixed_precision(tmp_path / str(seed), seed) for seed in range(2)]
    sf.reshard(tmp_path / "0", tmp_path / "zero1", dp=2, zero=1)
    report = sf.reshard(tmp_path / "zero1", tmp_path / "full", masters=True, exclude="optimizer")
    full = sf.open(tmp_path / "full")
    assert_same(full.read("model/weight"), masters[0])
    assert len(full.tensors["model/weight"].pieces) == 1
    assert full.tensors["ema/weight"].dtype == full.tensors["model/bias"].dtype == torch.bfloat16
    assert "model/bias: no master copy, so taken as stored" in report.notices

    sf.average([tmp_path / "zero1", tmp_path / "1"], tmp_path / "mean", masters=True)
    assert_same(sf.open(tmp_path / "mean").read("model/weight"), (masters[0] + masters[1]) / 2)


def test_a_rename_need_only_fit_one_source_of_an_average(tmp_path):
    first, second = run("layers", seed=0), run("blocks", seed=1)
    sf.save(first, tmp_path / "a")
    sf.save(second, tmp_path / "b")
    sf.average(
        [tmp_path / "a", tmp_path / "b"],
        tmp_path / "mean",
        rename={"model/blocks": "model/layers"},
        exclude="model/head.*",
    )
    assert names(tmp_path / "mean") == {"model/layers.weight", "model/layers.bias"}
    expected = (first["model"]["layers"].bias + second["model"]["blocks"].bias) / 2
    assert_same(sf.open(tmp_path / "mean").read("model/layers.bias"), expected)


def test_a_tokenizer_replaces_all_of_the_old_one_and_nothing_else(tmp_path):
    write_hf(tmp_path / "model")
    given = {"tokenizer.model": b"pieces", "tokenizer_config.json": b"{}", "chat_template.jinja": b"{{ x }}"}
    (tmp_path / "my tokenizer").mkdir()
    for name, content in {**given, "config.json": b"{}", "train.py": b""}.items():
        (tmp_path / "my tokenizer" / name).write_bytes(content)
    config = (tmp_path / "model/config.json").read_bytes()
    for place in ("my tokenizer", "my tokenizer/tokenizer.model"):
        report = sf.reshard(tmp_path / "model", tmp_path / "out", tokenizer=tmp_path / place, overwrite=True)
        assert dict(sf.open(tmp_path / "out").attachments) == {**given, "config.json": config}
        assert "replaced on request: the source's own tokenizer.json" in report.notices
    with pytest.raises(sf.NotFoundError, match="holds no tokenizer"):
        sf.reshard(tmp_path / "model", tmp_path / "none", tokenizer=tmp_path / "out")


def test_any_file_can_be_attached(tmp_path):
    sf.save({"w": torch.ones(1)}, tmp_path / "old", attachments={"a": b"old", "b": b"kept"})
    (tmp_path / "file").write_bytes(b"{}")
    sf.copy(tmp_path / "old", tmp_path / "new", attachments={"a": b"new", "config.json": tmp_path / "file"})
    assert dict(sf.open(tmp_path / "new").attachments) == {"a": b"new", "b": b"kept", "config.json": b"{}"}
    with pytest.raises(sf.UsageError, match="the attachment a"):
        sf.copy(tmp_path / "old", tmp_path / "none", attachments={"a": tmp_path / "absent"})


@pytest.mark.parametrize("typed", ["layers.1", "model/layers.1", "1.weight", "model/layers.1.w"])
def test_the_pattern_that_an_error_suggests_works(tmp_path, typed):
    sf.save(
        {"model": {"layers.1.weight": torch.ones(1), "layers.10.weight": torch.ones(1)}}, tmp_path / "all"
    )
    with pytest.raises(sf.UsageError, match="matches no name") as error:
        sf.copy(tmp_path / "all", tmp_path / "some", only=typed)
    sf.copy(tmp_path / "all", tmp_path / "some", only=str(error.value).split("'")[3])
    assert names(tmp_path / "some") == {"model/layers.1.weight"}


def test_masters_are_not_called_absent_where_the_optimizer_is_damaged(tmp_path):
    write_hf(tmp_path / "trainer")
    (tmp_path / "trainer/optimizer.pt").write_bytes(b"PK\3\4 cut short")
    with pytest.raises(sf.DamagedError, match=r"master weights .*optimizer\.pt"):
        sf.export(tmp_path / "trainer", tmp_path / "out.pt", format="torch", masters=True)


def test_a_rename_keeps_what_is_noted_of_arrays_and_tensors(tmp_path):
    counts, columns = numpy.arange(1 << 20), torch.rand(2, 3).T
    state = {"app": {"counts": counts, "box": Box({"log": [1, columns]})}, "a": torch.ones(1)}
    sf.save(state, tmp_path / "saved")
    sf.copy(tmp_path / "saved", tmp_path / "renamed", rename={"app/": "", "a": "b"})
    fresh = {"counts": None, "box": Box({"log": None})}
    sf.load(fresh, tmp_path / "renamed")
    assert type(fresh["counts"]) is numpy.ndarray and (fresh["counts"] == counts).all()
    loaded = fresh["box"].state["log"][1]
    assert torch.equal(loaded, columns) and loaded.stride() == columns.stride()
