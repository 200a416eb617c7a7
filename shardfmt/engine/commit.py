"""Makes a save visible by publishing its manifest, or takes it back."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from shardfmt.errors import CheckpointError, ExistsError, NotFoundError, StorageError, UsageError, some, warn
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.run import RUN_FILE
from shardfmt.storage import Store

VISIBILITY_SECONDS = 10.0  # how long a network file system may take to show one client what another wrote


def new_save_id() -> str:
    return os.urandom(8).hex()  # not the `random` module, whose state belongs to the trainer


def data_folder(save_id: str) -> str:
    return f"data-{save_id}"


def check_destination(store: Store, overwrite: bool) -> None:
    if store.is_file():
        raise UsageError(f"{store.url()} is a file, and a checkpoint is a folder")
    if store.size(RUN_FILE) is not None:  # a manifest there would hide all of its steps
        raise UsageError(f"{store.url()} is a run folder; save with its CheckpointManager, or elsewhere")
    if not overwrite and store.size(MANIFEST) is not None:
        raise _exists(store)


def _exists(store: Store) -> ExistsError:
    return ExistsError(
        f"{store.url()} already holds a checkpoint; choose another place, or ask to overwrite it"
    )


class Commit:
    """One save to `store`, as the rank that publishes it sees it."""

    def __init__(self, store: Store, save_id: str, overwrite: bool) -> None:
        self.folder = data_folder(save_id)
        self._store = store
        self._overwrite = overwrite
        self._may_be_visible = False

    @contextmanager
    def guard(self) -> Iterator[None]:
        """On a failure, remove the data unless the manifest may have been published."""
        try:
            yield
        except BaseException:
            if not self._may_be_visible:
                with suppress(CheckpointError):
                    self._store.delete_tree(self.folder)
            raise

    def publish(
        self, manifest: bytes, sizes: Mapping[str, int], patience: float = VISIBILITY_SECONDS
    ) -> None:
        """Commit, once every data file is seen here at its size. Then drop the data that this replaces."""
        self._await(sizes, patience)
        replaced = self._committed_folder() if self._overwrite else None
        self._may_be_visible = True
        try:
            self._store.publish(MANIFEST, [manifest], len(manifest), overwrite=self._overwrite)
        except ExistsError:
            if self._committed_folder() != self.folder:  # else a retried request met its own first try
                self._may_be_visible = False
                raise _exists(self._store) from None
        except StorageError:
            if not self._store.remote:  # a request that failed may still land later
                with suppress(CheckpointError):
                    self._may_be_visible = self._committed_folder() == self.folder
            raise
        if replaced is not None:
            try:
                self._store.delete_tree(replaced)
            except CheckpointError as error:
                warn(f"the checkpoint is saved, but the data that it replaces remains: {error}")

    def _await(self, sizes: Mapping[str, int], patience: float) -> None:
        deadline = time.monotonic() + patience
        while sizes:
            seen = self._store.list(self.folder).files
            sizes = {name: size for name, size in sizes.items() if seen.get(name) != size}
            sizes = {
                name: size
                for name, size in sizes.items()
                if self._store.size(f"{self.folder}/{name}") != size
            }
            if sizes and time.monotonic() > deadline:
                raise StorageError(
                    f"{self._store.url(self.folder)} does not show {some(sizes)} as written. If the ranks do "
                    "not share this folder, save to one that they do, or pass node_local=True"
                )
            time.sleep(0.1 if sizes else 0)

    def _committed_folder(self) -> str | None:
        """The data folder of the manifest that is there now. Other data may belong to a save in progress."""
        if (self._store.size(MANIFEST) or 0) > MAX_MANIFEST_BYTES:
            return None
        try:
            head = self._store.read(MANIFEST, MAX_MANIFEST_BYTES)[:512]
        except NotFoundError:
            return None
        found = re.search(rb'"id":"([0-9a-f]{16})"', head)
        return data_folder(found[1].decode()) if found else None
