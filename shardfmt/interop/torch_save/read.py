"""Reads the object in a `torch.save` file, with no torch. Tensors stay where they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from shardfmt.engine.read.headers import read_range
from shardfmt.engine.threads import run_all
from shardfmt.errors import NotFoundError, UnsupportedError
from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import reading_file, short_repr
from shardfmt.interop.torch_save.allow_list import Refused, typed
from shardfmt.interop.torch_save.legacy import LEGACY_MAGIC, read_legacy
from shardfmt.interop.torch_save.legacy_tar import TAR_HEAD_BYTES, is_tar, read_tar
from shardfmt.interop.torch_save.tensors import TENSOR_NAMES, FileStorage
from shardfmt.interop.torch_save.tensors import FileTensor as FileTensor
from shardfmt.interop.torch_save.unpickler import MAX_PICKLE_BYTES, unpickle
from shardfmt.interop.torch_save.zip import ZIP_MAGIC, Archive
from shardfmt.storage import Store

REMOTE_THREADS = 16  # for reads of a few bytes each, where latency is all

_MAGIC_WITHIN = 32  # bytes
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def small_read_threads(store: Store) -> int:
    """How many threads to use for many reads of a few bytes."""
    return REMOTE_THREADS if store.remote else 1


def read_torch_file(
    store: Store,
    path: str,
    offset: int = 0,
    size: int | None = None,
    *,
    allowed: Mapping[str, object] | None = None,
) -> Any:
    """What `torch.save` wrote to `path`, or to `size` bytes of it from `offset` on.

    Each tensor is a `FileTensor` that lies within the file, and each object of a class that is not on the
    allow-list is a `Refused`. A `torch.Size` comes as a tuple, a device as text, and a dtype as a `DType`.
    `allowed` adds to the allow-list, as `allow_list.records` does.
    """
    if size is None:  # only a whole file can be in the old format
        whole = store.size(path)
        if whole is None:
            raise NotFoundError(f"{store.url(path)} does not exist")
        size = max(whole - offset, 0)
        names = {**TENSOR_NAMES, **(allowed or {})}
        kind = container_of(store, path, offset, size)
        if kind == "pickles":
            return read_legacy(store, path, offset, size, names, small_read_threads(store))
        if kind == "tar":
            return read_tar(store, path, offset, size, names)
    return read_archive(Archive(store, path, offset, size), allowed)


def container_of(store: Store, path: str, offset: int, size: int) -> Literal["zip", "pickles", "tar"]:
    """Which of the three containers that `torch.save` has had a file is in. A plain pickle is refused."""
    head = read_range(store, path, offset, min(size, TAR_HEAD_BYTES))
    if head.startswith(_PICKLE_STARTS):
        if LEGACY_MAGIC not in head[:_MAGIC_WITHIN] and len(head) >= _MAGIC_WITHIN:
            raise UnsupportedError(
                f"{store.url(path)} is a plain pickle, not a file of torch.save; if you trust it, load it "
                "with pickle and save it with torch.save"
            )
        return "pickles"
    if is_tar(head) and not head.startswith(ZIP_MAGIC):
        return "tar"
    return "zip"


def read_archive(archive: Archive, allowed: Mapping[str, object] | None = None) -> Any:
    """Like `read_torch_file`, for a zip archive that is already open."""
    _check_kind(archive)
    data = archive.read("data.pkl", MAX_PICKLE_BYTES)
    names = [name for name in archive.records if name.startswith("data/")]
    extents = dict(zip(names, run_all(archive.locate, names, small_read_threads(archive.store)), strict=True))

    def storage(identity: object) -> Refused:
        tag, kind, key, _, count = typed(identity, tuple)
        name = f"data/{typed(key, str)}"
        if tag != "storage" or name not in extents:
            raise ValueError("it refers to a storage that the file lacks")
        if type(kind) is Refused:
            return kind
        start, nbytes = extents[name]
        if typed(count, int) * typed(kind, DType).itemsize != nbytes:
            raise ValueError(f"the storage {short_repr(key)} has another size than its record")
        crc = archive.records[name].CRC
        return FileStorage(dtype=kind, file=archive.path, offset=start, nbytes=nbytes, crc=crc)

    with reading_file(archive.url):
        return unpickle(data, {**TENSOR_NAMES, **(allowed or {})}, storage)


def _check_kind(archive: Archive) -> None:
    if "constants.pkl" in archive.records:
        raise UnsupportedError(
            f"{archive.url} is a TorchScript program, not a state dict; save "
            "torch.jit.load(path).state_dict() with torch.save"
        )
    if "data.pkl" not in archive.records:
        raise UnsupportedError(
            f"{archive.url} is a zip archive, but not one from torch.save: it has no data.pkl"
        )
    if "byteorder" in archive.records and archive.read("byteorder", 64) != b"little":
        raise UnsupportedError(
            f"{archive.url} comes from a big-endian machine; load it with torch.load and save it again"
        )
