"""Optimizer state follows its parameter, whatever has changed around it."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import shardfmt as sf
from shardfmt.format.param_groups import PerGroup
from tests.tensors import assert_same
from tests.training.objects import Box
from tests.training.small import (
    assert_go_on_alike,
    assert_same_weights,
    by_kind,
    network,
    train,
    trained_state,
)

OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "fused AdamW": partial(optim.AdamW, fused=True),
    "amsgrad": partial(optim.Adam, amsgrad=True, foreach=True),
    "SGD": partial(optim.SGD, momentum=0.9, dampening=0.1),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    **{name: getattr(optim, name) for name in ("Adafactor", "Adagrad", "NAdam", "ASGD", "Adadelta")},
}


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_fresh_optimizer_goes_on_as_the_saved_one(tmp_path, kind, steps):
    def build(seed, steps, reverse=False):
        model = network(seed)
        optimizer = OPTIMIZERS[kind](by_kind(model, reverse))
        train(model, optimizer, steps)
        return {"model": model, "optimizer": optimizer}

    saved, resumed = build(0, steps), build(1, 0, reverse=True)
    for parameter in saved["model"].parameters():
        parameter.grad = torch.ones_like(parameter)
    sf.save(saved, tmp_path)
    assert all(torch.all(parameter.grad == 1) for parameter in saved["model"].parameters())
    sf.load(resumed, tmp_path)
    assert all(parameter.grad is None for parameter in resumed["model"].parameters())
    assert_go_on_alike(resumed, build(0, steps))
    assert_go_on_alike(saved, build(0, steps))


def test_loading_step_zero_forgets_the_steps_taken_since(tmp_path):
    saved, later = trained_state(network(), 0), trained_state(network(1))
    sf.save(saved, tmp_path)
    sf.load(later, tmp_path)
    assert not saved["optimizer"].state and not later["optimizer"].state
    assert_go_on_alike(later, saved)


@pytest.fixture
def grouped(tmp_path):
    model = network()
    state = {"model": model, "optimizer": optim.AdamW(by_kind(model))}
    train(model, state["optimizer"])
    sf.save(state, tmp_path)
    return state


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: optim.AdamW(model.parameters()), "differ, but they are now in one group"),
        (lambda model: optim.SGD(by_kind(model)), "another kind of optimizer"),
        (lambda model: optim.AdamW(by_kind(model)[:1]), "no place for optimizer/state/0.bias"),
        (lambda model: optim.AdamW(network().parameters()), "has no name"),
    ],
)
def test_an_optimizer_that_does_not_fit_is_refused(grouped, tmp_path, build, message):
    model = network(1)
    with pytest.raises(sf.CheckpointError, match=message):
        sf.load({"model": model, "optimizer": build(model)}, tmp_path)
    assert_same(model[0].weight, network(1)[0].weight)


def test_a_new_option_keeps_its_default_and_is_reported(grouped, tmp_path):
    model = network(1)
    optimizer = optim.AdamW([{**group, "cautious": True} for group in by_kind(model)])
    report = sf.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert report.defaults == ["optimizer/param_groups/cautious"]
    assert all(group["cautious"] for group in optimizer.param_groups)


def test_a_new_parameter_starts_without_state(grouped, tmp_path):
    model = network(1).append(nn.Linear(3, 2))
    state = {"model": model, "optimizer": optim.AdamW(by_kind(model))}
    report = sf.load(state, tmp_path, allow_missing=True)
    assert {"model/3.weight", "optimizer/state/3.weight"} <= set(report.missing)
    assert [p in state["optimizer"].state for p in model.parameters()] == [True] * 4 + [False] * 2


def two_models(seed, **settings):
    models = nn.ModuleDict({"generator": network(seed), "critic": network(seed + 1)})
    return models, {**models, "optimizer": optim.AdamW(models.parameters(), **settings)}


@pytest.mark.parametrize("exclude", [None, "optimizer/param_groups"])
def test_an_optimizer_over_two_modules_with_the_same_names(tmp_path, exclude):
    (models, saved), (others, resumed) = two_models(0), two_models(5, lr=0.5)
    train(models, saved["optimizer"])
    sf.save(saved, tmp_path)
    assert "optimizer/state/critic/0.weight/exp_avg" in sf.open(tmp_path).tensors
    sf.load(resumed, tmp_path, exclude=exclude)
    assert rates(resumed["optimizer"]) == [0.5 if exclude else 1e-3]
    resumed["optimizer"].param_groups[0]["lr"] = 1e-3
    assert_go_on_alike({**resumed, "model": others}, {**saved, "model": models})


def test_a_name_that_two_modules_now_share_is_given_to_neither(grouped, tmp_path):
    state = two_models(0)[1]
    report = sf.load(state, tmp_path, allow_missing=True, allow_unused=True)
    assert "optimizer/state/critic/0.weight" in report.missing and not state["optimizer"].state


@pytest.mark.parametrize(
    "rename",
    [
        {"model/first": "model/0", "model/0": "model/1"},
        lambda name: name.replace("/0.", "/1.").replace("/first.", "/0."),  # the optimizer's names too
    ],
)
def test_state_follows_a_renamed_parameter(tmp_path, rename):
    saved = trained_state(nn.ModuleDict({"first": nn.Linear(3, 3), "0": nn.Linear(3, 3)}))
    sf.save({"model": saved["model"], "adam": saved["optimizer"]}, tmp_path)
    resumed = trained_state(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), 0)
    state = {"model": resumed["model"], "adam": resumed["optimizer"]}
    assert sf.load(state, tmp_path, rename=rename).renamed["model/first.weight"] == "model/0.weight"
    assert_go_on_alike(resumed, saved)


def test_fp32_moments_under_bf16_weights_are_not_rounded(tmp_path):
    saved, resumed = trained_state(network()), trained_state(network(1).bfloat16(), 0)
    sf.save(saved, tmp_path)
    with pytest.raises(sf.MismatchError, match=r"model/0\.weight: saved as float32.*cast=True"):
        sf.load(resumed, tmp_path)
    moment = saved["optimizer"].state[saved["model"][0].weight]["exp_avg"]
    sf.load(resumed, tmp_path, only="optimizer")
    assert_same(resumed["optimizer"].state[resumed["model"][0].weight]["exp_avg"], moment)
    resumed["optimizer"].state.clear()
    assert "optimizer/state/0.weight/exp_avg" in sf.load(resumed, tmp_path, cast=True).cast
    assert_same(resumed["optimizer"].state[resumed["model"][0].weight]["exp_avg"], moment.bfloat16())


def square_layers(count):
    torch.manual_seed(count)
    return nn.Sequential(*[nn.Linear(3, 3, bias=False) for _ in range(count)])


def test_a_layer_inserted_under_an_old_name_takes_no_state(tmp_path):
    saved, grown = trained_state(square_layers(2)), trained_state(square_layers(3), 0)
    sf.save(saved, tmp_path)
    report = sf.load(grown, tmp_path, rename={"model/1": "model/2"}, allow_missing=True)
    assert sorted(report.missing) == ["model/1.weight", "optimizer/state/1.weight"]
    state = grown["optimizer"].state
    assert grown["model"][1].weight not in state
    moved = saved["optimizer"].state[saved["model"][1].weight]
    assert_same(state[grown["model"][2].weight]["exp_avg"], moved["exp_avg"])


class OwnAdam(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(("kind", "with_model"), [(OwnAdam, True), (torch.optim.AdamW, False)])
def test_a_new_head_takes_no_moments_of_another_shape(tmp_path, kind, with_model):
    def build(classes):
        model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, classes)})
        optimizer = kind(model.named_parameters())
        return model, {"optimizer": optimizer} | ({"model": model} if with_model else {})

    model, saved = build(1)
    train(model, saved["optimizer"])
    sf.save(saved, tmp_path)
    with pytest.raises(sf.MismatchError, match=r"head.weight/exp_avg: saved with the shape \(1, 2\)"):
        sf.load(build(5)[1], tmp_path, exclude="model/head*")
    sf.load(build(5)[1], tmp_path, exclude="*head*")


def test_sparse_adam_counts_its_steps_in_an_integer(tmp_path):
    def run(steps, resume=False):
        torch.manual_seed(0)
        model = nn.Embedding(50, 20, sparse=True)
        state = {"model": model, "optimizer": torch.optim.SparseAdam(model.parameters(), lr=0.1)}
        if resume:
            sf.load(state, tmp_path)
        for _ in range(steps):
            model.zero_grad()
            model(torch.arange(40)).square().sum().backward()
            state["optimizer"].step()
        return state

    sf.save(run(2), tmp_path)
    assert_same_weights(run(3, resume=True)["model"], run(5)["model"])


def test_named_parameters_lose_the_prefixes_of_wrappers(tmp_path):
    model = network()
    optimizer = torch.optim.AdamW([(f"module._orig_mod.{name}", p) for name, p in model.named_parameters()])
    train(model, optimizer)
    sf.save({"optimizer": optimizer}, tmp_path)
    assert "optimizer/state/0.weight/exp_avg" in sf.open(tmp_path).tensors


def test_training_goes_on_after_a_load_in_inference_mode(tmp_path):
    saved, fresh = trained_state(network()), trained_state(network(1), 0)
    sf.save({**saved, "box": Box({"sum": torch.ones(2)})}, tmp_path)
    box = Box({})
    with torch.inference_mode():
        sf.load({**fresh, "box": box}, tmp_path)
    assert_go_on_alike(fresh, saved)
    assert box.state["sum"].add_(1).tolist() == [2, 2]


@pytest.mark.parametrize(
    "odd",
    [
        {"extra": 3},
        {"extra": {"state": 3}},
        {"extra": {"state_dict": {"param_groups": 3}}},
        {"local_state": sf.PerRank({"weight": 3})},
        {"local_state": sf.PerRank({"weight": {"shard": torch.ones(2), "state": 3}})},
        {"param_groups": PerGroup([({"params": 3}, ["weight"])])},
        {"param_groups": [{"params": [0], "param_names": 3}]},
        {"state": {"weight": {"step": 10**400, "exp_avg": torch.ones(1, 1)}}},
    ],
)
def test_an_optimizer_of_a_form_that_nothing_writes_is_refused(tmp_path, odd):
    model = nn.Linear(1, 1, bias=False)
    saved = {"param_groups": PerGroup([({}, ["weight"])]), "state": {"weight": {"exp_avg": torch.ones(1, 1)}}}
    sf.save({"step": 1, "model": model, "optimizer": saved | odd}, tmp_path)
    state = {"step": 0, **trained_state(model, 0)}
    with pytest.raises((sf.DamagedError, sf.MismatchError), match="optimizer/"):
        sf.load(state, tmp_path)
    assert state["step"] == 0


@pytest.mark.parametrize("key", ["train_state", "state"])
def test_an_optimizer_moves_out_of_a_key_that_is_named_like_its_state(tmp_path, key):
    saved, fresh = trained_state(network()), trained_state(network(1), 0)
    sf.save({key: saved}, tmp_path)
    sf.load(fresh, tmp_path, rename={f"{key}/": ""}, exclude="optimizer/param_groups")
    assert_go_on_alike(fresh, saved)
