"""Recovers a split rule from slice pairs of the kind that nanotron writes."""

from collections.abc import Sequence

from shardfmt.errors import UsageError
from shardfmt.layout.layout import Layout, SlicesPair
from shardfmt.layout.rules import Split, apply_rules


def infer_split(
    pairs: Sequence[SlicesPair], layout: Layout, axis: str, ranks: int, index: int
) -> Split | None:
    """The even split that gives rank `index` of `ranks` this layout, or None if there is none.

    `pairs` are the layout's pairs as they were written: the split dimension is the one whose slices have
    numbers, which shows it even when one rank holds everything.
    """
    dims = {dim for pair in pairs for dim, part in enumerate(pair.global_slices) if part.stop is not None}
    if len(dims) != 1:
        return None
    dim = dims.pop()
    chunks = tuple((whole[dim][1] - whole[dim][0]) * ranks for _, whole in layout._boxes)
    rule = Split(axis, dim, chunks if len(chunks) > 1 else None, unit=1)
    try:
        replayed = apply_rules(layout.unsharded_shape, [rule], {axis: (ranks, index)})
    except UsageError:
        return None
    return rule if replayed == layout else None
