"""Output in other programs' formats, which appears only when it is complete.

A store cannot rename a folder, so files are written in place. A note that lists them comes first, and the
file by which the format is recognised comes last, atomically. The note tells a reader that a killed job's
files are no checkpoint, and tells the next job which files it may remove.

Such a folder cannot be exchanged for another in one step. So it is never overwritten, unless nothing but its
last file changes.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shardfmt.engine.commit import VISIBILITY_SECONDS
from shardfmt.engine.job import Job
from shardfmt.errors import CheckpointError, ExistsError, NotFoundError, StorageError, UsageError, some
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.names import check_path
from shardfmt.format.strict_json import Json, blame, dumps, expect, field, loads
from shardfmt.storage import Buffer, Listing, Store

UNFINISHED = ".shardfmt-unfinished.json"

_DRAFT = re.compile(r"\.shardfmt-[0-9a-f]+\.tmp")  # what a store leaves when it is killed while it publishes
# Left beside the new files, one of these would be read with them, or in their place.
_RIVAL = re.compile(r".*\.(safetensors|index\.json|distcp)|(manifest|checkpoint_metadata)\.json|latest\.txt")


class OutputFile(NamedTuple):
    path: str
    size: int
    """An estimate will do: it divides the work and sizes an upload's parts."""
    chunks: Callable[[], Iterable[Buffer]]
    """Gives the file's bytes. Each chunk need only be valid until the next."""


def small_file(path: str, data: bytes) -> OutputFile:
    return OutputFile(path, len(data), lambda: [data])


def write_folder(job: Job, store: Store, files: Sequence[OutputFile], overwrite: bool) -> int:
    """Write `files`, divided among the job's ranks, and return their bytes.

    The last of them commits the folder, so it must be the one by which the format is recognised.
    """
    *body, last = files
    paths = [check_path(file.path) for file in files]
    if len(set(paths)) < len(paths):
        raise UsageError(f"two files of the output would both be named {max(paths, key=paths.count)}")
    folder = _Folder(store, paths)

    def begin(_: list[Json]) -> bool:
        if folder.holds_all_but_last(body, overwrite):
            return True
        job.cleanup.enter_context(folder.guard())
        folder.claim()
        return False

    def write(file: OutputFile) -> int:
        counted = _Counted(file, job)
        store.write(file.path, counted, file.size, job.budget.upload)
        return counted.nbytes

    if job.team.agree(None, begin):
        return _publish(job, store, last, overwrite=True)
    sizes = job.divide("write", body, lambda file: file.size, write)
    if job.team.leads:
        folder.await_files(dict(zip(paths, sizes, strict=False)))
    phase = "write" if last.size > sum(file.size for file in body) else "commit"
    written = _publish(job, store, last, overwrite=False, phase=phase)
    if job.team.leads:
        store.delete(UNFINISHED)
    return written + int(job.team.agree(sum(sizes), sum))


def write_file(
    job: Job, destination: Store, size: int, chunks: Callable[[], Iterable[Buffer]], overwrite: bool
) -> int:
    """Write the one file that `destination` names, and return its bytes. Rank 0 does the work."""
    check_file_destination(job, destination, overwrite)
    store, name = destination.split()
    return _publish(job, store, OutputFile(name, size, chunks), overwrite)


def check_file_destination(job: Job, destination: Store, overwrite: bool) -> None:
    store, name = destination.split()

    def begin(_: list[Json]) -> None:
        if not name or any(destination.list()):
            raise UsageError(f"{destination.url()} is a folder; name the file to write")
        if not overwrite and store.size(name) is not None:
            raise ExistsError(
                f"{destination.url()} already exists; choose another name, or ask to overwrite it"
            )

    job.team.agree(None, begin)


def is_unfinished(store: Store, listing: Listing) -> bool:
    """Whether a folder holds output that is still being written, or whose job was killed."""
    note = _read_note(store) if UNFINISHED in listing.files else None
    return note is not None and store.size(note.paths[-1]) is None


def _publish(job: Job, store: Store, file: OutputFile, overwrite: bool, phase: str = "write") -> int:
    counted = _Counted(file, job)
    if job.team.leads:
        with job.meter.phase(phase, file.size):
            store.publish(file.path, counted, file.size, overwrite=overwrite, memory=job.budget.upload)
    return int(job.team.agree(counted.nbytes, sum))


class _Counted:
    def __init__(self, file: OutputFile, job: Job) -> None:
        self._file, self._meter = file, job.meter
        self.nbytes = 0

    def __iter__(self) -> Iterator[Buffer]:
        self.nbytes = 0
        for chunk in self._file.chunks():
            yield chunk
            self.nbytes += len(chunk)
            self._meter.advance(len(chunk))


class _Note(NamedTuple):
    job_id: str
    paths: list[str]


def _read_note(store: Store) -> _Note | None:
    try:
        data = store.read(UNFINISHED, MAX_MANIFEST_BYTES)
    except NotFoundError:
        return None
    with blame(store.url(UNFINISHED)):
        record = loads(data)
        paths = [*field(record, "files", list), field(record, "last", str)]
        return _Note(field(record, "job", str), [check_path(expect(path, str, "a path")) for path in paths])


class _Folder:
    """The destination, as rank 0 sees it."""

    def __init__(self, store: Store, paths: list[str]) -> None:
        self._store = store
        self._note = _Note(os.urandom(8).hex(), paths)

    def holds_all_but_last(self, body: Sequence[OutputFile], overwrite: bool) -> bool:
        """Clear away a killed job's files, and refuse a folder that cannot take the output safely."""
        store = self._store
        if store.is_file():
            raise UsageError(f"{store.url()} is a file, and this output is a folder")
        if remains := _read_note(store):
            # Another program may have saved here since, and then the noted names may be its files.
            self._refuse(
                [name for name in filter(_RIVAL.fullmatch, store.list().files) if name not in remains.paths]
            )
            self._take_back(remains)
        files, folders = store.list()
        present = [name for name in (*files, *folders) if not _DRAFT.fullmatch(name)]
        if present and not overwrite:
            raise ExistsError(
                f"{store.url()} already holds {some(present, 3)}; write elsewhere, delete the old files, or "
                "ask to overwrite, which can replace one file and leaves unrelated ones alone"
            )
        ours = {path.partition("/")[0] for path in self._note.paths}
        rivals = [name for name in present if name not in ours and _RIVAL.fullmatch(name)]
        taken = [name for name in present if name in ours]
        if rivals or (taken and not all(self._is_there(file, files) for file in body)):
            self._refuse([*rivals, *taken])
        return bool(taken)

    def _refuse(self, obstacles: list[str]) -> None:
        if obstacles:
            raise ExistsError(
                f"{self._store.url()} holds {some(obstacles, 3)}. Several files cannot be replaced in one "
                "step, so a failure would lose both the old and the new; write to another folder, or delete "
                "the old files first"
            )

    def _is_there(self, file: OutputFile, sizes: Mapping[str, int]) -> bool:
        if sizes.get(file.path) != file.size:
            return False
        offset = 0
        for chunk in file.chunks():
            stored = bytearray(len(chunk))
            offset += self._store.read_into(file.path, offset, [memoryview(stored)])
            if stored != chunk:
                return False
        return offset == file.size

    def claim(self) -> None:
        job_id, paths = self._note
        data = dumps({"job": job_id, "files": paths[:-1], "last": paths[-1]})
        self._store.publish(UNFINISHED, [data], len(data), overwrite=False)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """On a failure, remove what was written, and the folder too if it was made for this."""
        parent, name = self._store.split()
        is_new = False
        with suppress(StorageError):  # a folder above that may not be listed
            is_new = not self._store.remote and bool(name) and name not in parent.list().folders
        try:
            yield
        except BaseException:
            with suppress(CheckpointError):
                if _read_note(self._store) == self._note:
                    self._take_back(self._note)
                if is_new and not any(self._store.list()):
                    self._store.delete_tree()
            raise

    def _take_back(self, note: _Note) -> None:
        """Remove the files of a job, unless it got as far as its commit, and then its note."""
        store = self._store
        if store.size(note.paths[-1]) is None:
            inside = store.resolved().rstrip("/") + "/"
            for path in note.paths:
                # The note may come from anywhere, and a link in the folder may lead out of it.
                if "/" not in path or store.child(path.rpartition("/")[0]).resolved().startswith(inside):
                    store.delete(path)
            for folder in {path.partition("/")[0] for path in note.paths if "/" in path}:
                if not store.walk(folder):
                    store.delete_tree(folder)
            for draft in filter(_DRAFT.fullmatch, store.list().files):
                store.delete(draft)
        store.delete(UNFINISHED)

    def await_files(self, sizes: Mapping[str, int]) -> None:
        """Wait until this rank sees what all have written, and check that the folder is still this job's."""
        deadline = time.monotonic() + VISIBILITY_SECONDS
        while _read_note(self._store) == self._note:
            seen = self._store.walk()
            unseen = [path for path, size in sizes.items() if seen.get(path) != size]
            sizes = {path: sizes[path] for path in unseen if self._store.size(path) != sizes[path]}
            if not sizes:
                return
            if time.monotonic() > deadline:
                raise StorageError(
                    f"{self._store.url()} does not show {some(sizes)} as written; all ranks must share it"
                )
            time.sleep(0.1)
        raise ExistsError(f"another job has started to write {self._store.url()}; give each its own folder")
