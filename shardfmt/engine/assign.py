"""Decides which rank writes which piece, and into which file."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfmt.engine.holdings import Holding, Part
from shardfmt.format.catalogue import Piece, Placement, TensorInfo
from shardfmt.layout import Box

# Replicas share the writing, but each more writer is a file more to list and to open.
MAX_WRITERS = 16  # of one shard's replicas
_ENOUGH_WRITERS = 32  # of all shards of a tensor together
FILE_BYTES = 4 << 30  # a file is closed at this size, unless one piece is larger
FILE_ENTRIES = 50_000  # and at this many entries, which keeps its header far below the limit


class PieceTask(NamedTuple):
    tensor: int
    """Its index in the writing rank's schema."""
    part: int
    box: Box | None


@dataclass(eq=False)
class FilePlan:
    name: str
    rank: int
    pieces: list[PieceTask] = field(default_factory=list)
    blobs: list[tuple[int, int]] = field(default_factory=list)
    """Values, by their index in the rank's schema and their place on the mesh."""
    nbytes: int = 0


class Files:
    """The data files of one save: one per rank and top-level subtree, so that each can be copied alone."""

    def __init__(self) -> None:
        self.by_rank: defaultdict[int, list[FilePlan]] = defaultdict(list)
        self._open: dict[tuple[int, str], FilePlan] = {}

    def room(self, rank: int, subtree: str, nbytes: int) -> FilePlan:
        """The file in which `rank` puts its next entry of `subtree`."""
        file = self._open.get((rank, subtree))
        if (
            file is None
            or (file.nbytes and file.nbytes + nbytes > FILE_BYTES)
            or len(file.pieces) >= FILE_ENTRIES
        ):
            label = re.sub(r"[^A-Za-z0-9_]+", "_", subtree)[:40] or "state"
            file = FilePlan(f"rank{rank:05}-{len(self.by_rank[rank])}-{label}.safetensors", rank)
            self.by_rank[rank].append(file)
            self._open[rank, subtree] = file
        file.nbytes += nbytes
        return file

    def all(self) -> list[FilePlan]:
        return [file for rank in sorted(self.by_rank) for file in self.by_rank[rank]]


def subtree_of(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def assign_tensors(holdings: Iterable[Holding], files: Files) -> dict[str, TensorInfo]:
    """Add each tensor's pieces to `files`. Replicas take turns, so that each writes about as much."""
    loads: Counter[int] = Counter()
    placements: dict[tuple[object, ...], Placement] = {}
    tensors = {}
    for name, dtype, division, indices, lenient in holdings:
        turn = 0 if lenient or not division.parts else _turn(division.parts, loads)
        subtree, itemsize = subtree_of(name), dtype.itemsize
        homes: list[FilePlan] = []
        counts: dict[FilePlan, int] = {}
        for layout, box, holders in division.parts:
            rank, member = holders[turn % len(holders)]
            file = files.room(rank, subtree, layout._numel * itemsize)
            loads[rank] += layout._numel * itemsize
            part = counts[file] = counts.get(file, -1) + 1
            file.pieces.append(PieceTask(indices[member], part, box))
            homes.append(file)
        key = (division, *homes)
        if key not in placements:
            placements[key] = Placement(
                Piece(part.layout, file.name, file.rank)
                for part, file in zip(division.parts, homes, strict=True)
            )
        tensors[name] = TensorInfo(name, dtype, division.shape, placements[key], division.hint)
    return tensors


def _turn(parts: Sequence[Part], loads: Counter[int]) -> int:
    turns = min(-(-_ENOUGH_WRITERS // len(parts)), MAX_WRITERS)
    candidates = [loads[holder.rank] for holder in parts[0].holders[:turns]]
    return candidates.index(min(candidates))
