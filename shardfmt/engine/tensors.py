"""Between torch tensors and bytes. torch is imported on first use, so that moving bytes never needs it."""

from __future__ import annotations

import ctypes
import math
import sys
from typing import TYPE_CHECKING

from shardfmt.errors import CheckpointError
from shardfmt.format.dtypes import DType
from shardfmt.layout import Shape

if TYPE_CHECKING:
    import torch


# All of the process's addresses, from 1 on. A slice of this costs a tenth of a ctypes array for each tensor.
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(1)).cast("B")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements lie in host memory, in order, just as they are stored."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every device copies bit for bit whatever the dtype."""
    import torch

    if tensor.is_conj() or tensor.is_neg():  # its memory does not hold its values
        return tensor.detach()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(integers[tensor.element_size()])


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, valid while the caller keeps the tensor.

    `Tensor.numpy()` would mark the storage as never resizable, and FSDP frees and regrows storages.
    """
    nbytes = tensor.nbytes
    if not nbytes:
        return memoryview(bytearray())
    start = tensor.data_ptr() - 1
    return _ADDRESS_SPACE[start : start + nbytes]


def tensor_over(memory: memoryview, dtype: DType) -> torch.Tensor:
    """A flat tensor that shares writable `memory`, which must not be empty."""
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype.to_torch())


def empty_tensor(shape: Shape, dtype: DType) -> torch.Tensor:
    import torch

    try:
        return torch.empty(shape, dtype=dtype.to_torch(), device="cpu")
    except RuntimeError as error:
        nbytes = math.prod(shape) * dtype.itemsize
        raise CheckpointError(
            f"there is no memory for a tensor of {nbytes} bytes; read it in shards"
        ) from error
