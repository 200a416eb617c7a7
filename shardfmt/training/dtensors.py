"""From a DTensor's placements to layouts.

torch's own offset helper is not used: for uneven sizes it disagrees with FSDP2 over TP, which splits by tp
first and then by dp. Both readings of a strided shard are offered, and the ranks' real shapes decide.
"""

import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from shardfmt.errors import UsageError
from shardfmt.layout import Layout, Mesh, Shape, Split
from shardfmt.layout.layout import whole_layout, with_flat_range
from shardfmt.layout.rules import share

_meshes: dict[int, Mesh] = {}


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and imported if there are any
    return module is not None and isinstance(tensor, module.DTensor)


def mesh_of(device_mesh: Any) -> Mesh:
    if id(device_mesh) not in _meshes:
        _meshes[id(device_mesh)] = Mesh.from_device_mesh(device_mesh)
        weakref.finalize(device_mesh, _meshes.pop, id(device_mesh), None)
    return _meshes[id(device_mesh)]


class DTensorLayouts:
    def __init__(self, meshes: dict[Mesh, None]) -> None:
        self._meshes = meshes
        self._known: dict[tuple[Any, ...], list[Layout | None]] = {}

    def choices(self, tensor: Any, annotated: bool) -> list[Layout | None]:
        """This rank's layout under each reading of the placements, or None where its shape does not fit."""
        spec = tensor._spec
        key = (id(spec.mesh), spec.placements, tensor.shape, tensor._local_tensor.shape, annotated)
        if key not in self._known:
            if any(placement.is_partial() for placement in spec.placements):
                raise UsageError(
                    "it is a Partial DTensor, which still awaits a reduction; redistribute it first"
                )
            self._meshes[mesh_of(spec.mesh._get_root_mesh())] = None
            self._known[key] = [] if annotated else _fitting(tensor)
        return self._known[key]


def _fitting(tensor: Any) -> list[Layout | None]:
    mesh, shape, local = mesh_of(tensor.device_mesh), tuple(tensor.shape), tuple(tensor._local_tensor.shape)
    if tensor.device_mesh.get_coordinate() is None:  # this rank holds none of it
        return [with_flat_range(whole_layout(shape), (0, 0))]
    splits = []
    for axis, placement in zip(mesh.sizes, tensor.placements, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            splits.append(
                (Split(axis, placement.dim % len(shape)), int(getattr(placement, "split_factor", 1)))
            )
        elif not placement.is_replicate():
            raise UsageError(f"its placement {placement} is unknown; annotate it with a layout")
    layouts = [mesh.layout(shape, *rules) for rules in _readings(mesh, shape, splits)]
    choices = [layout if layout.shape == local else None for layout in layouts]
    if not any(choices):
        raise UsageError(
            f"its placements {tensor.placements} would give this rank the shape {layouts[0].shape}, "
            f"not {local}; annotate it with a layout"
        )
    return choices


def _readings(mesh: Mesh, shape: Shape, splits: Sequence[tuple[Split, int]]) -> list[list[Split]]:
    nested = _nested(mesh, splits)
    if nested is None:
        return [_interleaved(mesh, shape, splits)]
    ranks = {
        r.dim: math.prod(mesh.sizes[other.axis] for other in nested if other.dim == r.dim) for r in nested
    }
    if all(factor == 1 or shape[rule.dim] % ranks[rule.dim] == 0 for rule, factor in splits):
        return [nested]
    return [nested, _interleaved(mesh, shape, splits)]


def _nested(mesh: Mesh, splits: Sequence[tuple[Split, int]]) -> list[Split] | None:
    """FSDP2's reading: a strided shard is a plain split, made after those that its factor counts."""
    order: list[Split] = []
    for rule, factor in reversed(splits):
        position = 0
        while factor > 1 and position < len(order):
            size = mesh.sizes[order[position].axis] if order[position].dim == rule.dim else 1
            factor, position = (0 if factor % size else factor // size), position + 1
        if factor != 1:
            return None
        order.insert(position, rule)
    return order


def _interleaved(mesh: Mesh, shape: Shape, splits: Sequence[tuple[Split, int]]) -> list[Split]:
    """`distribute_tensor`'s reading: a strided shard takes a part of each of several chunks."""
    rules: list[Split] = []
    for rule, factor in splits:
        length = mesh.layout(shape, *rules).shape[rule.dim]
        chunks = [stop - start for start, stop in (share(length, factor, index) for index in range(factor))]
        rules.append(Split(rule.axis, rule.dim, chunks) if factor > 1 else rule)
    return rules
