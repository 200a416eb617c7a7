"""Reads and checks what describes a file: a manifest, a header, a table of hashes."""

import os
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shardfmt.errors import DamagedError, NotFoundError
from shardfmt.format import safetensors
from shardfmt.format.catalogue import Catalogue, FileRecord
from shardfmt.format.coded_table import CodedTable
from shardfmt.format.data_header import DataHeader
from shardfmt.format.file_records import SHARED_FOLDER
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST, decode_manifest
from shardfmt.format.names import RUN_FILE
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.format.versions import refuse_if_newer
from shardfmt.storage import Store
from shardfmt.storage.local import LocalStore

_HEAD_BYTES = 4096  # reaches past the version and the features of a manifest
_TRUSTED_BYTES = 1 << 20  # a buffer of this size costs less than asking whether the file can fill it


class DataFile(NamedTuple):
    """A data file's header, and its table with the hash of every block."""

    header: DataHeader
    table: bytes
    coded: CodedTable | None = None


def read_head(store: Store, path: str, nbytes: int = _HEAD_BYTES) -> bytes:
    """The first `nbytes` of a file, or all of a shorter one."""
    buffer = bytearray(nbytes)
    return bytes(buffer[: store.read_into(path, 0, [memoryview(buffer)])])


def read_manifest_bytes(store: Store) -> bytes:
    """A checkpoint's manifest. One over the limit is damaged, unless a later release wrote it."""
    try:
        return store.read(MANIFEST, MAX_MANIFEST_BYTES)
    except DamagedError:
        head = read_head(store, MANIFEST)
        with reading_file(store.url(MANIFEST)):
            refuse_if_newer(head)
        raise


def read_manifest(store: Store) -> Catalogue:
    data = read_manifest_bytes(store)
    with reading_file(store.url(MANIFEST)):
        return decode_manifest(data)


def read_fully(store: Store, path: str, offset: int, buffers: list[memoryview], nbytes: int) -> None:
    """Read `nbytes` that a checkpoint says are there, so that their absence is damage."""
    try:
        count = store.read_into(path, offset, buffers)
    except NotFoundError:
        raise _missing(store, path) from None
    if count < nbytes:
        raise damaged(store.url(path), "it is cut short")
    if count > nbytes:
        raise damaged(store.url(path), "it is longer than the manifest says")


def _missing(store: Store, path: str) -> DamagedError:
    """An incremental step needs files beside its own folder, which a copy by hand leaves out."""
    if path.startswith(f"{SHARED_FOLDER}/") and store.size(RUN_FILE) is None:
        return DamagedError(
            f"{store.url(path)} is missing. The checkpoint was saved incrementally, and needs files in the "
            f"folder '{SHARED_FOLDER}' of its run. Copy that folder beside the step's, or make a checkpoint "
            "that stands alone with `shardfmt copy RUN/STEP DESTINATION`."
        )
    return damaged(store.url(path), "it is missing")


def read_range(store: Store, path: str, offset: int, nbytes: int) -> bytes:
    data = bytearray(nbytes)
    read_fully(store, path, offset, [memoryview(data)], nbytes)
    return bytes(data)


def run_of_shared(checkpoint: Store, folder: str) -> Store:
    """The run folder that holds `folder`, in which some of a checkpoint's shared files lie.

    A link to a step may lie in the step's own run, or lead into that from elsewhere, such as another run.
    """
    run = checkpoint.split()[0]
    if isinstance(checkpoint, LocalStore) and os.path.islink(checkpoint.url()):
        around_target = LocalStore(checkpoint.resolved()).split()[0]
        if not os.path.lexists(run.url(folder)) and os.path.lexists(around_target.url(folder)):
            return around_target
    return run


def check_size(store: Store, path: str, record: FileRecord) -> None:
    """Check that a file has the size that the manifest records."""
    size = store.size(path)
    if size is None:
        raise _missing(store, path)
    if size != record.size:
        raise damaged(store.url(path), f"it has {size} bytes, and the manifest says {record.size}")


def read_data_file(store: Store, path: str, record: FileRecord, block_size: int) -> DataFile:
    """Read a data file's header and hashes, and check both against the manifest's `record`."""
    if record.header_size + record.table_size > _TRUSTED_BYTES:
        check_size(store, path, record)
    header = read_range(store, path, 0, record.header_size)
    if xxh3_64_hexdigest(header) != record.header_hash:
        fault = "its header does not match the manifest, so it was altered or comes from another checkpoint"
        raise damaged(store.url(path), fault)
    # One byte before the table and one past it, so that the same request proves the file's size.
    tail = bytearray(record.table_size + 2)
    read_fully(store, path, record.size - record.table_size - 1, [memoryview(tail)], record.table_size + 1)
    table = bytes(tail[1:-1])
    if xxh3_64_hexdigest(table) != record.table_hash:
        fault = "its checksums do not match the manifest, so it was altered or comes from another checkpoint"
        raise damaged(store.url(path), fault)
    with reading_file(store.url(path)):
        if record.plain_size is None:
            return DataFile(DataHeader(header, record.size, record.table_size, block_size), table)
        coded = CodedTable(table, record.header_size, record.size - record.table_size)
        hashes = coded.plain_hashes
        return DataFile(DataHeader(header, record.plain_size, len(hashes), block_size), hashes, coded)


def read_safetensors_header(
    store: Store, path: str, size: int
) -> tuple[dict[str, safetensors.Span], dict[str, str]]:
    """The entries and the metadata of a foreign safetensors file of `size` bytes."""
    prefix = read_range(store, path, 0, safetensors.LENGTH_BYTES)
    with reading_file(store.url(path)):
        length = safetensors.header_size(prefix, size)
    header = read_range(store, path, 0, length)
    with reading_file(store.url(path)):
        return safetensors.decode_foreign_header(header, size)
