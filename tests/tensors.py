"""Independent answers about tensors, from plain indexing."""

import math

import torch


def random_tensor(shape, dtype=torch.float32, seed=0):
    """Random bits, so that NaN payloads and every other pattern occur."""
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape) * dtype.itemsize
    bits = torch.randint(
        0, 2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8, generator=generator
    )
    return bits.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def assert_same(actual, expected, what=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    same = bits(actual) == bits(expected)
    assert same, f"{what}: {actual} != {expected}"


def shard_of(whole, layout):
    local = torch.zeros(layout.local_shape, dtype=whole.dtype)
    for pair in layout.pairs:
        local[pair.local_slices] = whole[pair.global_slices]
    return local if layout.flat_range is None else local.flatten()[slice(*layout.flat_range)].clone()
