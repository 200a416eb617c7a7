"""One meeting of all ranks in the key-value store: a message from each, and one verdict for all.

The other ranks append their messages to one key and count themselves, and the last of them wakes rank 0. Rank
0 reads that key and sets the verdict, for which they wait. So rank 0 makes three round trips, however many
ranks there are.

A verdict is set once, by rank 0 or by the first rank that gives up, and stays until every rank has been at a
later meeting. A rank that comes late therefore learns the same outcome as the others.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardfmt.distributed.failures import Failure
from shardfmt.distributed.kv_store import KeyValueStore, read, set_once
from shardfmt.distributed.messages import compress, decode, decompress, encode

PART_BYTES = 4 << 20  # a TCPStore refuses a request with a value of over 8 MiB

_FRAME = struct.Struct("<iI?")  # the sender, the length of the part that follows, and whether it is the last
_WITHDRAWN = -1  # as a sender: somebody has set the verdict without rank 0
_HEARTBEAT = 1 << 24  # arrivals and heartbeats share a counter, and this is above any number of ranks
_MOST_LISTED_RANKS = 64
_KEYS = ("inbox", "count", "full", "calls", "verdict")
_FAREWELL_KEYS = ("left", "all-left")  # only the last meeting of an operation has these


class CallId(NamedTuple):
    """Which call a rank is in."""

    name: str
    collectives: int | None = None
    """How many collectives the rank had started on the group before the call, where that matters."""


class Arrival(NamedTuple):
    """What a rank says of itself when it comes to a meeting."""

    call: CallId
    action: str
    round_number: int
    round_name: str
    failure: Failure | None = None
    listens: bool = True
    """False for a rank that leaves without reading the verdict."""


class MeetingVerdict(NamedTuple):
    """The outcome of a meeting."""

    failure: Failure | None
    round_number: int
    calls: Sequence[CallId] = ()
    """The calls that the ranks were in."""
    absent: Sequence[int] = ()
    listeners: int = 0
    """How many other ranks rank 0 expects to read this."""
    own_replies: Sequence[int] | None = ()
    """The ranks whose reply has a key of its own, or None for all. The rest share the one that follows."""


class Meeting:
    """The keys of one meeting. Each method is one short request, on a connection that the caller provides."""

    def __init__(self, session: str, number: int, size: int) -> None:
        self._prefix = f"shardfmt/{session}/{number}"
        self._size = size
        self.full_key = self._key("full")
        self.verdict_key = self._key("verdict")
        self.all_left_key = self._key("all-left")

    def post(self, store: KeyValueStore, rank: int, arrival: Arrival, message: bytes) -> None:
        """Bring the message of a rank other than 0."""
        data = _join(arrival, message)
        for start in range(0, len(data), PART_BYTES):
            part = data[start : start + PART_BYTES]
            is_last = start + len(part) == len(data)
            store.append(self._key("inbox"), _FRAME.pack(rank, len(part), is_last) + part)
        arrived = store.add(self._key("count"), 1) % _HEARTBEAT
        if arrived == 1:
            self.announce(store, rank, arrival.call)
        if arrived == self._size - 1:
            self.wake_leader(store)

    def announce(self, store: KeyValueStore, rank: int, call: CallId) -> None:
        """Show which call this meeting is for. Rank 0 does, and the first other rank to come."""
        store.append(self._key("calls"), encode((rank, call)) + b"\n")

    def announced_calls(self, store: KeyValueStore) -> list[CallId]:
        lines = read(store, self._key("calls")).splitlines()
        return [decode(line, tuple[int, CallId])[1] for line in lines]

    def has_verdict(self, store: KeyValueStore) -> bool:
        return store.check([self.verdict_key])

    def heartbeat(self, store: KeyValueStore) -> None:
        store.add(self._key("count"), _HEARTBEAT)

    def signs_of_life(self, store: KeyValueStore) -> object:
        """A value that changes whenever a rank arrives, or shows that it is still at work."""
        return store.add(self._key("count"), 0), read(store, self._key("calls"))

    def wake_leader(self, store: KeyValueStore) -> None:
        store.set(self.full_key, b"1")

    def collect(self, store: KeyValueStore) -> dict[int, tuple[Arrival, bytes]] | None:
        """What each rank has posted so far. None if a rank has given up, and so set the verdict."""
        inbox = read(store, self._key("inbox"))
        parts: defaultdict[int, list[bytes]] = defaultdict(list)
        arrivals: dict[bytes, Arrival] = {}  # nearly all are the same, and are decoded once
        posted = {}
        position = 0
        while position < len(inbox):
            rank, length, is_last = _FRAME.unpack_from(inbox, position)
            position += _FRAME.size + length
            if rank == _WITHDRAWN:
                return None
            parts[rank].append(inbox[position - length : position])
            if not is_last:
                continue
            head, message = _split(b"".join(parts.pop(rank)))
            if head not in arrivals:
                arrivals[head] = decode(head, Arrival)
            posted[rank] = (arrivals[head], message)
        return posted

    def decide(
        self, store: KeyValueStore, verdict: MeetingVerdict, replies: Mapping[int, bytes]
    ) -> MeetingVerdict:
        """Set the verdict and the replies. Returns the verdict that holds, which may be an earlier one."""
        shared, own_replies = b"", []
        if replies:
            most_common = Counter(replies.values()).most_common(1)[0][0]
            own_replies = [rank for rank, reply in replies.items() if reply != most_common]
            if len(own_replies) <= _MOST_LISTED_RANKS and len(most_common) <= PART_BYTES:
                shared, verdict = most_common, verdict._replace(own_replies=own_replies)
            else:
                own_replies, verdict = list(replies), verdict._replace(own_replies=None)
        for rank in own_replies:
            data = compress(replies[rank])
            for start in range(0, len(data), PART_BYTES):
                store.append(self._key(f"reply/{rank}"), data[start : start + PART_BYTES])
        head, _ = _split(set_once(store, self.verdict_key, _join(verdict, shared)))
        return decode(head, MeetingVerdict)

    def withdraw(self, store: KeyValueStore, verdict: MeetingVerdict) -> MeetingVerdict:
        """Fail the meeting, unless it has a verdict. Returns the verdict that holds."""
        verdict = self.decide(store, verdict, {})
        if verdict.failure is not None:
            store.append(self._key("inbox"), _FRAME.pack(_WITHDRAWN, 0, True))
        return verdict

    def outcome(self, store: KeyValueStore, rank: int) -> tuple[MeetingVerdict, bytes]:
        """The verdict, which must be set, and the reply to `rank`."""
        head, reply = _split(read(store, self.verdict_key))
        verdict = decode(head, MeetingVerdict)
        if verdict.own_replies is None or rank in verdict.own_replies:
            key = self._key(f"reply/{rank}")
            reply = decompress(read(store, key))
            store.delete_key(key)
        return verdict, reply

    def leave(self, store: KeyValueStore, listeners: int) -> None:
        """Say that this rank has read the last verdict of an operation."""
        if store.add(self._key("left"), 1) == listeners:
            self.release_leader(store)

    def release_leader(self, store: KeyValueStore) -> None:
        store.set(self.all_left_key, b"1")

    def delete(self, store: KeyValueStore, may_be_last: bool) -> None:
        """Remove the meeting's keys, which takes a round trip for each."""
        names = (*_KEYS, *_FAREWELL_KEYS) if may_be_last else _KEYS
        for name in names:
            store.delete_key(self._key(name))

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"


def _join(head: Arrival | MeetingVerdict, body: bytes) -> bytes:
    return compress(encode(head) + b"\n" + body)


def _split(data: bytes) -> tuple[bytes, bytes]:
    head, _, body = decompress(data).partition(b"\n")
    return head, body
