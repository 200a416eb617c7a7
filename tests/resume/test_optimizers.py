import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import shardfmt as sf
from tests.ranks import run_ranks
from tests.resume.small import assert_go_on_alike, by_kind, network, train, trained_state
from tests.tensors import assert_same

OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "fused AdamW": partial(optim.AdamW, fused=True),
    "amsgrad": partial(optim.Adam, amsgrad=True, foreach=True),
    "SGD": partial(optim.SGD, momentum=0.9, dampening=0.1),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    **{name: getattr(optim, name) for name in ("Adafactor", "Adagrad", "NAdam", "ASGD", "Adadelta")},
}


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


class Signs(optim.Optimizer):
    """A custom class with a plain counter, a list of tensors, state of its own, and perhaps masters."""

    def __init__(self, parameters, masters=False):
        super().__init__(parameters, {"lr": 0.1})
        self.masters, self.calls = masters, 0

    def step(self):
        self.calls += 1
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            state["history"] = [*state.get("history", []), weight.grad.sum(0)]
            change = sum(state["history"]).sign() / (state["step"] + 2 * self.calls)
            if self.masters:
                weight.data.copy_(state.setdefault("master", weight.data.double()).sub_(change.double() / 7))
            else:
                weight.data.sub_(change)

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]


@pytest.mark.parametrize("masters", [False, True])
def test_an_optimizer_of_a_custom_class(tmp_path, masters):
    saved, resumed = ({"model": m, "optimizer": Signs(m.parameters(), masters)} for m in map(network, (0, 1)))
    train(saved["model"], saved["optimizer"])
    sf.save(saved, tmp_path)
    sf.load(resumed, tmp_path)
    states = [state["optimizer"].state_dict()["state"] for state in (resumed, saved)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert_go_on_alike(resumed, saved)


def test_a_custom_class_takes_no_master_that_it_would_never_update(tmp_path):
    model = network()
    masters = {name: weight.detach().double() for name, weight in model.named_parameters()}
    sf.save(
        {"model": model, "optimizer": sf.OptimizerState(Signs(masters.values()), masters, masters=True)},
        tmp_path,
    )
    optimizer = Signs(model.parameters())
    with pytest.warns(sf.CheckpointWarning, match="float64 masters are not used"):
        report = sf.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert not optimizer.state and "optimizer/state/0.weight/master" in report.unused


def test_a_wrapper_that_hides_its_state_is_refused(tmp_path):
    class Wrapper(optim.Optimizer):
        def state_dict(self):
            return inner.state_dict()

    model, inner = trained_state(network()).values()
    with pytest.raises(sf.UsageError, match="keeps exp_avg, exp_avg_sq, step outside"):
        sf.save(
            {"model": model, "optimizer": Wrapper(model.parameters(), copy.copy(inner.defaults))}, tmp_path
        )
