"""Folders in S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import GenericError

from shardfmt.errors import DamagedError
from shardfmt.storage.base import UPLOAD_MEMORY, Buffer, Listing, Store, fill_buffers, join
from shardfmt.storage.cloud.bucket import Bucket, Unsettled
from shardfmt.storage.cloud.faults import is_absent, is_passing
from shardfmt.storage.cloud.upload import Upload

if TYPE_CHECKING:
    from obstore import ObjectMeta

_ARRIVAL = 256 << 10  # an answer is passed on in runs of about this size, while they are still in cache


class CloudStore(Store):
    """One that was opened from a URI pickles without credentials, and takes them from its new process."""

    remote = True

    def __init__(self, bucket: Bucket, root: str) -> None:
        self._bucket = bucket
        self._root = root

    def url(self, path: str = "") -> str:
        return self._bucket.url(join(self._root, path))

    def child(self, path: str) -> CloudStore:
        return CloudStore(self._bucket, join(self._root, path))

    def split(self) -> tuple[CloudStore, str]:
        folder, _, name = self._root.rpartition("/")
        return CloudStore(self._bucket, folder), name

    def size(self, path: str) -> int | None:
        found = self._bucket.head(join(self._root, path))
        return None if found is None else found.meta["size"]

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        client, key = self._bucket.client, join(self._root, path)
        stop = offset + sum(map(len, buffers))

        def request() -> int:
            if stop == offset:
                obstore.head(client, key)
                return 0
            try:
                answer = obstore.get(client, key, options={"range": (offset, stop)})
            except GenericError as error:
                # Servers refuse a range that starts at or past the end, each in its own way.
                if not is_passing(error) and obstore.head(client, key)["size"] <= offset:
                    return 0
                raise
            promised = answer.range[1] - offset
            return _checked(fill_buffers(answer.stream(_ARRIVAL), buffers), promised)

        return self._bucket.fetch(key, request)

    def read(self, path: str, limit: int) -> bytes:
        key = join(self._root, path)

        def request() -> bytes:
            answer = obstore.get(self._bucket.client, key)
            size = answer.meta["size"]
            if size > limit:
                raise DamagedError(f"{self.url(path)} has {size} bytes, and the limit for it is {limit}")
            if size == 0:  # SeaweedFS gives this for a folder too
                obstore.head(self._bucket.client, key)
            data = bytes(answer.bytes())
            _checked(len(data), size)
            return data

        return self._bucket.fetch(key, request)

    def write(self, path: str, chunks: Iterable[Buffer], size: int, memory: int = UPLOAD_MEMORY) -> None:
        self.publish(path, chunks, size, overwrite=True, memory=memory)

    def publish(
        self, path: str, chunks: Iterable[Buffer], size: int, *, overwrite: bool, memory: int = UPLOAD_MEMORY
    ) -> None:
        Upload(self._bucket, join(self._root, path), overwrite).run(chunks, size, memory)

    def list(self, path: str = "") -> Listing:
        key = join(self._root, path)
        found = self._bucket.attempt(
            "list", key, lambda: obstore.list_with_delimiter(self._bucket.client, key)
        )
        folders = (_relative(key, folder) for folder in found["common_prefixes"])
        return Listing(_files(key, found["objects"]), sorted(filter(None, folders)))

    def walk(self, path: str = "") -> dict[str, int]:
        key = join(self._root, path)
        return _files(
            key, self._bucket.attempt("list", key, lambda: obstore.list(self._bucket.client, key).collect())
        )

    def delete(self, path: str) -> None:
        key = join(self._root, path)

        def request() -> None:
            try:
                obstore.delete(self._bucket.client, key)
            except FileNotFoundError as error:
                if not is_absent(error):
                    raise

        self._bucket.attempt("delete", key, request)

    def delete_tree(self, path: str = "") -> None:
        key = join(self._root, path)

        def request() -> None:
            keys = [join(key, name) for name in self.walk(path)]
            try:
                obstore.delete(self._bucket.client, keys)  # in batches, where the service has them
            except FileNotFoundError as error:
                if not is_absent(error):
                    raise
                raise Unsettled("its files are being deleted by someone else") from None

        self._bucket.attempt("delete", key, request)


def _checked(count: int, promised: int) -> int:
    """A cut answer must not pass for a short file, which would be taken for damage."""
    if count != promised:
        raise Unsettled(f"the server sent {count} of {promised} bytes")
    return count


def _relative(folder: str, key: str) -> str:
    return key[len(folder) + 1 :] if folder else key


def _files(folder: str, objects: Iterable[ObjectMeta]) -> dict[str, int]:
    """Leaves out the empty objects by which consoles and mounts mark a folder."""
    sizes = {_relative(folder, found["path"]): found["size"] for found in objects}
    folders = {name[:at] for name in sizes for at, letter in enumerate(name) if letter == "/"}
    return {name: size for name, size in sorted(sizes.items()) if name and (size or name not in folders)}
