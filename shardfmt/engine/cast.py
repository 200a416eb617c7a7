"""Casts between floating dtypes, a window at a time. torch is imported on first use."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from shardfmt.engine.tensors import memory_of, tensor_over
from shardfmt.errors import UsageError
from shardfmt.format.dtypes import BY_CODE, DType, dtype_named
from shardfmt.storage import Buffer

if TYPE_CHECKING:
    import torch

# torch works on fewer than 32,768 elements in the calling thread. Its pool would fight with our threads for
# the cores, which made a cast several times slower.
SERIAL_ELEMENTS = 32_000

_WORKING_BYTES = 32  # for one element: its widened copy, the result, and what the range check makes
_EXPONENTS_ONLY = BY_CODE["F8_E8M0"]


def floating_dtype(dtype: object) -> DType:
    """The dtype that a user named as the target of a cast."""
    target = dtype_named(dtype)
    if not target.floating or target is _EXPONENTS_ONLY:
        raise UsageError(f"tensors cannot be cast to {target}; name a floating dtype, such as bfloat16")
    return target


def cast_chunks(
    chunks: Iterable[Buffer], source: DType, target: DType, name: str, window_bytes: int
) -> Iterator[memoryview]:
    """The bytes of the tensor `name` in another dtype, made in about `window_bytes` of memory.

    Each chunk holds whole elements, and is valid until the next. So is each result.
    """
    if source is target:
        yield from (memoryview(chunk) for chunk in chunks)
        return
    step = max(min(window_bytes // _WORKING_BYTES, SERIAL_ELEMENTS), 1) * source.itemsize
    for chunk in chunks:
        for start in range(0, len(chunk), step):
            result = cast_values(tensor_over(memoryview(chunk)[start : start + step], source), target, name)
            yield memory_of(result)


def cast_values(values: torch.Tensor, target: DType, name: str) -> torch.Tensor:
    """`values` rounded to `target`. A value that it cannot hold is refused, not made infinite or clipped."""
    import torch

    limits = torch.finfo(target.to_torch())
    if values.dtype == target.to_torch():
        return values
    wide = values.float() if values.itemsize == 1 else values  # torch has no arithmetic on fp8
    result = wide.to(target.to_torch())
    low, high = map(float, torch.aminmax(wide))
    if not -limits.max <= low <= high <= limits.max:
        _check_range(wide, result, name)
    return result


def _check_range(values: torch.Tensor, result: torch.Tensor, name: str) -> None:
    import torch

    limits = torch.finfo(result.dtype)
    # Some casts to fp8 clip, so the result alone does not tell. From here on, rounding leaves the range.
    beyond = limits.max + math.ldexp(limits.eps, math.frexp(limits.max)[1] - 2)
    before, after = values.double(), result.double()
    lost = (before != after) & ~before.isnan() & (~after.isfinite() | (before.abs() >= beyond))
    if lost.any():
        raise UsageError(
            f"{name} holds the value {float(before[lost][0]):g}, and {dtype_named(result.dtype)} ends at "
            f"{limits.max:g}; keep its dtype, or choose one with a wider range"
        )
