"""A module's hooks may split, fuse, hide, rename, create or resize its entries."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same
from tests.threads import save_states
from tests.training.small import assert_go_on_alike, assert_same_weights, compiled, network, trained_state


class Observer(nn.Module):
    def __init__(self, low):
        super().__init__()
        self.register_buffer("low", low)

    def _load_from_state_dict(self, saved, prefix, *rest):
        self.low = torch.empty_like(saved[prefix + "low"])
        super()._load_from_state_dict(saved, prefix, *rest)


class Versioned(nn.Linear):
    """Version 1 kept its weight negated."""

    def __init__(self, version):
        super().__init__(2, 2)
        self._version = version

    def _load_from_state_dict(self, saved, prefix, metadata, *rest):
        if metadata["version"] < 2:
            saved[prefix + "weight"] = -saved[prefix + "weight"]
        super()._load_from_state_dict(saved, prefix, metadata, *rest)


def keeping_its_bias():
    def keep(module, saved, prefix, *_):
        saved[prefix + "bias"] = module.bias

    layer = nn.Linear(3, 3)
    layer.register_load_state_dict_pre_hook(keep)
    return layer


def forgiving():
    layer = nn.Linear(3, 3)
    layer.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return layer


CASES = {
    "resized": (lambda: Observer(torch.rand(3)), lambda: Observer(torch.zeros(0))),
    "created": (lambda: Observer(torch.rand(3)), lambda: Observer(None)),
    "renamed": (
        lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
        lambda: parametrizations.weight_norm(nn.Linear(3, 3)),
    ),
    "lazy": (lambda: nn.Linear(4, 3), lambda: nn.LazyLinear(3)),
    "lazy buffers": (lambda: nn.BatchNorm1d(3), nn.LazyBatchNorm1d),
    "migrated": (lambda: Versioned(1), lambda: Versioned(2)),
    "kept": (lambda: nn.Linear(3, 3), keeping_its_bias),
    "forgiven": (lambda: nn.Linear(3, 3, bias=False), forgiving),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["bare", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_a_load_gives_what_load_state_dict_does(tmp_path, case, wrap):
    def fresh():
        torch.manual_seed(1)
        return nn.Sequential(CASES[case][1](), nn.Linear(2, 2))

    saved, ours, by_torch = nn.Sequential(CASES[case][0](), nn.Linear(2, 2)), fresh(), fresh()
    sf.save({"model": saved}, tmp_path)
    sf.load({"model": wrap(ours)}, tmp_path)
    by_torch.load_state_dict(saved.state_dict())
    assert_same_weights(ours, by_torch)


def test_an_optimizer_over_lazy_parameters(tmp_path):
    saved, resumed = trained_state(nn.Linear(4, 3)), trained_state(nn.LazyLinear(3), 0)
    sf.save(saved, tmp_path)
    sf.load(resumed, tmp_path)
    assert_go_on_alike(resumed, saved)


def with_split_weight(model):
    def split(_module, saved, prefix, _):
        saved[prefix + "gate"], saved[prefix + "up"] = saved.pop(prefix + "weight").detach().chunk(2)

    def fuse(_module, saved, prefix, *_):
        saved[prefix + "weight"] = torch.cat([saved.pop(prefix + "gate"), saved.pop(prefix + "up")])

    model[0].register_state_dict_post_hook(split)
    model[0].register_load_state_dict_pre_hook(fuse)
    return model


def test_an_optimizer_steps_a_weight_that_a_hook_splits(tmp_path):
    saved, resumed = (
        trained_state(with_split_weight(network())),
        trained_state(with_split_weight(network(1)), 0),
    )
    sf.save(saved, tmp_path)
    assert {"model/0.gate", "optimizer/state/0.weight/exp_avg"} <= set(sf.open(tmp_path).tensors)
    sf.load(resumed, tmp_path)
    assert_go_on_alike(resumed, saved)


@pytest.mark.parametrize(
    ("saved", "message", "flag", "field"),
    [
        (lambda: nn.Linear(3, 3), "no place for model/0.bias", "allow_unused", "unused"),
        (nn.Identity, "lacks model/0.weight", "allow_missing", "missing"),
    ],
)
def test_what_a_hook_leaves_unresolved_is_an_error_or_is_reported(tmp_path, saved, message, flag, field):
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(1, 1))
    model[0].register_load_state_dict_pre_hook(lambda *_: None)
    sf.save({"model": nn.Sequential(saved(), nn.Linear(1, 1))}, tmp_path)
    with pytest.raises(sf.MismatchError, match=f"{message}.*partly loaded"):
        sf.load({"model": model}, tmp_path)
    assert getattr(sf.load({"model": model}, tmp_path, **{flag: True}), field) == [message.split()[-1]]


def test_a_mismatch_outside_the_hooked_submodule_changes_nothing(tmp_path):
    sf.save({"model": nn.Sequential(Observer(torch.ones(3)), nn.Linear(2, 2), nn.Linear(2, 2))}, tmp_path)
    model = nn.Sequential(Observer(torch.zeros(0)), nn.Linear(2, 2))
    before = copy.deepcopy(model)
    with pytest.raises(sf.MismatchError, match=r"is unchanged.*\n.*model/2\.weight"):
        sf.load({"model": model}, tmp_path)
    assert_same_weights(model, before)


def test_a_stages_hook_is_not_given_another_stages_keys(tmp_path):
    def stage(rank, low):
        model = nn.ModuleDict({str(rank): Observer(low)})
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    def resume(rank):
        sf.load({"model": (model := stage(rank, torch.zeros(0)))}, tmp_path)
        assert_same(model[str(rank)].low, torch.ones(rank + 1))

    save_states([{"model": stage(rank, torch.ones(rank + 1))} for rank in range(2)], tmp_path)
    run_ranks(2, resume)


def test_observers_take_the_size_that_they_had(tmp_path):
    from torch.ao.quantization import default_per_channel_weight_fake_quant as quantizer

    saved, fresh = quantizer(), quantizer()
    saved(torch.randn(4, 3))
    sf.save({"model": saved}, tmp_path)
    sf.load({"model": fresh}, tmp_path)
    assert_same_weights(fresh, saved)
