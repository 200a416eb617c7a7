import math
from functools import partial

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfmt as sf
from tests.strategies import divisions, expected_shard, shapes
from tests.tensors import assert_same, shard_of


def rows(mesh, size, *rules):
    """The rows that each rank holds, with -1 for padding."""
    whole = torch.arange(1, size + 1)
    return [(shard_of(whole, mesh.layout((size,), *rules, rank=r)) - 1).tolist() for r in range(mesh.size)]


@settings(max_examples=300)
@given(st.data())
def test_rules_agree_with_torch_chunk(data):
    shape = data.draw(shapes)
    mesh, rules = data.draw(divisions(shape))
    whole = torch.arange(1, math.prod(shape) + 1).reshape(shape)
    for rank in range(mesh.size):
        assert_same(
            shard_of(whole, mesh.layout(shape, *rules, rank=rank)), expected_shard(whole, mesh, rules, rank)
        )


def test_remainders():
    mesh = sf.Mesh(x=3)
    assert rows(mesh, 7, sf.Split("x", 0)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert rows(mesh, 2, sf.Split("x", 0)) == [[0], [1], []]
    for rule in (sf.Split("x", -1, balanced=True), sf.Flat("x", balanced=True)):
        assert rows(mesh, 7, rule) == [[0, 1, 2], [3, 4], [5, 6]]


def test_kv_heads_repeat_when_ranks_outnumber_them():
    rule = sf.Split("tp", 0, chunks=(8, 4, 4), unit=2, repeat=(False, True, True))
    assert rows(sf.Mesh(tp=4), 16, rule) == [
        [0, 1, 8, 9, 12, 13],
        [2, 3, 8, 9, 12, 13],
        [4, 5, 10, 11, 14, 15],
        [6, 7, 10, 11, 14, 15],
    ]
    with pytest.raises(sf.UsageError, match="tp=8 would cut a head"):
        rows(sf.Mesh(tp=8), 16, rule)


def test_whole_heads_may_be_uneven_only_when_balanced():
    assert rows(sf.Mesh(tp=2), 6, sf.Split("tp", 0, unit=2, balanced=True)) == [[0, 1, 2, 3], [4, 5]]
    with pytest.raises(sf.UsageError, match="cut a head"):
        rows(sf.Mesh(tp=2), 6, sf.Split("tp", 0, unit=2))


@pytest.mark.parametrize(("tp", "padded"), [(1, 101), (2, 102), (4, 104)])
def test_padding_changes_with_tp(tp, padded):
    held = rows(sf.Mesh(tp=tp), 101, sf.Split("tp", 0, pad_to=1))
    assert [row for shard in held for row in shard] == [*range(101), *[-1] * (padded - 101)]
    assert {len(shard) for shard in held} == {padded // tp}


def test_the_last_axis_varies_fastest():
    assert sf.Mesh(pp=2, dp=3, tp=4).coordinates(17) == {"pp": 1, "dp": 1, "tp": 1}
    mesh = sf.Mesh.from_ranks(["dp", "tp"], [[4, 6], [5, 7]])
    assert (mesh.sizes, mesh.coordinates(6)) == ({"dp": 2, "tp": 2}, {"dp": 0, "tp": 1})
    assert sf.Mesh.from_ranks(["a", "b"], [[0, 1], [2, 3]]) == sf.Mesh(a=2, b=2) != mesh


def test_a_layout_remembers_its_mesh_and_rules():
    mesh, rule = sf.Mesh(tp=2), sf.Split("tp", 1)
    layout = mesh.layout((2, 6), rule)
    assert (layout.mesh, layout.rules, layout.shape) == (mesh, (rule,), (2, 3))
    assert layout == sf.Layout((2, 6), (2, 3), [sf.SlicesPair((slice(None),) * 2, (slice(None), slice(3)))])


def pair(local, whole):
    return sf.SlicesPair((slice(*local),), (slice(*whole),))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.Mesh(tp=0), "positive"),
        (lambda: sf.Mesh(tp=1.5), "integers"),
        (lambda: sf.Mesh.from_ranks(["a", "b"], [[0, 1], [2]]), "full grid"),
        (lambda: sf.Mesh.from_ranks(["a"], [0, 0]), "distinct"),
        (lambda: sf.Mesh(tp=2).layout((4,), rank=2), "not in"),
        (lambda: sf.Mesh(tp=2).layout((4,), sf.Split("dp", 0)), "axis that the mesh lacks"),
        (lambda: sf.Mesh(tp=2).layout((4,), sf.Split("tp", 1)), "dimension"),
        (lambda: sf.Mesh(tp=2).layout((4,), sf.Split("tp", 0, (1, 2))), "do not add up"),
        (lambda: sf.Mesh(tp=2).layout((4, 4), sf.Split("tp", 0), sf.Split("tp", 1)), "same axis"),
        (lambda: sf.Mesh(a=2, b=2).layout((4,), sf.Flat("a"), sf.Split("b", 0)), "split first"),
        (lambda: sf.Split("tp", 0, (1, 2), unit=(1,)), "one per chunk"),
        (lambda: sf.Layout((4,), (2,), [pair((0, 2), (0, 3))]), "selects"),
        (lambda: sf.Layout((4,), (2,), [pair((0, 2), (2, 6))]), "outside"),
        (lambda: sf.Layout((4,), (2,), [pair((0, 2), (0, 2)), pair((1, 2), (3, 4))]), "two slice pairs"),
        (lambda: sf.Layout((4,), (2,), [pair((0, 2), (0, 2))], flat_range=(1, 3)), "flat range"),
        (lambda: sf.Layout((4, 1), (4,), []), "number of dimensions"),
        (lambda: sf.Layout((1 << 40,), (1 << 39,), [pair((None,), (0, None, 2))]), "slice pairs at most"),
    ],
)
def test_bad_layouts_are_refused(make, message):
    with pytest.raises(sf.UsageError, match=message):
        make()


@pytest.mark.parametrize("flag", [1, numpy.True_], ids=repr)
@pytest.mark.parametrize("kind", [partial(sf.Split, dim=0), sf.Flat], ids=["Split", "Flat"])
def test_a_flag_that_only_equals_true_is_saved_as_true(tmp_path, kind, flag):
    for name, balanced in (("loose", flag), ("plain", True)):  # the second meets the cached layout
        layout = sf.Mesh(odd=1).layout((7,), kind("odd", balanced=balanced))
        sf.save({"x": sf.Shard(torch.arange(7), layout)}, tmp_path / name)
        (rule,) = sf.open(tmp_path / name).tensors["x"].rules
        assert rule.balanced is True


@pytest.mark.parametrize("options", [{"axis": 0}, {"axis": "tp", "balanced": "no"}], ids=str)
def test_a_rule_with_an_option_of_the_wrong_type_is_refused_at_once(options):
    with pytest.raises(sf.UsageError):
        sf.Split(dim=0, **options)
    with pytest.raises(sf.UsageError):
        sf.Flat(**options)
