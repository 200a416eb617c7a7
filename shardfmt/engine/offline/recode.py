"""Writes a checkpoint's data files again, with the same pieces in each, plain or compressed.

The result stands alone: deltas are applied, and what lay in a run's shared files now lies in its own.
"""

import dataclasses
from collections import defaultdict
from functools import partial

from shardfmt.engine.offline.plan import PlannedFile
from shardfmt.engine.read.source import Source
from shardfmt.engine.write.data_file import Entry
from shardfmt.format.catalogue import (
    BLOCK_BYTES,
    Blob,
    Catalogue,
    PerRankValue,
    PieceInfo,
    Placement,
    TensorInfo,
    Value,
)
from shardfmt.format.data_header import EntryInfo, piece_key
from shardfmt.format.dtypes import U8


def plan_recoding(source: Source, window: int) -> tuple[Catalogue, list[PlannedFile]]:
    """The new catalogue, which has no file records yet, and the files to write for it."""
    return _Recoding(source, window).plan()


def plain_names(paths: list[str]) -> dict[str, str]:
    """A name for each data file in one new folder: its own, unless two would then be the same."""
    names = {path: path.rpartition("/")[2] for path in paths}
    stems = {path: name.removesuffix(".coded").removesuffix(".safetensors") for path, name in names.items()}
    if len(set(stems.values())) < len(stems):
        stems = {path: f"part-{index}" for index, path in enumerate(paths)}
    return {path: f"{stem}.safetensors" for path, stem in stems.items()}


class _Recoding:
    """Collects what the catalogue uses of each file. A base, or an entry that nothing uses, is dropped."""

    def __init__(self, source: Source, window: int) -> None:
        self._source = source
        self._window = window
        self._pieces: defaultdict[str, list[tuple[TensorInfo, PieceInfo]]] = defaultdict(list)
        self._blobs: defaultdict[str, list[Blob]] = defaultdict(list)
        catalogue = source.catalogue
        for tensor in catalogue.tensors.values():
            for piece in tensor.pieces:
                self._pieces[piece.file].append((tensor, piece))
        for value in (*catalogue.values.values(), *catalogue.attachments.values()):
            for blob in _blobs_of(value):
                self._blobs[blob.file].append(blob)
        self._names = plain_names(
            [path for path in catalogue.files if path in self._pieces or path in self._blobs]
        )

    def plan(self) -> tuple[Catalogue, list[PlannedFile]]:
        old = self._source.catalogue
        placements = {tensor.placement for tensor in old.tensors.values()}
        moved = {placement: self._moved_placement(placement) for placement in placements}
        catalogue = dataclasses.replace(
            old,
            tensors={
                name: tensor._replace(placement=moved[tensor.placement])
                for name, tensor in old.tensors.items()
            },
            values={name: self._moved_value(value) for name, value in old.values.items()},
            attachments={name: self._moved_blob(blob) for name, blob in old.attachments.items()},
            files={},
            block_size=BLOCK_BYTES,
        )
        files = []
        for path, name in self._names.items():
            record = old.files[path]
            files.append(
                PlannedFile(name, record.rank, record.plain_size or record.size, partial(self._entries, path))
            )
        return catalogue, files

    def _moved_placement(self, placement: Placement) -> Placement:
        return Placement(piece._replace(file=self._names[piece.file]) for piece in placement.pieces)

    def _moved_blob(self, blob: Blob) -> Blob:
        return blob._replace(file=self._names[blob.file])

    def _moved_value(self, value: Value) -> Value:
        if isinstance(value, Blob):
            return self._moved_blob(value)
        if isinstance(value, PerRankValue):
            items = [None if item is None else (self._moved_blob(item[0]), item[1]) for item in value.items]
            return PerRankValue(value.axes, items)
        return value

    def _entries(self, path: str) -> list[Entry]:
        source = self._source
        entries = []
        for tensor, piece in self._pieces[path]:
            info = EntryInfo(
                piece_key(tensor.name, piece.part), tensor.dtype, piece.layout.shape, piece.layout
            )
            entries.append(
                Entry(info, partial(source.stream_entries, [source.locate(tensor, piece)], self._window))
            )
        for blob in self._blobs[path]:
            info = EntryInfo(str(blob.key), U8, (source.blob_size(blob),))
            entries.append(Entry(info, partial(self._blob_chunks, blob)))
        return entries

    def _blob_chunks(self, blob: Blob) -> list[bytes]:
        return [self._source.blob(blob)]


def _blobs_of(value: Value) -> list[Blob]:
    if isinstance(value, PerRankValue):
        return [item[0] for item in value.items if item is not None]
    return [value] if isinstance(value, Blob) else []
