"""This rank's place on the mesh, and the state that belongs to that place."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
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
from shardfmt.training.pour import Claim, poured
from shardfmt.training.random_state import RandomState, try_global_state
from shardfmt.training.tree import is_stateful
from shardfmt.training.wrappers import PerRank


class _Access(NamedTuple):
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


_CONTAINERS: dict[Any, str] = {
    list: "extend",
    deque: "extend",
    bytearray: "extend",
    dict: "update",
    set: "update",
}
_GENERATORS = {
    torch.Generator: _Access(torch.Generator.get_state, torch.Generator.set_state),
    random.Random: _Access(lambda it: it.getstate(), lambda it, state: it.setstate(state)),
    numpy.random.Generator: _Access(
        lambda it: it.bit_generator.state, lambda it, state: setattr(it.bit_generator, "state", state)
    ),
    numpy.random.RandomState: _Access(
        lambda it: it.get_state(legacy=False), numpy.random.RandomState.set_state
    ),
}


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


def _generator(value: object) -> _Access | None:
    return next((access for kind, access in _GENERATORS.items() if isinstance(value, kind)), None)


def capture(wrapper: PerRank) -> Any:
    value = wrapper.value
    if access := _generator(value):
        return access.get(value)
    return value.state_dict() if is_stateful(value) else value


def refusal(wrapper: PerRank, saved: Any) -> str | None:
    """Why a generator would not take `saved` as its state, found by trying it on a copy."""
    try:
        if isinstance(wrapper, RandomState):
            try_global_state(saved)
        elif access := _generator(wrapper.value):
            access.set(copy.deepcopy(wrapper.value), saved)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return f"what was saved is no state of this generator ({error})"
    return None


def restore(wrapper: PerRank, saved: Any, claim: Claim) -> None:
    """In place wherever that can be done, since a trainer may well have dropped the wrapper."""
    value, wrapper.saved = wrapper.value, None
    if access := _generator(value):
        access.set(value, saved)
    elif is_stateful(value):
        value.load_state_dict(saved)
    elif not _refill(value, saved := poured(saved, value, claim)):
        wrapper.value = saved


def _refill(value: Any, saved: Any) -> bool:
    """Give a mutable container the content of `saved`, if that is of its kind."""
    if isinstance(value, numpy.ndarray) and isinstance(saved, numpy.ndarray):
        if fits := value.flags.writeable and (value.shape, value.dtype) == (saved.shape, saved.dtype):
            value[...] = saved
        return fits
    for kind, add in _CONTAINERS.items():
        if isinstance(value, kind) and isinstance(saved, kind):
            value.clear()
            getattr(value, add)(saved)
            return True
    return False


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
