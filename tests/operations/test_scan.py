import math

import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.format.dtypes import BY_CODE
from tests.ranks import run_ranks
from tests.tensors import random_tensor


def test_the_counts_are_torchs_in_every_dtype(tmp_path):
    state, nan, infinite = {"integers": random_tensor((9,), torch.int32)}, {}, {}
    for dtype in BY_CODE.values():
        if not dtype.floating and dtype.code != "C64":
            continue
        tensor = state[dtype.name] = random_tensor((300, 300), dtype.to_torch())
        if dtype.bits > 16:  # random bits are hardly ever an infinity there
            tensor[0, 0], tensor[-1, -1] = math.inf, -math.inf
        numbers = torch.view_as_real(tensor) if tensor.is_complex() else tensor.double()
        nan[dtype.name], infinite[dtype.name] = int(numbers.isnan().sum()), int(numbers.isinf().sum())
    sf.save(state, tmp_path)
    report = sf.scan(tmp_path, max_memory="1MiB")
    assert report.nan == nan and report.scanned == len(nan) == 10
    assert report.infinite == {name: count for name, count in infinite.items() if count}


def _scan(rank, path):
    return sf.scan(path, group=dist.group.WORLD)


def test_tensors_inside_values_count_and_plain_numbers_do_not(tmp_path):
    largest = torch.tensor([torch.finfo(torch.float32).max, -0.0])
    bad = torch.tensor([math.nan, 1.0])
    state = {
        "w": largest,
        "mask": -largest * 2,
        "ema": [bad, bad + 1],
        "own": sf.PerRank(bad),
        "best": math.inf,
    }
    sf.save(state, tmp_path)
    for report in run_ranks(2, _scan, tmp_path):
        assert (report.finite, report.nan, report.infinite) == (False, {"ema": 2, "own": 1}, {"mask": 1})
    assert sf.scan(tmp_path, exclude=["mask", "ema", "own"]).finite


def test_the_infinite_best_score_of_a_lightning_callback_does_not_count(tmp_path):
    callbacks = {"ModelCheckpoint": {"kth_value": torch.tensor(math.inf)}}
    callbacks["EarlyStopping"] = {"best_score": torch.tensor(math.nan)}
    torch.save(
        {"state_dict": {"best_score": torch.tensor(math.inf)}, "callbacks": callbacks}, tmp_path / "a.ckpt"
    )
    report = sf.scan(tmp_path / "a.ckpt")
    assert report.infinite == {"state_dict/best_score": 1}
    assert report.nan == {"callbacks/EarlyStopping/best_score": 1}
