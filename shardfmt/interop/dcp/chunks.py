"""The chunks of DCP's tensors: `torch.save` archives, whose headers are read when first needed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from shardfmt.engine.read.extents import EntryRead
from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import UnsupportedError
from shardfmt.format.catalogue import PieceInfo, Placement
from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import damaged, short_repr
from shardfmt.interop.dcp.metadata import METADATA, StorageRange
from shardfmt.interop.torch_save.allow_list import Refused
from shardfmt.interop.torch_save.read import read_torch_file, small_read_threads
from shardfmt.interop.torch_save.tensors import FileTensor
from shardfmt.layout import Layout, Planner, Shape
from shardfmt.layout.planner import CopyPlan
from shardfmt.storage import Store

UNEVEN = "DCP is known to lose rows of uneven FSDP2 + TP shards as it saves"

_DATA_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")


class Chunk:
    """What `.metadata` says of one stored chunk of the tensor `name`."""

    __slots__ = ("_stored", "dtype", "name", "place", "shape", "store")

    def __init__(self, store: Store, name: str, place: StorageRange, dtype: DType, shape: Shape) -> None:
        self.store = store
        self.name = name
        self.place = place
        self.dtype = dtype
        self.shape = shape
        self._stored: FileTensor | None = None

    @property
    def is_read(self) -> bool:
        """Whether `stored` will answer without reading."""
        return self._stored is not None

    def stored(self) -> FileTensor:
        """The tensor in its archive, checked against what `.metadata` says."""
        if self._stored is None:
            self._stored = self._read_header()
        return self._stored

    def _read_header(self) -> FileTensor:
        stored = read_torch_file(self.store, *self.place)
        url, name = self.store.url(self.place.file), short_repr(self.name)
        if isinstance(stored, Refused):
            raise UnsupportedError(f"{name} in {url} cannot be read: {stored.reason}")
        if not isinstance(stored, FileTensor):
            raise damaged(url, f"where a chunk of {name} belongs, it has no tensor")
        if (stored.dtype, stored.shape) != (self.dtype, self.shape):
            found, wanted = f"{stored.dtype} {stored.shape}", f"{self.dtype} {self.shape}"
            raise damaged(url, f"a chunk of {name} is {found}, and {METADATA} says {wanted}; {UNEVEN}")
        if (stored.offset - self.place.offset) % self.dtype.itemsize:
            raise damaged(url, f"a chunk of {name} is not aligned as torch.save aligns it")
        return stored


class ChunkPart(NamedTuple):
    """A piece of a tensor that is a chunk, or a run of its elements from the element `first` on."""

    layout: Layout
    chunk: Chunk
    first: int = 0


class ChunkPlacement(Placement):
    """Pieces whose `offset` is that of their archive. A plan adds what only it knows: strides and start.

    `geometry` has pieces with the same layouts. Tensors that share it share the costly part of their plans.
    """

    def __init__(self, parts: Sequence[ChunkPart], geometry: Placement | None = None) -> None:
        super().__init__(
            PieceInfo(layout, chunk.place.file, _rank(chunk.place.file), offset=chunk.place.offset)
            for layout, chunk, _ in parts
        )
        self.parts = tuple(parts)
        self._geometry = geometry or Placement(self.pieces)

    def plan(self, wanted: Layout) -> CopyPlan:
        row_major_plan = self._geometry.plan(wanted)
        chunks = [self.parts[index].chunk for index in row_major_plan.copies]
        if unread := [chunk for chunk in chunks if not chunk.is_read]:
            run_all(Chunk.stored, unread, small_read_threads(unread[0].store))
        copies = {}
        for index, found in row_major_plan.copies.items():
            part = self.parts[index]
            stored = part.chunk.stored()
            if stored.strides:
                found = Planner([part.layout], [_strides_for(part, stored.strides)]).plan(wanted).copies[0]
            skip = (stored.offset - part.chunk.place.offset) // stored.dtype.itemsize + part.first
            copies[index] = tuple([copy._replace(source=copy.source + skip) for copy in found])
        return CopyPlan(copies, row_major_plan.missing)


def _strides_for(part: ChunkPart, strides: Shape) -> Shape:
    """The strides of a chunk that is not row-major, for a part that differs only in dimensions of size 1."""
    stored = [(size, stride) for size, stride in zip(part.chunk.shape, strides, strict=True) if size > 1]
    shape = part.layout.shape
    if part.first or [size for size in shape if size > 1] != [size for size, _ in stored]:
        raise UnsupportedError(
            f"a chunk of {short_repr(part.chunk.name)} is not contiguous, so it cannot be read in another "
            "shape"
        )
    remaining = iter(stride for _, stride in stored)
    return tuple([next(remaining) if size > 1 else 1 for size in shape])


@lru_cache(maxsize=4096)
def _rank(file: str) -> int | None:
    match = _DATA_FILE.fullmatch(file)
    return int(match[1]) if match else None


class DcpSource(Source):
    """A source with chunks in it.

    In a bucket, the headers of many tensors' chunks are fetched side by side.
    """

    def plan(self, requests: Iterable[Request]) -> list[EntryRead]:
        listed = list(requests)
        if self.store.remote:
            run_all(lambda request: request.tensor.placement.plan(request.layout), listed, self.threads)
        return super().plan(listed)
