"""The manifest: a catalogue as JSON, under a checksum of its own."""

import math
import re
from collections.abc import Hashable
from typing import Generic, TypeVar, get_args

from xxhash import xxh3_64_hexdigest

from shardfmt.errors import DamagedError, TooNewError, UsageError
from shardfmt.format import limits
from shardfmt.format.catalogue import (
    Blob,
    Catalogue,
    ContainerKind,
    FileRecord,
    InlineValue,
    PerRankValue,
    Placement,
    Value,
)
from shardfmt.format.header import attachment_key, value_key
from shardfmt.format.layouts import (
    decode_axes,
    encode_hint,
    encode_layout,
)
from shardfmt.format.names import check_name, check_path, check_tree
from shardfmt.format.placements import decode_tensors
from shardfmt.format.strict_json import Json, brief, count, dumps, expect, field, loads, pick
from shardfmt.format.versions import FORMAT, PARTIAL, VERSION, check_version
from shardfmt.layout import Hint, Layout, Shape

MANIFEST = "manifest.json"
ALGORITHM = "xxh3-64"

# Every version starts this way, so that a reader can tell damage from a version that it does not know.
_ENVELOPE = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')
_HASH = re.compile(r"[0-9a-f]{16}")
_SAVE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")

K = TypeVar("K", bound=Hashable)


class _Table(dict[K, int], Generic[K]):
    """Numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: K) -> int:
        self[key] = len(self)
        return self[key]


def encode_manifest(catalogue: Catalogue, folder: str) -> bytes:
    """The manifest of a catalogue whose files lie in `folder`, which its own paths leave out."""
    files = {path: index for index, path in enumerate(catalogue.files)}
    layouts, placements, hints = _Table[Layout](), _Table[tuple[Shape, Placement]](), _Table[Hint]()
    tensors = [
        {
            "name": name,
            "dtype": tensor.dtype.code,
            "placement": placements[tensor.shape, tensor.placement],
            **({} if tensor.hint is None else {"hint": hints[tensor.hint]}),
        }
        for name, tensor in catalogue.tensors.items()
    ]
    placed = [
        {"shape": shape, "pieces": [[layouts[piece.layout], files[piece.file]] for piece in placement.pieces]}
        for shape, placement in placements
    ]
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
    }
    data = seal(
        {
            "format": FORMAT,
            "version": VERSION,
            "required_features": [PARTIAL] if catalogue.partial else [],
            "id": catalogue.save_id,
            "blocks": {"algorithm": ALGORITHM, "size": catalogue.block_size},
            "dtypes": {tensor.dtype.code: tensor.dtype.bits for tensor in catalogue.tensors.values()},
            "files": [_encode_file(f"{folder}/{path}", record) for path, record in catalogue.files.items()],
            "layouts": [encode_layout(layout) for layout in layouts],
            "placements": placed,
            "tensors": tensors,
            **{key: value for key, value in optional.items() if value},
        }
    )
    try:
        decode_manifest(data)  # whatever its origin, nothing is committed that could not be opened
    except (DamagedError, UsageError) as error:
        raise UsageError(f"nothing was saved, as it would break a rule of the format: {error}") from None
    return data


def seal(record: dict[str, Json]) -> bytes:
    body = dumps(record)[1:]
    data = b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(body).encode(), body)
    if len(data) > limits.MAX_MANIFEST_BYTES:
        raise UsageError(
            f"the manifest would have {len(data)} bytes, and the limit is {limits.MAX_MANIFEST_BYTES}; "
            "save fewer names, or layouts with fewer slice pairs"
        )
    return data


def _encode_file(path: str, record: FileRecord) -> dict[str, Json]:
    return {"path": path, **{key: value for key, value in record._asdict().items() if value is not None}}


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
        newer = claimed and claimed[1].decode() != VERSION
        note = f" (it claims the format version {claimed[1].decode()})" if claimed and newer else ""
        raise DamagedError(f"it does not match its own checksum, so it was altered or is no manifest{note}")
    record: dict[str, Json] = loads(data)
    if field(record, "format", str) != FORMAT:
        raise DamagedError(f"its format is {brief(record['format'])}, not {FORMAT!r}")
    check_version(record)
    return record


def decode_manifest(data: bytes) -> Catalogue:
    record = unseal(data)
    catalogue = Catalogue(
        FORMAT,
        record["version"],
        files=_decode_files(field(record, "files", list)),
        block_size=_decode_block_size(field(record, "blocks", dict)),
        save_id=_matching(_SAVE_ID, field(record, "id", str), "'id'"),
        partial=PARTIAL in record["required_features"],
        mesh=decode_axes(field(record, "mesh", list, [])),
        metadata=_decode_metadata(record["metadata"]) if "metadata" in record else None,
        run=field(record, "run", dict, {}) or None,
        omitted=[check_name(expect(name, str, "a name")) for name in field(record, "omitted", list, [])],
    )
    field(record, "extensions", dict, {})
    paths = list(catalogue.files)
    catalogue.tensors = decode_tensors(record, catalogue.files, catalogue.partial)
    for alias, target in field(record, "aliases", dict, {}).items():
        if expect(target, str, "the target of an alias") not in catalogue.tensors:
            raise DamagedError(f"the alias {brief(alias)} leads to {brief(target)}, which is not a tensor")
        catalogue.aliases[alias] = target
    catalogue.values = _decode_values(field(record, "values", dict, {}), paths)
    for name, index in field(record, "attachments", dict, {}).items():
        catalogue.attachments[check_name(name)] = Blob(pick(paths, index, "file"), attachment_key(name))
    for name, kind in field(record, "containers", dict, {}).items():
        if kind not in get_args(ContainerKind):
            raise DamagedError(f"the container {brief(name)} is of the unknown kind {brief(kind)}")
        catalogue.containers[name] = kind
    check_tree(catalogue.names(), catalogue.containers)
    return catalogue


def _decode_metadata(tree: Json) -> Json:
    tags = {key for key in expect(tree, dict, "'metadata'") if key.startswith("$")}
    if tags - {"$dict", "$ordered_dict", "$counter"}:
        raise DamagedError(f"'metadata' must be a mapping, not {brief(tree)}")
    return tree


def _matching(pattern: re.Pattern[str], text: str, what: str) -> str:
    if not pattern.fullmatch(text):
        raise DamagedError(f"{what} must match {pattern.pattern}, and is {brief(text)}")
    return text


def _decode_block_size(record: Json) -> int:
    if field(record, "algorithm", str) != ALGORITHM:
        raise TooNewError(f"uses the checksum {brief(record['algorithm'])}")
    size = count(field(record, "size", int), "the block size", limits.MAX_BLOCK_BYTES, limits.MIN_BLOCK_BYTES)
    if size & (size - 1):
        raise DamagedError(f"the block size {size} is not a power of two")
    return size


def _decode_files(records: list[Json]) -> dict[str, FileRecord]:
    files: dict[str, FileRecord] = {}
    for record in records:
        path = check_path(field(record, "path", str))
        file = FileRecord(
            count(record.get("size"), "the size of a file"),
            count(record.get("header_size"), "the size of a header", limits.MAX_HEADER_BYTES, least=10),
            _matching(_HASH, field(record, "header_hash", str), "a hash"),
            count(record.get("table_size"), "the size of a table", limits.MAX_TABLE_BYTES),
            _matching(_HASH, field(record, "table_hash", str), "a hash"),
            count(record["rank"], "a rank") if "rank" in record else None,
        )
        if path in files or path == MANIFEST:
            raise DamagedError(f"the file {path} is listed twice, or is the manifest itself")
        if file.header_size + file.table_size > file.size:
            raise DamagedError(f"the header and table of {path} are larger than the file")
        files[path] = file
    return files


def _decode_values(records: dict[str, Json], paths: list[str]) -> dict[str, Value]:
    for name, record in records.items():
        if len(expect(record, dict, "a value").keys() & {"value", "file", "per_rank"}) != 1:
            raise DamagedError(f"the value {brief(name)} must have one of 'value', 'file' and 'per_rank'")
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
    axes, items = (
        decode_axes(field(record["per_rank"], "mesh", list)),
        field(record["per_rank"], "items", list),
    )
    if len(items) != math.prod(size for _, size in axes):
        raise DamagedError(f"the value {brief(name)} does not have one item for each place of its mesh")
    return PerRankValue(axes, [_decode_item(value_key(name, i), item, paths) for i, item in enumerate(items)])


def _decode_item(key: str, item: Json, paths: list[str]) -> tuple[Blob, int] | None:
    if item is None:
        return None
    if type(item) is not list or len(item) != 2:
        raise DamagedError(f"a per-rank item must be null, or a file number and a rank, not {brief(item)}")
    return Blob(pick(paths, item[0], "file"), key), count(item[1], "a rank")
