"""This rank's place on the mesh, and the state that belongs to that place."""

import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy
import torch

from shardfmt.engine.assign_values import RANK_AXIS, varying_axes
from shardfmt.engine.team import Seat
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Blob, PerRankValue
from shardfmt.layout import Axes, Mesh
from shardfmt.layout.mesh import ravel, unravel
from shardfmt.training.dtensors import mesh_of
from shardfmt.training.tree import is_stateful
from shardfmt.training.wrappers import PerRank


class Position(NamedTuple):
    mesh: Axes
    place: int
    rank: int
    ranks: int


def find_position(given: Any, seen: Iterable[Mesh], seat: Seat) -> Position:
    """On the `given` mesh, or else on the first of those `seen` in the state that spans the group."""
    if given is not None:
        if not isinstance(given, Mesh) and not hasattr(given, "mesh_dim_names"):
            raise UsageError(f"mesh is a Mesh or a DeviceMesh, not {given!r}")
        return _position(given if isinstance(given, Mesh) else mesh_of(given), seat)
    for mesh in seen:
        with suppress(UsageError):  # this rank is not on it
            if mesh.size == seat.size:
                return _position(mesh, seat)
    return Position((), 0, seat.rank, seat.size)


def _position(mesh: Mesh, seat: Seat) -> Position:
    """A mesh that has the group's size and no ranks of its own numbers the ranks as the group does."""
    coordinates = mesh.coordinates(seat.rank if mesh._places is None and mesh.size == seat.size else None)
    return Position(mesh._axes, ravel(mesh._axes, coordinates), seat.rank, seat.size)


def capture(wrapper: PerRank) -> Any:
    value = wrapper.value
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, numpy.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    return value.state_dict() if is_stateful(value) else value


def restore(wrapper: PerRank, saved: Any) -> None:
    """In place wherever that can be done, since a trainer may well have dropped the wrapper."""
    value, wrapper.saved = wrapper.value, None
    if isinstance(value, torch.Generator):
        value.set_state(saved)
    elif isinstance(value, numpy.random.Generator):
        value.bit_generator.state = saved
    elif isinstance(value, random.Random):
        value.setstate(saved)
    elif is_stateful(value):
        value.load_state_dict(saved)
    elif isinstance(value, list) and isinstance(saved, list):
        value[:] = poured(saved, value)
    elif isinstance(value, dict) and isinstance(saved, dict):
        items = poured(saved, value)
        value.clear()
        value.update(items)
    else:
        wrapper.value = poured(saved, value)


def poured(saved: Any, current: Any, filled: set[int] | None = None) -> Any:
    """`saved`, but with its tensors copied into those of `current` that have the same place and form.

    `filled` has the addresses written so far: one tensor in two places, as in `[t] * n`, can take one value.
    """
    filled = set() if filled is None else filled
    if isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor) and not current.is_meta:
        alike = (saved.shape, saved.dtype) == (current.shape, current.dtype)
        if not alike or 0 in current.stride() or current.data_ptr() in filled:
            return saved.to(current.device)
        filled.add(current.data_ptr())
        with torch.inference_mode():
            current.detach().copy_(saved)
        return current
    if type(saved) in (list, tuple) and type(current) in (list, tuple):
        paired = [poured(item, old, filled) for item, old in zip(saved, current, strict=False)]
        return type(saved)([*paired, *saved[len(paired) :]])
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in saved:
            if key in current:
                saved[key] = poured(saved[key], current[key], filled)
    return saved


def own_item(
    saved: PerRankValue, name: str, over: Sequence[str] | None, position: Position
) -> tuple[Axes | None, Blob | None]:
    """This rank's item, if it has one; but first the axes that it would need now, if the mesh has changed."""
    axes = varying_axes(name, over, position.mesh, position.ranks)
    if _divided(axes) == _divided(saved.axes):
        coordinates = unravel(position.mesh, position.place) if position.mesh else {RANK_AXIS: position.rank}
        item = saved.items[ravel(saved.axes, {axis: coordinates[axis] for axis in _divided(axes)})]
        return None, item and item[0]
    # Where either side knows no mesh, the same number of ranks is all that can be asked for.
    if over is None and RANK_AXIS in dict(axes + saved.axes) and len(saved.items) == position.ranks:
        return None, next((item[0] for item in saved.items if item and item[1] == position.rank), None)
    return axes, None


def _divided(axes: Axes) -> dict[str, int]:
    return {axis: size for axis, size in axes if size > 1}
