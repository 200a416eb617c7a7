"""Output in other programs' formats, which appears only when it is complete.

A store cannot rename a folder, so files are written in place. A note that lists them comes first, and the
file by which the format is recognised comes last, atomically. The note tells a reader that a killed job's
files are no checkpoint, and tells the next job which files it may remove.

Such a folder cannot be exchanged for another in one step. So it is never overwritten, unless nothing but its
last file changes.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from xxhash import xxh3_64

from shardfmt.engine.offline.job import Job
from shardfmt.errors import CheckpointError, ExistsError, NotFoundError, StorageError, UsageError, list_some
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.strict_json import dumps, expect, field, loads, reading_file, short_repr
from shardfmt.storage import Buffer, Listing, Store
from shardfmt.storage.drafts import is_draft
from shardfmt.storage.visibility import wait_for_files

UNFINISHED = ".shardfmt-unfinished.json"


class OutputFile(NamedTuple):
    """A file to be written, whose bytes are made as they are needed."""

    path: str
    size: int
    """An estimate will do: it divides the work and sizes an upload's parts."""
    chunks: Callable[[], Iterable[Buffer]]
    """Gives the file's bytes. Each chunk need only be valid until the next."""


def small_file(path: str, data: bytes) -> OutputFile:
    return OutputFile(path, len(data), lambda: [data])


def write_folder(
    job: Job,
    store: Store,
    files: Sequence[OutputFile],
    overwrite: bool,
    *,
    is_marker: Callable[[str], object],
    read_back: bool = False,
) -> int:
    """Write `files`, divided among the job's ranks, and return how many bytes they have.

    The last of them commits the folder, so it must be the one by which the format is recognised.
    `is_marker` tells the names of files that would be read with the output, or in its place.
    With `read_back`, each file is read again and compared with what was written.
    """
    *body, last = files
    paths = [_check_inside(file.path) for file in files]
    if len(set(paths)) < len(paths):
        raise UsageError(f"two files of the output would both be named {max(paths, key=paths.count)}")
    folder = _OutputFolder(store, paths, is_marker)

    def begin() -> bool:
        folder.remove_remains()
        if folder.holds_all_but_last(body, overwrite):
            return True
        job.cleanup.enter_context(folder.guard())
        folder.claim()
        return False

    def write(file: OutputFile) -> int:
        chunks = _TrackedChunks(file, job, read_back)
        store.write(file.path, chunks, file.size, job.budget.upload)
        chunks.check_stored(store)
        return chunks.nbytes

    only_last_changes = job.team.from_leader(bool, begin)
    if only_last_changes:
        return _publish(job, store, last, overwrite=True, read_back=read_back)
    passes = 2 if read_back else 1
    sizes = job.divide("write", body, lambda file: passes * file.size, write, result=int)
    job.team.on_leader(lambda: folder.await_files(dict(zip(paths[:-1], sizes, strict=True))))
    phase = "write" if last.size > sum(file.size for file in body) else "commit"
    written = _publish(job, store, last, overwrite=False, read_back=read_back, phase=phase)
    if job.team.leads:
        store.delete(UNFINISHED)
    return written + job.team.total(sum(sizes))


def write_file(
    job: Job,
    destination: Store,
    size: int,
    chunks: Callable[[], Iterable[Buffer]],
    overwrite: bool,
    *,
    read_back: bool = False,
) -> int:
    """Write the one file that `destination` names, and return its size. Rank 0 does the work."""
    check_file_destination(job, destination, overwrite)
    store, name = destination.split()
    return _publish(job, store, OutputFile(name, size, chunks), overwrite, read_back)


def check_file_destination(job: Job, destination: Store, overwrite: bool) -> None:
    """Refuse, on every rank, a place that is a folder or is taken."""
    store, name = destination.split()

    def check() -> None:
        if not name or any(destination.list()):
            raise UsageError(f"{destination.url()} is a folder; name the file to write")
        if not overwrite and store.size(name) is not None:
            raise ExistsError(
                f"{destination.url()} already exists; choose another name, or ask to overwrite it"
            )

    job.team.on_leader(check)


def is_unfinished(store: Store, listing: Listing) -> bool:
    """Whether a folder holds output that is still being written, or whose job was killed."""
    if UNFINISHED not in listing.files:
        return False
    note = _read_note(store)
    return note is not None and store.size(note.paths[-1]) is None


def _check_inside(path: str) -> str:
    """Refuse a path that could lead out of its folder."""
    if {"", ".", ".."} & set(path.split("/")) or "\0" in path or "\\" in path:
        raise UsageError(f"{short_repr(path)} is not a plain relative path")
    return path


def _publish(
    job: Job, store: Store, file: OutputFile, overwrite: bool, read_back: bool, phase: str = "write"
) -> int:
    """Have rank 0 write a file that appears whole or not at all. Returns its size on every rank."""
    chunks = _TrackedChunks(file, job, read_back)
    if job.team.leads:
        with job.meter.phase(phase, file.size * (2 if read_back else 1)):
            store.publish(file.path, chunks, file.size, overwrite=overwrite, memory=job.budget.upload)
            chunks.check_stored(store)
    return job.team.total(chunks.nbytes)


class _TrackedChunks:
    """A file's chunks, counted as progress and perhaps hashed. A retry goes over them again."""

    def __init__(self, file: OutputFile, job: Job, hashed: bool) -> None:
        self._file = file
        self._job = job
        self._hashed = hashed
        self._hash = xxh3_64()
        self.nbytes = 0

    def __iter__(self) -> Iterator[Buffer]:
        self.nbytes = 0
        self._hash.reset()
        for chunk in self._file.chunks():
            if self._hashed:
                self._hash.update(chunk)
            yield chunk
            self.nbytes += len(chunk)
            self._job.meter.advance(len(chunk))

    def check_stored(self, store: Store) -> None:
        """If the chunks were hashed, read the file back, and remove it unless it has the same hash."""
        path = self._file.path
        # One byte more is asked for, so that a file that is too long shows.
        if self._hashed and hash_range(self._job, store, path, 0, self.nbytes + 1) != self._hash.hexdigest():
            store.delete(path)
            raise StorageError(f"{store.url(path)} did not read back as it was written, and was removed")


def hash_range(job: Job, store: Store, path: str, start: int, stop: int) -> str:
    """The hash of some bytes of a file, or of as many of them as it has."""
    digest = xxh3_64()
    buffer = memoryview(bytearray(min(job.budget.window, stop - start)))
    with store.for_many_reads() as reader:
        for offset in range(start, stop, job.budget.window):
            count = reader.read_into(path, offset, [buffer[: stop - offset]])
            digest.update(buffer[:count])
            job.meter.advance(count)
    return digest.hexdigest()


class _UnfinishedNote(NamedTuple):
    """The content of `UNFINISHED`."""

    job_id: str
    paths: list[str]
    """The files to come. The last one commits."""


def _read_note(store: Store) -> _UnfinishedNote | None:
    try:
        data = store.read(UNFINISHED, MAX_MANIFEST_BYTES)
    except NotFoundError:
        return None
    with reading_file(store.url(UNFINISHED)):
        record = loads(data)
        paths = [*field(record, "files", list), field(record, "last", str)]
        return _UnfinishedNote(
            field(record, "job", str), [_check_inside(expect(path, str, "a path")) for path in paths]
        )


class _OutputFolder:
    """The destination, as rank 0 sees it: what is there already, and this job's claim on it."""

    def __init__(self, store: Store, paths: list[str], is_marker: Callable[[str], object]) -> None:
        self._store = store
        self._is_marker = is_marker
        self._note = _UnfinishedNote(os.urandom(8).hex(), paths)

    def remove_remains(self) -> None:
        """Clear away the files of a job that was killed."""
        if self._store.is_file():
            raise UsageError(f"{self._store.url()} is a file, and this output is a folder")
        note = _read_note(self._store)
        if note is not None:
            # Another program may have saved here since, and then the noted names may be its files.
            others = [name for name in self._store.list().files if name not in note.paths]
            self._refuse([name for name in others if self._is_marker(name)])
            self._take_back(note)

    def holds_all_but_last(self, body: Sequence[OutputFile], overwrite: bool) -> bool:
        """Whether `body` is there already. Refuses a folder that cannot take the output safely."""
        files, folders = self._store.list()
        present = [name for name in (*files, *folders) if not is_draft(name)]
        if present and not overwrite:
            raise ExistsError(
                f"{self._store.url()} already holds {list_some(present, 3)}; write elsewhere, delete the old "
                "files, or ask to overwrite, which can replace one file and leaves unrelated ones alone"
            )
        ours = {path.partition("/")[0] for path in self._note.paths}
        rivals = [name for name in present if name not in ours and self._is_marker(name)]
        taken = [name for name in present if name in ours]
        if rivals or (taken and not all(self._is_there(file, files) for file in body)):
            self._refuse([*rivals, *taken])
        return bool(taken)

    def _refuse(self, obstacles: list[str]) -> None:
        if obstacles:
            raise ExistsError(
                f"{self._store.url()} holds {list_some(obstacles, 3)}. Several files cannot be replaced "
                "in one "
                "step, so a failure would lose both the old and the new; write to another folder, or delete "
                "the old files first"
            )

    def _is_there(self, file: OutputFile, sizes: Mapping[str, int]) -> bool:
        """Whether the folder already has this file, byte for byte."""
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
        """Publish the note. Of two jobs that try at once, one fails."""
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
                if self._is_claimed():
                    self._take_back(self._note)
                if is_new and not any(self._store.list()):
                    self._store.delete_tree()
            raise

    def _take_back(self, note: _UnfinishedNote) -> None:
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
            for draft in filter(is_draft, store.list().files):
                store.delete(draft)
        store.delete(UNFINISHED)

    def await_files(self, sizes: Mapping[str, int]) -> None:
        """Wait until this rank sees what all have written, and check that the folder is still this job's."""
        unseen: list[str] = []
        if self._is_claimed():
            unseen = wait_for_files(self._store, "", sizes)
        if not self._is_claimed():
            raise ExistsError(
                f"another job has started to write {self._store.url()}; give each its own folder"
            )
        if unseen:
            raise StorageError(
                f"{self._store.url()} does not show {list_some(unseen)} as written; all ranks must share it"
            )

    def _is_claimed(self) -> bool:
        return _read_note(self._store) == self._note
