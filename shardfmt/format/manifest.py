"""The manifest: a catalogue as JSON, under a checksum of its own."""

import math
import re
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar, get_args

import msgspec
from xxhash import xxh3_64_hexdigest

from shardfmt.errors import DamagedError, TooNewError, UsageError
from shardfmt.format import limits
from shardfmt.format.catalogue import (
    Blob,
    Catalogue,
    ContainerKind,
    InlineValue,
    PerRankValue,
    Placement,
    TensorInfo,
    Value,
)
from shardfmt.format.data_header import attachment_key, value_key
from shardfmt.format.file_records import decode_files, encode_files, features_of
from shardfmt.format.layouts import decode_axes, encode_hint, encode_layout
from shardfmt.format.names import MANIFEST as MANIFEST
from shardfmt.format.names import check_name, check_tree
from shardfmt.format.placements import TensorRecord, decode_tensors
from shardfmt.format.strict_json import (
    Json,
    count,
    dumps,
    dumps_records,
    expect,
    field,
    loads,
    matching,
    pick,
    short_repr,
)
from shardfmt.format.versions import CODED, FORMAT, KNOWN_VERSIONS, PARTIAL, check_version, version_for
from shardfmt.layout import Hint, Layout, Shape

ALGORITHM = "xxh3-64"

# Every version starts this way, so that a reader can tell damage from a version that it does not know.
_ENVELOPE = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')
_SAVE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")

K = TypeVar("K", bound=Hashable)


class _Table(dict[K, int], Generic[K]):
    """Numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: K) -> int:
        self[key] = len(self)
        return self[key]


def encode_manifest(catalogue: Catalogue, folder: str) -> bytes:
    """The manifest of a catalogue whose files lie in `folder`, which its own paths leave out."""
    data = seal(_manifest_record(catalogue, folder))
    try:
        decode_manifest(data)  # whatever its origin, nothing is committed that could not be opened
    except (DamagedError, UsageError) as error:
        raise UsageError(f"nothing was saved, as it would break a rule of the format: {error}") from None
    return data


def _manifest_record(catalogue: Catalogue, folder: str) -> dict[str, Json]:
    files = {path: index for index, path in enumerate(catalogue.files)}
    layouts = _Table[Layout]()
    placements = _Table[tuple[Shape, Placement]]()
    hints = _Table[Hint]()
    tensors = _tensor_records(catalogue.tensors, placements, hints)
    placed = []
    for shape, placement in placements:
        pieces = [[layouts[piece.layout], files[piece.file]] for piece in placement.pieces]
        placed.append({"shape": shape, "pieces": pieces})
    optional = {
        "mesh": catalogue.mesh,
        "hints": [encode_hint(hint) for hint in hints],
        "aliases": catalogue.aliases,
        "values": {name: _encode_value(value, files) for name, value in catalogue.values.items()},
        "attachments": {name: files[blob.file] for name, blob in catalogue.attachments.items()},
        "containers": catalogue.containers,
        "omitted": catalogue.omitted,
        "metadata": catalogue.metadata,
        "run": catalogue.run,
        "extensions": catalogue.extensions,
    }
    features = features_of(catalogue.files.values())
    if catalogue.partial:
        features.append(PARTIAL)
    dtypes = dict.fromkeys([tensor.dtype for tensor in catalogue.tensors.values()])
    return {
        "format": FORMAT,
        "version": version_for(features),
        "required_features": features,
        "id": catalogue.save_id,
        "blocks": {"algorithm": ALGORITHM, "size": catalogue.block_size},
        "dtypes": {dtype.code: dtype.bits for dtype in dtypes},
        "files": _as_text(encode_files(catalogue.files, folder)),
        "layouts": _as_text([encode_layout(layout) for layout in layouts]),
        "placements": _as_text(placed),
        "tensors": _as_text(tensors),
        **{key: value for key, value in optional.items() if value},
    }


def _tensor_records(
    tensors: Mapping[str, TensorInfo], placements: _Table[tuple[Shape, Placement]], hints: _Table[Hint]
) -> list[TensorRecord]:
    """List the tensors, and number their placements and hints in the two tables."""
    hint_numbers: dict[int, int] = {}  # by identity, since a hint is slow to hash
    records = []
    for name, tensor in tensors.items():
        record = TensorRecord(name, tensor.dtype.code, placements[tensor.shape, tensor.placement])
        if tensor.hint is not None:
            if id(tensor.hint) not in hint_numbers:
                hint_numbers[id(tensor.hint)] = hints[tensor.hint]
            record.hint = hint_numbers[id(tensor.hint)]
        records.append(record)
    return records


def _as_text(records: Json) -> msgspec.Raw:
    """A long member without floats, encoded the quick way."""
    return msgspec.Raw(dumps_records(records))


def seal(record: dict[str, Json]) -> bytes:
    """Encode a record as JSON that starts with a checksum of all the rest. A member may be text already."""
    members = {}
    for key, value in record.items():
        members[key] = value if isinstance(value, msgspec.Raw) else msgspec.Raw(dumps(value))
    body = dumps_records(members)[1:]
    data = b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(body).encode(), body)
    if len(data) > limits.MAX_MANIFEST_BYTES:
        raise UsageError(
            f"the manifest would have {len(data)} bytes, and the limit is {limits.MAX_MANIFEST_BYTES}; "
            "save fewer names, or layouts with fewer slice pairs"
        )
    return data


def _encode_value(value: Value, files: dict[str, int]) -> dict[str, Json]:
    if isinstance(value, InlineValue):
        return {"value": value.tree}
    if isinstance(value, Blob):
        return {"file": files[value.file]}
    if isinstance(value, PerRankValue):
        items = [None if item is None else [files[item[0].file], item[1]] for item in value.items]
        return {"per_rank": {"mesh": value.axes, "items": items}}
    raise UsageError(f"a value cannot be stored: {value.reason}")


def is_manifest(data: bytes) -> bool:
    """Whether `data` looks like a manifest of ours, even a damaged one, rather than some other JSON."""
    return data.startswith(b'{"checksum":"') or b'"shardfmt"' in data[:256]


def unseal(data: bytes) -> dict[str, Json]:
    """The fields of a manifest whose checksum holds and whose version this release reads."""
    envelope = _ENVELOPE.match(data)
    if envelope is None or xxh3_64_hexdigest(data[envelope.end() :]).encode() != envelope[1]:
        claimed = re.search(rb'"version": ?"([0-9.]{1,16})"', data[:256])
        note = ""
        if claimed and claimed[1].decode() not in KNOWN_VERSIONS:
            note = f" (it claims the format version {claimed[1].decode()})"
        raise DamagedError(f"it does not match its own checksum, so it was altered or is no manifest{note}")
    record: dict[str, Json] = loads(data)
    if field(record, "format", str) != FORMAT:
        raise DamagedError(f"its format is {short_repr(record['format'])}, not {FORMAT!r}")
    check_version(record)
    return record


def decode_manifest(data: bytes) -> Catalogue:
    """Check a manifest against every rule that needs no other file, and return its catalogue."""
    record = unseal(data)
    catalogue = Catalogue(
        FORMAT,
        record["version"],
        files=decode_files(field(record, "files", list), record["required_features"]),
        block_size=_decode_block_size(field(record, "blocks", dict), CODED in record["required_features"]),
        save_id=matching(_SAVE_ID, field(record, "id", str), "'id'"),
        partial=PARTIAL in record["required_features"],
        mesh=decode_axes(field(record, "mesh", list, [])),
        metadata=_decode_metadata(record["metadata"]) if "metadata" in record else None,
        run=field(record, "run", dict, {}) or None,
        omitted=[check_name(expect(name, str, "a name")) for name in field(record, "omitted", list, [])],
        extensions=field(record, "extensions", dict, {}),
    )
    paths = list(catalogue.files)
    catalogue.tensors = decode_tensors(record, catalogue.files, catalogue.partial)
    for alias, target in field(record, "aliases", dict, {}).items():
        if expect(target, str, "the target of an alias") not in catalogue.tensors:
            raise DamagedError(
                f"the alias {short_repr(alias)} leads to {short_repr(target)}, which is not a tensor"
            )
        catalogue.aliases[alias] = target
    catalogue.values = _decode_values(field(record, "values", dict, {}), paths)
    for name, index in field(record, "attachments", dict, {}).items():
        catalogue.attachments[check_name(name)] = Blob(pick(paths, index, "file"), attachment_key(name))
    for name, kind in field(record, "containers", dict, {}).items():
        if kind not in get_args(ContainerKind):
            raise DamagedError(f"the container {short_repr(name)} is of the unknown kind {short_repr(kind)}")
        catalogue.containers[name] = kind
    check_tree(catalogue.names(), catalogue.containers)
    return catalogue


def _decode_metadata(tree: Json) -> Json:
    tags = {key for key in expect(tree, dict, "'metadata'") if key.startswith("$")}
    if tags - {"$dict", "$ordered_dict", "$counter"}:
        raise DamagedError(f"'metadata' must be a mapping, not {short_repr(tree)}")
    return tree


def _decode_block_size(record: Json, coded: bool) -> int:
    if field(record, "algorithm", str) != ALGORITHM:
        raise TooNewError(f"uses the checksum {short_repr(record['algorithm'])}")
    largest = limits.MAX_CODED_BLOCK_BYTES if coded else limits.MAX_BLOCK_BYTES
    size = count(field(record, "size", int), "the block size", largest, limits.MIN_BLOCK_BYTES)
    if size.bit_count() != 1:
        raise DamagedError(f"the block size {size} is not a power of two")
    return size


def _decode_values(records: dict[str, Json], paths: list[str]) -> dict[str, Value]:
    for name, record in records.items():
        if len(expect(record, dict, "a value").keys() & {"value", "file", "per_rank"}) != 1:
            raise DamagedError(
                f"the value {short_repr(name)} must have one of 'value', 'file' and 'per_rank'"
            )
    key_bytes = sum(
        len(name.encode()) * len(field(record["per_rank"], "items", list))
        for name, record in records.items()
        if "per_rank" in record
    )
    if key_bytes > limits.MAX_PER_RANK_KEY_BYTES:
        raise DamagedError(
            f"the names of per-rank values, counted once for each place, take {key_bytes} bytes, "
            f"and the limit is {limits.MAX_PER_RANK_KEY_BYTES}"
        )
    return {name: _decode_value(name, record, paths) for name, record in records.items()}


def _decode_value(name: str, record: Json, paths: list[str]) -> Value:
    if "value" in record:
        return InlineValue(record["value"])
    if "file" in record:
        return Blob(pick(paths, record["file"], "file"), value_key(name, 0))
    axes = decode_axes(field(record["per_rank"], "mesh", list))
    items = field(record["per_rank"], "items", list)
    if len(items) != math.prod(size for _, size in axes):
        raise DamagedError(f"the value {short_repr(name)} does not have one item for each place of its mesh")
    return PerRankValue(axes, [_decode_item(value_key(name, i), item, paths) for i, item in enumerate(items)])


def _decode_item(key: str, item: Json, paths: list[str]) -> tuple[Blob, int] | None:
    if item is None:
        return None
    if type(item) is not list or len(item) != 2:
        raise DamagedError(
            f"a per-rank item must be null, or a file number and a rank, not {short_repr(item)}"
        )
    return Blob(pick(paths, item[0], "file"), key), count(item[1], "a rank")
