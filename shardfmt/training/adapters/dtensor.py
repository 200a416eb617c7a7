"""From a DTensor's placements to layouts.

torch's own offset helper is not used: for uneven sizes it disagrees with FSDP2 over TP, which splits by tp
first and then by dp. See `layout/strided.py` for the two readings of a strided shard.
"""

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from shardfmt import torch_compat
from shardfmt.errors import UsageError
from shardfmt.layout import Layout, Mesh, Shape, Split
from shardfmt.layout.layout import whole_layout, with_flat_range
from shardfmt.layout.strided import nested_reading, strided_readings

PlainPlacement = tuple[int, int] | None
"""The dimension that a mesh axis splits and its split factor, or None for a replica."""

_meshes: dict[int, Mesh] = {}


class _AxisSplit(NamedTuple):
    rule: Split
    factor: int


def mesh_of(device_mesh: Any) -> Mesh:
    """The `Mesh` of a `DeviceMesh`, made once for each."""
    if id(device_mesh) not in _meshes:
        _meshes[id(device_mesh)] = Mesh.from_device_mesh(device_mesh)
        weakref.finalize(device_mesh, _meshes.pop, id(device_mesh), None)
    return _meshes[id(device_mesh)]


def plain_placements(dtensor: Any) -> list[PlainPlacement]:
    """A DTensor's placements as numbers. Raises for one that is neither a shard nor a replica."""
    placements: list[PlainPlacement] = []
    for placement in dtensor.placements:
        if (factor := torch_compat.split_factor(placement)) is not None:
            placements.append((placement.dim % dtensor.ndim, factor))
        elif placement.is_replicate():
            placements.append(None)
        else:
            raise UsageError(f"its placement {placement} is unknown; annotate it with a layout")
    return placements


def torch_placements(placements: Sequence[PlainPlacement]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    made: list[Any] = []
    for placement in placements:
        if placement is None:
            made.append(Replicate())
        elif placement[1] == 1:
            made.append(Shard(placement[0]))
        else:
            made.append(torch_compat.strided_shard(*placement))
    return made


def is_partial(dtensor: Any) -> bool:
    return any(placement.is_partial() for placement in dtensor.placements)


class DTensorLayouts:
    """Finds the layouts of one state's DTensors, once for all that are alike, and notes their meshes."""

    def __init__(self, meshes: dict[Mesh, None]) -> None:
        self._meshes = meshes
        self._known: dict[tuple[Any, ...], list[Layout | None]] = {}
        self.device_meshes: dict[int, Any] = {}
        """By their ids."""

    def choices(self, dtensor: Any, local_shape: Shape, annotated: bool) -> list[Layout | None]:
        """This rank's layout under each reading of the placements, or None where its shape does not fit."""
        device_mesh, order = dtensor.device_mesh, torch_compat.shard_order(dtensor)
        key = (id(device_mesh), dtensor.placements, order, dtensor.shape, local_shape, annotated)
        if key not in self._known:
            if is_partial(dtensor):
                raise UsageError(
                    "it is a Partial DTensor, which still awaits a reduction; redistribute it first"
                )
            self.device_meshes[id(device_mesh)] = device_mesh
            self._meshes[mesh_of(torch_compat.root_mesh(device_mesh))] = None
            self._known[key] = [] if annotated else _fitting(dtensor, tuple(local_shape), order)
        return self._known[key]


def _fitting(dtensor: Any, local_shape: Shape, order: Sequence[int]) -> list[Layout | None]:
    layouts = possible_layouts(dtensor.device_mesh, plain_placements(dtensor), tuple(dtensor.shape), order)
    if dtensor.device_mesh.get_coordinate() is None:
        return [layouts[0]]
    choices = [layout if layout.shape == local_shape else None for layout in layouts]
    if not any(choices):
        raise UsageError(
            f"its placements {dtensor.placements} would give this rank the shape {layouts[0].shape}, "
            f"not {local_shape}; annotate it with a layout"
        )
    return choices


def possible_layouts(
    device_mesh: Any, placements: Sequence[PlainPlacement], shape: Shape, order: Sequence[int] = ()
) -> list[Layout]:
    """This rank's layout under each reading of the placements. `order` is the shard order, if any."""
    if device_mesh.get_coordinate() is None:  # this rank holds none of it
        return [with_flat_range(whole_layout(shape), (0, 0))]
    mesh = mesh_of(device_mesh)
    splits = {
        index: _AxisSplit(Split(axis, placement[0]), placement[1])
        for index, (axis, placement) in enumerate(zip(mesh.sizes, placements, strict=True))
        if placement is not None
    }
    ordered = list(splits.values())
    nested = nested_reading(mesh, ordered)
    if _is_reordered(splits, order) and not _restates(nested, splits, order):
        if sorted(order) != sorted(splits) or any(split.factor > 1 for split in ordered):
            raise UsageError("it has both strided shards and a shard order; annotate it with a layout")
        ordered = [splits[index] for index in order]
    if nested is None:
        _refuse_split_of_packed_weight(mesh, ordered)
    return [mesh.layout(shape, *rules) for rules in strided_readings(mesh, shape, ordered)]


def _is_reordered(splits: dict[int, _AxisSplit], order: Sequence[int]) -> bool:
    """Whether the axes that split one dimension do so in another order than the mesh has them."""
    last_axis: dict[int, int] = {}
    for index in order:
        if index in splits:
            dim = splits[index].rule.dim
            if index < last_axis.get(dim, -1):
                return True
            last_axis[dim] = index
    return False


def _restates(nested: list[Split] | None, splits: dict[int, _AxisSplit], order: Sequence[int]) -> bool:
    """Whether a shard order says just what the split factors do. torch 2.10 derives one from them."""
    stated = [splits[index].rule for index in order if index in splits]
    by_dim = attrgetter("dim")
    return nested is not None and sorted(stated, key=by_dim) == sorted(nested, key=by_dim)


def _refuse_split_of_packed_weight(mesh: Mesh, splits: Sequence[_AxisSplit]) -> None:
    """FSDP2 over a packed weight and `distribute_tensor` give equal placements and shapes, but other rows."""
    maybe_split_by_fsdp2: set[int] = set()
    for rule, factor in splits:
        if mesh.sizes[rule.axis] == 1:
            continue
        if factor > 1 and rule.dim in maybe_split_by_fsdp2:
            raise UsageError(
                f"a strided shard and another split its dimension {rule.dim}, as when FSDP2 shards a packed "
                "weight, and its placements do not tell the order of its rows. Annotate it with a layout, "
                'such as mesh.layout(shape, Split("tp", 0, chunks=(gate, up)), Split("dp", 0))'
            )
        if factor > 1 or torch_compat.fsdp2_hides_strided_splits():
            maybe_split_by_fsdp2.add(rule.dim)
