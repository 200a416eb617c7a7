"""What the readers are compared with: whole tensors, taken from the live objects by torch alone."""

import os
from pathlib import Path

import torch
import torch._dynamo  # imported once, for all the ranks that are forked
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from torch.distributed.tensor import DTensor

import shardfmt as sf
from tests.interop.losses import assert_no_loss_is_silent
from tests.tensors import assert_same


def as_if_launched():
    """Set what torchrun would. The process group exists already, so nothing connects to the address."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))


def step(model, optimizer):
    model(torch.ones(2, 5)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def live_state(model, optimizer):
    """Each weight and each tensor of its optimizer state, whole."""
    tensors = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        tensors.update({f"{name}:{key}": item for key, item in optimizer.state.get(parameter, {}).items()})
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()
        for name, tensor in tensors.items()
    }


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same(found[name], tensor, name)


def converted(path, tmp_path):
    """The checkpoint, and its copy in our format. No file goes unread, and none could be lost in silence."""
    if (latest := Path(sf.open(path).path)).is_dir():
        assert_no_loss_is_silent(latest)
    notices = [*sf.verify(path).notices, *sf.reshard(path, tmp_path / "converted").notices]
    assert "no part of the checkpoint" not in str(notices).replace("checkpoint: README.md", "")
    return [path, tmp_path / "converted"]
