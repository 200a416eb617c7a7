"""Writes the data files of one rank: plain, compressed, or as bases and deltas."""

from collections.abc import Sequence
from typing import NamedTuple

from shardfmt.engine.budget import make_budget
from shardfmt.engine.progress import Meter
from shardfmt.engine.threads import run_all
from shardfmt.engine.write.data_file import Entry
from shardfmt.engine.write.entries import file_writer
from shardfmt.engine.write.incremental import Bases
from shardfmt.errors import DamagedError, NotFoundError, warn
from shardfmt.format.catalogue import FileRecord
from shardfmt.format.file_records import shared_folder, stored_name
from shardfmt.storage import Store


class FileOptions(NamedTuple):
    """Where and how a rank writes its files."""

    checkpoint: Store
    folder: str
    """The save's data folder."""
    rank: int
    compress: bool
    incremental: bool
    bases: Bases | None


class RankFile:
    """One planned file. Making it checks the format's limits, and writes nothing."""

    def __init__(self, name: str, entries: Sequence[Entry], options: FileOptions) -> None:
        self._name, self._entries, self._options = name, entries, options
        self._writer = file_writer(entries, options.compress)
        self.data_bytes = self._writer.data_bytes

    def write(self, meter: Meter, memory: int) -> FileRecord:
        checkpoint, folder, rank, compress, incremental, bases = self._options
        name = stored_name(self._name, compress)
        has_tensors = any(entry.info.layout is not None for entry in self._entries)
        if not (incremental and has_tensors):
            return self._writer.write(checkpoint, f"{folder}/{name}", rank, meter, memory)
        if bases is not None and (record := self._write_deltas(bases, meter, memory)) is not None:
            return record
        run = checkpoint.split()[0]
        record = self._writer.write(run, f"{shared_folder(folder)}/{name}", rank, meter, memory)
        return record._replace(shared=True)

    def _write_deltas(self, bases: Bases, meter: Meter, memory: int) -> FileRecord | None:
        """Write the file against its base. Returns None, and leaves nothing, if it has no sound one."""
        from shardfmt.engine.write.coded_file import BaseFile, CodedFileWriter  # slow to import

        options = self._options
        path = f"{options.folder}/{stored_name(self._name, coded=True)}"
        try:
            base = bases.choose(self._name, [entry.info for entry in self._entries])
            if base is None:
                return None
            writer = CodedFileWriter(self._entries, BaseFile(bases.source, base))
            return writer.write(options.checkpoint, path, options.rank, meter, memory)
        except (DamagedError, NotFoundError) as error:
            warn(f"a new base is written, and the checkpoints that use the old one may not load: {error}")
            options.checkpoint.delete(path)
            return None


def write_files(files: Sequence[RankFile], remote: bool, meter: Meter) -> list[FileRecord]:
    """Write the files side by side, and return their records in order."""
    budget = make_budget(remote=remote)
    with meter.phase("write", sum(file.data_bytes for file in files)):
        return run_all(lambda file: file.write(meter, budget.upload), files, budget.threads)
