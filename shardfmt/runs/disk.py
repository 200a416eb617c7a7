"""What a run needs to know of a file system, and an object store does not have: links, inodes and folders."""

import os
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

from shardfmt.errors import StorageError
from shardfmt.format.file_records import SHARED_FOLDER
from shardfmt.format.manifest import MANIFEST
from shardfmt.runs.names import is_step_folder
from shardfmt.storage import Listing, Store
from shardfmt.storage.local import LocalStore


def origin_of(run: Store) -> str:
    """Identify this copy of a run folder, so that what a fork of the run has saved can be told apart.

    The inode tells two copies apart even if they take turns at one path.
    """
    identity = run.resolved()
    if isinstance(run, LocalStore):
        with suppress(OSError):
            identity += f"\0{os.stat(identity).st_ino}"
    return xxh3_64_hexdigest(os.fsencode(identity))


def broken_step_links(run: Store, listing: Listing) -> list[str]:
    """The step folders that are links whose target cannot be reached. A listing leaves those out."""
    if not isinstance(run, LocalStore):
        return []
    try:
        names = set(os.listdir(run.url()))
    except (FileNotFoundError, NotADirectoryError):
        _refuse_broken_link_above(run.url())
        return []
    except OSError as error:
        raise StorageError(f"cannot list {run.url()}: {error.strerror}") from error
    unlisted = names.difference(listing.folders, listing.files)
    return sorted(name for name in unlisted if is_step_folder(name) and _is_broken_link(run.url(name)))


def broken_link_within(run: Store, folder: str) -> str | None:
    """The path of a file or folder of a step that is a broken link, if there is one."""
    if isinstance(run, LocalStore):
        if _is_broken_link(run.url(SHARED_FOLDER)):
            return SHARED_FOLDER
        for parent, _, files in os.walk(run.url(folder)):  # a broken link is listed as a file
            for name in files:
                if _is_broken_link(os.path.join(parent, name)):
                    return os.path.relpath(os.path.join(parent, name), run.url())
    return None


def has_broken_manifest_link(run: Store, folder: str) -> bool:
    return isinstance(run, LocalStore) and _is_broken_link(run.url(f"{folder}/{MANIFEST}"))


def broken_link_error(url: str) -> StorageError:
    return StorageError(
        f"{url} is a link whose target cannot be reached. Mount the target, or delete the link to go on "
        "without that step"
    )


def is_link(run: Store, folder: str) -> bool:
    """Whether a folder is a link, which leads to something that is not this run's to delete."""
    return isinstance(run, LocalStore) and os.path.islink(run.url(folder))


def remove_if_empty(run: Store, folder: str) -> None:
    """Remove a folder in one step that fails if anything is in it, as a save may be starting there."""
    if isinstance(run, LocalStore):
        with suppress(OSError):
            os.rmdir(run.url(folder))


def _is_broken_link(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def _refuse_broken_link_above(path: str) -> None:
    """A run whose volume is not mounted must not pass for a fresh one."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if _is_broken_link(path):
        raise StorageError(
            f"{path} is a link to {os.readlink(path)}, which cannot be reached; mount or create that folder"
        )
