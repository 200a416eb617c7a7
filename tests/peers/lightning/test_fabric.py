"""The real Fabric. The expected values come from an unbroken run with stock checkpoints."""

from argparse import Namespace

import lightning
import pytest
import torch
import torch._dynamo
import torch.distributed.checkpoint.state_dict
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardfmt.integrations.lightning import CheckpointIO, FabricModelParallelStrategy
from tests.integrations.runs import assert_bit_equal, in_memory, kill_before_commit, launcher_environment
from tests.ranks import DEAD, run_ranks

STEPS = 7


def parallelize(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


def make_fabric(ours, sharded, ranks):
    launcher_environment()
    plugins, strategy = [TorchElasticEnvironment()], "ddp"
    if sharded and ours:
        strategy = FabricModelParallelStrategy(parallelize, ranks, 1, asynchronous=True)
    elif sharded:
        strategy = ModelParallelStrategy(parallelize, ranks, 1)
    elif ours:
        plugins.append(CheckpointIO(asynchronous=True))
    fabric = lightning.Fabric(accelerator="cpu", devices=ranks, strategy=strategy, plugins=plugins)
    fabric.launch()
    return fabric


def train(ours, sharded, ranks, folder, resume=None, killed_at=None):
    def on_rank(rank):
        fabric = make_fabric(ours, sharded, ranks)
        if killed_at:
            kill_before_commit(killed_at)
        torch.manual_seed(0)
        bare = nn.Sequential(nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 3))
        model = fabric.setup_module(bare)
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))
        state = {"model": model, "optimizer": optimizer, "step": 0}
        if resume:
            assert fabric.load(resume, state) == {"rank": 0}
        states = {state["step"]: in_memory(bare, optimizer)}
        while state["step"] < STEPS:
            state["step"] += 1
            generator = torch.Generator().manual_seed(100 * rank + state["step"])
            fabric.backward(model(torch.randn(4, 5, generator=generator)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            states[state["step"]] = in_memory(bare, optimizer)
            if state["step"] % 2 == 0:
                fabric.save(folder / f"step-{state['step']}", {**state, "rank": rank})
        if ours:
            (fabric.strategy if sharded else fabric.strategy.checkpoint_io).teardown()
        return states

    return run_ranks(ranks, on_rank, may_die=bool(killed_at))[0]


@pytest.fixture(scope="module", params=[False, True], ids=["DDP", "FSDP2"])
def sharded(request):
    return request.param


@pytest.fixture(scope="module")
def unbroken(sharded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, train(False, sharded, 2, folder)


@pytest.fixture(scope="module")
def killed(sharded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    assert train(True, sharded, 2, folder, killed_at="step-6.saving") == DEAD
    return folder


def test_a_killed_run_resumes_bit_equal(sharded, unbroken, killed):
    assert_bit_equal(train(True, sharded, 2, killed, resume=killed / "step-4")[STEPS], unbroken[1][STEPS])


def test_other_ranks_and_another_strategy_load_every_weight_and_moment(sharded, unbroken, killed, tmp_path):
    assert_bit_equal(train(True, not sharded, 3, tmp_path, resume=killed / "step-4")[4], unbroken[1][4])


def test_it_takes_over_from_stock_fabric(sharded, unbroken, tmp_path):
    states = train(True, sharded, 2, tmp_path, resume=unbroken[0] / "step-4")
    assert_bit_equal(states[STEPS], unbroken[1][STEPS])


def test_configs_and_spare_tensors_come_back_as_in_fabric(sharded, tmp_path):
    configs = {"arguments": Namespace(seed=2), "config": OmegaConf.create({"width": 3})}

    def on_rank(rank):
        fabric = make_fabric(True, sharded, 2)
        model = fabric.setup_module(nn.Linear(5, 11))
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        fabric.save(tmp_path, {"model": model, "optimizer": optimizer, "losses": torch.ones(3), **configs})
        (fabric.strategy if sharded else fabric.strategy.checkpoint_io).teardown()
        fabric.barrier()
        state = {"model": model, "arguments": Namespace(seed=0), "config": OmegaConf.create({"width": 0})}
        rest = fabric.load(tmp_path, state)
        assert (state["arguments"].seed, state["config"].width) == (2, 3)
        assert rest.pop("losses").tolist() == [1, 1, 1]
        assert list(rest) == ([] if sharded else ["optimizer"])

    run_ranks(2, on_rank)
