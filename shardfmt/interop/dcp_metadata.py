"""DCP's `.metadata`: a pickle of its own classes, turned into checked records."""

from __future__ import annotations

from typing import Any, NamedTuple

from shardfmt.errors import DamagedError
from shardfmt.format.dtypes import DType
from shardfmt.format.limits import MAX_NAME_KEYS, MAX_PIECES
from shardfmt.format.strict_json import brief
from shardfmt.interop.pickle_types import Record, integers, records, typed
from shardfmt.interop.pickles import MAPPINGS, Refused, unpickle
from shardfmt.interop.trees import Path
from shardfmt.layout import Box, Shape
from shardfmt.layout.layout import MAX_DIMS, as_shape

_MODULE = "torch.distributed.checkpoint"
_CLASSES = (
    "Metadata",
    "TensorStorageMetadata",
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "TensorProperties",
    "MetadataIndex",
)
_ALLOWED = records(
    [
        *(f"{_MODULE}.metadata.{name}" for name in _CLASSES),
        f"{_MODULE}.filesystem._StorageInfo",
        "torch.distributed._shard.sharded_tensor.metadata.TensorProperties",  # where it was until torch 2.2
    ]
)


class Slot(NamedTuple):
    """Bytes of a data file that hold the output of one `torch.save`."""

    file: str
    offset: int
    length: int


class TensorItem(NamedTuple):
    dtype: DType
    shape: Shape
    chunks: dict[Box, Slot]
    """Those that are not empty."""


class Metadata(NamedTuple):
    version: str
    items: list[tuple[Path, TensorItem | Slot | Refused]]
    slots: list[Slot]
    transforms: set[str]
    """The extensions, such as compression, that any slot went through."""


def decode_metadata(data: bytes) -> Metadata:
    root = unpickle(data, _ALLOWED)
    try:
        return _metadata(_fields(root, "Metadata"))
    except KeyError as error:
        raise DamagedError(f"it lacks the field {brief(error.args[0])}") from None
    except (TypeError, ValueError, IndexError) as error:
        raise DamagedError(f"it is not what DCP writes: {error}") from None


def _fields(node: object, kind: str) -> dict[str, Any]:
    if isinstance(node, Refused):
        raise ValueError(node.reason)
    if not typed(node, Record).name.endswith(f".{kind}"):
        raise TypeError(f"a {typed(node, Record).name} stands where a {kind} belongs")
    return typed(typed(node, Record).state, dict)


def _mapping(node: Any) -> dict[Any, Any]:
    return dict(node) if type(node) in MAPPINGS else typed(node, dict)


def _few(node: object, most: int) -> tuple[Any, ...]:
    """Checked for length first: many records may share one long tuple."""
    if len(typed(node, tuple)) > most:
        raise ValueError(f"a tuple has more than {most} items")
    return typed(node, tuple)


def _sizes(node: object) -> Shape:
    return integers(_few(node, MAX_DIMS))


def _metadata(fields: dict[str, Any]) -> Metadata:
    slots: dict[tuple[str, Shape | None], Slot] = {}
    transforms: set[str] = set()
    for index, info in _mapping(fields["storage_data"]).items():
        key, place = _fields(index, "MetadataIndex"), _fields(info, "_StorageInfo")
        corner = None if key.get("offset") is None else _sizes(key["offset"])
        slots[typed(key["fqn"], str), corner] = Slot(
            typed(place["relative_path"], str), typed(place["offset"], int), typed(place["length"], int)
        )
        if descriptors := place.get("transform_descriptors"):
            transforms.add(typed(descriptors[0], str))
    paths: Any = fields.get("planner_data")
    paths = paths if type(paths) in MAPPINGS else {}  # a planner of the user's may keep anything there
    items = [
        (_path(typed(key, str), paths.get(key)), _item(key, record, slots))
        for key, record in _mapping(fields["state_dict_metadata"]).items()
    ]
    version = fields.get("version")
    return Metadata(version if type(version) is str else "", items, list(slots.values()), transforms)


def _path(key: str, path: object) -> Path:
    if type(path) is tuple and 0 < len(path) <= MAX_NAME_KEYS and {*map(type, path)} <= {str, int}:
        return path
    return (key,)


def _item(
    key: str, record: object, slots: dict[tuple[str, Shape | None], Slot]
) -> TensorItem | Slot | Refused:
    if isinstance(record, Refused):
        return record
    if typed(record, Record).name.endswith(".BytesStorageMetadata"):
        if (key, None) not in slots:
            raise DamagedError(f"no file holds the value {brief(key)}")
        return slots[key, None]
    fields = _fields(record, "TensorStorageMetadata")
    properties = typed(fields["properties"], Record).state
    dtype = properties["dtype"] if type(properties) is dict else typed(properties, tuple)[0]
    if isinstance(dtype, Refused):
        return dtype
    shape, chunks = as_shape(_sizes(fields["size"])), {}
    if len(typed(fields["chunks"], list)) > MAX_PIECES:
        raise DamagedError(f"{brief(key)} has more than {MAX_PIECES} chunks")
    for chunk in fields["chunks"]:
        place = _fields(chunk, "ChunkStorageMetadata")
        corner, sizes = _sizes(place["offsets"]), _sizes(place["sizes"])
        if (key, corner) not in slots:
            raise DamagedError(f"no file holds the chunk of {brief(key)} at {corner}")
        if 0 not in sizes:
            chunks[_box(key, shape, corner, sizes)] = slots[key, corner]
    return TensorItem(typed(dtype, DType), shape, chunks)


def _box(key: str, shape: Shape, corner: Shape, sizes: Shape) -> Box:
    box = tuple([(start, start + size) for start, size in zip(corner, sizes, strict=True)])
    if not all(0 <= start < stop <= size for (start, stop), size in zip(box, shape, strict=True)):
        raise DamagedError(f"a chunk of {brief(key)}, {sizes} at {corner}, lies outside its shape {shape}")
    return box
