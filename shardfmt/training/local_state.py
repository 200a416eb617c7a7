"""Optimizer state that describes one rank's shard and cannot be resharded, such as Adafactor's factors."""

from collections.abc import Mapping
from typing import Any

import torch

from shardfmt.training.dtensors import is_dtensor
from shardfmt.training.held import Held, local_tensor


def _shard(stepped: Held) -> list[Any]:
    layout = stepped.layout
    return [layout.unsharded_shape, layout.local_shape, layout.flat_range, layout._boxes[:1]]


def pack(stepped: Held, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    return {"shard": _shard(stepped), "state": {key: _pack(tensor) for key, tensor in tensors.items()}}


def _pack(tensor: Any) -> dict[str, Any]:
    record: dict[str, Any] = {"tensor": local_tensor(tensor)}
    if is_dtensor(tensor):
        record["shape"] = tuple(tensor.shape)
        record["placements"] = [
            (
                getattr(each, "dim", None),
                getattr(each, "split_factor", None),
                getattr(each, "reduce_op", None),
            )
            for each in tensor.placements
        ]
    return record


def fits(stepped: Held, packed: Mapping[str, Any]) -> bool:
    return bool(packed["shard"] == _shard(stepped))


def unpack(stepped: Held, packed: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {
        key: on_mesh(
            stepped, record["tensor"].to(stepped.tensor.device), record.get("shape"), record.get("placements")
        )
        for key, record in packed["state"].items()
    }


def on_mesh(stepped: Held, local: torch.Tensor, shape: Any, placements: Any) -> torch.Tensor:
    """`local` as a DTensor on its parameter's mesh, if that is one and there are `placements`."""
    if placements is None or not is_dtensor(stepped.original):
        return local
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    def placement(dim: int | None, factor: int | None, reduction: str | None) -> Any:
        if dim is None:
            return Partial(reduction) if reduction else Replicate()
        return _StridedShard(dim, split_factor=factor) if factor else Shard(dim)

    stride = torch.empty(shape, device="meta").stride()
    mesh, placed = stepped.original.device_mesh, [placement(*each) for each in placements]
    return DTensor.from_local(local, mesh, placed, run_check=False, shape=torch.Size(shape), stride=stride)
