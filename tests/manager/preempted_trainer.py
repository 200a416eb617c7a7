"""A job for torchrun that trains from a DataLoader with workers until it is preempted."""

import os
import signal
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shardfmt as sf


def connect(folder, rank):
    """Rank 0 hosts a TCPStore. torchrun's own would listen on more than loopback."""
    ports = dist.FileStore(str(folder / "ports"))
    host = {}
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        ports.set("port", str(listener.getsockname()[1]))
        host = {
            "is_master": True,
            "master_listen_fd": listener.detach(),
            "use_libuv": torch.__version__ >= "2.9",
        }
    store = dist.TCPStore("127.0.0.1", int(ports.get("port")), **host)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)


def main(folder, rank):
    connect(folder, rank)
    loader = torch.utils.data.DataLoader(
        range(1, 10**9),
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context=["fork", "spawn"][rank],
    )
    state = {"total": torch.zeros(1, dtype=torch.int64)}
    with sf.CheckpointManager(folder / "run", save_on_signal=signal.SIGTERM) as manager:
        step = manager.restore_or_initialize(state)
        for batch in loader:
            step += 1
            dist.all_reduce(batch)
            state["total"] += batch
            if manager.should_save(step):
                manager.save(step, state)
            if manager.preempted:
                break
            if step == 3:
                (folder / "training").touch()
        manager.finish(step, state)
    (folder / f"ended-{rank}").write_text(str(step))
    return loader  # its workers are still alive at the exit


if __name__ == "__main__":
    loader = main(Path(sys.argv[1]), int(os.environ["RANK"]))
