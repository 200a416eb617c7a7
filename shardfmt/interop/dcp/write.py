"""Writes a folder that stock `torch.distributed.checkpoint` loads, streamed and with no torch.

A data file is a row of `torch.save` archives, one for each chunk or value. `.metadata` is a pickle of DCP's
own classes that says where each lies. It is written last, and commits the folder.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from shardfmt.engine.offline.folder import OutputFile, small_file
from shardfmt.engine.offline.job import Job, WriteReport
from shardfmt.engine.read.source import Source
from shardfmt.errors import list_some
from shardfmt.format.catalogue import Placement, TensorInfo
from shardfmt.interop.dcp.items import DcpItem, DcpState
from shardfmt.interop.dcp.read import DCP
from shardfmt.interop.dcp.write_metadata import ArchivePosition, encode_metadata
from shardfmt.interop.destination import write_foreign_folder
from shardfmt.interop.hf.files import attached_file, companions
from shardfmt.interop.streamed import StreamedTensor
from shardfmt.interop.torch_save.write import torch_file_chunks
from shardfmt.layout import Box
from shardfmt.layout.boxes import box_shape, full_box
from shardfmt.layout.layout import box_layout
from shardfmt.storage import Buffer, Store

_FILE_BYTES = 4 << 30  # a rank's chunks go to a further file past this, so that threads can share the work


class _ItemArchive(NamedTuple):
    """One `torch.save` within a data file."""

    key: str
    box: Box | None
    """The chunk of a tensor that it holds. None for a value."""
    size: int
    chunks: Callable[[], Iterable[Buffer]]


def write_dcp(
    job: Job, source: Source, store: Store, placements: Mapping[str, Placement], overwrite: bool
) -> WriteReport:
    """Write all of `source`. Each tensor is cut into chunks along the pieces of its new placement."""
    state = DcpState(source)
    by_rank: defaultdict[int, list[_ItemArchive]] = defaultdict(list)
    for key, item in state.items.items():
        for rank, archive in _archives(job, source, state, key, item, placements):
            by_rank[rank].append(archive)

    files, positions = [], []
    for rank, archives in sorted(by_rank.items()):
        for index, members in enumerate(_fill_files(archives)):
            name, offset = f"__{rank}_{index}.distcp", 0
            for archive in members:
                positions.append(ArchivePosition(archive.key, archive.box, name, offset, archive.size))
                offset += archive.size
            files.append(OutputFile(name, offset, partial(_concatenated, members)))

    notices = list(state.notices)
    attachments = source.catalogue.attachments
    kept = companions(source)
    files += [attached_file(source, name) for name in kept]
    if others := [name for name in attachments if name not in kept]:
        notices.append(f"a DCP folder takes only a config and a tokenizer; left behind: {list_some(others)}")
    if source.catalogue.omitted:
        notices.append(f"the source was saved without the frozen {list_some(source.catalogue.omitted, 3)}")
    files.append(small_file(".metadata", encode_metadata(state.items, positions)))
    written = write_foreign_folder(job, store, files, overwrite)
    return WriteReport(
        store.url(), DCP, sum(item.is_tensor for item in state.items.values()), written, notices
    )


def _archives(
    job: Job, source: Source, state: DcpState, key: str, item: DcpItem, placements: Mapping[str, Placement]
) -> Iterator[tuple[int, _ItemArchive]]:
    """The archives of one item, each with the rank whose file takes it."""
    content, window = item.content, job.budget.window
    if not isinstance(content, TensorInfo):
        box = full_box(content.shape) if item.is_tensor else None
        yield 0, _archive(key, box, partial(state.pickled, content, window))
        return
    chunks = [
        (piece.rank or 0, region.box)
        for piece in placements[content.name].pieces
        for region in piece.layout._regions
    ]
    for rank, box in chunks or [(0, full_box(content.shape))]:  # DCP gives an empty tensor one empty chunk
        data = partial(source.stream, content, box_layout(content.shape, box), window)
        tensor = StreamedTensor(content.dtype, box_shape(box), data)
        yield rank, _archive(key, box, partial(torch_file_chunks, tensor))


def _archive(key: str, box: Box | None, save: Callable[[], tuple[int, Iterator[Buffer]]]) -> _ItemArchive:
    """`save` gives the size at once, and reads nothing until its bytes are asked for."""
    size, _ = save()
    return _ItemArchive(key, box, size, lambda: save()[1])


def _fill_files(archives: list[_ItemArchive]) -> Iterator[list[_ItemArchive]]:
    members: list[_ItemArchive] = []
    size = 0
    for archive in archives:
        if members and size + archive.size > _FILE_BYTES:
            yield members
            members, size = [], 0
        members.append(archive)
        size += archive.size
    yield members


def _concatenated(archives: list[_ItemArchive]) -> Iterator[Buffer]:
    for archive in archives:
        yield from archive.chunks()
