"""nanotron's ZeRO-1: each tp shard is flattened and cut into one range for each data replica."""

from functools import lru_cache

from shardfmt.layout import Flat, Layout
from shardfmt.layout.layout import with_flat_range
from shardfmt.layout.rules import split_range

FLAT = Flat("dp", balanced=True)
ZERO_TYPE = "ZeroDistributedOptimizer"


@lru_cache(maxsize=1 << 14)  # the layers of a model are alike, so they share these
def flat_layout(shard: Layout, dp: int, replica: int) -> Layout:
    """The range of a flattened tp shard that one data replica has."""
    return with_flat_range(shard, split_range(shard._numel, dp, replica, FLAT.balanced))
