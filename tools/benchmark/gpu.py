"""Asynchronous saves from a real GPU, beside DCP and a bare copy. Each function runs on every rank."""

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
from tools.benchmark.measure import Case, Contender, alternate, without_bytes_read
from tools.benchmark.models import Model, RankShards

_MATRIX = 8192
_PRODUCTS = 100  # about 150 ms on an H100, in place of a forward and a backward pass


def step_after_save(title: str, model: Model, root: Path, repeats: int) -> Case:
    """The time from the call of an asynchronous save to the end of the next training step."""
    shards = RankShards(model, device="cuda")
    state = {
        "model": nn.ParameterDict({name.replace(".", "_"): each for name, each in shards.locals.items()})
    }
    plain = {"model": state["model"].state_dict()}
    optimizer = torch.optim.SGD(state["model"].parameters())  # with no gradients, it changes nothing
    matrix = torch.zeros(_MATRIX, _MATRIX, dtype=torch.bfloat16, device="cuda")
    pinned = {
        name: torch.empty_like(each, device="cpu", pin_memory=True) for name, each in shards.locals.items()
    }
    start_dcp = partial(
        dcp.async_save, plain, checkpoint_id=root, process_group=dist.new_group(backend="gloo")
    )
    pinning = {"use_pinned_memory": True, "use_shared_memory": False, "use_non_blocking_copy": True}
    pending: list[Any] = []

    def train(start: Callable[[], Any]) -> None:
        started = start()
        for _ in range(_PRODUCTS):
            matrix @ matrix
        if hasattr(started, "staging_completion"):  # DCP leaves this wait to the trainer
            started.staging_completion.result()
            started = started.upload_completion
        optimizer.step()
        if started is not None:
            pending.append(started)

    def bare_copy() -> None:
        for name, tensor in shards.locals.items():
            pinned[name].copy_(tensor, non_blocking=True)

    def finish() -> None:
        if pending:
            pending.pop().result()
            saved = sf.open(root)
            for name, tensor in plain["model"].items():
                if not torch.equal(
                    saved.read(f"model/{name}").view(torch.int16), tensor.cpu().view(torch.int16)
                ):
                    raise SystemExit(f"{name} was saved wrongly")

    starters = {
        "shardfmt": partial(sf.async_save, state, root),
        "shardfmt, overlap": partial(sf.async_save, state, root, overlap=True),
        "DCP": start_dcp,
        "DCP, kept pinned stager": partial(
            start_dcp, async_stager=DefaultStager(StagingOptions(**pinning, use_async_staging=False))
        ),
        "DCP, the same with overlap": partial(
            start_dcp, async_stager=DefaultStager(StagingOptions(**pinning, use_async_staging=True))
        ),
        "raw": bare_copy,
        "no save": lambda: None,
    }
    contenders = {
        name: Contender(partial(train, start), partial(remove, root), finish)
        for name, start in starters.items()
    }
    samples = alternate(contenders, repeats)
    note = "raw is a bare copy to pinned memory"
    return Case(title, {name: without_bytes_read(found) for name, found in samples.items()}, note)
