import math

import pytest
import torch

import shardfmt as sf


def test_each_kind_of_difference(tmp_path):
    same = {"nan": torch.tensor([math.nan]), "config": {"a": 1, "b": math.nan}}
    first = {
        "w": torch.tensor([1.0, 2.0, math.nan]),
        "ids": torch.arange(3),
        "shape": torch.ones(2),
        "dtype": torch.ones(1),
    }
    second = {
        "w": torch.tensor([1.0, 2.5, math.nan]),
        "ids": torch.ones(3).long(),
        "shape": torch.ones(3),
        "dtype": torch.ones(1).half(),
    }
    sf.save({**same, **first, "step": 1, "own": sf.PerRank(1), "kind": 1, "left": 0}, tmp_path / "a")
    sf.save(
        {**same, **second, "step": 2, "own": sf.PerRank(2), "kind": torch.ones(1), "right": 0}, tmp_path / "b"
    )
    report = sf.diff(tmp_path / "a", tmp_path / "b")
    assert (report.equal, report.only_in_first, report.only_in_second) == (False, ["left"], ["right"])
    assert report.different.pop("own")
    assert report.different == {
        "w": "1 of 3 elements differ, by up to 0.5",
        "ids": "2 of 3 elements differ",
        "shape": "float32 (2,) against float32 (3,)",
        "dtype": "float32 (1,) against float16 (1,)",
        "step": "1 against 2",
        "kind": "a tensor in one, and a value in the other",
    }
    assert sf.diff(tmp_path / "a", tmp_path / "b", only=["nan", "conf*"]).equal
    with pytest.raises(sf.UsageError, match="matches no name"):
        sf.diff(tmp_path / "a", tmp_path / "b", only="typo")
