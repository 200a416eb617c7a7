"""Teams on a real TCPStore, which may outlive the ranks, die with rank 0, or freeze."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch.distributed as dist

import shardfmt as sf
from shardfmt.distributed import meeting
from shardfmt.distributed.messages import Round
from shardfmt.distributed.team import RankContext, Team
from tests.distributed.stores import contexts_on, host_on, new_host, play, wait_until
from tests.ranks import outcome


class Inner(NamedTuple):
    name: str
    data: bytes


@dataclass
class Outer:
    items: dict[int, tuple[Inner, ...]]
    number: float | None


ECHO = Round("echo", Outer, Outer)
WORDS = Round("words", str, list[str])


@pytest.mark.parametrize("size", [1, 3])
def test_one_process_gets_decoded_copies_as_several_do(size):
    def work(context):
        message = Outer({context.rank: (Inner("not utf-8: \udc80", b"\xff\n"),)}, float("inf"))
        with Team(context, "test") as team:
            reply = team.exchange(ECHO, message, lambda messages: messages[::-1])
            mistyped = Outer({0: ("text",)}, None)
            return reply, message, outcome(team.exchange, ECHO, mistyped, list)

    results = play(contexts_on(new_host(), size), work)
    for (reply, _, error), (_, message, _) in zip(results, results[::-1], strict=True):
        assert reply == message and reply is not message
        assert "Expected `array`, got `str`" in str(error)


def test_many_ranks_get_replies_of_their_own_in_parts(monkeypatch):
    monkeypatch.setattr(meeting, "PART_BYTES", 7)

    def work(context):
        with Team(context, "test") as team:
            own = team.exchange(WORDS, f"word {context.rank}", lambda words: [[word] * 9 for word in words])
            return own, team.total(context.rank), team.from_leader(int, lambda: context.rank)

    results = play(contexts_on(dist.HashStore(), 70), work)
    assert results == [([f"word {rank}"] * 9, sum(range(70)), 0) for rank in range(70)]


def test_a_message_may_be_larger_than_the_stores_limit():
    big = os.urandom(9 << 20)

    def work(context):
        with Team(context, "test") as team:
            return team.agree(Round("big", bytes, bytes), big * context.rank, max) == big

    assert play(contexts_on(new_host(), 2), work) == [True, True]


@pytest.mark.parametrize("libuv", [True, False])
def test_ranks_in_different_rounds_are_told_so_and_go_on(libuv):
    def work(context):
        def call():
            with Team(context, "test") as team:
                return team.total(1) if context.rank else team.barrier()

        error = outcome(call)
        with Team(context, "test") as team:
            return "rank 1: out of step" in str(error), team.total(1)

    assert play(contexts_on(new_host(libuv), 2), work) == [(True, 2)] * 2


def test_a_call_from_within_a_call_is_refused():
    def work(context):
        with Team(context, "save"):
            return outcome(Team(context, "save").__enter__)

    assert all(isinstance(error, sf.UsageError) for error in play(contexts_on(new_host(), 2), work))


def test_what_a_killed_job_left_in_the_store_does_not_reach_its_restart():
    host = new_host()

    def say(word, timeout=60):
        def work(context):
            with Team(context, "save", timeout) as team:
                return team.agree(WORDS, word, list)

        return work

    # The old job leaves verdicts of success and failure, an unanswered message, and a rank in the lobby.
    old = contexts_on(host, 3)
    assert play(old, say("old")) == [["old"] * 3] * 3
    assert all(isinstance(error, sf.RankError) for error in play(old[::2], say("stale", 0.1)))
    assert isinstance(outcome(say("stale", 0.1), RankContext(host, 1, 3)), sf.RankError)
    assert play(contexts_on(host, 3), say("new")) == [["new"] * 3] * 3


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="this torch begins on the trainer's connection")
def test_a_connection_that_the_trainer_blocks_does_not_hold_up_a_team():
    host = new_host()
    trainer = threading.Thread(target=host.wait, args=(["done"],))
    side = dist.TCPStore("127.0.0.1", host.port)
    contexts = [RankContext(host, 0, 2), RankContext(side, 1, 2)]
    trainer.start()

    def work(context):
        with Team(context, "save", 60) as team:
            return team.total(1)

    try:
        assert play(contexts, work) == [2, 2]
    finally:
        side.set("done", "")
        trainer.join()


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_reaches_a_rank_that_waits_and_the_others_hear_of_it(interrupted):
    contexts = contexts_on(new_host(), 2)

    def add_up(context):
        with Team(context, "test", 60) as team:
            return team.total(1)

    def press_once_it_waits(number):
        channel = contexts[interrupted].channel
        wait_until(lambda: channel.client.request(channel.meeting(number).announced_calls, 60))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    play(contexts, add_up)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), Team(contexts[interrupted], "test", 60) as team:
            threading.Thread(target=press_once_it_waits, args=(2,)).start()
            team.total(1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert f"rank {interrupted}: KeyboardInterrupt" in str(outcome(add_up, contexts[1 - interrupted]))
    assert play(contexts, add_up) == [2, 2]


def _host_until_killed(port, descriptor):
    host = host_on(port, descriptor)
    host.get("never")


def test_a_frozen_host_ends_each_wait_and_the_next_call_works_once_it_thaws():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        host = multiprocessing.get_context("fork").Process(
            target=_host_until_killed, args=(port, listener.fileno())
        )
        host.start()

    def add_up(timeout):
        def work(context):
            with Team(context, "save", timeout) as team:
                return team.total(1)

        return work

    try:
        store = dist.TCPStore("127.0.0.1", port)
        contexts = contexts_on(store, 2)
        assert play(contexts, add_up(60)) == [2, 2]
        os.kill(host.pid, signal.SIGSTOP)
        os.waitpid(host.pid, os.WUNTRACED)
        # The last of these has yet to connect.
        for error in play([*contexts, RankContext(store, 1, 2, "other")], add_up(0.1)):
            assert isinstance(error, sf.RankError) and "save lost the job's key-value store" in str(error)
        os.kill(host.pid, signal.SIGCONT)
        assert play(contexts, add_up(60)) == [2, 2]
        del store, contexts
    finally:
        host.kill()
        host.join()


PROGRAM = """
import os, sys, time, torch, torch.distributed as dist, shardfmt as sf
path, ending, rank, port, descriptor = *sys.argv[1:3], *map(int, sys.argv[3:])
host = dict(is_master=True, master_listen_fd=descriptor, use_libuv=torch.__version__ >= "2.9")
store = dist.TCPStore("127.0.0.1", port, **({} if rank else host))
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
