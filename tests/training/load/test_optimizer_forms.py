"""Live optimizers, DCP's named and flat forms, and torch's files all load into each other."""

import itertools
from collections import Counter

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardfmt as sf
from tests.ranks import run_ranks
from tests.training.objects import AppState, Box
from tests.training.small import assert_go_on_alike, by_kind, compiled, network, train, trained_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


FORMS = {
    "live": lambda state: {"app": state},
    "named": lambda state: {"app": AppState(state["model"], state["optimizer"])},
    "flat": lambda state: {"app": AppState(state["model"], state["optimizer"], flat=True)},
}


def grouped(model, steps, rate=None):
    optimizer = optim.AdamW([{**group, "lr": rate or group["lr"]} for group in by_kind(model)])
    train(model, optimizer, steps)
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def save_in(writer, form, state, path):
    if writer == "shardfmt":
        sf.save(FORMS[form](state), path)
    elif writer == "dcp":
        dcp.save(FORMS[form](state), checkpoint_id=path)
    else:
        torch.save({"app": {key: each.state_dict() for key, each in state.items()}}, path)


@pytest.mark.parametrize("wanted", FORMS)
@pytest.mark.parametrize(
    ("writer", "form"),
    [*(("shardfmt", form) for form in FORMS), ("dcp", "named"), ("dcp", "flat"), ("torch", "")],
)
def test_each_form_loads_into_each(tmp_path, writer, form, wanted):
    saved, resumed = grouped(network(), 2), grouped(network(1), 0, rate=9.0)
    save_in(writer, form, saved, tmp_path / "c")
    if writer == "torch" and wanted == "flat":  # the flat form does not say which parameters share a group
        with pytest.raises(sf.MismatchError, match=r"by position.*pass the optimizer itself"):
            sf.load(FORMS[wanted](resumed), tmp_path / "c")
        return
    report = sf.load(FORMS[wanted](resumed), tmp_path / "c")
    assert not (report.unused or report.missing or report.dropped or report.notices)
    assert_go_on_alike(resumed, saved)


def test_each_form_loads_into_each_under_fsdp2(tmp_path):
    def work(_rank):
        mesh = init_device_mesh("cpu", (2,))
        for form, wanted in itertools.product(FORMS, FORMS):
            saved, resumed = (grouped(fully_shard(network(seed), mesh=mesh), 2 - 2 * seed) for seed in (0, 1))
            sf.save(FORMS[form](saved), tmp_path / f"{form} {wanted}")
            sf.load(FORMS[wanted](resumed), tmp_path / f"{form} {wanted}")
            assert_go_on_alike(resumed, saved)

    run_ranks(2, work)


def test_a_flat_state_is_stored_under_its_own_keys(tmp_path):
    sf.save(FORMS["flat"](grouped(network(), 1)), tmp_path)
    checkpoint = sf.open(tmp_path)
    assert "app/optimizer/state.0.weight.exp_avg" in checkpoint.tensors
    assert checkpoint.values["app/optimizer/param_groups.0.bias.lr"] == 0.03


def test_a_plain_state_dict_by_position_takes_what_a_live_optimizer_saved(tmp_path):
    saved, resumed = grouped(network(), 2), grouped(network(1), 0)
    sf.save(saved, tmp_path)
    state = {"model": resumed["model"], "optimizer": resumed["optimizer"].state_dict()}
    sf.load(state, tmp_path)
    resumed["optimizer"].load_state_dict(state["optimizer"])
    assert_go_on_alike(resumed, saved)


def test_an_object_with_no_template_gets_groups_that_torch_takes(tmp_path):
    saved, resumed, box = grouped(network(), 2), grouped(network(1), 0), Box({})
    sf.save(saved, tmp_path)
    sf.load({"model": resumed["model"], "optimizer": box}, tmp_path)
    resumed["optimizer"].load_state_dict(box.state)
    assert_go_on_alike(resumed, saved)


def test_state_that_the_recipes_optimizer_has_no_parameter_for_is_reported(tmp_path):
    sf.save({"app": grouped(network(), 2)}, tmp_path)
    model = network(1)
    report = sf.load({"app": AppState(model, optim.AdamW(by_kind(model)[:1]))}, tmp_path)
    assert "app/optimizer/state/0.bias/exp_avg" in report.unused


def test_torchtitans_folder_has_its_weights_at_the_top_level(tmp_path):
    saved, resumed = grouped(network(), 2), grouped(network(1), 0)
    flat = FORMS["flat"](saved)["app"].state_dict()
    dcp.save({**flat["model"], "optimizer": flat["optimizer"]}, checkpoint_id=tmp_path)
    assert sf.load(resumed, tmp_path).renamed["0.weight"] == "model/0.weight"
    assert_go_on_alike(resumed, saved)


@pytest.mark.parametrize("wanted", [nn.DataParallel, compiled, lambda model: model])
@pytest.mark.parametrize("wrap", [nn.DataParallel, compiled, lambda model: compiled(nn.DataParallel(model))])
def test_a_torch_file_of_a_wrapped_model(tmp_path, wrap, wanted):
    saved, resumed = trained_state(wrap(network())), trained_state(wanted(network(1)), 0)
    torch.save({key: each.state_dict() for key, each in saved.items()}, tmp_path / "last.pt")
    sf.load(resumed, tmp_path / "last.pt")
    assert_go_on_alike(resumed, saved)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("writer", ["torch", "shardfmt"])
def test_lists_of_optimizers_and_schedulers_by_position(tmp_path, writer, steps):
    def build(seed, steps):
        model = network(seed)
        optimizers = [optim.AdamW(model[index].parameters(), 0.1 + seed) for index in (2, 0)]
        schedulers = [optim.lr_scheduler.MultiStepLR(each, [1, 3]) for each in optimizers]
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            train(model, optimizer, steps, scheduler)
        return {"model": model, "optimizers": optimizers, "schedulers": schedulers}

    saved, resumed = build(0, steps), build(1, 0)
    plain = {key: [each.state_dict() for each in saved[key]] for key in ("optimizers", "schedulers")}
    (torch.save if writer == "torch" else sf.save)(
        {"model": saved["model"].state_dict(), **plain}, tmp_path / "c"
    )
    sf.load(resumed, tmp_path / "c")
    for index in range(2):
        assert_go_on_alike(
            *(
                {
                    "model": each["model"],
                    "optimizer": each["optimizers"][index],
                    "scheduler": each["schedulers"][index],
                }
                for each in (resumed, saved)
            )
        )


def test_integer_keys_that_dcp_turned_into_text_come_back_or_are_reported(tmp_path):
    saved = {"counts": {3: 1, 5: 2}, "buffers": {1: torch.ones(1), 2: torch.ones(1)}, "later": {4: 0.5}}
    dcp.save({"box": saved}, checkpoint_id=tmp_path)
    box = Box({"counts": Counter({0: 0}), "buffers": {1: torch.zeros(1)}, "later": {}})
    with pytest.warns(sf.CheckpointWarning, match="box/later: its keys come back as text"):
        report = sf.load({"box": box}, tmp_path)
    assert box.state == {**saved, "later": {"4": 0.5}} and len(report.notices) == 1


def test_a_torch_file_may_name_parameters_with_the_prefix_of_ddp(tmp_path):
    model, fresh = network(), trained_state(network(1), 0)
    saved = {"model": model, "optimizer": torch.optim.AdamW(model.named_parameters("module"))}
    train(*saved.values())
    torch.save({key: each.state_dict() for key, each in saved.items()}, tmp_path / "last.pt")
    sf.load(fresh, tmp_path / "last.pt")
    assert_go_on_alike(fresh, saved)
