"""Turns the tensors of `torch_dist`, which stack layers and experts, into one for each parameter."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from shardfmt.errors import DamagedError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.limits import MAX_PIECES
from shardfmt.interop.megatron.names import respelled
from shardfmt.interop.reassembly.runs import ElementRun, RunPlacement
from shardfmt.layout import Box, Layout, Shape
from shardfmt.layout.boxes import volume
from shardfmt.layout.layout import box_layout, window

# Where a key lacks the number of a layer or of an expert, its tensor has a leading axis for that number.
_MISSING_NUMBER = re.compile(r"((?:\b(?:decoder|encoder)\.layers|\.experts\.experts)\.)(?![0-9])")
_GATE, _UP = "_w", "_v"


class _ChunkRange(NamedTuple):
    """A chunk: elements `start` to `stop` of the row-major order of `box`."""

    box: Box
    start: int
    stop: int


def unstack(
    stored: Mapping[str, TensorInfo], true_shapes: Mapping[str, Shape] | None = None
) -> dict[str, TensorInfo]:
    """The tensors by parameter name.

    Args:
        stored: The tensors by their weights' keys.
        true_shapes: The weights' stored shapes, if these tensors are optimizer state.
    """
    tensors: dict[str, TensorInfo] = {}
    for key in stored:
        if key.endswith(_UP) and key.removesuffix(_UP) + _GATE in stored:
            continue
        keys = [key]
        if key.endswith(_GATE) and key.removesuffix(_GATE) + _UP in stored:  # the halves of SwiGLU, apart
            keys.append(key.removesuffix(_GATE) + _UP)
            key = key.removesuffix(_GATE)
        shape = true_shapes[keys[0]] if true_shapes else stored[keys[0]].shape
        for name, tensor in _parameters(key, [stored[each] for each in keys], shape):
            if tensors.setdefault(name, tensor) is not tensor:
                raise DamagedError(f"two of its tensors are the parameter {name}")
    return tensors


def _parameters(key: str, parts: list[TensorInfo], shape: Shape) -> Iterator[tuple[str, TensorInfo]]:
    """The parameters in one tensor of `shape`, or in two whose rows belong one after the other."""
    axes, first = len(_MISSING_NUMBER.findall(key)), parts[0]
    if len(parts) == 1 and ((not axes and first.shape == shape) or not all(shape)):
        yield respelled(key), first
        return
    inner = shape[axes:]
    alike = all((part.dtype, part.shape) == (first.dtype, first.shape) for part in parts)
    if not alike or len(shape) < axes + (len(parts) > 1) or math.prod(shape[:axes]) > MAX_PIECES:
        raise DamagedError(f"{key} has the shape {shape}, which does not fit its name")
    whole = (inner[0] * len(parts), *inner[1:]) if inner else ()

    runs: defaultdict[Shape, list[ElementRun]] = defaultdict(list)
    for number, part in enumerate(parts):
        for index, chunk in enumerate(_chunk_ranges(key, part, shape)):
            box = chunk.box[axes:]
            if number:
                box = ((box[0][0] + inner[0], box[0][1] + inner[0]), *box[1:])
            each = volume(box)
            # A chunk may be several layers or experts thick.
            for position, numbers in enumerate(
                itertools.product(*(range(*ends) for ends in chunk.box[:axes]))
            ):
                base = position * each
                low, high = max(chunk.start, base), min(chunk.stop, base + each)
                if low < high:
                    layout = _layout(whole, box, low - base, high - base)
                    runs[numbers].append(ElementRun(layout, part, index, low - chunk.start))
    for numbers in sorted(runs):
        name = respelled(_numbered(key, numbers))
        yield name, TensorInfo(name, first.dtype, whole, RunPlacement(runs[numbers]))


def _numbered(key: str, numbers: Shape) -> str:
    remaining = iter(numbers)
    return _MISSING_NUMBER.sub(lambda match: f"{match[1]}{next(remaining)}.", key)


@lru_cache(maxsize=1 << 14)
def _layout(whole: Shape, box: Box, start: int, stop: int) -> Layout:
    return window(box_layout(whole, box), start, stop)


def _chunk_ranges(key: str, tensor: TensorInfo, shape: Shape) -> Iterator[_ChunkRange]:
    """Where each chunk lies in a tensor of `shape`.

    The form `fully_sharded_model_space` stores a grid of flat shards: its shape is the number of shards along
    each dimension, and then the number of elements in one.
    """
    boxes = [piece.layout._boxes[0][1] for piece in tensor.pieces]
    if tensor.shape == shape:
        yield from (_ChunkRange(box, 0, volume(box)) for box in boxes)
        return
    grid = tensor.shape[:-1]
    fits = len(grid) == len(shape) and math.prod(tensor.shape) == math.prod(shape)
    if not fits or any(size % count for size, count in zip(shape, grid, strict=True)):
        raise DamagedError(f"the state of {key} has the shape {tensor.shape}, and its weight has {shape}")
    sizes = [size // count for size, count in zip(shape, grid, strict=True)]
    for *cells, (start, stop) in boxes:
        if any(high - low > 1 for low, high in cells):
            raise DamagedError(f"a chunk of the state of {key} spans several shards")
        box = tuple((low * size, high * size) for (low, high), size in zip(cells, sizes, strict=True))
        yield _ChunkRange(box, start, stop)
