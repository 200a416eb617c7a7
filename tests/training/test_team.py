"""Ranks that meet in a real TCPStore, which may outlive them or die with rank 0."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import shardfmt as sf
from shardfmt.engine.team import Seat, Team


def test_what_a_killed_job_left_in_the_store_does_not_reach_its_restart():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.detach()
    host = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=descriptor)
    host.set("shardfmt/main/open", "dead")  # rank 0 was killed while it waited for rank 1
    host.set("shardfmt/dead/0/from/2", b'j{"action":"save","body":"stale","last":false}')

    def play(rank):
        with Team(Seat(host.clone(), rank, 3), "save", 60) as team:
            return team.agree(rank, list)

    with ThreadPoolExecutor() as pool:
        followers = [pool.submit(play, rank) for rank in (1, 2)]
        while not host.check(["shardfmt/dead/0/from/1"]):
            assert not followers[0].done()
            time.sleep(0.01)
        assert [play(0), *(follower.result() for follower in followers)] == [[0, 1, 2]] * 3


PROGRAM = """
import os, sys, time, torch, torch.distributed as dist, shardfmt as sf
path, ending, rank, port, descriptor = *sys.argv[1:3], *map(int, sys.argv[3:])
store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, master_listen_fd=None if rank else descriptor)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
del store
dist.barrier()
state = {"w": sf.Shard(torch.tensor([rank]), sf.Mesh(dp=2).layout((2,), sf.Split("dp", 0)))}
def progress(_):
    time.sleep(0.3)
    if ending == "dies" and rank == 0:
        os._exit(1)
sf.async_save(state, path, progress=progress)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("ending", ["returns", "dies"])
def test_rank_0_hosts_the_store_and_ends_during_a_save(tmp_path, ending):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        place = [str(listener.getsockname()[1]), str(listener.fileno())]
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", PROGRAM, tmp_path, ending, str(rank), *place],
                pass_fds=[] if rank else [listener.fileno()],
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(2)
        ]
    try:
        errors = [rank.communicate(timeout=100)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if ending == "returns":
        assert not any("shardfmt" in text for text in errors)
        assert sf.open(tmp_path).read("w").tolist() == [0, 1]
    else:
        assert "a checkpoint was NOT saved: save lost the job's key-value store" in errors[1]
        assert "manifest.json" not in os.listdir(tmp_path)
