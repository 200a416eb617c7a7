"""Random saved and wanted layouts, held against plain indexing of whole tensors."""

import math
import tempfile
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfmt as sf
from shardfmt.training.device import ring
from tests.strategies import divisions, expected_shard, shapes, stepped_slices
from tests.tensors import assert_same, random_tensor
from tests.threads import save_states

dtypes = st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64])


def scattered(tensor):
    """The same values in memory that is not contiguous."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def save_divided(whole, mesh, rules, path, strided=False):
    states = []
    for rank in range(mesh.size):
        local = expected_shard(whole, mesh, rules, rank)
        layout = mesh.layout(whole.shape, *rules, rank=rank)
        states.append({"w": sf.Shard(scattered(local) if strided else local, layout)})
    save_states(states, path)


@settings(max_examples=120)
@given(st.data(), shapes, dtypes, st.booleans(), st.booleans())
def test_any_division_loads_into_any_other(data, shape, dtype, strided_source, strided_target):
    whole = torch.arange(1, math.prod(shape) + 1).reshape(shape).to(dtype)
    with (
        tempfile.TemporaryDirectory() as path,
        mock.patch.object(ring, "BUFFER_BYTES", 72),
    ):
        save_divided(whole, *data.draw(divisions(shape)), path, strided_source)
        sf.verify(path)
        assert_same(sf.open(path).read("w"), whole)
        mesh, rules = data.draw(divisions(shape))
        for rank in range(mesh.size):
            expected = expected_shard(whole, mesh, rules, rank)
            target = (
                scattered(torch.full_like(expected, 77)) if strided_target else torch.full_like(expected, 77)
            )
            sf.load({"w": sf.Shard(target, mesh.layout(shape, *rules, rank=rank))}, path)
            assert_same(target, expected)


@settings(max_examples=15)
@given(st.data(), st.sampled_from([(700, 300), (3, 90_001), (40, 70, 90)]), dtypes)
def test_tensors_of_many_blocks(data, shape, dtype):
    whole = random_tensor(shape, dtype)
    with tempfile.TemporaryDirectory() as path:
        save_divided(whole, *data.draw(divisions(shape)), path)
        checkpoint = sf.open(path)
        mesh, rules = data.draw(divisions(shape))
        for rank in range(mesh.size):
            shard = checkpoint.read("w", mesh.layout(shape, *rules, rank=rank))
            assert_same(shard, expected_shard(whole, mesh, rules, rank))


@settings(max_examples=40)
@given(st.data(), shapes)
def test_overlapping_stepped_slices(data, shape):
    """Some ranks hold random stepped parts, and the last holds it all. Each element is stored once."""
    whole = torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)

    def part():
        slices = data.draw(stepped_slices(shape))
        local = whole[slices].clone()
        return sf.Shard(
            local, sf.Layout(shape, local.shape, [sf.SlicesPair((slice(None),) * len(shape), slices)])
        )

    with tempfile.TemporaryDirectory() as path:
        save_states([{"w": part()}, {"w": part()}, {"w": whole}], path)
        checkpoint, wanted = sf.open(path), part()
        assert sum(math.prod(piece.layout.shape) for piece in checkpoint.tensors["w"].pieces) == whole.numel()
        assert_same(checkpoint.read("w"), whole)
        assert_same(checkpoint.read("w", wanted.layout), wanted.tensor)


@settings(max_examples=40)
@given(st.data(), shapes)
def test_reshard_replays_the_rules(data, shape):
    whole = random_tensor(shape)
    mesh, rules = data.draw(divisions(shape))
    sizes = {axis: data.draw(st.integers(1, 4)) for axis in "abc"}
    with tempfile.TemporaryDirectory() as path:
        save_divided(whole, mesh, rules, f"{path}/a")
        sf.reshard(f"{path}/a", f"{path}/b", mesh=sizes, max_memory="1MiB")
        sf.verify(f"{path}/b")
        checkpoint, new = sf.open(f"{path}/b"), sf.Mesh(**sizes)
        assert_same(checkpoint.read("w"), whole)
        assert checkpoint.metadata.mesh == sizes
        for piece in checkpoint.tensors["w"].pieces:
            assert_same(checkpoint.read("w", piece.layout), expected_shard(whole, new, rules, piece.rank))
