"""Several ranks export one safetensors file."""

import errno
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardfmt as sf
from shardfmt.storage.local import LocalStore
from tests.ranks import outcome, run_ranks
from tests.storage.test_local import failing
from tests.tensors import assert_same, shard_of

MIB = 1 << 20


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "bytes": torch.randint(0, 255, (MIB + 3,), dtype=torch.uint8, generator=generator),
        "columns": torch.randn(1001, 998, generator=generator),
        "empty": torch.zeros(0, 3),
        "counts": torch.arange(150_001),
        "scalar": torch.tensor(2.5),
        "half": torch.randn(7, 100_003, generator=generator).half(),
    }


def save(rank, path):
    model = weights()
    layout = sf.Mesh(tp=2).layout((1001, 998), sf.Split("tp", 1))
    model["columns"] = sf.Shard(shard_of(model["columns"], layout), layout)
    sf.save({"model": model}, path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("joint") / "source"
    run_ranks(2, save, path)
    return path


def export(rank, source, file, prepare=None, options=None):
    options = {**(options or {}), **((prepare and prepare(rank)) or {})}
    written = [0]

    def progress(state):
        if state.phase == "write":
            written[0] = state.done_bytes

    group = dist.group.WORLD
    report = outcome(sf.export, source, file, format="safetensors", group=group, progress=progress, **options)
    return report, written[0]


def assert_holds_the_weights(file, dtype=None):
    loaded = load_file(file)
    assert loaded.keys() == weights().keys()
    for name, tensor in weights().items():
        assert_same(loaded[name], tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor)
    assert os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize(("ranks", "dtype"), [(2, None), (3, torch.bfloat16), (6, torch.bfloat16)])
def test_each_rank_writes_a_range_of_the_file_that_one_process_writes(source, tmp_path, ranks, dtype):
    file, alone = tmp_path / "new" / "out.safetensors", tmp_path / "alone.safetensors"
    options = {"dtype": dtype, "max_memory": "1MiB"}
    reports, written = zip(*run_ranks(ranks, export, source, file, None, options), strict=True)
    assert_holds_the_weights(file, dtype)
    sf.export(source, alone, format="safetensors", dtype=dtype)
    assert file.read_bytes() == alone.read_bytes()
    size = file.stat().st_size
    assert [(report.bytes_written, report.notices) for report in reports] == [(size, [])] * ranks
    assert sum(written) == size
    assert max(written) < size / ranks + MIB


def no_truncation(rank):
    os.truncate = failing(errno.ENOTSUP)


def no_seeking(rank):
    os.lseek = failing(errno.ENOTSUP)


def lost_writes(rank):
    if rank == 1:
        LocalStore.write_at = lambda self, path, offset, chunks: [len(chunk) for chunk in chunks] and None


def another_disk(rank):
    if rank == 2:
        write_at = LocalStore.write_at
        LocalStore.write_at = lambda self, *arguments: write_at(self.child("elsewhere"), *arguments)


@pytest.mark.parametrize(
    ("mount", "reason"),
    [
        (no_truncation, "on rank 0, cannot write"),
        (no_seeking, "on rank 1, cannot write"),
        (lost_writes, "one rank does not see what another wrote"),
        (another_disk, "on rank 2, cannot write"),
    ],
)
def test_rank_0_writes_alone_where_a_file_cannot_be_shared(source, tmp_path, mount, reason):
    for report, _ in run_ranks(3, export, source, tmp_path / "out.safetensors", mount):
        (notice,) = report.notices
        assert notice.startswith("rank 0 wrote the file alone")
        assert reason in notice
    assert_holds_the_weights(tmp_path / "out.safetensors")


def test_rank_0_writes_alone_to_a_store_that_is_no_folder(source):
    def work(rank):
        report, _ = export(rank, source, "memory://joint/out.safetensors")
        return report.notices, rank == 0 and sf.open(report.path).read("model/columns")

    (notices, columns), _ = run_ranks(2, work)
    assert notices == ["rank 0 wrote the file alone: ranks can share a file only in a folder"]
    assert_same(columns, weights()["columns"])


def failing_rank(rank):
    if rank == 1:
        LocalStore.write_at = lambda *_: 1 / 0


def other_options(rank):
    return {"dtype": "float16"} if rank else {}


@pytest.mark.parametrize(
    ("prepare", "overwrite", "text"),
    [
        (failing_rank, True, "ZeroDivisionError"),
        (other_options, True, "same options"),
        (None, False, "exists"),
    ],
)
def test_a_failure_raises_on_all_ranks_and_leaves_the_old_file(source, tmp_path, prepare, overwrite, text):
    file = tmp_path / "out.safetensors"
    file.write_bytes(b"old")
    for error, _ in run_ranks(2, export, source, file, prepare, {"overwrite": overwrite}):
        assert isinstance(error, sf.CheckpointError)
        assert text in str(error)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {file.name: b"old"}


def test_an_overwrite_replaces_the_file(source, tmp_path):
    file = tmp_path / "out.safetensors"
    file.write_bytes(b"old")
    run_ranks(2, export, source, file, None, {"overwrite": True})
    assert_holds_the_weights(file)
