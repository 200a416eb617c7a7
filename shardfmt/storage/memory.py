"""`memory://`: files that live as long as this process.

A forked child starts with a copy of the files, and neither side sees what the other does afterwards.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shardfmt.errors import ExistsError, NotFoundError
from shardfmt.storage.base import UPLOAD_MEMORY, Buffer, Listing, Store, join

# A file is entered whole and never changed, and each use of this dict is one atomic step. So there is no
# lock, which a fork could leave held.
_files: dict[str, bytearray] = {}


class MemoryStore(Store):
    """Pickles as its name, not as its content."""

    def __init__(self, root: str) -> None:
        self._root = root

    def url(self, path: str = "") -> str:
        return f"memory://{join(self._root, path)}"

    def child(self, path: str) -> MemoryStore:
        return MemoryStore(join(self._root, path))

    def split(self) -> tuple[MemoryStore, str]:
        folder, _, name = self._root.rpartition("/")
        return MemoryStore(folder), name

    def size(self, path: str) -> int | None:
        data = _files.get(join(self._root, path))
        return None if data is None else len(data)

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        data = _files.get(join(self._root, path))
        if data is None:
            raise NotFoundError(f"{self.url(path)} does not exist")
        rest, total = memoryview(data)[offset:], 0
        for buffer in buffers:
            part = rest[total : total + len(buffer)]
            buffer[: len(part)] = part
            total += len(part)
        return total

    def write(self, path: str, chunks: Iterable[Buffer], size: int, memory: int = UPLOAD_MEMORY) -> None:
        self.publish(path, chunks, size, overwrite=True)

    def publish(
        self, path: str, chunks: Iterable[Buffer], size: int, *, overwrite: bool, memory: int = UPLOAD_MEMORY
    ) -> None:
        data = bytearray()
        for chunk in chunks:
            data += chunk
        if overwrite:
            _files[join(self._root, path)] = data
        elif _files.setdefault(join(self._root, path), data) is not data:
            raise ExistsError(f"{self.url(path)} already exists")

    def list(self, path: str = "") -> Listing:
        below = self.walk(path)
        files = {name: size for name, size in below.items() if "/" not in name}
        return Listing(files, sorted({name.partition("/")[0] for name in below if "/" in name}))

    def walk(self, path: str = "") -> dict[str, int]:
        folder = join(self._root, path)
        prefix = f"{folder}/" if folder else ""
        files = _files.copy()
        return {key[len(prefix) :]: len(files[key]) for key in sorted(files) if key.startswith(prefix)}

    def delete(self, path: str) -> None:
        _files.pop(join(self._root, path), None)
