import itertools
import threading

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.engine.read.fetcher import Fetcher
from shardfmt.storage.local import LocalStore
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor, shard_of

WEIGHTS = {
    "several_bands": random_tensor((9000, 1024), torch.bfloat16),
    "rows": random_tensor((64, 512), seed=1),
    "wide_dtype": random_tensor((600, 256), torch.float64, seed=2),
    "experts": random_tensor((4, 300, 256), seed=3),
    "small": random_tensor((8, 8), seed=4),
}
PLAN = '"rows" = { dim = 0 }\n"experts" = { dim = 2 }\n"*" = { dim = 1 }'


@pytest.fixture(scope="module")
def tp2(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    sf.save({"model": WEIGHTS}, root / "whole")
    (root / "plan").write_text(PLAN)
    sf.reshard(root / "whole", root / "tp2", tp=2, plan=root / "plan")
    return root / "tp2"


def assert_holds_the_weights(path, tp):
    checkpoint = sf.open(path)
    for name, whole in WEIGHTS.items():
        pieces = checkpoint.tensors[f"model/{name}"].pieces
        assert len(pieces) == tp or name == "small"
        for piece in pieces:
            assert_same(checkpoint.read(f"model/{name}", piece.layout), shard_of(whole, piece.layout), name)


def test_a_shard_that_is_cut_by_columns_is_read_once(tp2, tmp_path, monkeypatch):
    counts = []
    monkeypatch.setattr(Fetcher, "count", lambda _, nbytes: counts.append(nbytes))
    sf.reshard(tp2, tmp_path, tp=8)
    stored = sum(tensor.nbytes for tensor in WEIGHTS.values())
    assert stored < sum(counts) < 1.1 * stored
    assert_holds_the_weights(tmp_path, 8)


@pytest.mark.parametrize(("tp", "max_memory"), [(6, None), (32, "48MiB")])
def test_uneven_cuts_and_more_files_than_fit_side_by_side(tp2, tmp_path, tp, max_memory):
    sf.reshard(tp2, tmp_path, tp=tp, max_memory=max_memory)
    assert_holds_the_weights(tmp_path, tp)


def _reshard(rank, source, destination):
    sf.reshard(source, destination, tp=8, group=dist.group.WORLD, max_memory=f"{128 >> rank}MiB")


def test_ranks_with_different_budgets_agree_on_the_groups(tp2, tmp_path):
    run_ranks(2, _reshard, tp2, tmp_path)
    assert_holds_the_weights(tmp_path, 8)


def test_one_files_failure_ends_its_group_with_that_error(tp2, tmp_path, monkeypatch):
    write = LocalStore.write

    def full_disk(store, path, chunks, *args):
        if "rank00002" in path:
            raise sf.StorageError("the disk is full")
        write(store, path, chunks, *args)

    monkeypatch.setattr(LocalStore, "write", full_disk)
    with pytest.raises(sf.StorageError, match="the disk is full"):
        sf.reshard(tp2, tmp_path, tp=8)
    assert not list(tmp_path.rglob("*.*"))
    assert not [thread for thread in threading.enumerate() if thread.name == "shardfmt-io"]


@pytest.mark.parametrize("compress", [False, True])
def test_a_file_that_begins_anew_catches_up_with_its_group(tp2, tmp_path, monkeypatch, compress):
    write = LocalStore.write

    def write_after_a_false_start(store, path, chunks, *args):
        if "rank00002" in path:
            assert len(list(itertools.islice(chunks, 3))) == 3
        write(store, path, chunks, *args)

    monkeypatch.setattr(LocalStore, "write", write_after_a_false_start)
    sf.reshard(tp2, tmp_path, tp=8, compress=compress)
    assert_holds_the_weights(tmp_path, 8)
