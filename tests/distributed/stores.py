"""Ranks as threads of the test's process, around a real TCPStore on loopback."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from shardfmt.distributed.team import RankContext


def host_on(port, descriptor, libuv=True):
    """A store's host on a socket that listens already. In older torch, libuv cannot take one."""
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        master_listen_fd=descriptor,
        use_libuv=libuv and torch.__version__ >= "2.9",
    )


def new_host(libuv=True):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.detach()
    return host_on(port, descriptor, libuv)


def contexts_on(store, size):
    return [RankContext(store, rank, size) for rank in range(size)]


def play(contexts, work):
    """What `work(context)` returns or raises for each context, all run side by side."""
    with ThreadPoolExecutor(len(contexts)) as pool:
        futures = [pool.submit(work, context) for context in contexts]
    return [future.exception() or future.result() for future in futures]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
