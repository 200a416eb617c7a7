"""What a fresh object has not made yet comes back as it was saved: keys, dtypes, strides and meshes."""

import warnings
from collections import OrderedDict

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same
from tests.training.objects import Box
from tests.training.small import network


@pytest.mark.parametrize("allow_missing", [False, True])
def test_a_dict_whose_keys_have_changed_comes_back_in_its_saved_order(tmp_path, allow_missing):
    saved = {"open": {"doc9": 3, "doc5": torch.arange(3), "doc1": torch.arange(2)}}
    box = Box({"open": {"doc0": torch.arange(3), "doc1": torch.arange(3)}})
    sf.save({"data": Box(saved)}, tmp_path)
    assert sf.load({"data": box}, tmp_path, allow_missing=allow_missing).dropped == ["data/open/doc0"]
    assert repr(box.state) == repr(saved)


def test_allow_missing_keeps_a_field_that_an_object_has_gained(tmp_path):
    sf.save({"box": Box({"sum": torch.ones(1)})}, tmp_path)
    box = Box({"sum": torch.zeros(1), "count": 3})
    assert sf.load({"box": box}, tmp_path, allow_missing=True).missing == ["box/count"]
    assert box.state == {"sum": torch.ones(1), "count": 3}


def test_a_weight_behind_a_lenient_wrapper_is_missed_and_not_dropped(tmp_path):
    class Wrapper:
        def __init__(self, model):
            self.parts = [model]

        def state_dict(self):
            return self.parts[0].state_dict()

        def load_state_dict(self, saved):
            self.parts[0].load_state_dict(saved, strict=False)

    sf.save({"model": Wrapper(network())}, tmp_path)
    with pytest.raises(sf.MismatchError, match=r"lacks model/3\.weight"):
        sf.load({"model": Wrapper(network().append(nn.Linear(1, 1)))}, tmp_path)


@pytest.mark.parametrize("start", [None, torch.zeros(3, 2)], ids=["none", "placeholder"])
def test_dtypes_strides_and_sharing(tmp_path, start):
    columns = torch.arange(6, dtype=torch.float64).view(2, 3).T
    sf.save({"box": Box({"alone": columns, "again": columns, "listed": [columns.clone()]})}, tmp_path)
    box = Box({"alone": start, "again": None, "listed": [] if start is None else [start.clone()]})
    sf.load({"box": box}, tmp_path)
    for tensor in (box.state["alone"], box.state["listed"][0]):
        assert_same(tensor, columns)
        assert tensor.stride() == (1, 3)
    assert box.state["again"] is box.state["alone"]


@pytest.mark.parametrize("order", [["average", "model"], ["model", "average"]])
def test_an_average_that_starts_as_the_weight_itself(tmp_path, order):
    saved, model = network(), network(1)
    sf.save({"model": saved, "average": Box({"w": saved[0].weight.detach() / 2})}, tmp_path)
    state = {"model": model, "average": Box({"w": model[0].weight.detach()})}
    sf.load({key: state[key] for key in order}, tmp_path)
    assert_same(model[0].weight, saved[0].weight)
    assert_same(state["average"].state["w"], saved[0].weight / 2)


def test_an_object_that_has_no_state_dict_before_its_first_step(tmp_path):
    sf.save({"box": Box({"sum": torch.ones(2)})}, tmp_path)
    box = Box.__new__(Box)
    sf.load({"box": box}, tmp_path)
    assert_same(box.state["sum"], torch.ones(2))


def test_an_error_in_load_state_dict_names_the_object(tmp_path):
    class Picky(Box):
        def load_state_dict(self, state):
            return state["count"]

    sf.save({"box": Box({"sum": torch.ones(1)})}, tmp_path)
    with pytest.raises(sf.CheckpointError, match=r"KeyError.*load_state_dict of box.*lacks box/count"):
        sf.load({"box": Picky({"sum": torch.ones(1), "count": 0})}, tmp_path)


def test_a_cast_that_overflows_is_refused_inside_a_value_too(tmp_path):
    sf.save({"scales": [torch.tensor(1e6)]}, tmp_path)
    with pytest.raises(sf.UsageError, match="scales/0"):
        sf.load({"scales": [torch.zeros((), dtype=torch.float16)]}, tmp_path, cast=True)


@pytest.mark.parametrize("start", [None, numpy.zeros(2), numpy.zeros(1 << 20)])
def test_a_large_numpy_array_is_stored_as_a_tensor(tmp_path, start):
    array = numpy.arange(1 << 20).reshape(2, -1)[:, ::-1]
    sf.save({"replay": {"order": array, "count": 2}}, tmp_path)
    assert "replay/order" in sf.open(tmp_path).tensors
    state = {"replay": {"order": start, "count": 0}}
    sf.load(state, tmp_path)
    assert type(state["replay"]["order"]) is numpy.ndarray
    numpy.testing.assert_array_equal(state["replay"]["order"], array, strict=True)


def averages(model, mesh):
    by_name = {name: weight.detach() / 2 for name, weight in model.named_parameters()}
    state = {"by_name": by_name, "listed": [weight.detach() / 4 for weight in model.parameters()]}
    if mesh is not None:
        for key, placement in (("columns", Shard(1)), ("replicated", Replicate())):
            state[key] = distribute_tensor(torch.arange(12.0).view(2, 6), mesh, [placement])
    return Box(state)


def test_lazily_made_dtensors_come_back_on_todays_mesh(tmp_path):
    def work(rank, size):
        mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("dp",))
        model, fresh, from_one = (
            fully_shard(network(), mesh=mesh),
            Box({}),
            Box({"by_name": {}, "listed": []}),
        )
        expected = averages(model, mesh).state
        if size == 2:
            sf.save({"model": model, "average": Box(expected)}, tmp_path / "two")
        sf.load({"model": model, "average": fresh}, tmp_path / "two")
        sf.load({"model": model, "average": from_one}, tmp_path / "one")
        pairs = zip(*map(torch.utils._pytree.tree_leaves, (fresh.state, expected)), strict=True)
        for actual, wanted in (
            *pairs,
            (from_one.state["by_name"]["0.weight"], expected["by_name"]["0.weight"]),
        ):
            assert isinstance(actual, DTensor) and actual.placements == wanted.placements
            assert_same(actual.to_local(), wanted.to_local())

        with pytest.warns(sf.CheckpointWarning, match="each rank gets them whole"):
            sf.load({"average": Box({})}, tmp_path / "two")
        with warnings.catch_warnings(action="error"):
            sf.load({"average": (alone := Box({}))}, tmp_path / "two", mesh=mesh)
        assert alone.state["columns"].placements == (Shard(1),)

    sf.save({"model": network(), "average": averages(network(), None)}, tmp_path / "one")
    run_ranks(2, work, 2)
    run_ranks(3, work, 3)
    sf.load({"model": network(1), "average": (whole := Box({}))}, tmp_path / "two")
    assert_same(whole.state["listed"][0], network()[0].weight / 4)


def test_an_ordered_dict_comes_back_as_one(tmp_path):
    sf.save({"box": Box({"recent": OrderedDict(b=torch.ones(1), a=torch.ones(1))})}, tmp_path)
    assert not sf.load({"box": (box := Box({"recent": None}))}, tmp_path).notices
    assert box.state["recent"].popitem(last=False)[0] == "b"
