"""The catalogue: what a checkpoint of any format holds, and where."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import Json
from shardfmt.layout import Axes, Hint, Layout, Planner, Shape
from shardfmt.layout.planner import CopyPlan

BLOCK_BYTES = 256 << 10  # stays in a core's cache between the read and the hash
_CACHED_PLANS = 64

ContainerKind = Literal["list", "tuple", "int_keys"]


class PieceInfo(NamedTuple):
    """A stored part of a tensor."""

    layout: Layout
    file: str
    rank: int | None = None
    """The rank that wrote it, where that is known."""
    part: int = 0
    """In a shardfmt file: how many earlier pieces of the tensor lie in the same file."""
    offset: int | None = None
    """In a foreign file: where its first element lies, in bytes."""
    strides: Shape | None = None
    """In a foreign file: its strides in elements, unless it is row-major."""
    stored_dtype: DType | None = None
    """In a foreign file: a wider dtype in which it is stored, and from which it is rounded as it is read."""
    stored_name: str | None = None
    """In a shardfmt file: the tensor that it was saved as, if a view has put it in another."""


class Placement:
    """Pieces that do not overlap. Tensors that are divided alike share one, and with it their plans."""

    def __init__(self, pieces: Iterable[PieceInfo]) -> None:
        self.pieces = tuple(pieces)
        self._plans: dict[Layout, CopyPlan] = {}

    @cached_property
    def _planner(self) -> Planner:
        return Planner([piece.layout for piece in self.pieces], [piece.strides for piece in self.pieces])

    def plan(self, wanted: Layout) -> CopyPlan:
        """The copies out of the pieces that fill a tensor with the layout `wanted`."""
        plan = self._plans.get(wanted)
        if plan is None:
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[wanted] = self._planner.plan(wanted)
        return plan


class TensorInfo(NamedTuple):
    """A whole tensor, as a checkpoint stores it."""

    name: str
    dtype: DType
    shape: Shape
    placement: Placement
    hint: Hint | None = None
    stored_name: str | None = None
    """The name that keys its pieces in a shardfmt data file, if a view has renamed it."""

    @property
    def pieces(self) -> tuple[PieceInfo, ...]:
        return self.placement.pieces

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Blob(NamedTuple):
    """Bytes that are read whole: an entry of a data file, or all of a foreign file."""

    file: str
    key: str | None = None
    data: bytes | None = None
    """The bytes themselves, if they came with the description of a foreign file."""


class InlineValue(NamedTuple):
    """A value that the catalogue itself holds, encoded as JSON."""

    tree: Json


class UnreadableValue(NamedTuple):
    """A foreign value that cannot be read, usually because that would take running its pickle."""

    reason: str
    damaged: bool = False
    """Whether it stands for a damaged file, whose neighbours are still of use."""


class PerRankValue(NamedTuple):
    """One value for each row-major place on `axes`, with the rank that saved it. A place may have none."""

    axes: Axes
    items: Sequence[tuple[Blob, int] | None]


Value = InlineValue | Blob | PerRankValue | UnreadableValue


class FileRecord(NamedTuple):
    """What a manifest knows of a data file."""

    size: int
    header_size: int
    header_hash: str
    table_size: int
    table_hash: str
    rank: int | None = None
    plain_size: int | None = None
    """For a file of coded blocks: the size that it would have as a plain one."""
    base: str | None = None
    """For a file of deltas: the path, in `files`, of the file that they apply to."""
    shared: bool = False
    """Whether its path starts from the run folder, and not from the checkpoint's own."""


@dataclass
class Catalogue:
    """The names of a checkpoint's tensors, values and attached files, and where the bytes of each lie.

    Every format opens as one of these. Tensors come in the order of the model's parameters, where the format
    records one.
    """

    format: str
    version: str
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """Further names of tied tensors. Each leads straight to a tensor."""
    values: dict[str, Value] = field(default_factory=dict)
    attachments: dict[str, Blob] = field(default_factory=dict)
    containers: dict[str, ContainerKind] = field(default_factory=dict)
    """The containers around tensors that are not dicts with string keys."""
    omitted: list[str] = field(default_factory=list)
    """Frozen parameters that were left out on purpose."""
    mesh: Axes = ()
    metadata: Json = None
    """The user's own metadata, encoded as a value."""
    notices: list[str] = field(default_factory=list)
    """What the source holds that the catalogue does not, as sentences for the user."""

    # Only other programs' formats have these.
    read_files: set[str] = field(default_factory=set)
    """Files whose content was carried over, besides those in which a piece or a blob lies."""
    left_behind: dict[str, str] = field(default_factory=dict)
    """Why a file, a `folder/` or a key is not carried over. Other unread files get a notice too."""
    archives: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """For a file that is a row of `torch.save` archives, as DCP's are: the offset and length of each."""
    shard_of: str = ""
    """If the source is only one shard of something larger: a sentence that says so, and what to open."""
    text_keys: list[str] = field(default_factory=list)
    """Dicts whose keys look like integers, in a format that writes every key as text."""
    trainer: str = ""
    """The trainer that arranged the folder, such as `transformers`, where that is known."""
    former: Catalogue | None = None
    """The same source under the names that release 1.0 gave it. They are not listed, but can be read."""

    # Only shardfmt's own format has these.
    files: dict[str, FileRecord] = field(default_factory=dict)
    block_size: int = BLOCK_BYTES
    save_id: str = ""
    partial: bool = False
    """Whether this is one node's part of a checkpoint, whose tensors may have holes."""
    run: dict[str, Json] | None = None
    """The checkpoint's place in a run folder."""
    extensions: dict[str, Json] = field(default_factory=dict)
    """The manifest's member of this name: notes that a reader may ignore."""

    def tensor(self, name: str) -> TensorInfo | None:
        """The tensor with this name or alias, or None."""
        found = self.tensors.get(self.aliases.get(name, name))
        if found is None and self.former is not None and name not in self.values:
            return self.former.tensor(name)
        return found

    def names(self) -> Iterator[str]:
        """The names of all tensors, aliases and values."""
        yield from self.tensors
        yield from self.aliases
        yield from self.values
