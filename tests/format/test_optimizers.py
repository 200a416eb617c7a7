"""Which parameter each item of optimizer state belongs to."""

import copy

import pytest
import torch
from torch import nn

import shardfmt as sf
from shardfmt.format import optimizers
from shardfmt.format.param_groups import PerGroup
from shardfmt.interop.detect import open_source
from shardfmt.storage import open_store
from tests.training.small import trained_state


def catalogue_of(state, path):
    sf.save(state, path)
    return open_source(open_store(path)).catalogue


@pytest.mark.parametrize(("other", "model"), [("ema", "model"), ("ema", "net"), ("best", "model")])
def test_moments_are_split_with_their_weight_although_a_copy_comes_first(tmp_path, other, model):
    state = trained_state(nn.Linear(4, 6, bias=False))
    saved = {other: copy.deepcopy(state["model"]), model: state["model"], "optimizer": state["optimizer"]}
    sf.save(saved, tmp_path / "whole")
    (tmp_path / "plan.toml").write_text(f'"{model}/weight" = {{ dim = 0 }}\n')
    sf.reshard(tmp_path / "whole", tmp_path / "split", tp=2, plan=tmp_path / "plan.toml")
    tensors = sf.open(tmp_path / "split").tensors
    names = [f"{other}/weight", f"{model}/weight", "optimizer/state/weight/exp_avg"]
    assert [len(tensors[name].pieces) for name in names] == [1, 2, 2]


def test_flat_state_belongs_to_its_parameter_whatever_dots_its_keys_have(tmp_path):
    flat = {
        "state.layer.weight.exp_avg": torch.ones(2),
        "state.layer.weight.block.0.factor": torch.ones(3),
        "param_groups.layer.weight.lr": 0.1,
    }
    catalogue = catalogue_of({"layer.weight": torch.ones(2), "optimizer": flat}, tmp_path)
    assert [entry[:3] for entry in optimizers.state_entries(catalogue).values()] == [
        ("optimizer", "layer.weight", "exp_avg"),
        ("optimizer", "layer.weight", "block.0.factor"),
    ]
    assert optimizers.parameter_weights(catalogue) == {"optimizer": {"layer.weight": "layer.weight"}}
    assert optimizers.optimizer_names(catalogue) == {f"optimizer/{key}" for key in flat}


def test_nested_state_belongs_to_the_parameter_that_the_groups_name(tmp_path):
    optimizer = {
        "param_groups": PerGroup([({}, ["encoder/w"])]),
        "state": {"encoder": {"w": {0: {"mean": torch.ones(2)}}}},
    }
    catalogue = catalogue_of({"encoder": {"w": torch.ones(2)}, "optimizer": optimizer}, tmp_path)
    name = "optimizer/state/encoder/w/0/mean"
    assert optimizers.state_entries(catalogue) == {name: ("optimizer", "encoder/w", "0/mean", False)}
    assert optimizers.state_parameters(catalogue)[name].name == "encoder/w"


def test_a_module_named_state_is_no_flat_optimizer(tmp_path):
    catalogue = catalogue_of({"model": {"state.proj.weight": torch.ones(2)}}, tmp_path)
    assert not optimizers.state_entries(catalogue) and not optimizers.optimizer_names(catalogue)


class Noted(nn.Linear):
    def get_extra_state(self):
        return "note"

    def set_extra_state(self, state):
        pass


def _submodules():
    return nn.ModuleDict({key: nn.Sequential(Noted(2, 1)) for key in ("param_groups", "state", "extra")})


def _buffers():
    module = nn.Linear(2, 1)
    for key in ("param_groups", "state", "extra"):
        module.register_buffer(key, torch.ones(1))
    return module


@pytest.mark.parametrize("make", [_submodules, _buffers])
def test_members_with_the_names_of_an_optimizers_keys_are_weights(tmp_path, make):
    model = make()
    optimizer = torch.optim.AdamW(model.parameters())
    sum(weight.sum() for weight in model.parameters()).backward()
    optimizer.step()
    catalogue = catalogue_of({"model": model, "adam": optimizer}, tmp_path / "saved")
    assert optimizers.optimizer_names(catalogue) == {name for name in catalogue.names() if "adam/" in name}
    sf.export(tmp_path / "saved", tmp_path / "weights.pt", format="torch")
    exported = torch.load(tmp_path / "weights.pt", weights_only=True)
    assert exported.keys() == model.state_dict().keys()


@pytest.mark.parametrize("groups", [2, ["decay", "no_decay"], {"decay": 0.1}], ids=str)
def test_a_setting_that_is_called_param_groups_marks_no_optimizer(tmp_path, groups):
    catalogue = catalogue_of({"state": nn.Linear(2, 2), "param_groups": groups}, tmp_path)
    assert not optimizers.optimizer_names(catalogue)


def test_weights_beside_an_optimizers_keys_are_exported(tmp_path):
    state = trained_state(nn.Linear(2, 2))
    sf.save({"student": {"model": state["model"], **state["optimizer"].state_dict()}}, tmp_path / "saved")
    sf.export(tmp_path / "saved", tmp_path / "weights.pt", format="torch")
    exported = torch.load(tmp_path / "weights.pt", weights_only=True)
    torch.testing.assert_close(exported, state["model"].state_dict(), rtol=0, atol=0)
