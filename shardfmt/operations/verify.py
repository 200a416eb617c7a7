"""Reads a whole checkpoint and checks all that can be checked."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardfmt.engine.files import check_size
from shardfmt.engine.groups import Group
from shardfmt.engine.job import Job, start_job
from shardfmt.engine.meter import ProgressCallback
from shardfmt.engine.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, itemize
from shardfmt.format.catalogue import (
    Blob,
    InlineValue,
    PerRankValue,
    Piece,
    Placement,
    TensorInfo,
    UnreadableValue,
)
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.strict_json import Json, brief, damaged
from shardfmt.format.versions import FORMAT
from shardfmt.interop.detect import open_source
from shardfmt.layout import Copy
from shardfmt.layout.cover import hint_fault
from shardfmt.storage import Location

_MOST_PROBLEMS = 50


@dataclass(frozen=True)
class VerifyReport:
    """A checkpoint in which nothing was found wrong."""

    path: str
    format: str
    checksums: bool
    """False for a format that has none of its own. The notices then say what was checked, and what not."""
    tensors: int
    files: int
    bytes_read: int
    notices: list[str]


@dataclass
class _Contents:
    """What the catalogue expects of one file."""

    path: str
    placed: list[tuple[list[TensorInfo], Piece]]
    """Each piece once, with the tensors that share its placement: a manifest can claim billions in all."""
    values: list[tuple[str, Blob]]
    attachments: list[Blob]

    @property
    def pieces(self) -> Iterator[tuple[TensorInfo, Piece]]:
        return ((tensor, piece) for tensors, piece in self.placed for tensor in tensors)


def verify(
    path: Location,
    *,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> VerifyReport:
    """Read every byte of a checkpoint. Raises a `DamagedError` that names each file with a fault.

    If `group` is a process group, its ranks all make this call and divide the work.
    """
    with start_job("verify", max_memory=max_memory, places=[path], progress=progress, group=group) as job:
        source = open_source(path)
        job.same_source(source)
        catalogue = source.catalogue
        check_hints(source)
        inline = {name: value for name, value in catalogue.values.items() if isinstance(value, InlineValue)}
        for name, value in [*inline.items(), ("metadata", InlineValue(catalogue.metadata))]:
            source.decode(value, name, torch_types=False)
        files = _contents(source)
        found = job.divide(
            "verify", files, lambda file: _size(source, file), lambda file: _check(job, source, file)
        )
        bare = job.team.agree(None, lambda _: _conclude(source, found))
        return VerifyReport(
            source.url,
            catalogue.format,
            checksums=catalogue.format == FORMAT,
            tensors=len(catalogue.tensors),
            files=len(files),
            bytes_read=job.team.agree(source.bytes_read, sum),
            notices=list(_notices(source, bare, sum(bool(file.placed) for file in files))),
        )


def check_sizes(source: Source) -> None:
    """Hold the manifest's word against its files, before any work is planned piece by piece."""
    run_all(lambda file: check_size(source.store, *file), source.catalogue.files.items(), source.threads)


def check_hints(source: Source) -> None:
    """Slice pairs are the truth, so rules that do not reproduce them are damage."""
    checked = set()
    distinct = {(tensor.hint, tensor.placement): tensor for tensor in source.catalogue.tensors.values()}
    for name, _, shape, placement, hint in distinct.values():
        if hint is None or source.catalogue.format != FORMAT:
            continue
        layouts = tuple([piece.layout for piece in placement.pieces])
        if (hint, shape, layouts) not in checked and (fault := hint_fault(hint, shape, layouts)):
            raise damaged(source.store.url(MANIFEST), f"for {brief(name)}, {fault}")
        checked.add((hint, shape, layouts))


def _contents(source: Source) -> list[_Contents]:
    catalogue = source.catalogue
    files = {path: _Contents(path, [], [], []) for path in catalogue.files}

    def file(path: str) -> _Contents:
        return files.get(path) or files.setdefault(path, _Contents(path, [], [], []))

    users: dict[Placement, list[TensorInfo]] = {}
    for tensor in catalogue.tensors.values():
        users.setdefault(tensor.placement, []).append(tensor)
    for placement, tensors in users.items():
        for piece in placement.pieces:
            file(piece.file).placed.append((tensors, piece))
    for name, value in catalogue.values.items():
        for blob in [item[0] for item in value.items if item] if isinstance(value, PerRankValue) else [value]:
            if isinstance(blob, Blob):
                file(blob.file).values.append((name, blob))
    for blob in catalogue.attachments.values():
        file(blob.file).attachments.append(blob)
    return list(files.values())


def _size(source: Source, file: _Contents) -> int:
    if file.path in source.catalogue.files:
        return source.catalogue.files[file.path].size
    return sum(piece.layout._numel * tensor.dtype.itemsize for tensor, piece in file.pieces)


def _check(job: Job, source: Source, file: _Contents) -> Json:
    """What is wrong with the file; or else whether checksums vouch for all of its tensors."""
    vouched = True
    try:
        if file.path in source.catalogue.files:
            for tensor, piece in file.pieces:
                source.locate(tensor, piece)
            _check_blocks(job, source, file.path)
        elif file.placed:
            from shardfmt.operations.verify_foreign import check_foreign

            vouched = check_foreign(job, source, file.path, list(file.pieces))
        for name, blob in file.values:
            source.decode(blob, name, torch_types=False)
        for blob in file.attachments:
            source.blob_size(blob)
    except DamagedError as error:
        return str(error)
    finally:
        source.forget(file.path)
    return vouched


def _check_blocks(job: Job, source: Source, path: str) -> None:
    """Every entry, also padding and those that the manifest does not mention."""
    for key, span in source.data_file(path).header.spans.items():
        extent = source.extent(path, key, span)._replace(itemsize=1)
        with source.borrowed(min(extent.nbytes, job.budget.window)) as buffer:
            for start in range(0, extent.nbytes, job.budget.window):
                copy = Copy((min(job.budget.window, extent.nbytes - start),), start, (1,), 0, (1,))
                source.run([source.plan_entry(extent, (copy,), buffer)], job.meter, job.budget.window)


def _conclude(source: Source, found: list[Json]) -> int:
    """Raise the faults, or count the files whose tensors have no checksums."""
    faults = [result for result in found if isinstance(result, str)]
    if len(faults) > 1:
        raise DamagedError(
            itemize(f"{len(faults)} files of {source.url} are damaged", faults[:_MOST_PROBLEMS])
        )
    if faults:
        raise DamagedError(faults[0])
    return found.count(False)


def _notices(source: Source, bare: int, files: int) -> Iterator[str]:
    """`bare` of the `files` that hold tensors have no checksums."""
    catalogue = source.catalogue
    if catalogue.format != FORMAT and bare == files:
        yield f"this {catalogue.format} checkpoint has no checksums, so only its structure was checked"
    elif catalogue.format != FORMAT:
        yield (
            f"the {catalogue.format} format has no checksums of its own. Tensors match the CRC-32 from "
            f"torch.save in {files - bare} of {files} files; of all else, only the structure was checked"
        )
    if catalogue.partial:
        yield "this is one node's part of a checkpoint; verify the other nodes' parts too"
    for name, value in catalogue.values.items():
        if isinstance(value, UnreadableValue):
            yield f"{name} was not checked: {value.reason}"
