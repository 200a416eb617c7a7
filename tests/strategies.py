"""Random meshes, rules and layouts, with what each rank should hold worked out by plain torch calls."""

import torch
from hypothesis import strategies as st

import shardfmt as sf

shapes = st.lists(st.integers(0, 9), min_size=0, max_size=3).map(tuple)


@st.composite
def divisions(draw, shape):
    """A mesh, and rules for a tensor of `shape`."""
    mesh = sf.Mesh(**{axis: draw(st.integers(1, 3)) for axis in "abc"})
    rules, seen = [], set()
    for axis in draw(st.permutations("abc")):
        kind = draw(st.sampled_from(["split", "split", "flat", "none"]))
        if kind == "flat":
            rules.append(sf.Flat(axis, balanced=draw(st.booleans())))
        elif kind == "split" and shape and not any(isinstance(rule, sf.Flat) for rule in rules):
            dim, chunks = draw(st.integers(0, len(shape) - 1)), None
            if dim not in seen and draw(st.booleans()):
                cuts = sorted(draw(st.lists(st.integers(0, shape[dim]), max_size=2)))
                chunks = [b - a for a, b in zip([0, *cuts], [*cuts, shape[dim]], strict=True)]
            seen.add(dim)
            pad_to = draw(st.sampled_from([None, None, 1, 2]))
            rules.append(sf.Split(axis, dim, chunks, pad_to=pad_to, balanced=draw(st.booleans())))
    return mesh, rules


def _part(tensor, dim, ranks, index, balanced):
    parts = tensor.tensor_split(ranks, dim) if balanced else tensor.chunk(ranks, dim)
    return parts[index] if index < len(parts) else tensor.narrow(dim, 0, 0)


def expected_shard(whole, mesh, rules, rank):
    """Uses no layout. Padding is zero."""
    place, local = mesh.coordinates(rank), whole
    for rule in rules:
        ranks, index = mesh.sizes[rule.axis], place[rule.axis]
        if isinstance(rule, sf.Flat):
            local = _part(local.flatten(), 0, ranks, index, rule.balanced)
            continue
        parts = []
        for chunk in local.split(list(rule.chunks), rule.dim) if rule.chunks else [local]:
            if rule.pad_to:
                pad = list(chunk.shape)
                pad[rule.dim] = -chunk.shape[rule.dim] % (ranks * rule.pad_to)
                chunk = torch.cat([chunk, chunk.new_zeros(pad)], rule.dim)
            parts.append(_part(chunk, rule.dim, ranks, index, rule.balanced))
        local = torch.cat(parts, rule.dim)
    return local.clone()


@st.composite
def stepped_slices(draw, shape):
    starts = [draw(st.integers(0, size)) for size in shape]
    return tuple(
        slice(a, draw(st.integers(a, n)), draw(st.integers(1, 3))) for a, n in zip(starts, shape, strict=True)
    )
