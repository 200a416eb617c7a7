"""An optimizer's own `state_dict`, `load_state_dict` and hooks decide what is saved and loaded."""

import copy

import numpy
import pytest
import torch
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same
from tests.training.objects import Signs
from tests.training.small import assert_go_on_alike, by_kind, network, train, trained_state


class Pair:
    """Two optimizers behind one object, whose state dict is a list."""

    def __init__(self, model):
        self.parts = [optim.AdamW(model[0].parameters(), 0.1), optim.SGD(model[2].parameters(), 0.2, 0.9)]

    def step(self):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, saved):
        for part, each in zip(self.parts, saved, strict=True):
            part.load_state_dict(each)


class PairOptimizer(Pair, optim.Optimizer):
    def __init__(self, model):
        Pair.__init__(self, model)
        optim.Optimizer.__init__(self, [group for part in self.parts for group in part.param_groups], {})


class CopyingPair(Pair):
    def state_dict(self):
        return {"parts": {7: copy.deepcopy(self.parts[0].state_dict()), 9: self.parts[1].state_dict()}}

    def load_state_dict(self, saved):
        super().load_state_dict([saved["parts"][7], saved["parts"][9]])


CONTAINERS = [Pair, PairOptimizer, CopyingPair]


def with_optimizer(kind, model, steps):
    state = {"model": model, "optimizer": kind(model)}
    train(model, state["optimizer"], steps)
    return state


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_container_of_optimizers(tmp_path, kind, steps):
    saved, resumed = with_optimizer(kind, network(), steps), with_optimizer(kind, network(1), 0)
    sf.save(saved, tmp_path)
    sf.load(resumed, tmp_path)
    assert_go_on_alike(resumed, saved)


def test_a_container_goes_on_sharing_its_groups_with_its_parts(tmp_path):
    sf.save(with_optimizer(PairOptimizer, network(), 1), tmp_path)
    state = with_optimizer(PairOptimizer, network(1), 0)
    sf.load(state, tmp_path)
    state["optimizer"].param_groups[1]["lr"] = 5.0  # as a scheduler would
    assert state["optimizer"].parts[1].param_groups[0]["lr"] == 5.0


def test_containers_are_resharded(tmp_path):
    def on_two_ranks(_rank):
        mesh = init_device_mesh("cpu", (2,))
        for kind in CONTAINERS:
            sf.save(
                with_optimizer(kind, fully_shard(network(), mesh=mesh), 2), tmp_path / f"two {kind.__name__}"
            )
            resumed = with_optimizer(kind, fully_shard(network(1), mesh=mesh), 0)
            sf.load(resumed, tmp_path / f"one {kind.__name__}")
            assert_go_on_alike(resumed, with_optimizer(kind, fully_shard(network(), mesh=mesh), 2))

    for kind in CONTAINERS:
        sf.save(with_optimizer(kind, network(), 2), tmp_path / f"one {kind.__name__}")
    run_ranks(2, on_two_ranks)
    for kind in CONTAINERS:
        sf.load(resumed := with_optimizer(kind, network(1), 0), tmp_path / f"two {kind.__name__}")
        assert_go_on_alike(resumed, with_optimizer(kind, network(), 2))


def test_a_container_that_was_stored_as_one_value_by_position(tmp_path):
    """That is how release 1.0 stored a small one."""
    saved, resumed = with_optimizer(Pair, network(), 2), with_optimizer(Pair, network(1), 0)
    sf.save({"model": saved["model"], "optimizer": saved["optimizer"].state_dict()}, tmp_path)
    assert "optimizer" in sf.open(tmp_path).values
    sf.load(resumed, tmp_path)
    assert_go_on_alike(resumed, saved)


def test_optimizers_in_a_list_that_no_state_dict_covers_are_refused(tmp_path):
    class Hiding(PairOptimizer):
        state_dict = optim.Optimizer.state_dict

    with pytest.raises(sf.UsageError, match=r"its `parts\.0` is an optimizer with state of its own"):
        sf.save(with_optimizer(Hiding, network(), 1), tmp_path)


def test_every_hook_runs_once_and_sees_the_saved_dtypes(tmp_path):
    saved, resumed = trained_state(network()), trained_state(network(1).bfloat16(), 0)
    seen = []
    saved["optimizer"].register_state_dict_pre_hook(lambda _: seen.append("before saving"))
    resumed["optimizer"].register_load_state_dict_pre_hook(lambda _, state: seen.append(len(state["state"])))
    resumed["optimizer"].register_load_state_dict_post_hook(
        lambda optimizer: seen.append({state["exp_avg"].dtype for state in optimizer.state.values()})
    )
    sf.save(saved, tmp_path)
    sf.load(resumed, tmp_path, only="optimizer")
    assert seen == ["before saving", 4, {torch.float32}]


def test_an_override_can_compare_its_old_groups_with_the_loaded_ones(tmp_path):
    class KeepsRate(optim.AdamW):
        def load_state_dict(self, saved):
            before = self.param_groups
            super().load_state_dict(saved)
            self.param_groups[0]["lr"] = before[0]["lr"]

    sf.save(trained_state(network()), tmp_path)
    state = with_optimizer(lambda model: KeepsRate(model.parameters(), lr=0.5), network(1), 0)
    sf.load(state, tmp_path)
    assert state["optimizer"].param_groups[0]["lr"] == 0.5 and len(state["optimizer"].state) == 4


def test_references_to_the_groups_and_the_state_of_a_plain_optimizer_stay_good(tmp_path):
    sf.save(trained_state(network()), tmp_path)
    state = with_optimizer(lambda model: optim.AdamW(model.parameters(), lr=0.5), network(1), 0)
    group, moments = state["optimizer"].param_groups[0], state["optimizer"].state
    sf.load(state, tmp_path)
    assert group["lr"] == 1e-3 and len(moments) == 4


def test_adams_checkpoint_does_not_turn_adamw_into_adam(tmp_path):
    saved = with_optimizer(lambda model: optim.Adam(model.parameters(), weight_decay=0.5), network(), 2)
    sf.save(saved, tmp_path)
    resumed, by_torch = trained_state(network(1), 0), trained_state(copy.deepcopy(saved["model"]), 0)
    sf.load(resumed, tmp_path)
    by_torch["optimizer"].load_state_dict(copy.deepcopy(saved["optimizer"].state_dict()))
    assert_go_on_alike(resumed, by_torch)


class Holding(optim.Optimizer):
    """Has whatever state it is given."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})


def test_state_of_any_form_comes_back_as_it_was(tmp_path):
    factor = torch.arange(12.0).view(3, 4).T
    items = {
        0: {"mean": torch.ones(2, 3, dtype=torch.float64), (1, 2): torch.ones(1)},
        "codes": torch.arange(6, dtype=torch.uint8).view(2, 3),
        "factors": [factor, None, [], factor.clone()[:, :2]],
        "mode": "warm",
        "table": numpy.arange(3),
    }
    model, fresh = nn.Linear(3, 2, bias=False), nn.Linear(3, 2, bias=False)
    optimizer, resumed = Holding(model.parameters()), Holding(fresh.parameters())
    optimizer.state.update({model.weight: items, "count": torch.tensor(3)})
    sf.save({"model": model, "optimizer": optimizer}, tmp_path)
    sf.load({"model": fresh, "optimizer": resumed}, tmp_path)
    loaded = resumed.state[fresh.weight]
    assert repr(loaded) == repr(items) and resumed.state["count"] == 3
    assert [loaded["factors"][index].stride() for index in (0, 3)] == [(1, 4), (1, 4)]


def test_state_that_the_state_dict_converts_is_converted_back(tmp_path):
    class Widening(optim.AdamW):
        def state_dict(self):
            saved = super().state_dict()
            wide = {
                key: {**each, "exp_avg": each["exp_avg"].double()} for key, each in saved["state"].items()
            }
            return {**saved, "state": wide}

    saved, resumed = (
        with_optimizer(lambda m: Widening(m.parameters()), network(s), 2 - 2 * s) for s in (0, 1)
    )
    sf.save(saved, tmp_path)
    sf.load(resumed, tmp_path)
    assert_go_on_alike(resumed, saved)


def test_an_optimizer_alone_goes_by_position(tmp_path):
    saved, resumed = trained_state(network()), trained_state(network(1), 0)
    sf.save({"optimizer": saved["optimizer"]}, tmp_path / "optimizer")
    sf.save({"model": saved["model"]}, tmp_path / "model")
    for key in resumed:
        sf.load({key: resumed[key]}, tmp_path / key)
    assert_go_on_alike(resumed, saved)


def test_an_empty_group_keeps_its_settings_or_is_reported(tmp_path):
    def build(model, *empty_rates):
        groups = [*by_kind(model), *({"params": [], "lr": rate} for rate in empty_rates)]
        return {"model": model, "optimizer": optim.AdamW(groups)}

    sf.save(build(network(), 0.7), tmp_path)
    state = build(network(), 0.1, 0.2)
    assert sf.load(state, tmp_path).defaults == ["optimizer/param_groups/3"]
    assert [group["lr"] for group in state["optimizer"].param_groups[2:]] == [0.7, 0.2]
    assert sf.load(build(network()), tmp_path).unused == ["optimizer/param_groups/2"]


def test_a_rate_saved_as_a_tensor_suits_the_kernel_that_the_trainer_chose(tmp_path):
    saved = with_optimizer(lambda model: optim.AdamW(model.parameters(), torch.tensor(0.5)), network(), 1)
    resumed = with_optimizer(lambda model: optim.AdamW(model.parameters(), foreach=True), network(1), 0)
    sf.save(saved, tmp_path)
    sf.load(resumed, tmp_path)
    train(resumed["model"], resumed["optimizer"], 1)
    assert resumed["optimizer"].param_groups[0]["lr"] == 0.5


class Phased:
    """A scheduler whose lists have two items for other reasons than that there are two groups."""

    def __init__(self, optimizer):
        self.optimizer, self.phase_lrs, self.scales = optimizer, [0.1, 0.01], [1.0, 2.0]

    def state_dict(self):
        return {"phase_lrs": self.phase_lrs, "scales": self.scales}

    def load_state_dict(self, saved):
        vars(self).update(saved)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_list_whose_order_is_in_doubt_is_reported(tmp_path, reverse):
    def build(reverse):
        optimizer = optim.AdamW(by_kind(model := network(), reverse))
        torch_own = optim.lr_scheduler.StepLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer, "own": Phased(optimizer), "torch": torch_own}

    sf.save(build(False), tmp_path)
    notices = sf.load(build(reverse), tmp_path).notices
    assert [notice.partition(":")[0] for notice in notices] == (
        ["own/phase_lrs", "own/scales"] if reverse else []
    )


class OwnedMomentum(optim.Optimizer):
    """Only the owner of a parameter keeps its momentum, as in distributed Muon."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        for index, weight in enumerate(self.param_groups[0]["params"]):
            if ranks == 1 or index % ranks == torch.distributed.get_rank():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.data.lerp_(weight.grad, 0.1)
                weight -= 0.1 * momentum
            if ranks > 1:
                torch.distributed.broadcast(weight.data, index % ranks)


def test_state_returns_to_its_owner_and_stale_copies_are_not_saved(tmp_path):
    def work(rank):
        sf.save(with_optimizer(OwnedMomentum, network(), 2), tmp_path / "two")
        owned = []
        for source in ("two", "one"):
            state = with_optimizer(OwnedMomentum, network(1), 0)
            sf.load(state, tmp_path / source)
            owned.append([weight in state["optimizer"].state for weight in state["model"].parameters()])
            for step in (3, 4):
                train(state["model"], state["optimizer"], 1)
                sf.async_save(state, tmp_path / f"{source}-{step}").result()
        return owned

    sf.save(with_optimizer(OwnedMomentum, network(), 2), tmp_path / "one")
    assert run_ranks(2, work) == [[[True, False] * 2, [True] * 4], [[False, True] * 2, [True] * 4]]
    unbroken = with_optimizer(OwnedMomentum, network(), 4)
    for source in ("two", "one"):
        for name, weight in unbroken["model"].named_parameters():
            saved = sf.open(tmp_path / f"{source}-4").read(f"optimizer/state/{name}/momentum")
            assert_same(saved, unbroken["optimizer"].state[weight]["momentum"], name)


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


class Counting(torch.optim.Optimizer):
    """Shares the state and groups of another optimizer, and adds a counter."""

    def __init__(self, inner):
        self.inner, self.count = inner, 0
        self.state, self.param_groups = inner.state, inner.param_groups

    def step(self):
        self.count += 1
        self.inner.step()

    def state_dict(self):
        return {**self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.inner.load_state_dict(state)


def test_a_wrapper_stays_joined_to_the_optimizer_inside(tmp_path):
    saved, fresh = (
        {"model": (model := network()), "optimizer": Counting(torch.optim.AdamW(model.parameters(), lr))}
        for lr in (0.1, 0.5)
    )
    train(saved["model"], saved["optimizer"])
    sf.save(saved, tmp_path)
    sf.load(fresh, tmp_path)
    assert_go_on_alike(fresh, saved)
    assert fresh["optimizer"].count == 5


def test_an_optimizer_inside_another_is_not_dropped(tmp_path):
    class SharpnessAware(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base = torch.optim.AdamW(self.param_groups)

    model = network()
    outer = SharpnessAware(model.parameters())
    train(model, outer.base)
    with pytest.raises(sf.UsageError, match="base"):
        sf.save({"model": model, "optimizer": outer}, tmp_path)
    sf.save({"model": model, "optimizer": outer, "base": outer.base}, tmp_path)


def test_what_an_optimizers_hook_adds_is_kept(tmp_path):
    saved, fresh, seen = trained_state(network()), trained_state(network(1), 0), []
    saved["optimizer"].register_state_dict_post_hook(lambda _, state: {**state, "skipped": 3})
    fresh["optimizer"].register_load_state_dict_pre_hook(lambda _, state: seen.append(state["skipped"]))
    sf.save(saved, tmp_path)
    sf.load(fresh, tmp_path)
    assert seen == [3]
    assert_go_on_alike(fresh, saved)


def test_state_under_a_tensor_that_is_in_no_group_is_not_dropped(tmp_path):
    state = trained_state(network())
    state["optimizer"].state[torch.ones(2)] = {"exp_avg": torch.ones(2)}
    with pytest.raises(sf.UsageError, match="none of its param_groups"):
        sf.save(state, tmp_path)


def test_a_container_whose_state_dict_release_1_0_stored_within_extra(tmp_path):
    class ByKey(CopyingPair, PairOptimizer):
        pass

    saved, resumed = with_optimizer(ByKey, network(), 2), with_optimizer(ByKey, network(1), 0)
    names = [name for name, _ in saved["model"].named_parameters()]
    extra = sf.MustMatch({"state_dict": saved["optimizer"].state_dict()})  # which is stored as one value
    old_form = {"param_groups": sf.PerGroup([({}, names[:2]), ({}, names[2:])]), "extra": extra}
    sf.save({"model": saved["model"], "optimizer": old_form}, tmp_path)
    sf.load(resumed, tmp_path)
    assert_go_on_alike(resumed, saved)
    with pytest.raises(sf.MismatchError, match="the optimizers inside it is not in the checkpoint"):
        sf.load(with_optimizer(PairOptimizer, network(1), 0), tmp_path)
