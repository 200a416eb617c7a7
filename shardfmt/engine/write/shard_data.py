"""How a save gets at one rank's tensors, wherever they lie. A tensor goes by its index in the local plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec

from shardfmt.layout import Layout
from shardfmt.storage import Buffer

if TYPE_CHECKING:
    from shardfmt.engine.write.global_plan import Assignment


class ShardPart(msgspec.Struct, gc=False):
    """This rank's shard of a tensor, or a part of that."""

    tensor: int
    layout: Layout


class PieceBytes(msgspec.Struct):
    """The way to the bytes of one piece."""

    chunks: Callable[[], Iterable[Buffer]]
    """Gives the bytes. Each chunk need only be valid until the next."""
    live: bool
    """Whether the chunks are the trainer's own memory."""


class Unstaged(NamedTuple):
    """The replicas that an asynchronous save has hashed and not copied. This rank cannot write them."""

    bits: bytes
    """One for each tensor, which keeps the message small."""
    seed: str
    """The one with which their samples were chosen."""

    @classmethod
    def of(cls, tensors: Collection[int], seed: str) -> Unstaged:
        bits = bytearray(max(tensors, default=0) // 8 + 1)
        for tensor in tensors:
            byte, bit = divmod(tensor, 8)
            bits[byte] |= 1 << bit
        return cls(bytes(bits), seed)

    def includes(self, tensor: int) -> bool:
        byte, bit = divmod(tensor, 8)
        return byte < len(self.bits) and bool(self.bits[byte] & (1 << bit))


class ShardData(Protocol):
    """A save calls these methods in their order here."""

    def unstaged(self) -> Unstaged | None:
        """What this rank must not be asked to write."""

    def prepare(self, assignment: Assignment, save_id: str, seed: str) -> None:
        """Hear of the plan. Returns once the tensors can be read."""

    def piece_bytes(self, parts: Sequence[ShardPart]) -> list[PieceBytes]:
        """The bytes of one file's pieces. They are read in this order, so later ones can be fetched ahead."""

    def digests(self, parts: Sequence[ShardPart], seed: str) -> Iterator[str]:
        """A hash of each part's real elements, or of a sample of them that `seed` chooses."""
