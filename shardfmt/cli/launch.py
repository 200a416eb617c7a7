"""Lets a command divide its work among the ranks that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from shardfmt.cli.output import progress_bar
from shardfmt.errors import RankError

if TYPE_CHECKING:
    from shardfmt.engine.groups import Group
    from shardfmt.engine.meter import ProgressCallback

_SHELLS = {"sh", "bash", "dash", "zsh"}


class Launch(NamedTuple):
    group: "Group"
    reports: bool
    """Whether this is the rank that prints."""
    progress: "ProgressCallback | None"


@contextmanager
def launched(distributed: bool | None) -> Iterator[Launch]:
    if not (_under_torchrun() if distributed is None else distributed):
        with progress_bar() as progress:
            yield Launch(None, True, progress)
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
    """A command that one rank of a trainer runs inherits the same variables, and would wait for ever."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    try:
        parent = Path("/proc", str(os.getppid()))
        while (parent / "comm").read_text().strip() in _SHELLS:
            parent = Path("/proc", (parent / "stat").read_text().rpartition(")")[2].split()[1])
        return b"TORCHELASTIC_RUN_ID=" not in (parent / "environ").read_bytes()
    except OSError:
        return True
