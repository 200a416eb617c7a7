"""Orders copies against the trainer's work on an accelerator.

Copies run on a stream of their own. They start after all that the trainer had queued at the call, and an
event marks their end. Every backend of `torch.accelerator` gives its streams the interface that `torch.cuda`
has.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


def has_streams(device: torch.device) -> bool:
    """Whether copies to and from `device` can be queued. If not, each copy blocks until it is done."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Stream")


@cache  # the device's allocator keeps a pool for each stream, so new streams would waste its memory
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def follow_queued_work(tensors: Iterable[torch.Tensor]) -> None:
    """Order later copies of `tensors` after all that the calling thread has queued on their devices."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        if has_streams(device):
            _copy_stream(device).wait_stream(torch.get_device_module(device).current_stream(device))


class QueuedCopies:
    """Copies that have been queued, and may not have run yet."""

    def __init__(self) -> None:
        self._events: dict[torch.device, Any] = {}

    @contextmanager
    def on(self, device: torch.device) -> Iterator[bool]:
        """Queue the copies of this block on the device's copy stream. Gives their `non_blocking` argument."""
        with torch.inference_mode():  # which also permits writing to parameters and to inference tensors
            if not has_streams(device):
                yield False
                return
            backend, stream = torch.get_device_module(device), _copy_stream(device)
            # A new thread starts on device 0, and must not open a context there.
            with backend.device(device), backend.stream(stream):
                try:
                    yield True
                finally:
                    self._events[device] = stream.record_event()

    def wait(self) -> None:
        """Block this thread until the copies have run."""
        for device, event in self._events.items():
            with torch.get_device_module(device).device(device):
                event.synchronize()

    def hold_back_current_stream(self) -> None:
        """Have what this thread queues from now on wait for the copies. The thread itself goes on."""
        for device, event in self._events.items():
            torch.get_device_module(device).current_stream(device).wait_event(event)
