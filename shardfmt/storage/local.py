"""Folders on a local or network file system.

As a store, it needs no mmap, truncation, seeking on write, links or renaming of folders, which some mounts
lack. Only `allocate` and `write_at` do, and their caller can do without them. It does need to rename a file.
"""

from __future__ import annotations

import copy
import errno
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import cast

from shardfmt.errors import DamagedError, ExistsError, NotFoundError, StorageError
from shardfmt.storage.activity import report_activity
from shardfmt.storage.base import UPLOAD_MEMORY, Buffer, Listing, Store, join
from shardfmt.storage.drafts import draft_name

_ABSENT = (FileNotFoundError, NotADirectoryError)
_UNSUPPORTED = {
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EPERM,
    errno.EACCES,
    errno.EXDEV,
    errno.EMLINK,
}
_CANNOT_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EPERM}
_WORTH_A_TRIAL_BYTES = 16 << 20
_MAX_BUFFERS = 1024  # IOV_MAX on Linux and macOS
_SMALL_BYTES, _JOINED_BYTES = 64 << 10, 256 << 10
_WRITEBACK_BYTES = 8 << 20
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE, which neither waits nor takes the errors that fsync must see


class LocalStore(Store):
    """A folder, by its absolute path."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._kept: dict[int, tuple[str, int]] | None = None  # each thread's last file, and its descriptor

    def url(self, path: str = "") -> str:
        return os.path.join(self._root, path) if path else self._root

    def resolved(self) -> str:
        return os.path.realpath(self._root)

    def child(self, path: str) -> LocalStore:
        return LocalStore(self.url(path))

    def split(self) -> tuple[LocalStore, str]:
        folder, name = os.path.split(self._root)
        return LocalStore(folder), name

    def size(self, path: str) -> int | None:
        with _translated("read", self.url(path)), suppress(*_ABSENT):
            status = os.stat(self.url(path))
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        return None

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        kept = {} if self._kept is None else self._kept
        report_activity()
        try:
            return _read(self._descriptor(path, kept), offset, list(buffers))
        except _ABSENT:
            raise NotFoundError(f"{self.url(path)} does not exist") from None
        except OSError as error:
            if error.errno in (errno.EISDIR, errno.ESPIPE, errno.ELOOP, errno.ENAMETOOLONG):
                raise DamagedError(f"{self.url(path)} is not a regular file") from None
            raise _failure("read", self.url(path), error) from error
        finally:
            if kept is not self._kept:
                _close_all(kept)

    def _descriptor(self, path: str, kept: dict[int, tuple[str, int]]) -> int:
        thread = threading.get_ident()
        if thread in kept and kept[thread][0] != path:
            os.close(kept.pop(thread)[1])
        if thread not in kept:  # a pipe in a file's place must not hang
            kept[thread] = (path, os.open(self.url(path), os.O_RDONLY | os.O_NONBLOCK))
            if kept is self._kept:
                with suppress(AttributeError, OSError):  # it only widens the read-ahead, where there is any
                    os.posix_fadvise(kept[thread][1], 0, 0, os.POSIX_FADV_SEQUENTIAL)
        return kept[thread][1]

    @contextmanager
    def for_many_reads(self) -> Iterator[Store]:
        """The kernel reads ahead only in a file that stays open, and on a network, opening is slow."""
        keeping = copy.copy(self)
        keeping._kept = {}
        try:
            yield keeping
        finally:
            _close_all(keeping._kept)

    def write(self, path: str, chunks: Iterable[Buffer], size: int, memory: int = UPLOAD_MEMORY) -> None:
        file = self.url(path)
        with _translated("write", file):
            _write(file, chunks)
            _sync_folder(os.path.dirname(file))

    def publish(
        self, path: str, chunks: Iterable[Buffer], size: int, *, overwrite: bool, memory: int = UPLOAD_MEMORY
    ) -> None:
        if size >= _WORTH_A_TRIAL_BYTES:
            self.child(os.path.dirname(path)).check_can_publish(overwrite=overwrite)
        draft = join(os.path.dirname(path), draft_name())
        try:
            with _translated("write", self.url(path)):
                _write(self.url(draft), chunks)
            self.rename(draft, path, overwrite=overwrite)
        except BaseException:
            with suppress(OSError):
                os.unlink(self.url(draft))
            raise

    def check_can_publish(self, *, overwrite: bool) -> None:
        """Tries it with an empty file, in the nearest folder that exists. Other faults show when writing."""
        folder = self._root
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        first, second = os.path.join(folder, draft_name()), os.path.join(folder, draft_name())
        try:
            with suppress(OSError):
                os.close(os.open(first, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
                _rename(first, second, overwrite)
        finally:
            for file in (first, second):
                with suppress(OSError):
                    os.unlink(file)

    def rename(self, draft: str, path: str, *, overwrite: bool) -> None:
        """Give a finished draft its name in the same folder, atomically and durably."""
        with _translated("write", self.url(path)):
            _rename(self.url(draft), self.url(path), overwrite)
            with suppress(OSError):
                os.unlink(self.url(draft))
            _sync_folder(os.path.dirname(self.url(path)))

    def allocate(self, path: str, size: int) -> None:
        """Make a new file of `size` zeros, for several processes to fill."""
        self.write(path, [], 0)
        with _translated("write", self.url(path)):
            os.truncate(self.url(path), size)

    def write_at(self, path: str, offset: int, chunks: Iterable[Buffer]) -> None:
        """Write part of a file that exists, and make it durable."""
        with _translated("write", self.url(path)):
            _fill(os.open(self.url(path), os.O_WRONLY), offset, chunks)

    def list(self, path: str = "") -> Listing:
        listing = Listing({}, [])
        with _translated("list", self.url(path)), suppress(*_ABSENT), os.scandir(self.url(path)) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                try:
                    if entry.is_dir():
                        listing.folders.append(entry.name)
                    elif entry.is_file():
                        listing.files[entry.name] = entry.stat().st_size
                except _ABSENT:
                    pass  # deleted since the folder was read
                except OSError:
                    if not entry.is_symlink():  # a link in a circle, or into a forbidden place, leads nowhere
                        raise
                report_activity()
        return listing

    def walk(self, path: str = "") -> dict[str, int]:
        """Does not follow links to folders below `path`, which could lead in a circle."""
        files, folders = self.list(path)
        for folder in folders:
            if not os.path.islink(self.url(join(path, folder))):
                files.update({f"{folder}/{name}": n for name, n in self.walk(join(path, folder)).items()})
        return files

    def delete(self, path: str) -> None:
        with _translated("delete", self.url(path)), suppress(*_ABSENT):
            os.unlink(self.url(path))
            _sync_folder(os.path.dirname(self.url(path)))  # a manifest must be gone before its data goes

    def delete_tree(self, path: str = "") -> None:
        """Removes links, never what they lead to."""
        folder = self.url(path)
        with _translated("delete", folder), suppress(*_ABSENT):
            if os.path.islink(folder) or not os.path.isdir(folder):
                os.unlink(folder)
                return
            for name in os.listdir(folder):
                self.delete_tree(join(path, name))
            os.rmdir(folder)


def _failure(action: str, file: str, error: OSError) -> StorageError:
    return StorageError(f"cannot {action} {file}: {error.strerror or error}")


@contextmanager
def _translated(action: str, file: str) -> Iterator[None]:
    """Wraps one request: reports it as activity, and turns its failure into one of our errors."""
    report_activity()
    try:
        yield
    except OSError as error:
        raise _failure(action, file, error) from error


def _close_all(kept: dict[int, tuple[str, int]]) -> None:
    for _, descriptor in kept.values():
        os.close(descriptor)


def _read(descriptor: int, offset: int, buffers: list[memoryview]) -> int:
    total = first = 0
    while first < len(buffers):
        batch = buffers[first : first + _MAX_BUFFERS]
        count = os.preadv(descriptor, batch, offset + total)
        if count == 0 and any(map(len, batch)):
            break
        total += count
        if count == sum(map(len, batch)):
            first += len(batch)
            continue
        for buffer in batch:
            if count < len(buffer):
                buffers[first] = buffer[count:]
                break
            count -= len(buffer)
            first += 1
    return total


def _write(file: str, chunks: Iterable[Buffer]) -> None:
    make_folder(os.path.dirname(file))
    _fill(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), 0, chunks)


def _fill(descriptor: int, offset: int, chunks: Iterable[Buffer]) -> None:
    """Write from `offset` on, sync, and close."""
    try:
        if offset:  # some mounts cannot seek at all
            os.lseek(descriptor, offset, os.SEEK_SET)
        written = started = offset
        for chunk in _coalesced(chunks):
            rest = memoryview(chunk)
            written += len(rest)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            if written - started >= _WRITEBACK_BYTES:
                _writeback()(descriptor, started, written - started, _START_WRITING)
                started = written
            report_activity()
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _coalesced(chunks: Iterable[Buffer]) -> Iterator[Buffer]:
    """Joins small chunks, since a copy costs less than a system call."""
    joined, used = memoryview(bytearray(_JOINED_BYTES)), 0
    for chunk in chunks:
        small = len(chunk) <= _SMALL_BYTES
        if used and (not small or used + len(chunk) > _JOINED_BYTES):
            yield joined[:used]
            used = 0
        if small:
            joined[used : used + len(chunk)] = chunk
            used += len(chunk)
        else:
            yield chunk
    yield joined[:used]


@cache
def _writeback() -> Callable[[int, int, int, int], object]:
    """Linux's call to start the disk on a range, so that the sync finds little left. It is a hint."""
    import ctypes

    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is None:
        return lambda *_: None
    function.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return cast(Callable[..., object], function)


def make_folder(folder: str) -> None:
    """Make a folder and those above it, durably."""
    if not os.path.isdir(folder):
        make_folder(os.path.dirname(folder))
        with suppress(FileExistsError):
            os.mkdir(folder)
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _rename(draft: str, file: str, overwrite: bool) -> None:
    try:
        if overwrite:
            os.replace(draft, file)
        else:
            _rename_if_absent(draft, file)
    except OSError as error:
        # A refusal to replace a file may be about that file. One to take a free name is about the mount.
        if error.errno in _CANNOT_RENAME and not os.path.lexists(file):
            raise StorageError(
                f"cannot write in {os.path.dirname(file)}: its file system cannot rename a file "
                f"({error.strerror}), which a safe commit needs. If it is a mounted bucket, as with "
                "Mountpoint for S3, give the bucket's URI instead, such as s3://BUCKET/FOLDER"
            ) from error
        raise


def _rename_if_absent(draft: str, file: str) -> None:
    try:
        os.link(draft, file)
    except FileExistsError:
        if not os.path.samefile(draft, file):  # NFS reports a link that it made on an earlier try
            raise ExistsError(f"{file} already exists") from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # Without links, two writers that finish in the same instant can both succeed. Either file is whole.
        if os.path.lexists(file):
            raise ExistsError(f"{file} already exists") from None
        os.rename(draft, file)
