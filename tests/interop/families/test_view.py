"""Views are held against plain indexing of whole tensors, over formats that store pieces differently."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardfmt as sf
from shardfmt.engine.read.source import Request
from shardfmt.engine.tensors import memory_of
from shardfmt.interop.detect import open_source
from shardfmt.interop.families.view import Block, make_view, renamed
from tests.tensors import assert_same

A = torch.arange(48.0).reshape(6, 8)
B = -torch.arange(32.0).reshape(4, 8) - 1
# Rows 1 to 4 of A and all of B, each transposed, stacked.
EXPECTED = torch.stack([A[1:5].T, B.T])
BLOCKS = [
    Block(((0, 1), (0, 8), (0, 4)), 0, (1, 0), (2, 1)),
    Block(((1, 2), (0, 8), (0, 4)), 1, (0, 0), (2, 1)),
]


@pytest.fixture(params=["shardfmt in shards", "torch, strided", "dcp"])
def source(request, tmp_path):
    path = tmp_path / "c"
    if request.param == "dcp":
        dcp.save({"a": A, "b": B}, checkpoint_id=path, no_dist=True)
    elif request.param == "torch, strided":
        torch.save({"a": A.T.contiguous().T, "b": B}, path)
    else:
        sf.save({"a": A, "b": B}, tmp_path / "whole")
        (tmp_path / "plan.toml").write_text('"a" = { dim = 0 }\n"b" = { dim = 1 }')
        sf.reshard(tmp_path / "whole", path, tp=2, plan=tmp_path / "plan.toml")
    return open_source(path)


@pytest.fixture
def view(source):
    a, b = (tensor for _, tensor in sorted(source.catalogue.tensors.items()))
    return make_view("view", (2, 8, 4), [renamed(a, "another name"), b], BLOCKS)


def streamed(source, tensor, window):
    data = b"".join(bytes(chunk) for chunk in source.stream(tensor, None, window))
    return torch.frombuffer(bytearray(data), dtype=torch.float32).reshape(tensor.shape)


def test_a_view_streams_in_windows_of_any_size(source, view):
    for elements in (1, 3, 7, 32, 1000):
        assert_same(streamed(source, view, 4 * elements), EXPECTED)


def test_any_shard_of_a_view_is_read(source, view):
    for dim, rank in itertools.product(range(3), range(2)):
        layout = sf.Mesh(tp=2).layout(view.shape, sf.Split("tp", dim), rank=rank)
        shard = torch.empty(layout.shape)
        source.read([Request(view, layout, memory_of(shard))])
        assert_same(shard, EXPECTED.chunk(2, dim)[rank])


def test_inverted_blocks_take_a_part_out_of_a_view_again(source, view):
    assert_same(streamed(source, make_view("b", (4, 8), [view], [BLOCKS[1].inverted()]), 20), B)
