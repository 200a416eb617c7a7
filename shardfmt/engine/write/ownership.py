"""Who holds which elements of each tensor, from the ranks' local plans. Finds holes and disagreements."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from shardfmt.engine.write.local_plan import LocalPlan, Schema, by_schema
from shardfmt.errors import MismatchError, itemize, name_ranks
from shardfmt.format.dtypes import BY_CODE, DType
from shardfmt.layout import Box, Hint, Layout, Shape
from shardfmt.layout.boxes import describe
from shardfmt.layout.cover import cells
from shardfmt.layout.layout import box_layout

_MOST_PROBLEMS = 20


class Owner(NamedTuple):
    """A rank that holds a shard of a tensor."""

    rank: int
    member: int
    """Which of a tensor's `indices` applies to this rank."""


class PlannedPiece(NamedTuple):
    """A piece to store, and the ranks that could write it. It is their shard, or just `box` of it."""

    layout: Layout
    box: Box | None
    owners: list[Owner]


class Partition:
    """How a tensor is divided into pieces that do not overlap. Tensors that are sharded alike share one.

    `shards` gives the ranks that hold each layout. Where shards overlap, the first keeps the elements.
    """

    def __init__(
        self, shape: Shape, hint: Hint | None, shards: dict[Layout, list[Owner]], partial: bool
    ) -> None:
        self.shape, self.hint = shape, hint
        self.hole: Box | None = None
        """Some elements that no rank holds."""
        self.replicas: list[tuple[Box | None, list[Owner]]] = []
        """The ranks that must agree: on their whole shards, or on a box where their shards overlap."""
        self.parts: list[PlannedPiece] = []

        layouts = list(shards)
        owners = [sorted(ranks) for ranks in shards.values()]
        self.replicas += [(None, ranks) for ranks in owners if len(ranks) > 1]
        kept_cells: list[list[Box]] = [[] for _ in layouts]
        trimmed: set[int] = set()
        for cell, covering in cells(shape, layouts):
            if covering:
                kept_cells[covering[0]].append(cell)
            elif not partial and self.hole is None:
                self.hole = cell
            if len(covering) > 1:
                trimmed.update(covering[1:])
                self.replicas.append((cell, [owners[index][0] for index in covering]))

        for index, layout in enumerate(layouts):
            if index in trimmed:
                self.parts += [
                    PlannedPiece(box_layout(shape, box), box, owners[index]) for box in kept_cells[index]
                ]
            else:
                self.parts.append(PlannedPiece(layout, None, owners[index]))


class TensorOwners(msgspec.Struct, gc=False):
    """One tensor of a save, and who holds which of its elements."""

    name: str
    dtype: DType
    partition: Partition
    indices: list[int]
    """Its index in each of the schemas that list it."""
    lenient: bool
    """Whether its replicas may differ."""


class _SchemaEntry(msgspec.Struct, frozen=True, gc=False):
    """How one schema lists a tensor, apart from its name and its index."""

    group: int
    """Which of the distinct schemas."""
    slot: int
    dtype: str
    lenient: bool


class _Kind(NamedTuple):
    """What all tensors that are listed alike have in common."""

    dtype: DType
    partition: Partition
    lenient: bool


def merge_aliases(schemas: Sequence[Schema]) -> dict[str, str]:
    """Every rank's aliases, each leading straight to the name that is stored."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while name in parents:
            name = parents[name]
        return name

    for schema in schemas:
        for alias, target in schema.aliases:
            if root(alias) != root(target):
                parents[root(alias)] = root(target)
    return {alias: root(alias) for alias in parents}


def find_owners(
    local_plans: Mapping[int, LocalPlan], partial: bool = False
) -> tuple[list[TensorOwners], dict[str, str]]:
    """The tensors in order, and their aliases. Only a `partial` set of ranks may leave holes."""
    groups = by_schema(local_plans.items())
    aliases = merge_aliases([schema for schema, _ in groups])
    listings: defaultdict[str, list[_SchemaEntry]] = defaultdict(list)
    indices: defaultdict[str, list[int]] = defaultdict(list)
    for group, (schema, _) in enumerate(groups):
        for index, spec in enumerate(schema.tensors):
            name = aliases.get(spec.name, spec.name)
            listings[name].append(_SchemaEntry(group, spec.slot, spec.dtype, spec.lenient))
            indices[name].append(index)

    finder = _KindFinder(groups, local_plans, partial)
    tensors, problems = [], []
    for (name, listed), own_indices in zip(listings.items(), indices.values(), strict=True):
        kind = finder[tuple(listed)]
        if isinstance(kind, str):
            problems.append(f"{name}: {kind}")
        else:
            tensors.append(TensorOwners(name, kind.dtype, kind.partition, own_indices, kind.lenient))
    refuse(problems)
    return tensors, aliases


class _KindFinder(dict[tuple[_SchemaEntry, ...], _Kind | str]):
    """Maps the listings of a tensor to its kind, or to what is wrong with it. Each is worked out once."""

    def __init__(
        self, groups: list[tuple[Schema, list[int]]], local_plans: Mapping[int, LocalPlan], partial: bool
    ) -> None:
        self._groups, self._local_plans, self._partial = groups, local_plans, partial
        self._partitions: dict[tuple[tuple[int, int], ...], Partition | str] = {}

    def __missing__(self, listed: tuple[_SchemaEntry, ...]) -> _Kind | str:
        self[listed] = self._find(listed)
        return self[listed]

    def _find(self, listed: tuple[_SchemaEntry, ...]) -> _Kind | str:
        ranks_by_dtype: defaultdict[object, list[int]] = defaultdict(list)
        for item in listed:
            ranks_by_dtype[BY_CODE[item.dtype]] += self._groups[item.group][1]
        if len(ranks_by_dtype) > 1:
            return _disagreement("dtype", ranks_by_dtype)
        slots = tuple([(item.group, item.slot) for item in listed])
        if slots not in self._partitions:  # tensors of several dtypes may share one
            members = [(*self._groups[group], slot) for group, slot in slots]
            self._partitions[slots] = _divide(members, self._local_plans, self._partial)
        partition = self._partitions[slots]
        if isinstance(partition, str):
            return partition
        return _Kind(BY_CODE[listed[0].dtype], partition, all(item.lenient for item in listed))


def _divide(
    members: Sequence[tuple[Schema, list[int], int]], local_plans: Mapping[int, LocalPlan], partial: bool
) -> Partition | str:
    """The partition of a tensor, or what is wrong with it. Each member is a schema, its ranks and a slot."""
    shards: defaultdict[Layout, list[Owner]] = defaultdict(list)
    for member, (_, ranks, slot) in enumerate(members):
        for rank in ranks:
            shards[local_plans[rank].layouts[slot]].append(Owner(rank, member))
    shapes: defaultdict[object, list[int]] = defaultdict(list)
    for layout, owners in shards.items():
        shapes[layout.unsharded_shape] += [owner.rank for owner in owners]
    if len(shapes) > 1:
        return _disagreement("unsharded shape", shapes)
    shape = next(iter(shards)).unsharded_shape
    hints = {schema.hints[slot] for schema, _, slot in members}
    hint = hints.pop() if len(hints) == 1 else None
    not_empty = {layout: owners for layout, owners in shards.items() if layout._real}
    partition = Partition(shape, hint, not_empty, partial)
    if partition.hole is not None:
        rest = name_ranks(shapes[shape])
        return f"no rank holds the elements {describe(partition.hole)}; the rest is on {rest}"
    return partition


def _disagreement(what: str, ranks: Mapping[object, list[int]]) -> str:
    sides = [f"{value} on {name_ranks(owners)}" for value, owners in list(ranks.items())[:4]]
    return f"its {what} is {', but '.join(sides)}"


def refuse(problems: Sequence[str]) -> None:
    """Raise a `MismatchError` that lists the first of `problems`, if there are any."""
    if problems:
        more = [f"and {len(problems) - _MOST_PROBLEMS} more"] if len(problems) > _MOST_PROBLEMS else []
        headline = "the ranks' states do not form one checkpoint, so nothing was committed"
        raise MismatchError(itemize(headline, [*problems[:_MOST_PROBLEMS], *more]))
