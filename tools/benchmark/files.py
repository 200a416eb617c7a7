"""Saves to and loads from a file system. Each function runs on every rank."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardfmt as sf
from tools.benchmark import baselines, peers
from tools.benchmark.measure import Case, Contender, alternate, without_bytes_read
from tools.benchmark.models import Model, RankShards

Action = Callable[[Path], object]


def remove(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
    dist.barrier()


def tuned_dcp_options(folder: Path) -> dict[str, object]:
    """What DCP's documentation offers for speed: several writing threads, and a plan that is kept."""
    return {
        "storage_writer": dcp.FileSystemWriter(folder, thread_count=min(os.cpu_count() or 1, 8)),
        "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
    }


def saves(title: str, model: Model, root: Path, repeats: int, device: str = "cpu") -> Case:
    """Leaves each contender's last save in `root`, where the loads check it."""
    shards = RankShards(model, device=device)
    writers: dict[str, Action] = {
        "shardfmt": lambda folder: sf.save(shards.state, folder),
        "DCP": lambda folder: dcp.save(shards.state, checkpoint_id=folder),
        "DCP, tuned": lambda folder: dcp.save(shards.state, **tuned_dcp_options(folder)),
        "per tensor": partial(baselines.per_tensor_write, shards),
    }
    for name, peer in peers.installed().items():
        if name in peers.READ_ONLY:
            peer.save(shards, root / name)
        else:
            writers[name] = partial(peer.save, shards)
    writers["raw"] = partial(baselines.raw_write, shards)
    contenders = {
        name: Contender(partial(write, root / name), before=partial(remove, root / name))
        for name, write in writers.items()
    }
    samples = alternate(contenders, repeats)
    return Case(title, {name: without_bytes_read(found) for name, found in samples.items()})


def loads(
    title: str, model: Model, root: Path, repeats: int, saved_tp: int, cold: bool = False, device: str = "cpu"
) -> Case:
    shards = RankShards(model, device=device)
    readers: dict[str, Action] = {
        "shardfmt": lambda folder: sf.load(shards.state, folder),
        "DCP": lambda folder: dcp.load(shards.state, checkpoint_id=folder),
        "per tensor": partial(baselines.per_tensor_read, shards, saved_tp=saved_tp),
    }
    if shards.tp == saved_tp:
        readers |= {name: partial(peer.load, shards) for name, peer in peers.installed().items()}
        readers["raw"] = partial(baselines.raw_read, shards)

    def prepare(folder: Path) -> None:
        shards.clear()
        if cold:
            baselines.evict(folder)

    contenders = {
        name: Contender(partial(read, root / name), partial(prepare, root / name), shards.check)
        for name, read in readers.items()
    }
    samples = alternate(contenders, repeats)
    for name in samples.keys() - {"shardfmt", "DCP", "raw"}:  # the kernel does not count reads through mmap
        samples[name] = without_bytes_read(samples[name])
    return Case(title, samples)


def save_whole(model: Model, path: str) -> None:
    sf.save(RankShards(model).state, path)


def read_once(title: str, model: Model, path: str, tp: int, repeats: int) -> Case:
    shards = RankShards(model, tp)

    def load(shared: bool) -> int:
        return sf.load(shards.state, path, read_once=shared).bytes_read

    contenders = {
        "shardfmt": Contender(partial(load, True), shards.clear, shards.check),
        "each rank reads": Contender(partial(load, False), shards.clear, shards.check),
    }
    return Case(title, alternate(contenders, repeats))
