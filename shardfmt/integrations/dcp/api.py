"""The three calls."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, storage
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlanner, SavePlanner

import shardfmt as sf
from shardfmt.integrations._advice import leniency_is
from shardfmt.integrations.dcp.arguments import (
    ON_A_THREAD,
    CheckpointId,
    check_save_options,
    group_of,
    is_default,
    reader_for,
    save_place,
)
from shardfmt.integrations.dcp.state import (
    copy_containers,
    dotted_renamer,
    leaves,
    update_in_place,
    with_optimizers_by_position,
)
from shardfmt.interop.dcp.storage_reader import StorageReader


def save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: CheckpointId | None = None,
    storage_writer: storage.StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Metadata:
    """Save `state_dict` as a shardfmt checkpoint. Every rank calls it, and it commits or raises on all.

    As with DCP, if ranks have different values or vectors under one key, such as a loss or the statistics of
    a batch norm, one rank's is saved. Here that gives a warning, and matrices that differ are refused.

    Args:
        state_dict: Tensors, DTensors, plain values, and objects with a `state_dict` method.
        checkpoint_id: A folder or a URI. As with DCP, a checkpoint that is there is replaced.
        storage_writer: A `FileSystemWriter`, which gives the folder and whether to overwrite.
        planner: A `DefaultSavePlanner`.
        process_group: The ranks that take part. By default, all.
        no_dist: Save from this process alone.
        use_collectives: Must be True.

    Returns:
        DCP's description of the checkpoint. It is read from storage when it is first looked at.

    Raises:
        UsageError: An argument asks for something that shardfmt does not do.
        CheckpointError: As for `shardfmt.save`.

    Example:
        >>> import shardfmt.integrations.dcp as dcp
        >>> metadata = dcp.save({"model": torch.nn.Linear(4, 2)}, checkpoint_id="step-1")
        >>> metadata.state_dict_metadata["model.weight"].size
        torch.Size([2, 4])
    """
    check_save_options(planner, use_collectives)
    path, overwrite = save_place(checkpoint_id, storage_writer)
    report = sf.save(
        with_optimizers_by_position(state_dict),
        path,
        overwrite=overwrite,
        group=group_of(process_group, no_dist),
        check_replicas="warn",
    )
    _remove_replaced_dcp_files(report.path)
    return _SavedMetadata(report.path)


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: CheckpointId | None = None,
    storage_writer: storage.StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    async_checkpointer_type: object = ON_A_THREAD,
    async_stager: object = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future[Metadata]:
    """Like `save`, but returns as soon as the state is copied to host memory.

    Args:
        async_checkpointer_type: Must be `THREAD`.
        async_stager: Must be None. shardfmt stages the state itself.

    Returns:
        A future that gives what `save` returns, or raises what it raises.

    Raises:
        UsageError: An argument asks for something that shardfmt does not do.

    Example:
        >>> import shardfmt.integrations.dcp as dcp
        >>> future = dcp.async_save({"step": 7}, checkpoint_id="step-7")
        >>> list(future.result().state_dict_metadata)
        ['step']
    """
    check_save_options(planner, use_collectives)
    if async_checkpointer_type != ON_A_THREAD:
        raise sf.UsageError(
            "shardfmt saves on a thread, not in another process; leave async_checkpointer_type out"
        )
    if async_stager is not None:
        raise sf.UsageError("shardfmt stages the state in buffers of its own; leave async_stager out")
    path, overwrite = save_place(checkpoint_id, storage_writer)
    pending = sf.async_save(
        with_optimizers_by_position(state_dict),
        path,
        overwrite=overwrite,
        group=group_of(process_group, no_dist),
        check_replicas="warn",
    )
    future: Future[Metadata] = Future()
    future.set_running_or_notify_cancel()  # the save has begun, so `cancel` must say no
    threading.Thread(target=_complete, args=(pending, future), name="shardfmt-dcp-future").start()
    return future


def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: CheckpointId | None = None,
    storage_reader: storage.StorageReader | None = None,
    planner: LoadPlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Fill `state_dict` in place from a shardfmt checkpoint, a DCP folder or any other format that we read.

    As with DCP, tensors are cast to the state's dtypes, and what the state has no key for is not loaded.

    Args:
        state_dict: Tensors, DTensors, plain values, and objects with a `load_state_dict` method.
        checkpoint_id: A folder or a URI.
        storage_reader: A `FileSystemReader` gives the folder. Any other reader is passed on to stock DCP.
        planner: A `DefaultLoadPlanner` gives `allow_partial_load`. Any other planner is run by stock DCP,
            on top of `StorageReader`.
        process_group: The ranks that take part. By default, all.
        no_dist: Load in this process alone.

    Raises:
        MismatchError: The checkpoint lacks a key of the state, or has it in another shape.
        CheckpointError: As for `shardfmt.load`.

    Example:
        >>> import shardfmt.integrations.dcp as dcp
        >>> _ = dcp.save({"step": 7, "loss": 0.5}, checkpoint_id="step-7")
        >>> state = {"step": 0}
        >>> dcp.load(state, checkpoint_id="step-7")
        >>> state
        {'step': 7}
    """
    reader = reader_for(checkpoint_id, storage_reader)
    # DCP's planner replaces a meta tensor by a real one, where `shardfmt.load` only fills tensors.
    has_meta = any(isinstance(leaf, torch.Tensor) and leaf.is_meta for _, leaf in leaves(state_dict))
    if has_meta or type(reader) is not StorageReader or not is_default(planner, DefaultLoadPlanner):
        alone = {"no_dist": True} if no_dist else {}  # torch 2.6 has no such argument
        state_dict_loader.load(
            state_dict, storage_reader=reader, planner=planner, process_group=process_group, **alone
        )
        return
    allow_missing = isinstance(planner, DefaultLoadPlanner) and planner.allow_partial_load
    loaded = copy_containers(state_dict)
    if not any(isinstance(item, torch.nn.Module) for item in loaded.values()):
        # Beside its model, an optimizer also loads from a checkpoint that keys its state by name.
        loaded = with_optimizers_by_position(loaded)
    with leniency_is("pass planner=DefaultLoadPlanner(allow_partial_load=True)"):
        report = sf.load(
            loaded,
            reader.path,
            group=group_of(process_group, no_dist),
            rename=dotted_renamer(state_dict),
            cast=True,
            allow_missing=allow_missing,
            allow_unused=True,
        )
    missing = update_in_place(state_dict, loaded, "")
    if missing and not allow_missing:
        raise sf.MismatchError(
            f"{report.path} lacks {', '.join(missing)}; to keep their current values, pass "
            "planner=DefaultLoadPlanner(allow_partial_load=True)"
        )


def _complete(pending: sf.PendingSave, future: Future[Metadata]) -> None:
    try:
        report = pending.result()
        assert report is not None  # only a manager skips saves
        _remove_replaced_dcp_files(report.path)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(_SavedMetadata(report.path))


def _remove_replaced_dcp_files(path: str) -> None:
    """Finish overwriting a DCP checkpoint, or stock DCP would go on loading the old state from there."""
    metadata = Path(path, ".metadata")
    if metadata.is_file():
        for file in (metadata, *Path(path).glob("__*_*.distcp")):
            file.unlink(missing_ok=True)  # every rank does this


class _SavedMetadata(Metadata):
    """DCP's description of a checkpoint, read on first use so that a save does not pay for it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.storage_meta = StorageMeta(checkpoint_id=path)

    @cached_property
    def _stored(self) -> Metadata:
        return StorageReader(self._path).read_metadata()

    @cached_property
    def state_dict_metadata(self) -> Any:  # type: ignore[override]
        return self._stored.state_dict_metadata

    @cached_property
    def planner_data(self) -> Any:
        return self._stored.planner_data
