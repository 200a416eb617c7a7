"""Reads a run folder."""

from collections.abc import Callable
from typing import TypeVar

from shardfmt.engine.files import read_manifest
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, NotFoundError
from shardfmt.format import run
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.run import Aside, Stamp
from shardfmt.format.run_history import Contents, History
from shardfmt.format.strict_json import blame
from shardfmt.storage import Listing, Store

T = TypeVar("T")

StampCache = dict[str, tuple[bytes, Stamp]]
"""For each step folder: how its manifest began, and what it said."""

_HEAD_BYTES = 32  # reaches past the checksum with which a manifest begins
_REMOTE_THREADS = 16  # the requests are small, so their latency is all that counts
_UNREADABLE = Aside(run.SUPERSEDED, "the record that says why is damaged")


def is_run(store: Store, listing: Listing) -> bool:
    """Whether `store`, whose `listing` this is, is a run folder."""
    if MANIFEST in listing.files:
        return False
    folders = filter(run.is_step_folder, listing.folders)
    return run.RUN_FILE in listing.files or any(store.size(f"{f}/{MANIFEST}") is not None for f in folders)


def latest_checkpoint(store: Store) -> Store:
    """The folder of a run's latest checkpoint."""
    try:
        return store.child(read_history(store).latest())
    except NotFoundError:  # a trainer may have committed one and pruned the other while they were read
        return store.child(read_history(store).latest())


def absent_files(checkpoint: Store) -> list[str]:
    """The files that a checkpoint's manifest lists, and that are missing or have the wrong size."""
    sizes = checkpoint.walk()
    return [path for path, file in read_manifest(checkpoint).files.items() if sizes.get(path) != file.size]


def read_history(store: Store, cache: StampCache | None = None) -> History:
    return History(store.url(), read_contents(store, cache))


def read_contents(store: Store, cache: StampCache | None = None) -> Contents:
    """With a `cache`, a manifest that still begins with the same checksum is not read again."""
    root = store.list()
    kinds = (run.UNFINISHED, run.SET_ASIDE, run.TAGS, run.POSITIONS)
    listings = {kind: store.list(kind) if kind in root.folders else Listing({}, []) for kind in kinds}

    def records(
        kind: str, named: Callable[[str], object], decode: Callable[[bytes], T]
    ) -> dict[str, T | None]:
        found: dict[str, T | None] = {}
        for file in listings[kind].files:
            name = file.removesuffix(".json")
            if name != file and named(name):
                found.update(_read_if_there(store, run.record_path(kind, name), name, decode))
        return found

    markers = records(run.UNFINISHED, run.ID.fullmatch, run.decode_marker)
    aside = records(run.SET_ASIDE, run.is_step_folder, run.decode_aside)
    stamps = _read_stamps(
        store, list(filter(run.is_step_folder, root.folders)), {} if cache is None else cache
    )
    return Contents(
        _read_if_there(store, run.RUN_FILE, "id", run.decode_run).get("id") or "",
        {folder: stamp for folder, stamp in stamps.items() if stamp is not None},
        [folder for folder, stamp in stamps.items() if stamp is None],
        {save_id: marker for save_id, marker in markers.items() if marker is not None},
        {folder: record or _UNREADABLE for folder, record in aside.items()},
        records(run.TAGS, run.is_tag, run.decode_tag),
        list(filter(run.is_step_folder, listings[run.POSITIONS].folders)),
        [
            f"{kind}/{file}".lstrip("/")
            for kind, listing in {"": root, **listings}.items()
            for file in filter(run.DRAFT.fullmatch, listing.files)
        ],
    )


def read_record(store: Store, path: str, decode: Callable[[bytes], T]) -> T:
    data = store.read(path, run.MAX_RECORD_BYTES)
    with blame(store.url(path)):
        return decode(data)


def _read_if_there(store: Store, path: str, name: str, decode: Callable[[bytes], T]) -> dict[str, T | None]:
    """The record under `name`, with None for a damaged one. Nothing if there is no such file."""
    try:
        return {name: read_record(store, path, decode)}
    except NotFoundError:
        return {}
    except DamagedError:
        return {name: None}


def _read_stamps(store: Store, folders: list[str], cache: StampCache) -> dict[str, Stamp | None]:
    for gone in set(cache).difference(folders):
        cache.pop(gone, None)
    threads = _REMOTE_THREADS if store.remote else 1
    return dict(run_all(lambda folder: (folder, read_stamp(store, folder, cache)), folders, threads))


def read_stamp(store: Store, folder: str, cache: StampCache) -> Stamp | None:
    """What the manifest of a step folder says, or None if it has none."""
    path = f"{folder}/{MANIFEST}"
    try:
        if known := cache.get(folder):
            head = bytearray(_HEAD_BYTES)
            store.read_into(path, 0, [memoryview(head)])
            if head == known[0]:
                return known[1]
        data = store.read(path, MAX_MANIFEST_BYTES)
        with blame(store.url(path)):
            stamp = run.decode_stamp(data, folder)
    except NotFoundError:
        return None
    except DamagedError as error:
        return Stamp(run.parse_folder(folder)[0], damage=str(error))
    cache[folder] = (data[:_HEAD_BYTES], stamp)
    return stamp
