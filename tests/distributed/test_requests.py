"""What a save asks of a real TCPStore, counted on the wire."""

import gc

import pytest
import torch.distributed as dist

from tools.benchmark.store_requests import measure


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "get_group_store"), reason="this torch finds only its own groups' stores"
)
def test_a_repeated_save_takes_fewer_round_trips_than_there_are_ranks():
    gc.collect()  # a forked child would hang if it freed a store that an earlier test hosted
    (cost,) = measure(26, 1).saves
    assert 0 < cost.leader_trips < 26 and 0 < cost.follower_trips < 26
