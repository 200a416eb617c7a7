"""Objects whose parameters had other shapes when they were saved."""

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.training.resuming import assert_resumes, unbroken_and_resumed


class Points:
    """Gains a point at each step, and carries the moments of the others along."""

    def __init__(self):
        self.set_up(torch.randn(4, 3))

    def set_up(self, positions):
        self.positions = nn.Parameter(positions)
        self.optimizer = torch.optim.Adam([self.positions], lr=0.1)

    def step(self):
        (self.positions * torch.randn(3)).pow(2).sum().backward()
        self.optimizer.step()
        state = self.optimizer.state[self.positions]
        self.set_up(torch.cat([self.positions.detach(), torch.randn(1, 3)]))
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = torch.cat([state[key], torch.zeros(1, 3)])
        self.optimizer.state[self.positions] = state

    def state_dict(self):
        return {"positions": self.positions, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict):
        self.set_up(state_dict["positions"].detach())
        self.optimizer.load_state_dict(state_dict["optimizer"])


class DetachedPoints(Points):
    def state_dict(self):
        return {**super().state_dict(), "positions": self.positions.detach()}


class ListedPoints(Points):
    def state_dict(self):
        return {"all": [self.positions, self.optimizer.state_dict()]}

    def load_state_dict(self, state_dict):
        super().load_state_dict(dict(zip(("positions", "optimizer"), state_dict["all"], strict=True)))


def grow(state):
    state["object"].step()


@pytest.mark.parametrize("kind", [Points, DetachedPoints, ListedPoints])
def test_an_object_resizes_its_parameter_and_the_moments_follow(tmp_path, kind):
    states = unbroken_and_resumed(tmp_path, lambda: {"object": kind()}, grow)
    unbroken, resumed = (state["object"] for state in states)
    assert resumed.positions.shape == (9, 3)
    assert torch.equal(resumed.positions, unbroken.positions)
    moments = [each.optimizer.state[each.positions] for each in (resumed, unbroken)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)


class FilledInPlace(Points):
    def load_state_dict(self, state_dict):
        pass


class Copying(Points):
    def load_state_dict(self, state_dict):
        self.positions.data.copy_(state_dict["positions"])


@pytest.mark.parametrize("kind", [FilledInPlace, Copying])
def test_an_object_that_keeps_the_old_shape_is_a_mismatch(tmp_path, kind):
    saved = kind()
    saved.step()
    sf.save({"object": saved}, tmp_path)
    with pytest.raises(sf.MismatchError, match=r"object/positions: saved with the shape \(5, 3\)"):
        sf.load({"object": kind()}, tmp_path)


class Head(nn.Linear):
    def _load_from_state_dict(self, state_dict, prefix, *arguments):
        for key, parameter in self.named_parameters():
            parameter.data = torch.empty_like(state_dict[prefix + key])
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class Learner:
    def __init__(self, classes=2):
        self.build(classes)

    def build(self, classes):
        self.classes, self.head = classes, nn.Linear(3, classes)

    def state_dict(self):
        return {"classes": self.classes, "head": self.head.state_dict()}

    def load_state_dict(self, state_dict):
        self.build(state_dict["classes"])
        self.head.load_state_dict(state_dict["head"])


def test_a_model_of_another_size_is_refused_early_with_a_remedy_that_works(tmp_path):
    saved, fresh = Learner(5), Learner()
    sf.save({"learner": saved}, tmp_path)
    with pytest.raises(sf.MismatchError, match=r"(?s)is unchanged.*build it at the saved size"):
        sf.load({"learner": fresh}, tmp_path)
    assert fresh.classes == 2
    fresh.build(sf.open(tmp_path).values["learner/classes"])
    sf.load({"learner": fresh}, tmp_path)
    assert torch.equal(fresh.head.weight, saved.head.weight)


def test_a_module_resizes_itself_in_its_load_code(tmp_path):
    def add_a_class(state):
        for parameter in state["head"].parameters():
            parameter.data = torch.cat([parameter.data, torch.randn_like(parameter[:1])])

    assert_resumes(tmp_path, lambda: {"head": Head(3, 2)}, add_a_class)
