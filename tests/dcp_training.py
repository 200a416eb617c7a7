"""A small trainer that uses DCP's own helpers, for judging each way to and from DCP."""

from collections import Counter, deque

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.tensors import assert_same


class App:
    """The wrapper of DCP's tutorial. The model is sharded over all ranks, if there are any."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
        if dist.is_initialized():
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        matrices = [parameter for parameter in self.model.parameters() if parameter.ndim == 2]
        biases = [parameter for parameter in self.model.parameters() if parameter.ndim == 1]
        self.optimizer = torch.optim.AdamW([{"params": matrices}, {"params": biases, "lr": 0.01}])
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        self.scheduler.load_state_dict(state["scheduler"])

    def objects(self):
        """The same state, as `shardfmt.save` is usually given it."""
        return {"model": self.model, "optim": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps):
        for _ in range(steps):
            self.model(torch.linspace(-1, 1, 5)).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def facts(self):
        """Every weight and moment whole, and every setting, taken from the live objects."""
        tensors = {}
        for name, parameter in self.model.named_parameters():
            for key, tensor in {"weight": parameter, **self.optimizer.state[parameter]}.items():
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                tensors[name, key] = whole.detach().clone()
        settings = [{**group, "params": len(group["params"])} for group in self.optimizer.param_groups]
        return tensors, settings, self.scheduler.state_dict()


def assert_same_facts(actual, expected):
    assert actual[0].keys() == expected[0].keys() and len(expected[0]) == 16
    for key, tensor in expected[0].items():
        assert_same(actual[0][key], tensor, str(key))
    assert actual[1:] == expected[1:]


def plain_state(number):
    return {
        "model": {"w": torch.full((2,), float(number))},
        "progress": {"step": number, "losses": [0.5] * number, "inner": {"epoch": number}},
        "groups": [{"lr": number, "betas": (number, 2)}],
        "listed": [torch.full((1,), number), number],
        "pair": (torch.full((1,), number), "text"),
        "milestones": Counter({3: number}),
        "recent": deque([number], maxlen=2),
        "array": numpy.arange(number),
        "empty": {},
    }
