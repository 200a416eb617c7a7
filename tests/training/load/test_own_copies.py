"""Load code may reset its object before it reads the state dict, as it may after `torch.load`."""

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.training.resuming import assert_resumes


class Meter:
    def __init__(self):
        self.total = torch.zeros(3)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state_dict):
        self.total.zero_()
        self.total += state_dict["total"]


class Window(Meter):
    """Saves only the part of its buffer that is in use."""

    def state_dict(self):
        return {"used": [self.total[:2]]}

    def load_state_dict(self, state_dict):
        self.total.zero_()
        self.total[:2] = state_dict["used"][0]


class Rebinder(Meter):
    def load_state_dict(self, state_dict):
        self.total.data.zero_()
        self.total = state_dict["total"]


class MeteredModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(3)

    get_extra_state = Meter.state_dict
    set_extra_state = Meter.load_state_dict


@pytest.mark.parametrize("kind", [Meter, Window, Rebinder, MeteredModule])
def test_a_reset_does_not_erase_what_was_loaded(tmp_path, kind):
    assert_resumes(
        tmp_path, lambda: {"meter": kind()}, lambda state: state["meter"].total.add_(torch.randn(3))
    )


class Adder(Meter):
    def load_state_dict(self, state_dict):
        self.total += state_dict["total"]


class Summer(Meter):
    def load_state_dict(self, state_dict):
        self.total = self.total + state_dict["total"]


@pytest.mark.parametrize("kind", [Adder, Summer])
def test_a_sum_without_a_reset_is_refused_and_not_counted_twice(tmp_path, kind):
    sf.save({"meter": (saved := kind())}, tmp_path / "zero")
    sf.load({"meter": kind()}, tmp_path / "zero")
    saved.total += torch.tensor([0.0, 1.5, 2.0])
    sf.save({"meter": saved}, tmp_path / "step")
    with pytest.raises(sf.UsageError, match="meter adds to `total`"):
        sf.load({"meter": kind()}, tmp_path / "step")


@pytest.mark.filterwarnings("error::shardfmt.CheckpointWarning")
def test_a_constant_that_is_filled_with_the_state_is_reported(tmp_path):
    saved, fresh = Keeper(), Keeper()
    saved.total += 1
    sf.save({"meter": saved}, tmp_path)
    fresh.start = fresh.total
    with pytest.warns(sf.CheckpointWarning, match="`start` was the same tensor as `total`"):
        sf.load({"meter": fresh}, tmp_path)
    fresh.start = torch.zeros(3)
    fresh.total = fresh.start.clone()
    sf.load({"meter": fresh}, tmp_path)
    assert (fresh.start.tolist(), fresh.total.tolist()) == ([0.0] * 3, [1.0] * 3)


class Keeper(Meter):
    def load_state_dict(self, state_dict):
        self.total = state_dict["total"]


class Idler(Meter):
    """Relies on its tensors being filled in place, as DCP permits."""

    def load_state_dict(self, state_dict):
        pass


@pytest.mark.parametrize("kind", [Keeper, Idler])
def test_others_that_hold_the_tensor_stay_tied_to_it(tmp_path, kind):
    saved, fresh = kind(), kind()
    saved.total += torch.tensor([1.0, 2.0, torch.nan])
    sf.save({"meter": saved}, tmp_path / "step")
    held_elsewhere = fresh.total
    sf.load({"meter": fresh}, tmp_path / "step")
    held_elsewhere += 10
    assert fresh.total[:2].tolist() == [11.0, 12.0]
