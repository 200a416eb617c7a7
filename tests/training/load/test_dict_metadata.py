"""Load code sees the versions that were saved, as it does after `torch.load`."""

import copy

import pytest
import torch
from torch import nn

import shardfmt as sf


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.rand(3) + 1)


class LogScale(Scale):
    """The next version of that class, and the first with load code."""

    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state_dict[prefix + "factor"] = state_dict[prefix + "factor"].log()
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def network(kind):
    return nn.Sequential(nn.Linear(3, 3), kind())


class Holder:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"models": [self.model and self.model.state_dict()]}

    def load_state_dict(self, state_dict):
        self.model = self.model or network(LogScale)
        self.model.load_state_dict(state_dict["models"][0])


def save_with_torch(state, path):
    torch.save({key: thing.state_dict() for key, thing in state.items()}, path)


WAYS = {
    "module": (lambda model: model, lambda: network(LogScale)),
    "compiled": (lambda model: model, lambda: torch.compile(network(LogScale))),
    "held": (Holder, lambda: Holder(network(LogScale))),
    "made by its holder": (Holder, lambda: Holder(None)),
}


@pytest.mark.parametrize("save", [sf.save, save_with_torch])
@pytest.mark.parametrize("saved_kind", [Scale, LogScale])
@pytest.mark.parametrize("way", WAYS)
def test_a_migration_runs_only_for_the_older_version(tmp_path, way, saved_kind, save):
    saved, expected = network(saved_kind), network(LogScale)
    expected.load_state_dict(copy.deepcopy(saved.state_dict()))
    wrap, make = WAYS[way]
    save({"net": wrap(saved)}, tmp_path / "step.pt")
    fresh = make()
    sf.load({"net": fresh}, tmp_path / "step.pt")
    loaded = getattr(fresh, "model", fresh)
    torch.testing.assert_close(list(loaded.parameters()), list(expected.parameters()), rtol=0, atol=0)


def test_the_versions_of_each_ranks_own_module(tmp_path):
    saved, fresh = network(Scale), network(LogScale)
    sf.save({"net": sf.PerRank(saved)}, tmp_path)
    sf.load({"net": sf.PerRank(fresh)}, tmp_path)
    assert torch.equal(fresh[1].factor, saved[1].factor.log())


def test_the_versions_outlast_a_reshard(tmp_path):
    saved, fresh = network(Scale), network(LogScale)
    sf.save({"net": saved}, tmp_path / "saved")
    sf.reshard(tmp_path / "saved", tmp_path / "resharded", dp=2)
    sf.load({"net": fresh}, tmp_path / "resharded")
    assert torch.equal(fresh[1].factor, saved[1].factor.log())


def test_the_versions_follow_a_module_that_a_command_moves(tmp_path):
    saved, fresh = network(Scale), network(LogScale)
    sf.save({"app": {"net": saved}}, tmp_path / "saved")
    sf.copy(tmp_path / "saved", tmp_path / "moved", rename={"app/net": "model"})
    sf.load({"model": fresh}, tmp_path / "moved")
    assert torch.equal(fresh[1].factor, saved[1].factor.log())


def test_a_submodule_that_a_command_renames_is_not_migrated_twice(tmp_path):
    saved, fresh = nn.ModuleDict({"old": LogScale()}), nn.ModuleDict({"new": LogScale()})
    sf.save({"net": saved}, tmp_path / "saved")
    sf.copy(tmp_path / "saved", tmp_path / "renamed", rename={"net/old": "net/new"})
    sf.load({"net": fresh}, tmp_path / "renamed")
    assert torch.equal(fresh["new"].factor, saved["old"].factor)


@pytest.mark.parametrize("saved_kind", [Scale, LogScale])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["bare", "compiled"])
@pytest.mark.parametrize("whole", [False, True])
def test_plain_torch_finds_the_versions_in_an_export(tmp_path, saved_kind, wrap, whole):
    saved, expected, fresh = network(saved_kind), network(LogScale), network(LogScale)
    expected.load_state_dict(copy.deepcopy(saved.state_dict()))
    sf.save({"model": wrap(saved), "step": 1}, tmp_path / "saved")
    sf.export(tmp_path / "saved", tmp_path / "out.pt", format="torch", optimizer=whole)
    exported = torch.load(tmp_path / "out.pt", weights_only=True)
    state_dict = exported["model"] if whole else exported
    assert saved.state_dict()._metadata.items() <= state_dict._metadata.items()
    fresh.load_state_dict(state_dict)
    torch.testing.assert_close(fresh.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_metadata_that_is_no_plain_data_is_left_out_with_a_warning(tmp_path):
    state_dict = network(Scale).state_dict()
    state_dict._metadata[""]["maker"] = object()
    with pytest.warns(sf.CheckpointWarning, match="the _metadata of net cannot be stored"):
        sf.save({"net": state_dict}, tmp_path)
    assert torch.equal(sf.open(tmp_path).read("net/1.factor"), state_dict["1.factor"])


def test_a_renamed_submodule_is_not_migrated_twice(tmp_path):
    saved, fresh = nn.ModuleDict({"old": LogScale()}), nn.ModuleDict({"new": LogScale()})
    sf.save({"net": saved}, tmp_path)
    sf.load({"net": fresh}, tmp_path, rename={"net/old": "net/new"})
    assert torch.equal(fresh["new"].factor, saved["old"].factor)


@pytest.mark.parametrize(
    ("saved", "options"),
    [(network(Scale), {"exclude": "*factor"}), (network(Scale)[:1], {"allow_missing": True})],
    ids=["excluded", "missing"],
)
def test_a_tensor_that_is_not_loaded_is_not_migrated(tmp_path, saved, options):
    fresh = network(LogScale)
    before = fresh[1].factor.clone()
    sf.save({"net": saved}, tmp_path)
    sf.load({"net": fresh}, tmp_path, **options)
    assert torch.equal(fresh[0].weight, saved[0].weight)
    assert torch.equal(fresh[1].factor, before)


def test_a_migration_gives_a_submodule_its_first_tensor(tmp_path):
    class Gain(Scale):
        _version = 2

        def _load_from_state_dict(self, state_dict, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state_dict[prefix + "factor"] = torch.ones(3)
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    fresh = network(Gain)
    sf.save({"net": network(nn.Identity)}, tmp_path)
    sf.load({"net": fresh}, tmp_path)
    assert torch.equal(fresh[1].factor, torch.ones(3))


def test_the_manifest_does_not_list_submodules_at_the_first_version(tmp_path):
    sf.save({"net": nn.ModuleDict({"expert": Scale(), "activation": nn.Identity()})}, tmp_path)
    assert "activation" not in (tmp_path / "manifest.json").read_text()
