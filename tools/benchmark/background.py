"""How long an asynchronous save blocks, and what it costs the training loop. Runs on every rank."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import shardfmt as sf
from tools.benchmark.files import remove
from tools.benchmark.measure import Case, Contender, Sample, alternate, without_bytes_read
from tools.benchmark.models import Model, RankShards

_CALIBRATION_STEPS = 150


def _starters(shards: RankShards, root: Path) -> dict[str, Callable[[], Any]]:
    group = dist.new_group(backend="gloo")  # DCP's thread must not share the trainer's
    start_dcp = partial(dcp.async_save, shards.state, checkpoint_id=root, process_group=group)
    plain = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    return {
        "shardfmt": partial(sf.async_save, shards.state, root),
        "DCP": start_dcp,
        "DCP, kept stager": partial(start_dcp, async_stager=DefaultStager(plain)),
    }


def blocking(title: str, model: Model, root: Path, repeats: int) -> Case:
    shards, pending = RankShards(model), []

    def finish() -> None:
        pending.pop().result()
        shards.clear()
        sf.load(shards.state, root)
        shards.check()

    contenders = {
        name: Contender(lambda start=start: pending.append(start()), partial(remove, root), finish)
        for name, start in _starters(shards, root).items()
    }
    copies = {name: tensor.clone() for name, tensor in shards.locals.items()}
    contenders["raw"] = Contender(
        lambda: [copies[name].copy_(tensor) for name, tensor in shards.locals.items()]
    )
    samples = alternate(contenders, repeats)
    return Case(title, {name: without_bytes_read(found) for name, found in samples.items()})


def slowdown(title: str, model: Model, root: Path, repeats: int) -> Case:
    shards = RankShards(model)
    network = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.GELU())))
    optimizer, batch = torch.optim.AdamW(network.parameters(), lr=1e-6), torch.randn(64, 256)

    def step(done: bool) -> bool:
        optimizer.zero_grad()
        network(batch).square().mean().backward()
        optimizer.step()
        flag = torch.tensor(int(done))
        dist.all_reduce(flag, dist.ReduceOp.MIN)
        return bool(flag)

    def lost(start: Callable[[], Any]) -> Sample:
        remove(root)
        began = time.perf_counter()
        for _ in range(_CALIBRATION_STEPS):
            step(False)
        undisturbed = (time.perf_counter() - began) / _CALIBRATION_STEPS
        pending, steps = start(), 1
        began = time.perf_counter()
        while not step(pending.done()):
            steps += 1
        pending.result()
        return Sample(time.perf_counter() - began - steps * undisturbed)

    note = "training time lost between the call's return and the commit"
    return Case(title, alternate(_starters(shards, root), repeats, lost), note)
