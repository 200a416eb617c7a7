"""Readers, taggers and holders beside a trainer that prunes. Each race is staged at one storage call."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardfmt as sf
from tests.manager.faults import CHANGES, before, fail, meanwhile
from tests.manager.runs import committed, data_file, files, flip, resumed, save_all, state_at, whole

READERS = {
    "open": lambda root: sf.open(root).values["at"],
    "latest_step": lambda root: sf.CheckpointManager(root).latest_step(),
    "restore": lambda root: sf.CheckpointManager(root).restore(state_at(-1)),
    "resume": lambda root: resumed(root)[0],
    "hold": lambda root: sf.CheckpointManager(root).hold().step,
}


@pytest.fixture
def trainer(root):
    manager = sf.CheckpointManager(root, keep_last=1, keep_every=100)
    save_all(manager, 100, 170)
    return manager


@pytest.fixture
def clock(monkeypatch):
    """Moves the wall clock forward."""
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("folder", ["step-100", "step-170"])
def test_a_step_that_is_pruned_after_the_listing_gives_way_to_its_successor(root, trainer, read, folder):
    with meanwhile(lambda: save_all(trainer, 180), "size", f"{folder}/manifest"):
        assert read(root) == 180


@pytest.mark.parametrize("reader", ["restore", "resume"])
def test_a_latest_that_is_pruned_while_it_loads_causes_no_fallback_and_no_write(root, trainer, reader):
    after_the_save = {}

    def save():
        save_all(trainer, 180)
        after_the_save.update(files(root))

    with meanwhile(save, "read_into", "step-170/data-"):
        assert READERS[reader](root) == 180
    assert files(root) == after_the_save


def test_a_latest_that_is_deleted_with_no_successor_is_gone_and_no_fallback(root, trainer):
    with (
        meanwhile(lambda: shutil.rmtree(root / "step-170"), "read_into", "step-170/data-"),
        pytest.raises(sf.NotFoundError, match="step-170 is gone"),
    ):
        resumed(root)
    assert not (root / "set-aside").exists()


@pytest.mark.parametrize(
    "read",
    [
        lambda root: sf.open(root).read("model/w"),
        lambda root: sf.load(state_at(-1), root),
        lambda root: sf.verify(root),
        lambda root: sf.CheckpointManager(root).restore(state_at(-1), 170),
    ],
)
def test_a_step_that_is_pruned_under_its_reader_is_gone_and_not_damaged(root, trainer, read):
    with (
        meanwhile(lambda: save_all(trainer, 180), "read_into", "step-170/data-"),
        pytest.raises(sf.NotFoundError, match="step-170 is gone"),
    ):
        read(root)


def test_a_hook_that_deletes_the_manifest_last_causes_no_report_of_damage(root):
    def delete(path):
        data_file(root / "step-1").unlink()
        with ThreadPoolExecutor() as reader:
            errors.append(reader.submit(opened.read, "model/w").exception())
        shutil.rmtree(path)

    errors = []
    manager = sf.CheckpointManager(root, keep_last=1, delete=delete)
    save_all(manager, 1)
    opened = sf.open(root)
    save_all(manager, 2)
    assert committed(root) == ["step-2"] and [type(error) for error in errors] == [sf.NotFoundError]


def test_real_damage_is_still_damage(root, trainer):
    opened = sf.open(root)
    data_file(root / "step-170").unlink()
    with pytest.raises(sf.DamagedError, match="missing"):
        opened.read("model/w")


def test_a_tag_that_comes_after_the_plan_of_a_prune_still_protects(root, trainer):
    evaluator = sf.CheckpointManager(root)
    with meanwhile(lambda: evaluator.tag("release", 170), "publish", "/latest"):
        save_all(trainer, 180)
    assert (evaluator.steps(), evaluator.tags()) == ([100, 170, 180], {"release": 170})
    assert not files(root / "unfinished")


def test_a_tag_that_comes_too_late_is_refused_and_stays_where_it_was(root, trainer):
    evaluator = sf.CheckpointManager(root)
    evaluator.tag("release", 100)

    def move_the_tag():
        with pytest.raises(sf.NotFoundError, match="step-170 is being pruned"):
            evaluator.tag("release", 170)

    with meanwhile(move_the_tag, "delete", "step-170/manifest"):
        save_all(trainer, 180)
    assert (evaluator.steps(), evaluator.tags()) == ([100, 180], {"release": 100})


def test_a_hold_keeps_its_step_until_it_is_released(root, trainer):
    with sf.CheckpointManager(root).hold() as held:
        save_all(trainer, 180, 190)
        assert (held.step, trainer.steps()) == (170, [100, 170, 190])
        assert sf.open(held.path).read("model/w").equal(whole(170))
        assert trainer.list()[1].detail == "held by a reader" and trainer.tags() == {}
    assert [entry.step for entry in trainer.prune().deleted] == [170]
    assert not (root / "holds").exists()


def test_a_hold_expires_unless_it_is_renewed(root, trainer, clock):
    held = trainer.hold(170, seconds=100)
    clock(90)
    held.renew()
    clock(180)
    save_all(trainer, 180)
    assert trainer.steps() == [100, 170, 180]
    clock(200)
    save_all(trainer, 190)
    assert trainer.steps() == [100, 190] and not files(root / "holds")
    with pytest.raises(sf.NotFoundError, match="gone"):
        held.renew()


def test_a_hold_that_has_expired_unnoticed_can_be_taken_again(root, trainer, clock):
    held = trainer.hold(170, seconds=100)
    clock(200)
    held.renew()
    save_all(trainer, 180)
    assert trainer.steps() == [100, 170, 180]


def test_a_hold_keeps_a_step_that_is_set_aside(root, trainer):
    with trainer.hold(170), pytest.warns(sf.CheckpointWarning, match="set aside"):
        save_all(trainer, 150)
        assert trainer.prune(set_aside=True).deleted == []
    assert [entry.step for entry in trainer.prune(set_aside=True).deleted] == [170]


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "60", True, None])
def test_a_hold_needs_an_expiry(root, trainer, seconds):
    with pytest.raises(sf.UsageError, match="seconds"):
        trainer.hold(seconds=seconds)


def test_the_notice_of_a_killed_prune_expires(root, clock):
    save_all(sf.CheckpointManager(root), 1, 2)
    with before(fail, ["delete"]):
        assert sf.CheckpointManager(root, keep_last=1).prune().problems
    manager = sf.CheckpointManager(root)
    with pytest.raises(sf.NotFoundError, match="being pruned"):
        manager.tag("keep", 1)
    clock(3601)
    manager.tag("keep", 1)
    save_all(manager, 3)
    assert not files(root / "unfinished")


@pytest.mark.parametrize("write", [sf.reshard, lambda run, to: sf.export(run, to, format="torch")])
def test_a_command_holds_its_source(root, trainer, tmp_path, write):
    with meanwhile(lambda: save_all(trainer, 180), "read_into", "step-170/data-"):
        write(root, tmp_path / "out")
    assert sf.open(tmp_path / "out").read("model/w").equal(whole(170))
    assert [entry.step for entry in trainer.prune().deleted] == [170]


def test_a_command_needs_no_hold_on_storage_that_cannot_be_written(root, trainer, tmp_path):
    with before(fail, CHANGES, str(root)):
        sf.reshard(root, tmp_path / "out")
    assert sf.open(tmp_path / "out").values["at"] == 170


def test_a_fallback_names_the_frozen_weights_that_the_damaged_step_has_overwritten(root):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("base", "middle", "head")})
    manager = sf.CheckpointManager(root)
    model.base.requires_grad_(False)
    model.middle.requires_grad_(False)
    manager.save(1, {"model": model}, skip_frozen=True)
    model.middle.requires_grad_(True)
    manager.save(2, {"model": model}, skip_frozen=True)
    flip(data_file(root / "step-2"))
    with pytest.warns(
        sf.CheckpointWarning, match="middle.weight, model/middle.bias, which may now hold"
    ) as heard:
        assert manager.restore_or_initialize({"model": model}) == 1
    assert "base" not in str(heard[0].message)
