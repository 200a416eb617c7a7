"""`keep_optimizer`: old steps lose their optimizer state, still load as weights, and are not resumed from."""

import os
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import shardfmt as sf
from shardfmt.manager.handle import RunHandle
from shardfmt.runs.scan import read_history
from shardfmt.storage import open_store
from tests.manager.faults import meanwhile
from tests.manager.runs import files, flip
from tests.manager.training import Job


@pytest.fixture(autouse=True)
def _no_sync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def job():
    return Job()


def thinned(manager):
    return [entry.step for entry in manager.list() if entry.thinned]


@pytest.mark.parametrize("key", ["optimizer", "adam"])
@pytest.mark.parametrize("compress", [False, True])
def test_old_steps_keep_all_but_their_optimizer(root, job, compress, key):
    job.state = {
        key: job.state.pop("optimizer"),
        **job.state,
    }  # its files come first, so the others' numbers change
    job.train(manager := sf.CheckpointManager(root, keep_optimizer=2, compress=compress), 1, 2, 3, 4)
    assert (manager.steps(), thinned(manager)) == ([1, 2, 3, 4], [1, 2])
    for step in (1, 2, 3, 4):
        job.assert_loads(root / f"step-{step}", step)
        checkpoint = sf.open(root / f"step-{step}")
        has_optimizer = [
            any(key in name for name in names)
            for names in (checkpoint.tensors, checkpoint.values, files(root / f"step-{step}"))
        ]
        assert has_optimizer == [step > 2] * 3
        assert (checkpoint.values["seed"], checkpoint.attachments["config.json"]) == ({(0,): 0}, b"{}")
    assert not files(root / "unfinished")


def test_tagged_held_and_copied_in_steps_stay_whole(root, job):
    sf.save(job.state, root / "step-0")
    manager = sf.CheckpointManager(root, keep_optimizer=1)
    job.train(manager, 1, tags="mine")
    job.train(manager, 2)
    with manager.hold(2):
        job.train(manager, 3, 4)
        assert thinned(manager) == [3]
    manager.untag("mine")
    stored = files(root)
    assert [entry.step for entry in manager.prune(dry_run=True).thinned] == [1, 2] and files(root) == stored
    report = manager.prune()
    assert ([entry.step for entry in report.thinned], report.deleted, thinned(manager)) == (
        [1, 2],
        [],
        [1, 2, 3],
    )


def test_a_step_that_is_pruned_takes_no_place_among_those_with_an_optimizer(root, job):
    manager = sf.CheckpointManager(root, keep_every=2, keep_optimizer=2)
    job.train(manager, 2, 3, 4, 5)
    assert (manager.steps(), thinned(manager)) == ([2, 4, 5], [2])
    job.train(manager, 7)
    assert (manager.steps(), thinned(manager)) == ([2, 4, 7], [2])


def test_a_save_of_weights_alone_does_not_cost_the_run_its_last_optimizer(root, job):
    job.train(manager := sf.CheckpointManager(root, keep_optimizer=1), 1, 2)
    manager.save(3, {"model": job.model})
    assert thinned(manager) == [1]
    assert manager.restore(job.state, 2) == 2


def test_weights_beside_an_optimizers_keys_are_not_taken_for_its_state(root, job):
    job.train(sf.CheckpointManager(root.parent / "warm-up"), 1)
    job.state = {"student": {"model": job.model, **job.optimizer.state_dict()}}
    job.train(manager := sf.CheckpointManager(root, keep_optimizer=1), 1)
    with pytest.warns(sf.CheckpointWarning, match="a top-level key of its own"):
        job.train(manager, 2)
    assert sf.open(root / "step-1").read("student/model/1.weight").equal(job.weights[1]["1.weight"])


def test_a_tag_that_comes_after_the_plan_keeps_the_step_whole(root, job):
    job.train(manager := sf.CheckpointManager(root, keep_optimizer=1), 1)
    with meanwhile(lambda: sf.CheckpointManager(root).tag("mine", 1), "publish", "/latest"):
        job.train(manager, 2)
    assert thinned(manager) == []


def test_a_resume_never_takes_a_thinned_step(root, job):
    manager = sf.CheckpointManager(root, keep_optimizer=1)
    job.train(manager, 1, tags="whole")
    job.train(manager, 2, 3)
    flip(max(root.glob("step-3/data-*/*model*")))
    with pytest.warns(sf.CheckpointWarning) as heard:
        assert manager.restore_or_initialize(job.state, allow_missing=True) == 1
    assert "lost their optimizer state, and are passed over: step-2" in str(heard[0].message)
    flip(max(root.glob("step-1/data-*/*model*")))
    with pytest.raises(sf.DamagedError, match="lost their optimizer state to keep_optimizer: step-2"):
        manager.restore_or_initialize(job.state, allow_missing=True)
    with pytest.raises(sf.MismatchError, match="step 2 has lost its optimizer state"):
        manager.restore(job.state, 2)
    assert manager.restore({"model": job.model}, 2) == 2


@pytest.mark.parametrize("allow_missing", [False, True])
def test_a_step_that_is_thinned_after_a_resume_has_chosen_it_gives_way(root, job, monkeypatch, allow_missing):
    job.train(trainer := sf.CheckpointManager(root, keep_optimizer=1), 1)
    real = RunHandle.load

    def load(*arguments, **options):
        if 2 not in job.weights:
            job.train(trainer, 2)
        return real(*arguments, **options)

    monkeypatch.setattr(RunHandle, "load", load)
    assert sf.CheckpointManager(root).restore_or_initialize(Job().state, allow_missing=allow_missing) == 2


def test_a_step_that_is_thinned_after_the_listing_gives_way(root, job):
    job.train(trainer := sf.CheckpointManager(root, keep_optimizer=1), 1)
    with meanwhile(lambda: job.train(trainer, 2), "size", "step-1/manifest"):
        assert sf.CheckpointManager(root).restore_or_initialize(Job().state) == 2


def test_an_optimizer_that_is_thinned_under_its_reader_is_gone_and_real_damage_is_damage(root, job):
    job.train(manager := sf.CheckpointManager(root, keep_optimizer=1), 1)
    opened = sf.open(root)
    job.train(manager, 2)
    assert opened.read("model/1.weight").equal(job.weights[1]["1.weight"])
    with pytest.raises(sf.NotFoundError, match=r"optimizer state of .*step-1 is gone"):
        opened.read("optimizer/state/1.weight/exp_avg")
    max(root.glob("step-1/data-*/*model*")).unlink()
    with pytest.raises(sf.DamagedError):
        manager.restore({"model": job.model}, 1)


def test_nothing_is_thinned_while_the_latest_is_not_all_there(root, job):
    job.train(sf.CheckpointManager(root), 1, 2)
    max(root.glob("step-2/data-*/*optimizer*")).unlink()
    with pytest.raises(sf.DamagedError, match="not pruned"):
        sf.CheckpointManager(root, keep_optimizer=1).prune()


class Trainer:
    """An object that has a model and its optimizer inside, as DCP's recipes do."""

    def __init__(self, job, flat):
        self.job, self.options = job, StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        model, optimizer = get_state_dict(self.job.model, self.job.optimizer, options=self.options)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        raise NotImplementedError


NESTED = {
    "dict": lambda job: {"model": job.model, "optimizer": job.optimizer, "seed": sf.PerRank(0)},
    "list": lambda job: {"model": job.model, "optimizers": [job.optimizer]},
    "object": lambda job: Trainer(job, flat=False),
    "flat": lambda job: Trainer(job, flat=True),
}


@pytest.mark.parametrize("options", [{}, {"compress": True, "incremental": True}], ids=str)
@pytest.mark.parametrize("nest", NESTED.values(), ids=NESTED)
def test_an_optimizer_inside_another_key_is_thinned(root, job, nest, options):
    job.state = {"app": nest(job)}
    job.train(manager := sf.CheckpointManager(root, keep_optimizer=1, **options), 1)
    names, size = {*sf.open(root).tensors, *sf.open(root).values}, manager.list()[0].nbytes
    job.train(manager, 2)
    sf.verify(root / "step-1")
    old = sf.open(root / "step-1")
    assert {*old.tensors, *old.values} == {name for name in names if "optim" not in name}
    assert all(old.read(f"app/model/{name}").equal(weight) for name, weight in job.weights[1].items())
    assert thinned(manager) == [1] and manager.list()[0].nbytes < size


def test_an_optimizer_that_release_1_0_packed_with_its_model_stays_with_a_warning(root, job):
    job.state = {"app": {"model": job.model, "optimizer": job.optimizer}}
    with mock.patch("shardfmt.engine.write.assign_tensors.subtree_of", lambda name: "app"):
        job.train(manager := sf.CheckpointManager(root, keep_optimizer=1), 1)
    stored = files(root / "step-1")
    with pytest.warns(sf.CheckpointWarning, match="a top-level key of its own"):
        job.train(manager, 2)
    assert files(root / "step-1") == stored


def test_several_optimizers_under_one_key_are_thinned(root, job):
    job.state["optimizer"] = [job.optimizer, torch.optim.SGD(job.model[0].parameters())]
    job.train(sf.CheckpointManager(root, keep_optimizer=1), 1, 2)
    job.assert_loads(root / "step-1", 1)
    assert not list(root.glob("step-1/data-*/*optimizer*"))


def test_a_step_that_is_deleted_while_it_is_thinned_does_not_come_back(root, job):
    job.train(sf.CheckpointManager(root), 1, 2)
    with meanwhile(sf.CheckpointManager(root, keep_last=1).prune, "publish", "step-1/manifest"):
        sf.CheckpointManager(root, keep_optimizer=1).prune()
    assert [path.name for path in root.glob("step-*")] == ["step-2"]


def test_a_module_with_the_name_of_an_optimizers_key_keeps_its_weights(root, job):
    job.state["model"] = torch.nn.ModuleDict({"param_groups": job.model})
    job.train(manager := sf.CheckpointManager(root, keep_optimizer=1), 1, 2)
    assert thinned(manager) == [1]
    assert sf.open(root / "step-1").read("model/param_groups.1.weight").equal(job.weights[1]["1.weight"])


def test_a_save_during_a_prune_does_not_index_as_whole_what_that_thins(root, job):
    job.train(manager := sf.CheckpointManager(root), *range(1, 10))
    with meanwhile(lambda: job.train(manager, 10), "publish", "step-2/manifest"):
        sf.CheckpointManager(root, keep_optimizer=1).prune()
    steps = read_history(open_store(root)).live_steps()
    assert [info.step for info in steps if info.thinned] == thinned(manager) == list(range(1, 9))


def test_a_resume_falls_back_past_steps_that_the_index_takes_for_whole(root, job):
    job.train(manager := sf.CheckpointManager(root), 1, tags="whole")
    job.train(manager, *range(2, 10))
    index = (root / "shardfmt-index.json").read_bytes()
    sf.CheckpointManager(root, keep_optimizer=1).prune()
    (root / "shardfmt-index.json").write_bytes(index)
    flip(max(root.glob("step-9/data-*/*model*")))
    with pytest.warns(sf.CheckpointWarning):
        assert manager.restore_or_initialize(job.state) == 1
