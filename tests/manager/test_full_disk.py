"""A disk with room for one checkpoint more than is kept. No kill may leave the run unable to save."""

import os
from contextlib import contextmanager

import pytest
import torch

import shardfmt as sf
from tests.manager.faults import fail, intercepted, killed
from tests.manager.runs import committed, heard

SIZE = 100_000


def state():
    return {"w": torch.ones(SIZE, dtype=torch.uint8)}


@contextmanager
def room_for(checkpoints, root):
    def around(method, url, proceed, args):
        used = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
        if used + args[1] > checkpoints * SIZE:
            fail()
        return proceed(*args)

    with intercepted(around, ["write", "publish"]):
        yield


def manager(root):
    return sf.CheckpointManager(root, keep_last=2)


@pytest.fixture(autouse=True)
def _steady(root, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    trainer = manager(root)
    for step in (10, 20, 30):
        trainer.save(step, state())


@pytest.mark.parametrize("step", [35, 40, 50])
@pytest.mark.parametrize(
    ("method", "part"),
    [
        ("publish", "manifest"),
        ("publish", "/latest"),
        ("delete", "step-20/manifest"),
        ("delete_tree", "step-20/"),
    ],
)
def test_a_restarted_job_saves_at_its_first_attempt(root, method, part, step):
    killed(lambda: manager(root).save(40, state()), method, part)
    with room_for(3.5, root):
        job = manager(root)
        step = max(step, job.restore_or_initialize(state()) + 1)
        job.save(step, state())
    assert job.latest_step() == step
    assert len(list(root.glob("step-*/data-*"))) == len(committed(root)) == 2


def test_a_job_that_does_not_restore_clears_remains_ahead_of_it_at_its_second_attempt(root):
    killed(lambda: manager(root).save(90, state()), "publish", "manifest")
    with room_for(3.5, root):
        with pytest.raises(sf.StorageError):
            manager(root).save(40, state())
        manager(root).save(40, state())
    assert sorted(path.name for path in root.glob("step-*")) == ["step-30", "step-40"]


def test_remains_are_cleared_when_not_even_a_marker_fits(root):
    killed(lambda: manager(root).save(90, state()), "publish", "manifest")
    with room_for(3, root), heard(), pytest.raises(sf.StorageError):
        manager(root).save(40, state())
    assert not (root / "step-90").exists()
