"""A small data-parallel job for torchrun. Each rank has its own random stream, and saves at every step."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shardfmt as sf


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    torch.manual_seed(1 + dist.get_rank())
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": sf.RandomState()}


def train_step(state):
    inputs = torch.randn(4, 8)
    state["optimizer"].zero_grad()
    (state["model"](inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    for parameter in state["model"].parameters():
        dist.all_reduce(parameter.grad)
    state["optimizer"].step()


def main(folder, steps, asynchronous):
    dist.init_process_group("gloo")
    (folder / f"process-{dist.get_rank()}").write_text(str(os.getpid()))
    state = build()
    with sf.CheckpointManager(
        folder / "run", keep_last=1, save_every=1, asynchronous=asynchronous
    ) as manager:
        start = manager.restore_or_initialize(state)
        (folder / f"start-{start}").touch()
        for step in range(start + 1, steps + 1):
            train_step(state)
            if manager.should_save(step):
                manager.save(step, state)
        manager.finish(steps, state)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "async")
