"""What `load` checks, and what its options do."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.tensors import assert_same, random_tensor


@pytest.fixture
def small(tmp_path):
    model = {"a": torch.ones(2), "b": torch.full((3,), 2.0), "c": torch.full((1,), 1 / 3)}
    sf.save({"model": model, "other": {"w": torch.ones(1)}, "step": 5}, tmp_path)
    return tmp_path


def test_every_mismatch_is_in_one_error_and_nothing_changes(small):
    state = {
        "model": {"a": torch.zeros(3), "c": torch.zeros(1, dtype=torch.bfloat16), "new": torch.zeros(1)},
        "step": 0,
    }
    with pytest.raises(sf.MismatchError) as caught:
        sf.load(state, small)
    for part in (
        "model/a: saved with the shape (2,)",
        "model/c: saved as float32",
        "lacks model/new",
        "place for model/b",
    ):
        assert part in str(caught.value)
    assert state["step"] == 0 and not any(tensor.any() for tensor in state["model"].values())


def test_options_are_reported(small):
    model = {"first": torch.zeros(2), "c": torch.zeros(1, dtype=torch.bfloat16), "new": torch.zeros(1)}
    options = {
        "cast": True,
        "allow_missing": True,
        "allow_unused": True,
        "rename": {"model/a": "model/first"},
    }
    report = sf.load({"model": model}, small, **options)
    assert (report.cast, report.missing, report.unused) == (["model/c"], ["model/new"], ["model/b"])
    assert (report.renamed, report.skipped) == ({"model/a": "model/first"}, ["other", "step"])
    assert_same(model["c"], torch.full((1,), 1 / 3).bfloat16())
    assert model["first"].tolist() == [1, 1] and model["new"] == 0


@pytest.mark.parametrize(
    "options", [{"only": "model/[ac]"}, {"exclude": ["*/b", "step"]}, {"only": lambda name: name[-1] in "ac"}]
)
def test_filters(small, options):
    state = {"model": {"a": torch.zeros(2), "b": torch.zeros(7), "c": torch.zeros(1)}, "step": 0}
    assert sf.load(state, small, **options).filtered == ["model/b", "step"]
    assert state["model"]["a"].all() and not state["model"]["b"].any() and state["step"] == 0


def test_a_filter_that_selects_nothing_is_an_error(small):
    with pytest.raises(sf.UsageError, match="matches no name"):
        sf.load({"step": 0}, small, only="modle")


def test_settings_that_must_match(tmp_path):
    sf.save({"config": sf.MustMatch({"seq": 16, "data": {"seed": 1, "mix": [1, 2]}, "old": 1})}, tmp_path)
    sf.load({"config": sf.MustMatch({"old": 1.0, "data": {"mix": [1, 2], "seed": 1}, "seq": 16})}, tmp_path)
    with pytest.raises(sf.MismatchError) as caught:
        sf.load({"config": sf.MustMatch({"seq": 32, "data": {"seed": 2, "mix": [1, 2]}, "new": 0})}, tmp_path)
    lines = str(caught.value).splitlines()[1:]
    assert [line.split(":")[0][4:] for line in lines] == [
        "config/seq",
        "config/data/seed",
        "config/old",
        "config/new",
    ]
    assert "which is 16, but it is now 32" in lines[0]


def test_weights_load_without_the_other_files(small):
    (other,) = small.rglob("*-other.safetensors")
    other.unlink()
    state = {"model": {"a": torch.zeros(2), "b": torch.zeros(3), "c": torch.zeros(1)}}
    sf.load(state, small)
    assert state["model"]["b"].tolist() == [2, 2, 2]


def test_only_the_needed_blocks_are_read(tmp_path):
    sf.save({"w": random_tensor((4096, 1024))}, tmp_path)
    layout = sf.Mesh(tp=8).layout((4096, 1024), sf.Split("tp", 0), rank=3)
    report = sf.load({"w": sf.Shard(torch.empty(layout.shape), layout)}, tmp_path)
    assert 2 << 20 <= report.bytes_read < (2 << 20) + 4096


def test_a_load_is_visible_to_autograd_and_a_save_leaves_storage_resizable(tmp_path):
    weight = nn.Parameter(torch.ones(2))
    sf.save({"w": weight}, tmp_path)
    loss = (weight * weight).sum()
    sf.load({"w": weight}, tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert weight.untyped_storage().resizable()


def test_reading_needs_no_torch(small):
    code = "import sys, shardfmt as sf; sf.verify(sys.argv[1]); sf.open(sys.argv[1]).metadata; "
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, small], text=True) == "False\n"


def test_what_a_load_replaces_is_freed_without_the_cycle_collector(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "rng": sf.RandomState()}
    sf.save(state, tmp_path)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    moment = weakref.ref(optimizer.state[model.weight]["exp_avg"])
    gc.disable()
    try:
        sf.load(state, tmp_path)
        assert moment() is None
    finally:
        gc.enable()
