"""Lets the copy of parameters and optimizer state run beside the next forward and backward pass.

Those passes only read them. The step of any `torch.optim.Optimizer` is made to wait for the copy, on the
device.
"""

import os
import threading
from collections.abc import Mapping
from functools import cache

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardfmt.errors import UsageError, list_some
from shardfmt.torch_compat import version_of
from shardfmt.training.device.streams import QueuedCopies


class OverlappedCopies:
    """Copies that are still under way after `async_save` has returned.

    Args:
        watched: By name, the tensor objects through which the trainer could change what is being copied.
            Holding them also keeps their memory from being reused.
    """

    def __init__(self, copies: QueuedCopies, watched: Mapping[str, list[torch.Tensor]]) -> None:
        self._copies = copies
        self._watched = watched
        self._versions: dict[str, list[int]] | None = self._read_versions()
        """None once later changes can do no harm."""
        self._changed: list[str] = []
        self._lock = threading.Lock()
        _hook_optimizers()
        _under_way.append(self)

    def before_step(self) -> None:
        self._stop_watching()
        self._copies.hold_back_current_stream()

    def wait(self) -> None:
        """Wait for the copies, and let go of the trainer's tensors."""
        if not self._watched:
            return
        try:
            self._copies.wait()
            self._stop_watching()
        finally:
            _under_way.remove(self)
            self._watched = {}

    def check(self) -> None:
        """Raise if a tensor was written to while it may have been half copied."""
        if self._changed:
            raise UsageError(
                f"{list_some(self._changed)} changed in place before the optimizer's step, while "
                "overlap=True was still copying; nothing was committed. Save without overlap"
            )

    def _read_versions(self) -> dict[str, list[int]]:
        return {name: list(map(version_of, tensors)) for name, tensors in self._watched.items()}

    def _stop_watching(self) -> None:
        with self._lock:
            if self._versions is not None:
                now = self._read_versions()
                self._changed = [name for name in now if now[name] != self._versions[name]]
                self._versions = None


_under_way: list[OverlappedCopies] = []
os.register_at_fork(after_in_child=_under_way.clear)


@cache
def _hook_optimizers() -> None:
    """Hook into all optimizers, since a state may leave its own out.

    The hook stays for good: it could not be removed safely while the trainer's thread runs through the hooks.
    """

    def before_step(*_: object) -> None:
        for copies in list(_under_way):
            copies.before_step()

    register_optimizer_step_pre_hook(before_step)
