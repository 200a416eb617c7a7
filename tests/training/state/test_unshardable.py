"""Optimizer state that describes one shard."""

from collections import deque

import pytest
import torch
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate

import shardfmt as sf
from tests.ranks import outcome, run_ranks
from tests.tensors import random_tensor
from tests.training.objects import Signs
from tests.training.small import assert_go_on_alike, network, train

SHAPES = {"matrix": (7, 5), "few": (3,), "also_few": (3,), "scalar": ()}


KEYS = ("master", "exp_avg", "exp_avg_sq")


def whole(name, key):
    return random_tensor(SHAPES[name], seed=10 * list(SHAPES).index(name) + KEYS.index(key))


def split_state(kind, rank, steps, dim=0, name="weight"):
    torch.manual_seed(steps)
    layout = sf.Mesh(tp=2).layout((6, 4), sf.Split("tp", dim), rank=rank)
    model = nn.ParameterDict({name: sf.annotate(nn.Parameter(torch.rand(layout.shape) - rank), layout)})
    optimizer = kind(model.parameters())
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("kind", [optim.Adafactor, Signs])
def test_state_that_cannot_be_resharded_resumes_on_the_same_mesh_only(tmp_path, kind):
    def same_mesh(rank):
        saved, resumed = split_state(kind, rank, 2), split_state(kind, rank, 0)
        sf.save(saved, tmp_path / "split")
        sf.load(resumed, tmp_path / "split")
        assert_go_on_alike(resumed, saved)
        other_dim = outcome(sf.load, split_state(kind, rank, 0, dim=1), tmp_path / "split")
        return other_dim, outcome(sf.load, split_state(kind, rank, 0), tmp_path / "whole")

    model = nn.ParameterDict({"weight": torch.ones(6, 4)})
    state = {"model": model, "optimizer": kind(model.parameters())}
    train(model, state["optimizer"])
    sf.save(state, tmp_path / "whole")
    for error in (*run_ranks(2, same_mesh)[0], outcome(sf.load, state, tmp_path / "split")):
        assert isinstance(error, sf.MismatchError) and "Resume on the mesh that saved it" in str(error)
    sf.load({"model": model}, tmp_path / "split")


def test_such_state_does_not_move_to_another_stage(tmp_path):
    def swap_stages(rank):
        mesh, names = sf.Mesh(pp=2, tp=2), ["a", "b"][:: 1 if rank < 2 else -1]
        sf.save(split_state(optim.Adafactor, rank % 2, 1, name=names[0]), tmp_path, mesh=mesh)
        with pytest.raises(sf.MismatchError, match="only on the ranks that saved it"):
            sf.load(split_state(optim.Adafactor, rank % 2, 0, name=names[1]), tmp_path, mesh=mesh)

    run_ranks(4, swap_stages)


class Factored(optim.SGD):
    """Under FSDP2 its factors are DTensors: one sharded, and two still partial."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            for key, dim in (("rows", -1), ("columns", 0), ("total", None)):
                factor = weight.grad.sum(dim, keepdim=dim is not None)
                state[key] = state[key] + factor if key in state else factor
                weight.sub_(state[key].redistribute(placements=[Replicate()]), alpha=1e-3)


def test_factors_that_are_dtensors(tmp_path):
    def resume(_rank):
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        models = [fully_shard(network(seed), mesh=mesh) for seed in (0, 1)]
        saved, resumed = ({"model": m, "optimizer": Factored(m.parameters())} for m in models)
        train(saved["model"], saved["optimizer"])
        sf.save(saved, tmp_path)
        sf.load(resumed, tmp_path)
        assert_go_on_alike(resumed, saved)

    run_ranks(2, resume)


class Delayed(optim.SGD):
    """Steps with the gradient before the last, which it keeps in a bounded queue."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            queue = self.state[weight].setdefault("queue", deque(maxlen=2))
            queue.append(weight.grad.clone())
            weight.sub_(queue[0], alpha=0.1)


def test_a_queue_of_dtensors(tmp_path):
    def resume(_rank):
        mesh = init_device_mesh("cpu", (2,))
        models = [fully_shard(network(seed), mesh=mesh) for seed in (0, 1)]
        saved, resumed = ({"model": m, "optimizer": Delayed(m.parameters())} for m in models)
        train(saved["model"], saved["optimizer"])
        sf.save(saved, tmp_path)
        sf.load(resumed, tmp_path)
        assert_go_on_alike(resumed, saved)

    run_ranks(2, resume)
