"""Makes a save visible by publishing its manifest, or takes it back."""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from shardfmt.engine.write.remains import clear_remains, delete_data, in_use
from shardfmt.errors import (
    CheckpointError,
    ExistsError,
    NotFoundError,
    StorageError,
    UsageError,
    list_some,
    warn,
)
from shardfmt.format.file_records import shared_folder
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.names import RUN_FILE
from shardfmt.storage import Store
from shardfmt.storage.visibility import wait_for_files

_log = logging.getLogger(__name__)


def new_save_id() -> str:
    return os.urandom(8).hex()  # not the `random` module, whose state belongs to the trainer


def data_folder(save_id: str) -> str:
    """The folder, within a checkpoint, that holds the data files of one save."""
    return f"data-{save_id}"


def is_data_folder(name: str) -> bool:
    return re.fullmatch(r"data-[0-9a-f]{16}", name) is not None


def check_destination(store: Store, overwrite: bool) -> None:
    """Raise unless a checkpoint may be saved to `store`."""
    if store.is_file():
        raise UsageError(f"{store.url()} is a file, and a checkpoint is a folder")
    if store.size(RUN_FILE) is not None:  # a manifest there would hide all of its steps
        raise UsageError(f"{store.url()} is a run folder; save with its CheckpointManager, or elsewhere")
    if not overwrite and store.size(MANIFEST) is not None:
        raise _exists(store)
    store.check_can_publish(overwrite=overwrite)


def _exists(store: Store) -> ExistsError:
    return ExistsError(
        f"{store.url()} already holds a checkpoint; choose another place, or ask to overwrite it"
    )


def _await_files(store: Store, folder: str, sizes: Mapping[str, int], timeout: float) -> None:
    if unseen := wait_for_files(store, folder, sizes, timeout):
        raise StorageError(
            f"{store.url(folder)} does not show {list_some(unseen)} as written. If the ranks do not share "
            "this folder, save to one that they do, or pass node_local=True"
        )


class Commit:
    """One save to `store`, as the rank that publishes it sees it.

    With `shares_files`, the save may also write to the shared folder of the run around `store`.
    """

    def __init__(self, store: Store, save_id: str, overwrite: bool, shares_files: bool = False) -> None:
        self._shares_files = shares_files
        self.folder = data_folder(save_id)
        self._store = store
        self._overwrite = overwrite
        self._may_be_visible = False

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Wrap the whole save in this. It first frees the space of killed saves to the same folder.

        On a failure it removes this save's data, unless the manifest may have been published.
        """
        if not self._store.remote:
            clear_remains(self._store, filter(is_data_folder, self._store.list().folders))
        with in_use(self._store, self.folder):
            try:
                yield
            except BaseException:
                if not self._may_be_visible:
                    with suppress(CheckpointError):
                        self._store.delete_tree(self.folder)
                        if self._shares_files:
                            self._store.split()[0].delete_tree(shared_folder(self.folder))
                raise

    def publish(
        self,
        manifest: bytes,
        sizes: Mapping[str, int],
        timeout: float = math.inf,
        shared_sizes: Mapping[str, int] | None = None,
    ) -> None:
        """Commit, once every data file is seen here at its size. Then drop the data that this replaces.

        `sizes` go by name within the data folder, and `shared_sizes` by path from the run folder.
        """
        _await_files(self._store, self.folder, sizes, timeout)
        by_folder: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for path, size in (shared_sizes or {}).items():
            folder, _, name = path.rpartition("/")
            by_folder[folder][name] = size
        for folder, in_folder in by_folder.items():
            _await_files(self._store.split()[0], folder, in_folder, timeout)
        replaced = self._committed_folder() if self._overwrite else None
        if replaced is None:
            self._publish(manifest)
            return
        with in_use(self._store, replaced):  # a kill just after the commit leaves it for the next save
            self._publish(manifest)
            try:
                delete_data(self._store, replaced)
            except CheckpointError as error:
                warn(f"the checkpoint is saved, but the data that it replaces remains: {error}")

    def _publish(self, manifest: bytes) -> None:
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
        _log.info("committed %s", self._store.url())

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
