"""Reads a whole checkpoint and checks all that can be checked."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfmt.distributed.process_groups import Group
from shardfmt.engine.offline.job import Job, start_job
from shardfmt.engine.progress import ProgressCallback
from shardfmt.engine.read.headers import check_size
from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, UnsupportedError, itemize, list_some
from shardfmt.format.catalogue import (
    Blob,
    InlineValue,
    PerRankValue,
    PieceInfo,
    Placement,
    TensorInfo,
    UnreadableValue,
)
from shardfmt.format.manifest import MANIFEST
from shardfmt.format.strict_json import damaged, short_repr
from shardfmt.format.versions import FORMAT
from shardfmt.interop.detect import damaged_parts, open_accounted
from shardfmt.layout.cover import hint_fault
from shardfmt.operations.verify_foreign import check_foreign, check_with_library, notices_of_loss
from shardfmt.storage import Location

_MOST_PROBLEMS = 50


@dataclass(frozen=True)
class VerifyReport:
    """A checkpoint in which nothing was found wrong, as `verify` returns it.

    Example:
        >>> _ = sf.save({"w": torch.ones(2)}, "checkpoint")
        >>> report = sf.verify("checkpoint")
        >>> report.format, report.tensors, report.notices
        ('shardfmt', 1, [])
    """

    path: str
    format: str
    checksums: bool
    """False for a format that has none of its own. The notices then say what was checked, and what not."""
    tensors: int
    files: int
    bytes_read: int
    notices: list[str]
    """What was not checked, and what lies beside the checkpoint."""


@dataclass
class _ExpectedEntries:
    """What the catalogue expects of one file."""

    path: str
    placed: list[tuple[list[TensorInfo], PieceInfo]] = field(default_factory=list)
    """Each piece once, with the tensors that share its placement: a manifest can claim billions in all."""
    values: list[tuple[str, Blob]] = field(default_factory=list)
    attachments: list[Blob] = field(default_factory=list)

    @property
    def pieces(self) -> Iterator[tuple[TensorInfo, PieceInfo]]:
        return ((tensor, piece) for tensors, piece in self.placed for tensor in tensors)


class _Finding(NamedTuple):
    """What checking one file gave."""

    fault: str = ""
    unsupported: str = ""
    """Why some of it could not be read, though it is not damaged."""
    has_checksums: bool = True


def verify(
    path: Location,
    *,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> VerifyReport:
    """Read every byte of a checkpoint of any format, and check it against all checksums that it has.

    Args:
        path: A checkpoint, or a run folder for its latest one.
        max_memory: A cap on buffers, in bytes or as text such as `256MiB`.
        progress: Called as the work advances.
        group: A process group whose ranks all make this call, and divide the work.

    Returns:
        What was checked. Its notices say what was not.

    Raises:
        DamagedError: It names each file with a fault.
        NotFoundError: There is no checkpoint at `path`.
        UnsupportedError: The checkpoint is in a form that shardfmt cannot read.

    Example:
        >>> _ = sf.save({"w": torch.ones(2)}, "checkpoint")
        >>> sf.verify("checkpoint").checksums
        True
    """
    with start_job("verify", max_memory=max_memory, places=[path], progress=progress, group=group) as job:
        source = open_accounted(path)
        job.same_source(source)
        return verify_source(job, source)


def verify_source(job: Job, source: Source) -> VerifyReport:
    """Verify a checkpoint that all ranks of `job` have opened."""
    catalogue = source.catalogue
    check_hints(source)
    for name, value in [*catalogue.values.items(), ("metadata", InlineValue(catalogue.metadata))]:
        if isinstance(value, InlineValue):
            source.decode(value, name, torch_types=False)
    files = _expected_entries(source)
    found = job.divide(
        "verify",
        files,
        lambda file: _size(source, file),
        lambda file: _check(job, source, file),
        result=_Finding,
    )
    notices = job.team.from_leader(list[str], lambda: _conclude(source, files, found))
    return VerifyReport(
        source.url,
        catalogue.format,
        checksums=catalogue.format == FORMAT,
        tensors=len(catalogue.tensors),
        files=len(files),
        bytes_read=job.team.total(source.bytes_read),
        notices=notices,
    )


def check_sizes(source: Source) -> None:
    """Check that each file has the size that the manifest records, before any work is planned on it."""
    files = source.catalogue.files
    run_all(lambda path: check_size(source.store_of(path), path, files[path]), files, source.threads)


def check_hints(source: Source) -> None:
    """Check that each tensor's split rules give its stored pieces. Rules that do not are damage."""
    checked = set()
    distinct = {(tensor.hint, tensor.placement): tensor for tensor in source.catalogue.tensors.values()}
    for tensor in distinct.values():
        name, shape, placement, hint = tensor.name, tensor.shape, tensor.placement, tensor.hint
        if hint is None or source.catalogue.format != FORMAT:
            continue
        layouts = tuple([piece.layout for piece in placement.pieces])
        if (hint, shape, layouts) not in checked and (fault := hint_fault(hint, shape, layouts)):
            raise damaged(source.store.url(MANIFEST), f"for {short_repr(name)}, {fault}")
        checked.add((hint, shape, layouts))


def _expected_entries(source: Source) -> list[_ExpectedEntries]:
    catalogue = source.catalogue
    files = {path: _ExpectedEntries(path) for path in catalogue.files}

    def file(path: str) -> _ExpectedEntries:
        if path not in files:
            files[path] = _ExpectedEntries(path)
        return files[path]

    users: dict[Placement, list[TensorInfo]] = {}
    for tensor in catalogue.tensors.values():
        users.setdefault(tensor.placement, []).append(tensor)
    for placement, tensors in users.items():
        for piece in placement.pieces:
            file(piece.file).placed.append((tensors, piece))
    for name, value in catalogue.values.items():
        if isinstance(value, Blob):
            file(value.file).values.append((name, value))
        elif isinstance(value, PerRankValue):
            for blob, _ in filter(None, value.items):
                file(blob.file).values.append((name, blob))
    for blob in catalogue.attachments.values():
        file(blob.file).attachments.append(blob)
    for path in sorted(catalogue.read_files - files.keys()):
        if source.store.size(path) is not None:  # a reader may account for a whole folder
            file(path)
    return list(files.values())


def _size(source: Source, file: _ExpectedEntries) -> int:
    if file.path in source.catalogue.files:
        return source.catalogue.files[file.path].size
    return sum(piece.layout._numel * tensor.dtype.itemsize for tensor, piece in file.pieces)


def _check(job: Job, source: Source, file: _ExpectedEntries) -> _Finding:
    try:
        with source.gone_is_not_damage():
            return _Finding(has_checksums=_check_file(job, source, file))
    except DamagedError as error:
        return _Finding(fault=str(error))
    except UnsupportedError as error:
        return _Finding(unsupported=str(error), has_checksums=False)
    finally:
        source.forget(file.path)


def _check_file(job: Job, source: Source, file: _ExpectedEntries) -> bool:
    """Raise what is wrong with a file. Returns whether checksums vouch for all of its tensors."""
    has_checksums = True
    if file.path in source.catalogue.files:
        for tensor, piece in file.pieces:
            source.locate(tensor, piece)
        _check_blocks(job, source, file.path)
        if source.catalogue.files[file.path].plain_size is None:
            check_with_library(source.store_of(file.path), file.path)
    elif file.placed or file.path in source.catalogue.read_files:
        has_checksums = check_foreign(job, source, file.path, list(file.pieces))
    for name, blob in file.values:
        source.decode(blob, name, torch_types=False)
    for blob in file.attachments:
        source.blob_size(blob)
    return has_checksums


def _check_blocks(job: Job, source: Source, path: str) -> None:
    """Hash every entry of a data file, also padding and those that the manifest does not mention."""
    spans = source.data_file(path).header.spans
    extents = (source.extent(path, key, span) for key, span in spans.items())
    for _ in source.stream_entries(extents, job.budget.window, job.meter):
        pass


def _conclude(source: Source, files: list[_ExpectedEntries], findings: list[_Finding]) -> list[str]:
    """Raise the faults that were found, or else return the notices."""
    faults = [*damaged_parts(source), *(finding.fault for finding in findings if finding.fault)]
    faults = list(dict.fromkeys(faults))  # a base's fault is also found through each file that uses it
    if len(faults) > 1:
        raise DamagedError(
            itemize(f"{len(faults)} files of {source.url} are damaged", faults[:_MOST_PROBLEMS])
        )
    if faults:
        raise DamagedError(faults[0])
    return list(_notices(source, files, findings))


def _notices(source: Source, files: list[_ExpectedEntries], findings: list[_Finding]) -> Iterator[str]:
    catalogue = source.catalogue
    if catalogue.format != FORMAT:
        with_tensors = [finding for file, finding in zip(files, findings, strict=True) if file.placed]
        summed = sum(finding.has_checksums for finding in with_tensors)
        if summed:
            yield (
                f"the {catalogue.format} format has no checksums of its own. Tensors match the CRC-32 from "
                f"torch.save in {summed} of {len(with_tensors)} files; of all else, only the structure was "
                "checked"
            )
        else:
            yield f"this {catalogue.format} checkpoint has no checksums, so only its structure was checked"
    if catalogue.partial:
        yield "this is one node's part of a checkpoint; verify the other nodes' parts too"
    for name, value in catalogue.values.items():
        if isinstance(value, UnreadableValue):
            yield f"{name} was not checked: {value.reason}"
    for finding in findings:
        if finding.unsupported:
            yield f"not checked to its end: {finding.unsupported}"
    attached = [name for name, blob in catalogue.attachments.items() if blob.key is None]
    if unchecked := [name for name in attached if name not in catalogue.read_files]:
        yield f"the contents of {list_some(unchecked, _MOST_PROBLEMS)} were not checked"
    for notice in catalogue.notices:
        notice = notice.replace("not read, and so left behind", "not checked")
        yield notice.replace(" left behind: ", " left behind, and not checked: ")
    if catalogue.format != FORMAT:
        yield from notices_of_loss(source)
