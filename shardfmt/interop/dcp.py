"""Checkpoints of `torch.distributed.checkpoint`, read by range and with no torch."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from shardfmt.engine.files import read_range
from shardfmt.engine.reads import Read
from shardfmt.engine.source import Request, Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, UsageError, some
from shardfmt.format.catalogue import Catalogue, Piece, Placement, TensorInfo
from shardfmt.format.names import join_name
from shardfmt.format.strict_json import blame, brief, damaged
from shardfmt.interop.dcp_metadata import Metadata, Slot, TensorItem, decode_metadata
from shardfmt.interop.pickles import MAX_PICKLE_BYTES
from shardfmt.interop.torch_file import StoredTensor, read_torch_file
from shardfmt.interop.torch_file_reader import REMOTE_THREADS
from shardfmt.interop.trees import Branch, add_tree, as_list, holds_tensor, nest
from shardfmt.layout import Box, Layout, Planner, Shape
from shardfmt.layout.cover import cover_fault
from shardfmt.layout.layout import box_layout
from shardfmt.layout.planner import Plan
from shardfmt.storage import Store

METADATA = ".metadata"

_UNEVEN = "DCP is known to lose rows of uneven FSDP2 + TP shards as it saves"
_DATA_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def open_dcp(store: Store) -> Source:
    """Reads the metadata and the values. A chunk's own header is read when the chunk is first needed."""
    data = store.read(METADATA, MAX_PICKLE_BYTES)
    with blame(store.url(METADATA)):
        metadata = decode_metadata(data)
    if metadata.transforms:
        raise UsageError(
            f"{store.url()} was written through {some(sorted(metadata.transforms))}, so it cannot be read by "
            "range; load it with DCP and save it without extensions"
        )
    _check_files(store, metadata)
    source = _DcpSource(store, Catalogue("dcp", metadata.version))
    slots = list({item for _, item in metadata.items if isinstance(item, Slot)})
    values = dict(
        zip(slots, run_all(lambda s: read_torch_file(store, *s), slots, _threads(store)), strict=True)
    )

    def leaf(name: str, item: object) -> Any:
        if isinstance(item, TensorItem):
            return _tensor(store, name, item)
        return values[item] if isinstance(item, Slot) else item

    leaves = [(path, leaf(join_name(*path), item)) for path, item in metadata.items]
    with blame(store.url(METADATA)):
        root = nest(leaves)
    add_tree(source, {key: _restored(str(key), node, source.catalogue) for key, node in root.items()})
    return source


def _threads(store: Store) -> int:
    return REMOTE_THREADS if store.remote else 1


def _check_files(store: Store, metadata: Metadata) -> None:
    """DCP records no sizes, but it writes a file's items end to end, so they give its size.

    Only names that the folder lists are used as paths.
    """
    files, by_file = store.list().files, defaultdict(list)
    for slot in metadata.slots:
        by_file[slot.file].append(slot)
    if missing := sorted(by_file.keys() - files.keys()):
        raise damaged(store.url(), f"it lacks {some(map(brief, missing))}")
    # A rank with nothing to write leaves an empty file.
    if stray := [
        name for name, size in files.items() if size and name.endswith(".distcp") and name not in by_file
    ]:
        raise DamagedError(
            f"{store.url()} holds {some(stray)}, which its {METADATA} does not mention, so it mixes two "
            "saves. If you know that the later save finished, move those files away."
        )
    for name, slots in by_file.items():
        end = 0
        for slot in sorted(slots):
            if slot.offset < end or slot.length <= 0:
                raise damaged(store.url(name), f"{METADATA} puts two items in the same bytes of it")
            end = slot.offset + slot.length
        if end != files[name]:
            _refuse_size(store, name, files[name], end)


def _refuse_size(store: Store, name: str, size: int, expected: int) -> NoReturn:
    if read_range(store, name, 0, min(size, 9))[4:] == b"\0\0\0\0{":
        raise UsageError(
            f"{store.url()} was written with DCP's safetensors serialization, whose offsets {METADATA} does "
            "not record; load it with DCP and save it with the default serialization"
        )
    fault = f"it has {size} bytes, and {METADATA} describes {expected}: it is cut short, or from another save"
    raise damaged(store.url(name), fault)


def _restored(name: str, node: Any, catalogue: Catalogue) -> Any:
    """DCP's paths give list positions as integers, and every key of a dict as text."""
    if type(node) is not Branch:
        return node
    items = {key: _restored(f"{name}/{key}", child, catalogue) for key, child in node.items()}
    if (listed := as_list(items)) is not None:
        return listed
    if all(_INTEGER.fullmatch(str(key)) for key in items) and not holds_tensor(items):
        if name.endswith("/milestones"):  # MultiStepLR would never find a step among keys that are text
            return Counter({int(key): item for key, item in items.items()})
        catalogue.notices.append(f"the keys of {name} come back as text: DCP does not record their type")
    return items


@lru_cache(maxsize=256)
def _divided(shape: Shape, boxes: tuple[Box, ...]) -> tuple[Placement, str | None]:
    """The geometry that all tensors with these chunks share, and what is wrong with it."""
    layouts = [box_layout(shape, box) for box in boxes]
    fault = cover_fault(shape, layouts) if all(shape) else None
    return Placement(Piece(layout, "") for layout in layouts), fault


def _tensor(store: Store, name: str, item: TensorItem) -> TensorInfo:
    boxes = tuple(sorted(item.chunks))
    geometry, fault = _divided(item.shape, boxes)
    if fault:
        raise damaged(store.url(METADATA), f"of {brief(name)}, {fault}; {_UNEVEN}")
    slots = [item.chunks[box] for box in boxes]
    return TensorInfo(name, item.dtype, item.shape, _Chunks(store, name, item, geometry, slots))


class _Chunks(Placement):
    """Pieces whose `offset` is that of their zip. A plan adds what only the zip knows: strides and start."""

    def __init__(
        self, store: Store, name: str, item: TensorItem, geometry: Placement, slots: Sequence[Slot]
    ) -> None:
        super().__init__(
            Piece(piece.layout, slot.file, _rank(slot.file), offset=slot.offset)
            for piece, slot in zip(geometry.pieces, slots, strict=True)
        )
        self._store, self._name, self._dtype = store, name, item.dtype
        self._geometry, self._slots = geometry, slots
        self._stored: dict[int, StoredTensor] = {}

    def plan(self, wanted: Layout) -> Plan:
        usual = self._geometry.plan(wanted)
        unread = [index for index in usual.copies if index not in self._stored]
        self._stored.update(zip(unread, run_all(self._look, unread, _threads(self._store)), strict=True))
        copies = {}
        for index, found in usual.copies.items():
            stored = self._stored[index]
            if stored.strides:
                found = Planner([self.pieces[index].layout], [stored.strides]).plan(wanted).copies[0]
            skip = (stored.offset - self._slots[index].offset) // self._dtype.itemsize
            copies[index] = tuple([copy._replace(source=copy.source + skip) for copy in found])
        return Plan(copies, usual.missing)

    def checked_slot(self, piece: Piece) -> Slot:
        self._look(self._indexes[piece])
        return self._slots[self._indexes[piece]]

    @cached_property
    def _indexes(self) -> dict[Piece, int]:
        return {piece: index for index, piece in enumerate(self.pieces)}

    def _look(self, index: int) -> StoredTensor:
        slot, shape = self._slots[index], self.pieces[index].layout.local_shape
        stored, url = read_torch_file(self._store, *slot), self._store.url(slot.file)
        if not isinstance(stored, StoredTensor):
            raise damaged(url, f"where a chunk of {brief(self._name)} belongs, it has no plain tensor")
        if (stored.dtype, stored.shape) != (self._dtype, shape):
            found, wanted = f"{stored.dtype} {stored.shape}", f"{self._dtype} {shape}"
            fault = f"a chunk of {brief(self._name)} is {found}, and {METADATA} says {wanted}; {_UNEVEN}"
            raise damaged(url, fault)
        if (stored.offset - slot.offset) % self._dtype.itemsize:
            raise damaged(url, f"a chunk of {brief(self._name)} is not aligned as torch.save aligns it")
        return stored


def chunk_archive(tensor: TensorInfo, piece: Piece) -> Slot | None:
    """The zip of a chunk, seen to hold what the metadata says. None for a tensor inside a value."""
    return tensor.placement.checked_slot(piece) if isinstance(tensor.placement, _Chunks) else None


@lru_cache(maxsize=4096)
def _rank(file: str) -> int | None:
    match = _DATA_FILE.fullmatch(file)
    return int(match[1]) if match else None


class _DcpSource(Source):
    def plan(self, requests: Iterable[Request]) -> list[Read]:
        """In a bucket, the headers of many tensors' chunks are fetched side by side."""
        listed = list(requests)
        if self.store.remote:
            run_all(lambda request: request.tensor.placement.plan(request.layout), listed, self.threads)
        return super().plan(listed)
