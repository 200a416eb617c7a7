"""When a save writes deltas and when a new base, with the step folders of a run named by hand."""

import shutil

import pytest
import torch

import shardfmt as sf
from shardfmt.engine.read.headers import read_manifest
from shardfmt.engine.write.incremental import Incremental
from shardfmt.storage import open_store
from shardfmt.training.save.background import save_to
from shardfmt.training.save.driver import PathTarget, SaveOptions
from tests.ranks import run_ranks
from tests.tensors import assert_same


class StepTarget(PathTarget):
    def __init__(self, run, step):
        super().__init__(run / f"s{step}", overwrite=False)
        self._previous = f"s{step - 1}" if step else None

    def prepare(self, team):
        return super().prepare(team)._replace(incremental=Incremental(self._previous))


def save(run, step, state, **options):
    return save_to(state, StepTarget(run, step), SaveOptions(**options))


def bases(run, step):
    return {path for path, file in read_manifest(open_store(run / f"s{step}")).files.items() if file.shared}


def weights(seed, rows=1000):
    return torch.randn(rows, 500, generator=torch.Generator().manual_seed(seed)).bfloat16()


def nudged(tensor, every):
    changed = tensor.clone()
    changed.view(torch.int16).view(-1)[::every] += 1
    return changed


@pytest.mark.parametrize("compress", [False, True])
def test_what_has_not_changed_is_not_written_again_whatever_requires_grad_says(tmp_path, compress):
    model = torch.nn.ParameterDict({"still": weights(0), "moves": weights(1, rows=10)})
    model["moves"].requires_grad_(False)
    first = save(tmp_path, 0, {"model": model}, compress=compress)
    model["moves"].data = weights(2, rows=10)
    second = save(tmp_path, 1, {"model": model}, compress=compress)
    assert second.bytes_written < model["moves"].nbytes + 0.005 * first.bytes_written
    assert_same(sf.open(tmp_path / "s0").read("model/moves"), weights(1, rows=10))
    assert_same(sf.open(tmp_path / "s1").read("model/moves"), weights(2, rows=10))
    assert_same(sf.open(tmp_path / "s1").read("model/still"), weights(0))


def test_every_step_needs_one_base_and_a_new_one_comes_when_deltas_stop_paying(tmp_path):
    steps = [weights(0), nudged(weights(0), 100), nudged(weights(0), 7), weights(1), weights(1), weights(1)]
    written = [save(tmp_path, step, {"w": whole}).bytes_written for step, whole in enumerate(steps)]
    used = [bases(tmp_path, step) for step in range(len(steps))]
    assert len(used[0]) == 1 and used[0] == used[1] == used[2]
    assert used[3] == set() and used[4] == used[5] != used[0]  # step 3 found nothing to use in the base
    assert written[1] < 0.012 * written[0] and written[5] < 0.002 * written[0]
    for step, whole in enumerate(steps):
        assert_same(sf.open(tmp_path / f"s{step}").read("w"), whole)


def test_deltas_that_have_grown_large_end_their_base(tmp_path):
    mostly_new = torch.cat([weights(1)[:800], weights(0)[800:]])
    for step, whole in enumerate([weights(0), mostly_new, mostly_new]):
        save(tmp_path, step, {"w": whole}, compress=True)
    assert bases(tmp_path, 0) == bases(tmp_path, 1) != bases(tmp_path, 2)


def flip_a_late_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) * 9 // 10] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("harm", [flip_a_late_bit, lambda file: file.unlink()], ids=["damaged", "missing"])
def test_a_bad_base_is_replaced(tmp_path, harm):
    save(tmp_path, 0, {"w": weights(0)})
    (base,) = bases(tmp_path, 0)
    harm(tmp_path / base)
    with pytest.warns(sf.CheckpointWarning, match="a new base is written"):
        save(tmp_path, 1, {"w": weights(0)})
    assert base not in bases(tmp_path, 1)
    assert sf.verify(tmp_path / "s1").notices == []
    assert_same(sf.open(tmp_path / "s1").read("w"), weights(0))


def test_each_rank_codes_its_own_shards_and_another_division_gets_new_bases(tmp_path):
    wholes = [weights(0), nudged(weights(0), 100), nudged(weights(0), 50)]

    def work(rank):
        for step, dim in enumerate([0, 0, 1]):
            layout = sf.Mesh(tp=2).layout(wholes[step].shape, sf.Split("tp", dim))
            save(tmp_path, step, {"w": sf.Shard(wholes[step].chunk(2, dim)[rank], layout)})

    run_ranks(2, work)
    assert len(bases(tmp_path, 0)) == 2 and bases(tmp_path, 0) == bases(tmp_path, 1)
    assert bases(tmp_path, 2).isdisjoint(bases(tmp_path, 0))
    for step, whole in enumerate(wholes):
        assert_same(sf.open(tmp_path / f"s{step}").read("w"), whole)


def test_a_failed_save_takes_its_new_bases_back(tmp_path):
    def work(rank):
        with pytest.raises(sf.MismatchError):
            save(tmp_path, 0, {"w": torch.full((9,), rank)})

    run_ranks(2, work)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_verify_names_a_missing_base_once(tmp_path):
    save(tmp_path, 0, {"w": weights(0)})
    save(tmp_path, 1, {"w": nudged(weights(0), 100)})
    (base,) = bases(tmp_path, 1)
    (tmp_path / base).unlink()
    with pytest.raises(sf.DamagedError) as raised:
        sf.verify(tmp_path / "s1")
    assert str(raised.value).count(base) == 1
    assert "2 files" not in str(raised.value)


def test_a_step_that_was_copied_by_hand_says_what_it_lacks_and_the_advice_works(tmp_path):
    whole = nudged(weights(0), 100)
    save(tmp_path / "run", 0, {"w": weights(0)})
    save(tmp_path / "run", 1, {"w": whole})
    shutil.copytree(tmp_path / "run/s1", tmp_path / "out/s1")
    for read in (sf.verify, lambda path: sf.open(path).read("w")):
        with pytest.raises(sf.DamagedError, match=r"out/shared/data-.* is missing.*shardfmt copy"):
            read(tmp_path / "out/s1")
    sf.copy(tmp_path / "run/s1", tmp_path / "alone/s1")
    shutil.copytree(tmp_path / "run/shared", tmp_path / "out/shared")
    for path in ("alone/s1", "out/s1"):
        assert_same(sf.open(tmp_path / path).read("w"), whole)
