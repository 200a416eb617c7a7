"""A gloo group of our own, in which a rank waits for as long as any rank gives signs of life.

gloo's own timeout would end a wait for a rank that is slow but steady. So its operations get none to speak
of, run on a thread, and are cut off when the team finds that nobody is at work any more.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardfmt import torch_compat
from shardfmt.distributed.kv_store import on_thread
from shardfmt.distributed.messages import Round
from shardfmt.distributed.team import Team
from shardfmt.engine.tensors import memory_of
from shardfmt.errors import RankError, warn

_c10d: Any = dist  # its classes for backends have no types
_NO_TIMEOUT = timedelta(days=7)
_CONNECT_SECONDS = 120.0
_DATA_TAG, _UNUSED_TAG = 0, 1


class _Attempt(NamedTuple):
    problem: str | None
    word: str = ""
    """In the reply: what makes the group's keys unique."""


_START = Round("start gloo", _Attempt, _Attempt)


class GlooGroup:
    """Some of a team's ranks, connected to each other. Its methods raise `RankError` if one has gone."""

    def __init__(self, team: Team, backend: Any) -> None:
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self.closed = False
        self._team, self._backend = team, backend

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        """For each of `numbers`, the largest that any rank has in its place."""
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        options = _c10d.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp.MAX, _NO_TIMEOUT
        self._run(lambda: [self._backend.allreduce([tensor], options)])
        return tensor.tolist()

    def all_gather(self, data: bytes, most_bytes: int) -> list[bytes]:
        """Every rank's `data`, of which none is longer than `most_bytes`."""
        own = torch.zeros(8 + most_bytes, dtype=torch.uint8, device="cpu")
        memory_of(own)[: 8 + len(data)] = len(data).to_bytes(8, "little") + data
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
        options.timeout = _NO_TIMEOUT
        self._run(lambda: [self._backend.allgather([gathered], [own], options)])
        frames = [memory_of(tensor) for tensor in gathered]
        return [bytes(frame[8 : 8 + int.from_bytes(frame[:8], "little")]) for frame in frames]

    def transfer(
        self, sends: Sequence[tuple[int, torch.Tensor]], receives: Sequence[tuple[int, torch.Tensor]]
    ) -> None:
        """Send tensors to ranks and receive others. Each pair of ranks lists its own in the same order."""

        def start() -> list[Any]:
            works = [self._backend.recv([tensor], rank, _DATA_TAG) for rank, tensor in receives]
            return works + [self._backend.send([tensor], rank, _DATA_TAG) for rank, tensor in sends]

        self._run(start)

    def close(self) -> None:
        """Break the connections, which ends what this rank and its peers are waiting for."""
        if not self.closed and self.size > 1:
            # gloo has no call for this, but closes every connection when a wait times out.
            nothing = torch.empty(1, dtype=torch.uint8, device="cpu")
            for peer in set(range(self.size)) - {self.rank}:
                with suppress(RuntimeError):
                    self._backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self.closed = True

    def _run(self, start: Callable[[], list[Any]]) -> None:
        def start_and_wait() -> None:
            for work in start():
                work.wait(_NO_TIMEOUT)

        running = on_thread(start_and_wait)
        try:
            if not self._team.wait_while_alive(lambda seconds: bool(wait([running], seconds).done)):
                raise RankError(
                    f"the ranks of a shared read gave no sign of life for {self._team.timeout:g} s"
                )
            running.result()
        except BaseException as error:
            self.close()
            wait([running], self._team.timeout)
            if isinstance(error, RuntimeError):
                raise RankError(f"a rank that this one shares reads with has gone: {error}") from error
            raise


def connect_in_groups(team: Team, most_ranks: int) -> GlooGroup | None:
    """Connect each run of `most_ranks` ranks. Every rank calls it, and all get None if any cannot connect."""
    index, rank = divmod(team.rank, most_ranks)
    size = min(most_ranks, team.size - index * most_ranks)
    # Well within the timeout, since a rank that has failed at once waits for the others in a round.
    seconds = min(team.timeout / 3, _CONNECT_SECONDS)

    def attempt(start: Callable[[], Any]) -> tuple[Any, _Attempt]:
        starting, backend, problem = on_thread(start), None, None
        try:
            backend = starting.result(1.5 * seconds)
        except (RuntimeError, TimeoutError) as error:
            problem = f"rank {team.rank}: " + (str(error).partition("\n")[0] or "gloo did not start in time")
        return backend, team.agree(_START, _Attempt(problem), _first_problem)

    def connect() -> Any:
        store = _c10d.PrefixStore(f"shardfmt/gloo/{agreed.word}/{index}", team.connect_to_store())
        timeout = timedelta(seconds=seconds) if torch_compat.gloo_obeys_timeouts_of_calls() else _NO_TIMEOUT
        return _c10d.ProcessGroupGloo(store, rank, size, timeout)

    # A rank with no usable network interface finds out alone, before the others start to wait for it.
    _, agreed = attempt(lambda: _c10d.ProcessGroupGloo(_c10d.HashStore(), 0, 1, timedelta(seconds=seconds)))
    if agreed.problem is None:
        backend, agreed = attempt(connect)
    if agreed.problem is not None:
        warn(f"the ranks cannot reach each other over gloo, so each reads for itself: {agreed.problem}")
        return None
    return GlooGroup(team, backend)


def _first_problem(attempts: list[_Attempt]) -> _Attempt:
    problems = [attempt.problem for attempt in attempts if attempt.problem is not None]
    return _Attempt(problems[0] if problems else None, os.urandom(8).hex())
