"""Casts that refuse to overflow, a window at a time. torch is imported on first use."""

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
    """Round `values` to `target`. A value that it cannot hold is refused, not made infinite or clipped."""
    if values.dtype == target.to_torch():
        return values
    values = _widened(values)
    check_range(values, target.to_torch(), name)
    return values.to(target.to_torch())


def check_range(values: torch.Tensor, target: torch.dtype, name: str) -> None:
    """Refuse a cast of the tensor `name` that would overflow. Every cast in the package is checked here.

    Rounding is allowed, and so are an infinity or a NaN that stay what they are.
    """
    import torch

    if values.dtype == target or not values.numel() or target == torch.bool or values.is_complex():
        return
    values = _widened(values.detach())
    if target.is_floating_point or target.is_complex:
        _check_floating_range(values, target.to_real(), name)
    else:
        _check_integer_range(values, target, name)


def _widened(values: torch.Tensor) -> torch.Tensor:
    """torch has no arithmetic on fp8."""
    if values.is_floating_point() and values.itemsize == 1:
        return values.float()
    return values


def _check_floating_range(values: torch.Tensor, target: torch.dtype, name: str) -> None:
    import torch

    if not values.is_floating_point():
        values = values.double()
    limits = torch.finfo(target)
    low, high = map(float, torch.aminmax(values))
    if -limits.max <= low <= high <= limits.max:
        return
    # Some casts to fp8 clip, so the result alone does not tell. A value leaves the range when it lies half a
    # step or more beyond the largest number.
    _, exponent = math.frexp(limits.max)
    half_a_step = math.ldexp(limits.eps, exponent - 2)
    before, after = values.double(), values.to(target).double()
    overflowed = ~after.isfinite() | (before.abs() >= limits.max + half_a_step)
    lost = overflowed & (before != after) & ~before.isnan()
    if lost.any():
        raise _overflow(name, float(before[lost][0]), target, limits.max)


def _check_integer_range(values: torch.Tensor, target: torch.dtype, name: str) -> None:
    import torch

    limits = torch.iinfo(target)
    if values.is_floating_point():
        low, high = map(float, torch.aminmax(values))
    else:  # through numpy, since torch cannot compare its wider unsigned types
        array = values.cpu().numpy()
        low, high = int(array.min()), int(array.max())
    if not low >= limits.min:  # written so as to catch NaN
        raise _overflow(name, low, target, limits.min)
    if not high <= limits.max:
        raise _overflow(name, high, target, limits.max)


def _overflow(name: str, value: float, target: torch.dtype, limit: float) -> UsageError:
    return UsageError(
        f"{name} holds the value {value:g}, and {str(target).removeprefix('torch.')} ends at {limit:g}; keep "
        "its dtype, or choose one with a wider range"
    )
