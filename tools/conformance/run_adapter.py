"""shardfmt's answers to the requests about run folders, through `CheckpointManager`."""

import multiprocessing
import os
import socket
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch
import torch.distributed as dist

import shardfmt as sf
from tools.conformance.corpus import Json


def _state() -> dict[str, torch.Tensor]:
    return {"w": torch.zeros(2, dtype=torch.uint16)}


@cache
def _manager_of(path: str, writer: str) -> sf.CheckpointManager:
    return sf.CheckpointManager(path, node_local=dist.is_initialized())


def list_folders(path: str) -> Json:
    listed = {}
    for entry in sf.CheckpointManager(path).list():
        status = "live" if entry.status == "committed" else entry.status
        listed.setdefault(os.path.basename(entry.path), [entry.step, status])
    return listed


def find(path: str, which: int | str, metric: str | None = None, mode: str = "min") -> str:
    return os.path.basename(sf.CheckpointManager(path, metric=metric, mode=mode).path(which))


def resume(path: str, writer: str = "") -> str | None:
    manager = _manager_of(path, writer)
    with warnings.catch_warnings(action="ignore"):
        manager.restore_or_initialize(_state())
    return manager.load_report and os.path.basename(manager.load_report.path)


def position(path: str, step: int, replica: int) -> Json:
    return sf.CheckpointManager(path).load_position(step, replica).state_dict()


def prune(path: str, keep_last: int, set_aside: bool) -> None:
    manager = sf.CheckpointManager(path, keep_last=keep_last, node_local=dist.is_initialized())
    manager.prune(set_aside=set_aside)


def tag(path: str, name: str, which: int | str) -> None:
    sf.CheckpointManager(path).tag(name, which)


def save(path: str, writer: str, step: int, tags: list[str]) -> str:
    with warnings.catch_warnings(action="ignore"):
        return os.path.basename(_manager_of(path, writer).save(step, _state(), tags=tags).path)


def on_nodes(operation: Callable[..., Json], paths: list[str], **members: Json) -> Json:
    """Answer a request as a job of one rank for each node's folder."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(len(paths), context) as pool:
        ranks = [pool.submit(_as_rank, rank, paths, folder, operation, members) for rank in range(len(paths))]
        return ranks[0].result()


def _as_rank(rank: int, paths: list[str], folder: str, operation: Callable[..., Json], members: Json) -> Json:
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    store = dist.FileStore(f"{folder}/store", len(paths) + 1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(paths))
    return operation(paths[rank], **members)


OPERATIONS = {
    "list": list_folders,
    "find": find,
    "resume": resume,
    "position": position,
    "prune": prune,
    "tag": tag,
    "save": save,
}
