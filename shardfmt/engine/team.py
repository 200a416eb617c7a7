"""The ranks of one operation, which succeed or fail together.

Ranks meet in the job's key-value store, never in a collective, so a background thread can do it, every wait
has a deadline, and an absent rank can be named. In each round every rank sends rank 0 a message or its
failure, and rank 0 answers each.

Rank 0 opens each operation under a fresh random id. So no message of an earlier operation, or of an earlier
life of a restarted job, is ever taken for a current one, and a rank that missed one is in step for the next.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import NamedTuple

from shardfmt import errors
from shardfmt.engine.board import KeyValueStore, pack, peek, post, take
from shardfmt.errors import CheckpointError, RankError, StorageError, UsageError, name_ranks
from shardfmt.format.strict_json import Json

DEFAULT_TIMEOUT = 600.0

_BATCH = 256  # ranks that rank 0 asks after in one request
_FAREWELL_SECONDS = 5.0
_NONE = "-"
_LOCAL_KINDS = {kind.__name__ for kind in (CheckpointError, RankError, StorageError)}


class Seat(NamedTuple):
    """This process's place among the ranks. Operations that may overlap need a `channel` each."""

    board: KeyValueStore | None = None
    rank: int = 0
    size: int = 1
    channel: str = "main"


class Team:
    """A context manager for one operation. If its block raises on any rank, it raises on all.

    An error that is a fact about the checkpoint or the state, such as damage, has the same class on every
    rank. For any other, the ranks that did not cause it get a `RankError`.
    """

    def __init__(self, seat: Seat, action: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not timeout > 0:
            raise UsageError(f"timeout is a positive number of seconds, not {timeout!r}")
        self.seat, self.rank, self.size, self.timeout = seat, seat.rank, seat.size, timeout
        self._action = action
        self._door = f"shardfmt/{seat.channel}/open"
        self._id = _NONE
        self._round = 0
        self._over = False
        self._beaten = time.monotonic()
        self._listeners = 0

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def exchange(self, message: Json, answer: Callable[[list[Json]], Sequence[Json]]) -> Json:
        """Send `message`. On rank 0, `answer` turns all ranks' messages into one reply for each."""
        if self.seat.board is None:
            return answer([message])[0]
        return self._play({"action": self._action, "body": message}, answer, None)

    def agree(self, message: Json, decide: Callable[[list[Json]], Json]) -> Json:
        """Like `exchange`, with the same reply for all."""
        return self.exchange(message, lambda messages: [decide(messages)] * len(messages))

    def beat(self) -> None:
        """Show that work is going on, which moves every rank's deadline."""
        now = time.monotonic()
        if self.seat.board is not None and self._id != _NONE and now - self._beaten >= self._pulse:
            self._beaten = now
            with self._connection() as board:
                board.set(self._key("beat"), os.urandom(4).hex().encode())

    def __enter__(self) -> Team:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if self.seat.board is not None and not self._over:
                message = {"action": self._action, "body": None} if error is None else _describe(error)
                self._play(message, lambda bodies: bodies, error, last=True)
        except CheckpointError:
            if error is None or isinstance(error, Exception):
                raise
        if isinstance(error, Exception) and not isinstance(error, CheckpointError):
            raise CheckpointError(f"{self._action} failed: {type(error).__name__}: {error}") from error

    @property
    def _pulse(self) -> float:
        return min(self.timeout / 8, 1.0)

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, ("shardfmt", self._id, *parts)))

    @contextmanager
    def _connection(self) -> Iterator[KeyValueStore]:
        try:
            if self.seat.board is None:
                raise RuntimeError("there is none")
            yield self.seat.board
        except RuntimeError as error:  # torch's errors for a store whose host has gone
            cause = str(error).partition("\n")[0]
            raise RankError(
                f"{self._action} lost the job's key-value store; has its host, often rank 0, died? ({cause})"
            ) from error

    def _play(
        self,
        message: Json,
        answer: Callable[[list[Json]], Sequence[Json]],
        error: BaseException | None,
        last: bool = False,
    ) -> Json:
        """One round. Unless it succeeds, it ends the operation."""
        self._over = True
        message["last"] = last
        hurried = error is not None and not isinstance(error, Exception)  # Ctrl-C or an exit waits for nobody
        if self.leads:
            reply, error = self._lead(message, answer, error, hurried)
        else:
            reply = self._follow(message, hurried)
        self._round += 1
        if last or "error" in reply:
            self._part()
        if "error" in reply:
            raise _verdict(reply, error)
        self._over = last
        return reply["body"]

    def _lead(
        self,
        own: Json,
        answer: Callable[[list[Json]], Sequence[Json]],
        error: BaseException | None,
        hurried: bool,
    ) -> tuple[Json, BaseException | None]:
        with self._connection() as board:
            if self._round == 0:
                self._id = os.urandom(8).hex()
                board.set(self._door, self._id.encode())
            messages = {0: own} if hurried else {0: own, **self._collect(board)}
            if self._round == 0:
                board.set(self._door, _NONE.encode())
        self._listeners = len(messages) - 1
        failure = self._judge(messages, hurried)
        replies = [failure] * self.size
        if failure is None:
            try:
                replies = [{"body": body} for body in answer([messages[r]["body"] for r in range(self.size)])]
            except BaseException as raised:
                error, replies = (
                    raised,
                    [_summary(self._action, {0: _describe(raised)}, blame=False)] * self.size,
                )
        with self._connection() as board:
            for rank in range(1, self.size):
                post(board, self._key(self._round, "to", rank), pack(replies[rank]))
                self.beat()
        return replies[0], error

    def _collect(self, board: KeyValueStore) -> dict[int, Json]:
        """The other ranks' messages: all of them, or those that came before the deadline."""
        messages: dict[int, Json] = {}

        def fetch(ranks: Sequence[int]) -> bool:
            keys = [self._key(self._round, "from", rank) for rank in ranks]
            if ready := board.check(keys):
                messages.update(zip(ranks, take(board, keys), strict=True))
                self.beat()
            return ready

        for first in range(1, self.size, _BATCH):
            batch = range(first, min(first + _BATCH, self.size))
            if not any(fetch(batch) for _ in self._polls(board, self.timeout)):
                for rank in range(first, self.size):
                    fetch([rank])
                break
        return messages

    def _judge(self, messages: dict[int, Json], hurried: bool) -> Json:
        """The reply that ends the operation, if this round does."""
        failures = {rank: message for rank, message in messages.items() if "error" in message}
        silent = {"error": RankError.__name__, "text": self._silence()}
        if not hurried:
            failures.update({rank: silent for rank in range(self.size) if rank not in messages})
        for rank, message in messages.items() if not failures else ():
            if (message["action"], message["last"]) != (self._action, messages[0]["last"]):
                failures[rank] = {"error": RankError.__name__, "text": f"out of step, in {message['action']}"}
        return _summary(self._action, failures, blame=True) if failures else None

    def _silence(self) -> str:
        return f"no sign of life for {self.timeout:g} s; dead, stuck, or never called {self._action}"

    def _follow(self, message: Json, hurried: bool) -> Json:
        data = pack(message)
        with self._connection() as board:
            if self._round > 0:
                post(board, self._key(self._round, "from", self.rank), data)
            # Rank 0 knows who is absent, so give its verdict time to arrive.
            for _ in self._polls(board, 0 if hurried else self.timeout + 2 * self._pulse + 1):
                opened = peek(board, self._door) if self._round == 0 else _NONE
                mine = [self._key(self._round, "to", self.rank)]
                if self._id != _NONE and board.check(mine):
                    return take(board, mine)[0]
                if opened not in (_NONE, self._id):
                    self._id = opened
                    post(board, self._key(0, "from", self.rank), data)
        return _summary(self._action, {0: {"error": RankError.__name__, "text": self._silence()}}, blame=True)

    def _polls(self, board: KeyValueStore, patience: float) -> Iterator[None]:
        """Yield at growing intervals, until no rank has shown progress for `patience` seconds."""
        started = checked = alive = time.monotonic()
        seen = (self._id, _NONE)
        longest = min(0.002 * self.size, 0.5, self._pulse)  # the store's host serves every rank's polls
        while True:
            yield
            now = time.monotonic()
            if self._id != _NONE and now - checked >= self._pulse:
                checked, sign = now, (self._id, peek(board, self._key("beat")))
                if sign != seen:
                    seen, alive = sign, now
            if now - alive >= patience:
                return
            time.sleep(min((now - started) / 32 + 1e-5 * self.size, longest))

    def _part(self) -> None:
        """Rank 0 may host the store and exit next, so it stays until the others have their last reply."""
        with suppress(RankError), self._connection() as board:
            if not self.leads:
                if self._id != _NONE:
                    board.add(self._key("left"), 1)
                return
            for _ in self._polls(board, min(self.timeout, _FAREWELL_SECONDS)):
                if board.add(self._key("left"), 0) >= self._listeners:
                    break
            board.delete_key(self._key("left"))
            board.delete_key(self._key("beat"))


def _describe(error: BaseException) -> Json:
    if isinstance(error, CheckpointError) and hasattr(errors, type(error).__name__):
        return {"error": type(error).__name__, "text": str(error)}
    return {"error": CheckpointError.__name__, "text": f"{type(error).__name__}: {error}"}


def _summary(action: str, failures: dict[int, Json], blame: bool) -> Json:
    kinds = {failure["error"] for failure in failures.values()}
    kind = kinds.pop() if len(kinds) == 1 and not kinds & _LOCAL_KINDS else RankError.__name__
    by_text: dict[str, list[int]] = {}
    for rank, failure in sorted(failures.items()):
        by_text.setdefault(failure["text"], []).append(rank)
    lines = [f"{name_ranks(ranks)}: {text}" for text, ranks in list(by_text.items())[:8]]
    if not blame and kind != RankError.__name__:
        return {"error": kind, "text": failures[0]["text"]}
    return {"error": kind, "text": f"{action} failed on " + "\nand on ".join(lines)}


def _verdict(reply: Json, own: BaseException | None) -> BaseException:
    """What this rank raises, given the team's verdict and its own failure if it had one."""
    if own is not None and not isinstance(own, Exception):
        return own
    kind = getattr(errors, reply["error"])
    if own is not None and kind is RankError and _describe(own)["error"] in _LOCAL_KINDS:
        kind = type(own) if type(own) is StorageError else CheckpointError
    error: BaseException = kind(reply["text"])
    error.__cause__ = own
    return error
