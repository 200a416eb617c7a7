"""A writer, a stale writer, a pruner, a tagger and readers take turns at every storage call.

After each change: the latest acknowledged save loads, and so does every tagged or held step. No reader gets
a step that was not the latest during its call, and none is told of damage.

Set SHARDFMT_SEEDS to try more interleavings than the suite has time for.
"""

import os
from contextlib import suppress

import pytest
import torch

import shardfmt as sf
from shardfmt.storage import open_store
from tests.manager.runs import heard
from tests.manager.turns import Turns

pytestmark = pytest.mark.slow

SEEDS = int(os.environ.get("SHARDFMT_SEEDS", 8))
PLAIN = {"keep_last": 1, "keep_every": 100}
SMALLER = {"keep_last": 2, "keep_every": 100, "keep_optimizer": 1, "incremental": True, "base_every": 2}


def state_of(step, serial):
    """`serial` tells saves apart, and rises with time also when the step goes back."""
    optimizer = {"param_groups": [], "state": {"w": {"exp_avg": torch.full((3,), serial)}}}
    model = {"frozen": torch.arange(200)}
    return {
        "w": torch.full((3,), serial),
        "step": step,
        "serial": serial,
        "model": model,
        "optimizer": optimizer,
    }


def serial_of(state, step):
    assert state["w"].tolist() == [state["serial"]] * 3 and step in (state["step"], None)
    return state["serial"]


def serial_in(path, step=None, whole=False):
    """Which save a checkpoint holds. All of it must agree."""
    checkpoint = sf.open(path)
    assert checkpoint.read("model/frozen").equal(torch.arange(200))
    if whole or "optimizer/state/w/exp_avg" in checkpoint.tensors:
        assert checkpoint.read("optimizer/state/w/exp_avg").equal(checkpoint.read("w"))
    return serial_of({"w": checkpoint.read("w"), **checkpoint.values}, step)


class Scene:
    """The old job has saved steps 100 and 101, and goes on. The new one takes over, and later rolls back."""

    def __init__(self, root, seed, policy):
        self.root = root
        self.policy = policy
        self.turns = Turns(seed, self.check)
        self.random = self.turns.random
        self.old_job = self.manager(**self.policy)
        self.acknowledged = []
        for step in (100, 101):
            self.save(self.old_job, step, serial=step)
        self.new_job_has_saved = False
        self.pinned = {}
        """The path of each step that is tagged or held, or None while only its tag is known."""
        self.pinned_whole = set()
        """Those that still had their optimizer state when they were pinned, and so must keep it."""
        self.published = {101}
        """Each save that has been the latest."""
        self.reads = 0

    def manager(self, **options):
        return sf.CheckpointManager(self.root, **options)

    def save(self, manager, step, serial):
        manager.save(step, state_of(step, serial))
        self.acknowledged.append(serial)

    def play(self):
        actors = {
            "writer": self.writer,
            "stale writer": self.stale_writer,
            "pruner": self.pruner,
            "tagger": self.tagger,
            "evaluator": self.evaluator,
            "opener": self.opener,
            "resumer": self.resumer,
        }
        with self.turns.at_every_call(type(open_store(self.root))):
            self.turns.play(actors)
        assert serial_in(self.root, step=220) == 204
        with pytest.raises(sf.ExistsError, match="another writer"):
            self.save(self.old_job, 999, serial=999)
        for entry in self.manager().list():
            if entry.status in ("committed", "superseded"):
                serial_in(entry.path, entry.step)
            elif entry.status == "foreign":  # SeaweedFS lists a folder for a while after it is emptied
                assert self.root.startswith("s3://") and not open_store(entry.path).walk(), entry
            else:
                assert entry.status == "unfinished", entry

    def writer(self):
        manager = self.manager(**self.policy)
        manager.restore_or_initialize(state_of(0, 0))
        for serial, step in enumerate([210, 220, 230, 210, 220], start=200):
            while serial not in self.acknowledged:
                try:
                    self.save(manager, step, serial)
                except sf.CheckpointError:
                    assert not self.new_job_has_saved  # until then, it is the old job that has the run
                    manager.restore_or_initialize(state_of(0, 0))
            self.new_job_has_saved = True

    def stale_writer(self):
        for step in (102, 103, 104):
            is_stale = self.new_job_has_saved
            with suppress(sf.ExistsError, sf.StorageError):
                self.save(self.old_job, step, serial=step)
                assert not is_stale

    def pruner(self):
        for _ in range(4):
            self.manager(**self.policy).prune(set_aside=self.random.random() < 0.5)

    def some_step(self, manager):
        return self.random.choice(["latest", *manager.steps()[1:]])

    def tagger(self):
        manager = self.manager()
        for name in ("a", "b", "c"):
            which = self.some_step(manager)
            try:
                manager.tag(name, which)
            except sf.NotFoundError:
                continue
            self.pinned[name] = None
            self.pinned[name] = manager.path(name)
            assert which in ("latest", manager.tags()[name])
        if self.pinned.pop("a", None):
            manager.untag("a")

    def evaluator(self):
        manager = self.manager()
        for number in range(3):
            try:
                hold = manager.hold(self.some_step(manager))
            except sf.NotFoundError:
                continue
            with hold:
                self.pinned[f"hold {number}"] = hold.path
                serial_in(hold.path, hold.step)
                hold.renew()
                del self.pinned[f"hold {number}"]

    def read_latest(self, read):
        for _ in range(4):
            at_least = max(self.acknowledged)
            try:
                serial = read()
            except sf.NotFoundError as error:
                assert "gone" in str(error)
            else:
                assert serial >= at_least and serial in self.published
                self.reads += 1

    def opener(self):
        self.read_latest(lambda: serial_in(self.root))

    def resumer(self):
        def resume():
            step = self.manager().restore_or_initialize(state := state_of(0, 0))
            return serial_of(state, step)

        self.read_latest(resume)

    def check(self):
        latest = serial_in(self.root, whole=True)
        self.published.add(latest)
        assert latest >= max(self.acknowledged)
        for name, path in self.pinned.items():
            path = path or self.manager().path(name)
            serial_in(path, whole=(name, path) in self.pinned_whole)
            if "optimizer/param_groups" in sf.open(path).values:
                self.pinned_whole.add((name, path))


def play(root, seed, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("shardfmt.storage.visibility.VISIBILITY_SECONDS", 0)
    if seed % 2:  # every run counts as long, and is read through its index
        monkeypatch.setattr("shardfmt.runs.index.SHORT_RUN", 0)
    with heard() as warnings:
        scene = Scene(root, seed, SMALLER if seed % 4 >= 2 else PLAIN)
        scene.play()
    assert not [text for text in warnings if "FALLING BACK" in text or "damaged" in text], warnings
    assert scene.reads and scene.turns.switches > 10


@pytest.mark.parametrize("seed", range(SEEDS))
def test_in_a_folder(root, seed, monkeypatch):
    play(str(root), seed, monkeypatch)


@pytest.mark.parametrize("seed", range(3, SEEDS, 8))
def test_in_a_bucket(bucket, seed, monkeypatch):
    play(bucket, seed, monkeypatch)
