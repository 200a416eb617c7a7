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
    assert sf.diff(tmp_path / "a", tmp_path / "b", only=["nan", "absent"]).compared == 1
    with pytest.raises(sf.UsageError, match="matches no name"):
        sf.diff(tmp_path / "a", tmp_path / "b", only="typo")


def test_a_tolerance_counts_what_torch_would_not_call_close(tmp_path):
    torch.manual_seed(0)
    exact = torch.randn(300, 301)
    exact[0, :2] = torch.tensor([math.nan, math.inf])
    rounded = exact.bfloat16()
    sf.save({"w": exact, "lr": 0.1, "ema": [torch.ones(2)], "n": 1, "ids": torch.arange(2)}, tmp_path / "a")
    near = {"w": rounded, "lr": 0.10001, "ema": [torch.ones(2) + 1e-5], "n": 2, "ids": torch.arange(1, 3)}
    sf.save(near, tmp_path / "b")
    for rtol, atol in ((1e-3, None), (None, 1e-3), (1e-3, 1e-3)):
        close = torch.isclose(exact.double(), rounded.double(), rtol or 0, atol or 0, equal_nan=True)
        report = sf.diff(tmp_path / "a", tmp_path / "b", rtol=rtol, atol=atol, max_memory="1MiB")
        assert report.different["w"].startswith(f"{int((~close).sum())} of 90300 elements differ")
        assert report.different.keys() == {"w", "n", "ids"}
    assert sf.diff(tmp_path / "a", tmp_path / "b", rtol=2**-8, exclude=["n", "ids"]).equal
    assert sf.diff(tmp_path / "a", tmp_path / "b", atol=0).different.keys() == near.keys()
    for wrong in (-1, math.nan, "1e-3"):
        with pytest.raises(sf.UsageError, match="atol"):
            sf.diff(tmp_path / "a", tmp_path / "b", atol=wrong)


def test_no_tolerance_lets_a_nan_pass_for_a_number(tmp_path):
    sf.save({"old": torch.tensor([1.0, math.inf])}, tmp_path / "a")
    sf.save({"new": torch.tensor([math.nan, -math.inf])}, tmp_path / "b")
    report = sf.diff(tmp_path / "a", tmp_path / "b", atol=1e30, rename={"old": "new"})
    assert report.different == {"new": "2 of 2 elements differ, by up to inf"}


def test_a_pattern_chooses_a_renamed_tensor_on_both_sides(tmp_path):
    ones = torch.ones(2)
    sf.save({"state_dict": {"w": ones, "b": ones + 1}, "step": 1}, tmp_path / "a")
    sf.save({"model": {"w": ones, "b": ones + 2}, "step": 2}, tmp_path / "b")
    for key in ("model", "state_dict"):
        report = sf.diff(
            tmp_path / "a", tmp_path / "b", rename={"state_dict": "model"}, only=key, exclude=f"{key}/b"
        )
        assert report.equal and report.compared == 1


def test_parameter_groups_compare_equal_in_dcps_form(tmp_path):
    model = torch.nn.Linear(2, 2)
    for name, lr in (("a", 0.1), ("b", 0.2)):
        optimizer = torch.optim.SGD([{"params": [model.weight], "lr": lr}, {"params": [model.bias]}])
        sf.save({"model": model, "optimizer": optimizer}, tmp_path / name)
    sf.reshard(tmp_path / "a", tmp_path / "dcp", format="dcp")
    assert sf.diff(tmp_path / "a", tmp_path / "dcp").equal
    assert list(sf.diff(tmp_path / "b", tmp_path / "dcp").different) == ["optimizer/param_groups"]
