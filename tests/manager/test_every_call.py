"""Fails or kills an operation at each storage call in turn. A whole checkpoint must always remain."""

import itertools
import json
import multiprocessing
import os
import re
import shutil
import signal
from concurrent.futures import Future
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

import shardfmt as sf
from shardfmt.distributed import kv_store
from tests.manager.faults import CHANGES, READS, Trap, fail
from tests.manager.runs import files, heard, held_by, resumed, save_all, state_at
from tests.ranks import DEAD, outcome, run_ranks

pytestmark = pytest.mark.slow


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


class NewBases(InRun):
    """Step 3 writes new bases. Step 1 is pruned, step 2 is thinned, and the bases of its optimizer go."""

    after = (3, 3)
    base_every = 2

    def __init__(self, folder, rank=0, size=1):
        super().__init__(folder, rank, size)
        options = {"keep_last": 2, "keep_optimizer": 1, "base_every": self.base_every, "compress": True}
        self.manager = sf.CheckpointManager(self.root, incremental=True, **options)

    def state(self, step):
        """On each rank, one tensor changes wholly at each step, and one in a single element."""
        layout = sf.Mesh(tp=self.size).layout((600,), sf.Split("tp", 0), rank=self.rank)
        moment = torch.rand(600, generator=torch.Generator().manual_seed(step + 1))
        slow = torch.rand(600, generator=torch.Generator().manual_seed(1000))
        slow[::300] = step
        moment, slow = (sf.Shard(each.chunk(self.size)[self.rank].clone(), layout) for each in (moment, slow))
        optimizer = {"param_groups": [{"lr": 0.1}], "state": {"w": {"exp_avg": moment}}}
        return {**super().state(step), "slow": {"w": slow}, "optimizer": optimizer}

    def prepare(self):
        manager = sf.CheckpointManager(self.root, incremental=True)
        for step in (1, 2):
            manager.save(step, self.state(step))

    def act(self):
        self.manager.save(3, self.state(3))

    def check(self, succeeded):
        step = self.manager.restore_or_initialize(state := self.state(-1))
        assert step == 3 or (step == 2 and not succeeded)
        assert held_by(state, self.rank, self.size) == step
        for pick in (lambda each: each["slow"]["w"], lambda each: each["optimizer"]["state"]["w"]["exp_avg"]):
            assert torch.equal(pick(state).tensor, pick(self.state(step)).tensor)
        for entry in self.manager.list() if self.rank == 0 else ():
            if entry.status == "committed":
                sf.verify(entry.path)
                assert ("optimizer/param_groups" in sf.open(entry.path).values) != entry.thinned
        self.manager.save(3, self.state(3))
        self.manager.save(4, self.state(4))
        assert not self.manager.prune(set_aside=True).problems
        needed = {"latest", "shardfmt-run.json"}
        for entry in self.manager.list():
            folder = os.path.basename(entry.path)
            needed.add(f"{folder}/manifest.json")
            needed |= {f["path"] if f.get("shared") else f"{folder}/{f['path']}" for f in self.listed(folder)}
        assert files(self.root).keys() == needed
        return step, step

    def listed(self, folder):
        return json.loads((self.root / folder / "manifest.json").read_bytes())["files"]


class Deltas(NewBases):
    """Step 3 writes new bases for what has changed much, and deltas on those of step 1, which is pruned."""

    base_every = 10


SCENES = [NewSave, SaveAgain, Prune, Overwrite]
INCREMENTAL = [NewBases, Deltas]

_ID = re.compile(rb"[0-9a-f]{16}")
_CLOCK = re.compile(rb'"(time|expires)":[^,}]*')


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """The machine stays up in these tests, so writes need no sync, and the key-value store no deadline."""

    def at_once(work):
        future = Future()
        future.set_result(work())
        return future

    monkeypatch.setattr(kv_store, "on_thread", at_once)  # each switch of threads waits for a free core
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with heard():
        yield


@pytest.fixture(scope="module", autouse=True)
def imported(tmp_path_factory):
    """shardfmt imports its parts as they are used. Use them here, to spare each forked process that."""
    scene = Deltas(tmp_path_factory.mktemp("imported"))
    with heard():
        scene.prepare()
        scene.act()
        scene.check(True)


def _prepare(rank, scene, folder, size):
    scene(folder / "start", rank, size).prepare()


def _fresh(folder):
    shutil.rmtree(folder / "trial", ignore_errors=True)
    return shutil.copytree(folder / "start", folder / "trial")


def _fingerprint(trial):
    """A hash of all names and bytes in a folder, less the clock. Random ids count by where they recur."""
    items = [
        (bytes(path.relative_to(trial)), path.read_bytes() if path.is_file() else b"a folder")
        for path in trial.rglob("*")
    ]
    items.sort(key=lambda item: _ID.sub(b"", b"".join(item)))
    numbers = {}
    text = _CLOCK.sub(b"", b"\0".join(itertools.chain(*items)))
    return xxh3_64_hexdigest(_ID.sub(lambda id: b"%d" % numbers.setdefault(id[0], len(numbers)), text))


def _check_once(checked, scene, trial, succeeded, rank=0, size=1):
    """Storage is the only record, and most faults leave the same files. So each outcome is checked once."""
    key = [(_fingerprint(trial), succeeded) if rank == 0 else None]
    if size > 1:
        dist.broadcast_object_list(key)
    if key[0] not in checked:
        checked[key[0]] = scene(trial, rank, size).check(succeeded)
    return checked[key[0]]


def _assert_thorough(scene, found):
    assert len(found) > 5 and len(set(found)) == (1 if scene is Prune else 2) and found[-1] == scene.after


def _fail_each_call(rank, scene, folder, size):
    _prepare(rank, scene, folder, size)
    found, checked = [], {}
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
            # Any other error would be the mark of the trial before, left in the process.
            assert error is None or (isinstance(error, sf.CheckpointError) and "No space left" in str(error))
            reports = [None] * size
            dist.all_gather_object(reports, (trap.sprung, error is None))
            assert len({succeeded for _, succeeded in reports}) == 1
            found.append(_check_once(checked, scene, folder / "trial", error is None, rank, size))
            if not reports[victim][0]:
                break
    return found


@pytest.mark.parametrize(
    ("scene", "size"), [*itertools.product(SCENES, (1, 2)), (NodeLocalSave, 2), (Deltas, 1)]
)
def test_a_failure_at_each_call(tmp_path, scene, size):
    _assert_thorough(scene, run_ranks(size, _fail_each_call, scene, tmp_path, size, seconds=280)[0])


def _bases_of_step_3(rank, scene, folder):
    trial = scene(folder, rank, 2)
    trial.prepare()
    trial.act()
    own = [file for file in trial.listed("step-3") if file["rank"] == rank]
    return {key: any("base" in file and key in file["path"] for file in own) for key in ("slow", "optimizer")}


@pytest.mark.parametrize("scene", INCREMENTAL)
def test_the_incremental_scenes_write_what_they_say(tmp_path, scene):
    assert (
        run_ranks(2, _bases_of_step_3, scene, tmp_path) == [{"slow": scene is Deltas, "optimizer": False}] * 2
    )


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("scene", [*SCENES, *INCREMENTAL])
def test_a_kill_at_each_call(tmp_path, scene):
    methods = CHANGES if scene in INCREMENTAL else READS + CHANGES  # a kill at a read adds no other state

    def act(trial, index):
        with Trap(index, "during", _die, methods).set:
            scene(trial).act()

    _prepare(0, scene, tmp_path, 1)
    found, checked = [], {}
    for index in itertools.count():
        trial = _fresh(tmp_path)
        process = multiprocessing.get_context("fork").Process(target=act, args=(trial, index))
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        found.append(_check_once(checked, scene, trial, process.exitcode == 0))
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


@pytest.mark.parametrize("scene", [*SCENES, NodeLocalSave, *INCREMENTAL])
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
