"""Compares a run that is saved and resumed twice with one that was never stopped."""

import torch
from torch import nn

import shardfmt as sf


def two_layers(hidden=6):
    return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 4))


def train_step(state):
    state["model"].zero_grad()
    state["model"](torch.randn(5, 4)).pow(2).sum().backward()
    state["optimizer"].step()


def unbroken_and_resumed(folder, make_state, step=train_step):
    """The states of both runs after five steps. Each fresh state starts from other random weights."""

    def fresh(seed):
        torch.manual_seed(seed)
        return make_state()

    def train(state, start, stop):
        for number in range(start, stop):
            torch.manual_seed(100 + number)
            step(state)
        return state

    sf.save(train(fresh(0), 0, 3), folder / "3")
    second = fresh(1)
    sf.load(second, folder / "3")
    sf.async_save(train(second, 3, 4), folder / "4").result()
    third = fresh(2)
    sf.load(third, folder / "4")
    return train(fresh(0), 0, 5), train(third, 4, 5)


def assert_resumes(folder, make_state, step=train_step):
    """Every object of the resumed run ends with the state dict that it has in the unbroken run."""
    unbroken, resumed = unbroken_and_resumed(folder, make_state, step)
    for key, thing in unbroken.items():
        torch.testing.assert_close(
            resumed[key].state_dict(), thing.state_dict(), rtol=0, atol=0, equal_nan=True
        )
