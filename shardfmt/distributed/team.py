"""The ranks of one operation, which succeed or fail together.

Ranks meet in the job's key-value store, never in a collective, so a background thread can do it, every wait
has a deadline, and an absent rank can be named. In each round every rank sends rank 0 a message or its
failure, and rank 0 answers each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import NoneType, TracebackType

from shardfmt.distributed.channel import Channel
from shardfmt.distributed.kv_store import KeyValueStore, StoreClient
from shardfmt.distributed.messages import MessageT, ReplyT, Round, decode, encode
from shardfmt.distributed.rounds import Call, Rounds
from shardfmt.errors import CheckpointError, UsageError
from shardfmt.storage.activity import on_activity

DEFAULT_TIMEOUT = 600.0


class RankContext:
    """This process's place among the ranks of a group, or by default a process that works alone.

    Operations that may overlap in time need a context each, with different names as `channel`.
    `count_collectives` says how many collectives this rank has started on the group, if that is known.
    """

    def __init__(
        self,
        store: KeyValueStore | StoreClient | None = None,
        rank: int = 0,
        size: int = 1,
        channel: str = "main",
        count_collectives: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.rank, self.size, self.count_collectives = rank, size, count_collectives
        self.channel: Channel | None = None
        if store is not None and size > 1:
            client = store if isinstance(store, StoreClient) else StoreClient(store, size)
            self.channel = Channel(client, channel, rank, size)


class Team:
    """A context manager for one operation. If its block raises on any rank, it raises on all.

    An error that is a fact about the checkpoint or the state, such as damage, has the same class on every
    rank. For any other, the ranks that did not cause it get a `RankError`. A round fails when no rank has
    given a sign of life for `timeout` seconds. Each storage call in the block is such a sign.
    """

    def __init__(
        self, context: RankContext, action: str, timeout: float = DEFAULT_TIMEOUT, call: Call | None = None
    ) -> None:
        if not timeout > 0:
            raise UsageError(f"timeout is a positive number of seconds, not {timeout!r}")
        self.context, self.rank, self.size, self.timeout = context, context.rank, context.size, timeout
        self.call = call or Call(action)
        self._action = action
        self._rounds: Rounds | None = None
        if context.channel is not None:
            # A background thread cannot know what the count was when the trainer made the call.
            is_blocking = self.call.has_successor is None
            collectives = context.count_collectives() if self.call.repeats and is_blocking else None
            self._rounds = Rounds(context.channel, action, self.call, collectives, timeout)
        self._exit_stack = ExitStack()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def exchange(
        self,
        round: Round[MessageT, ReplyT],
        message: MessageT,
        answer: Callable[[list[MessageT]], Sequence[ReplyT]],
    ) -> ReplyT:
        """Send `message`. On rank 0, `answer` turns all ranks' messages into one reply for each."""

        def answer_encoded(messages: list[bytes]) -> list[bytes]:
            replies = answer([decode(data, round.message) for data in messages])
            distinct = {id(reply): reply for reply in replies}
            encoded = {key: encode(reply) for key, reply in distinct.items()}
            return [encoded[id(reply)] for reply in replies]

        if self._rounds is None:
            reply = answer_encoded([encode(message)])[0]
        else:
            reply = self._rounds.play(round.name, encode(message), answer_encoded)
        return decode(reply, round.reply)

    def agree(
        self, round: Round[MessageT, ReplyT], message: MessageT, decide: Callable[[list[MessageT]], ReplyT]
    ) -> ReplyT:
        """Like `exchange`, with the same reply for all."""
        return self.exchange(round, message, lambda messages: [decide(messages)] * len(messages))

    def from_leader(self, kind: type[ReplyT], function: Callable[[], ReplyT]) -> ReplyT:
        """Run `function` on rank 0 once every rank is here, and give its result to all."""
        return self.agree(Round("from_leader", NoneType, kind), None, lambda _: function())

    def on_leader(self, function: Callable[[], object]) -> None:
        """Run `function` on rank 0 once every rank is here. All wait until it has returned."""

        def run(_: list[None]) -> None:
            function()

        self.agree(Round("on_leader", NoneType, NoneType), None, run)

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self.on_leader(lambda: None)

    def total(self, number: int) -> int:
        """The sum of all ranks' numbers."""
        return self.agree(Round("total", int, int), number, sum)

    def heartbeat(self) -> None:
        """Show that work is going on, which moves every rank's deadline. Any thread may call it, often."""
        if self._rounds is not None:
            self._rounds.heartbeat()

    def wait_while_alive(self, is_done: Callable[[float], bool]) -> bool:
        """Wait for something that other ranks do between two rounds. Returns False if they fall silent.

        `is_done` waits for up to the seconds that it is given, and says whether the wait is over.
        """
        if self._rounds is None:
            return is_done(self.timeout)
        return self._rounds.wait_while_alive(is_done)

    def connect_to_store(self) -> KeyValueStore:
        """A connection to the group's key-value store, for unique keys. Its requests have no deadline."""
        if self.context.channel is None:
            raise RuntimeError("a process that works alone has no key-value store")
        return self.context.channel.client.connect()

    def __enter__(self) -> Team:
        channel = self.context.channel
        if channel is not None:
            if not channel.in_use.acquire(blocking=False):
                raise UsageError(
                    f"cannot {self._action} while another call of this kind runs on the same process group; "
                    'from a callback or a second thread, pass group="self" or a group of its own'
                )
            self._exit_stack.callback(channel.in_use.release)
            self._exit_stack.enter_context(on_activity(self.heartbeat))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._exit_stack:
            try:
                if self._rounds is not None:
                    self._rounds.end(error)
            except CheckpointError:
                if error is None or isinstance(error, Exception):
                    raise
        if isinstance(error, Exception) and not isinstance(error, CheckpointError):
            raise CheckpointError(f"{self._action} failed: {type(error).__name__}: {error}") from error
