"""One Llama, saved under each kind of parallelism and resumed under each."""

import functools
import warnings
from typing import NamedTuple

import pytest
import torch

import shardfmt as sf
from tests.ranks import run_ranks
from tests.tensors import assert_same
from tests.training.runs import MESHES, gather, local_parts, start

pytestmark = pytest.mark.slow

WITH_MASTERS = ["tp2-dp2-zero1", "tp4", "dp3-zero1"]


class Trained(NamedTuple):
    path: object
    tensors: dict
    next_losses: list


def train_and_save(_rank, mesh, path, options):
    run = start(mesh, **options)
    for _ in range(2):
        run.step()
    sf.save(run.state, path)
    return local_parts(run), [run.step() for _ in range(2)]


def resume_each(_rank, mesh, paths, options):
    results = []
    for path in paths:
        run = start(mesh, **options)
        with warnings.catch_warnings(action="error", category=sf.CheckpointWarning):
            sf.load(run.state, path, on_mesh_change="keep")
        results.append((local_parts(run), [run.step() for _ in range(2)]))
    return results


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(mesh, **options):
        path = tmp_path_factory.mktemp(mesh)
        parts, losses = zip(*run_ranks(MESHES[mesh][0], train_and_save, mesh, path, options), strict=True)
        return Trained(path, gather(parts), losses[0])

    return train


def check_resumes(mesh, sources, tolerance, **options):
    ranks = run_ranks(MESHES[mesh][0], resume_each, mesh, [source.path for source in sources], options)
    for source, results in zip(sources, zip(*ranks, strict=True), strict=True):
        restored = gather([parts for parts, _ in results])
        assert {label for label in restored.keys() ^ source.tensors.keys() if label[1] != "master"} == set()
        for (name, key), tensor in restored.items():
            expected = source.tensors.get((name, key), source.tensors[name, "weight"])  # a new master
            assert_same(tensor, expected, f"{name} {key} from {source.path.name}")
        assert results[0][1] == pytest.approx(source.next_losses, abs=tolerance), source.path.name


@pytest.mark.parametrize("mesh", MESHES)
def test_the_checkpoint_holds_the_unsharded_tensors(trained, mesh):
    saved = trained(mesh)
    checkpoint = sf.open(saved.path)
    assert len(saved.tensors) == 14 * (5 if mesh in WITH_MASTERS else 4)
    for (name, key), tensor in saved.tensors.items():
        stored = f"model/{name}" if key == "weight" else f"optimizer/state/{name}/{key}"
        assert_same(checkpoint.read(stored), tensor, stored)
    assert_same(checkpoint.read("model/head.weight"), saved.tensors["embedding.weight", "weight"])
    assert checkpoint.metadata.metas == sf.TrainingMetadata(consumed_train_samples=24, last_train_step=2)
    assert checkpoint.metadata.tp == MESHES[mesh][1]


@pytest.mark.parametrize("mesh", MESHES)
def test_every_mesh_resumes_from_every_mesh(trained, mesh):
    check_resumes(mesh, [trained(source) for source in MESHES], tolerance=2e-5)


@pytest.mark.parametrize("mesh", WITH_MASTERS[1:])
def test_fp32_masters_and_moments_under_bf16_weights(trained, mesh):
    source = trained("tp2-dp2-zero1", dtype=torch.bfloat16)
    weight, master = (source.tensors["layers.0.qkv.weight", key] for key in ("weight", "master"))
    assert (weight.dtype, master.dtype) == (torch.bfloat16, torch.float32)
    assert not torch.equal(weight.float(), master)
    check_resumes(mesh, [source], tolerance=2e-2, dtype=torch.bfloat16)


def stop_and_go_on(_rank, mesh, path):
    unbroken = start(mesh, dropout=0.3)
    losses = [unbroken.step() for _ in range(6)]
    stopped = start(mesh, dropout=0.3)
    for _ in range(3):
        stopped.step()
    sf.save(stopped.state, path)
    assert [stopped.step() for _ in range(3)] == losses[3:], "saving changes nothing"
    resumed = start(mesh, dropout=0.3)
    sf.load(resumed.state, path)
    assert [resumed.step() for _ in range(3)] == losses[3:]  # these reach into a new epoch
    expected, actual = local_parts(unbroken), local_parts(resumed)
    assert actual.keys() == expected.keys()
    for label in expected:
        assert_same(actual[label][2], expected[label][2], label)
    sf.load(resumed.state, path, exclude="rng")
    assert resumed.step() != losses[3], "the loss depends on the generators"


@pytest.mark.parametrize("mesh", MESHES)
def test_on_the_same_mesh_a_resumed_run_is_bit_equal_to_an_unbroken_one(tmp_path, mesh):
    run_ranks(MESHES[mesh][0], stop_and_go_on, mesh, tmp_path)
