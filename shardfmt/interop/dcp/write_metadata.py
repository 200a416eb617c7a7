"""Writes DCP's `.metadata`, a pickle of its own classes.

Python's pickler can only name classes that it can import, and this needs no torch, so it writes the opcodes.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardfmt.format.dtypes import DType
from shardfmt.interop.dcp.items import DcpItem, opcodes
from shardfmt.layout import Box
from shardfmt.layout.boxes import box_shape

_PACKAGE = "torch.distributed.checkpoint"
_VERSION = "1.0.0"


class ArchivePosition(NamedTuple):
    """Where one chunk or value lies."""

    key: str
    box: Box | None
    """None for a value."""
    file: str
    offset: int
    size: int


def encode_metadata(items: Mapping[str, DcpItem], positions: Iterable[ArchivePosition]) -> bytes:
    """The bytes of `.metadata`."""
    boxes: defaultdict[str, list[Box]] = defaultdict(list)
    storage = []
    for key, box, file, offset, size in positions:
        if box is None:
            index = _instance("metadata.MetadataIndex", fqn=opcodes(key))
        else:
            index = _instance("metadata.MetadataIndex", fqn=opcodes(key), offset=_corner(box))
            boxes[key].append(box)
        place = _instance(
            "filesystem._StorageInfo",
            relative_path=opcodes(file),
            offset=opcodes(offset),
            length=opcodes(size),
        )
        storage.append((index, place))
    described = [(opcodes(key), _item_metadata(item, boxes[key])) for key, item in items.items()]
    root = _instance(
        "metadata.Metadata",
        state_dict_metadata=_dict(described),
        planner_data=opcodes({key: item.path for key, item in items.items()}),
        storage_data=_dict(storage),
        storage_meta=opcodes(None),
        version=opcodes(_VERSION),
    )
    return pickle.PROTO + b"\x02" + root + pickle.STOP


def _item_metadata(item: DcpItem, boxes: list[Box]) -> bytes:
    if not item.is_tensor:
        return _instance("metadata.BytesStorageMetadata")
    chunks = [
        _instance("metadata.ChunkStorageMetadata", offsets=_corner(box), sizes=_size(box_shape(box)))
        for box in boxes
    ]
    return _instance(
        "metadata.TensorStorageMetadata",
        properties=_properties(item.content.dtype),
        size=_size(item.content.shape),
        chunks=b"".join([pickle.EMPTY_LIST, pickle.MARK, *chunks, pickle.APPENDS]),
    )


def _properties(dtype: DType) -> bytes:
    """`TensorProperties` keeps its state as a tuple: dtype, layout, requires_grad, memory format, pinned."""
    state = [
        _global(f"torch.{dtype.name}"),
        _call("torch.serialization._get_layout", "torch.strided"),
        opcodes(False),
        _call(f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING", 0),  # contiguous
        opcodes(False),
    ]
    return _built("metadata.TensorProperties", b"".join([pickle.MARK, *state, pickle.TUPLE]))


def _corner(box: Box) -> bytes:
    return _size(tuple([start for start, _ in box]))


def _size(sizes: tuple[int, ...]) -> bytes:
    return _call("torch.Size", sizes)


def _instance(name: str, /, **attributes: bytes) -> bytes:
    return _built(name, _dict([(opcodes(key), value) for key, value in attributes.items()]))


def _built(name: str, state: bytes) -> bytes:
    return _global(f"{_PACKAGE}.{name}") + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state + pickle.BUILD


def _dict(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([pickle.EMPTY_DICT, pickle.MARK, *(key + value for key, value in pairs), pickle.SETITEMS])


def _call(name: str, argument: object) -> bytes:
    return _global(name) + opcodes((argument,)) + pickle.REDUCE


def _global(name: str) -> bytes:
    module, _, last = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{last}\n".encode()
