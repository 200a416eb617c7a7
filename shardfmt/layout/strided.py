"""The split rules that a DTensor's placements stand for, strided shards included. It needs no torch.

For uneven sizes, FSDP2 over TP and `distribute_tensor` divide a strided shard differently, and the placements
do not say which made a tensor. So both readings are offered, and the ranks' real shapes decide.
"""

import math
from collections.abc import Sequence

from shardfmt.layout.boxes import Shape
from shardfmt.layout.mesh import Mesh
from shardfmt.layout.rules import Split, split_range

Splits = Sequence[tuple[Split, int]]
"""Each sharded placement in the order of the mesh's axes, with its split factor. A plain `Shard` has 1."""


def strided_readings(mesh: Mesh, shape: Shape, splits: Splits) -> list[list[Split]]:
    """The lists of rules that `splits` may mean, the likeliest first."""
    nested = nested_reading(mesh, splits)
    if nested is None:
        return [_interleaved(mesh, shape, splits)]

    def is_even(dim: int) -> bool:
        ranks = math.prod(mesh.sizes[rule.axis] for rule in nested if rule.dim == dim)
        return shape[dim] % ranks == 0

    if all(factor == 1 or is_even(rule.dim) for rule, factor in splits):
        return [nested]
    return [nested, _interleaved(mesh, shape, splits)]


def nested_reading(mesh: Mesh, splits: Splits) -> list[Split] | None:
    """FSDP2's reading: a strided shard is a plain split, made after those that its factor counts."""
    order: list[Split] = []
    for rule, factor in reversed(splits):
        position = 0
        while factor > 1 and position < len(order):
            earlier = order[position]
            position += 1
            if earlier.dim == rule.dim:
                factor, remainder = divmod(factor, mesh.sizes[earlier.axis])
                if remainder:
                    return None
        if factor != 1:
            return None
        order.insert(position, rule)
    return order


def _interleaved(mesh: Mesh, shape: Shape, splits: Splits) -> list[Split]:
    """`distribute_tensor`'s reading: a strided shard takes a part of each of several chunks."""
    rules: list[Split] = []
    for rule, factor in splits:
        if factor == 1:
            rules.append(rule)
            continue
        length = mesh.layout(shape, *rules).shape[rule.dim]
        ranges = [split_range(length, factor, index) for index in range(factor)]
        rules.append(Split(rule.axis, rule.dim, [stop - start for start, stop in ranges]))
    return rules
