"""Checkpoints of `torch.distributed.checkpoint`, read by range and with no torch."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from shardfmt.engine.read.headers import read_range
from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, NotFoundError, UnsupportedError, list_some
from shardfmt.format.catalogue import Catalogue, PieceInfo, Placement, TensorInfo, UnreadableValue
from shardfmt.format.names import join_name
from shardfmt.format.strict_json import damaged, reading_file, short_repr
from shardfmt.interop.dcp.chunks import UNEVEN, Chunk, ChunkPart, ChunkPlacement, DcpSource
from shardfmt.interop.dcp.metadata import METADATA as METADATA
from shardfmt.interop.dcp.metadata import DcpMetadata, StorageRange, TensorItem, decode_metadata
from shardfmt.interop.hf.files import attach_companions
from shardfmt.interop.torch_save.flatten import NestedDict, Path, add_tree, as_list, nest
from shardfmt.interop.torch_save.read import read_torch_file, small_read_threads
from shardfmt.interop.torch_save.unpickler import MAX_PICKLE_BYTES
from shardfmt.layout import Box, Shape
from shardfmt.layout.cover import cover_fault
from shardfmt.layout.layout import box_layout
from shardfmt.storage import Listing, Store

DCP = "dcp"

_STAND_IN = b"cThis is a shardfmt checkpoint"  # keeps torchtitan from deleting a step that we write
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass
class DcpItems:
    """What a DCP folder holds, before it is given names."""

    version: str
    items: dict[str, Any]
    """By DCP's flat keys: a `TensorInfo` with a `ChunkPlacement`, or a value as `read_torch_file` gives it.
    """
    paths: dict[str, Path]
    """Where each item lay in the nested state."""
    attributes: dict[str, Any]
    """All attributes of the object in `.metadata`, unchecked."""
    archives: dict[str, list[tuple[int, int]]]

    def account(self, catalogue: Catalogue) -> None:
        """Note in `catalogue` that the folder's files are read, and where `verify` finds their CRCs."""
        catalogue.read_files.update([METADATA, *self.archives])
        catalogue.archives.update(self.archives)

    def nested(self, source: Source) -> dict[Any, Any]:
        """The state as it was given to DCP, as far as DCP recorded that. It is for `add_tree`."""
        self.account(source.catalogue)
        with reading_file(source.store.url(METADATA)):
            root = nest((self.paths[key], item) for key, item in self.items.items())
        return {key: _restored(join_name(key), node, source.catalogue) for key, node in root.items()}


def open_dcp(store: Store, listing: Listing | None = None) -> Source:
    """Open a DCP folder under the names that its nesting gives, with any config or tokenizer in `listing`."""
    items = read_dcp(store)
    source = DcpSource(store, Catalogue(DCP, items.version))
    add_tree(source, items.nested(source))
    if listing is not None:
        attach_companions(source, listing)
    return source


def read_dcp(store: Store, allowed: Mapping[str, object] | None = None) -> DcpItems:
    """Read the metadata and the values. No chunk is touched yet.

    `allowed` adds to the allow-list for the values' pickles.
    """
    data = store.read(METADATA, MAX_PICKLE_BYTES)
    if data.startswith(_STAND_IN):
        raise NotFoundError(f"{store.url()} holds no checkpoint: a save is still running, or never finished")
    with reading_file(store.url(METADATA)):
        metadata = decode_metadata(data)
    if metadata.transforms:
        raise UnsupportedError(
            f"{store.url()} was written through {list_some(sorted(metadata.transforms))}, so it cannot be "
            "read by range; load it with DCP and save it without extensions"
        )
    archives = _check_files(store, metadata)

    def read_value(place: StorageRange) -> Any:
        return read_torch_file(store, *place, allowed=allowed)

    places = list({item for item in metadata.items.values() if isinstance(item, StorageRange)})
    values = dict(zip(places, run_all(read_value, places, small_read_threads(store)), strict=True))
    items: dict[str, Any] = {}
    for key, item in metadata.items.items():
        if isinstance(item, TensorItem):
            items[key] = _tensor(store, join_name(*metadata.paths[key]), item)
        elif isinstance(item, StorageRange):
            items[key] = values[item]
        else:
            items[key] = item
    return DcpItems(metadata.version, items, metadata.paths, metadata.attributes, archives)


def _check_files(store: Store, metadata: DcpMetadata) -> dict[str, list[tuple[int, int]]]:
    """Check the data files' names and sizes, and return the offset and length of each item in each.

    DCP records no sizes, but it writes a file's items end to end, so they give its size. Only names that the
    folder lists are used as paths.
    """
    sizes = store.list().files
    ranges = defaultdict(list)
    for place in sorted(metadata.ranges):
        ranges[place.file].append((place.offset, place.length))
    if missing := sorted(ranges.keys() - sizes.keys()):
        raise damaged(store.url(), f"it lacks {list_some(map(short_repr, missing))}")
    unmentioned = [name for name in sizes if name.endswith(".distcp") and name not in ranges]
    if stray := [name for name in unmentioned if sizes[name] and not name.startswith("._")]:
        raise DamagedError(
            f"{store.url()} holds {list_some(stray)}, which its {METADATA} does not mention, so it mixes two "
            "saves. If you know that the later save finished, move those files away."
        )
    for name, items in ranges.items():
        end = 0
        for offset, length in items:
            if offset < end or length <= 0:
                raise damaged(store.url(name), f"{METADATA} puts two items in the same bytes of it")
            end = offset + length
        if end != sizes[name]:
            _refuse_size(store, name, sizes[name], end)
    # A rank with nothing to write leaves an empty file.
    return {**{name: [] for name in unmentioned if not sizes[name]}, **ranges}


def _refuse_size(store: Store, name: str, size: int, expected: int) -> NoReturn:
    if read_range(store, name, 0, min(size, 9))[4:] == b"\0\0\0\0{":
        raise UnsupportedError(
            f"{store.url()} was written with DCP's safetensors serialization, whose offsets {METADATA} does "
            "not record; load it with DCP and save it with the default serialization"
        )
    fault = f"it has {size} bytes, and {METADATA} describes {expected}: it is cut short, or from another save"
    raise damaged(store.url(name), fault)


def _restored(name: str, node: Any, catalogue: Catalogue) -> Any:
    """Turn lists back into lists. DCP's paths give positions as integers, and every key of a dict as text."""
    if type(node) is not NestedDict:
        return node
    items = {key: _restored(f"{name}/{join_name(key)}", child, catalogue) for key, child in node.items()}
    if (listed := as_list(items)) is not None:
        return listed
    if all(_INTEGER.fullmatch(str(key)) for key in items):
        is_counts = all(type(item) is int for item in items.values())
        if name.endswith("/milestones") and is_counts:  # MultiStepLR would never find a step among text
            return Counter({int(key): item for key, item in items.items()})
        catalogue.text_keys.append(name)
    return items


@lru_cache(maxsize=256)
def _geometry(shape: Shape, boxes: tuple[Box, ...]) -> tuple[Placement, str | None]:
    """The geometry that all tensors with these chunks share, and what is wrong with it."""
    layouts = [box_layout(shape, box) for box in boxes]
    fault = cover_fault(shape, layouts) if all(shape) else None
    return Placement(PieceInfo(layout, "") for layout in layouts), fault


def _tensor(store: Store, name: str, item: TensorItem) -> TensorInfo:
    boxes = tuple(sorted(item.chunks))
    geometry, fault = _geometry(item.shape, boxes)
    if fault:
        raise damaged(store.url(METADATA), f"of {short_repr(name)}, {fault}; {UNEVEN}")
    parts = []
    for box, piece in zip(boxes, geometry.pieces, strict=True):
        chunk = Chunk(store, name, item.chunks[box], item.dtype, piece.layout.local_shape)
        parts.append(ChunkPart(piece.layout, chunk))
    return TensorInfo(name, item.dtype, item.shape, ChunkPlacement(parts, geometry))


def mark_unsupported(source: Source) -> None:
    """Turn each tensor whose chunks are of a subclass that we cannot read into an unreadable value.

    Only a chunk's own header tells, so this reads one header for each tensor.
    """
    catalogue = source.catalogue

    def obstacle(tensor: TensorInfo) -> str | None:
        try:
            tensor.placement.plan(tensor.pieces[0].layout)
        except UnsupportedError as error:
            return str(error).rpartition(" cannot be read: ")[2]
        return None

    tensors = [t for t in catalogue.tensors.values() if t.pieces and t.pieces[0].file in catalogue.archives]
    for tensor, reason in zip(
        tensors, run_all(obstacle, tensors, small_read_threads(source.store)), strict=True
    ):
        if reason is None:
            continue
        del catalogue.tensors[tensor.name]
        aliases = [alias for alias, target in catalogue.aliases.items() if target == tensor.name]
        for name in (tensor.name, *aliases):
            catalogue.aliases.pop(name, None)
            catalogue.values[name] = UnreadableValue(reason)
