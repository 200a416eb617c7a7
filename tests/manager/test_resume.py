import os
import pickle
import shutil

import pytest
import torch

import shardfmt as sf
from shardfmt.format.manifest import seal, unseal
from tests.manager.faults import Trap, before, fail
from tests.manager.runs import (
    committed,
    data_file,
    files,
    flip,
    heard,
    held_by,
    resumed,
    save_all,
    state_at,
    whole,
)

DAMAGE = {
    "flipped data": lambda folder: flip(data_file(folder)),
    "missing data": lambda folder: data_file(folder).unlink(),
    "flipped manifest": lambda folder: flip(folder / "manifest.json"),
    "empty manifest": lambda folder: (folder / "manifest.json").write_bytes(b""),
}


def statuses(root):
    return {os.path.basename(entry.path): entry.status for entry in sf.CheckpointManager(root).list()}


def test_a_fresh_run_starts_at_zero_and_writes_nothing(root):
    assert resumed(root) == (0, -1)
    manager = sf.CheckpointManager(root, metric="loss")
    assert (manager.steps(), manager.latest_step(), manager.best_step()) == ([], None, None)
    with pytest.raises(sf.NotFoundError):
        manager.restore(state_at(-1))
    assert not root.exists()


def test_the_latest_goes_by_neither_file_times_nor_the_order_of_names(root):
    save_all(sf.CheckpointManager(root), 0, 9, 10, 100)
    for age, path in enumerate(sorted(root.rglob("*"))):
        os.utime(path, (age, age))
    assert sf.CheckpointManager(root).steps() == [0, 9, 10, 100]
    assert resumed(root) == (100, 100)
    assert torch.equal(sf.open(root).read("model/w"), whole(100))
    assert (root / "latest").read_text() == "step-100\n"


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: path.write_text("step-1\n")])
def test_nothing_depends_on_the_pointer_or_the_run_record(root, spoil):
    save_all(sf.CheckpointManager(root), 1, 2)
    spoil(root / "latest")
    spoil(root / "shardfmt-run.json")
    assert resumed(root) == (2, 2)
    assert sf.open(root).values["at"] == 2
    save_all(sf.CheckpointManager(root, keep_last=1), 3)
    assert committed(root) == ["step-3"]


def test_an_unpickled_manager_knows_all_that_the_old_one_did(root):
    manager = sf.CheckpointManager(root, keep_best=1, metric="loss")
    manager.save(1, state_at(1), {"loss": 0.5})
    copy = pickle.loads(pickle.dumps(manager))
    manager.save(2, state_at(2), {"loss": 3}, tags="warm")
    copy.save(3, state_at(3), {"loss": 2})
    copy.save(4, state_at(4), {"loss": 2})
    assert (copy.steps(), copy.best_step(), copy.tags()) == ([1, 2, 4], 1, {"warm": 2})


@pytest.mark.parametrize(
    ("which", "step"), [(1, 1), ("latest", 3), ("best", 2), ("warm", 1), ("step-2\n", 2), ("2", 2)]
)
def test_restore_by_name(root, which, step):
    manager = sf.CheckpointManager(root, metric="score", mode="max")
    for saved, score in [(1, 0.1), (2, 0.9), (3, 0.5)]:
        manager.save(saved, state_at(saved), {"score": score}, tags=["warm"] * (saved == 1))
    state = state_at(-1)
    assert manager.restore(state, which) == held_by(state) == step
    assert manager.path(which) == str(root / f"step-{step}")


@pytest.mark.parametrize("which", [7, "7", "nonesuch", "../run"])
def test_restore_of_what_is_not_there(root, which):
    manager = sf.CheckpointManager(root)
    save_all(manager, 1)
    with pytest.raises(sf.NotFoundError, match=str(which)):
        manager.restore(state_at(-1), which)


def test_weights_alone_need_no_other_file(root):
    manager = sf.CheckpointManager(root)
    save_all(manager, 5)
    max(root.glob("step-5/data-*/*extra*")).unlink()
    weights = torch.zeros(7, 3, dtype=torch.float64)
    assert manager.restore({"model": {"w": weights}}, cast=True) == 5
    assert torch.equal(weights, whole(5).double())
    assert manager.load_report.skipped == ["at", "extra"]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_fallback_from_damage_sets_it_aside_and_the_step_is_saved_again(root, damage):
    save_all(sf.CheckpointManager(root), 10, 20, 30)
    damage(root / "step-30")
    evidence = files(root / "step-30")
    with pytest.warns(sf.CheckpointWarning, match=r"(?s)FALLING BACK to step 20.*step-30"):
        assert resumed(root) == (20, 20)
    manager = sf.CheckpointManager(root, keep_last=2)
    assert (manager.steps(), statuses(root)["step-30"]) == ([10, 20], "damaged")
    assert (root / "latest").read_text() == "step-20\n"
    with pytest.raises(sf.DamagedError, match="step-30"):
        manager.restore(state_at(-1), 30)
    save_all(manager, 30)
    assert (resumed(root), manager.steps()) == ((30, 30), [20, 30])
    save_all(manager, 40, 50, 60)
    assert (manager.steps(), files(root / "step-30")) == ([50, 60], evidence)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("which", [2, "latest", "best", "mine"])
def test_a_named_checkpoint_never_falls_back(root, which, damage):
    manager = sf.CheckpointManager(root, metric="loss")
    for step in (1, 2):
        manager.save(step, state_at(step), {"loss": -step}, tags="mine")
    damage(root / "step-2")
    with pytest.raises(sf.DamagedError, match="step-2"):
        sf.CheckpointManager(root, metric="loss").restore(state_at(-1), which)
    with pytest.raises(sf.DamagedError, match="step-2"):
        sf.load(state_at(-1), root)


def test_a_repaired_checkpoint_is_resumed_from(root):
    save_all(sf.CheckpointManager(root), 1, 2)
    flip(data_file(root / "step-2"))
    for _ in range(2):
        with pytest.warns(sf.CheckpointWarning, match="FALLING BACK"):
            assert resumed(root) == (1, 1)
    flip(data_file(root / "step-2"))
    assert resumed(root) == (2, 2)
    assert sf.CheckpointManager(root).steps() == [1, 2]


def test_fallback_works_on_storage_that_cannot_be_written(root):
    save_all(sf.CheckpointManager(root), 1, 2)
    flip(data_file(root / "step-2"))
    with before(fail, ["publish", "delete"]), heard() as warnings:
        assert resumed(root) == (1, 1)
    assert "could not be recorded" in warnings[0] and "FALLING BACK" in warnings[1]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_resume_raises_each_time_if_checkpoints_exist_but_none_loads(root, damage):
    save_all(sf.CheckpointManager(root), 1, 2)
    damage(root / "step-1")
    damage(root / "step-2")
    for _ in range(2):
        with pytest.raises(sf.DamagedError, match=r"(?s)none of them loads.*step-2.*step-1"):
            resumed(root)


def test_no_fallback_from_a_mismatch(root):
    manager = sf.CheckpointManager(root)
    save_all(manager, 1)
    manager.save(2, {**state_at(2), "extra": {"m": torch.zeros(3)}})
    with pytest.raises(sf.MismatchError, match="extra/m"):
        resumed(root)


def test_no_fallback_from_a_newer_version(root):
    save_all(sf.CheckpointManager(root), 1, 2)
    manifest = root / "step-2/manifest.json"
    record = {**unseal(manifest.read_bytes()), "version": "2.0"}
    del record["checksum"]
    manifest.write_bytes(seal(record))
    with pytest.raises(sf.TooNewError, match="step-2"):
        resumed(root)


def test_no_storage_failure_leads_to_a_fallback_or_a_fresh_start(root):
    save_all(sf.CheckpointManager(root), 1, 2)
    for index in range(1000):
        trap = Trap(index, "before", fail)
        try:
            with trap.set:
                result = resumed(root)
        except sf.StorageError:
            continue
        break
    assert index > 10 and not trap.sprung and result == (2, 2)


def test_saving_an_earlier_step_sets_the_later_ones_aside_for_good(root):
    save_all(sf.CheckpointManager(root), 500, 600, 700)
    manager = sf.CheckpointManager(root, keep_last=1)
    with pytest.warns(sf.CheckpointWarning, match=r"set aside.*step-500.*step-600.*step-700"):
        save_all(manager, 100)
    assert (resumed(root), manager.steps()) == ((100, 100), [100])
    save_all(manager, 800)
    assert manager.steps() == [800]
    assert committed(root) == ["step-500", "step-600", "step-700", "step-800"]
    with pytest.raises(sf.NotFoundError, match="step-600"):
        manager.restore(state_at(-1), 600)
    state = state_at(-1)
    assert manager.restore(state, "step-600") == held_by(state) == 600
    assert [entry.step for entry in manager.prune(set_aside=True).deleted] == [500, 600, 700]
    assert committed(root) == ["step-800"] and not files(root / "set-aside")


def test_nothing_is_deleted_until_what_is_superseded_is_recorded(root):
    save_all(sf.CheckpointManager(root), 500)
    manager = sf.CheckpointManager(root, keep_last=1)
    with before(fail, ["publish"], "set-aside"), heard():
        save_all(manager, 100, 600)
    assert manager.steps() == [100, 600]


def test_saving_a_step_again_keeps_the_first(root):
    manager = sf.CheckpointManager(root)
    save_all(manager, 1, 2)
    with pytest.warns(sf.CheckpointWarning, match="step-2 .superseded"):
        manager.save(2, state_at(22))
    assert resumed(root) == (2, 22)
    assert statuses(root) == {"step-1": "committed", "step-2": "superseded", "step-2.1": "committed"}
    assert sf.open(root / "step-2").values["at"] == 2


def test_a_run_with_only_superseded_checkpoints_is_not_a_fresh_one(root):
    with heard():
        save_all(sf.CheckpointManager(root), 5, 1)
    shutil.rmtree(root / "step-1")
    with pytest.raises(sf.UsageError, match="set aside: step-5"):
        resumed(root)


def test_a_plain_checkpoint_in_a_step_folder_is_resumed_from_and_never_pruned(root):
    sf.save(state_at(40), root / "step-0040")
    assert resumed(root) == (40, 40)
    save_all(sf.CheckpointManager(root, keep_last=1), 41, 42)
    assert committed(root) == ["step-0040", "step-42"]


def test_a_checkpoint_of_another_run_supersedes_nothing(root, tmp_path):
    save_all(sf.CheckpointManager(tmp_path / "other"), 1, 2, 3)
    manager = sf.CheckpointManager(root, keep_last=1)
    save_all(manager, 10)
    shutil.copytree(tmp_path / "other/step-3", root / "step-3")
    assert resumed(root) == (10, 10)
    save_all(manager, 11)
    assert manager.steps() == [3, 11]


def test_a_root_that_is_a_checkpoint_or_a_file_is_refused(root):
    sf.save(state_at(1), root)
    for place in (root, root / "manifest.json"):
        with pytest.raises(sf.UsageError, match="run"):
            resumed(place)


def test_each_replica_records_its_position_by_itself(root):
    positions = [sf.DataPosition(1, 5 + n, 64 * n, {"web": 0.25, "code": 0.75}) for n in range(2)]
    manager = sf.CheckpointManager(root, keep_last=1)
    for step in (1, 2, 3):
        for replica, position in enumerate(positions):
            sf.CheckpointManager(root).save_position(step, replica, position)
    save_all(manager, 1, 2)
    assert [manager.load_position(step, n) for step in (2, 3) for n in range(2)] == positions * 2
    with pytest.raises(sf.NotFoundError, match="replica 0 recorded no position at step 1"):
        manager.load_position(1, 0)
    shutil.copy(root / "positions/step-2/replica-0.json", root / "positions/step-2/replica-1.json")
    with pytest.raises(sf.DamagedError, match=r"replica-1\.json"):
        manager.load_position(2, 1)
    for bad in (sf.DataPosition(iteration="5"), sf.DataPosition(mixing_ratio=float("nan")), {}):
        with pytest.raises(sf.UsageError, match="position"):
            manager.save_position(4, 0, bad)


def test_a_run_whose_only_checkpoint_has_no_manifest_is_not_a_fresh_one(root):
    save_all(sf.CheckpointManager(root, keep_last=1), 1, 2)
    (root / "step-2/manifest.json").unlink()
    with pytest.raises(sf.DamagedError, match=r"no manifest: step-2\. .* move them"):
        resumed(root)


@pytest.mark.parametrize("trace", ["latest", "latest.txt", "step_100/manifest.json"])
def test_a_fresh_start_among_traces_of_earlier_training_is_announced(root, trace):
    (root / trace).parent.mkdir(parents=True)
    (root / trace).write_text("100\n")
    with pytest.warns(sf.CheckpointWarning, match=f"STARTING AT STEP 0.*{trace}"):
        assert resumed(root) == (0, -1)


def test_a_later_step_that_was_copied_in_is_not_passed_over_in_silence(root):
    save_all(sf.CheckpointManager(root), 10, 20)
    (root / "step-20").rename(root / "step-0020")
    with pytest.warns(sf.CheckpointWarning, match="copied in or renamed.*step-0020"):
        assert resumed(root) == (10, 10)


def test_reading_the_sound_part_of_a_damaged_checkpoint_does_not_clear_it(root):
    save_all(sf.CheckpointManager(root), 1, 2)
    flip(max(root.glob("step-2/data-*/*extra*")))
    with heard():
        assert resumed(root) == (1, 1)
    with heard() as warnings:
        assert sf.CheckpointManager(root).restore_or_initialize({"model": state_at(-1)["model"]}) == 2
    sf.CheckpointManager(root, keep_last=1).prune()
    assert statuses(root) == {"step-1": "committed", "step-2": "damaged"}
    assert (root / "latest").read_text() == "step-1\n" and "stays set aside" in warnings[0]


def test_a_plain_save_does_not_bury_a_run(root):
    save_all(sf.CheckpointManager(root), 1)
    with pytest.raises(sf.UsageError, match="is a run folder"):
        sf.save(state_at(2), root, overwrite=True)
    assert resumed(root) == (1, 1)
