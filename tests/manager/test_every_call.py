"""Fails or kills an operation at each storage call in turn. A whole checkpoint must always remain."""

import itertools
import multiprocessing
import os
import shutil
import signal
from contextlib import nullcontext

import pytest
import torch.distributed as dist

import shardfmt as sf
from tests.manager.faults import CHANGES, READS, Trap, fail
from tests.manager.runs import files, heard, held_by, resumed, save_all, state_at
from tests.ranks import DEAD, outcome, run_ranks


class InRun:
    """Starts from steps 1 and 2, the second tagged. `act` leads to `after`: a step, and its data's."""

    node_local = False

    def __init__(self, folder, rank=0, size=1):
        self.rank, self.size = rank, size
        self.root = folder / f"node-{rank * self.node_local}"
        self.manager = sf.CheckpointManager(self.root, keep_last=1, node_local=self.node_local)

    def state(self, step):
        return state_at(step, self.rank, self.size)

    def prepare(self):
        manager = sf.CheckpointManager(self.root, node_local=self.node_local)
        manager.save(1, self.state(1))
        manager.save(2, self.state(2), tags="mine")

    def check(self, succeeded):
        found = resumed(self.root, self.rank, self.size, node_local=self.node_local)
        assert found == self.after or (found == (2, 2) and not succeeded)
        state = self.state(-1)
        assert (self.manager.restore(state, "mine"), held_by(state, self.rank, self.size)) == found
        for manifest in self.root.glob("*/manifest.json") if self.rank == 0 and not self.node_local else ():
            sf.verify(manifest.parent)  # not even a checkpoint that is half deleted may look committed
        if self.size > 1:
            dist.barrier()
        self.manager.save(3, self.state(333), tags="mine")
        assert not self.manager.prune(set_aside=True).problems
        assert resumed(self.root, self.rank, self.size, node_local=self.node_local) == (3, 333)
        left = files(self.root).keys() - {"latest", "keeper", "shardfmt-run.json", "tags/mine.json"}
        (folder,) = self.root.glob("step-*")
        (data,) = folder.glob("data-*")
        assert left == {f"{folder.name}/{data.name}/{f}" for f in files(data)} | {
            f"{folder.name}/manifest.json"
        }
        return found


class NewSave(InRun):
    after = (3, 3)

    def act(self):
        self.manager.save(3, self.state(3), tags="mine")


class NodeLocalSave(NewSave):
    node_local = True


class SaveAgain(InRun):
    after = (2, 22)

    def act(self):
        self.manager.save(2, self.state(22), tags="mine")


class Prune(InRun):
    after = (2, 2)

    def act(self):
        self.manager.prune()


class Overwrite(InRun):
    """Of a plain checkpoint, with no manager."""

    after = 2

    def prepare(self):
        sf.save(self.state(1), self.root)

    def act(self):
        sf.save(self.state(2), self.root, overwrite=True)

    def check(self, succeeded):
        found = self._loaded()
        assert found == 2 or (found == 1 and not succeeded)
        sf.save(self.state(3), self.root, overwrite=True)
        assert self._loaded() == 3
        return found

    def _loaded(self):
        sf.load(state := self.state(-1), self.root)
        return held_by(state, self.rank, self.size)


SCENES = [NewSave, SaveAgain, Prune, Overwrite]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """The machine stays up in these tests, so what is written needs no sync to be seen."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with heard():
        yield


def _prepare(rank, scene, folder, size):
    scene(folder / "start", rank, size).prepare()


def _fresh(folder):
    shutil.rmtree(folder / "trial", ignore_errors=True)
    return shutil.copytree(folder / "start", folder / "trial")


def _assert_thorough(scene, found):
    assert len(found) > 5 and len(set(found)) == (1 if scene is Prune else 2) and found[-1] == scene.after


def _fail_each_call(rank, scene, folder, size):
    _prepare(rank, scene, folder, size)
    found = []
    for victim, (when, methods) in itertools.product(
        range(size), [("before", READS + CHANGES), ("after", CHANGES)]
    ):
        for index in itertools.count():
            dist.barrier()
            if rank == 0:
                _fresh(folder)
            dist.barrier()
            trial, trap = scene(folder / "trial", rank, size), Trap(index, when, fail, methods)
            with trap.set if rank == victim else nullcontext():
                error = outcome(trial.act)
            assert error is None or isinstance(error, sf.CheckpointError)
            reports = [None] * size
            dist.all_gather_object(reports, (trap.sprung, error is None))
            assert len({succeeded for _, succeeded in reports}) == 1
            found.append(scene(folder / "trial", rank, size).check(error is None))
            if not reports[victim][0]:
                break
    return found


@pytest.mark.parametrize(("scene", "size"), [*itertools.product(SCENES, (1, 2)), (NodeLocalSave, 2)])
def test_a_failure_at_each_call(tmp_path, scene, size):
    _assert_thorough(scene, run_ranks(size, _fail_each_call, scene, tmp_path, size, seconds=280)[0])


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("scene", SCENES)
def test_a_kill_at_each_call(tmp_path, scene):
    def act(trial, index):
        with Trap(index, "during", _die).set:
            scene(trial).act()

    _prepare(0, scene, tmp_path, 1)
    found = []
    for index in itertools.count():
        trial = _fresh(tmp_path)
        process = multiprocessing.get_context("fork").Process(target=act, args=(trial, index))
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        found.append(scene(trial).check(process.exitcode == 0))
        if process.exitcode == 0:
            break
    _assert_thorough(scene, found)


def _check_then_die(rank, scene, folder, victim, index):
    """One life of a job: it checks what the last one left, and is killed in its turn."""
    found = scene(folder / "trial", rank, 2).check(False) if (folder / "trial").exists() else None
    processes = [None] * 2
    dist.all_gather_object(processes, os.getpid())
    if rank == 0:
        with open(folder / "found", "a") as log:
            print(found, file=log)
        _fresh(folder)
    dist.barrier()

    def kill_the_job():
        os.kill(processes[1 - rank], signal.SIGKILL)
        _die()

    with Trap(index, "during", kill_the_job, CHANGES).set if rank == victim else nullcontext():
        scene(folder / "trial", rank, 2).act()
    dist.barrier()


@pytest.mark.parametrize("scene", [*SCENES, NodeLocalSave])
def test_a_kill_of_several_ranks_at_each_change(tmp_path, scene):
    """A kill at a read leaves what a kill at the change before it does."""
    run_ranks(2, _prepare, scene, tmp_path, 2)
    for victim in (1, 0):
        for index in itertools.count():
            if DEAD not in run_ranks(2, _check_then_die, scene, tmp_path, victim, index, may_die=True):
                break
    found = (tmp_path / "found").read_text().splitlines()[1:]
    assert len(found) > 5 and len(set(found)) == (1 if scene is Prune else 2)


def test_a_run_works_on_a_plain_mount_and_follows_the_umask(root, monkeypatch):
    def refuse(*_, **__):
        raise OSError(95, "Operation not supported")

    def files_only(real):
        return lambda source, target: refuse() if os.path.isdir(source) else real(source, target)

    for name in ("link", "symlink", "truncate", "ftruncate", "lseek", "pwrite"):
        monkeypatch.setattr(os, name, refuse)
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only(getattr(os, name)))
    previous = os.umask(0o002)
    try:
        save_all(sf.CheckpointManager(root, keep_last=2), 1, 2, 3, 3)
    finally:
        os.umask(previous)
    assert resumed(root) == (3, 3) and not (root / "step-1").exists()
    assert {path.stat().st_mode & 0o777 for path in root.rglob("*")} == {0o664, 0o775}
