"""Compares tensors by their first and last elements, so that opening a checkpoint reads few bytes.

A mixed-precision trainer keeps each weight equal to its fp32 master, rounded. That tells whose master some
unnamed tensor is, and whether two files come from the same step.
"""

from __future__ import annotations

from typing import NamedTuple

from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.rounding import BF16, F16, F32, round_float32
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.dtypes import DType
from shardfmt.layout import Layout
from shardfmt.layout.layout import whole_layout, window

SAMPLE_ELEMENTS = 32


class Sample(NamedTuple):
    """Both ends of a tensor, or of a shard of one, in row-major order."""

    dtype: DType
    numel: int
    head: bytes
    tail: bytes

    def rounds_to(self, weight: Sample) -> bool:
        """Whether this can be the master of `weight`."""
        head, tail = (rounded(end, self.dtype, weight.dtype) for end in (self.head, self.tail))
        return (self.numel, head, tail) == (weight.numel, weight.head, weight.tail)


def can_round(stored: DType, wanted: DType) -> bool:
    return stored == wanted or (stored == F32 and wanted in (BF16, F16))


def rounded(data: bytes, stored: DType, wanted: DType) -> bytes | None:
    """Elements in another dtype, or None if no trainer rounds the one dtype to the other."""
    if stored == wanted:
        return data
    if can_round(stored, wanted):
        return bytes(round_float32(data, wanted))
    return None


def read_elements(source: Source, tensor: TensorInfo, layout: Layout, start: int, stop: int) -> bytes:
    """Elements `start` to `stop` of the flattened shard `layout`."""
    data = bytearray((stop - start) * tensor.dtype.itemsize)
    if data:
        source.read([Request(tensor, window(layout, start, stop), memoryview(data))])
    return bytes(data)


def take_sample(source: Source, tensor: TensorInfo, layout: Layout | None = None) -> Sample:
    """The ends of the shard `layout`, or else of the whole tensor."""
    layout = layout or whole_layout(tensor.shape)
    numel = layout._numel
    count = min(numel, SAMPLE_ELEMENTS)
    head = read_elements(source, tensor, layout, 0, count)
    tail = head if count == numel else read_elements(source, tensor, layout, numel - count, numel)
    return Sample(tensor.dtype, numel, _one_nan(head, tensor.dtype), _one_nan(tail, tensor.dtype))


def _one_nan(data: bytes, dtype: DType) -> bytes:
    """Give each NaN the same bits. Kernels differ in those, and a run that diverged must still open."""
    import numpy

    if dtype not in (BF16, F16, F32):
        return data
    infinity, nan = {BF16: (0x7F80, 0x7FC0), F16: (0x7C00, 0x7E00), F32: (0x7F80_0000, 0x7FC0_0000)}[dtype]
    bits = numpy.frombuffer(data, f"<u{dtype.itemsize}").copy()
    without_sign = bits & ((1 << (dtype.bits - 1)) - 1)
    bits[without_sign > infinity] = nan
    return bits.tobytes()
