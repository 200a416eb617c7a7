"""The contenders besides DCP: plain reads and writes, and one file per tensor as in nanotron."""

import os
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from shardfmt.engine.tensors import memory_of
from tools.benchmark.models import Held


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def raw_write(held: Held, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / str(held.rank)).open("wb") as file:
        for tensor in held.locals.values():
            file.write(memory_of(tensor))
        file.flush()
        os.fsync(file.fileno())


def raw_read(held: Held, folder: Path) -> None:
    with (folder / str(held.rank)).open("rb", buffering=0) as file:
        for tensor in held.locals.values():
            file.readinto(memory_of(tensor))


def per_tensor_write(held: Held, folder: Path) -> None:
    """nanotron does not sync. This does, to be as durable as the others."""
    folder.mkdir(parents=True, exist_ok=True)
    mine = [name for name, whole in held.model.items() if whole.dim is not None or held.rank == 0]
    for name in mine:
        save_file({"data": held.locals[name]}, folder / f"{name}-{held.rank}.safetensors")
    for name in mine:
        _sync(folder / f"{name}-{held.rank}.safetensors")


def per_tensor_read(held: Held, folder: Path, saved_tp: int) -> None:
    """At another tp, nanotron joins all files of a tensor and takes its slice."""

    def read(name: str, rank: int) -> torch.Tensor:
        with safe_open(folder / f"{name}-{rank}.safetensors", "pt") as file:
            return file.get_tensor("data")

    for name, whole in held.model.items():
        if whole.dim is None or saved_tp == held.tp:
            held.locals[name].copy_(read(name, 0 if whole.dim is None else held.rank))
        else:
            joined = torch.cat([read(name, rank) for rank in range(saved_tp)], whole.dim)
            held.locals[name].copy_(joined.chunk(held.tp, whole.dim)[held.rank])


def evict(folder: Path) -> None:
    """Drop a folder's files, which must be synced, from the page cache."""
    for file in folder.rglob("*"):
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)
