"""The async mode, and snapshots in memory."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.storage import open_store
from tests.manager.faults import before, fail
from tests.manager.runs import committed, heard, held_by, resumed, save_all, state_at, whole
from tests.ranks import run_ranks


def test_a_stalled_save_holds_the_values_at_the_call_and_later_ones_wait_their_turn(root):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    go_on, weights, metrics = threading.Event(), {}, {}
    with (
        before(lambda: go_on.wait(60), ["write"], "step-1"),
        sf.CheckpointManager(root, asynchronous=True) as manager,
    ):
        for step in (1, 2, None):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            metrics["loss"] = step
            if step:
                weights[step] = model.weight.detach().clone()
                pending = manager.save(step, {"model": model, "optimizer": optimizer}, metrics)
        assert not pending.done() and manager.steps() == []
        go_on.set()
    assert pending.result().path == manager.path()
    for entry in manager.list():
        checkpoint = sf.open(entry.path)
        assert checkpoint.read("optimizer/state/weight/step") == entry.metrics["loss"] == entry.step
        assert torch.equal(checkpoint.read("model/weight"), weights.pop(entry.step))
    assert not weights


@pytest.mark.parametrize("where", ["result", "save", "wait", "close", "finish"])
def test_an_error_surfaces_once(root, where):
    manager = sf.CheckpointManager(root, keep_last=1, asynchronous=True)
    save_all(manager, 1)
    with before(fail, ["write"], "step-2"):
        pending = manager.save(2, state_at(2))
        assert manager.restore(state_at(-1)) == 1
    with pytest.raises(sf.StorageError, match="No space"):
        if where in ("save", "finish"):
            getattr(manager, where)(3, state_at(3))
        else:
            getattr(pending if where == "result" else manager, where)()
    manager.close()
    assert manager.steps() == [3 if where in ("save", "finish") else 1]


def test_a_program_that_raises_during_a_save_still_commits_and_prunes(root):
    program = f"""
import time, torch, shardfmt as sf
copies = dict(copy_to={str(root / "{step}.pt")!r}, copy_every=2)
manager = sf.CheckpointManager({str(root)!r}, keep_last=1, asynchronous=True, **copies)
for step in (1, 2):
    manager.save(step, {{"model": {{"w": torch.full((2,), step)}}}}, progress=lambda _: time.sleep(0.1))
raise RuntimeError("the trainer's own")
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stderr.strip().endswith("the trainer's own")
    assert committed(root) == ["step-2"]
    assert torch.load(root / "2.pt")["model"]["w"].tolist() == [2, 2]


def _beside_collectives(rank, root):
    with sf.CheckpointManager(root, asynchronous=True, save_every=1, save_every_minutes=60) as manager:
        for step in range(1, 51):
            total = torch.tensor(step)
            dist.all_reduce(total)
            assert total == 2 * step and manager.should_save(step)
            save_all(manager, step, rank=rank, size=2)


def test_fifty_saves_while_the_trainer_runs_collectives(root):
    run_ranks(2, _beside_collectives, root)
    assert sf.CheckpointManager(root).steps() == list(range(1, 51))
    for step in range(1, 51):
        assert torch.equal(sf.open(root / f"step-{step}").read("model/w"), whole(step))


def _roll_back(rank, root, size):
    def back(step=None):
        state = state_at(-1, rank, size)
        assert manager.rollback(state, step) == held_by(state, rank, size)
        return state["at"]

    manager = sf.CheckpointManager(root, keep_in_memory=2, asynchronous=True)
    save_all(manager, 10, rank=rank, size=size)
    assert back() == 10
    for step in (11, 12, 13):
        manager.snapshot(step, state_at(step, rank, size))
    with before(fail, ["read_into", "list", "size"]):
        assert (back(), back(12), back()) == (13, 12, 12)
    with pytest.raises(sf.NotFoundError):
        back(11)
    manager.snapshot(13, state_at(13, rank, size))
    assert (back(), back(12)) == (13, 12)
    save_all(manager, 14, rank=rank, size=size)
    assert (back(), back(10)) == (14, 10)
    with pytest.raises(sf.NotFoundError):
        back(13)
    return manager.steps()


@pytest.mark.parametrize("size", [1, 2])
def test_rollback_from_memory_beside_durable_checkpoints(root, size):
    assert run_ranks(size, _roll_back, root, size) == [[10, 14]] * size


def test_snapshots_do_not_pile_up_and_are_freed(root):
    def in_memory():
        return sum(name.endswith("manifest.json") for name in open_store("memory://x").split()[0].walk())

    others = in_memory()
    with sf.CheckpointManager(root, keep_in_memory=2) as manager:
        for step in (1, 2, 3, 3, 2, 3):
            manager.snapshot(step, state_at(step))
        assert in_memory() == others + 2
    assert in_memory() == others and not root.exists()


def test_a_step_in_memory_is_not_a_saved_one(root):
    manager = sf.CheckpointManager(root, save_every=5)
    save_all(manager, 5)
    manager.snapshot(4, state_at(4))
    manager.rollback(state_at(-1))
    assert manager.should_save(5)
    with heard():
        manager.finish(5, state_at(55))
    assert resumed(root) == (5, 55)


def test_a_snapshot_of_an_abandoned_future_does_not_stand_for_its_step(root):
    manager, state = sf.CheckpointManager(root, keep_in_memory=2), state_at(-1)
    for step in (1, 2):
        manager.snapshot(step, state_at(step))
    manager.rollback(state, 1)
    manager.save(2, state_at(22))
    assert (manager.rollback(state, 1), held_by(state)) == (1, 1)
    assert (manager.rollback(state, 2), held_by(state)) == (2, 22)


def _archive_in_the_background(rank, root):
    def archive(path):
        state = state_at(-1)
        sf.load(state, path)
        sf.save(state, root.parent / "archive")
        manager.tag("archived", state["at"])

    with sf.CheckpointManager(root, keep_last=1, asynchronous=True, delete=archive) as manager:
        save_all(manager, 1, 2, 3)
    return manager.tags()


def test_a_hook_in_the_background_does_not_wait_for_its_own_save(root):
    with heard():
        assert run_ranks(1, _archive_in_the_background, root, seconds=20) == [{"archived": 1}]
    assert sf.open(root.parent / "archive").values["at"] == 1
