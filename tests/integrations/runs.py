"""For the tests of real trainers in tests/peers: what a run holds in memory, and a way to kill it."""

import functools
import gc
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardfmt as sf
from shardfmt.integrations._saver import Saver


@pytest.fixture(scope="session", autouse=True)
def cheap_forks():
    """Import shardfmt's modules once for all ranks, and spare each rank a collection of the whole heap."""
    for name in sf.__all__:
        getattr(sf, name)
    gc.freeze()


@pytest.fixture
def slow_saves(monkeypatch):
    """A save in the background gets its name only when it is waited for."""

    def start_when_awaited(saver, work):
        saver.in_background = SimpleNamespace(result=functools.cache(work))

    monkeypatch.setattr(Saver, "_start", start_when_awaited)


def launcher_environment():
    """Set what torchrun would. The process group exists already, so nothing connects to the address."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def whole(tensor):
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    return tensor.detach().clone()


def in_memory(model, *optimizers):
    """Every weight, moment, step count and learning rate as whole tensors, by torch alone."""
    found = {}
    # `state_dict` also has FSDP put its sharded parameters back, which are those that the optimizer knows.
    for name, tensor in model.state_dict().items():
        found[f"model/{name}"] = whole(tensor)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                name = names[id(parameter)]
                found[f"lr/{name}"] = torch.tensor(float(group["lr"]), dtype=torch.float64)
                for key, tensor in optimizer.state.get(parameter, {}).items():
                    found[f"optimizer/state/{name}/{key}"] = whole(tensor)
    return found


def only(prefix, state):
    return {name: tensor for name, tensor in state.items() if name.startswith(prefix)}


def assert_bit_equal(actual, expected):
    assert expected
    assert actual.keys() == expected.keys()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def kill_before_commit(folder_name):
    """Have every rank die when all the data of that checkpoint is written, and only its manifest is not."""
    processes = [None] * dist.get_world_size()
    dist.all_gather_object(processes, os.getpid())
    processes.sort(key=lambda process: process == os.getpid())

    def watch(event, arguments):
        if event in ("os.link", "os.rename") and str(arguments[1]).endswith(f"/{folder_name}/manifest.json"):
            for process in processes:
                os.kill(process, signal.SIGKILL)

    sys.addaudithook(watch)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
