"""The older forms of `save` and `load`, which DCP has deprecated and many FSDP recipes still call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlanner, SavePlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter

import shardfmt as sf
from shardfmt.integrations.dcp.api import load, save


def save_state_dict(
    state_dict: Mapping[str, Any],
    storage_writer: StorageWriter,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: SavePlanner | None = None,
) -> Metadata:
    """`save`, with the arguments in their older order. `coordinator_rank` must be 0."""
    _check_coordinator(coordinator_rank)
    return save(
        state_dict,
        storage_writer=storage_writer,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
    )


def load_state_dict(
    state_dict: dict[str, Any],
    storage_reader: StorageReader,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: LoadPlanner | None = None,
) -> None:
    """`load`, with the arguments in their older order. `coordinator_rank` must be 0."""
    _check_coordinator(coordinator_rank)
    storage_reader.reset()
    load(
        state_dict,
        storage_reader=storage_reader,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
    )


def _check_coordinator(rank: int) -> None:
    if rank != 0:
        raise sf.UsageError("the first rank of the group always coordinates; leave coordinator_rank out")
