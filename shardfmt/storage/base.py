"""The interface of a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardfmt.errors import DamagedError, NotFoundError
from shardfmt.storage.activity import report_activity

Buffer = bytes | bytearray | memoryview

UPLOAD_MEMORY = 32 << 20  # what one write may hold in buffers of its own, unless it is told otherwise


class Repeatable:
    """The chunks of a file, which `produce` gives again from the start if a write must begin anew."""

    def __init__(self, produce: Callable[[], Iterable[Buffer]]) -> None:
        self._produce = produce

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._produce())


class Listing(NamedTuple):
    """What lies directly in a folder."""

    files: dict[str, int]
    folders: list[str]


class Store(ABC):
    """A folder, on a disk or elsewhere. Paths are relative to it, with `/` between their parts.

    A store trusts its paths, so callers check those that come from a checkpoint. It raises `NotFoundError`
    only when it knows that a file is absent, and `StorageError` for any other failure. Its methods may be
    called from several threads at once. One that can be slow calls `report_activity` for each request.
    """

    remote = False
    """Whether each request is slow enough that few large ones, made side by side, pay."""

    @abstractmethod
    def url(self, path: str = "") -> str:
        """The absolute path or URI of `path`."""

    @abstractmethod
    def child(self, path: str) -> Store:
        """The store of a folder inside this one."""

    @abstractmethod
    def split(self) -> tuple[Store, str]:
        """The folder above, and this one's name in it. A location that names a file is reached this way."""

    @abstractmethod
    def size(self, path: str) -> int | None:
        """The size of a file, or None if there is no file at `path`."""

    @abstractmethod
    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        """Fill `buffers` in turn from `offset` on. The count returned is short only at the end."""

    @abstractmethod
    def write(self, path: str, chunks: Iterable[Buffer], size: int, memory: int = UPLOAD_MEMORY) -> None:
        """Write a new file of about `size` bytes, front to back, and make it durable.

        A chunk is valid only until the next one is asked for. After a failure, part of the file may remain.
        Unless `chunks` is an iterator, the store may start over with it after a passing fault, and then only
        the last pass counts.
        """

    @abstractmethod
    def publish(
        self, path: str, chunks: Iterable[Buffer], size: int, *, overwrite: bool, memory: int = UPLOAD_MEMORY
    ) -> None:
        """Like `write`, but the file appears whole or not at all. Raises `ExistsError` unless `overwrite`."""

    @abstractmethod
    def list(self, path: str = "") -> Listing:
        """What lies directly in a folder: nothing, if there is no such folder."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

    def check_can_publish(self, *, overwrite: bool) -> None:  # noqa: B027
        """Raise `StorageError` if `publish` cannot work here, so that nobody writes data in vain."""

    @contextmanager
    def for_many_reads(self) -> Iterator[Store]:
        """The same store, for a run of reads through files that do not change meanwhile."""
        yield self

    def is_file(self) -> bool:
        """Whether a file stands where this folder should. In a bucket both can, so nothing is asked there."""
        parent, name = self.split()
        return not self.remote and bool(name) and parent.size(name) is not None

    def resolved(self) -> str:
        """Like `url`, but the same for every name of one place."""
        return self.url()

    def walk(self, path: str = "") -> dict[str, int]:
        """The size of every file below a folder, by its path from that folder."""
        files, folders = self.list(path)
        for folder in folders:
            below = self.walk(join(path, folder))
            files.update({f"{folder}/{name}": size for name, size in below.items()})
        return files

    def delete_tree(self, path: str = "") -> None:
        """Delete a folder and all that is in it."""
        for name in self.walk(path):
            self.delete(join(path, name))

    def read(self, path: str, limit: int) -> bytes:
        """A whole file, which is refused unread if it is larger than `limit`."""
        size = self.size(path)
        while size is not None:
            if size > limit:
                raise DamagedError(f"{self.url(path)} has {size} bytes, and the limit for it is {limit}")
            data = memoryview(bytearray(size + 1))
            count = self.read_into(path, 0, [data])
            if count <= size:
                return bytes(data[:count])
            size = max(self.size(path) or 0, 2 * count)  # a longer file has just replaced it
        raise NotFoundError(f"{self.url(path)} does not exist")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url()!r})"


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def fill_buffers(runs: Iterable[bytes], buffers: Sequence[memoryview]) -> int:
    """Copy the bytes of a download into `buffers`, one after the other. Returns how many came."""
    remaining = iter(buffers)
    target, total = memoryview(b""), 0
    for run in runs:
        total += len(run)
        rest = memoryview(run)
        while rest:
            if not target:
                target = next(remaining)
            count = min(len(rest), len(target))
            if count:
                target[:count] = rest[:count]
                target, rest = target[count:], rest[count:]
        report_activity()
    return total
