"""Optimizer state, lazily made tensors and generators come back on the device that they need."""

import pytest
import torch

import shardfmt as sf
from shardfmt import torch_compat
from tests.training.objects import Box


@pytest.mark.parametrize("kernel", ["fused", "capturable", "foreach"])
@pytest.mark.parametrize("step", [7, torch.tensor(7), torch.tensor(7.0, dtype=torch.float64)], ids=repr)
def test_a_step_is_where_the_kernel_reads_it(tmp_path, device, step, kernel):
    weight = torch.zeros(4, requires_grad=True)
    saved = torch.optim.AdamW([weight])
    saved.state[weight] = {"step": step, "exp_avg": torch.ones(4), "exp_avg_sq": torch.ones(4)}
    sf.save({"weight": weight, "optimizer": saved}, tmp_path)
    weight = device.put(torch.zeros(4))
    optimizer = torch.optim.AdamW([weight], **{kernel: True})
    sf.load({"weight": weight, "optimizer": optimizer}, tmp_path)
    state = optimizer.state[weight]
    assert state["exp_avg"].device == device.device and device.get(state["exp_avg"]).tolist() == [1] * 4
    if kernel == "foreach":
        assert state["step"].is_cpu and state["step"] == 7
    else:
        assert (state["step"].device, state["step"].dtype) == (device.device, torch.float32)
        assert device.get(state["step"]) == 7


def test_lazily_made_tensors_return_to_their_kind_of_device(tmp_path, device):
    weight = device.put(torch.zeros(1))
    sf.save(
        {"weight": weight, "box": Box({"there": device.put(torch.ones(4)), "here": torch.ones(4)})}, tmp_path
    )
    sf.load({"weight": weight, "box": (box := Box({}))}, tmp_path)
    assert box.state["here"].is_cpu and box.state["there"].device == device.device
    assert device.get(box.state["there"]).tolist() == [1] * 4


def test_without_such_a_device_they_stay_on_the_host(tmp_path, device, monkeypatch):
    sf.save({"box": Box({"sum": device.put(torch.ones(4))})}, tmp_path)
    if getattr(torch, device.device.type).is_available():
        pytest.skip("there is a real one")
    report = sf.load({"box": (box := Box({}))}, tmp_path)
    assert box.state["sum"].tolist() == [1] * 4 and "is now on cpu" in report.notices[0]


def test_the_generator_of_any_accelerator(tmp_path, monkeypatch):
    states = [torch.arange(4, dtype=torch.uint8)]
    with monkeypatch.context() as patch:
        patch.setattr(torch_compat, "accelerator_kind", lambda: "xpu")
        for name in ("is_initialized", "is_available", "init"):
            patch.setattr(torch.xpu, name, lambda: True)
        patch.setattr(torch.xpu, "get_rng_state", states.pop)
        patch.setattr(torch.xpu, "set_rng_state", states.append)
        sf.save({"rng": sf.RandomState()}, tmp_path)
        sf.load({"rng": sf.RandomState()}, tmp_path)
    assert [state.tolist() for state in states] == [[0, 1, 2, 3]]
    with pytest.warns(sf.CheckpointWarning, match="XPU generator"):
        sf.load({"rng": sf.RandomState()}, tmp_path)
