"""Small models and the steps that train them, for tests of one thing at a time."""

import torch
from torch import nn

from tests.tensors import assert_same


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def compiled(module):
    return torch.compile(module, backend="eager")  # the default backend takes seconds to import


def by_kind(model, reverse=False):
    """Two groups, weights and biases, with their own settings."""
    weights, biases = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights, "lr": 0.1, "weight_decay": 0.2}, {"params": biases, "lr": 0.03}]
    return groups[::-1] if reverse else groups


def train(model, optimizer, steps=2, scheduler=None):
    """Each gradient is a function of its own weight, so the model needs no forward and may be any shard."""
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() * 3 + 1 if parameter.requires_grad else None
        optimizer.step()
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(1.0)
        elif scheduler is not None:
            scheduler.step()


def trained_state(model, steps=2):
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


def assert_same_weights(actual, expected):
    for a, b in zip(actual.state_dict().values(), expected.state_dict().values(), strict=True):
        assert_same(*(getattr(tensor, "_local_tensor", tensor) for tensor in (a, b)))


def assert_go_on_alike(actual, expected):
    """Two states give the same weights after more steps, which takes the same moments and settings."""
    for state in (actual, expected):
        optimizer = state["optimizer"]
        train(state["model"], getattr(optimizer, "optimizer", optimizer), 3, state.get("scheduler"))
    assert_same_weights(actual["model"], expected["model"])
