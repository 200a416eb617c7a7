"""Several ranks, on one folder or with a folder for each node."""

import os
import shutil
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from tests.manager.faults import READS, before, fail, intercepted
from tests.manager.runs import committed, data_file, flip, heard, held_by, resumed, save_all, state_at, whole
from tests.ranks import DEAD, outcome, run_ranks


def _save(rank, root, size, steps):
    save_all(sf.CheckpointManager(root), *steps, rank=rank, size=size)


def _resume(rank, root, size):
    with heard() as warnings:
        return resumed(root, rank, size), len(warnings)


def test_damage_that_one_rank_meets_takes_all_back_on_another_mesh(root):
    run_ranks(3, _save, root, 3, [1, 2])
    flip(data_file(root / "step-2"))
    assert run_ranks(2, _resume, root, 2) == [((1, 1), 1)] * 2


def _resume_late(rank, root, hidden, seconds, timeout):
    visible = time.monotonic() + seconds

    def late(method, url, proceed, args):
        if hidden not in url or time.monotonic() > visible:
            return proceed(*args)
        if method == "read_into":
            raise sf.NotFoundError(url)
        return None if method == "size" else type(proceed(*args))({}, [])

    with intercepted(late, READS) if rank == 1 else nullcontext():
        return outcome(resumed, root, rank, 2, timeout=timeout)


@pytest.mark.parametrize("hidden", ["step-2", "step-2/data-"])
def test_a_rank_that_sees_a_checkpoint_late_loads_the_same_one(root, hidden):
    save_all(sf.CheckpointManager(root), 1, 2)
    assert run_ranks(2, _resume_late, root, hidden, 2, 60) == [(2, 2)] * 2


def test_files_that_one_rank_never_sees_are_no_reason_to_fall_back(root):
    save_all(sf.CheckpointManager(root), 1, 2)
    first, second = run_ranks(2, _resume_late, root, "step-2/data-", 1000, 4)
    assert (type(first), type(second)) == (sf.RankError, sf.StorageError) and "rank 1" in str(first)
    assert sf.CheckpointManager(root).steps() == [1, 2]


def _misbehave(rank, root, how):
    manager = sf.CheckpointManager(root, keep_last=1)
    save_all(manager, 1, rank=rank, size=3)
    state, odd = state_at(2, rank, 3), rank == 1
    if odd and how == "never calls":
        return None
    trouble = {"raises": fail, "dies": lambda: os._exit(1)}.get(how) if odd else None
    with before(trouble, ["write"]) if trouble else nullcontext():
        timeout = 60 if how in ("raises", "another step") else 1.5
        return outcome(manager.save, 2 + (odd and how == "another step"), state, timeout=timeout)


@pytest.mark.parametrize("how", ["raises", "dies", "never calls", "another step"])
def test_one_rank_spoils_a_save_and_the_others_name_it(root, how):
    first, second, third = run_ranks(3, _misbehave, root, how, may_die=True)
    for error in (first, third):
        assert isinstance(error, sf.MismatchError if how == "another step" else sf.RankError)
        assert "rank 1" in str(error)
    assert (second == DEAD) == (how == "dies")
    assert (committed(root), resumed(root)) == (["step-1"], (1, 1))


def _in_subgroups(rank, root):
    pair = dist.new_group([1, 2])
    if rank == 0:
        save_all(sf.CheckpointManager(root / "alone", group="self"), 7)
    else:
        manager = sf.CheckpointManager(root / "pair", group=pair, copy_to=root / "{step}.pt")
        manager.finish(8, state_at(8, rank - 1, 2))
        dist.destroy_process_group()
        manager.close()


def test_a_subgroup_and_a_process_alone(root):
    run_ranks(3, _in_subgroups, root)
    assert (resumed(root / "alone"), resumed(root / "pair")) == ((7, 7), (8, 8))
    assert torch.equal(torch.load(root / "8.pt")["model"]["w"], whole(8))


def _unshared(rank, root):
    return outcome(sf.CheckpointManager(root / str(rank)).save, 1, state_at(1, rank, 2))


def test_ranks_that_share_no_folder_fail_at_the_save(root):
    assert all(isinstance(error, sf.MismatchError) for error in run_ranks(2, _unshared, root))
    assert not list(root.rglob("manifest.json"))


NODES = ["a", "b", "b"]


def _on_nodes(rank, root, saves, failing=None):
    def delete(path):
        deleted.append(os.path.basename(path))
        shutil.rmtree(path)

    deleted, state = [], state_at(-1, rank, 3)
    options = {"keep_last": 2, "keep_best": 1, "metric": "loss", "delete": delete}
    manager = sf.CheckpointManager(root / NODES[rank], node_local=True, **options)
    with heard() as warnings:
        step = outcome(manager.restore_or_initialize, state)
        for saved in saves:
            with before(fail, ["publish"], f"b/step-{failing}/manifest"):
                outcome(manager.save, saved, state_at(saved, rank, 3), {"loss": saved * (1 - rank)})
    return step, step if isinstance(step, Exception) else held_by(state, rank, 3), deleted, warnings


def test_each_node_keeps_and_prunes_its_own_part(root):
    results = run_ranks(3, _on_nodes, root, [1, 2, 3, 4])
    assert committed(root / "a") == committed(root / "b") == ["step-1", "step-3", "step-4"]
    assert results[0][2] == results[1][2] + results[2][2] == ["step-2"]
    assert run_ranks(3, _on_nodes, root, []) == [(4, 4, [], [])] * 3
    with pytest.raises(sf.MismatchError, match="one node's part"):
        resumed(root / "a", node_local=True)
    with pytest.raises(sf.UsageError, match="one node's part"):
        sf.CheckpointManager(root / "a", keep_last=1).prune()


def test_a_step_that_only_some_nodes_committed_is_not_resumed_and_blocks_nothing(root):
    run_ranks(3, _on_nodes, root, [1, 2], 2)
    assert (committed(root / "a"), committed(root / "b")) == (["step-1", "step-2"], ["step-1"])
    assert run_ranks(3, _on_nodes, root, [2]) == [(1, 1, [], [])] * 3
    for node in "ab":
        assert sorted(path.name for path in (root / node).glob("step-*")) == ["step-1", "step-2.1"]


def test_a_step_that_a_node_has_lost_is_damage(root):
    run_ranks(3, _on_nodes, root, [1, 2])
    shutil.rmtree(root / "b/step-2")
    for step, held, _, warnings in run_ranks(3, _on_nodes, root, []):
        assert (step, held) == (1, 1) and "step-2 is missing from the folder of ranks 1, 2" in warnings[0]
    shutil.rmtree(root / "a")
    assert all(isinstance(error, sf.DamagedError) for error, *_ in run_ranks(3, _on_nodes, root, []))


def _overwrite_on_nodes(rank, root):
    place = root / NODES[rank] / "last"
    sf.save(state_at(1, rank, 3), place, node_local=True, overwrite=True)
    with before(fail, ["publish"], "b/last/manifest"):
        error = outcome(sf.save, state_at(2, rank, 3), place, node_local=True, overwrite=True)
    state = state_at(-1, rank, 3)
    sf.load(state, place)
    return type(error), held_by(state, rank, 3)


def test_nodes_do_not_overwrite_since_they_cannot_do_it_in_one_step(root):
    assert run_ranks(3, _overwrite_on_nodes, root) == [(sf.UsageError, 1)] * 3
