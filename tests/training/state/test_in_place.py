"""Tensors inside values are copied into the memory that the trainer holds."""

import pytest
import torch

import shardfmt as sf
from tests.tensors import assert_same
from tests.training.objects import Box
from tests.training.small import assert_same_weights, network


def test_a_list_never_overwrites_memory_that_another_name_was_loaded_into(tmp_path):
    model, best = network(0), network(1)
    lists = {"best": [p.detach() for p in best.parameters()], "a": [torch.ones(2)], "b": [torch.zeros(2)]}
    sf.save({"model": model, **lists}, tmp_path)
    fresh, start = network(2), torch.empty(2)
    state = {"model": fresh, "best": [p.detach() for p in fresh.parameters()], "a": [start], "b": [start]}
    sf.load(state, tmp_path)
    assert_same_weights(fresh, model)
    for key, tensors in lists.items():
        for actual, expected in zip(state[key], tensors, strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_list_changes_dtype_only_by_a_cast_whatever_its_size(tmp_path, size):
    sf.save({"ema": [torch.ones(size)]}, tmp_path)
    target = torch.zeros(size, dtype=torch.bfloat16)
    with pytest.raises(sf.MismatchError, match=r"ema/0: saved as .*; pass cast=True"):
        sf.load({"ema": [target]}, tmp_path)
    assert sf.load({"ema": [target]}, tmp_path, cast=True).cast == ["ema/0"]
    assert_same(target, torch.ones_like(target))


ZERO = torch.zeros(2)


@pytest.mark.parametrize(
    "start",
    [
        {"low": ZERO, "high": ZERO},
        {"low": torch.tensor([0, 0]), "high": torch.zeros(2)},
        {"low": torch.zeros(1).expand(2), "high": torch.zeros(2)},
    ],
    ids=["shared", "integers", "expanded"],
)
def test_an_object_gets_its_tensors_though_its_placeholders_cannot_hold_them(tmp_path, start):
    saved, box = {"low": torch.tensor([0.5, 1.5]), "high": torch.tensor([2.5, 3.5])}, Box(start)
    sf.save({"box": Box(saved)}, tmp_path)
    sf.load({"box": box}, tmp_path)
    for key, tensor in saved.items():
        assert_same(box.state[key], tensor)
