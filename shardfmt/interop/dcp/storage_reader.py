"""Lets stock `torch.distributed.checkpoint.load` read any checkpoint that shardfmt reads, in place."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem

from shardfmt.engine.budget import DEFAULT_MEMORY
from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.tensors import empty_tensor, memory_of
from shardfmt.errors import MismatchError, UsageError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.value_leaves import to_torch
from shardfmt.interop.dcp.items import DcpItem, DcpState
from shardfmt.interop.detect import open_source
from shardfmt.layout.layout import box_layout
from shardfmt.storage import Location, open_store


class StorageReader(storage.StorageReader):
    """A reader for stock `dcp.load`, for code that must keep DCP's loader or a planner of its own.

    It shows a checkpoint under the keys that DCP would have given it, with optimizers in the form of
    `get_state_dict`. Each tensor appears as one chunk, of which a rank reads only the blocks that it needs.

    Args:
        path: The folder or URI of a checkpoint, in any format that shardfmt reads.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> from shardfmt.integrations.dcp import StorageReader
        >>> _ = sf.save({"w": torch.ones(2)}, "step-1")
        >>> state = {"w": torch.zeros(2)}
        >>> dcp.load(state, storage_reader=StorageReader("step-1"), no_dist=True)
        >>> state["w"]
        tensor([1., 1.])
    """

    def __init__(self, path: Location) -> None:
        self.path = path
        self._opened: tuple[Source, DcpState] | None = None

    @property
    def checkpoint_id(self) -> Location:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        try:
            open_store(checkpoint_id)
        except UsageError:
            return False
        return True

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.path = checkpoint_id or self.path
        self._opened = None

    def _open(self) -> tuple[Source, DcpState]:
        if self._opened is None:
            source = open_source(self.path)
            self._opened = (source, DcpState(source))
        return self._opened

    def read_metadata(self) -> Metadata:
        self._opened = None  # a reader may serve several loads, between which the checkpoint is replaced
        source, state = self._open()
        return Metadata(
            state_dict_metadata={key: _describe(item) for key, item in state.items.items()},
            planner_data={key: item.path for key, item in state.items.items()},
            storage_meta=StorageMeta(checkpoint_id=source.url, save_id=source.catalogue.save_id or None),
        )

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *_: Any, **__: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        source, _ = self._open()
        return dataclasses.replace(plan, storage_data=source.catalogue.save_id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise MismatchError(f"the ranks opened different checkpoints for {self.path}; name one step")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        source, state = self._open()
        stored: list[tuple[ReadItem, TensorInfo]] = []
        for read in plan.items:
            content = state.items[read.storage_index.fqn].content
            if read.type == LoadItemType.BYTE_IO:
                _, chunks = state.pickled(content, DEFAULT_MEMORY)
                planner.load_bytes(read, io.BytesIO(b"".join(map(bytes, chunks))))
            elif isinstance(content, TensorInfo):
                stored.append((read, content))
            else:
                slices = tuple([slice(*bounds) for bounds in _box(read)])
                _deliver(planner, read, to_torch(content)[slices])
        for batch in _batches(stored):
            _read_batch(source, planner, batch)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done


def _describe(item: DcpItem) -> TensorStorageMetadata | BytesStorageMetadata:
    if not item.is_tensor:
        return BytesStorageMetadata()
    size = torch.Size(item.content.shape)
    whole = ChunkStorageMetadata(offsets=torch.Size([0] * len(size)), sizes=size)
    return TensorStorageMetadata(TensorProperties(dtype=item.content.dtype.to_torch()), size, [whole])


def _box(read: ReadItem) -> tuple[tuple[int, int], ...]:
    corner_and_size = zip(read.storage_offsets, read.lengths, strict=True)
    return tuple([(start, start + length) for start, length in corner_and_size])


def _batches(
    reads: Sequence[tuple[ReadItem, TensorInfo]],
) -> Iterator[list[tuple[ReadItem, TensorInfo]]]:
    """Groups of reads that are large enough to keep several threads busy, and small enough to buffer."""
    batch: list[tuple[ReadItem, TensorInfo]] = []
    nbytes = 0
    for read, tensor in reads:
        batch.append((read, tensor))
        nbytes += read.lengths.numel() * tensor.dtype.itemsize
        if nbytes >= DEFAULT_MEMORY:
            yield batch
            batch, nbytes = [], 0
    yield batch


def _read_batch(source: Source, planner: LoadPlanner, batch: Sequence[tuple[ReadItem, TensorInfo]]) -> None:
    """Read into buffers first: a planner may hand out one staging tensor again and again."""
    buffers = [empty_tensor(tuple(read.lengths), tensor.dtype) for read, tensor in batch]
    source.read(
        Request(tensor, box_layout(tensor.shape, _box(read)), memory_of(buffer))
        for (read, tensor), buffer in zip(batch, buffers, strict=True)
    )
    for (read, _), buffer in zip(batch, buffers, strict=True):
        _deliver(planner, read, buffer)


def _deliver(planner: LoadPlanner, read: ReadItem, values: torch.Tensor) -> None:
    target = planner.resolve_tensor(read).detach()
    if target.shape != values.shape:
        raise MismatchError(
            f"the planner gave a tensor of the shape {tuple(target.shape)} for {read.storage_index.fqn}, and "
            f"asked for {tuple(values.shape)}"
        )
    target.copy_(values)
    planner.commit_tensor(read, target)
