"""The pseudocode of spec/hints.md, written out with lists, gives the shards that the library does."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfmt as sf
from shardfmt.format.layouts import encode_layout
from tools.conformance.generate.arrays import PAD, layout, take


class Fails(Exception):
    pass


def share(total, n, i, balanced):
    if balanced:
        each, extra = total // n, total % n
        return i * each + min(i, extra), (i + 1) * each + min(i + 1, extra)
    each = math.ceil(total / n)
    return min(i * each, total), min((i + 1) * each, total)


def split(rule, indices, n, i):
    chunks, result = rule.chunks or [len(indices)], []
    if sum(chunks) != len(indices):
        raise Fails
    per_chunk = [
        each if isinstance(each, tuple) else [each] * len(chunks) for each in (rule.unit, rule.repeat)
    ]
    for size, unit, repeat in zip(chunks, *per_chunk, strict=True):
        items, indices, step = indices[:size], indices[size:], unit or 1
        if size % step:
            raise Fails
        units = size // step
        if repeat and 0 < units < n and n % units == 0:
            start = i // (n // units)
            stop = start + 1
        else:
            if rule.pad_to:
                multiple = n * math.lcm(rule.pad_to, step)
                units = math.ceil(size / multiple) * multiple // step
                items += [PAD] * (units * step - size)
            if unit and units % n and not rule.balanced:
                raise Fails
            start, stop = share(units, n, i, rule.balanced)
        result += items[start * step : stop * step]
    return result


def shard(shape, rules, sizes, place):
    lists, window = [list(range(size)) for size in shape], None
    for rule in rules:
        n, i = sizes[rule.axis], place[rule.axis]
        if isinstance(rule, sf.Split):
            lists[rule.dim] = split(rule, lists[rule.dim], n, i)
        else:
            low, high = window or (0, math.prod(map(len, lists)))
            window = [low + end for end in share(high - low, n, i, rule.balanced)]
    return layout(shape, *lists, flat=window)


@st.composite
def hints(draw):
    chunks = draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 8]), min_size=1, max_size=3))

    def options(count):
        def per_chunk(one):
            return one | st.lists(one, min_size=count, max_size=count)

        return {
            "unit": draw(st.none() | per_chunk(st.integers(1, 2))),
            "repeat": draw(per_chunk(st.booleans())),
            "pad_to": draw(st.none() | st.integers(1, 3)),
            "balanced": draw(st.booleans()),
        }

    rules = [
        sf.Split("a", 0, chunks, **options(len(chunks))),
        sf.Split("b", draw(st.integers(-2, 1)), **options(1)),
        *(sf.Flat(axis, balanced=draw(st.booleans())) for axis in "cd"),
    ]
    sizes = {axis: draw(st.integers(1, most)) for axis, most in zip("abcd", (4, 3, 3, 2), strict=True)}
    return (sum(chunks), draw(st.integers(0, 4))), [rule for rule in rules if draw(st.integers(0, 2))], sizes


@settings(max_examples=200)
@given(hints())
def test_the_pseudocode_gives_the_shards_of_the_library(case):
    shape, rules, sizes = case
    mesh, whole = sf.Mesh(**sizes), np.arange(1, math.prod(shape) + 1).reshape(shape)
    for rank, indices in enumerate(itertools.product(*map(range, sizes.values()))):
        try:
            expected = shard(shape, rules, sizes, dict(zip(sizes, indices, strict=True)))
        except Fails:
            with pytest.raises(sf.UsageError):
                mesh.layout(shape, *rules, rank=rank)
        else:
            found = encode_layout(mesh.layout(shape, *rules, rank=rank))
            assert list(found["local_shape"]) == expected["local_shape"]
            assert np.array_equal(take(whole, found), take(whole, expected))
