"""Optimizer state that describes one rank's shard and cannot be resharded, such as Adafactor's factors.

It is saved in a per-rank value, with a description of the shard that it belongs to.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

from shardfmt import torch_compat
from shardfmt.training.state.local_shard import LocalShard
from shardfmt.training.state.tensor_forms import tensors_within


def _describe_shard(stepped: LocalShard) -> list[Any]:
    layout = stepped.layout
    return [layout.unsharded_shape, layout.local_shape, layout.flat_range, layout._boxes[:1]]


def holds_tensors(item: object) -> bool:
    return next(tensors_within(item, ""), None) is not None


def pack(stepped: LocalShard, items: Mapping[Any, Any]) -> dict[str, Any]:
    """The items of one parameter's state as plain data."""
    return {"shard": _describe_shard(stepped), "state": {key: _pack(item) for key, item in items.items()}}


def _pack(item: Any) -> dict[str, Any]:
    if torch_compat.is_dtensor(item):
        fields = ("dim", "split_factor", "reduce_op")
        placements = [tuple(getattr(each, field, None) for field in fields) for each in item.placements]
        return {"tensor": torch_compat.to_local(item), "shape": tuple(item.shape), "placements": placements}
    if any(torch_compat.is_dtensor(tensor) for _, tensor in tensors_within(item, "")):
        if type(item) in (list, tuple):
            return {"tensor": None, "items": type(item)(map(_pack, item))}
        if type(item) is deque:
            return {"tensor": None, "items": deque(map(_pack, item), item.maxlen)}
        if isinstance(item, dict):
            return {"tensor": None, "items": {key: _pack(each) for key, each in item.items()}}
    return {"tensor": item}


def is_packed(packed: object) -> bool:
    """Whether a loaded value has the form that `pack` gives."""
    if not isinstance(packed, dict) or not isinstance(packed.get("state"), dict):
        return False
    has_shard = isinstance(packed.get("shard"), list) and not holds_tensors(packed["shard"])
    return has_shard and all(isinstance(each, dict) and "tensor" in each for each in packed["state"].values())


def fits(stepped: LocalShard, packed: Mapping[str, Any]) -> bool:
    """Whether it was saved for this very shard."""
    return bool(packed["shard"] == _describe_shard(stepped))


def unpack(stepped: LocalShard, packed: Mapping[str, Any]) -> dict[Any, Any]:
    return {key: _unpack(stepped, record) for key, record in packed["state"].items()}


def _unpack(stepped: LocalShard, record: Mapping[str, Any]) -> Any:
    items = record.get("items")
    if isinstance(items, dict):
        return {key: _unpack(stepped, each) for key, each in items.items()}
    if isinstance(items, deque):
        return deque([_unpack(stepped, each) for each in items], items.maxlen)
    if items is not None:
        return type(items)(_unpack(stepped, each) for each in items)
    if record.get("placements") is None or not torch_compat.is_dtensor(stepped.original):
        return record["tensor"]
    placements = [_placement(*each) for each in record["placements"]]
    return torch_compat.make_dtensor(
        record["tensor"], stepped.original.device_mesh, placements, record["shape"]
    )


def _placement(dim: int | None, factor: int | None, reduction: str | None) -> Any:
    from torch.distributed.tensor import Partial, Replicate, Shard

    if dim is None:
        return Partial(reduction) if reduction else Replicate()
    return torch_compat.strided_shard(dim, factor) if factor else Shard(dim)
