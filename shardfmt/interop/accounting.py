"""Names, for every format alike, what a source holds that its catalogue does not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from shardfmt.engine.read.source import Source
from shardfmt.errors import list_some
from shardfmt.format.catalogue import Blob, Catalogue, PerRankValue
from shardfmt.format.names import branches
from shardfmt.format.optimizers import STATE, optimizer_roots
from shardfmt.storage import Listing, Store
from shardfmt.storage.base import join

# What git, the Hub's client, file managers and our own writers leave in a folder. None of it is content.
_LITTER = re.compile(r"\.git(attributes|ignore)?|\.cache|\.DS_Store|\._.*|\.shardfmt-.*|\.nfs[0-9a-f]+")
_NAMES_PER_NOTICE = 64


def account(source: Source, listing: Listing | None) -> None:
    """Add a notice for all that the reader has left behind, and for each file that it has not read.

    `listing` is that of the source's folder, or None if the source is one file.
    """
    catalogue = source.catalogue
    if catalogue.shard_of:
        catalogue.notices.append(f"this is not a whole checkpoint: {catalogue.shard_of}")
    by_reason = defaultdict(list)
    for name, reason in catalogue.left_behind.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        verb = "is" if len(names) == 1 else "are"
        catalogue.notices.append(f"{list_some(names, _NAMES_PER_NOTICE)} {verb} left behind: {reason}")
    if listing is not None:
        explained = [name.removesuffix("/") for name in catalogue.left_behind]
        note_unread(catalogue, source.store, listing, {*used_files(catalogue), *explained})
    # An optimizer's positions are integers to every reader, so that says nothing new.
    positions = {join(root, STATE) for root in optimizer_roots(catalogue)} if catalogue.text_keys else set()
    if names := [name for name in catalogue.text_keys if name not in positions]:
        catalogue.notices.append(
            f"the keys of {list_some(names)} come back as text: DCP does not record their type"
        )


def used_files(catalogue: Catalogue) -> set[str]:
    """The paths of all files from which the catalogue has something."""
    files = {*catalogue.read_files, *catalogue.files}
    for placement in {tensor.placement for tensor in catalogue.tensors.values()}:
        files.update(piece.file for piece in placement.pieces)
    for value in (*catalogue.values.values(), *catalogue.attachments.values()):
        if isinstance(value, Blob):
            files.add(value.file)
        elif isinstance(value, PerRankValue):
            files.update(item[0].file for item in value.items if item)
    return files


def note_unread(catalogue: Catalogue, store: Store, listing: Listing, known: Iterable[str]) -> None:
    """Add a notice of what lies in the folder `store` besides the files and folders that are `known`."""
    paths = set(known)
    unread = sorted(_unread(store, "", listing, paths, branches(paths)))
    if unread:
        catalogue.notices.append(
            "not read, and so left behind, as no part of the checkpoint: "
            f"{list_some(unread, _NAMES_PER_NOTICE)}"
        )


def _unread(store: Store, folder: str, listing: Listing, known: set[str], entered: set[str]) -> Iterator[str]:
    """A folder of which nothing is known is named as a whole: it may hold a million logs."""
    for name in listing.files:
        if join(folder, name) not in known and not _LITTER.fullmatch(name):
            yield join(folder, name)
    for name in listing.folders:
        path = join(folder, name)
        if path in known or _LITTER.fullmatch(name):
            continue
        if path in entered:
            yield from _unread(store, path, store.list(path), known, entered)
        else:
            yield f"{path}/"
