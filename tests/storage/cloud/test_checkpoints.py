"""Whole checkpoints and runs on a real S3 server, with faults on the way."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import safetensors.torch
import torch

import shardfmt as sf
from shardfmt.storage import open_store
from tests.buckets import ALWAYS, faulty_proxy
from tests.ranks import outcome, run_ranks
from tests.tensors import assert_same, random_tensor

LISTING = "list-type=2"
SHAPES = {"rows": (3301, 1024), "columns": (64, 1001)}  # each half of the first is uploaded in parts


def weights(seed=0):
    return {name: random_tensor(shape, seed=seed) for name, shape in SHAPES.items()}


def sharded(whole, tp, rank):
    mesh = sf.Mesh(tp=tp)
    return {
        name: sf.Shard(tensor.chunk(tp, dim)[rank].clone(), mesh.layout(tensor.shape, sf.Split("tp", dim)))
        for dim, (name, tensor) in enumerate(whole.items())
    }


def save_on_two(rank, path):
    return outcome(sf.save, {"model": sharded(weights(), 2, rank), "step": 7}, path)


def load_on_three(rank, path):
    state = {"model": sharded(weights(seed=1), 3, rank), "step": 0}
    sf.load(state, path)
    for name, expected in sharded(weights(), 3, rank).items():
        assert_same(state["model"][name].tensor, expected.tensor, name)
    return state["step"]


def small(step):
    return {"model": {"w": random_tensor((50, 30), seed=step)}, "step": step}


def assert_resumes(root, step):
    state = small(0)
    assert sf.CheckpointManager(root).restore_or_initialize(state) == step == state["step"]
    assert_same(state["model"]["w"], small(step)["model"]["w"])


@contextmanager
def bad_weather(*extra):
    """A few requests of each kind fail, and the block must have met them all."""
    with faulty_proxy() as proxy:
        for effect, *words in [(503,), ("cut", "GET"), *extra]:
            proxy.inject(effect, *words, times=2)
        yield proxy
        assert all(fault.hits for fault in proxy.faults), proxy.faults


def test_ranks_save_and_other_ranks_load(bucket):
    with bad_weather((503, "partNumber"), ("lost", "PUT", "manifest.json")):
        assert not any(isinstance(result, Exception) for result in run_ranks(2, save_on_two, bucket))
    with bad_weather(("cut", "GET", ".safetensors"), (503, "GET", ".safetensors")):
        assert run_ranks(3, load_on_three, bucket) == [7, 7, 7]


def test_an_outage_fails_every_rank_and_commits_nothing(bucket):
    os.environ["SHARDFMT_RETRY_SECONDS"] = "0.2"
    with faulty_proxy() as proxy:
        proxy.inject(503, "partNumber=2", times=ALWAYS)
        errors = run_ranks(2, save_on_two, bucket)
    assert all(isinstance(error, sf.CheckpointError) and "503" in str(error) for error in errors), errors
    assert open_store(bucket).walk() == {}


def test_reshard_verify_and_export_from_bucket_to_bucket(bucket):
    run_ranks(2, save_on_two, f"{bucket}/two")
    with bad_weather(("cut", "GET", ".safetensors"), ("lost", "partNumber")):
        sf.reshard(f"{bucket}/two", f"{bucket}/one", tp=1)
    with bad_weather((503, "GET", ".safetensors")):
        sf.verify(f"{bucket}/one")
    with bad_weather(("lost", "PUT")):
        sf.export(f"{bucket}/one", f"{bucket}/weights.safetensors", format="safetensors", max_memory="24MiB")
    exported = safetensors.torch.load(open_store(bucket).read("weights.safetensors", 1 << 30))
    assert exported.keys() == SHAPES.keys()
    for name, tensor in weights().items():
        assert_same(exported[name], tensor, name)
    assert_same(sf.open(f"{bucket}/weights.safetensors").read("model/columns"), weights()["columns"])


def test_damage_and_outage_are_told_apart(bucket):
    sf.save(small(1), bucket)
    os.environ["SHARDFMT_RETRY_SECONDS"] = "0"
    with faulty_proxy() as proxy:
        proxy.inject("cut", "GET", ".safetensors", times=ALWAYS)
        for call in (lambda: sf.load(small(0), bucket), lambda: sf.verify(bucket)):
            with pytest.raises(sf.StorageError):
                call()
    store = open_store(bucket)
    file = next(name for name in store.walk() if name.endswith(".safetensors"))
    store.publish(file, [store.read(file, 1 << 20)[:100]], 100, overwrite=True)
    for call in (lambda: sf.load(small(0), bucket), lambda: sf.verify(bucket)):
        with pytest.raises(sf.DamagedError, match=file):
            call()


def test_an_overwrite_leaves_only_the_new_data(bucket):
    sf.save(small(1), bucket)
    old = open_store(bucket).walk()
    with pytest.raises(sf.ExistsError):
        sf.save(small(2), bucket)
    sf.save(small(3), bucket, overwrite=True)
    assert old.keys() & open_store(bucket).walk().keys() == {"manifest.json"}
    assert_same(sf.open(bucket).read("model/w"), small(3)["model"]["w"])


def test_an_async_save_commits_at_exit(bucket):
    script = f"import shardfmt, torch; shardfmt.async_save({{'w': torch.arange(3e6)}}, {bucket!r})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert_same(sf.open(bucket).read("w"), torch.arange(3e6))


def test_retention_deletes_what_it_should_and_no_more(bucket):
    def train(rank):
        with sf.CheckpointManager(bucket, keep_last=2, keep_best=1, metric="loss") as manager:
            for step, loss in enumerate([3.0, 1.0, 4.0, 5.0, 2.0], 1):
                manager.save(step, small(step), {"loss": loss})
            return manager.steps()

    with bad_weather((503, LISTING), (503, "POST", "delete"), ("lost", "POST", "delete")):
        assert run_ranks(2, train) == [[2, 4, 5]] * 2
    manager = sf.CheckpointManager(bucket)
    kept = {manager.path(step).rpartition("/")[2] for step in (2, 4, 5)}
    files = [name for name in open_store(bucket).walk() if name.endswith((".safetensors", "manifest.json"))]
    assert {name.partition("/")[0] for name in files} == kept
    assert_resumes(bucket, 5)


def test_a_pruned_step_is_not_listed_and_can_be_saved_again(bucket):
    """Some servers go on listing a folder after its last file is gone."""
    manager = sf.CheckpointManager(bucket, keep_last=1)
    for step in (1, 2, 3):
        manager.save(step, small(step))
    assert [(entry.step, entry.status) for entry in manager.list()] == [(3, "committed")]
    for step in (1, 2):
        manager.save(step, small(step))
    assert manager.steps() == [2]
    assert_resumes(bucket, 2)


def test_a_run_that_was_deleted_is_a_fresh_one(bucket):
    sf.CheckpointManager(bucket).save(1, small(1))
    open_store(bucket).delete_tree()
    manager = sf.CheckpointManager(bucket)
    assert manager.restore_or_initialize(small(0)) == 0
    assert manager.save(1, small(1)).path == f"{bucket}/step-1"


def test_a_listing_that_fails_is_never_a_fresh_run(bucket):
    sf.CheckpointManager(bucket).save(4, small(4))
    with faulty_proxy() as proxy:
        brief = proxy.inject(503, LISTING, times=3)
        assert_resumes(bucket, 4)
        assert brief.hits == 3
        os.environ["SHARDFMT_RETRY_SECONDS"] = "0.2"
        proxy.inject(503, LISTING, times=ALWAYS)
        for root, said in ((bucket, "503"), ("s3://no-such-bucket/run", "NoSuchBucket")):
            with pytest.raises(sf.StorageError, match=said):
                sf.CheckpointManager(root).restore_or_initialize(small(0))
            proxy.faults.clear()


def test_a_run_on_the_second_page_of_its_listing_is_found(bucket):
    sf.CheckpointManager(bucket).save(4, small(4))
    store = open_store(bucket)
    for number in range(1000):
        store.write(f"{number}.log", [], 0)
    with bad_weather((503, "continuation-token"), ("cut", "continuation-token")):
        assert_resumes(bucket, 4)


def test_a_run_copied_from_disk_loads_and_is_not_cleaned_up(bucket, tmp_path):
    on_disk = sf.CheckpointManager(tmp_path)
    for step in (1, 2):
        on_disk.save(step, small(step))
    store = open_store(bucket)
    files = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
    late = f"{os.path.basename(on_disk.path(1))}/manifest.json"

    def copy(name):
        store.publish(name, [(tmp_path / name).read_bytes()], 0, overwrite=True)

    for name in set(files) - {late}:
        copy(name)
    assert_resumes(bucket, 2)
    manager = sf.CheckpointManager(bucket, keep_last=3)
    manager.save(3, small(3))
    manager.prune()
    copy(late)  # until now step 1 was half copied, and looked like the remains of a save
    assert manager.steps() == [1, 2, 3]
    for step in (1, 2):
        sf.verify(manager.path(step))
        assert_same(sf.open(manager.path(step)).read("model/w"), small(step)["model"]["w"])


def test_a_save_and_a_reshard_outlast_a_stalled_part(bucket):
    stalled = b"<Error><Code>RequestTimeout</Code></Error>"
    with faulty_proxy() as proxy:
        faults = [
            proxy.inject(400, name, "partNumber=2", body=stalled) for name in ("/saved/", "/resharded/")
        ]
        sf.save({"model": weights()}, f"{bucket}/saved")
        sf.reshard(f"{bucket}/saved", f"{bucket}/resharded", dp=1)
        assert [fault.hits for fault in faults] == [1, 1]
    for name, expected in weights().items():
        assert_same(sf.open(f"{bucket}/resharded").read(f"model/{name}"), expected, name)
