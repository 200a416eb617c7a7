"""Translates DCP's arguments into shardfmt's, and refuses those that have no counterpart."""

from __future__ import annotations

import os
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint import filesystem, state_dict_saver, storage
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlanner

import shardfmt as sf
from shardfmt.interop.dcp.storage_reader import StorageReader

CheckpointId = str | os.PathLike[str]

# The default of `async_checkpointer_type`. torch 2.6 has no such argument.
ON_A_THREAD = getattr(getattr(state_dict_saver, "AsyncCheckpointerType", None), "THREAD", None)


class SavePlace(NamedTuple):
    path: CheckpointId
    overwrite: bool


def save_place(checkpoint_id: CheckpointId | None, writer: storage.StorageWriter | None) -> SavePlace:
    if writer is None:
        if not checkpoint_id:
            raise sf.UsageError("say where to save, with checkpoint_id or storage_writer")
        return SavePlace(checkpoint_id, overwrite=True)
    if type(writer) is not FileSystemWriter:
        raise sf.UsageError(
            f"shardfmt cannot write through a {type(writer).__name__}; pass the folder or URI as "
            "checkpoint_id, or call torch.distributed.checkpoint for this save"
        )
    # The writer's other settings only tune DCP's speed, and change nothing in what is saved.
    # Older versions of torch have neither of the next two.
    has_extensions = hasattr(writer, "transforms") and writer.transforms.extensions
    has_other_format = (
        hasattr(writer, "serialization_format") and writer.serialization_format.value != "torch_save"
    )
    if has_extensions or has_other_format:
        raise sf.UsageError("shardfmt has one file format; leave _extensions and serialization_format out")
    if not writer.single_file_per_rank:
        raise sf.UsageError("shardfmt does not write one file for each item; leave single_file_per_rank out")
    return SavePlace(checkpoint_id or writer.path, writer.overwrite)


def check_save_options(planner: SavePlanner | None, use_collectives: bool) -> None:
    if not is_default(planner, DefaultSavePlanner):
        raise sf.UsageError(
            f"shardfmt plans its own saves, and cannot follow this {type(planner).__name__}; leave planner "
            "out, and rename or convert the items of the state before you save"
        )
    if not use_collectives:
        raise sf.UsageError(
            "the ranks commit a shardfmt checkpoint together; leave use_collectives out, or give each rank "
            "a checkpoint_id of its own and pass no_dist=True"
        )


def is_default(planner: Any, default: type) -> bool:
    """Whether a planner maps the state to keys as DCP does when it is given none."""
    if planner is None:
        return True
    return type(planner) is default and bool(planner.flatten_state_dict)  # type: ignore[attr-defined]


def group_of(
    process_group: dist.ProcessGroup | None, no_dist: bool
) -> dist.ProcessGroup | Literal["self"] | None:
    return "self" if no_dist else process_group


def reader_for(
    checkpoint_id: CheckpointId | None, reader: storage.StorageReader | None
) -> storage.StorageReader:
    """The reader for a load. Ours stands in for DCP's own, which cannot open a shardfmt checkpoint."""
    if reader is None:
        if not checkpoint_id:
            raise sf.UsageError("say what to load, with checkpoint_id or storage_reader")
        return StorageReader(checkpoint_id)
    if type(reader) is filesystem.FileSystemReader:
        return StorageReader(checkpoint_id or reader.path)
    if checkpoint_id is not None:
        reader.reset(checkpoint_id)
    return reader
