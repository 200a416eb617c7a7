"""FSDP1 and ShardedTensor, against plain training on whole tensors."""

import pytest
import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed.fsdp import FullyShardedDataParallel

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same
from tests.training.objects import AppState
from tests.training.small import network

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def build(seed, use_orig_params=None):
    model = network(seed)
    if use_orig_params is not None:
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        model[2] = FullyShardedDataParallel(model[2], **options)
        model = FullyShardedDataParallel(model, **options)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)}


def trained(state, steps):
    """Every rank has the same batch, so the mean of two gradients is the plain one."""
    for step in steps:
        state["model"](torch.full((2, 5), step + 1.0)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def test_fsdp1_loads_from_and_into_a_plain_model(tmp_path):
    def work(_rank):
        for orig in (False, True):
            sf.save(build(0, orig), tmp_path / f"start {orig}")
            for source, steps in ((f"start {orig}", range(3)), ("plain", range(2, 3))):
                sf.load(state := build(1, orig), tmp_path / source)
                sf.save(trained(state, steps), tmp_path / f"after {source} {orig}")
            sf.save({"app": AppState(**state)}, tmp_path / f"recipe {orig}")
            sf.load({"app": AppState(**(state := build(1, orig)))}, tmp_path / f"recipe {orig}")
            sf.save(state, tmp_path / f"after recipe {orig}")

    sf.save(trained(build(0), range(2)), tmp_path / "plain")
    run_ranks(2, work)
    expected = trained(build(0), range(4))["model"]
    folders = list(tmp_path.glob("after *"))
    assert len(folders) == 6
    for folder in folders:
        sf.load(state := build(1), folder)
        actual = trained(state, [3])["model"]
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), msg=folder.name)


def test_a_sharded_tensor_with_several_shards_on_one_rank_and_none_on_another(tmp_path):
    whole = torch.arange(12.0).view(6, 2)

    def sharded(rank, owners, values):
        placed = [
            sharded_tensor.ShardMetadata([2 * index, 0], [2, 2], f"rank:{owner}/cpu")
            for index, owner in enumerate(owners)
        ]
        own = [index for index, owner in enumerate(owners) if owner == rank]
        shards = [sharded_tensor.Shard(values.chunk(3)[index].clone(), placed[index]) for index in own]
        return sharded_tensor.init_from_local_shards(shards, 6, 2)

    def work(rank):
        sf.save({"table": sharded(rank, [0, 0, 0], whole)}, tmp_path)
        sf.load({"table": (table := sharded(rank, [1, 0, 1], 0 * whole))}, tmp_path)
        return torch.cat([shard.tensor for shard in table.local_shards()])[:, 0].tolist()

    assert run_ranks(2, work) == [[4, 6], [0, 2, 8, 10]]
    assert_same(sf.open(tmp_path).read("table"), whole)
