"""What a pickled `DTensor` or `ShardedTensor` says of its place in the whole tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardfmt.errors import UnsupportedError, UsageError
from shardfmt.format.dtypes import DType
from shardfmt.interop.torch_save.allow_list import Record, Refused, integers, records, typed
from shardfmt.interop.torch_save.tensors import FileTensor, Subclassed
from shardfmt.layout import Layout, Mesh, Shape, Split
from shardfmt.layout.layout import as_shape, box_layout
from shardfmt.layout.mesh import ravel
from shardfmt.layout.strided import strided_readings

_DTENSOR_MODULES = ("torch.distributed.tensor", "torch.distributed._tensor")  # the second until torch 2.4
_PLACEMENTS = ("Shard", "_StridedShard", "Replicate")

SHARD_CLASSES = records(
    [
        *(f"{module}.placement_types.{name}" for module in _DTENSOR_MODULES for name in _PLACEMENTS),
        "torch.distributed.tensor._dtensor_spec.DTensorSpec",
        "torch.distributed.tensor._dtensor_spec.ShardOrderEntry",
        "torch.distributed._tensor.placement_types.DTensorSpec",
        "torch.distributed.device_mesh.DeviceMesh",
        "torch.distributed._shard.sharded_tensor.shard.Shard",
        "torch.distributed._shard.metadata.ShardMetadata",
    ]
)
"""What `read_torch_file` must allow, so that `locate_shards` can read its shards."""


class RankShard(NamedTuple):
    """One rank's part of a tensor."""

    rank: int
    layout: Layout
    stored: FileTensor


class _PickledDTensor(NamedTuple):
    rank: int
    local: FileTensor
    coordinates: Shape
    splits: tuple[tuple[Split, int], ...]


def is_shard(node: object) -> bool:
    """Whether `node` is a pickled `DTensor` or `ShardedTensor`."""
    if not isinstance(node, Subclassed) or not node.name.startswith("torch.distributed."):
        return False
    return node.name.endswith((".DTensor", ".ShardedTensor"))


def locate_shards(nodes: dict[int, Subclassed]) -> tuple[DType, Shape, list[RankShard] | None]:
    """The dtype and shape of the tensor that the ranks' `nodes` are shards of, and where each shard lies.

    The shards are None if their shapes do not fit their placements, as when a rank is missing. Replicas are
    listed once, unless two files claim the same place on a mesh.

    Raises:
        UnsupportedError: The pickles do not say it in a way that is known.
    """
    first = next(iter(nodes.values()))
    try:
        described = {
            (typed(node.args[1], DType), as_shape(integers(node.args[2]))) for node in nodes.values()
        }
        if len(described) > 1 or any(node.name != first.name for node in nodes.values()):
            raise UnsupportedError("the ranks hold different tensors under this name")
        ((dtype, shape),) = described
        if first.name.endswith(".ShardedTensor"):
            return dtype, shape, [shard for item in nodes.items() for shard in _sharded_tensor(*item, shape)]
        return dtype, shape, _place_dtensors([_dtensor(*item, shape) for item in nodes.items()], shape)
    except UnsupportedError:
        raise
    except (TypeError, ValueError, LookupError, UsageError):
        raise UnsupportedError(f"it holds a {first.name} that is pickled in an unknown way") from None


def _attributes(state: Any) -> dict[str, Any]:
    """An object's pickled attributes. A class with slots has them in a pair of dicts."""
    if type(state) is tuple and len(state) == 2:
        return {**typed(state[0] or {}, dict), **typed(state[1], dict)}
    return typed(state, dict)


def _record(node: object) -> dict[str, Any]:
    return _attributes(typed(node, Record).state)


def _plain_tensor(node: object) -> FileTensor:
    if isinstance(node, Refused):
        raise UnsupportedError(node.reason)
    return typed(node, FileTensor)


def _sharded_tensor(rank: int, node: Subclassed, shape: Shape) -> list[RankShard]:
    shards = []
    for shard in typed(typed(node.state, tuple)[0], list):
        stored = _plain_tensor(_record(shard)["tensor"])
        corner = integers(tuple(typed(_record(_record(shard)["metadata"])["shard_offsets"], list)))
        box = tuple([(start, start + size) for start, size in zip(corner, stored.shape, strict=True)])
        if 0 in stored.shape:
            continue
        if not all(0 <= start < stop <= size for (start, stop), size in zip(box, shape, strict=True)):
            raise ValueError("a shard lies outside its tensor")
        shards.append(RankShard(rank, box_layout(shape, box), stored))
    return shards


def _dtensor(rank: int, node: Subclassed, shape: Shape) -> _PickledDTensor | None:
    """None on a rank that is not on the tensor's mesh."""
    attributes = _attributes(node.state)
    spec = _record(attributes["_spec"])
    coordinates = _record(spec["mesh"])["_coordinate_on_dim"]
    if coordinates is None:
        return None
    for entry in spec.get("shard_order") or ():
        mesh_dims = integers(typed(entry, Record).args[1])
        if list(mesh_dims) != sorted(mesh_dims):
            raise UnsupportedError("it is a DTensor with a shard order of its own")
    splits = []
    for axis, placement in enumerate(spec["placements"]):
        if isinstance(placement, Refused):  # such as Partial, which still awaits a reduction
            raise UnsupportedError(f"it is a DTensor with the placement {placement.name}")
        if not typed(placement, Record).name.endswith(".Replicate"):
            fields = _record(placement)
            dim = range(len(shape))[typed(fields["dim"], int)]
            splits.append((Split(f"dim{axis}", dim), typed(fields.get("split_factor", 1), int)))
    local = _plain_tensor(attributes["_local_tensor"])
    return _PickledDTensor(rank, local, integers(tuple(coordinates)), tuple(splits))


def _place_dtensors(pickled: Sequence[_PickledDTensor | None], shape: Shape) -> list[RankShard] | None:
    """How torch pickles a mesh changes with each release. So its sizes come from the ranks' coordinates."""
    found = [item for item in pickled if item is not None]
    if not found:
        return None
    splits = found[0].splits
    if any(item.splits != splits for item in found):
        raise UnsupportedError("the ranks divide it in different ways")
    by_axis = zip(*(item.coordinates for item in found), strict=True)
    mesh = Mesh(**{f"dim{axis}": max(indexes) + 1 for axis, indexes in enumerate(by_axis)})
    axes = tuple(mesh.sizes.items())
    for rules in strided_readings(mesh, shape, splits):
        shards = []
        first_places: dict[Layout, int] = {}
        for item in found:
            place = ravel(axes, dict(zip(mesh.sizes, item.coordinates, strict=True)))
            layout = mesh.layout(shape, *rules, rank=place)
            is_empty = 0 in layout.shape and 0 in item.local.shape  # FSDP2 gives an empty shard any shape
            if layout.shape != item.local.shape and not is_empty:
                break
            if not is_empty and first_places.setdefault(layout, place) == place:
                shards.append(RankShard(item.rank, layout, item.local))
        else:
            return shards
    return None
