"""A long run costs as many storage calls as a short one, and its index never changes an answer."""

import os
import shutil

import pytest

import shardfmt as sf
from tests.manager.faults import calls, killed
from tests.manager.runs import committed, flip, heard, reseal, resumed, save_all, state_at

INDEX = "shardfmt-index.json"


@pytest.fixture(autouse=True)
def _no_sync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def long_run(root, count, **options):
    """Steps 1 to `count`. All but the first and the last are copies, which are quicker to make."""
    sf.CheckpointManager(root).save(1, state_at(1), {"loss": 1})
    for step in range(2, count):
        shutil.copytree(root / "step-1", root / f"step-{step}")
        run = {"folder": f"step-{step}", "step": step, "commit": step}
        reseal(root / f"step-{step}", lambda manifest, run=run: manifest["run"].update(run))
    manager = sf.CheckpointManager(root, **options)
    manager.save(count, state_at(count), {"loss": float("nan")})
    return manager


@pytest.mark.parametrize(
    "policy",
    [lambda n: {}, lambda n: {"keep_last": n}, lambda n: {"keep_best": n, "metric": "loss"}],
    ids=["all", "last", "best"],
)
def test_the_calls_do_not_grow_with_the_run(tmp_path, policy):
    def measure(count):
        root = tmp_path / str(count)
        manager = long_run(root, count, **policy(count))
        return [
            calls(lambda: manager.save(count + 1, state_at(0), {"loss": 0})),
            calls(
                lambda: sf.CheckpointManager(root, **policy(count)).save(count + 2, state_at(0), {"loss": 0})
            ),
            calls(lambda: sf.open(root)),
            calls(lambda: resumed(root)),
            calls(sf.CheckpointManager(root).latest_step),
        ]

    assert measure(30) == measure(120)


def test_steps_that_are_set_aside_and_folders_that_hold_only_notes_cost_nothing(tmp_path):
    def measure(count):
        manager = long_run(root := tmp_path / str(count), count)
        for step in range(1, count // 2):
            (root / f"step-{step}/manifest.json").rename(root / f"step-{step}/notes")
        (root / INDEX).unlink()
        with heard():
            save_all(manager, count // 2 + 3, 1000)
        return calls(lambda: save_all(manager, 1001)), calls(lambda: sf.open(root))

    assert measure(30) == measure(120)


@pytest.mark.parametrize("spoil", [os.unlink, flip, lambda path: path.write_text("[]")])
def test_the_index_can_be_lost(root, spoil):
    manager = long_run(root, 12)
    spoil(root / INDEX)
    assert resumed(root) == (12, 12)
    save_all(manager, 13)
    assert calls(lambda: sf.open(root))["manifest"] < 12


@pytest.mark.parametrize(
    ("method", "part"), [("publish", "set-aside"), ("publish", INDEX), ("delete", "unfinished")]
)
def test_a_rollback_that_is_killed_after_its_commit_is_the_latest(root, method, part):
    long_run(root, 12)
    with heard():
        killed(lambda: sf.CheckpointManager(root).save(5, state_at(55)), method, part)
    assert resumed(root) == (5, 55)


def test_an_index_that_is_out_of_date_is_noticed(root):
    """As after a program that keeps none has rolled back, pruned, and used the same folders again."""
    manager = long_run(root, 14)
    stale = (root / INDEX).read_bytes()
    with heard():
        save_all(manager, 10)
    manager.prune(set_aside=True)
    for steps, latest in [((), (10, 10)), ((11,), (11, 11)), ((12, 13, 14, 15), (15, 15))]:
        save_all(manager, *steps)
        (root / INDEX).write_bytes(stale)
        assert resumed(root) == latest
    save_all(manager, 16)
    assert manager.steps() == list(range(1, 17))


def test_nothing_is_deleted_on_the_word_of_the_index(root, tmp_path):
    long_run(root, 20)
    shutil.rmtree(root / "step-3")
    sf.save(state_at(33), root / "step-3")
    reseal(root / "step-4", lambda manifest: manifest["dtypes"].update(F6_E3M2=6))
    save_all(sf.CheckpointManager(root, keep_last=1), 21)
    assert committed(root) == ["step-21", "step-3", "step-4"]


def test_a_resume_falls_back_past_any_number_of_damaged_steps(root):
    long_run(root, 22)
    for step in range(2, 23):
        flip(max(root.glob(f"step-{step}/data-*/*model*")))
    with heard():
        assert resumed(root) == (1, 1)


def test_a_run_that_is_short_again_has_no_index(root):
    long_run(root, 12)
    save_all(sf.CheckpointManager(root, keep_last=1), 13, 14)
    assert not (root / INDEX).exists()
