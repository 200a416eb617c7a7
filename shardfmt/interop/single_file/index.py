"""The index that lets a single file of ours open as the catalogue that it was made from.

Other programs see plain data in such a file: optimizers by position, no prefix, no tagged values. The index
lies where they do not look, in a further record of the zip or a key of the safetensors metadata. It gives
each tensor's name and place, and holds the values as they were encoded.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format.catalogue import Blob, Catalogue, ContainerKind, InlineValue, PerRankValue, Value
from shardfmt.format.names import branches, check_name
from shardfmt.format.safetensors import Span
from shardfmt.format.strict_json import Json, count, dumps, expect, field, loads, reading_file, short_repr
from shardfmt.interop.torch_save.flatten import Flattener, Path
from shardfmt.interop.torch_save.tensors import FileTensor
from shardfmt.storage import Store

INDEX_KEY = "shardfmt.json"  # the record of the zip, or the key of the metadata, that holds the index

_VERSION = 1


def encode_index(source: Source, places: Mapping[str, Path], values: Iterable[str], metadata: Json) -> bytes:
    """The index of a file that has each tensor of `source` at its place, and the named values."""
    catalogue = source.catalogue
    encoded = {name: _encode_value(source, catalogue.values[name]) for name in values}
    inner = branches([*places, *encoded])
    return dumps(
        {
            "version": _VERSION,
            "tensors": places,
            "values": encoded,
            "containers": {name: kind for name, kind in catalogue.containers.items() if name in inner},
            "omitted": catalogue.omitted,
            "metadata": metadata,
            **({"extensions": catalogue.extensions} if catalogue.extensions else {}),
        }
    )


def _encode_value(source: Source, value: Any) -> Json:
    if not isinstance(value, PerRankValue):
        return {"value": source.tree(value)}
    source.open_files(item[0].file for item in value.items if item)
    items = [item and {"value": source.tree(item[0]), "rank": item[1]} for item in value.items]
    return {"mesh": dict(value.axes), "items": items}


def open_indexed(store: Store, file: str, format: str, index: bytes, tree: Any) -> Source:
    """Open a file by its index. `tree` is what the file holds, with each tensor as a `FileTensor`."""
    source = Source(store, Catalogue(format, "", read_files={file}))
    catalogue, flattener = source.catalogue, Flattener(source)
    with reading_file(store.url(file)):
        record = loads(index)
        if field(record, "version", int) != _VERSION:
            raise TooNewError(f"has an index of version {short_repr(record['version'])}")
        for name, path in field(record, "tensors", dict).items():
            flattener.add_tensor(check_name(name), _tensor_at(tree, expect(path, list, "a tensor's place")))
        for name, value in field(record, "values", dict).items():
            catalogue.values[check_name(name)] = _decode_value(file, value)
        names = list(catalogue.names())
        if len(set(names)) < len(names) or not branches(names).isdisjoint(names):
            raise DamagedError("its index gives two items the same name")
        for name, kind in field(record, "containers", dict).items():
            if kind not in get_args(ContainerKind):
                raise DamagedError(f"its index has a container of the kind {short_repr(kind)}")
            catalogue.containers[name] = kind
        catalogue.omitted = [expect(name, str, "a name") for name in field(record, "omitted", list)]
        catalogue.metadata = record.get("metadata")
        catalogue.extensions = field(record, "extensions", dict, {})
    return source


def open_indexed_safetensors(store: Store, file: str, index: str, spans: Mapping[str, Span]) -> Source | None:
    """None if the entries are not those of the index: tools that edit such a file carry its metadata over."""
    with reading_file(store.url(file)):
        places = field(loads(index.encode()), "tensors", dict).values()
        keys = {
            expect(key, str, "a key") for path in places for key in expect(path, list, "a tensor's place")
        }
    if keys != spans.keys():
        return None
    tree = {key: FileTensor(span.dtype, span.shape, None, file, span.start) for key, span in spans.items()}
    return open_indexed(store, file, "safetensors", index.encode(), tree)


def _tensor_at(tree: Any, path: list[Json]) -> FileTensor:
    node = tree
    try:
        for key in path:
            node = node[key] if isinstance(node, dict | list | tuple) else None
    except (LookupError, TypeError):
        node = None
    if not isinstance(node, FileTensor):
        raise DamagedError(f"it has no tensor at {short_repr(path)}, where its index says")
    return node


def _decode_value(file: str, record: Json) -> Value:
    if "mesh" not in expect(record, dict, "a value"):
        return InlineValue(_tree(record))
    sizes = {
        axis: count(size, "an axis's size", least=1) for axis, size in field(record, "mesh", dict).items()
    }
    if math.prod(sizes.values()) != len(field(record, "items", list)):
        raise DamagedError("a per-rank value does not have one item for each place on its mesh")

    def keep(item: Json) -> tuple[Blob, int]:
        return Blob(file, data=dumps(_tree(item))), count(item.get("rank"), "a rank")

    return PerRankValue(
        tuple(sizes.items()), [None if item is None else keep(item) for item in record["items"]]
    )


def _tree(record: Json) -> Json:
    if "value" not in expect(record, dict, "a value"):
        raise DamagedError("its index lacks the content of a value")
    return record["value"]
