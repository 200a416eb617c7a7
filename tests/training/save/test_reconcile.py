"""States that differ between ranks in ways that are no error."""

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.ranks import run_ranks
from tests.threads import save_states
from tests.training.objects import Box
from tests.training.small import assert_go_on_alike, network, trained_state


def loader_state(rank, index):
    """Rank 2 alone has a tensor, so its dict is no single value."""
    own = {"index": index, "pending": torch.arange(index)} if rank == 2 else {"index": index}
    return {
        "size": 3,
        f"dp_rank_{rank}": own,
        "by_worker": {"seeds": {rank: index}},
        "large": {rank: "x" * 70_000},
    }


def documents(rank):
    return [{"doc0": 1, "doc5": 2}, {"doc7": 3}, {}][rank]


def test_dicts_whose_keys_differ_merge_and_each_rank_gets_its_own(tmp_path):
    def work(rank):
        sf.save({"loader": Box(loader_state(rank, 7 + rank)), "open": documents(rank)}, tmp_path)
        for start in (loader_state(rank, 0), {}):
            state = {"loader": Box(start), "open": {"doc0": 0}}
            sf.load(state, tmp_path)
            assert repr(state["loader"].state) == repr(loader_state(rank, 7 + rank))
            assert state["open"] == documents(rank)
        moved = Box({"size": 0, f"dp_rank_{2 - rank}": {}, "by_worker": {}, "large": {}})
        sf.load({"loader": moved}, tmp_path)
        assert moved.state[f"dp_rank_{2 - rank}"]["index"] == 9 - rank

    run_ranks(3, work)
    values = sf.open(tmp_path).values
    assert (values["loader/size"], values["loader/dp_rank_1"]) == (3, {"index": 8})
    sf.load({"loader": (alone := Box(loader_state(0, 0)))}, tmp_path)
    assert alone.state["by_worker"] == {"seeds": {0: 7, 1: 8, 2: 9}}


def test_a_key_that_ranks_share_must_still_have_one_value(tmp_path):
    states = [{"loader": {"epoch": rank, f"rank_{rank}": 1}} for rank in range(2)]
    with pytest.raises(sf.MismatchError, match="loader/epoch differs between rank 0 and rank 1"):
        save_states(states, tmp_path)


def test_rank_zeros_value_wins(tmp_path):
    def work(rank):
        best = {"loss": torch.tensor(0.5 + rank), f"path{rank}": "a"}
        state = {"best": sf.RankZero(best), "clock": sf.RankZero(Box(10.0 + rank))}
        if rank:
            state["late"] = sf.RankZero(rank)
        sf.async_save(state, tmp_path).result()
        state = {
            "best": sf.RankZero(best := {}),
            "clock": sf.RankZero(clock := Box(0.0)),
            "late": sf.RankZero(None),
        }
        sf.load(state, tmp_path)
        return best, clock.state, state["late"].value

    assert run_ranks(3, work) == [({"loss": torch.tensor(0.5), "path0": "a"}, 10.0, 1)] * 3


def test_a_stage_with_no_optimizer_passes_none(tmp_path):
    def stage(rank, seed, steps):
        if rank == 1:
            return {"model": nn.Module(), "optimizer": None, "scheduler": None, "best": None}
        state = trained_state(network(seed), steps)
        return {**state, "scheduler": torch.optim.lr_scheduler.StepLR(state["optimizer"], 2), "best": None}

    def work(rank):
        saved, resumed = stage(rank, 0, 2), stage(rank, 1, 0)
        sf.save({**saved, "best": {"loss": 0.5}}, tmp_path)
        sf.load(resumed, tmp_path)
        assert resumed["best"] == {"loss": 0.5}
        if rank == 1:
            assert resumed["optimizer"] is resumed["scheduler"] is None
        else:
            assert_go_on_alike(resumed, saved)

    run_ranks(2, work)


def test_none_beside_a_number_is_still_a_difference(tmp_path):
    with pytest.raises(sf.MismatchError, match="best differs"):
        save_states([{"best": None}, {"best": 0.5}], tmp_path)
