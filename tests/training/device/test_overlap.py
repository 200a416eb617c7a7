"""`overlap=True`: the copy runs beside the next forward and backward pass, and only the step waits."""

import threading

import pytest
import torch
from torch import nn

import shardfmt as sf
from shardfmt.training.save import overlap


class AddOne(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(1)


@pytest.fixture
def release(device):
    """No thread but the trainer's can wait for the device, and so make its copies run, until this is set."""
    release, trainer = threading.Event(), threading.current_thread()
    device.before_wait = lambda: threading.current_thread() is trainer or release.wait(60)
    yield release
    release.set()


def make_model(device):
    model = nn.Module()
    model.weight = nn.Parameter(device.put(torch.full((500,), 7.0)))
    model.register_buffer("mean", device.put(torch.full((5,), 3.0)))
    return model


def train_past_a_save(device, release, folder):
    """The weight and the buffer that were saved, and whether the weight was copied before the step."""
    model = make_model(device)
    optimizer = AddOne(model.parameters())
    pending = sf.async_save({"model": model}, folder, overlap=True)
    device.get(model.mean.add_(1))  # as a forward pass does
    copied_early = not device.copy_stream.is_busy()
    optimizer.step()
    device.get(model.weight)
    release.set()
    saved = sf.open(pending.result().path)
    return set(saved.read("model/weight").tolist()), set(saved.read("model/mean").tolist()), copied_early


def test_the_checkpoint_holds_the_values_at_the_call(tmp_path, device, release):
    weight, mean, copied_early = train_past_a_save(device, release, tmp_path)
    assert (weight, mean) == ({7}, {3})
    assert not copied_early or device.device.type != "cuda"  # elsewhere a copy to pageable memory blocks


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_stand_in_notices_a_step_that_does_not_wait(tmp_path, device, release, monkeypatch):
    monkeypatch.setattr(overlap.QueuedCopies, "hold_back_current_stream", lambda self: None)
    assert train_past_a_save(device, release, tmp_path)[0] == {8}


def test_a_parameter_that_changes_before_the_step_fails_the_save(tmp_path, device, release):
    model = make_model(device)
    pending = sf.async_save({"model": model}, tmp_path, overlap=True)
    with torch.no_grad():
        model.weight.mul_(0.5)  # as an embedding with max_norm does in its forward pass
    release.set()
    with pytest.raises(sf.UsageError, match="model/weight changed in place before the optimizer's step"):
        pending.result()
    with pytest.raises(sf.NotFoundError):
        sf.open(tmp_path)
