"""`hf://OWNER/MODEL[@REVISION][/FOLDER]`: a model repository on the Hugging Face Hub, for reading.

Files are read by range, so nothing is downloaded that is not needed, and nothing is kept on disk.
huggingface_hub finds the endpoint and the token.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn
from urllib.parse import quote, unquote

from shardfmt.errors import NotFoundError, StorageError, UsageError
from shardfmt.storage.activity import report_activity
from shardfmt.storage.base import UPLOAD_MEMORY, Buffer, Listing, Store, fill_buffers, join

_REQUEST_BYTES = 8 << 20  # huggingface_hub holds each answer in memory
_LISTINGS = 3  # how often a branch is listed, if a push comes in between


def open_hub(path: str) -> HubStore:
    """The store of what follows `hf://`. Makes no request."""
    parts = [part for part in path.strip().split("/") if part]
    if parts[:1] == ["models"]:
        del parts[0]
    if len(parts) < 2 or parts[0] in ("datasets", "spaces", "buckets") or {".", ".."} & set(parts):
        raise UsageError("name a model as hf://OWNER/MODEL, or as hf://OWNER/MODEL@REVISION/FOLDER")
    model, _, revision = parts[1].partition("@")
    return HubStore(_Repository(f"{parts[0]}/{model}", unquote(revision)), "/".join(parts[2:]))


class _Repository:
    """A repository, fixed at one commit by its first request, so that a later push cannot mix two models."""

    def __init__(self, name: str, revision: str) -> None:
        self.name = name
        self.url = f"hf://{name}@{quote(revision, safe='')}" if revision else f"hf://{name}"
        self._revision = revision or None
        self._commit = ""
        self._sizes: dict[str, int] | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def sizes(self) -> dict[str, int]:
        """The size of every file, by its path."""
        with self._lock:
            if self._sizes is None:
                self._commit, self._sizes = self._list_files()
            return self._sizes

    def _list_files(self) -> tuple[str, dict[str, int]]:
        """The revision's commit, and its files. A mirror may list a branch only by its name."""
        for _ in range(_LISTINGS):
            with self._translated_errors():
                from huggingface_hub import HfApi, RepoFile

                api = HfApi()
                commit = api.model_info(self.name, revision=self._revision).sha
                entries = api.list_repo_tree(self.name, revision=self._revision, recursive=True)
                sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
                if api.model_info(self.name, revision=self._revision).sha == commit:
                    return str(commit), sizes
        raise StorageError(f"{self.url} keeps changing while it is listed; name a commit, as MODEL@COMMIT")

    def read(self, path: str, start: int, stop: int) -> bytes:
        with self._translated_errors():
            from huggingface_hub import constants, hf_hub_url, utils

            url = hf_hub_url(self.name, path, revision=self._commit)
            headers = {**utils.build_hf_headers(), "range": f"bytes={start}-{stop - 1}"}
            answer = utils.http_backoff(
                "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            )
            utils.hf_raise_for_status(answer)
        data: bytes = answer.content
        report_activity()
        if len(data) != stop - start:
            raise StorageError(f"the Hub sent {len(data)} bytes of {self.url}/{path}, not {stop - start}")
        return data

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            from huggingface_hub import errors
        except ImportError:
            raise UsageError("hf:// needs huggingface_hub: pip install huggingface_hub") from None
        try:
            yield
        except errors.HFValidationError as error:
            raise UsageError(f"{self.url} cannot name a model: {error}") from None
        except errors.GatedRepoError as error:
            raise StorageError(
                f"{self.url} is gated; ask for access on its page, and log in with `hf auth login`"
            ) from error
        except errors.HfHubHTTPError as error:
            # The Hub answers 401 for a repository that is absent or private. A mirror says 404.
            is_absent = isinstance(error, errors.RepositoryNotFoundError) or error.response.status_code == 404
            if not is_absent:
                raise StorageError(f"cannot read {self.url}: {error}") from error
            raise NotFoundError(
                f"the Hub has no {self.url}; check its name, or if it is private, log in with `hf auth login`"
            ) from error
        except Exception as error:  # the HTTP client, and so the class of its errors, depends on the version
            raise StorageError(f"cannot read {self.url}: {error}") from error


class HubStore(Store):
    """A folder of a repository."""

    remote = True

    def __init__(self, repository: _Repository, folder: str) -> None:
        self._repository = repository
        self._folder = folder

    def url(self, path: str = "") -> str:
        return join(self._repository.url, self._folder, path)

    def child(self, path: str) -> HubStore:
        return HubStore(self._repository, join(self._folder, path))

    def split(self) -> tuple[HubStore, str]:
        folder, _, name = self._folder.rpartition("/")
        return HubStore(self._repository, folder), name

    def size(self, path: str) -> int | None:
        return self._repository.sizes().get(join(self._folder, path))

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        size = self.size(path)
        if size is None:
            raise NotFoundError(f"{self.url(path)} does not exist")
        stop = min(offset + sum(map(len, buffers)), size)
        answers = (
            self._repository.read(join(self._folder, path), start, min(start + _REQUEST_BYTES, stop))
            for start in range(offset, stop, _REQUEST_BYTES)
        )
        return fill_buffers(answers, buffers)

    def list(self, path: str = "") -> Listing:
        files, folders = {}, set()
        for name, size in self.walk(path).items():
            if "/" in name:
                folders.add(name.partition("/")[0])
            else:
                files[name] = size
        return Listing(files, sorted(folders))

    def walk(self, path: str = "") -> dict[str, int]:
        folder = join(self._folder, path)
        prefix = f"{folder}/" if folder else ""
        sizes = self._repository.sizes()
        return {name.removeprefix(prefix): size for name, size in sizes.items() if name.startswith(prefix)}

    def write(self, path: str, chunks: Iterable[Buffer], size: int, memory: int = UPLOAD_MEMORY) -> None:
        self._refuse_change()

    def publish(
        self, path: str, chunks: Iterable[Buffer], size: int, *, overwrite: bool, memory: int = UPLOAD_MEMORY
    ) -> None:
        self._refuse_change()

    def delete(self, path: str) -> None:
        self._refuse_change()

    def _refuse_change(self) -> NoReturn:
        raise UsageError(f"{self.url()} can only be read; write to a folder, and send that with `hf upload`")
