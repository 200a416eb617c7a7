"""Optimizer state that describes one rank's shard and cannot be resharded, such as Adafactor's factors."""

from collections.abc import Mapping
from typing import Any

import torch

from shardfmt.training.dtensors import is_dtensor
from shardfmt.training.held import Held, local_tensor


def _shard(stepped: Held) -> list[Any]:
    layout = stepped.layout
    return [layout.unsharded_shape, layout.local_shape, layout.flat_range, layout._boxes[:1]]


def holds_tensors(item: object) -> bool:
    items = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return isinstance(item, torch.Tensor) or any(map(holds_tensors, items))


def on_device(item: Any, device: torch.device) -> Any:
    """`item` with its tensors on `device`, however deep in lists and dicts they lie."""
    if isinstance(item, torch.Tensor):
        return item.to(device)
    if type(item) in (list, tuple):
        return type(item)(on_device(each, device) for each in item)
    return {key: on_device(each, device) for key, each in item.items()} if type(item) is dict else item


def pack(stepped: Held, items: Mapping[str, Any]) -> dict[str, Any]:
    return {"shard": _shard(stepped), "state": {key: _pack(item) for key, item in items.items()}}


def _pack(item: Any) -> dict[str, Any]:
    if not is_dtensor(item):
        return {"tensor": item}
    fields = ("dim", "split_factor", "reduce_op")
    placements = [tuple(getattr(each, field, None) for field in fields) for each in item.placements]
    return {"tensor": local_tensor(item), "shape": tuple(item.shape), "placements": placements}


def is_packed(packed: object) -> bool:
    if not isinstance(packed, dict) or not isinstance(packed.get("state"), dict):
        return False
    records = packed["state"].values()
    shard = isinstance(packed.get("shard"), list) and not holds_tensors(packed["shard"])
    return shard and all(isinstance(record, dict) and "tensor" in record for record in records)


def fits(stepped: Held, packed: Mapping[str, Any]) -> bool:
    return bool(packed["shard"] == _shard(stepped))


def unpack(stepped: Held, packed: Mapping[str, Any]) -> dict[str, Any]:
    items = {}
    for key, record in packed["state"].items():
        local = on_device(record["tensor"], stepped.tensor.device)
        items[key] = on_mesh(stepped, local, record.get("shape"), record.get("placements"))
    return items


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
