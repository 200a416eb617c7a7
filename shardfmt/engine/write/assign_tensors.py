"""Decides which rank writes which piece, and into which file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from shardfmt.engine.write.ownership import Owner, Partition, TensorOwners
from shardfmt.engine.write.shard_data import Unstaged
from shardfmt.format.catalogue import PieceInfo, Placement, TensorInfo
from shardfmt.format.names import subtree_of
from shardfmt.integers import ceil_div
from shardfmt.layout import Box

# Replicas share the writing, but each more writer is a file more to list and to open.
MAX_WRITERS = 16  # of one shard's replicas
_ENOUGH_WRITERS = 32  # of all shards of a tensor together
FILE_BYTES = 4 << 30  # a file is closed at this size, unless one piece is larger
FILE_ENTRIES = 50_000  # and at this many entries, which keeps its header far below the limit


class PieceTask(msgspec.Struct, array_like=True, gc=False):
    """A piece of a tensor for a rank to write."""

    tensor: int
    """Its index in the writing rank's schema."""
    part: int
    """How many earlier pieces of the tensor lie in the same file."""
    box: Box | None
    """The elements to write, or None for the rank's whole shard."""


class BlobTask(NamedTuple):
    """A value or an attached file for a rank to write."""

    value: int
    """Its index in the writing rank's schema."""
    place: int
    """For a per-rank value: its place on the mesh."""


@dataclass(eq=False)
class FilePlan:
    """One data file, and what has been given room in it so far."""

    name: str
    rank: int
    pieces: list[PieceTask] = field(default_factory=list)
    blobs: list[BlobTask] = field(default_factory=list)
    nbytes: int = 0
    entries: int = 0

    def has_room(self, nbytes: int) -> bool:
        fits = self.nbytes == 0 or self.nbytes + nbytes <= FILE_BYTES
        return fits and self.entries < FILE_ENTRIES


def _rank_file_name(rank: int, index: int, subtree: str) -> str:
    label = re.sub(r"[^A-Za-z0-9_]+", "_", subtree)[:40] or "state"
    return f"rank{rank:05}-{index}-{label}.safetensors"


class Files:
    """Packs pieces and values into data files: one per rank and top-level subtree, until it is full.

    That way each subtree can be copied alone. `file_name` names a file from its rank, its index among that
    rank's files, and its subtree.
    """

    def __init__(self, file_name: Callable[[int, int, str], str] = _rank_file_name) -> None:
        self._file_name = file_name
        self.by_rank: defaultdict[int, list[FilePlan]] = defaultdict(list)
        self._open: dict[tuple[int, str], FilePlan] = {}

    def room(self, rank: int, subtree: str, nbytes: int) -> FilePlan:
        """Reserve room for an entry of `nbytes` that `rank` writes. Returns the file that it goes in."""
        file = self._open.get((rank, subtree))
        if file is None or not file.has_room(nbytes):
            file = FilePlan(self._file_name(rank, len(self.by_rank[rank]), subtree), rank)
            self.by_rank[rank].append(file)
            self._open[rank, subtree] = file
        file.nbytes += nbytes
        file.entries += 1
        return file

    def all(self) -> list[FilePlan]:
        return [file for rank in sorted(self.by_rank) for file in self.by_rank[rank]]


def assign_tensors(
    tensor_owners: Iterable[TensorOwners], files: Files, unstaged: Mapping[int, Unstaged] | None = None
) -> dict[str, TensorInfo]:
    """Give each piece of each tensor a writer, and room in one of its `files`. Returns the tensors as stored.

    Replicas take turns, so that each writes about as much. `unstaged` has those that a rank cannot write.
    """
    assigner = _Assigner(files, unstaged)
    return {tensor.name: assigner.assign(tensor) for tensor in tensor_owners}


class _Assigner:
    """Assigns tensors one after another, and keeps count of the bytes that each rank has been given."""

    def __init__(self, files: Files, unstaged: Mapping[int, Unstaged] | None) -> None:
        self._files, self._unstaged = files, unstaged
        self._bytes_by_rank: defaultdict[int, int] = defaultdict(int)
        self._placements: dict[tuple[object, ...], Placement] = {}

    def assign(self, tensor: TensorOwners) -> TensorInfo:
        partition, subtree, itemsize = tensor.partition, subtree_of(tensor.name), tensor.dtype.itemsize
        turn = self._turn(tensor)
        piece_files = []
        pieces_in_file: dict[FilePlan, int] = {}
        for layout, box, owners in partition.parts:
            writer = owners[turn % len(owners)]
            if self._unstaged:
                writer = _able_writer([writer, *owners], tensor.indices, self._unstaged)
            nbytes = layout._numel * itemsize
            self._bytes_by_rank[writer.rank] += nbytes
            file = self._files.room(writer.rank, subtree, nbytes)
            part = pieces_in_file.get(file, 0)
            pieces_in_file[file] = part + 1
            file.pieces.append(PieceTask(tensor.indices[writer.member], part, box))
            piece_files.append(file)
        placement = self._placement(partition, piece_files)
        return TensorInfo(tensor.name, tensor.dtype, partition.shape, placement, partition.hint)

    def _turn(self, tensor: TensorOwners) -> int:
        """Which replica of each piece writes it. That of the first piece with the fewest bytes so far does.

        Replicas that may differ are always written by the lowest rank.
        """
        parts = tensor.partition.parts
        if tensor.lenient or not parts or len(parts[0].owners) == 1:
            return 0
        turns = min(ceil_div(_ENOUGH_WRITERS, len(parts)), MAX_WRITERS)
        assigned = [self._bytes_by_rank[owner.rank] for owner in parts[0].owners[:turns]]
        return assigned.index(min(assigned))

    def _placement(self, partition: Partition, piece_files: list[FilePlan]) -> Placement:
        """Tensors that are divided alike, and whose pieces lie in the same files, share one placement."""
        key = (partition, *piece_files)
        if key not in self._placements:
            self._placements[key] = Placement(
                PieceInfo(part.layout, file.name, file.rank)
                for part, file in zip(partition.parts, piece_files, strict=True)
            )
        return self._placements[key]


def _able_writer(owners: list[Owner], indices: list[int], unstaged: Mapping[int, Unstaged]) -> Owner:
    """The first of `owners` that has copied the tensor. Failing any, the first, which will report that."""
    for owner in owners:
        if owner.rank not in unstaged or not unstaged[owner.rank].includes(indices[owner.member]):
            return owner
    return owners[0]
