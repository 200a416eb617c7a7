"""From a process group to this process's place among its ranks."""

from __future__ import annotations

import os
import sys
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from shardfmt.distributed.kv_store import StoreClient
from shardfmt.distributed.team import RankContext
from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | Literal['self'] | None"


class _GroupState:
    """What this process keeps for as long as a process group lives."""

    def __init__(self, group: ProcessGroup) -> None:
        from shardfmt.torch_compat import group_store

        self.pid = os.getpid()
        self.client = StoreClient(group_store(group), group.size())
        self.contexts: dict[str, RankContext] = {}


_groups: weakref.WeakKeyDictionary[ProcessGroup, _GroupState] = weakref.WeakKeyDictionary()


def resolve_group(group: Group) -> ProcessGroup | None:
    """The process group meant by `group`, or None when this process works alone."""
    dist = sys.modules.get("torch.distributed")  # a process that has not imported it has no groups
    running = dist is not None and dist.is_available() and dist.is_initialized()
    if group == "self" or (group is None and not running):
        return None
    chosen: Any = group
    if dist is not None and group is None:
        chosen = dist.group.WORLD
    if dist is None or not running or not isinstance(chosen, dist.ProcessGroup):
        raise UsageError(f"group is a process group that this rank belongs to, 'self' or None, not {group!r}")
    return chosen if chosen.size() > 1 else None


def rank_context(group: Group, channel: str = "main") -> RankContext:
    """This process's place in `group`. Operations on different channels may overlap in time.

    It makes no request to the group's store.
    """
    chosen = resolve_group(group)
    if chosen is None:
        return RankContext()
    state = _groups.get(chosen)
    if state is None or state.pid != os.getpid():  # a forked child must not use its parent's connections
        state = _groups[chosen] = _GroupState(chosen)
    if channel not in state.contexts:
        from shardfmt.torch_compat import count_collectives

        count = partial(count_collectives, weakref.proxy(chosen))  # the state must not keep its group alive
        state.contexts[channel] = RankContext(state.client, chosen.rank(), chosen.size(), channel, count)
    return state.contexts[channel]
