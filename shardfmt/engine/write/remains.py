"""Frees the disk space that killed saves have left in a checkpoint's folder.

Data that the manifest does not name may belong to a save in progress, so it cannot simply be deleted. Each
save therefore holds a lock on a file in its data folder, which the kernel gives up when the process dies.
Data with such a file and no lock is dead. Where locks fail, the data only stays.
"""

import fcntl
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from shardfmt.errors import CheckpointError, NotFoundError
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST
from shardfmt.storage import Store
from shardfmt.storage.drafts import draft_name
from shardfmt.storage.local import LocalStore, make_folder

_LOCK_FILE = ".in-use"

_log = logging.getLogger(__name__)


@contextmanager
def in_use(store: Store, folder: str) -> Iterator[None]:
    """Show that a live process is writing or deleting a data folder. If it dies, `clear_remains` finishes."""
    if not isinstance(store, LocalStore):
        yield
        return
    is_new_place = not os.path.lexists(store.url())
    descriptor = None
    with suppress(OSError):
        make_folder(store.url(folder))
        descriptor = _create_locked(store.url(f"{folder}/{_LOCK_FILE}"))
    try:
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):
                os.unlink(store.url(f"{folder}/{_LOCK_FILE}"))
            os.close(descriptor)
        # The folders that were made for the lock go too, unless something is in them.
        with suppress(OSError):
            os.rmdir(store.url(folder))
        if is_new_place:
            with suppress(OSError):
                os.rmdir(store.url())


def clear_remains(store: Store, folders: Iterable[str]) -> None:
    """Delete those of a checkpoint's data folders that a dead process was using, and no manifest names."""
    if not isinstance(store, LocalStore):
        return
    for folder in folders:
        with suppress(OSError, CheckpointError), open(store.url(f"{folder}/{_LOCK_FILE}"), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not _is_committed(store, folder):  # asked only now, when its writer can no longer publish
                delete_data(store, folder)
                _log.info("cleared the remains of a killed save, %s", store.url(folder))


def delete_data(store: Store, folder: str) -> None:
    """Delete a data folder with its lock file last, so that a kill leaves what `clear_remains` recognises."""
    if isinstance(store, LocalStore) and not os.path.islink(store.url(folder)):
        for name in store.list(folder).files:
            if name != _LOCK_FILE:
                store.delete_tree(f"{folder}/{name}")
    store.delete_tree(folder)


def _create_locked(path: str) -> int:
    """The file gets its name only once it is locked, since without the lock it makes the data look dead."""
    draft = os.path.join(os.path.dirname(path), draft_name())
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.rename(draft, path)
    except OSError:
        os.close(descriptor)
        os.unlink(draft)
        raise
    return descriptor


def _is_committed(store: Store, folder: str) -> bool:
    try:
        return folder.encode() in store.read(MANIFEST, MAX_MANIFEST_BYTES)
    except NotFoundError:
        return False
