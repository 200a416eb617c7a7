"""How a set of layouts covers their whole tensor."""

import math
from collections.abc import Iterator, Sequence

from shardfmt.errors import UsageError
from shardfmt.layout.boxes import Box, Shape, describe, partition
from shardfmt.layout.layout import Layout
from shardfmt.layout.mesh import Hint
from shardfmt.layout.planner import Planner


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
    """What is wrong with `hint`, unless each of `layouts` lies within one of the shards that it gives."""
    try:
        unmatched = {layout for layout in layouts if layout._real}
        for shard in hint.layouts(shape):
            unmatched.discard(shard)
            if not unmatched:
                return None
        rest = list(unmatched)
        planner = Planner(rest)
        for shard in hint.layouts(shape):
            for index, copies in planner.plan(shard).copies.items():
                if sum(math.prod(copy.size) for copy in copies) == rest[index]._real:
                    unmatched.discard(rest[index])
            if not unmatched:
                return None
    except UsageError as error:
        return f"its rules do not apply: {error}"
    return f"its rules do not give the piece {unmatched.pop()}"
