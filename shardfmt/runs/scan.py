"""Reads a run folder while other processes save to it and prune it.

A listing is out of date as soon as it is made. If the latest checkpoint is pruned before its manifest is
read, its successor may not be in the listing, and an old one would pass for the latest. So a scan that
finds a sign of change makes another pass, which reads only what is new.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial

from shardfmt.engine.read.headers import read_head
from shardfmt.engine.write.commit import is_data_folder
from shardfmt.errors import DamagedError, NotFoundError, StorageError, UsageError
from shardfmt.format.file_records import SHARED_FOLDER
from shardfmt.format.manifest import MANIFEST, is_manifest
from shardfmt.format.names import RUN_FILE
from shardfmt.runs import index, names, records
from shardfmt.runs.contents import RunContents
from shardfmt.runs.disk import broken_step_links, has_broken_manifest_link, origin_of
from shardfmt.runs.files import (
    StepCache,
    is_whole,
    read_each,
    read_records,
    read_step,
    record_names,
    undamaged,
)
from shardfmt.runs.history import History
from shardfmt.runs.index import RunIndex
from shardfmt.runs.records import SUPERSEDED, Aside, StepInfo
from shardfmt.storage import Listing, Store
from shardfmt.storage.drafts import is_draft

_MAX_PASSES = 20
_POINTER_BYTES = 64
_UNREADABLE = Aside(SUPERSEDED, "the record that says why is damaged")
_INDEXED = Aside(SUPERSEDED, "a later commit has the same step or a lower one")


def newest_two(history: History) -> list[str]:
    return history.live[-2:]


@dataclass(frozen=True)
class Scope:
    """How much of a run a scan reads. The default is what finding the latest checkpoint takes."""

    use_index: bool = True
    validate: bool = False
    """Whether manifests are checked in full, which shows those that are sealed but invalid."""
    pins: bool = False
    """Whether all tags and holds are read."""
    tags: Collection[str] | None = None
    """The tags to read in any case. A writer gives this, and so also learns of the drafts of tags."""
    recheck: Callable[[History], Iterable[str]] = newest_two
    """Chooses the folders whose manifests are read although the index has them."""
    saving: str = ""
    """The folder that the caller is saving to. That it lacks a manifest is no sign of change."""


LATEST_ONLY = Scope()
EVERYTHING = Scope(use_index=False, validate=True, pins=True)


def is_run(store: Store, listing: Listing) -> bool:
    """Whether `store`, whose `listing` this is, is a run folder."""
    if is_checkpoint(store, listing):
        return False
    if RUN_FILE in listing.files:
        return True
    folders = filter(names.is_step_folder, listing.folders)
    return any(store.size(f"{folder}/{MANIFEST}") is not None for folder in folders)


def is_checkpoint(store: Store, listing: Listing) -> bool:
    """Whether a folder holds a shardfmt checkpoint. Other programs have a `manifest.json` too."""
    if MANIFEST not in listing.files:
        return False
    return any(map(is_data_folder, listing.folders)) or is_manifest(read_head(store, MANIFEST))


def read_history(run: Store, scope: Scope = LATEST_ONLY, cache: StepCache | None = None) -> History:
    """Read a run. Its latest checkpoint was the latest at some moment of this call."""
    root = run.list()
    # Either mistake would otherwise pass for a fresh run.
    if not any(root) and run.is_file():
        raise UsageError(f"{run.url()} is a file, and a run is a folder")
    if is_checkpoint(run, root):
        raise UsageError(
            f"{run.url()} is one checkpoint, not a run; use load for it, or name the run's folder"
        )
    return _Scan(run, scope, {} if cache is None else cache).read(root)


class _Scan:
    """The passes of one scan, and the manifests that they have read so far."""

    def __init__(self, run: Store, scope: Scope, cache: StepCache) -> None:
        self._run = run
        self._scope = scope
        self._cache = cache
        self._steps: dict[str, StepInfo] = {}
        self._index: RunIndex | None = None
        self._in_doubt = False
        """Whether this pass has met a sign that the run has changed since it was listed."""

    def read(self, root: Listing) -> History:
        earlier: History | None = None
        for _ in range(_MAX_PASSES):
            history = self._read_pass(root, first=earlier is None)
            if not self._in_doubt or (earlier is not None and _has_new_commit(history, earlier)):
                return history
            listed, root = root, self._run.list()
            if earlier is not None and root.folders == listed.folders and _is_unchanged(history, earlier):
                return history
            earlier = history
        raise StorageError(f"the run {self._run.url()} changes faster than it can be read; try again")

    def _read_pass(self, root: Listing, first: bool) -> History:
        run = self._run
        self._in_doubt = False
        listings = {kind: self._list(root, kind) for kind in names.RECORD_FOLDERS}
        folders = list(filter(names.is_step_folder, root.folders))
        contents = RunContents(
            origin=origin_of(run),
            has_record_file=RUN_FILE in root.files,
            has_shared_files=SHARED_FOLDER in root.folders,
            has_index=names.INDEX in root.files,
            unreachable={folder: folder for folder in broken_step_links(run, root)},
            blocked=list(filter(names.is_step_folder, root.files)),
            positions=list(filter(names.is_step_folder, listings[names.POSITIONS].folders)),
            drafts=_drafts(root, listings),
        )
        self._read_unfinished(contents, listings[names.UNFINISHED])
        self._steps = {folder: self._steps[folder] for folder in folders if folder in self._steps}
        unread = set(folders) - self._steps.keys()
        if first:
            for folder in self._cache.keys() - set(folders):
                self._cache.pop(folder, None)
        if first and len(folders) > index.SHORT_RUN:
            unread = self._read_long_run(contents, folders)
        self._steps.update(undamaged(self._read_steps(unread - self._indexed_bare(contents))))
        contents.steps = dict(self._steps)
        self._find_torn(contents)
        self._find_bare(contents, folders)
        if run.remote:
            self._find_empty(contents)
        self._read_aside(contents, listings[names.SET_ASIDE])
        self._read_pins(contents, listings)
        # This comes last, since a writer updates it before it saves what the record accounts for.
        contents.record = read_records(run, [RUN_FILE], str, records.decode_run).get(RUN_FILE)
        history = History(run.url(), contents)
        self._in_doubt |= self._may_have_missed_a_commit(history)
        return history

    def _list(self, root: Listing, kind: str) -> Listing:
        """The listing of a folder of records, or an empty one if this scan has no use for it."""
        wanted = [names.UNFINISHED, names.SET_ASIDE]
        if self._scope.tags is not None:
            wanted.append(names.TAGS)
        if kind in root.folders and (self._scope.pins or kind in wanted):
            return self._run.list(kind)
        return Listing({}, [])

    def _read_unfinished(self, contents: RunContents, listing: Listing) -> None:
        markers = record_names(listing, names.is_id)
        notices = record_names(listing, names.is_id, names.NOTICE_ENDING)
        contents.markers = undamaged(
            read_records(self._run, markers, names.marker_path, records.decode_marker)
        )
        contents.notices = undamaged(
            read_records(self._run, notices, names.notice_path, records.decode_notice)
        )
        contents.leases = record_names(listing, names.is_id, names.LEASE_ENDING)

    def _read_steps(self, folders: Iterable[str]) -> dict[str, StepInfo | None]:
        read = partial(read_step, self._run, validate=self._scope.validate, cache=self._cache)
        return read_each(self._run, read, sorted(folders))

    def _read_long_run(self, contents: RunContents, folders: list[str]) -> set[str]:
        """Take what can be trusted from the index. Returns the folders that are left to read."""
        pointer = self._read_pointer()
        # A listing of several pages can miss both a new folder and the one that was pruned after it.
        self._in_doubt |= bool(pointer) and pointer not in folders
        found = index.read_index(self._run) if self._scope.use_index and contents.has_index else None
        if found is None:
            return set(folders)
        indexed = {folder: found.steps[folder] for folder in folders if folder in found.steps}
        if all(info.commit != found.commit for info in indexed.values()):  # the run has been cut back by hand
            return set(folders)
        aside = dict.fromkeys(found.superseded, _INDEXED)
        wanted = set(folders).difference(indexed, found.bare)
        wanted.update(self._scope.recheck(History(self._run.url(), RunContents(steps=indexed, aside=aside))))
        wanted.update(marker.folder for marker in contents.markers.values())
        wanted.add(pointer)
        read = self._read_steps(wanted.intersection(folders))
        self._steps = undamaged(read)
        if any(_contradicts(found, folder, info, contents) for folder, info in self._steps.items()):
            return set(folders) - read.keys()
        self._index = found._replace(bare=[folder for folder in found.bare if folder not in read])
        self._steps.update({folder: info for folder, info in indexed.items() if folder not in read})
        return set()

    def _read_pointer(self) -> str:
        try:
            name = self._run.read(names.POINTER, _POINTER_BYTES).decode(errors="replace").strip()
        except (NotFoundError, DamagedError):
            return ""
        return name if names.is_step_folder(name) else ""

    def _indexed_bare(self, contents: RunContents) -> set[str]:
        if self._index is None:
            return set()
        return set(self._index.bare) - {marker.folder for marker in contents.markers.values()}

    def _find_torn(self, contents: RunContents) -> None:
        """A writer that stalled may publish its manifest after its data was cleared as remains."""
        for save_id, marker in contents.markers.items():
            info = contents.steps.get(marker.folder)
            if info is None or info.save_id != save_id or not marker.writer or save_id in contents.leases:
                continue
            if not is_whole(self._run.child(marker.folder)):
                del contents.steps[marker.folder]
                contents.torn.append(marker.folder)

    def _find_bare(self, contents: RunContents, folders: list[str]) -> None:
        for folder in folders:
            if folder in contents.steps:
                continue
            if has_broken_manifest_link(self._run, folder):
                contents.unreachable[folder] = f"{folder}/{MANIFEST}"
            else:
                contents.bare.append(folder)

    def _find_empty(self, contents: RunContents) -> None:
        """Each costs a request, so a scan for the latest asks only of those that might have come after it."""
        folders = set(contents.bare) - {marker.folder for marker in contents.markers.values()}
        if self._scope.use_index:
            highest = max((info.step for info in contents.steps.values()), default=-1)
            folders = {folder for folder in folders if names.parse_folder(folder)[0] > highest}
        found = read_each(self._run, self._run.walk, sorted(folders))
        contents.empty = [folder for folder, files in found.items() if not files]

    def _read_aside(self, contents: RunContents, listing: Listing) -> None:
        folders = set(record_names(listing, names.is_step_folder))
        if self._index is not None:
            known = self._index.steps
            for folder in folders.intersection(self._index.superseded, known):
                contents.aside[folder] = _INDEXED._replace(save_id=known[folder].save_id)
        path_of = partial(names.record_path, names.SET_ASIDE)
        found = read_records(
            self._run, sorted(folders - contents.aside.keys()), path_of, records.decode_aside
        )
        contents.aside.update({folder: aside or _UNREADABLE for folder, aside in found.items()})

    def _read_pins(self, contents: RunContents, listings: dict[str, Listing]) -> None:
        holds = record_names(listings[names.HOLDS], names.is_id)
        tags = record_names(listings[names.TAGS], names.is_tag)
        if not self._scope.pins:
            holds, tags = [], [tag for tag in tags if tag in (self._scope.tags or ())]
        hold_path, tag_path = partial(names.record_path, names.HOLDS), partial(names.record_path, names.TAGS)
        contents.holds = undamaged(read_records(self._run, holds, hold_path, records.decode_hold))
        contents.tags = read_records(self._run, tags, tag_path, records.decode_tag)

    def _may_have_missed_a_commit(self, history: History) -> bool:
        """A folder without a manifest may have been the latest, and its successor not be listed."""
        unexplained = set(history.contents.bare) - self._indexed_bare(history.contents) - {self._scope.saving}
        return bool(unexplained) or _last_has_a_successor(history)


def _contradicts(found: RunIndex, folder: str, info: StepInfo, contents: RunContents) -> bool:
    """Whether a manifest shows that a program which keeps no index has written since the index was made."""
    if folder in found.steps:
        indexed = found.steps[folder]
        return (info.save_id, info.commit, info.damage, info.too_new) != (
            indexed.save_id,
            indexed.commit,
            "",
            "",
        )
    # A writer that keeps the index enters each save there before it removes that save's marker.
    return bool(info.run_id) and info.commit > found.commit and info.save_id not in contents.markers


def _last_has_a_successor(history: History) -> bool:
    """Only a later commit supersedes a checkpoint, or lets it be thinned."""
    last = history.last_commit()
    if last is not None and last.thinned:
        return True
    superseded = [folder for folder, aside in history.aside.items() if aside.reason == SUPERSEDED]
    return any(history.steps[folder] is last for folder in superseded)


def _has_new_commit(history: History, earlier: History) -> bool:
    """Whether the last commit was made during the scan, and so was the latest at a moment of it."""
    last = history.last_commit()
    if last is None or _last_has_a_successor(history):
        return False
    return all(info.save_id != last.save_id for info in earlier.steps.values())


def _is_unchanged(history: History, earlier: History) -> bool:
    now, before = history.contents, earlier.contents
    return (now.steps.keys(), now.bare, now.markers) == (before.steps.keys(), before.bare, before.markers)


def _drafts(root: Listing, listings: dict[str, Listing]) -> list[str]:
    paths = list(filter(is_draft, root.files))
    for kind, listing in listings.items():
        paths += [f"{kind}/{file}" for file in listing.files if is_draft(file)]
    return paths
