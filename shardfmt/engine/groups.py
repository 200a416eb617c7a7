"""From a process group to this process's seat in the job's key-value store."""

from __future__ import annotations

import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from shardfmt.engine.team import Seat
from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | Literal['self'] | None"

_connections: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], Any]] = weakref.WeakKeyDictionary()


def resolve_group(group: Group) -> ProcessGroup | None:
    """The process group meant by `group`, or None when this process works alone."""
    dist = sys.modules.get("torch.distributed")  # a process that has not imported it has no groups
    running = dist is not None and dist.is_available() and dist.is_initialized()
    if group == "self" or (group is None and not running):
        return None
    chosen: Any = dist.group.WORLD if dist and group is None else group
    if dist is None or not running or not isinstance(chosen, dist.ProcessGroup):
        raise UsageError(f"group is a process group that this rank belongs to, 'self' or None, not {group!r}")
    return chosen if chosen.size() > 1 else None


def take_seat(group: Group, channel: str = "main") -> Seat:
    """Each channel has its own connection, so it never waits behind the trainer's use of the store."""
    chosen = resolve_group(group)
    if chosen is None:
        return Seat(channel=channel)
    boards = _connections.setdefault(chosen, {})
    key = (os.getpid(), channel)
    if key not in boards:
        store: Any = chosen.get_group_store()
        boards[key] = store.clone()
    return Seat(boards[key], chosen.rank(), chosen.size(), channel)
