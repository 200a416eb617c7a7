"""How a set of layouts covers their whole tensor."""

import math
from collections.abc import Iterator, Sequence

from shardfmt.errors import UsageError
from shardfmt.layout.boxes import Box, Shape, describe, partition
from shardfmt.layout.layout import Layout
from shardfmt.layout.mesh import Hint
from shardfmt.layout.planner import Planner
from shardfmt.layout.rules import apply_rules


def cells(shape: Shape, layouts: Sequence[Layout]) -> Iterator[tuple[Box, list[int]]]:
    """Cut the tensor into boxes, each with the indices of the layouts that hold it."""
    boxes = [region.box for layout in layouts for region in layout._regions]
    owners = [index for index, layout in enumerate(layouts) for _ in layout._regions]
    for cell, members in partition(shape, boxes):
        yield cell, [owners[member] for member in members]


def cover_fault(shape: Shape, layouts: Sequence[Layout], *, holes_allowed: bool = False) -> str | None:
    """What keeps `layouts` from holding every element exactly once, if anything does."""
    for cell, holders in cells(shape, layouts):
        if len(holders) > 1:
            return f"several pieces hold the elements {describe(cell)}"
        if not holders and not holes_allowed:
            return f"no piece holds the elements {describe(cell)}"
    return None


def hint_fault(hint: Hint, shape: Shape, layouts: Sequence[Layout]) -> str | None:
    """What is wrong with `hint`, unless each of `layouts` lies within one of the shards that it gives.

    The layouts must not overlap. A position at which the rules do not apply gives no shard.
    """
    pieces = [layout for layout in layouts if layout._real]
    unmatched = dict.fromkeys(pieces)
    planner = None
    failure = None
    for position in hint.positions():
        if not unmatched:
            break
        try:
            shard = apply_rules(shape, hint.rules, position)
        except UsageError as error:
            failure = failure or f"its rules do not apply: {error}"
            continue
        if shard in unmatched:
            del unmatched[shard]
        elif shard._real:
            planner = planner or Planner(pieces)
            for index, copies in planner.plan(shard).copies.items():
                if sum(math.prod(copy.size) for copy in copies) == pieces[index]._real:
                    unmatched.pop(pieces[index], None)
    if not unmatched:
        return None
    return failure or f"its rules do not give the piece {next(iter(unmatched))}"
