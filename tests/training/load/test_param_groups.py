"""Settings and a scheduler's lists follow their parameters."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import shardfmt as sf
from tests.ranks import run_ranks
from tests.training.small import assert_go_on_alike, by_kind, network, train


class Table(schedules.LRScheduler):
    """A scheduler with a tensor in its state."""

    def __init__(self, optimizer):
        self.factors = torch.rand(20)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.factors[self.last_epoch].item() for rate in self.base_lrs]


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


SCHEDULERS = {
    "LambdaLR": lambda o: schedules.LambdaLR(o, lambda step: 0.9**step),
    "MultiStepLR": lambda o: schedules.MultiStepLR(o, [2, 5]),
    "SequentialLR": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=4), schedules.CosineAnnealingLR(o, 9)], [4]
    ),
    "OneCycleLR": lambda o: schedules.OneCycleLR(o, rates(o), total_steps=12),
    "CyclicLR": lambda o: schedules.CyclicLR(o, rates(o), [2 * rate for rate in rates(o)], 2),
    "ReduceLROnPlateau": lambda o: schedules.ReduceLROnPlateau(
        o, factor=0.5, patience=1, min_lr=[rate / 3 for rate in rates(o)]
    ),
    "Table": Table,
}


def scheduled(kind, model, groups):
    optimizer = optim.AdamW(groups)
    return {"scheduler": SCHEDULERS[kind](optimizer), "optimizer": optimizer, "model": model}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_follows_its_groups(tmp_path, kind):
    model, other = network(), network(1)
    saved = scheduled(kind, model, by_kind(model))
    train(model, saved["optimizer"], 3, saved["scheduler"])
    sf.save(saved, tmp_path)
    resumed = scheduled(kind, other, [{"params": [p], "lr": 5.0} for p in other.parameters()][::-1])
    sf.load(resumed, tmp_path)
    assert rates(resumed["optimizer"]) == rates(saved["optimizer"])[::-1] * 2
    assert_go_on_alike(resumed, saved)


def test_stages_that_order_their_groups_differently_load_into_one(tmp_path):
    def stage(rank):
        model = network()
        model[2 - 2 * rank] = nn.Identity()
        state = scheduled("SequentialLR", model, by_kind(model, reverse=rank == 1))
        train(model, state["optimizer"], 3, state["scheduler"])
        sf.save(state, tmp_path)

    run_ranks(2, stage)
    whole, resumed = (scheduled("SequentialLR", m, by_kind(m, reverse=True)) for m in (network(), network(1)))
    train(whole["model"], whole["optimizer"], 3, whole["scheduler"])
    sf.load(resumed, tmp_path)
    assert_go_on_alike(resumed, whole)


@pytest.mark.parametrize("saved", [[0.5, 0.25], [0.5, 0.5], [1.0, 0.5]])
def test_groups_share_a_tensor_as_their_rate_only_if_the_saved_rates_are_equal(tmp_path, saved):
    model, rate = network(), torch.tensor(1.0)
    groups = [group["params"] for group in by_kind(model)]
    floats = optim.AdamW([{"params": group, "lr": lr} for group, lr in zip(groups, saved, strict=True)])
    sf.save({"model": model, "optimizer": floats}, tmp_path)
    optimizer = optim.AdamW([{"params": group} for group in groups], lr=rate)
    sf.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert rates(optimizer) == saved
    assert [each is rate for each in rates(optimizer)] == [True, saved[0] == saved[1]]


def test_a_scheduler_over_rates_that_are_tensors(tmp_path):
    saved, resumed = (
        scheduled("SequentialLR", m, [{**g, "lr": torch.tensor(g["lr"])} for g in by_kind(m, reverse)])
        for m, reverse in ((network(), False), (network(1), True))
    )
    train(saved["model"], saved["optimizer"], 3, saved["scheduler"])
    sf.save(saved, tmp_path)
    sf.load(resumed, tmp_path)
    assert_go_on_alike(resumed, saved)


def test_a_saved_group_that_no_rank_has_is_reported_although_it_has_no_state(tmp_path):
    def stage(rank):
        model = nn.ModuleDict({key: nn.Linear(1, 1, bias=False) for key in ("ab", "cd")[rank]})
        optimizer = optim.SGD([{"params": layer.parameters()} for layer in model.values()])
        sf.save({"model": model, "optimizer": optimizer}, tmp_path)
        if rank == 1:
            optimizer = optim.SGD(model["c"].parameters())
        return sf.load({"model": model, "optimizer": optimizer}, tmp_path).unused

    assert run_ranks(2, stage) == [["optimizer/param_groups/d.weight"]] * 2
