"""Saves to and loads from a file system. Each function runs on every rank."""

import os
import shutil
from functools import partial
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardfmt as sf
from tools.benchmark import baselines
from tools.benchmark.measure import Case, Contender, alternate
from tools.benchmark.models import Held, Model

SAVED_TP = 2


def remove(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
    dist.barrier()


def saves(title: str, model: Model, root: Path, repeats: int) -> Case:
    """Leaves each contender's last save in `root`, where the loads check it."""
    held = Held(model)
    writers = {
        "shardfmt": lambda folder: sf.save(held.state, folder),
        "DCP": lambda folder: dcp.save(held.state, checkpoint_id=folder),
        "per tensor": partial(baselines.per_tensor_write, held),
        "raw": partial(baselines.raw_write, held),
    }
    contenders = {
        name: Contender(partial(write, root / name), before=partial(remove, root / name))
        for name, write in writers.items()
    }
    samples = alternate(contenders, repeats)
    return Case(
        title, {name: [each._replace(read=None) for each in found] for name, found in samples.items()}
    )


def loads(title: str, model: Model, root: Path, repeats: int, cold: bool = False) -> Case:
    held = Held(model)
    readers = {
        "shardfmt": lambda folder: sf.load(held.state, folder),
        "DCP": lambda folder: dcp.load(held.state, checkpoint_id=folder),
        "per tensor": partial(baselines.per_tensor_read, held, saved_tp=SAVED_TP),
        **({"raw": partial(baselines.raw_read, held)} if held.tp == SAVED_TP else {}),
    }

    def prepare(folder: Path) -> None:
        held.clear()
        if cold:
            baselines.evict(folder)

    contenders = {
        name: Contender(partial(read, root / name), partial(prepare, root / name), held.check)
        for name, read in readers.items()
    }
    samples = alternate(contenders, repeats)
    samples["per tensor"] = [
        each._replace(read=None) for each in samples["per tensor"]
    ]  # mmap goes uncounted
    return Case(title, samples)


def save_whole(model: Model, path: str) -> None:
    sf.save(Held(model).state, path)


def read_once(title: str, model: Model, path: str, tp: int, repeats: int) -> Case:
    held = Held(model, tp)

    def load(shared: bool) -> int:
        return sf.load(held.state, path, read_once=shared).bytes_read

    contenders = {
        "shardfmt": Contender(partial(load, True), held.clear, held.check),
        "each rank reads": Contender(partial(load, False), held.clear, held.check),
    }
    return Case(title, alternate(contenders, repeats))
