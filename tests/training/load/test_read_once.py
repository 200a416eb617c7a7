"""Shared reads beside a rank that is slow, stuck, or cannot start gloo."""

import os
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.storage.activity import report_activity
from shardfmt.storage.local import LocalStore
from tests.ranks import outcome, run_ranks

WHOLE = torch.arange(1 << 18, dtype=torch.float32)
TIMEOUT = 2


@pytest.fixture
def load(tmp_path):
    sf.save({"w": WHOLE}, tmp_path)

    def load(timeout=TIMEOUT):
        state = {"w": torch.zeros_like(WHOLE)}
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            sf.load(state, tmp_path, read_once=True, timeout=timeout)
        assert torch.equal(state["w"], WHOLE)
        return " ".join(str(warning.message) for warning in heard)

    return load


def before_the_tensor_is_read(function):
    read_into = LocalStore.read_into

    def hooked(store, path, offset, buffers):
        if sum(map(len, buffers)) == WHOLE.nbytes:
            function()
        return read_into(store, path, offset, buffers)

    return mock.patch.object(LocalStore, "read_into", hooked)


def test_ranks_wait_for_a_reader_that_is_slow_but_steady(load):
    def read_slowly():
        for _ in range(30):
            time.sleep(TIMEOUT / 20)
            report_activity()

    def work(rank):
        with before_the_tensor_is_read(reader := mock.Mock(side_effect=read_slowly)):
            return load(), reader.call_count

    assert run_ranks(2, work) == [("", 1), ("", 0)]


def test_a_reader_that_is_stuck_ends_the_wait_and_the_next_load_works(load):
    def work(rank):
        load(60)
        with before_the_tensor_is_read(dist.barrier):  # rank 0 reads, and stays there until rank 1 has failed
            error = outcome(load, 1)
        if rank == 1:
            dist.barrier()
        dist.barrier()
        return error, load(60)

    for error, heard in run_ranks(2, work):
        assert isinstance(error, sf.CheckpointError) and "no sign of life" in str(error) and heard == ""


@pytest.mark.parametrize("stage", ["interface", "connection"])
def test_each_rank_reads_for_itself_if_one_cannot_start_gloo(load, stage):
    def work(rank):
        if rank == 1 and stage == "interface":
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        if rank == 1 and stage == "connection":
            dist.PrefixStore.__init__ = mock.Mock(side_effect=RuntimeError("no route"))
        return load(60 if stage == "interface" else 3)

    assert all("each reads for itself" in heard for heard in run_ranks(2, work))
