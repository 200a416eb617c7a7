"""States that are rarely tested and yet written: shared memory, wrapped optimizers, stand-ins."""

import random
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

import shardfmt as sf
from shardfmt.format.groups import PerGroup
from tests.ranks import run_ranks
from tests.resume.small import assert_go_on_alike, assert_same_weights, network, train, trained_state
from tests.tensors import assert_same
from tests.training.test_one_process import Box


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


def test_a_torch_file_may_name_parameters_with_the_prefix_of_ddp(tmp_path):
    model, fresh = network(), trained_state(network(1), 0)
    saved = {"model": model, "optimizer": torch.optim.AdamW(model.named_parameters("module"))}
    train(*saved.values())
    torch.save({key: each.state_dict() for key, each in saved.items()}, tmp_path / "last.pt")
    sf.load(fresh, tmp_path / "last.pt")
    assert_go_on_alike(fresh, saved)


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


def test_a_list_never_overwrites_memory_that_another_name_was_loaded_into(tmp_path):
    model, best = network(0), network(1)
    lists = {"best": [p.detach() for p in best.parameters()], "a": [torch.ones(2)], "b": [torch.zeros(2)]}
    sf.save({"model": model, **lists}, tmp_path)
    fresh, start = network(2), torch.empty(2)
    state = {"model": fresh, "best": [p.detach() for p in fresh.parameters()], "a": [start], "b": [start]}
    sf.load(state, tmp_path)
    assert_same_weights(fresh, model)
    for key, tensors in lists.items():
        for actual, expected in zip(state[key], tensors, strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_list_changes_dtype_only_by_a_cast_whatever_its_size(tmp_path, size):
    sf.save({"ema": [torch.ones(size)]}, tmp_path)
    target = torch.zeros(size, dtype=torch.bfloat16)
    with pytest.raises(sf.MismatchError, match=r"ema/0: saved as .*; pass cast=True"):
        sf.load({"ema": [target]}, tmp_path)
    assert sf.load({"ema": [target]}, tmp_path, cast=True).cast == ["ema/0"]
    assert_same(target, torch.ones_like(target))


def test_a_list_in_a_dict_goes_back_to_when_it_was_small(tmp_path):
    sf.save({"log": {"samples": [torch.ones(2)], "count": 1}}, tmp_path)
    state = {"log": {"samples": [torch.zeros(2), torch.zeros(300_000)], "count": 2}}
    sf.load(state, tmp_path)
    assert ([t.tolist() for t in state["log"]["samples"]], state["log"]["count"]) == ([[1, 1]], 1)


ZERO = torch.zeros(2)


@pytest.mark.parametrize(
    "start",
    [
        {"low": ZERO, "high": ZERO},
        {"low": torch.tensor([0, 0]), "high": torch.zeros(2)},
        {"low": torch.zeros(1).expand(2), "high": torch.zeros(2)},
    ],
    ids=["shared", "integers", "expanded"],
)
def test_an_object_gets_its_tensors_though_its_placeholders_cannot_hold_them(tmp_path, start):
    saved, box = {"low": torch.tensor([0.5, 1.5]), "high": torch.tensor([2.5, 3.5])}, Box(start)
    sf.save({"box": Box(saved)}, tmp_path)
    sf.load({"box": box}, tmp_path)
    for key, tensor in saved.items():
        assert_same(box.state[key], tensor)


def test_an_object_whose_whole_state_is_per_rank(tmp_path):
    class Reader:
        position = 0

        def state_dict(self):
            return sf.PerRank(self.position)

        def load_state_dict(self, state):
            self.position = state.value

    saved, fresh = Reader(), Reader()
    saved.position = 7
    sf.save({"reader": saved}, tmp_path)
    sf.load({"reader": fresh}, tmp_path)
    assert fresh.position == 7


def test_a_list_takes_no_dict(tmp_path):
    sf.save({"box": Box({"0": torch.ones(1), "a": torch.ones(1)})}, tmp_path)
    with pytest.raises(sf.MismatchError, match="box: the state has a list"):
        sf.load({"box": Box([nn.Parameter(torch.ones(1))])}, tmp_path)


def test_mutable_per_rank_values_are_restored_in_place(tmp_path):
    def build(seed):
        order = numpy.arange(4) * seed
        return [order, deque([seed], 3), {seed}, bytearray([seed]), numpy.random.RandomState(seed)]

    saved, fresh = build(1), build(2)
    sf.save({"own": list(map(sf.PerRank, saved))}, tmp_path)
    sf.load({"own": list(map(sf.PerRank, fresh))}, tmp_path)
    assert (fresh[0].tolist(), *fresh[1:4], fresh[4].rand()) == ([0, 1, 2, 3], *saved[1:4], saved[4].rand())


def test_a_defaultdict_keeps_its_default(tmp_path):
    sf.save({"seen": defaultdict(int, web=2)}, tmp_path)
    state = {"seen": defaultdict(int)}
    sf.load(state, tmp_path)
    assert (state["seen"]["web"], state["seen"]["code"]) == (2, 0)


@pytest.mark.parametrize(
    "wrapper",
    [sf.RandomState(), *map(sf.PerRank, [torch.Generator(), random.Random(), numpy.random.default_rng()])],
)
@pytest.mark.parametrize("saved", [3, {"python": (3, numpy.zeros(2), None)}, torch.ones(2).byte(), ()])
def test_a_generator_refuses_what_is_no_state_of_it_before_anything_changes(tmp_path, wrapper, saved):
    sf.save({"step": 1, "rng": sf.PerRank(saved)}, tmp_path)
    state = {"step": 0, "rng": wrapper}
    with pytest.raises(sf.MismatchError, match="rng: "):
        sf.load(state, tmp_path)
    assert state["step"] == 0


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


def test_observers_take_the_size_that_they_had(tmp_path):
    from torch.ao.quantization import default_per_channel_weight_fake_quant as quantizer

    saved, fresh = quantizer(), quantizer()
    saved(torch.randn(4, 3))
    sf.save({"model": saved}, tmp_path)
    sf.load({"model": fresh}, tmp_path)
    assert_same_weights(fresh, saved)


def test_tensors_without_memory_of_their_own_are_refused(tmp_path):
    sf.save({"w": torch.ones(2)}, tmp_path / "good")
    with pytest.raises(sf.UsageError, match="forward"):
        sf.save({"model": nn.LazyLinear(2)}, tmp_path / "lazy")
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    with pytest.raises(sf.UsageError, match=r"w: .*freed"):
        sf.save({"w": freed}, tmp_path / "freed")
    with pytest.raises(sf.UsageError, match=r"w: .*freed"):
        sf.load({"w": freed}, tmp_path / "good")


def test_a_plain_parameter_that_was_given_nanotrons_methods(tmp_path):
    whole = torch.arange(8.0).view(4, 2)

    def save(rank):
        rows, everything = slice(2 * rank, 2 * rank + 2), slice(None)
        pair = SimpleNamespace(local_slices=(everything, everything), global_slices=(rows, everything))
        info = SimpleNamespace(unsharded_shape=(4, 2), local_global_slices_pairs=(pair,))
        weight = nn.Parameter(whole[rows].clone())
        weight.is_sharded, weight.get_sharded_info = True, lambda: info
        sf.save({"model": nn.ParameterDict({"w": weight})}, tmp_path)

    run_ranks(2, save)
    assert_same(sf.open(tmp_path).read("model/w"), whole)


def test_what_a_filter_leaves_out_of_a_dict_stays_in_it(tmp_path):
    sf.save({"run": {"best": torch.ones(1), "patience": 3, "step": 9}}, tmp_path)
    state = {"run": {"best": None, "patience": 5, "step": 0}}
    assert sf.load(state, tmp_path, exclude="run/patience").filtered == ["run/patience"]
    assert state["run"] == {"best": torch.ones(1), "patience": 5, "step": 9}


@pytest.mark.parametrize("key", ["train_state", "state"])
def test_an_optimizer_moves_out_of_a_key_that_is_named_like_its_state(tmp_path, key):
    saved, fresh = trained_state(network()), trained_state(network(1), 0)
    sf.save({key: saved}, tmp_path)
    sf.load(fresh, tmp_path, rename={f"{key}/": ""}, exclude="optimizer/param_groups")
    assert_go_on_alike(fresh, saved)


def test_state_under_a_tensor_that_is_in_no_group_is_not_dropped(tmp_path):
    state = trained_state(network())
    state["optimizer"].state[torch.ones(2)] = {"exp_avg": torch.ones(2)}
    with pytest.raises(sf.UsageError, match="none of its param_groups"):
        sf.save(state, tmp_path)
