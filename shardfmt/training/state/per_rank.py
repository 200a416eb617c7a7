"""This rank's place on the mesh, and the state that belongs to that place."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy
import torch

from shardfmt import torch_compat
from shardfmt.distributed.team import RankContext
from shardfmt.engine.write.assign_values import RANK_AXIS, varying_axes
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Blob, PerRankValue
from shardfmt.layout import Axes, Mesh
from shardfmt.layout.mesh import ravel, unravel
from shardfmt.training.adapters.dtensor import mesh_of
from shardfmt.training.state.in_place import Reserve, copy_into
from shardfmt.training.state.live_types import update_in_place
from shardfmt.training.state.optimizer_protocol import is_stateful
from shardfmt.training.state.random_state import RandomState, try_global_state
from shardfmt.training.state.wrappers import PerRank


class _GeneratorAccess(NamedTuple):
    """How to read and set the state of one kind of random generator."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


# The method that refills each kind of mutable container, once it is cleared.
_CONTAINERS: dict[Any, str] = {
    list: "extend",
    deque: "extend",
    bytearray: "extend",
    dict: "update",
    set: "update",
}
_GENERATORS = {
    torch.Generator: _GeneratorAccess(torch.Generator.get_state, torch.Generator.set_state),
    random.Random: _GeneratorAccess(lambda it: it.getstate(), lambda it, state: it.setstate(state)),
    numpy.random.Generator: _GeneratorAccess(
        lambda it: it.bit_generator.state, lambda it, state: setattr(it.bit_generator, "state", state)
    ),
    numpy.random.RandomState: _GeneratorAccess(
        lambda it: it.get_state(legacy=False), numpy.random.RandomState.set_state
    ),
}


class Position(NamedTuple):
    """Where this rank is: on the mesh, if one is known, and in its group."""

    mesh: Axes
    place: int
    """Its row-major index on the mesh."""
    rank: int
    ranks: int


def find_position(given: Any, seen: Iterable[Mesh], context: RankContext) -> Position:
    """On the `given` mesh, or else on the first of those `seen` in the state that spans the group."""
    if given is not None:
        if not isinstance(given, Mesh) and not hasattr(given, "mesh_dim_names"):
            raise UsageError(f"mesh is a Mesh or a DeviceMesh, not {given!r}")
        return _position(given if isinstance(given, Mesh) else mesh_of(given), context)
    for mesh in seen:
        with suppress(UsageError):  # this rank is not on it
            if mesh.size == context.size:
                return _position(mesh, context)
    return Position((), 0, context.rank, context.size)


def _position(mesh: Mesh, context: RankContext) -> Position:
    """A mesh that has the group's size and no ranks of its own numbers the ranks as the group does."""
    follows_group = mesh._places is None and mesh.size == context.size
    coordinates = mesh.coordinates(context.rank if follows_group else None)
    return Position(mesh._axes, ravel(mesh._axes, coordinates), context.rank, context.size)


def _generator(value: object) -> _GeneratorAccess | None:
    return next((access for kind, access in _GENERATORS.items() if isinstance(value, kind)), None)


def is_plain_value(wrapper: PerRank) -> bool:
    """Whether it holds data, and not a generator or an object that loads its own state."""
    return _generator(wrapper.value) is None and not is_stateful(wrapper.value)


def capture(wrapper: PerRank) -> Any:
    """What to save for this rank."""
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


def restore(wrapper: PerRank, saved: Any, reserve: Reserve) -> None:
    """Load this rank's state, in place wherever that can be done: a trainer may have dropped the wrapper."""
    value, wrapper.saved = wrapper.value, None
    if access := _generator(value):
        access.set(value, saved)
    elif is_stateful(value):
        torch_compat.forget_idle_iterator(value)
        value.load_state_dict(saved)
    else:
        loaded = update_in_place(value, copy_into(saved, value, reserve))
        if loaded is not value and not refill(value, loaded):
            wrapper.value = loaded


def refill(value: Any, saved: Any) -> bool:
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
    """Find this rank's item of a per-rank value.

    Returns the axes that the value would need now if the mesh has changed, and else None; and the item, if
    there is one.
    """
    axes = varying_axes(name, over, position.mesh, position.ranks)
    if _divided(axes) == _divided(saved.axes):
        coordinates = unravel(position.mesh, position.place) if position.mesh else {RANK_AXIS: position.rank}
        item = saved.items[ravel(saved.axes, {axis: coordinates[axis] for axis in _divided(axes)})]
        return None, None if item is None else item[0]
    # Where either side knows no mesh, the same number of ranks is all that can be asked for.
    if over is None and RANK_AXIS in dict(axes + saved.axes) and len(saved.items) == position.ranks:
        by_rank = {rank: blob for blob, rank in filter(None, saved.items)}
        return None, by_rank.get(position.rank)
    return axes, None


def _divided(axes: Axes) -> dict[str, int]:
    return {axis: size for axis, size in axes if size > 1}
