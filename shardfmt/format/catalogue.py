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
from shardfmt.layout.planner import Plan

BLOCK_BYTES = 256 << 10  # stays in a core's cache between the read and the hash
_CACHED_PLANS = 64

ContainerKind = Literal["list", "tuple", "int_keys"]


class Piece(NamedTuple):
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


class Placement:
    """Pieces that do not overlap. Tensors that are divided alike share one, and with it their plans."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = tuple(pieces)
        self._plans: dict[Layout, Plan] = {}

    @cached_property
    def _planner(self) -> Planner:
        return Planner([piece.layout for piece in self.pieces], [piece.strides for piece in self.pieces])

    def plan(self, wanted: Layout) -> Plan:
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

    @property
    def pieces(self) -> tuple[Piece, ...]:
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
    tree: Json


class UnreadableValue(NamedTuple):
    """A foreign value that cannot be read without running code."""

    reason: str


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


@dataclass
class Catalogue:
    """Tensors come in the order of the model's parameters, where the format records one."""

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
    """What the source holds that the catalogue does not."""

    # Only shardfmt's own format has these.
    files: dict[str, FileRecord] = field(default_factory=dict)
    block_size: int = BLOCK_BYTES
    save_id: str = ""
    partial: bool = False
    """Whether this is one node's part of a checkpoint, whose tensors may have holes."""
    run: dict[str, Json] | None = None
    """The checkpoint's place in a run folder."""

    def tensor(self, name: str) -> TensorInfo | None:
        return self.tensors.get(self.aliases.get(name, name))

    def names(self) -> Iterator[str]:
        yield from self.tensors
        yield from self.aliases
        yield from self.values
