"""Between torch tensors and bytes. torch is imported on first use, so that moving bytes never needs it."""

from __future__ import annotations

import ctypes
import math
from typing import TYPE_CHECKING

from shardfmt.errors import CheckpointError
from shardfmt.format.dtypes import DType
from shardfmt.layout import Shape

if TYPE_CHECKING:
    import torch


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, valid while the caller keeps the tensor.

    `Tensor.numpy()` would mark the storage as never resizable, and FSDP frees and regrows storages.
    """
    nbytes = tensor.nbytes
    if not nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * nbytes).from_address(tensor.data_ptr())).cast("B")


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
