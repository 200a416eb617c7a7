"""Reads the tensors in a file of another program's. Only those from `torch.save` have checksums."""

from collections.abc import Iterator, Sequence

from shardfmt.engine.files import read_range
from shardfmt.engine.job import Job
from shardfmt.engine.source import Source
from shardfmt.format.catalogue import Piece, TensorInfo
from shardfmt.interop.dcp import chunk_archive
from shardfmt.interop.torch_file_zip import ZIP_MAGIC, Archive

_HEAD_BYTES = 9  # a safetensors header may have any length, but it starts with a brace


def check_foreign(job: Job, source: Source, path: str, pieces: Sequence[tuple[TensorInfo, Piece]]) -> bool:
    """Read all of `pieces`, which lie in the file `path`. Returns whether CRCs vouch for all of them."""
    if source.catalogue.format != "dcp":  # whose files are many zips, end to end
        head = read_range(source.store, path, 0, _HEAD_BYTES)
        if head.startswith(ZIP_MAGIC) and not head.endswith(b"\0\0\0\0{"):
            return _check_archive(job, source, Archive(source.store, path))
    vouched = [_check_piece(job, source, tensor, piece) for tensor, piece in pieces]
    return all(vouched)


def _check_piece(job: Job, source: Source, tensor: TensorInfo, piece: Piece) -> bool:
    if slot := chunk_archive(tensor, piece):
        return _check_archive(job, source, Archive(source.store, *slot))
    for chunk in source.stream(tensor, piece.layout, job.budget.window):
        job.meter.advance(len(chunk))
    return False


def _check_archive(job: Job, source: Source, archive: Archive) -> bool:
    def chunks(name: str) -> Iterator[memoryview]:
        start, size = archive.locate(name)
        with source.borrowed(min(size, job.budget.window)) as buffer:
            for done in range(0, size, job.budget.window):
                chunk = buffer[: min(size - done, job.budget.window)]
                source.fetch(archive.path, start + done, [chunk], len(chunk))
                job.meter.advance(len(chunk))
                yield chunk

    vouched = [archive.check(name, chunks(name)) for name in archive.records if name.startswith("data/")]
    return all(vouched)
