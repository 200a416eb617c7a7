"""Copies a checkpoint between any two stores, and reads the copy back before it commits it."""

from collections.abc import Iterator
from functools import partial

from shardfmt.distributed.process_groups import Group
from shardfmt.engine.offline.checkpoint import WriteOptions, begin_commit, write_and_commit
from shardfmt.engine.offline.folder import UNFINISHED, OutputFile, write_file
from shardfmt.engine.offline.job import Job, WriteReport, start_job
from shardfmt.engine.offline.recode import plain_names, plan_recoding
from shardfmt.engine.progress import ProgressCallback
from shardfmt.engine.read.source import Source
from shardfmt.engine.write.commit import Commit
from shardfmt.errors import DamagedError, NotFoundError, StorageError, UsageError, list_some
from shardfmt.format.catalogue import Blob, FileRecord
from shardfmt.format.file_records import stored_name
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST, decode_manifest, seal
from shardfmt.format.patterns import Filter
from shardfmt.format.renames import Rename
from shardfmt.format.strict_json import loads
from shardfmt.format.versions import FORMAT
from shardfmt.interop.destination import check_hides_nothing, write_foreign_folder
from shardfmt.interop.detect import damaged_parts, open_accounted
from shardfmt.interop.formats import commit_file
from shardfmt.operations.inputs import guard_source, open_input
from shardfmt.operations.reshard.write import write_shardfmt
from shardfmt.operations.selection import Attachments, Selection
from shardfmt.operations.verify import check_sizes, verify, verify_source
from shardfmt.storage import Listing, Location, Repeatable, Store, open_store
from shardfmt.storage.drafts import is_draft
from shardfmt.storage.visibility import wait_for_files

_NOT_COPIED = (".git", ".cache")  # a clone's history and the Hub client's records


def copy(
    source: Location,
    destination: Location,
    *,
    only: Filter | None = None,
    exclude: Filter | None = None,
    rename: Rename | None = None,
    masters: bool = False,
    tokenizer: Location | None = None,
    attachments: Attachments | None = None,
    compress: bool | None = None,
    overwrite: bool = False,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> WriteReport:
    """Copy a checkpoint to another folder or store. The copy is read back and checked before it appears.

    Args:
        source: A checkpoint of any format, which keeps that format. A run folder stands for its latest.
            The copy of a step that shares files with others has all that it needs.
        destination: A folder or URI. For a source that is one file, the name of the new file.
        only, exclude, rename, masters, tokenizer, attachments: As for `reshard`. With any of these,
            the copy is a shardfmt checkpoint on the source's mesh.
        compress: Whether a shardfmt copy is compressed. By default it is if the source is.
        overwrite, max_memory, progress, group: As for `reshard`.

    Returns:
        What was written, with notices of what was left behind.

    Raises:
        DamagedError: The source does not match its checksums.
        StorageError: What was read back is not what was written.
        ExistsError: The destination is taken.

    Example:
        >>> _ = sf.save({"model": torch.nn.Linear(4, 2)}, "step-1")
        >>> _ = sf.copy("step-1", "memory://backups/step-1")
        >>> sf.diff("step-1", "memory://backups/step-1").equal
        True
    """
    selection = Selection(only, exclude, rename, masters, tokenizer, attachments)
    store = open_store(destination)
    copier = None
    try:
        with start_job(
            "copy", max_memory=max_memory, places=(source, store), progress=progress, group=group
        ) as job:
            copier = _CheckpointCopy(job, store, overwrite, compress)
            return copier.copy(source, selection)
    except DamagedError as error:
        if copier is None or not copier.is_reading_back:
            raise
        if selection.changes_nothing:  # then the source's bytes were passed on unchecked
            verify(source, max_memory=max_memory, progress=progress, group=group)
        raise StorageError(
            f"the copy did not read back as it was written, and was removed: {error}"
        ) from None


class _CheckpointCopy:
    """One copy to `store`, on every rank of a job."""

    def __init__(self, job: Job, store: Store, overwrite: bool, compress: bool | None) -> None:
        self._job = job
        self._store = store
        self._overwrite = overwrite
        self._compress = compress
        self.is_reading_back = False
        """Whether damage that shows from now on was found in the copy."""

    def copy(self, location: Location, selection: Selection) -> WriteReport:
        job, store = self._job, self._store
        if not selection.changes_nothing:
            source = open_input(job, location, store, selection)
            return write_shardfmt(job, source, store, {}, None, self._options(source))
        source = open_accounted(location)
        guard_source(job, source, location, store)
        if source.catalogue.format != FORMAT:
            return self._copy_foreign(source)
        return self._copy_own(source)

    def _options(self, source: Source) -> WriteOptions:
        compress = self._compress
        if compress is None:  # a file of deltas is coded in any case, and so tells nothing
            whole_files = [record for record in source.catalogue.files.values() if record.base is None]
            compress = bool(whole_files) and all(record.plain_size is not None for record in whole_files)
        return WriteOptions(self._overwrite, compress, before_commit=self._read_back)

    def _copy_own(self, source: Source) -> WriteReport:
        """Copy a shardfmt checkpoint with the same pieces in the same files.

        The copy gets a new save id, so that two jobs that copy to one place never share a file. One node's
        part keeps its id, by which the other nodes' parts know it.
        """
        job, store, catalogue = self._job, self._store, source.catalogue
        with source.gone_is_not_damage():
            check_sizes(source)
        check_hides_nothing(store)
        fixed_id = catalogue.save_id if catalogue.partial else ""
        save_id, commit = begin_commit(job, store, self._overwrite, fixed_id)
        if all(self._can_stay(record) for record in catalogue.files.values()):
            written = self._copy_data_files(source, save_id, commit)
        else:
            recoded, files = plan_recoding(source, job.budget.window)
            recoded.save_id = save_id
            written = write_and_commit(job, store, commit, recoded, files, self._options(source))
        return WriteReport(store.url(), FORMAT, len(catalogue.tensors), written, catalogue.notices)

    def _can_stay(self, record: FileRecord) -> bool:
        """Whether a data file can be copied byte for byte."""
        stands_alone = not record.shared and record.base is None
        return stands_alone and self._compress in (None, record.plain_size is not None)

    def _copy_data_files(self, source: Source, save_id: str, commit: Commit) -> int:
        """The files stay as they are, so their checksums vouch for both the source and the transfer."""
        job, store, records = self._job, self._store, source.catalogue.files
        sizes = {path: record.size for path, record in records.items()}
        names = {
            path: stored_name(name, records[path].plain_size is not None)
            for path, name in plain_names(list(records)).items()
        }
        new_paths = {path: f"{commit.folder}/{name}" for path, name in names.items()}
        manifest = _moved_manifest(source, save_id, new_paths)

        def chunks(path: str) -> Iterator[memoryview]:
            for chunk in self._chunks(source, path, sizes[path]):
                yield chunk
                job.meter.advance(len(chunk))

        def write(path: str) -> None:
            store.write(new_paths[path], Repeatable(partial(chunks, path)), sizes[path], job.budget.upload)

        job.divide("write", list(sizes), lambda path: sizes[path], write)
        self._read_back(manifest)
        job.team.on_leader(lambda: commit.publish(manifest, {names[path]: sizes[path] for path in sizes}))
        return sum(sizes.values())

    def _read_back(self, manifest: bytes) -> None:
        """Verify the destination's files against a manifest that is not yet published."""
        written = Source(self._store, decode_manifest(manifest))
        sizes = {path: record.size for path, record in written.catalogue.files.items()}
        if unseen := wait_for_files(self._store, "", sizes):
            raise StorageError(
                f"{self._store.url()} does not show {list_some(unseen)} as written; all ranks must share it"
            )
        self.is_reading_back = True
        verify_source(self._job, written)

    def _copy_foreign(self, source: Source) -> WriteReport:
        """Copy every file, and compare its hash on the way with that of what the destination gives back."""
        job, store, catalogue = self._job, self._store, source.catalogue
        if self._compress:
            raise UsageError(
                f"a copy of {source.url} keeps the format {catalogue.format}, which cannot be compressed; "
                f"reshard it to the format {FORMAT} instead"
            )
        if damaged_parts(source) or any(not file.endswith(".safetensors") for file in _tensor_files(source)):
            verify_source(job, source)  # files of torch.save have checksums, which opening does not check
        notices = [catalogue.shard_of] if catalogue.shard_of else []
        if source.url == source.store.url():
            listing = source.store.list()
            notices += [f"{folder}/ is left behind" for folder in listing.folders if folder in _NOT_COPIED]
            files = [
                self._file(source, path, size) for path, size in _files_in(source.store, listing).items()
            ]
            written = write_foreign_folder(job, store, files, self._overwrite, read_back=True)
        else:
            name = source.url.rpartition("/")[2]
            file = self._file(source, name, source.blob_size(Blob(name)))
            written = write_file(job, store, file.size, file.chunks, self._overwrite, read_back=True)
        return WriteReport(store.url(), catalogue.format, len(catalogue.tensors), written, notices)

    def _file(self, source: Source, path: str, size: int) -> OutputFile:
        return OutputFile(path, size, partial(self._chunks, source, path, size))

    def _chunks(self, source: Source, path: str, size: int) -> Iterator[memoryview]:
        """The bytes of a file, in windows that are each valid until the next."""
        window = self._job.budget.window
        with source.borrowed(min(size, window)) as buffer:
            for offset in range(0, size, window):
                chunk = buffer[: min(size - offset, window)]
                source.fetch(path, offset, [chunk], len(chunk))
                yield chunk


def _tensor_files(source: Source) -> set[str]:
    return {piece.file for tensor in source.catalogue.tensors.values() for piece in tensor.pieces}


def _files_in(folder: Store, listing: Listing) -> dict[str, int]:
    """The size of each file of a foreign checkpoint. The one that makes it look whole comes last."""
    sizes = {name: size for name, size in listing.files.items() if not is_draft(name) and name != UNFINISHED}
    for name in listing.folders:
        if name not in _NOT_COPIED:
            sizes |= {f"{name}/{path}": size for path, size in folder.walk(name).items()}
    last = commit_file(listing)
    if last is not None:
        sizes[last] = sizes.pop(last)
    return sizes


def _moved_manifest(source: Source, save_id: str, paths: dict[str, str]) -> bytes:
    """The source's manifest with another id and other paths. Members that we do not know are kept."""
    data = source.store.read(MANIFEST, MAX_MANIFEST_BYTES)
    if decode_manifest(data).save_id != source.catalogue.save_id:
        raise NotFoundError(f"{source.url} was replaced while it was being copied; copy it again")
    record = loads(data)
    del record["checksum"]
    record["id"] = save_id
    for file in record["files"]:
        file["path"] = paths[file["path"]]
    return seal(record)
