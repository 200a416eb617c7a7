"""Streams the mean of one tensor, or the tensor itself where it has no mean."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardfmt.engine.cast import SERIAL_ELEMENTS, cast_values
from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.tensors import memory_of, tensor_over
from shardfmt.errors import CheckpointError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.dtypes import BY_CODE, DType
from shardfmt.layout import Layout
from shardfmt.layout.layout import window

_WORKING_BYTES = 16  # for one number: its sum, and the term that is added to it


class Term(NamedTuple):
    """One source's part in the mean of a tensor."""

    source: Source
    tensor: TensorInfo
    weight: float


def real_dtype(dtype: DType) -> DType | None:
    """The dtype of the real numbers that make up an element. None if their mean makes no sense."""
    if dtype.code == "C64":
        return BY_CODE["F32"]
    if dtype.floating and dtype.code != "F8_E8M0":  # which holds only powers of two
        return dtype
    return None


def mean_chunks(terms: Sequence[Term], window_bytes: int, layout: Layout) -> Iterator[memoryview]:
    """The bytes of the weighted mean within `layout`, summed in float64 and rounded once."""
    import torch

    first = terms[0].tensor
    dtype = real_dtype(first.dtype) or first.dtype
    counted = [term for term in terms if term.weight]  # zero times an infinity would be NaN
    divisor = math.fsum(term.weight for term in counted)
    reader = _WindowReader(counted, layout, window_bytes)
    sums = torch.empty(reader.buffer_bytes // dtype.itemsize, dtype=torch.float64, device="cpu")
    for part in reader.windows():
        for term in counted:
            values = tensor_over(reader.read(term, part), dtype)
            totals = sums[: len(values)].split(SERIAL_ELEMENTS)
            for total, addend in zip(totals, values.split(SERIAL_ELEMENTS), strict=True):
                if term is counted[0]:  # not added to zero, which would turn -0.0 into 0.0
                    total.copy_(addend).mul_(term.weight)
                else:
                    total.add_(addend.double().mul_(term.weight))
        for total in totals:
            result = cast_values(total.div_(divisor), dtype, first.name)
            yield memory_of(result)


def common_chunks(
    terms: Sequence[Term], refusal: type[CheckpointError], window_bytes: int, layout: Layout
) -> Iterator[bytes]:
    """The bytes that all terms have within `layout`. Raises `refusal` for a term that has others."""
    reader = _WindowReader(terms, layout, window_bytes)
    for part in reader.windows():
        first = bytes(reader.read(terms[0], part))
        for term in terms[1:]:
            if bytes(reader.read(term, part)) != first:
                raise refusal(
                    f"{term.tensor.name} in {term.source.url} differs from the first source's, and has no "
                    "mean: it is a matrix of integers, or a part of a quantized weight. Average the "
                    "checkpoints from before they were quantized, and quantize the result"
                )
        yield first


class _WindowReader:
    """Reads the same window of each term in turn. All share one buffer, however many they are."""

    def __init__(self, terms: Sequence[Term], layout: Layout, window_bytes: int) -> None:
        self._layout = layout
        self._itemsize = terms[0].tensor.dtype.itemsize
        self._elements = window_bytes // _WORKING_BYTES
        self._read_memory = window_bytes // len(terms)  # each source keeps its own buffers
        self.buffer_bytes = min(self._elements, layout._numel) * self._itemsize
        self._buffer = memoryview(bytearray(self.buffer_bytes))

    def windows(self) -> Iterator[Layout]:
        total = self._layout._numel
        for start in range(0, total, self._elements):
            yield window(self._layout, start, min(start + self._elements, total))

    def read(self, term: Term, part: Layout) -> memoryview:
        """The result is valid until the next call."""
        target = self._buffer[: part._numel * self._itemsize]
        term.source.read([Request(term.tensor, part, target)], memory=self._read_memory)
        return target
