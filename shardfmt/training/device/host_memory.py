"""Large host buffers that are pinned at their exact size, and go back to the system when they are freed.

torch's pinned allocator does neither: it rounds up to a power of two, and keeps what is freed.
"""

import mmap
import os
import sys
import weakref
from contextlib import suppress
from typing import Any

import torch

from shardfmt.errors import CheckpointError

_MADV_WIPEONFORK = 18  # Linux's; the mmap module has no name for it


class HostMemory:
    """`nbytes` of memory for copies from `device`, as the flat tensor `tensor`.

    It is pinned for CUDA and ROCm. torch has no such call for other devices, whose copies stage themselves.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        try:
            mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise _no_room(nbytes, "allocate", error.strerror) from error
        if sys.platform == "linux":
            # Large pages are quicker to touch and to pin. And a fork, as for a DataLoader's workers, would
            # copy every pinned page for a child that has no use for them.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):
                    mapping.madvise(advice)
        with torch.inference_mode(False):  # or no other thread could write to it
            self.tensor = torch.frombuffer(mapping, dtype=torch.uint8)
        if device.type == "cuda":
            _pin(self.tensor, device)
        self.free = weakref.finalize(self, _free, mapping, self.tensor, device, os.getpid())
        """Gives the pages back now, even if views of them are still about, as in a traceback."""
        self.free.atexit = False


def _pin(tensor: torch.Tensor, device: torch.device) -> None:
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        status = runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
    if int(status) != 0:
        raise _no_room(tensor.nbytes, "pin", runtime.cudaGetErrorString(status))


def _free(mapping: mmap.mmap, tensor: torch.Tensor, device: torch.device, owner: int) -> None:
    if device.type == "cuda" and os.getpid() == owner:  # a forked child cannot use CUDA
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(device):
            runtime.cudaHostUnregister(tensor.data_ptr())
    mapping.madvise(mmap.MADV_DONTNEED)


def _no_room(nbytes: int, action: str, cause: object) -> CheckpointError:
    return CheckpointError(
        f"cannot {action} {nbytes} bytes of host memory to stage the state ({cause}); pass max_in_flight=1, "
        "or use a blocking save, which needs no copy of the state"
    )
