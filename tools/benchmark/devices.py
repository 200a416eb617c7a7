"""The device path without a GPU, and the memory that staging takes. Each function runs on every rank."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.storage.local import LocalStore
from tests.training.device.stand_in import StandIn
from tools.benchmark.measure import Case, Contender, Sample, alternate, resident_bytes
from tools.benchmark.models import Model, RankShards

_FIRST_BYTE_SECONDS = 0.03
_BYTES_A_SECOND = 80e6  # of one request


class _SlowStore(LocalStore):
    """A folder with the timing of S3."""

    remote = True

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        time.sleep(_FIRST_BYTE_SECONDS + sum(map(len, buffers)) / _BYTES_A_SECOND)
        return super().read_into(path, offset, buffers)


def load_under_latency(title: str, model: Model, root: Path, repeats: int) -> Case:
    shards, device = RankShards(model), StandIn(pytest.MonkeyPatch())
    sf.save({"model": shards.locals}, root)
    on_device = {name: device.put(tensor) for name, tensor in shards.locals.items()}

    def load(tensors: dict[str, torch.Tensor]) -> int:
        return sf.load({"model": tensors}, _SlowStore(str(root))).bytes_read

    def clear_device() -> None:
        for tensor in on_device.values():
            device.get(tensor.zero_())

    def check_device() -> None:
        for name, tensor in on_device.items():
            shards.locals[name].copy_(device.get(tensor))
        shards.check()

    contenders = {
        "shardfmt": Contender(partial(load, on_device), clear_device, check_device),
        "into host memory": Contender(partial(load, shards.locals), shards.clear, shards.check),
    }
    return Case(title, alternate(contenders, repeats), "30 ms to the first byte, 80 MB/s a request")


def staging(title: str, model: Model, root: Path) -> Case:
    """Every rank is a replica of the whole model. Memory is what each holds beyond its state."""
    shards = RankShards(model, tp=1)
    sf.save({"step": 0}, root / "imports")
    before = resident_bytes()
    manager = sf.CheckpointManager(root / "run", asynchronous=True, keep_last=1)

    def sample(action: partial[object]) -> list[Sample]:
        dist.barrier()
        started = time.perf_counter()
        action()
        own = torch.tensor([time.perf_counter() - started, resident_bytes() - before], dtype=torch.float64)
        manager.wait()
        dist.all_reduce(own, dist.ReduceOp.MAX)
        return [Sample(float(own[0]), int(own[1]))]

    samples = {
        "first save": sample(partial(manager.save, 1, shards.state)),
        "repeated save": sample(partial(manager.save, 2, shards.state)),
        "close": sample(partial(manager.close)),
    }
    nbytes = sum(tensor.nbytes for tensor in shards.locals.values())
    return Case(title, samples, f"a state of {nbytes >> 20} MiB; memory held after the call")
