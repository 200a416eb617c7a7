"""Lets a command divide its work among the ranks that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from shardfmt.cli.output import progress_bar
from shardfmt.errors import RankError

if TYPE_CHECKING:
    from shardfmt.distributed.process_groups import Group
    from shardfmt.engine.progress import ProgressCallback

_SHELLS = {"sh", "bash", "dash", "zsh"}


class Launch(NamedTuple):
    """How this process takes part in a command."""

    group: "Group"
    reports: bool
    """Whether this is the rank that prints."""
    progress: "ProgressCallback | None"


@contextmanager
def launched(distributed: bool | None) -> Iterator[Launch]:
    """Join the other ranks for the length of a command. With `distributed=None`, do so under torchrun."""
    if distributed is None:
        distributed = _under_torchrun()
    if not distributed:
        with progress_bar() as progress:
            yield Launch(group=None, reports=True, progress=progress)
        return
    import torch.distributed as dist

    try:
        dist.init_process_group("gloo")
    except (RuntimeError, ValueError) as error:
        raise RankError(f"the ranks could not meet: {error}") from error
    try:
        with progress_bar(dist.get_rank() == 0) as progress:
            yield Launch(dist.group.WORLD, dist.get_rank() == 0, progress)
    finally:
        dist.destroy_process_group()


def _under_torchrun() -> bool:
    """Whether torchrun itself started this process, directly or through a shell.

    A command that one rank of a trainer runs inherits torchrun's variables too, and would wait for ever
    for the other ranks. Its parent then has those variables as well, which torchrun does not.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    try:
        parent = Path("/proc", str(os.getppid()))
        while (parent / "comm").read_text().strip() in _SHELLS:
            parent = _parent_of(parent)
        return b"TORCHELASTIC_RUN_ID=" not in (parent / "environ").read_bytes()
    except OSError:
        return True


def _parent_of(process: Path) -> Path:
    """The folder in /proc of a process's parent. `stat` reads `PID (NAME) STATE PARENT ...`."""
    after_name = (process / "stat").read_text().rpartition(")")[2]
    return Path("/proc", after_name.split()[1])
