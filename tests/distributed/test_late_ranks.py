"""A rank that is late for a save, or leaves one out: the next save works, and no checkpoint mixes two calls.

Barriers decide who is late. Only a save that must fail has a short timeout.
"""

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from tests.ranks import outcome, run_ranks

SHORT, LONG = 0.2, 60
MODES = ["save", "async_save", "overwrite", "async overwrite", "manager", "async manager"]


class Saver:
    """Saves a tensor whose shards all hold the step."""

    def __init__(self, mode, folder):
        self.mode, self.folder = mode, folder / mode
        self.manager = sf.CheckpointManager(self.folder, asynchronous="async" in mode)

    def place(self, step):
        return self.folder / ("latest" if "overwrite" in self.mode else f"step-{step}")

    def start(self, step, timeout=LONG):
        """Returns a function that gives the save's error, or None."""
        size = dist.get_world_size()
        state = {"w": sf.Shard(torch.tensor([step]), sf.Mesh(dp=size).layout((size,), sf.Split("dp", 0)))}
        if "manager" in self.mode:
            result = outcome(self.manager.save, step, state, timeout=timeout)
        else:
            save = sf.async_save if "async" in self.mode else sf.save
            result = outcome(
                save, state, self.place(step), overwrite="overwrite" in self.mode, timeout=timeout
            )

        def error():
            ended = outcome(result.result) if isinstance(result, sf.PendingSave) else result
            return ended if isinstance(ended, Exception) else None

        return error

    def saved(self, step):
        return sf.open(self.place(step)).read("w").tolist()


def _late_once(rank, folder, late, warm):
    # The others wait a second longer for rank 0, so it is late in fewer modes.
    for mode in MODES if late else ["async overwrite", "manager"]:
        saver = Saver(mode, folder)
        if warm:
            assert saver.start(1)() is None
        if rank != late:
            assert f"rank {late}: no sign of life" in str(saver.start(2, SHORT)())
        dist.barrier()
        # The others are in their next save by now, and nothing but the saves holds the ranks together.
        if rank == late and mode == "async overwrite":
            first, second = saver.start(2), saver.start(3)
            assert isinstance(first(), sf.RankError)
            # If the first has failed by then, the second call reports that, and its own save goes on.
            assert second() is None or str(second()) == str(first())
        else:
            assert rank != late or isinstance(saver.start(2)(), sf.RankError)
            assert saver.start(3)() is None
        dist.barrier()
        assert saver.saved(3) == [3] * dist.get_world_size(), mode
        assert "overwrite" in mode or not (saver.place(2) / "manifest.json").exists()
        dist.barrier()
        if not warm:
            return


@pytest.mark.parametrize("late", [0, 1])
def test_after_one_late_save_the_next_works_in_every_mode(tmp_path, late):
    run_ranks(2, _late_once, tmp_path, late, True)


@pytest.mark.parametrize("late", [0, 2])
def test_a_rank_may_be_late_for_the_very_first_save(tmp_path, late):
    run_ranks(3, _late_once, tmp_path, late, False)


def test_a_rank_that_is_late_for_several_overwrites_fails_each_of_them(tmp_path):
    def work(rank):
        saver = Saver("overwrite", tmp_path)
        assert saver.start(1)() is None
        if rank == 0:
            assert all(isinstance(saver.start(step, SHORT)(), sf.RankError) for step in (2, 3, 4))
        dist.barrier()
        if rank == 1:
            assert all("given up on this call" in str(saver.start(step)()) for step in (2, 3, 4))
        assert saver.start(5)() is None
        return saver.saved(5)

    assert run_ranks(2, work) == [[5, 5]] * 2


@pytest.mark.parametrize("mode", ["save", "async manager"])
def test_a_save_that_one_rank_left_out_can_be_repeated_or_passed_by(tmp_path, mode):
    def work(rank):
        saver = Saver(mode, tmp_path)
        assert saver.start(1)() is None
        for failed, next_step in [(2, 2), (3, 4)]:
            assert rank == 1 or isinstance(saver.start(failed, SHORT)(), sf.RankError)
            dist.barrier()
            assert saver.start(next_step)() is None
        return saver.saved(2), saver.saved(4)

    assert run_ranks(2, work) == [([2, 2], [4, 4])] * 2


@pytest.mark.parametrize("left_out", [1, 2])
def test_a_rank_that_left_overwrites_out_fails_as_many_and_is_then_in_step(tmp_path, left_out):
    def work(rank):
        saver = Saver("overwrite", tmp_path)
        assert saver.start(1)() is None
        for step in range(2 * left_out):
            if rank == 0 or step >= left_out:
                assert isinstance(saver.start(2, SHORT)(), sf.RankError)
            dist.barrier()
        assert saver.start(3)() is None
        return saver.saved(3)

    assert run_ranks(2, work) == [[3, 3]] * 2


def test_ranks_get_in_step_again_when_one_skips_a_save_that_the_others_still_wait_in(tmp_path):
    def work(rank):
        saver = Saver("save", tmp_path)
        errors = [saver.start(step)() for step in (1, 2, 3, 4) if (rank, step) != (1, 2)]
        return [type(error).__name__ for error in errors if error], errors[-1], saver.saved(4)

    assert run_ranks(2, work) == [
        (["MismatchError", "RankError"], None, [4, 4]),
        (["MismatchError"], None, [4, 4]),
    ]
