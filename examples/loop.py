"""The training loop that both trainers share: resume, step, save."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from llama import VOCABULARY, Llama
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardfmt as sf

SAMPLES, BATCH, LENGTH = 48, 12, 17

State = dict[str, Any]
Update = Callable[[], object]
Parallelize = Callable[[Llama, DeviceMesh], tuple[State, Update]]


def adamw(tensors: dict[str, torch.Tensor]) -> torch.optim.AdamW:
    """AdamW over tensors by parameter name, with no decay on the norms."""
    decayed = [tensor for name, tensor in tensors.items() if "norm" not in name]
    norms = [tensor for name, tensor in tensors.items() if "norm" in name]
    return torch.optim.AdamW([{"params": decayed}, {"params": norms, "weight_decay": 0.0}], lr=0.01)


def whole_state(
    model: Llama, optimizer: torch.optim.Optimizer, described: sf.OptimizerState | None = None
) -> State:
    """All that a resume needs."""
    return {
        "model": model,
        "optimizer": described or optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=100),
        "progress": sf.TrainingMetadata(),
        "rng": sf.RandomState(),
        "settings": sf.MustMatch({"samples": SAMPLES, "length": LENGTH}),
    }


def next_batch(progress: sf.TrainingMetadata) -> torch.Tensor:
    """Rows of tokens that count upwards, shuffled anew in each epoch. The order is the same on any mesh."""
    epoch, start = divmod(progress.consumed_train_samples, SAMPLES)
    rows = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))[start : start + BATCH]
    progress.consumed_train_samples += BATCH
    progress.last_train_step += 1
    return (rows[:, None] * 7 + torch.arange(LENGTH)) % VOCABULARY


class Run:
    """One rank's training job.

    `parallelize(model, device_mesh)` returns the state, and a function that applies the gradients.
    """

    def __init__(
        self, parallelize: Parallelize, tp: int = 1, dtype: torch.dtype = torch.float32, dropout: float = 0.0
    ) -> None:
        self.mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
        torch.manual_seed(0)
        self.state, self.update = parallelize(Llama(dropout).to(dtype), self.mesh)
        torch.manual_seed(1 + self.mesh["dp"].get_local_rank())  # each replica has its own dropout

    def step(self) -> float:
        """Train on one batch, and return the mean loss over all replicas."""
        dp = self.mesh["dp"]
        batch = next_batch(self.state["progress"])
        loss = self.state["model"](batch.chunk(dp.size())[dp.get_local_rank()])
        loss.backward()
        self.update()
        self.state["model"].zero_grad()
        self.state["scheduler"].step()
        total = loss.detach().clone()
        dist.all_reduce(total, group=dp.get_group())
        return total.item() / dp.size()


def main(parallelize: Parallelize) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tp", type=int, default=1, help="the other ranks are data replicas")
    parser.add_argument("--steps", type=int, default=10, help="the step to stop after")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--resume", metavar="PATH", help="a checkpoint of either trainer, from any mesh")
    parser.add_argument("--save", metavar="FOLDER", help="where to put step-N, at the start and the end")
    parser.add_argument("--init-method", default="env://")
    args = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=ranks)

    run = Run(parallelize, args.tp, getattr(torch, args.dtype), args.dropout)
    progress = run.state["progress"]
    if args.resume:
        # Generators belong to the mesh that saved them. On another, go on with the fresh ones.
        sf.load(run.state, args.resume, mesh=run.mesh, on_mesh_change="keep")

    def save() -> None:
        if args.save:
            sf.save(run.state, f"{args.save}/step-{progress.last_train_step}", mesh=run.mesh, overwrite=True)

    save()
    while progress.last_train_step < args.steps:
        loss = run.step()
        if rank == 0:
            print(f"step {progress.last_train_step} loss {loss}", flush=True)
    save()
    dist.barrier()
    dist.destroy_process_group()
