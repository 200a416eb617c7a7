"""A manifest's list of data files, and the features that they need."""

import re
from collections.abc import Collection, Mapping

from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format import limits
from shardfmt.format.catalogue import FileRecord
from shardfmt.format.coded_table import ROW_BYTES
from shardfmt.format.names import MANIFEST, check_path
from shardfmt.format.strict_json import Json, count, field, matching, pick, short_repr
from shardfmt.format.versions import CODED, DELTA, SHARED

CODEC = "planes-zstd"
SHARED_FOLDER = "shared"  # in a run folder, for the files that several checkpoints use

_HASH = re.compile(r"[0-9a-f]{16}")


def stored_name(name: str, coded: bool) -> str:
    """The name of a planned file on storage. A coded file must not look like a safetensors file."""
    if coded and name.endswith(".safetensors"):
        return f"{name.removesuffix('.safetensors')}.coded"
    return name


def stored_sizes(files: Mapping[str, FileRecord]) -> dict[str, int]:
    """The size of each planned file that lies in the save's own data folder, by its name there."""
    return {
        stored_name(name, record.plain_size is not None): record.size
        for name, record in files.items()
        if not record.shared
    }


def shared_folder(folder: str) -> str:
    """Where the save with the data folder `folder` puts its new bases, from the run folder."""
    return f"{SHARED_FOLDER}/{folder}"


def stored_path(name: str, record: FileRecord, folder: str) -> str:
    """The path in the manifest of a file that a save has planned, or of an earlier save's that it shares."""
    if record.shared and name.startswith(f"{SHARED_FOLDER}/"):
        return name
    if record.shared:
        folder = shared_folder(folder)
    return f"{folder}/{stored_name(name, record.plain_size is not None)}"


def shared_sizes(files: Mapping[str, FileRecord], folder: str) -> dict[str, int]:
    """The size of each shared file, by its path from the run folder."""
    return {stored_path(name, record, folder): record.size for name, record in files.items() if record.shared}


def features_of(files: Collection[FileRecord]) -> list[str]:
    """What a reader must know to read these files."""
    used = {
        CODED: any(record.plain_size is not None for record in files),
        DELTA: any(record.base is not None for record in files),
        SHARED: any(record.shared for record in files),
    }
    return [feature for feature, is_used in used.items() if is_used]


def encode_files(files: Mapping[str, FileRecord], folder: str) -> list[Json]:
    indices = {name: index for index, name in enumerate(files)}
    encoded = []
    for name, record in files.items():
        item: dict[str, Json] = {
            "path": stored_path(name, record, folder),
            "size": record.size,
            "header_size": record.header_size,
            "header_hash": record.header_hash,
            "table_size": record.table_size,
            "table_hash": record.table_hash,
        }
        if record.rank is not None:
            item["rank"] = record.rank
        if record.plain_size is not None:
            item["coded"] = {"codec": CODEC, "plain_size": record.plain_size}
        if record.base is not None:
            item["base"] = indices[record.base]
        if record.shared:
            item["shared"] = True
        encoded.append(item)
    return encoded


def decode_files(items: list[Json], features: Collection[str]) -> dict[str, FileRecord]:
    """The records by path. A member counts only under its feature, since format 1.0 ignores it."""
    paths = [check_path(field(item, "path", str)) for item in items]
    files: dict[str, FileRecord] = {}
    for path, item in zip(paths, items, strict=True):
        if path in files or path == MANIFEST:
            raise DamagedError(f"the file {path} is listed twice, or is the manifest itself")
        record = _decode_plain(path, item)
        if CODED in features and "coded" in item:
            record = record._replace(plain_size=_decode_plain_size(path, record, field(item, "coded", dict)))
        if DELTA in features and "base" in item:
            record = record._replace(base=pick(paths, item["base"], "file"))
        if SHARED in features and field(item, "shared", bool, False):
            if not path.startswith(f"{SHARED_FOLDER}/"):
                raise DamagedError(f"the shared file {path} does not lie in the folder {SHARED_FOLDER}")
            record = record._replace(shared=True)
        files[path] = record
    for path, record in files.items():
        if record.base is not None and (record.plain_size is None or files[record.base].base is not None):
            raise DamagedError(f"{path} has a base, so it must be coded, and its base must have none")
    return files


def _decode_plain(path: str, item: Json) -> FileRecord:
    record = FileRecord(
        count(item.get("size"), "the size of a file"),
        count(item.get("header_size"), "the size of a header", limits.MAX_HEADER_BYTES, least=10),
        matching(_HASH, field(item, "header_hash", str), "a hash"),
        count(item.get("table_size"), "the size of a table", limits.MAX_TABLE_BYTES),
        matching(_HASH, field(item, "table_hash", str), "a hash"),
        count(item["rank"], "a rank") if "rank" in item else None,
    )
    if record.header_size + record.table_size > record.size:
        raise DamagedError(f"the header and table of {path} are larger than the file")
    return record


def _decode_plain_size(path: str, record: FileRecord, coded: Json) -> int:
    if field(coded, "codec", str) != CODEC:
        raise TooNewError(f"uses the codec {short_repr(coded['codec'])}")
    if record.table_size % ROW_BYTES:
        raise DamagedError(f"the table of {path} is not a whole number of rows of {ROW_BYTES} bytes")
    return count(coded.get("plain_size"), "the plain size of a file")
