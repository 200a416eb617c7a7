"""Incremental runs: a shared file stays for as long as anything may need it, and no longer."""

import itertools
import json
import os
import shutil

import pytest
import torch

import shardfmt as sf
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from tests.manager.faults import before, calls, fail, killed, meanwhile
from tests.manager.runs import files, flip, heard, held_by, reseal, state_at
from tests.manager.training import Job
from tests.ranks import run_ranks


@pytest.fixture(autouse=True)
def _no_sync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def job():
    return Job()


def incremental(root, **options):
    return sf.CheckpointManager(root, incremental=True, **options)


def listed(folder):
    """The size of each file that a step needs, by its path from the run folder."""
    records = json.loads((folder / "manifest.json").read_bytes())["files"]
    return {
        file["path"] if file.get("shared") else f"{folder.name}/{file['path']}": file["size"]
        for file in records
    }


def bases(folder):
    return {path for path in listed(folder) if path.startswith("shared/")}


def assert_nothing_to_spare(root):
    needed = set().union(*(bases(manifest.parent) for manifest in root.glob("*/manifest.json")))
    assert {path for path in files(root) if path.startswith("shared/")} == needed


@pytest.mark.parametrize(
    "options", [{}, {"compress": True}, {"asynchronous": True}, {"keep_optimizer": 1}], ids=str
)
def test_every_kept_step_loads_and_no_base_outlives_its_steps(root, job, options):
    manager = incremental(root, keep_last=2, keep_every=5, base_every=3, **options)
    for step in range(1, 10):
        job.train(manager, step)
        manager.wait()
        assert_nothing_to_spare(root)
    assert manager.steps() == [5, 8, 9]
    for step in manager.steps():
        job.assert_loads(root / f"step-{step}", step)
    resumed = Job()
    assert sf.CheckpointManager(root).restore_or_initialize(resumed.state) == 9
    job.train(sf.CheckpointManager(root.parent / "unbroken"), 10)
    resumed.train(manager, 10)
    manager.wait()
    job.assert_loads(root, 10)


def test_all_bases_are_written_anew_at_the_interval_also_across_restarts(root, job):
    written = [job.train(incremental(root, base_every=3), step).bytes_written for step in range(1, 8)]
    assert [size > written[0] / 2 for size in written] == [True, False, False, True, False, False, True]
    assert bases(root / "step-3").isdisjoint(bases(root / "step-4"))


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: flip(path, at=3000)])
def test_a_resume_falls_back_past_every_step_on_a_bad_base(root, job, spoil):
    job.train(incremental(root, base_every=3), *range(1, 7))
    spoil(root / next(path for path in bases(root / "step-4") if "model" in path))
    manager = incremental(root)
    with pytest.warns(sf.CheckpointWarning, match="FALLING BACK to step 3"):
        assert manager.restore_or_initialize(job.state) == 3
    job.train(manager, 4)
    job.assert_loads(root, 4)


def test_a_base_stays_for_what_is_set_aside_held_or_copied_within_the_run(root, job):
    manager = incremental(root, keep_last=1, base_every=1)
    job.train(manager, 1)
    shutil.copytree(root / "step-1", root / "best")
    job.train(manager, 2)
    with manager.hold(2), heard():
        job.train(manager, 9, 3, 4)
        for folder, step in [("best", 1), ("step-2", 2), ("step-9", 9), ("step-4", 4)]:
            job.assert_loads(root / folder, step)
    shutil.rmtree(root / "best")
    planned = manager.prune(set_aside=True, dry_run=True)
    assert manager.prune(set_aside=True) == planned and planned.shared_bytes > 3 * 128 * 128 * 4
    assert len(os.listdir(root / "shared")) == 1


UNKNOWN = {
    "unreadable": lambda folder: flip(folder / "manifest.json"),
    "too new": lambda folder: reseal(folder, lambda manifest: manifest["dtypes"].update(F6_E3M2=6)),
    "unreachable": lambda folder: (shutil.rmtree(folder), folder.symlink_to("elsewhere")),
}


@pytest.mark.parametrize("spoil", UNKNOWN.values(), ids=UNKNOWN)
def test_no_base_is_deleted_while_a_step_may_need_any(root, job, spoil):
    job.train(incremental(root, base_every=1), 1, 2)
    spoil(root / "step-1")
    stored = files(root / "shared")
    with heard() as warnings:
        job.train(incremental(root, base_every=1, keep_last=1), 3)
    assert stored.items() <= files(root / "shared").items()
    assert "may need any of them: step-1" in warnings[-1]


def test_a_prune_spares_the_new_bases_of_a_save_in_progress(root, job):
    job.train(manager := incremental(root, base_every=1), 1, 2)
    with (
        pytest.warns(sf.CheckpointWarning, match="stay until the next save"),
        meanwhile(
            lambda: sf.CheckpointManager(root, keep_last=1).prune(set_aside=True),
            "publish",
            "step-3/manifest",
        ),
    ):
        job.train(manager, 3)
    job.assert_loads(root, 3)
    assert manager.steps() == [2, 3]
    assert_nothing_to_spare(root)


def test_the_bases_of_a_killed_save_are_cleared_before_the_next_is_written(root, job):
    job.train(incremental(root), 1)
    killed(lambda: job.train(incremental(root, base_every=1), 2), "publish", "manifest")
    assert len(os.listdir(root / "shared")) == 2
    with meanwhile(lambda: assert_nothing_to_spare(root), "publish", ".lease"):
        job.train(incremental(root), 2)


def test_a_prune_says_how_to_free_the_bases_of_a_run_that_ended_with_a_kill(root, job):
    job.train(manager := incremental(root, base_every=1), 1, 2)
    killed(lambda: job.train(manager, 3), "publish", "manifest")
    (lease,) = root.glob("unfinished/*.lease")
    with pytest.warns(sf.CheckpointWarning, match=f"delete .*{lease.name} and prune again"):
        sf.CheckpointManager(root, keep_last=1).prune()
    lease.unlink()
    sf.CheckpointManager(root).prune()
    assert_nothing_to_spare(root)
    job.assert_loads(root, 2)


def test_what_else_lies_in_shared_stays(root, job):
    (root / "shared/tokenizer").mkdir(parents=True)
    (root / "shared/tokenizer/vocab.json").write_text("{}")
    (root / "shared/notes.txt").write_text("mine")
    with before(fail, ["list"], "shared/tokenizer"):
        job.train(incremental(root, keep_last=1, base_every=1), 1, 2)
    assert {"tokenizer/vocab.json", "notes.txt"} <= files(root / "shared").keys()


def test_a_huge_manifest_of_another_program_keeps_no_base(root, job):
    (root / "dataset").mkdir(parents=True)
    with (root / "dataset/manifest.json").open("wb") as file:
        file.truncate(MAX_MANIFEST_BYTES + 1)
    job.train(incremental(root, keep_last=1, base_every=1), 1, 2)
    assert len(os.listdir(root / "shared")) == 1


def test_a_hook_that_archives_steps_is_given_their_bases_too(root, job, tmp_path):
    def archive(path):
        os.renames(path, tmp_path / "archive" / os.path.relpath(path, root))

    job.train(incremental(root, keep_last=1, base_every=2, delete=archive), 1, 2, 3)
    for step in (1, 2):
        job.assert_loads(tmp_path / f"archive/step-{step}", step)
    assert_nothing_to_spare(root)


def test_list_and_inspect_tell_logical_stored_and_exclusive_bytes(root, job):
    job.train(manager := incremental(root, base_every=3, keep_optimizer=2), 1, 2, 3, 4)
    needs = {step: listed(root / f"step-{step}") for step in manager.steps()}
    for entry in manager.list():
        others = set().union(*(paths for step, paths in needs.items() if step != entry.step))
        exclusive = sum(size for path, size in needs[entry.step].items() if path not in others)
        logical = sum(tensor.nbytes for tensor in sf.open(entry.path).tensors.values())
        expected = (logical, sum(needs[entry.step].values()), exclusive)
        assert (entry.logical_bytes, entry.nbytes, entry.exclusive_bytes) == expected
        summary = sf.inspect(entry.path)
        assert (summary["bytes"], summary["stored_bytes"], summary["exclusive_bytes"]) == expected
    first, *_, last = manager.list()
    assert first.exclusive_bytes < first.nbytes and last.exclusive_bytes == last.nbytes


def test_a_long_run_reads_no_more_manifests_than_a_short_one(tmp_path):
    def manifests_read(count):
        manager = incremental(tmp_path / str(count), keep_last=count, base_every=4)
        for step in range(count):
            manager.save(step, state_at(0))
        return calls(lambda: manager.save(count, state_at(0)))["manifest"]

    assert manifests_read(12) == manifests_read(32)


def _on_nodes(rank, root):
    manager = incremental(root / str(rank), keep_last=2, keep_optimizer=1, base_every=2, node_local=True)
    for step in range(1, 6):
        optimizer = {"param_groups": [], "state": {"w": {"exp_avg": torch.ones(3)}}}
        manager.save(step, {**state_at(step, rank, 2), "optimizer": optimizer})
    assert manager.restore(state := state_at(-1, rank, 2), 4) == held_by(state, rank, 2) == 4
    return [(entry.step, entry.thinned) for entry in manager.list()]


def test_each_node_shares_and_thins_its_own_files(root):
    assert run_ranks(2, _on_nodes, root) == [[(4, True), (5, False)]] * 2
    for node in "01":
        assert_nothing_to_spare(root / node)


def test_a_step_finds_its_bases_through_a_link_to_it_and_from_another_volume(root, job, tmp_path):
    job.train(incremental(root), 1, 2)
    (tmp_path / "best").symlink_to(root / "step-2")
    job.assert_loads(tmp_path / "best", 2)
    (root / "step-1").rename(tmp_path / "moved")
    (root / "step-1").symlink_to(tmp_path / "moved")
    job.assert_loads(root / "step-1", 1)


def test_a_run_can_start_from_a_link_to_a_step_of_another(root, job, tmp_path):
    job.train(incremental(tmp_path / "old"), 1, 2)
    root.mkdir()
    (root / "step-2").symlink_to(tmp_path / "old/step-2")
    manager = incremental(root, timeout=5)
    assert manager.restore_or_initialize(job.state) == 2
    job.train(manager, 3)
    job.assert_loads(root / "step-2", 2)
    shutil.rmtree(tmp_path / "old")
    job.assert_loads(root, 3)


@pytest.mark.parametrize("sound_reads", [0, 2], ids=["header", "data"])
def test_a_base_that_storage_cannot_read_is_replaced(root, job, sound_reads):
    job.train(manager := incremental(root), 1)
    (base,) = (path for path in bases(root / "step-1") if "model" in path)
    reads = itertools.count()

    def bad_sector():
        if next(reads) >= sound_reads:
            raise sf.StorageError("Input/output error")

    with before(bad_sector, ["read_into"], base):
        with pytest.warns(sf.CheckpointWarning, match="a new base is written.*Input/output error"):
            job.train(manager, 2)
        job.assert_loads(root, 2)


def test_a_step_that_is_put_back_where_the_index_has_none_keeps_its_bases(root, job, tmp_path):
    job.train(manager := incremental(root, keep_last=9), 1)
    shutil.copytree(root, tmp_path / "backup")
    (root / "step-1/scores.txt").write_text("mine")
    job.train(manager, *range(2, 12))
    for folder in ("step-1", "shared"):
        shutil.copytree(tmp_path / "backup" / folder, root / folder, dirs_exist_ok=True)
    job.train(incremental(root), 12)
    job.assert_loads(root / "step-1", 1)


def put_back(backup, root, *folders):
    for folder in folders:
        shutil.copytree(backup / folder, root / folder, dirs_exist_ok=True)


@pytest.mark.parametrize("tagged", [False, True])
def test_a_thinned_step_that_is_put_back_whole_keeps_its_bases(root, job, tmp_path, tagged):
    job.train(manager := incremental(root, keep_optimizer=1, base_every=1), 1)
    shutil.copytree(root, tmp_path / "backup")
    job.train(manager, *range(2, 11))
    put_back(tmp_path / "backup", root, "step-1", "shared")
    if tagged:
        manager.tag("mine", 1)
    job.train(manager, 11)
    job.assert_loads(root / "step-1", 1)
    assert_nothing_to_spare(root)


@pytest.mark.parametrize("index_was_lost", [False, True])
def test_a_step_that_is_put_back_keeps_a_base_that_a_later_one_lets_go(root, job, tmp_path, index_was_lost):
    def save(*steps):  # the state never changes, so only the interval makes a new base
        for step in steps:
            manager.save(step, job.state)

    job.train(manager := incremental(root, keep_optimizer=1, base_every=12), 1)
    shutil.copytree(root, tmp_path / "backup")
    save(*range(2, 12))
    if index_was_lost:
        (root / "shardfmt-index.json").unlink()
    save(12)
    put_back(tmp_path / "backup", root, "step-1")
    save(13)
    job.assert_loads(root / "step-1", 1)
    assert_nothing_to_spare(root)


def test_another_save_that_takes_a_steps_place_keeps_its_bases(root, job, tmp_path):
    job.train(incremental(tmp_path / "other"), 1)
    Job().train(manager := incremental(root), *range(1, 11))
    shutil.rmtree(root / "step-1")
    put_back(tmp_path / "other", root, "step-1", "shared")
    Job().train(manager, 11)
    job.assert_loads(root / "step-1", 1)


@pytest.mark.parametrize("lose", [lambda step: shutil.rmtree(max(step.glob("data-*"))), shutil.rmtree])
def test_a_resume_finds_a_step_that_was_put_back_whole(root, job, tmp_path, lose):
    job.train(manager := incremental(root, keep_optimizer=1), 1)
    shutil.copytree(root, tmp_path / "backup")
    job.train(manager, *range(2, 12))
    lose(root / "step-11")
    put_back(tmp_path / "backup", root, "step-1", "shared")
    with heard():
        assert incremental(root).restore_or_initialize(Job().state) == 1


def test_a_long_run_reads_no_more_than_a_short_one_to_delete_a_base(tmp_path):
    def measure(count):
        job, manager = Job(), incremental(tmp_path / str(count), keep_optimizer=1, base_every=4)
        job.train(manager, *range(count))
        return calls(lambda: job.train(manager, count))["manifest"]

    assert measure(12) == measure(24)


@pytest.mark.parametrize("options", [{}, {"incremental": True, "base_every": 1}], ids=str)
def test_a_checkpoint_that_is_called_shared_is_not_taken_for_a_base(root, job, options):
    sf.save({"teacher": torch.arange(5)}, root / "shared")
    job.train(sf.CheckpointManager(root, keep_last=1, **options), 1, 2)
    assert sf.open(root / "shared").read("teacher").tolist() == [0, 1, 2, 3, 4]
    assert len(list(root.glob("shared/data-*"))) == 1 + bool(options)
    job.assert_loads(root, 2)
