"""Looks into states and checkpoints whose contents are up to the user of a trainer."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import torch
from torch.distributed.tensor import DTensor

import shardfmt as sf


def top_level_keys(checkpoint: sf.Checkpoint) -> list[str]:
    """The keys of the state that was saved."""
    names = [*checkpoint.tensors, *checkpoint.values]
    return list(dict.fromkeys(unquote(name.partition("/")[0]) for name in names))


class Receiver:
    """Stands in a state for one key, and receives all that was saved under it, with whole tensors."""

    def __init__(self) -> None:
        self.value: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, value: Any) -> None:
        self.value = value


def needs_every_rank(item: object) -> bool:
    """Whether `item` may hold shards, or state that each rank has for itself.

    Trainers save all else from rank 0 alone, so it may differ between ranks, as a running loss does.
    """
    if isinstance(item, Mapping):
        return any(map(needs_every_rank, item.values()))
    if isinstance(item, list | tuple):
        return any(map(needs_every_rank, item))
    ours = sf.PerRank | sf.Shard | sf.Stages | sf.OptimizerState
    # A scheduler's lists follow its optimizer's groups, which every rank describes.
    theirs = torch.nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | DTensor
    if isinstance(item, ours | theirs):
        return True
    return hasattr(item, "state_dict") and needs_every_rank(item.state_dict())
