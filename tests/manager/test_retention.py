import math
import os
import shutil
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfmt as sf
from tests.manager.faults import before, fail
from tests.manager.runs import committed, data_file, files, flip, heard, resumed, save_all, state_at, whole
from tests.ranks import outcome

NAN = math.nan


def run_scores(root, scores, **options):
    """Saves steps 1, 2, ... and restarts the manager each time."""
    for step, score in enumerate(scores, 1):
        manager = sf.CheckpointManager(root, metric="loss", **options)
        manager.save(step, state_at(step), {"loss": score})
    return manager


@pytest.mark.parametrize(
    ("options", "scores", "steps", "best"),
    [
        ({}, [3, 1, 2], [1, 2, 3], 2),
        ({"keep_last": 2}, [1, 2, 3, 4], [3, 4], 3),
        ({"keep_best": 2}, [3, 1, 2, 5, 4], [2, 3, 5], 2),
        ({"keep_best": 1, "mode": "max"}, [3, 9, 2, 1], [2, 4], 2),
        ({"keep_best": 1}, [1, 1, 2], [2, 3], 2),
        ({"keep_best": 1, "mode": "max"}, [1, 1, 0], [2, 3], 2),
        ({"keep_best": 1}, [NAN, math.inf, NAN, NAN], [2, 4], 2),
        ({"keep_best": 1, "mode": "max"}, [NAN, -math.inf, NAN], [2, 3], 2),
        ({"keep_best": 2}, [NAN, NAN, NAN], [2, 3], None),
        ({"keep_every": 2}, [1, 2, 3, 4, 5], [2, 4, 5], 2),
        ({"keep_last": 2, "keep_best": 1, "keep_every": 3}, [0, 5, 5, 5, 5, 5, 5], [1, 3, 6, 7], 1),
        ({"keep_best": 2, "skip_poor": True}, [3, 2, 4, 1, NAN, 9], [2, 4], 4),
        ({"keep_best": 1, "keep_every": 3, "skip_poor": True}, [1, 2, 3, 4], [1, 3], 1),
    ],
)
def test_policies_combine(root, options, scores, steps, best):
    manager = run_scores(root, scores, **options)
    assert (manager.steps(), manager.best_step()) == (steps, best)
    assert sorted(path.name for path in root.glob("step-*")) == [f"step-{step}" for step in steps]
    assert not files(root / "unfinished")


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from([0.0, 1.0, 2.0, NAN])), max_size=8))
def test_any_order_of_steps_against_a_plain_list(saves):
    root, expected, aside = f"memory://{os.urandom(8).hex()}", [], 0
    for step, loss in saves:
        manager = sf.CheckpointManager(root, keep_last=2, keep_best=1, metric="loss")
        with heard():
            manager.save(step, state_at(step), {"loss": loss})
        aside += sum(old >= step for old, _ in expected)
        expected = [*(item for item in expected if item[0] < step), (step, loss)]
        best = min(expected, key=lambda item: (9 if math.isnan(item[1]) else item[1], -item[0]))
        expected = [item for item in expected if item[0] in (best[0], *dict(expected[-2:]))]
        assert manager.steps() == list(dict(expected))
        assert sum(entry.status == "superseded" for entry in manager.list()) == aside


def test_a_skipped_save_writes_nothing_unless_it_is_tagged_or_the_last(root):
    manager = run_scores(root, [1], keep_best=1, skip_poor=True)
    stored = files(root)
    assert manager.save(2, state_at(2), {"loss": 5}) is None and files(root) == stored
    manager.save(3, state_at(3), {"loss": 5}, tags="mine")
    manager.finish(4, state_at(4), {"loss": 5})
    assert manager.steps() == [1, 3, 4]


@pytest.mark.parametrize(
    "metrics", [None, {"los": 0}, {"loss": "0"}, {"loss": None}, {"loss": torch.zeros(2)}]
)
def test_a_missing_or_non_numeric_metric_is_reported_and_the_step_is_saved(root, metrics):
    manager = run_scores(root, [5], keep_best=1, skip_poor=True)
    with heard() as warnings:
        manager.save(2, state_at(2), metrics)
    assert warnings and all("'loss'" in text for text in warnings)
    assert (manager.steps(), manager.best_step()) == ([1, 2], 1)


def test_metrics_may_be_tensors_and_numpy_values(root):
    manager = sf.CheckpointManager(root)
    metrics = {"a": torch.tensor(0.5, requires_grad=True), "b": np.float32(2), "c": -math.inf}
    manager.save(np.int64(3), state_at(3), metrics)
    assert [(entry.step, entry.metrics) for entry in manager.list()] == [
        (3, {"a": 0.5, "b": 2, "c": -math.inf})
    ]


def test_tags_protect_move_and_go(root):
    manager = sf.CheckpointManager(root, keep_last=1)
    manager.save(1, state_at(1), tags=["warm", "stable"])
    manager.save(2, state_at(2), tags="stable")
    save_all(manager, 3)
    manager.tag("v1.0")
    save_all(manager, 4)
    assert (manager.steps(), manager.tags()) == ([1, 2, 3, 4], {"stable": 2, "v1.0": 3, "warm": 1})
    manager.untag("warm")
    manager.tag("v1.0", "stable")
    manager.prune()
    assert manager.steps() == [2, 4]


def test_a_damaged_tag_stops_pruning_until_it_is_mended(root):
    manager = sf.CheckpointManager(root, keep_last=1)
    manager.save(1, state_at(1), tags="warm")
    flip(root / "tags/warm.json")
    with pytest.warns(sf.CheckpointWarning, match="damaged: warm"):
        save_all(manager, 2, 3)
    with pytest.raises(sf.DamagedError, match=r"warm\.json"):
        manager.restore(state_at(-1), "warm")
    manager.tag("warm", 1)
    assert [entry.step for entry in manager.prune().deleted] == [2]


def test_keep_one_and_a_full_disk(root):
    manager = sf.CheckpointManager(root, keep_last=1)
    save_all(manager, 1)
    with before(fail, ["write"]), pytest.raises(sf.StorageError, match="No space"):
        save_all(manager, 2)
    assert resumed(root) == (1, 1)


def test_prune_frees_a_full_disk(root):
    save_all(sf.CheckpointManager(root), 1, 2)
    with before(fail, ["write", "publish"]):
        assert not sf.CheckpointManager(root, keep_last=1).prune().problems
    assert not (root / "step-1").exists()


def test_a_stalled_save_is_neither_counted_nor_cleared(root):
    stalled, go_on = threading.Event(), threading.Event()
    save_all(sf.CheckpointManager(root), 10)
    ended = []
    slow = threading.Thread(target=lambda: ended.append(outcome(save_all, sf.CheckpointManager(root), 30)))
    with before(lambda: (stalled.set(), go_on.wait(60)), ["publish"], "step-30/manifest"), heard():
        slow.start()
        try:
            assert stalled.wait(60)
            in_progress = files(root / "step-30")
            manager = sf.CheckpointManager(root, keep_last=1)
            save_all(manager, 20)
            manager.prune()
            assert [(entry.step, entry.status) for entry in manager.list()] == [
                (20, "committed"),
                (30, "unfinished"),
            ]
            assert resumed(root) == (20, 20)
            assert in_progress and files(root / "step-30") == in_progress
        finally:
            go_on.set()
            slow.join()
    assert isinstance(ended[0], sf.ExistsError)
    assert resumed(root) == (20, 20)


def test_only_our_own_files_are_deleted(root, tmp_path):
    manager = sf.CheckpointManager(root)
    save_all(manager, 1, 2, 3)
    shutil.copytree(root / "step-3", root / "step-4", ignore=shutil.ignore_patterns("manifest.json"))
    shutil.copytree(root / "step-1", root / "step-1-backup")
    sf.save(state_at(9), root / "step-1/exported")
    (root / "step-1/scores.txt").write_text("0.9")
    shutil.move(root / "step-2", tmp_path / "archive")
    (root / "step-2").symlink_to(tmp_path / "archive")
    others = [root / "step-4", root / "step-1-backup", root / "step-1/exported", tmp_path / "archive"]
    expected = [files(folder) for folder in others]
    with pytest.warns(sf.CheckpointWarning, match="no manifest.*step-4"):
        assert resumed(root) == (3, 3)
    manager = sf.CheckpointManager(root, keep_last=1)
    save_all(manager, 4, 5)
    manager.prune(set_aside=True)
    assert manager.steps() == [2, 5] and [files(folder) for folder in others] == expected
    assert sorted(os.listdir(root / "step-1")) == ["exported", "scores.txt"]


def test_a_half_finished_copy_beside_our_remains_is_not_cleared_with_them(root, tmp_path):
    sf.save(state_at(2), tmp_path / "source")
    manager = sf.CheckpointManager(root)
    with before(fail, ["delete_tree"]), before(fail, ["publish"], "manifest"), pytest.raises(sf.StorageError):
        save_all(manager, 2)
    copied = max((tmp_path / "source").glob("data-*"))
    shutil.copytree(copied, root / "step-2" / copied.name)
    assert len(os.listdir(root / "step-2")) == 2
    save_all(manager, 3)
    assert os.listdir(root / "step-2") == [copied.name]


def test_prune_refuses_while_the_latest_is_not_all_there(root):
    save_all(sf.CheckpointManager(root), 1, 2)
    data_file(root / "step-2").unlink()
    with pytest.raises(sf.DamagedError, match="not pruned"):
        sf.CheckpointManager(root, keep_last=1).prune()
    assert committed(root) == ["step-1", "step-2"]


def test_a_dry_run_changes_nothing(root):
    save_all(sf.CheckpointManager(root), 1, 2, 3)
    manager, stored = sf.CheckpointManager(root, keep_last=1), files(root)
    planned = manager.prune(dry_run=True)
    assert [entry.step for entry in planned.deleted] == [1, 2] and files(root) == stored
    assert manager.prune() == planned and committed(root) == ["step-3"]


def test_a_hook_replaces_deletion_and_is_tried_again(root, tmp_path):
    archive = tmp_path / "archive"
    manager = sf.CheckpointManager(
        root, keep_last=1, delete=lambda p: os.rename(p, archive / os.path.basename(p))
    )
    with pytest.warns(sf.CheckpointWarning, match="step-1 is left for the next prune: FileNotFoundError"):
        save_all(manager, 1, 2)
    assert manager.steps() == [1, 2]
    archive.mkdir()
    save_all(manager, 3)
    assert (committed(root), committed(archive)) == (["step-3"], ["step-1", "step-2"])
    assert resumed(archive) == (2, 2)


@pytest.mark.parametrize("method", ["delete", "delete_tree"])
def test_a_failed_deletion_warns_and_is_tried_again_after_a_restart(root, method):
    with before(fail, [method], "step-1"), pytest.warns(sf.CheckpointWarning, match="step-1 is left"):
        save_all(sf.CheckpointManager(root, keep_last=1), 1, 2)
    assert files(root / "step-1")
    save_all(sf.CheckpointManager(root, keep_last=1), 3)
    assert [path.name for path in root.glob("step-*")] == ["step-3"]


def test_the_best_are_averaged(root, tmp_path):
    manager = run_scores(root, [1, 7, 2, NAN, 9], keep_best=2)
    manager.average_best(tmp_path / "soup")
    assert torch.equal(sf.open(tmp_path / "soup").read("model/w"), (whole(1) + whole(3)) / 2)
    with pytest.warns(sf.CheckpointWarning, match="has 3 with a score"):
        manager.average_best(tmp_path / "all", 4)
    assert torch.allclose(sf.open(tmp_path / "all").read("model/w"), whole(3))


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_last": 1.5},
        {"keep_every": True},
        {"keep_best": 1},
        {"mode": "lowest"},
        {"skip_poor": True},
        {"skip_poor": True, "keep_best": 1, "metric": "loss", "keep_last": 1},
        {"delete": "yes"},
        {"save_every": 0},
        {"save_every_minutes": NAN},
        {"save_on_signal": "SIGTERM"},
        {"save_on_signal": 9},
        {"keep_in_memory": 0},
        {"copy_every": 5},
        {"copy_to": "copy.pt", "node_local": True},
    ],
    ids=str,
)
def test_bad_settings_are_refused(root, options):
    with pytest.raises(sf.UsageError):
        sf.CheckpointManager(root, **options)


@pytest.mark.parametrize(
    "call",
    [{"step": -1}, {"step": 1.0}, {"step": "1"}, {"step": 2**53}, {"metrics": 1.5}]
    + [{"tags": name} for name in ("../up", "", "latest", "best", "step-3", 5)],
    ids=str,
)
def test_bad_arguments_are_refused_before_anything_is_written(root, call):
    with pytest.raises(sf.UsageError):
        sf.CheckpointManager(root).save(**{"step": 1, "state": state_at(1), **call})
    assert not root.exists()


def test_a_save_that_commits_while_a_prune_reads_the_run_is_not_taken_for_remains(root):
    with before(fail, ["delete"], "unfinished"), heard():
        save_all(sf.CheckpointManager(root), 1, 2)
    (root / "step-1/manifest.json").rename(root / "to-come")

    def commit():
        if (root / "to-come").exists():
            (root / "to-come").rename(root / "step-1/manifest.json")

    with before(commit, ["size"], "step-2/manifest"):
        sf.CheckpointManager(root).prune()
    assert committed(root) == ["step-1", "step-2"]
    sf.verify(root / "step-1")
