import multiprocessing
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfmt as sf
from shardfmt.engine import progress
from shardfmt.storage.local import LocalStore
from shardfmt.training.save import staging
from tests.ranks import outcome, run_ranks
from tests.tensors import assert_same


@pytest.fixture
def gate(monkeypatch):
    """Writes wait until it is set."""
    gate, write = threading.Event(), LocalStore.write
    monkeypatch.setattr(LocalStore, "write", lambda *args: gate.wait(60) and write(*args))
    yield gate
    gate.set()


def test_the_checkpoint_holds_the_values_at_the_call(tmp_path, gate):
    model, history = nn.Linear(3, 3), [1]
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.ones(3)).sum().backward()
        optimizer.step()

    step()
    weight, moment = model.weight.detach().clone(), optimizer.state[model.weight]["exp_avg"].clone()
    pending = sf.async_save(
        {"model": model, "optimizer": optimizer, "history": history, "t": model.weight.T}, tmp_path
    )
    step()
    history.append(2)
    assert not pending.done()
    gate.set()
    assert pending.result().path == str(tmp_path)
    checkpoint = sf.open(tmp_path)
    assert_same(checkpoint.read("model/weight"), weight)
    assert_same(checkpoint.read("t"), weight.T)
    assert_same(checkpoint.read("optimizer/state/weight/exp_avg"), moment)
    assert checkpoint.read("optimizer/state/weight/step") == 1 and checkpoint.values["history"] == [1]


def test_saves_commit_in_order_and_a_third_waits(tmp_path, gate):
    def save(step):
        return sf.async_save({"w": torch.tensor(step)}, tmp_path, overwrite=True)

    first, second = save(1), save(2)
    third = threading.Thread(target=save, args=(3,))
    third.start()
    with pytest.raises(TimeoutError):
        second.result(timeout=0.2)
    assert third.is_alive() and not first.done()
    gate.set()
    third.join()
    state = {"w": torch.tensor(0)}
    sf.load(state, tmp_path)
    assert state["w"] == 3


def test_buffers_are_reused(tmp_path, monkeypatch):
    made, make = [], staging.HostMemory
    monkeypatch.setattr(staging, "HostMemory", lambda *key: made.append(key) or make(*key))
    for step in range(50):
        sf.async_save(
            {"a": torch.full((77,), step), "b": torch.full((77,), -step)}, tmp_path / str(step)
        ).result()
    assert len(made) == 1
    assert sf.open(tmp_path / "49").read("b").tolist() == [-49] * 77


def test_staging_buffers_waste_little_and_never_overlap():
    shapes = [(), (0,), *[(1025,)] * 100, (3, 7)]
    copies = staging.StagingBuffers().room_for([torch.empty(shape) for shape in shapes])
    for index, copy in enumerate(copies):
        copy.fill_(index)
    assert all(copy.shape == shapes[index] and (copy == index).all() for index, copy in enumerate(copies))
    assert copies[0].untyped_storage().nbytes() < 1.1 * sum(copy.nbytes for copy in copies)


@pytest.mark.parametrize("max_in_flight", [1, 3])
def test_the_number_in_flight_is_a_setting(tmp_path, gate, monkeypatch, max_in_flight):
    def save(step):
        return sf.async_save({"w": torch.tensor(step)}, tmp_path / str(step), max_in_flight=max_in_flight)

    running = [save(step) for step in range(max_in_flight)]
    assert not any(each.done() for each in running)
    real_wait = running[0]._wait
    trainer = threading.current_thread()

    def open_the_gate_for_the_trainer():
        if threading.current_thread() is trainer:
            gate.set()
        return real_wait()

    monkeypatch.setattr(running[0], "_wait", open_the_gate_for_the_trainer)
    last = save(max_in_flight)
    assert running[0].done()
    last.result()


@pytest.mark.parametrize("bad", [0, 1.5, "2", None])
def test_a_bad_number_in_flight_is_refused(tmp_path, bad):
    with pytest.raises(sf.UsageError, match="max_in_flight"):
        sf.async_save({"x": 1}, tmp_path, max_in_flight=bad)


def test_no_temporary_of_the_state_outlives_the_call(tmp_path, gate):
    temporaries = []

    def halve(module, state_dict, prefix, metadata):
        state_dict["weight"] = state_dict["weight"].detach().half()
        temporaries.append(weakref.ref(state_dict["weight"]))

    model = nn.Linear(4, 4)
    model.register_state_dict_post_hook(halve)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "loose": torch.ones(3)}
    temporaries.append(weakref.ref(state["loose"]))
    pending = sf.async_save(state, tmp_path)
    del state
    assert [temporary() for temporary in temporaries] == [None, None]
    gate.set()
    assert_same(sf.open(pending.result().path).read("model/weight"), model.weight.detach().half())


def test_a_progress_callback_may_load_on_any_thread(tmp_path, monkeypatch):
    sf.save({"x": torch.ones(1)}, tmp_path / "other")
    monkeypatch.setattr(progress, "_REPORT_SECONDS", 0)
    both_writing, write = threading.Barrier(2, timeout=60), LocalStore.write
    monkeypatch.setattr(LocalStore, "write", lambda *args: (both_writing.wait(), write(*args)))
    loaded = {}

    def load(_):
        state = {"x": torch.zeros(1)}
        sf.load(state, tmp_path / "other")
        loaded[threading.current_thread().name] = state["x"].item()

    two_files = {"a": {"w": torch.ones(9)}, "b": {"w": torch.ones(9)}}
    sf.async_save(two_files, tmp_path / "new", progress=load).result(timeout=60)
    assert loaded == {"shardfmt-save": 1, "shardfmt-io": 1}


def test_a_save_never_raises_its_own_failure_as_an_earlier_one(tmp_path, monkeypatch):
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (start(thread), thread.join()))
    pending = sf.async_save({"x": object()}, tmp_path)
    with pytest.raises(sf.UsageError, match="x cannot be stored"):
        pending.result()


def test_an_error_surfaces_once_at_result_or_at_the_next_save(tmp_path):
    with pytest.raises(sf.UsageError, match="x cannot be stored"):
        sf.async_save({"x": object()}, tmp_path / "a").result()
    sf.save({"x": 1}, tmp_path / "a")
    with pytest.raises(sf.ExistsError, match="already holds"):
        sf.async_save({"x": 2}, tmp_path / "a")
        sf.save({"x": 3}, tmp_path / "b")
    sf.save({"x": 4}, tmp_path / "c")


def test_50_saves_beside_the_trainers_collectives(tmp_path):
    def work(rank):
        layout = sf.Mesh(dp=2).layout((2000,), sf.Split("dp", 0))
        weight, pending = torch.zeros(1000), []
        for step in range(50):
            gradient = torch.ones(1000)
            dist.all_reduce(gradient)
            weight += gradient * (rank + 1)
            pending.append(sf.async_save({"w": sf.Shard(weight, layout)}, tmp_path / str(step)))
            dist.barrier()
        for each in pending:
            each.result()
        return outcome(sf.async_save({"x": object() if rank else 1}, tmp_path / "bad").result)

    for error in run_ranks(2, work):
        assert isinstance(error, sf.UsageError) and "rank 1" in str(error)
    for step in range(50):
        assert (
            sf.open(tmp_path / str(step)).read("w").tolist() == [2 * step + 2] * 1000 + [4 * step + 4] * 1000
        )


PROGRAM = """
import sys, time, torch, shardfmt as sf
slow = lambda _: time.sleep(0.3)
sf.async_save({"a": {"w": torch.ones(9)}, "b": {"w": torch.ones(9)}}, sys.argv[1], progress=slow)
sf.async_save({"x": 1}, sys.argv[1])
raise SystemExit("the trainer crashed")
"""


def test_at_exit_a_save_commits_or_its_failure_is_reported(tmp_path):
    finished = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True)
    assert "a checkpoint was NOT saved" in finished.stderr and "already holds" in finished.stderr
    assert sf.open(tmp_path).read("b/w").sum() == 9


def test_a_child_forked_during_a_save_can_save(tmp_path, gate):
    pending = sf.async_save({"w": torch.ones(1)}, tmp_path / "parent")

    def child():
        assert "parent process" in str(outcome(pending.result))
        sf.async_save({"x": 1}, tmp_path / "child").result()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    gate.set()
    pending.result()
    assert process.exitcode == 0 and sf.open(tmp_path / "child").values["x"] == 1


def test_a_rank_that_falls_behind_never_mixes_its_state_into_a_later_overwrite(tmp_path):
    def work(rank):
        layout = sf.Mesh(dp=2).layout((2,), sf.Split("dp", 0))

        def save(step, timeout=60, how=sf.async_save):
            state = {"w": sf.Shard(torch.tensor([step]), layout)}
            return how(state, tmp_path, overwrite=True, timeout=timeout)

        save(1).result()
        if rank == 0:
            assert isinstance(outcome(save(2, timeout=0.2).result), sf.RankError)
        dist.barrier()
        error = outcome(save(3 - rank).result)
        held = sf.open(tmp_path).read("w").tolist()
        save(4, how=sf.save)
        save(5).result()
        return type(error), held

    assert run_ranks(2, work) == [(sf.MismatchError, [1, 1])] * 2
    assert sf.open(tmp_path).read("w").tolist() == [5, 5]
