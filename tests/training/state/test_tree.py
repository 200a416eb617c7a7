"""Containers, values and objects in a state."""

import collections
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.tensors import assert_same, random_tensor
from tests.training.objects import Box


def test_a_list_in_a_dict_goes_back_to_when_it_was_small(tmp_path):
    sf.save({"log": {"samples": [torch.ones(2)], "count": 1}}, tmp_path)
    state = {"log": {"samples": [torch.zeros(2), torch.zeros(300_000)], "count": 2}}
    sf.load(state, tmp_path)
    assert ([t.tolist() for t in state["log"]["samples"]], state["log"]["count"]) == ([[1, 1]], 1)


def test_a_list_takes_no_dict(tmp_path):
    sf.save({"box": Box({"0": torch.ones(1), "a": torch.ones(1)})}, tmp_path)
    with pytest.raises(sf.MismatchError, match="box: the state has a list"):
        sf.load({"box": Box([nn.Parameter(torch.ones(1))])}, tmp_path)


def test_a_defaultdict_keeps_its_default(tmp_path):
    sf.save({"seen": defaultdict(int, web=2)}, tmp_path)
    state = {"seen": defaultdict(int)}
    sf.load(state, tmp_path)
    assert (state["seen"]["web"], state["seen"]["code"]) == (2, 0)


def test_what_a_filter_leaves_out_of_a_dict_stays_in_it(tmp_path):
    sf.save({"run": {"best": torch.ones(1), "patience": 3, "step": 9}}, tmp_path)
    state = {"run": {"best": None, "patience": 5, "step": 0}}
    assert sf.load(state, tmp_path, exclude="run/patience").filtered == ["run/patience"]
    assert state["run"] == {"best": torch.ones(1), "patience": 5, "step": 9}


VALUES = {
    "plain": [None, True, 1, -0.0, 1e-310, "é\n", {"$tuple": 1, "": [[]]}],
    "big": [2**53, -(2**200), math.inf, -math.inf, 1 + 2j, b"\0\xff", bytearray(b"a")],
    "containers": [(1, (2,)), {1, "a"}, frozenset([(1, 2)]), {1: "a", (2, 3): None}, Path("a/b")],
    "classes": [collections.Counter({3: 1}), collections.OrderedDict(b=1, a=2), collections.deque([1], 4)],
    "torch": [torch.bfloat16, torch.Size([1, 2]), torch.device("cuda:1"), torch.arange(3), torch.ones(())],
    "numpy": [
        np.float32(1.5),
        np.bool_(True),
        np.arange(6).reshape(2, 3).T,
        np.dtype("f2"),
        np.array(["ab"]),
    ],
    "nan": math.nan,
    "large": list(range(50_000)),
}


def test_values_keep_their_types(tmp_path):
    sf.save(VALUES, tmp_path)
    state = dict.fromkeys(VALUES)
    sf.load(state, tmp_path)
    for name, value in VALUES.items():
        if name == "containers":  # the order in which a set prints is not fixed
            assert state[name] == value and list(map(type, state[name])) == list(map(type, value))
        else:
            assert repr(state[name]) == repr(value)
    assert (tmp_path / "manifest.json").stat().st_size < 5000


def test_keys_may_hold_anything(tmp_path):
    keys = ["a/b", "a%2Fb", "", "..", "__metadata__", "x#0", "é \x1b[0m"]
    sf.save({key: torch.tensor(i) for i, key in enumerate(keys)} | {"a": {"b": torch.tensor(9)}}, tmp_path)
    state = {key: torch.tensor(-1) for key in keys} | {"a": {"b": torch.tensor(-1)}}
    sf.load(state, tmp_path)
    assert [state[key].item() for key in keys] == list(range(len(keys))) and state["a"]["b"] == 9
    assert sf.open(tmp_path).read("a%2Fb") == 0


def test_lists_come_back_whole_however_they_have_grown(tmp_path):
    large = [random_tensor((200_000,), seed=seed) for seed in range(3)]
    sf.save(
        {"history": [1, torch.ones(2), 3], "large": large, "shrunk": large[:2], "nested": {"n": [1, 2]}},
        tmp_path,
    )
    kept = torch.zeros(200_000)
    state = {"history": [], "large": [kept], "shrunk": [torch.zeros(200_000) for _ in range(4)], "nested": {}}
    sf.load(state, tmp_path)
    assert repr(state["history"]) == repr([1, torch.ones(2), 3]) and state["nested"] == {"n": [1, 2]}
    assert state["large"][0] is kept
    for actual, expected in zip(state["large"] + state["shrunk"], large + large[:2], strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("now", [{}, {"buffer": torch.zeros(1), "by_id": {3: torch.zeros(2)}, "n": 0}])
def test_an_object_gets_all_that_it_saved(tmp_path, now):
    saved = {
        "buffer": torch.arange(5),
        "by_id": {3: torch.ones(2), 7: torch.ones(1)},
        "n": 2,
        "pair": (nn.Parameter(torch.ones(1)), 4),
    }
    sf.save({"box": Box(saved)}, tmp_path)
    box = Box(now)
    sf.load({"box": box}, tmp_path)
    assert repr(sorted(box.state.items())) == repr(sorted(saved.items()))


def test_an_object_that_saved_nothing_is_emptied(tmp_path):
    sf.save({"box": Box({})}, tmp_path)
    box = Box({"w": torch.ones(1)})
    sf.load({"box": box}, tmp_path)
    assert box.state == {}
