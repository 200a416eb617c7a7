"""The simplest contenders: plain reads and writes, and one file per tensor as in nanotron."""

import os
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from shardfmt.engine.tensors import memory_of
from tools.benchmark.models import RankShards


def sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _host_twin(shards: RankShards, tensor: torch.Tensor) -> torch.Tensor:
    return shards.pinned[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def raw_write(shards: RankShards, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / str(shards.rank)).open("wb") as file:
        for tensor in shards.locals.values():
            file.write(memory_of(tensor if tensor.is_cpu else _host_twin(shards, tensor).copy_(tensor)))
        file.flush()
        os.fsync(file.fileno())


def raw_read(shards: RankShards, folder: Path) -> None:
    with (folder / str(shards.rank)).open("rb", buffering=0) as file:
        for tensor in shards.locals.values():
            if tensor.is_cpu:
                file.readinto(memory_of(tensor))
            else:
                file.readinto(memory_of(_host_twin(shards, tensor)))
                tensor.copy_(_host_twin(shards, tensor))


def per_tensor_write(shards: RankShards, folder: Path) -> None:
    """nanotron does not sync. This does, to be as durable as the others."""
    folder.mkdir(parents=True, exist_ok=True)
    mine = [name for name, whole in shards.model.items() if whole.dim is not None or shards.rank == 0]
    for name in mine:
        save_file({"data": shards.locals[name]}, folder / f"{name}-{shards.rank}.safetensors")
    for name in mine:
        sync(folder / f"{name}-{shards.rank}.safetensors")


def per_tensor_read(shards: RankShards, folder: Path, saved_tp: int) -> None:
    """At another tp, nanotron joins all files of a tensor and takes its slice."""

    def read(name: str, rank: int) -> torch.Tensor:
        with safe_open(folder / f"{name}-{rank}.safetensors", "pt") as file:
            return file.get_tensor("data")

    for name, whole in shards.model.items():
        if whole.dim is None or saved_tp == shards.tp:
            shards.locals[name].copy_(read(name, 0 if whole.dim is None else shards.rank))
        else:
            joined = torch.cat([read(name, rank) for rank in range(saved_tp)], whole.dim)
            shards.locals[name].copy_(joined.chunk(shards.tp, whole.dim)[shards.rank])


def evict(folder: Path) -> None:
    """Drop a folder's files, which must be synced, from the page cache."""
    for file in folder.rglob("*"):
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)
