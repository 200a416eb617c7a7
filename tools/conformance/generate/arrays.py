"""Whole tensors as numpy arrays of unsigned integers, and their shards by plain indexing."""

import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tools.conformance.corpus import Json

BITS = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F4_X2", "F8_E4M3", "F8_E4M3FNUZ"], 8),
    **dict.fromkeys(["F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
}
PAD = None

Indices = Sequence[int | None]  # along one dimension, with PAD for padding


def noise(seed: str, dtype: str, shape: list[int]) -> np.ndarray:
    """Arbitrary bits, the same on every machine. As floats they include NaNs with payloads."""
    width = BITS[dtype] // 8
    data = hashlib.shake_128(seed.encode()).digest(math.prod(shape) * width)
    array = np.frombuffer(data, f"<u{width}")
    return (array & 1 if dtype == "BOOL" else array).reshape(shape)


def layout(shape: list[int], *lists: Indices, flat: tuple[int, int] | None = None) -> Json:
    """The layout whose local element (i, j, ...) is whole[lists[0][i], lists[1][j], ...].

    Dimensions that have no list are whole.
    """
    lists = [*lists, *map(range, shape[len(lists) :])]
    pairs = [
        {"local": [run[0] for run in runs], "global": [run[1] for run in runs]}
        for runs in itertools.product(*map(_runs, lists))
    ]
    record = {"unsharded_shape": list(shape), "local_shape": list(map(len, lists)), "pairs": pairs}
    return record if flat is None else record | {"flat_range": list(flat)}


def _runs(indices: Indices) -> list[tuple[list[int], list[int]]]:
    real = [(here, there) for here, there in enumerate(indices) if there is not PAD]
    runs = []
    for here, there in real:
        if runs and (runs[-1][0][1], runs[-1][1][1]) == (here, there):
            runs[-1] = ([runs[-1][0][0], here + 1], [runs[-1][1][0], there + 1])
        else:
            runs.append(([here, here + 1], [there, there + 1]))
    return runs


def take(array: np.ndarray, record: Json, padding: int = 0) -> np.ndarray:
    """The stored elements of a layout."""
    local = np.full(record["local_shape"], padding, array.dtype)
    for pair in record["pairs"]:
        local[_slices(pair["local"])] = array[_slices(pair["global"])]
    return local.reshape(-1)[slice(*record["flat_range"])] if "flat_range" in record else local


def _slices(box: list[list[int]]) -> tuple[slice, ...]:
    return tuple(slice(*interval) for interval in box)
