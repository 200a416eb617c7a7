"""What each replica copies for an asynchronous save, on four real ranks with a stand-in device."""

import threading

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.training.save import staged_data
from shardfmt.training.session import release_memory
from tests.ranks import outcome, run_ranks
from tests.training.device.stand_in import StandIn

ELEMENTS = 1 << 18  # of each tensor: 1 MiB
NAMES = [f"w{index}" for index in range(16)]


def whole(name, step):
    return torch.arange(float(ELEMENTS)) + 100 * len(name) + int(name[1:]) + 1000 * step


def on_replicas(work):
    """What `work(rank, device, state)` gives on each rank. `state(step)` makes the same tensors on all."""

    def start(rank):
        staged_data._MIN_PATIENCE_SECONDS = staged_data._MAX_PATIENCE_SECONDS  # however busy the machine is
        device = StandIn(pytest.MonkeyPatch())
        return work(
            rank, device, lambda step, names=NAMES: {name: device.put(whole(name, step)) for name in names}
        )

    return run_ranks(4, start)


def pinned_mib(device):
    return sum(device.registered.values()) / (1 << 20)


def assert_holds(folder, step, names=NAMES):
    checkpoint = sf.open(folder)
    assert set(checkpoint.tensors) == set(names)
    assert all(torch.equal(checkpoint.read(name), whole(name, step)) for name in names)


def test_a_replica_stages_only_its_share_from_the_first_save_on(tmp_path):
    def work(rank, device, state):
        may_write = threading.Event()
        first = sf.async_save(state(1), tmp_path / "1", progress=lambda _: may_write.wait(60))
        pinned = [pinned_mib(device)]
        sf.async_save(state(2), tmp_path / "2")
        pinned.append(pinned_mib(device))
        may_write.set()
        first.result()
        sf.async_save(state(3), tmp_path / "3", max_in_flight=1).result()
        pinned.append(pinned_mib(device))
        release_memory(None)
        return [*pinned, pinned_mib(device)]

    assert on_replicas(work) == [[4, 8, 4, 0]] * 4
    for step in (1, 2, 3):
        assert_holds(tmp_path / str(step), step)


def test_a_manager_frees_its_staging_when_it_closes(tmp_path):
    def work(rank, device, state):
        with sf.CheckpointManager(tmp_path, asynchronous=True) as manager:
            manager.save(1, state(1))
            during = pinned_mib(device)
        return during, pinned_mib(device)

    assert on_replicas(work) == [(4, 0)] * 4
    assert_holds(tmp_path, 1)


def test_replicas_that_are_not_staged_are_still_compared(tmp_path):
    def work(rank, device, state):
        def with_large(step):
            return {**state(step), "large": device.put(torch.arange(3.0 * ELEMENTS))}

        errors = []
        for step, name in enumerate(("w5", "large")):
            sf.async_save(with_large(step), tmp_path / f"good{step}").result()
            diverged = with_large(step)
            diverged[name].add_(rank == 3)
            errors.append(outcome(sf.async_save(diverged, tmp_path / "bad").result))
        return errors

    for small, large in on_replicas(work):
        assert isinstance(small, sf.MismatchError) and "w5 differs between rank 0 and rank 3" in str(small)
        assert isinstance(large, sf.MismatchError) and "large differs between rank 0 and rank 3" in str(large)


def test_a_change_on_one_rank_leaves_the_others_what_they_have_staged(tmp_path):
    def work(rank, device, state):
        sf.async_save(state(1), tmp_path / "1").result()
        sf.async_save(state(2, ["x1", "x2", *NAMES] if rank == 0 else NAMES), tmp_path / "2").result()
        sf.save(state(3, NAMES[::-1]), tmp_path / "3")  # makes a plan that the next save has not staged by
        sf.async_save(state(4), tmp_path / "4").result()

    on_replicas(work)
    assert_holds(tmp_path / "2", 2, ["x1", "x2", *NAMES])
    assert_holds(tmp_path / "4", 4)


def test_a_replica_that_only_its_writer_drops_fails_one_save_and_commits_nothing(tmp_path):
    def work(rank, device, state):
        sf.async_save(state(1), tmp_path / "1").result()
        names = NAMES[1:] if rank == 0 else NAMES
        error = outcome(sf.async_save(state(2, names), tmp_path / "2").result)
        sf.async_save(state(3, names), tmp_path / "3").result()
        return error

    for error in on_replicas(work):
        assert isinstance(error, sf.MismatchError) and "did not copy w0" in str(error)
    with pytest.raises(sf.NotFoundError):
        sf.open(tmp_path / "2")
    assert_holds(tmp_path / "3", 3)


def test_a_rank_that_gets_no_plan_in_time_stages_everything(tmp_path):
    def work(rank, device, state):
        if rank == 1:
            staged_data._MAX_PATIENCE_SECONDS = 0
            pending = sf.async_save(state(1), tmp_path)
        dist.barrier()
        if rank != 1:
            pending = sf.async_save(state(1), tmp_path)
        pending.result()
        return pinned_mib(device)

    assert on_replicas(work) == [4, 16, 4, 4]
    assert_holds(tmp_path, 1)
