import os
import random
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.manager import schedule
from tests.manager.faults import before
from tests.manager.runs import committed, files, heard, resumed, save_all, state_at
from tests.ranks import run_ranks


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_every_n_steps_but_not_the_step_just_restored(root):
    manager = sf.CheckpointManager(root, save_every=3)
    assert [step for step in range(8) if manager.should_save(step)] == [3, 6]
    save_all(manager, 6)
    manager = sf.CheckpointManager(root, save_every=3)
    start = manager.restore_or_initialize(state_at(-1))
    assert [step for step in range(start, 10) if manager.should_save(step)] == [9]


def test_minutes_count_from_the_last_save(root, clock):
    manager = sf.CheckpointManager(root, save_every=5, save_every_minutes=3)
    for step in range(1, 10):
        clock.now += 60
        if manager.should_save(step):
            assert manager.should_save(step)
            save_all(manager, step)
    assert manager.steps() == [3, 5, 8]


def test_a_signal_asks_for_one_save_however_poor(root):
    previous = signal.getsignal(signal.SIGUSR1)
    options = {"keep_best": 1, "metric": "loss", "skip_poor": True, "save_on_signal": signal.SIGUSR1}
    with sf.CheckpointManager(root, **options) as manager:
        manager.save(1, state_at(1), {"loss": 0})
        assert not manager.should_save(2) and not manager.preempted
        signal.raise_signal(signal.SIGUSR1)
        assert manager.should_save(3) and manager.preempted
        manager.save(3, state_at(3), {"loss": 9})
        assert not manager.should_save(4)
    assert manager.steps() == [1, 3] and signal.getsignal(signal.SIGUSR1) == previous


def test_a_forked_worker_still_ends_on_the_signal(root):
    with sf.CheckpointManager(root, save_on_signal=[signal.SIGTERM]):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


def test_a_manager_on_another_thread_saves_and_says_that_it_hears_no_signal(root):
    with heard() as warnings:
        thread = threading.Thread(target=lambda: save_all(sf.CheckpointManager(root, save_on_signal=15), 1))
        thread.start()
        thread.join()
    assert committed(root) == ["step-1"] and "main thread" in warnings[0]


def _drift(rank, root, clock):
    """The ranks never meet but in saves, so they are many steps apart."""
    for collective in ("all_reduce", "broadcast", "barrier", "all_gather"):
        setattr(dist, collective, None)
    pace = random.Random(rank)
    manager = sf.CheckpointManager(root, save_every_minutes=1, save_on_signal=signal.SIGUSR1)
    due = []
    for step in range(1, 100_000):
        clock.now += [2, 0, 50][rank]
        time.sleep(pace.random() * [0.002, 0.004, 0.0005][rank])
        if (rank, step) == (1, 150):
            signal.raise_signal(signal.SIGUSR1)
        if manager.should_save(step):
            due.append(step)
            save_all(manager, step, rank=rank, size=3)
        if manager.preempted:
            return due
    return None


def test_ranks_agree_though_their_clocks_differ_and_only_the_slowest_gets_the_signal(root, clock):
    first, *others = run_ranks(3, _drift, root, clock)
    assert others == [first, first] and len(first) >= 2 and first[-1] >= 150
    assert resumed(root) == (first[-1], first[-1])


def test_finish_saves_only_a_step_that_is_not_saved_yet(root):
    manager = sf.CheckpointManager(root)
    save_all(manager, 1)
    manager.finish(2, state_at(2))
    stored = files(root)
    manager.finish(2, state_at(2))
    manager = sf.CheckpointManager(root)
    manager.finish(manager.restore_or_initialize(state_at(-1)), state_at(2))
    assert files(root) == stored and manager.steps() == [1, 2]
    manager.finish(2, state_at(2), tags="final")
    assert manager.tags() == {"final": 2}


def test_finish_does_not_take_an_abandoned_step_for_its_own(root):
    manager = sf.CheckpointManager(root)
    save_all(manager, 1, 2)
    manager.restore(state_at(-1), 1)
    with pytest.warns(sf.CheckpointWarning, match="set aside"):
        manager.finish(2, state_at(22))
    assert resumed(root) == (2, 22)


@pytest.fixture
def interruptible():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize(("presses", "kept"), [(1, 2), (2, 2), (3, 1)])
def test_ctrl_c_waits_for_the_commit_unless_the_user_insists(root, interruptible, presses, kept):
    manager = sf.CheckpointManager(root, keep_last=1)
    save_all(manager, 1)

    def press():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    with before(press, ["publish"], "manifest"), pytest.raises(KeyboardInterrupt):
        save_all(manager, 2)
    assert committed(root) == [f"step-{kept}"]


def trained():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    progress = sf.TrainingMetadata(consumed_train_samples=8, last_train_step=1)
    return {"model": model, "optimizer": optimizer, "rng": sf.RandomState(), "progress": progress}


@pytest.mark.parametrize("optimizer", [True, False])
def test_copies_every_n_steps_and_at_the_end(root, tmp_path, optimizer):
    template = str(tmp_path / "{run_name}/ep{epoch}-ba{step}.pt")
    manager = sf.CheckpointManager(
        root, keep_last=1, copy_to=template, copy_every=2, copy_optimizer=optimizer
    )
    state = trained()
    for step in range(1, 6):
        if manager.should_save(step) or step == 5:
            manager.save(step, state, fields={"run_name": "tiny", "epoch": step // 3})
    for _ in range(2):
        manager.finish(5, state, fields={"run_name": "tiny", "epoch": 1})
    assert sorted(os.listdir(tmp_path / "tiny")) == ["ep0-ba2.pt", "ep1-ba4.pt", "ep1-ba5.pt"]
    copy = torch.load(tmp_path / "tiny/ep1-ba5.pt", weights_only=True)
    assert set(copy) == {"model", "rng", "progress", *["optimizer"] * optimizer}
    assert torch.equal(copy["model"]["weight"], state["model"].weight)
    assert copy["progress"]["consumed_train_samples"] == 8


def test_a_copy_overwrites_only_if_asked(root):
    def manager(**options):
        return sf.CheckpointManager(root, copy_to=place, copy_every=1, **options)

    place = f"memory://{os.urandom(8).hex()}/model.safetensors"
    save_all(manager(), 1)
    with pytest.raises(sf.ExistsError, match="step 2 is saved, but its copy is not"):
        save_all(manager(), 2)
    assert resumed(root) == (2, 2)
    assert sf.open(place).format == "safetensors"
    first = {name: sf.open(place).read(name) for name in sf.open(place).tensors}
    save_all(manager(copy_overwrite=True), 3)
    assert first and not any(torch.equal(sf.open(place).read(name), old) for name, old in first.items())
    restarted = manager()
    with pytest.warns(sf.CheckpointWarning, match="left as it is"):
        restarted.finish(restarted.restore_or_initialize(state_at(-1)), state_at(3))


def test_a_template_that_cannot_be_filled_is_told_early_and_costs_no_checkpoint(root, tmp_path):
    manager = sf.CheckpointManager(root, copy_to=tmp_path / "{epoch}.pt")
    with pytest.warns(sf.CheckpointWarning, match="'epoch' in fields="):
        save_all(manager, 1)
    with heard(), pytest.raises(sf.UsageError, match="step 2 is saved"):
        manager.finish(2, state_at(2))
    assert manager.steps() == [1, 2]
