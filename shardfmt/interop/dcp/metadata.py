"""DCP's `.metadata`: a pickle of its own classes, turned into checked records."""

from __future__ import annotations

from typing import Any, NamedTuple

from shardfmt.errors import DamagedError, UnsupportedError
from shardfmt.format.dtypes import DType
from shardfmt.format.limits import MAX_NAME_KEYS, MAX_PIECES
from shardfmt.format.strict_json import short_repr
from shardfmt.interop.torch_save.allow_list import Record, integers, records, typed
from shardfmt.interop.torch_save.flatten import Path
from shardfmt.interop.torch_save.unpickler import MAPPINGS, Refused, unpickle
from shardfmt.layout import Box, Shape
from shardfmt.layout.layout import MAX_DIMS, as_shape

METADATA = ".metadata"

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


class StorageRange(NamedTuple):
    """Bytes of a data file that hold the output of one `torch.save`."""

    file: str
    offset: int
    length: int


class TensorItem(NamedTuple):
    """A tensor, and where each of its chunks is stored."""

    dtype: DType
    shape: Shape
    chunks: dict[Box, StorageRange]
    """Those that are not empty."""


class DcpMetadata(NamedTuple):
    """What `.metadata` says. Items and paths go by DCP's flat keys."""

    version: str
    items: dict[str, TensorItem | StorageRange | Refused]
    paths: dict[str, Path]
    """Where each item lay in the nested state."""
    ranges: list[StorageRange]
    attributes: dict[str, Any]
    """All attributes of the pickled object, unchecked. A trainer may have added its own."""
    transforms: set[str]
    """The extensions, such as compression, that any item went through."""


def decode_metadata(data: bytes) -> DcpMetadata:
    """Raises a `DamagedError` that names no file."""
    root = unpickle(data, _ALLOWED, check_records=False)
    try:
        return _metadata(_fields(root, "Metadata"))
    except UnsupportedError:
        raise
    except KeyError as error:
        raise DamagedError(f"it lacks the field {short_repr(error.args[0])}") from None
    except (TypeError, ValueError, IndexError) as error:
        raise DamagedError(f"it is not what DCP writes: {error}") from None


def _fields(node: object, kind: str) -> dict[str, Any]:
    """The attributes of `node`, which must be an instance of DCP's class `kind`."""
    if isinstance(node, Refused):
        raise UnsupportedError(f"{node.reason}; load it with DCP and save it with the default planner")
    if not typed(node, Record).name.endswith(f".{kind}"):
        raise TypeError(f"a {typed(node, Record).name} stands where a {kind} belongs")
    return typed(typed(node, Record).state, dict)


def _mapping(node: Any) -> dict[Any, Any]:
    return dict(node) if type(node) in MAPPINGS else typed(node, dict)


def _few(node: object, most: int) -> tuple[Any, ...]:
    """A short tuple. Its length is checked first, since many records may share one long tuple."""
    if len(typed(node, tuple)) > most:
        raise ValueError(f"a tuple has more than {most} items")
    return typed(node, tuple)


def _sizes(node: object) -> Shape:
    return integers(_few(node, MAX_DIMS))


def _metadata(fields: dict[str, Any]) -> DcpMetadata:
    ranges: dict[tuple[str, Shape | None], StorageRange] = {}
    transforms: set[str] = set()
    for index, info in _mapping(fields["storage_data"]).items():
        key, place = _fields(index, "MetadataIndex"), _fields(info, "_StorageInfo")
        corner = None if key.get("offset") is None else _sizes(key["offset"])
        ranges[typed(key["fqn"], str), corner] = StorageRange(
            typed(place["relative_path"], str), typed(place["offset"], int), typed(place["length"], int)
        )
        if descriptors := place.get("transform_descriptors"):
            transforms.add(typed(descriptors[0], str))
    items = {}
    for key, record in _mapping(fields["state_dict_metadata"]).items():
        items[typed(key, str)] = _item(key, record, ranges)
    nesting: Any = fields.get("planner_data")
    if type(nesting) not in MAPPINGS:  # a planner of the user's may keep anything there
        nesting = {}
    paths = {key: _path(key, nesting.get(key)) for key in items}
    version = fields.get("version")
    if type(version) is not str:
        version = ""
    return DcpMetadata(version, items, paths, list(ranges.values()), fields, transforms)


def _path(key: str, path: object) -> Path:
    if type(path) is tuple and 0 < len(path) <= MAX_NAME_KEYS and {*map(type, path)} <= {str, int}:
        return path
    return (key,)


def _item(
    key: str, record: object, ranges: dict[tuple[str, Shape | None], StorageRange]
) -> TensorItem | StorageRange | Refused:
    if isinstance(record, Refused):
        return record
    if typed(record, Record).name.endswith(".BytesStorageMetadata"):
        if (key, None) not in ranges:
            raise DamagedError(f"no file holds the value {short_repr(key)}")
        return ranges[key, None]
    fields = _fields(record, "TensorStorageMetadata")
    properties = typed(fields["properties"], Record).state
    dtype = properties["dtype"] if type(properties) is dict else typed(properties, tuple)[0]
    if isinstance(dtype, Refused):
        return dtype
    shape, chunks = as_shape(_sizes(fields["size"])), {}
    if len(typed(fields["chunks"], list)) > MAX_PIECES:
        raise DamagedError(f"{short_repr(key)} has more than {MAX_PIECES} chunks")
    for chunk in fields["chunks"]:
        place = _fields(chunk, "ChunkStorageMetadata")
        corner, sizes = _sizes(place["offsets"]), _sizes(place["sizes"])
        if (key, corner) not in ranges:
            raise DamagedError(f"no file holds the chunk of {short_repr(key)} at {corner}")
        if 0 not in sizes:
            chunks[_box(key, shape, corner, sizes)] = ranges[key, corner]
    return TensorItem(typed(dtype, DType), shape, chunks)


def _box(key: str, shape: Shape, corner: Shape, sizes: Shape) -> Box:
    box = tuple([(start, start + size) for start, size in zip(corner, sizes, strict=True)])
    if not all(0 <= start < stop <= size for (start, stop), size in zip(box, shape, strict=True)):
        raise DamagedError(
            f"a chunk of {short_repr(key)}, {sizes} at {corner}, lies outside its shape {shape}"
        )
    return box
