"""Named axes over ranks."""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from shardfmt.errors import UsageError
from shardfmt.layout.boxes import Shape
from shardfmt.layout.layout import Layout, as_shape
from shardfmt.layout.rules import Rule, apply_rules, chunk_count

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Axes = tuple[tuple[str, int], ...]

MAX_RANKS = 1 << 20
MAX_AXES = 16


class Hint(NamedTuple):
    """How a tensor's layouts were made, so that they can be made again at other sizes."""

    axes: Axes
    rules: tuple[Rule, ...]

    @property
    def weight(self) -> int:
        """A bound on the slice pairs of all its layouts, and so on the work of making them."""
        sizes = dict(self.axes)
        return math.prod(sizes[rule.axis] * chunk_count(rule) for rule in self.rules)

    def positions(self) -> Iterator[dict[str, tuple[int, int]]]:
        """Each position on the axes that the rules use, as `apply_rules` takes it."""
        used = [(name, size) for name, size in self.axes if any(rule.axis == name for rule in self.rules)]
        for indices in itertools.product(*(range(size) for _, size in used)):
            yield {name: (size, index) for (name, size), index in zip(used, indices, strict=True)}

    def layouts(self, shape: Shape) -> Iterator[Layout]:
        """The layout at each of those positions."""
        return (apply_rules(shape, self.rules, position) for position in self.positions())


class Mesh:
    """Ranks arranged on named axes. The last axis varies fastest, as in a torch `DeviceMesh`.

    Args:
        sizes: The size of each axis, in order.

    Raises:
        UsageError: If a size is not a positive integer, or there are too many axes or ranks.

    Example:
        >>> mesh = sf.Mesh(dp=2, tp=4)
        >>> mesh.coordinates(rank=6)
        {'dp': 1, 'tp': 2}
        >>> mesh.layout((8, 3), sf.Split("tp", 0), rank=6)
        <Layout (2, 3) of (8, 3): [0:2, 0:3] at [4:6, 0:3]>
    """

    def __init__(self, /, **sizes: int) -> None:
        try:
            self._axes: Axes = tuple((name, operator.index(size)) for name, size in sizes.items())
        except TypeError:
            raise UsageError(f"the sizes of a mesh are integers, not {sizes}") from None
        self.size: int = math.prod(size for _, size in self._axes)
        """The number of ranks."""
        if any(size < 1 for _, size in self._axes) or self.size > MAX_RANKS or len(sizes) > MAX_AXES:
            raise UsageError(
                f"a mesh has up to {MAX_AXES} axes of positive size and {MAX_RANKS} ranks, not {sizes}"
            )
        self._places: dict[int, int] | None = None  # rank to row-major place, where those differ

    @classmethod
    def from_ranks(cls, names: Sequence[str], ranks: Any) -> Mesh:
        """Make a mesh from nested lists (or an array) of ranks, with one level for each name.

        Raises:
            UsageError: If the ranks are not distinct integers that form a full grid.

        Example:
            >>> sf.Mesh.from_ranks(["dp", "tp"], [[0, 2], [1, 3]]).coordinates(rank=2)
            {'dp': 0, 'tp': 1}
        """
        level = [ranks.tolist() if hasattr(ranks, "tolist") else ranks]
        sizes = {}
        for name in names:
            if not all(isinstance(row, Sequence) and len(row) == len(level[0]) > 0 for row in level):
                raise UsageError(f"the ranks do not form a full grid with the axes {tuple(names)}")
            sizes[name] = len(level[0])
            level = [item for row in level for item in row]
        mesh = cls(**sizes)
        all_integers = all(isinstance(rank, Integral) for rank in level)
        if not (all_integers and len(set(level)) == len(level) == mesh.size):
            raise UsageError(f"a mesh needs distinct axis names and distinct ranks, nested {len(names)} deep")
        mesh._places = {int(rank): place for place, rank in enumerate(level)}
        return mesh

    @classmethod
    def from_device_mesh(cls, device_mesh: DeviceMesh) -> Mesh:
        """Make a mesh with the ranks and axes of a `DeviceMesh`. Unnamed axes are `dim0`, `dim1`, ..."""
        names = device_mesh.mesh_dim_names or [f"dim{index}" for index in range(device_mesh.ndim)]
        return cls.from_ranks(names, device_mesh.mesh)

    @property
    def sizes(self) -> Mapping[str, int]:
        """The size of each axis, in order."""
        return dict(self._axes)

    def coordinates(self, rank: int | None = None) -> dict[str, int]:
        """Return the index of `rank` on each axis. `rank` defaults to this process's rank, or 0.

        Raises:
            UsageError: If the rank is not on the mesh.
        """
        if rank is None:
            rank = current_rank()
        place = rank if self._places is None else self._places.get(rank, -1)
        if not 0 <= place < self.size:
            raise UsageError(f"rank {rank} is not in {self}; pass rank=, or use Mesh.from_ranks")
        return unravel(self._axes, place)

    def layout(self, shape: Sequence[int], *rules: Rule, rank: int | None = None) -> Layout:
        """Return the part of a tensor that a rank holds.

        Args:
            shape: The shape of the whole tensor.
            rules: How it is divided. Each rule applies to the result of the one before. With none, every rank
                holds all of it.
            rank: By default this process's rank, or 0.

        Raises:
            UsageError: If a rule does not fit the shape or the mesh, or would cut a unit.
        """
        place = tuple(self.coordinates(rank).values())
        if not all(isinstance(rule, Rule) for rule in rules):
            raise UsageError(f"rules are Split and Flat objects, not {rules}")
        return _layout(self, as_shape(shape), rules, place)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mesh) or self._axes != other._axes:
            return False
        return self._places == other._places or self._ranks() == other._ranks()

    def _ranks(self) -> list[int]:
        return list(self._places or range(self.size))

    def __hash__(self) -> int:
        return hash(self._axes)

    def __repr__(self) -> str:
        return f"Mesh({describe_axes(self._axes)})"


@lru_cache(maxsize=4096)
def _layout(mesh: Mesh, shape: Shape, rules: tuple[Rule, ...], place: tuple[int, ...]) -> Layout:
    position = {name: (size, index) for (name, size), index in zip(mesh._axes, place, strict=True)}
    layout = apply_rules(shape, rules, position)
    layout.mesh, layout.rules, layout._hint = mesh, rules, Hint(mesh._axes, rules)
    return layout


def current_rank() -> int:
    distributed = sys.modules.get("torch.distributed")  # a process that has not imported it has no rank
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return 0


def unravel(axes: Axes, place: int) -> dict[str, int]:
    """The coordinates of a row-major place."""
    indices = []
    for name, size in reversed(axes):
        place, index = divmod(place, size)
        indices.append((name, index))
    return dict(reversed(indices))


def ravel(axes: Axes, coordinates: Mapping[str, int]) -> int:
    """The row-major place of `coordinates`. An axis that they lack counts as index 0."""
    place = 0
    for name, size in axes:
        place = place * size + coordinates.get(name, 0)
    return place


def describe_axes(axes: Axes) -> str:
    return ", ".join(f"{name}={size}" for name, size in axes)
