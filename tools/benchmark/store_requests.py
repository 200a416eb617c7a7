"""What a repeated manager save and `should_save` ask of a real TCPStore.

Each rank is a thread with a process group, a manager and a connection of its own, and uses only the public
interface. Rank 0 and rank 1 reach the store through relays that count their round trips on the wire. The
store has a process to itself, whose CPU time is the cost of serving all ranks.

Run it alone as `python -m tools.benchmark.store_requests RANKS`.
"""

import multiprocessing
import resource
import selectors
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
import torch.distributed as dist

import shardfmt as sf
from tools.benchmark.measure import Case, Sample

HOST = "127.0.0.1"
IDLE_STEPS = 100
_WARM_SAVES = 2  # the first makes the plan, and the second is the first to prune


class Cost(NamedTuple):
    leader_trips: int
    follower_trips: int
    host_seconds: float


class Costs(NamedTuple):
    saves: list[Cost]
    idle_steps: Cost
    """Of `IDLE_STEPS` calls of `should_save` with a clock that is not due."""


class _Relay:
    """Passes connections on to a port. A round trip is an answer that follows a request."""

    def __init__(self, port: int) -> None:
        self.trips = 0
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port: int) -> None:
        while True:
            client, server = self._listener.accept()[0], socket.create_connection((HOST, port))
            threading.Thread(target=self._pass_on, args=(client, server), daemon=True).start()

    def _pass_on(self, client: socket.socket, server: socket.socket) -> None:
        asked = False
        with client, server, selectors.DefaultSelector() as selector, suppress(OSError):
            for end, other in ((client, server), (server, client)):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(end, selectors.EVENT_READ, (end, other))
            while True:
                source, target = selector.select()[0][0].data
                data = source.recv(1 << 20)
                if not data:
                    return
                self.trips += asked and source is server
                asked = source is client
                target.sendall(data)


def _host(listener: socket.socket, pipe: Connection) -> None:
    port = listener.getsockname()[1]
    libuv = torch.__version__ >= "2.9"  # in older releases it cannot take a socket
    store = dist.TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach(), use_libuv=libuv)
    while store and pipe.recv():
        pipe.send(time.process_time())


def _measure(ranks: int, repeats: int, port: int, pipe: Connection, root: str) -> Costs:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    relays = [_Relay(port), _Relay(port)]
    stores = [dist.TCPStore(HOST, relay.port) for relay in relays] + [dist.TCPStore(HOST, port)]
    mesh = sf.Mesh(dp=ranks)
    managers = []
    for rank in range(ranks):
        group = dist.ProcessGroup(dist.PrefixStore("job", stores[min(rank, 2)]), rank, ranks)
        managers.append(sf.CheckpointManager(root, keep_last=1, save_every_minutes=600, group=group))

    def totals() -> Cost:
        pipe.send(True)
        return Cost(relays[0].trips, relays[1].trips, pipe.recv())

    def cost_of(work: Callable[[int], object]) -> Cost:
        before = totals()
        with ThreadPoolExecutor(ranks) as pool:
            list(pool.map(work, range(ranks)))
        return Cost(*(end - start for start, end in zip(before, totals(), strict=True)))

    def save(step: int) -> Cost:
        def work(rank: int) -> None:
            shard = sf.Shard(torch.full((4,), step), mesh.layout((4 * ranks,), sf.Split("dp", 0), rank=rank))
            managers[rank].save(step, {"weights": shard, "step": step})

        return cost_of(work)

    saves = [save(step) for step in range(_WARM_SAVES + repeats)]
    if sf.open(root).read("weights").tolist() != [len(saves) - 1] * 4 * ranks:
        raise RuntimeError("the last save does not hold what the ranks gave")
    cost_of(lambda rank: managers[rank].should_save(0))
    time.sleep(1)  # each rank's listening thread connects
    idle = cost_of(lambda rank: [managers[rank].should_save(step + 1) for step in range(IDLE_STEPS)])
    cost_of(lambda rank: managers[rank].close())
    return Costs(saves[_WARM_SAVES:], idle)


def measure(ranks: int, repeats: int) -> Costs:
    """The costs of `repeats` saves on `ranks` ranks, which run in a child process."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    with socket.create_server((HOST, 0), backlog=ranks + 8) as listener:
        port = listener.getsockname()[1]
        host = fork.Process(target=_host, args=(listener, theirs))
        host.start()
    try:
        with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, fork) as child:
            return child.submit(_measure, ranks, repeats, port, ours, root).result()
    finally:
        host.kill()
        host.join()


def coordination(ranks: int, repeats: int) -> Case:
    costs = measure(ranks, repeats)
    leader = max(cost.leader_trips for cost in costs.saves)
    follower = max(cost.follower_trips for cost in costs.saves)
    note = (
        f"the store's CPU time; {leader} round trips of rank 0 ({10 * leader / ranks:.2f} for each 10 ranks) "
        f"and {follower} of another rank; "
        f"{costs.idle_steps.follower_trips} in {IDLE_STEPS} calls of should_save"
    )
    samples = {"repeated manager save": [Sample(cost.host_seconds) for cost in costs.saves]}
    return Case(f"A real TCPStore, {ranks:,} clients", samples, note)


if __name__ == "__main__":
    case = coordination(int(sys.argv[1]), 3)
    print(f"{case.title}: {case.median('repeated manager save'):.3f} s, {case.note}")
