"""A save that succeeds can be loaded, and one that cannot succeed says so before it writes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.format import limits
from shardfmt.storage.local import LocalStore
from tests.ranks import outcome, run_ranks


@pytest.mark.parametrize("elements", [100, 3 << 19])
def test_a_tensor_that_changes_while_it_is_written_still_matches_its_checksums(
    tmp_path, monkeypatch, elements
):
    tensor, write = torch.zeros(elements), LocalStore.write

    def change_around_each_chunk(chunks):
        for chunk in chunks:
            tensor.add_(1)
            yield chunk
            tensor.add_(1)

    monkeypatch.setattr(
        LocalStore,
        "write",
        lambda store, path, chunks, *rest: write(store, path, change_around_each_chunk(chunks), *rest),
    )
    sf.save({"ema": tensor}, tmp_path)
    loaded = {"ema": torch.full((elements,), -1.0)}
    sf.load(loaded, tmp_path)
    assert 0 <= loaded["ema"].min() <= loaded["ema"].max() < tensor.min()


def refused_unwritten(state, path, **options):
    with mock.patch.object(LocalStore, "write") as write:
        error = outcome(sf.save, state, path, **options)
    if dist.is_initialized():
        dist.barrier()  # rank 0 removes the empty folder after it has told the others
    assert isinstance(error, sf.CheckpointError) and not write.called and not path.exists()
    return error


@pytest.mark.parametrize("cause", ["names", "values", "metadata"])
def test_a_manifest_at_the_size_limit_is_saved_and_a_larger_one_refused_at_once(tmp_path, monkeypatch, cause):
    def arguments(count):
        state, options = {"w": torch.ones(3), "text": "é" * (count if cause == "values" else 0)}, {}
        if cause == "names":
            state |= {f"tensor {index}": torch.ones(1) for index in range(count // 50)}
        if cause == "metadata":
            options["metadata"] = {"text": "x" * count}
        return state, options

    state, options = arguments(5000)
    sf.save(state, tmp_path / "measured", **options)
    monkeypatch.setattr(limits, "MAX_MANIFEST_BYTES", (tmp_path / "measured/manifest.json").stat().st_size)
    sf.save(state, tmp_path / "fits", **options)
    state, options = arguments(5100)
    error = refused_unwritten(state, tmp_path / "refused", **options)
    assert isinstance(error, sf.UsageError) and "the manifest would have" in str(error)


def test_no_rank_writes_when_one_breaks_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MANIFEST_BYTES", 5000)
    monkeypatch.setattr("shardfmt.engine.write.data_file.MAX_BLOB_BYTES", 7000)

    def work(rank):
        state = {"w": sf.Shard(torch.ones(2), sf.Mesh(dp=2).layout((4,), sf.Split("dp", 0)))}
        errors = [
            refused_unwritten(state | ({"text": "x" * 6000} if rank else {}), tmp_path / "a"),
            refused_unwritten(state, tmp_path / "b", attachments={"big": bytes(7001)} if rank else {}),
        ]
        with mock.patch.object(limits, "MAX_PIECES", 1):
            errors.append(refused_unwritten(state, tmp_path / "c"))
        sf.save(state, tmp_path / "d")
        return [str(error) for error in errors]

    for manifest, attachment, pieces in run_ranks(2, work):
        assert (
            "the manifest would have" in manifest
            and "big has 7001 bytes" in attachment
            and "pieces" in pieces
        )
