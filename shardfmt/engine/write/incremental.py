"""Incremental saves: each data file is either a new base in the run's shared folder, or deltas against one.

Every rank decides for its own files, from the manifest of the previous checkpoint. Nothing is gathered.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardfmt.engine.read.headers import read_manifest
from shardfmt.engine.read.source import Source
from shardfmt.errors import CheckpointError, DamagedError, StorageError
from shardfmt.format.catalogue import BLOCK_BYTES, FileRecord
from shardfmt.format.data_header import EntryInfo
from shardfmt.layout import Axes
from shardfmt.storage import Store

_PAYING_SHARE = 0.5  # of the base's size: once the last deltas took more, a new base is written
_USEFUL_SHARE = 0.5  # of a file's bytes: with fewer of them in the base, likewise

_log = logging.getLogger(__name__)


class Incremental(NamedTuple):
    """Asks for an incremental save into a step folder of a run."""

    previous: str | None
    """The step folder whose bases may be used again. With None, every file is a new base."""


class Bases:
    """The bases of the previous checkpoint that are still worth using."""

    def __init__(self, source: Source) -> None:
        self.source = source
        files, run = source.catalogue.files, source.store.split()[0].url()
        # A step that is a link into another run has its bases there, where a new step would not find them.
        shared = [path for path, record in files.items() if record.shared]
        self._by_stem = {_stem(path): path for path in shared if source.store_of(path).url() == run}
        for path, record in files.items():
            if record.base is not None and _data_bytes(record) > _PAYING_SHARE * _data_bytes(
                files[record.base]
            ):
                self._by_stem.pop(_stem(path), None)

    @classmethod
    def of(cls, checkpoint: Store, incremental: Incremental, mesh: Axes) -> "Bases | None":
        """Those for a save to `checkpoint`, or None if it must write all of its own."""
        if incremental.previous is None:
            return None
        previous = checkpoint.split()[0].child(incremental.previous)
        try:
            catalogue = read_manifest(previous)
        except CheckpointError as error:
            _log.warning("writing new bases, since those of the last checkpoint are unknown: %s", error)
            return None
        if catalogue.block_size != BLOCK_BYTES or (mesh and catalogue.mesh and mesh != catalogue.mesh):
            return None
        return cls(Source(previous, catalogue))

    def choose(self, name: str, entries: Sequence[EntryInfo]) -> str | None:
        """The path of the base for the planned file `name`, unless there is none that holds most of it."""
        path = self._by_stem.get(_stem(name))
        if path is None:
            return None
        with reading_a_base():
            header = self.source.data_file(path).header
        in_base = sum(entry.nbytes for entry in entries if header.holds(entry))
        if in_base < _USEFUL_SHARE * sum(entry.nbytes for entry in entries):
            return None
        return path


@contextmanager
def reading_a_base() -> Iterator[None]:
    """A base that storage cannot give, as with a bad sector, is damaged. Else every later save would fail."""
    try:
        yield
    except StorageError as error:
        raise DamagedError(str(error)) from error


def _stem(path: str) -> str:
    """A file's name without its folder and its ending. A delta file and its base have the same."""
    return path.rpartition("/")[2].rpartition(".")[0]


def _data_bytes(record: FileRecord) -> int:
    return record.size - record.header_size - record.table_size
