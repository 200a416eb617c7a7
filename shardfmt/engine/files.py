"""Reads and checks what describes a file: a manifest, a header, a table of hashes."""

from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shardfmt.errors import NotFoundError
from shardfmt.format import safetensors
from shardfmt.format.catalogue import Catalogue, FileRecord
from shardfmt.format.header import DataHeader
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST, decode_manifest
from shardfmt.format.strict_json import blame, damaged
from shardfmt.storage import Store

_TRUSTED_BYTES = 1 << 20  # a buffer of this size costs less than asking whether the file can fill it


class DataFile(NamedTuple):
    header: DataHeader
    table: bytes


def read_manifest(store: Store) -> Catalogue:
    data = store.read(MANIFEST, MAX_MANIFEST_BYTES)
    with blame(store.url(MANIFEST)):
        return decode_manifest(data)


def read_fully(store: Store, path: str, offset: int, buffers: list[memoryview], nbytes: int) -> None:
    """Read `nbytes` that a checkpoint says are there, so that their absence is damage."""
    try:
        count = store.read_into(path, offset, buffers)
    except NotFoundError:
        raise damaged(store.url(path), "it is missing") from None
    if count != nbytes:
        fault = "it is cut short" if count < nbytes else "it is longer than the manifest says"
        raise damaged(store.url(path), fault)


def read_range(store: Store, path: str, offset: int, nbytes: int) -> bytes:
    data = bytearray(nbytes)
    read_fully(store, path, offset, [memoryview(data)], nbytes)
    return bytes(data)


def check_size(store: Store, path: str, record: FileRecord) -> None:
    size = store.size(path)
    if size != record.size:
        fault = (
            "it is missing" if size is None else f"it has {size} bytes, and the manifest says {record.size}"
        )
        raise damaged(store.url(path), fault)


def read_data_file(store: Store, path: str, record: FileRecord, block_size: int) -> DataFile:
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
    with blame(store.url(path)):
        return DataFile(DataHeader(header, record.size, record.table_size, block_size), table)


def read_safetensors_header(
    store: Store, path: str, size: int
) -> tuple[dict[str, safetensors.Span], dict[str, str]]:
    """The entries and the metadata of a foreign safetensors file of `size` bytes."""
    prefix = read_range(store, path, 0, safetensors.LENGTH_BYTES)
    with blame(store.url(path)):
        length = safetensors.header_size(prefix, size)
    header = read_range(store, path, 0, length)
    with blame(store.url(path)):
        return safetensors.decode_header(header, size)
