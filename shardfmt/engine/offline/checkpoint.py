"""Writes a checkpoint offline, as the ranks of some mesh would have saved it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardfmt.engine.offline.job import Job
from shardfmt.engine.offline.plan import OutputTensor, PlannedFile, plan_tensors
from shardfmt.engine.offline.shared_reads import group_files, write_side_by_side
from shardfmt.engine.read.source import Source
from shardfmt.engine.write.assign_tensors import Files
from shardfmt.engine.write.commit import Commit, check_destination, data_folder, new_save_id
from shardfmt.engine.write.data_file import Entry
from shardfmt.engine.write.entries import file_writer
from shardfmt.engine.write.local_plan import INLINE_BYTES
from shardfmt.errors import ExistsError
from shardfmt.format.catalogue import Blob, Catalogue, FileRecord, InlineValue, PerRankValue
from shardfmt.format.data_header import EntryInfo, attachment_key, value_key
from shardfmt.format.dtypes import U8
from shardfmt.format.file_records import stored_name, stored_sizes
from shardfmt.format.manifest import encode_manifest
from shardfmt.format.names import branches, check_name, subtree_of
from shardfmt.format.strict_json import dumps
from shardfmt.format.versions import FORMAT, VERSION
from shardfmt.integers import ceil_div
from shardfmt.layout import Axes
from shardfmt.storage import Store

_LARGEST_GROUP = 8  # of files that are written side by side
_LEAST_UPLOAD = 8 << 20  # for one of them: an object store's smallest part, and room to fill the next


class WriteOptions(NamedTuple):
    """How a checkpoint is written, whatever is in it."""

    overwrite: bool = False
    compress: bool = False
    before_commit: Callable[[bytes], None] | None = None
    """Is given the manifest, on every rank, once all files are written."""


def write_checkpoint(
    job: Job,
    store: Store,
    tensors: Sequence[OutputTensor],
    mesh: Axes,
    rest: Source,
    options: WriteOptions,
    *,
    copied_from: Source | None = None,
) -> int:
    """Write and commit `tensors`, with the aliases, values and attachments of `rest`.

    If `tensors` are those of `copied_from`, unchanged, then files can share their reads. Returns the number
    of bytes that all ranks wrote.
    """
    save_id, commit = begin_commit(job, store, options.overwrite)
    catalogue = Catalogue(FORMAT, VERSION, mesh=mesh, save_id=save_id, metadata=rest.catalogue.metadata)
    catalogue.tensors, tensor_files = plan_tensors(tensors)
    files = [*tensor_files, *_value_files(rest, catalogue)]
    _carry_structure(rest.catalogue, catalogue)
    return write_and_commit(job, store, commit, catalogue, files, options, copied_from)


def write_and_commit(
    job: Job,
    store: Store,
    commit: Commit,
    catalogue: Catalogue,
    files: Sequence[PlannedFile],
    options: WriteOptions,
    copied_from: Source | None = None,
) -> int:
    """Write the planned files, enter them in `catalogue`, and publish that. Returns their bytes."""
    records = _write_files(job, store, commit.folder, files, options.compress, copied_from)
    manifest = b""
    if job.team.leads:
        catalogue.files = {file.name: records[file.name] for file in files}
        manifest = encode_manifest(catalogue, commit.folder)
    if options.before_commit is not None:
        options.before_commit(job.team.from_leader(bytes, lambda: manifest))
    if job.team.leads:
        commit.publish(manifest, stored_sizes(catalogue.files))
    return job.team.total(sum(record.size for record in records.values()))


def _write_files(
    job: Job,
    store: Store,
    folder: str,
    files: Sequence[PlannedFile],
    compress: bool,
    copied_from: Source | None,
) -> dict[str, FileRecord]:
    """Write the files, divided among the ranks. Rank 0 gets the record of each."""
    budget = job.budget
    upload_memory = budget.threads * budget.upload  # which is half of all
    most_at_once = max(upload_memory // max(2 * budget.window, _LEAST_UPLOAD), budget.threads)
    groups = [[file] for file in files]
    if copied_from is not None:
        # Every rank must come to the same groups, and should have one to write.
        largest = min(most_at_once, _LARGEST_GROUP, ceil_div(len(files), job.team.size))
        largest, window = job.team.from_leader(tuple[int, int], lambda: (largest, budget.window))
        groups = group_files(copied_from, files, largest, window)
    group_size = max(map(len, groups), default=1)
    groups_at_once = min(budget.threads, max(most_at_once // group_size, 1))
    upload = upload_memory // (groups_at_once * group_size)

    def write(file: PlannedFile) -> FileRecord:
        path = f"{folder}/{stored_name(file.name, compress)}"
        return file_writer(file.entries(), compress).write(store, path, file.rank, job.meter, upload)

    def write_group(group: list[PlannedFile]) -> list[FileRecord]:
        if copied_from is None or len(group) == 1:
            return [write(group[0])]
        return write_side_by_side(copied_from, group, window, write)

    results = job.divide(
        "write",
        groups,
        lambda group: sum(file.nbytes for file in group),
        write_group,
        result=list[FileRecord],
        threads=groups_at_once,
    )
    records: dict[str, FileRecord] = {}
    for group, group_records in zip(groups, results, strict=False):  # other ranks get no results
        records.update(zip([file.name for file in group], group_records, strict=True))
    return records


def begin_commit(job: Job, store: Store, overwrite: bool, fixed_id: str = "") -> tuple[str, Commit]:
    """Check the destination, and agree on a save id. If the job fails, the data of that id is removed."""

    def choose_id() -> str:
        check_destination(store, overwrite)
        if fixed_id and any(store.list(data_folder(fixed_id))):
            raise ExistsError(
                f"{store.url()} already has data of this very save; delete it, or write elsewhere"
            )
        return fixed_id or new_save_id()

    save_id = job.team.from_leader(str, choose_id)
    commit = Commit(store, save_id, overwrite)
    if job.team.leads:
        job.cleanup.enter_context(commit.guard())
    return save_id, commit


def _value_files(source: Source, catalogue: Catalogue) -> list[PlannedFile]:
    """Enter the values and attachments of `source` in `catalogue`, and plan the files for the large ones.

    Values are copied without being decoded. A per-rank value stays under the mesh that saved it.
    """
    packer = _BlobPacker(source)
    for name, value in source.catalogue.values.items():
        check_name(name)
        if isinstance(value, PerRankValue):
            items = list(value.items)
            for place, item in enumerate(items):
                if item is not None:
                    blob, rank = item
                    items[place] = (packer.add(name, value_key(name, place), blob), rank)
            catalogue.values[name] = PerRankValue(value.axes, items)
        elif isinstance(value, Blob):
            catalogue.values[name] = packer.add(name, value_key(name, 0), value)
        elif isinstance(value, InlineValue):
            catalogue.values[name] = value
            if len(text := dumps(value.tree)) > INLINE_BYTES:
                catalogue.values[name] = packer.add(name, value_key(name, 0), Blob("", data=text))
    for name, blob in source.catalogue.attachments.items():
        catalogue.attachments[check_name(name)] = packer.add("", attachment_key(name), blob)
    return packer.files()


class _BlobPacker:
    """Collects values and attachments into data files. A blob is read only when its file is written."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._files = Files(lambda _rank, index, _subtree: f"values-{index}.safetensors")
        self._entries: defaultdict[str, list[Entry]] = defaultdict(list)

    def add(self, name: str, key: str, blob: Blob) -> Blob:
        """Reserve the entry `key` for a blob of the source, and return where it will lie."""
        size = self._source.blob_size(blob)
        file = self._files.room(0, subtree_of(name), size)
        self._entries[file.name].append(Entry(EntryInfo(key, U8, (size,)), lambda: [self._source.blob(blob)]))
        return Blob(file.name, key)

    def files(self) -> list[PlannedFile]:
        return [
            PlannedFile(file.name, None, file.nbytes, self._entries[file.name].copy)
            for file in self._files.all()
        ]


def _carry_structure(old: Catalogue, new: Catalogue) -> None:
    """Keep the ties and the containers that still have something to refer to."""
    new.aliases = {
        check_name(alias): target for alias, target in old.aliases.items() if target in new.tensors
    }
    inner = branches(new.names())
    new.containers = {name: kind for name, kind in old.containers.items() if name in inner}
    new.omitted = old.omitted
    new.extensions = old.extensions
