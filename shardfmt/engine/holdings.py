"""Who holds which elements of each tensor, from the ranks' offers. Finds holes and disagreements."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardfmt.engine.offers import Offer, Schema, by_schema
from shardfmt.errors import MismatchError, itemize, name_ranks
from shardfmt.format.dtypes import BY_CODE, DType
from shardfmt.layout import Box, Hint, Layout, Shape
from shardfmt.layout.boxes import describe
from shardfmt.layout.cover import cells
from shardfmt.layout.layout import box_layout

_MOST_PROBLEMS = 20


class Holder(NamedTuple):
    rank: int
    member: int
    """Which of a tensor's `indices` applies to this rank."""


class Part(NamedTuple):
    """A piece to store, and the ranks that could. It is their shard, or just `box` of it."""

    layout: Layout
    box: Box | None
    holders: list[Holder]


class Division:
    """How tensors that are held alike are divided. Worked out once for all of them."""

    def __init__(
        self, shape: Shape, hint: Hint | None, held: dict[Layout, list[Holder]], partial: bool
    ) -> None:
        self.shape, self.hint = shape, hint
        self.hole: Box | None = None
        layouts, holders = list(held), [sorted(ranks) for ranks in held.values()]
        self.replicas: list[tuple[Box | None, list[Holder]]] = [(None, h) for h in holders if len(h) > 1]
        """The ranks that must agree: on their whole shards, or on a box where their shards overlap."""
        owned: list[list[Box]] = [[] for _ in layouts]
        trimmed: set[int] = set()
        for cell, over in cells(shape, layouts):
            if over:
                owned[over[0]].append(cell)
            elif not partial:
                self.hole = self.hole or cell
            if len(over) > 1:
                trimmed.update(over[1:])
                self.replicas.append((cell, [holders[index][0] for index in over]))
        self.parts = [
            Part(layout if box is None else box_layout(shape, box), box, holders[index])
            for index, layout in enumerate(layouts)
            for box in (owned[index] if index in trimmed else [None])
        ]


class Holding(NamedTuple):
    name: str
    dtype: DType
    division: Division
    indices: list[int]
    """Its index in each of the schemas that offer it."""
    lenient: bool


class _Member(NamedTuple):
    group: int
    position: int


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


def find_holdings(offers: Mapping[int, Offer], partial: bool = False) -> tuple[list[Holding], dict[str, str]]:
    """The tensors in order, and their aliases. Only a `partial` set of ranks may leave holes."""
    groups = by_schema(offers.items())
    aliases = merge_aliases([schema for schema, _ in groups])
    members: defaultdict[str, list[_Member]] = defaultdict(list)
    for group, (schema, _) in enumerate(groups):
        for position, tensor in enumerate(schema.tensors):
            members[aliases.get(tensor.name, tensor.name)].append(_Member(group, position))
    divisions: dict[tuple[tuple[int, int], ...], Division | str] = {}
    holdings, problems = [], []
    for name, offered in members.items():
        tensors = [groups[group][0].tensors[position] for group, position in offered]
        key = tuple([(group, tensor.slot) for (group, _), tensor in zip(offered, tensors, strict=True)])
        if key not in divisions:
            divisions[key] = _divide([(*groups[group], slot) for group, slot in key], offers, partial)
        division = divisions[key]
        if len(tensors) > 1 and len({tensor.dtype for tensor in tensors}) > 1:
            ranks: defaultdict[object, list[int]] = defaultdict(list)
            for (group, _), tensor in zip(offered, tensors, strict=True):
                ranks[BY_CODE[tensor.dtype]] += groups[group][1]
            division = _disagreement("dtype", ranks)
        if isinstance(division, str):
            problems.append(f"{name}: {division}")
        else:
            indices, lenient = [position for _, position in offered], all(t.lenient for t in tensors)
            holdings.append(Holding(name, BY_CODE[tensors[0].dtype], division, indices, lenient))
    refuse(problems)
    return holdings, aliases


def _divide(
    members: Sequence[tuple[Schema, list[int], int]], offers: Mapping[int, Offer], partial: bool
) -> Division | str:
    """The division, or what is wrong with it."""
    held: defaultdict[Layout, list[Holder]] = defaultdict(list)
    for member, (_, ranks, slot) in enumerate(members):
        for rank in ranks:
            held[offers[rank].layouts[slot]].append(Holder(rank, member))
    shapes: defaultdict[object, list[int]] = defaultdict(list)
    for layout, holders in held.items():
        shapes[layout.unsharded_shape] += [holder.rank for holder in holders]
    if len(shapes) > 1:
        return _disagreement("unsharded shape", shapes)
    shape, hints = next(iter(held)).unsharded_shape, {schema.hints[slot] for schema, _, slot in members}
    real = {layout: holders for layout, holders in held.items() if layout._real}
    division = Division(shape, hints.pop() if len(hints) == 1 else None, real, partial)
    if division.hole is not None:
        rest = name_ranks(shapes[shape])
        return f"no rank holds the elements {describe(division.hole)}; the rest is on {rest}"
    return division


def _disagreement(what: str, ranks: Mapping[object, list[int]]) -> str:
    sides = [f"{value} on {name_ranks(holders)}" for value, holders in list(ranks.items())[:4]]
    return f"its {what} is {', but '.join(sides)}"


def refuse(problems: Sequence[str]) -> None:
    if problems:
        more = [f"and {len(problems) - _MOST_PROBLEMS} more"] if len(problems) > _MOST_PROBLEMS else []
        headline = "the ranks' states do not form one checkpoint, so nothing was committed"
        raise MismatchError(itemize(headline, [*problems[:_MOST_PROBLEMS], *more]))
