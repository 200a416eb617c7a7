"""What a destination may hold already, and where no operation writes, even if asked to overwrite."""

from collections.abc import Sequence

from shardfmt.engine.offline.folder import OutputFile, write_folder
from shardfmt.engine.offline.job import Job
from shardfmt.engine.read.source import Source
from shardfmt.errors import ExistsError, UsageError
from shardfmt.interop.detect import foreign_contents
from shardfmt.interop.formats import is_marker
from shardfmt.storage import Location, Store, open_store


def check_outside(source: Source, destination: Store, named: Location | None = None) -> None:
    """Refuse a place at, around or in the source. In most formats, one more file makes a folder invalid.

    `named` is what the user gave for the source, which may be a whole run.
    """
    target = _as_folder(destination.resolved())
    home = _as_folder(source.store.resolved())
    files = {tensor.pieces[0].file for tensor in source.catalogue.tensors.values() if tensor.pieces}
    if home.startswith(target) or any(_as_folder(home + file).startswith(target) for file in files):
        raise UsageError(
            f"{destination.url()} holds the source, which is never changed; write somewhere else"
        )
    protected = []
    if source.url == source.store.url():  # a single file does not own the folder that it lies in
        protected.append(home)
    if named is not None:
        protected.append(_as_folder(open_store(named).resolved()))
    if target.startswith(tuple(protected)):
        raise UsageError(f"{destination.url()} lies in the source, which is never changed; write elsewhere")


def _as_folder(url: str) -> str:
    return url.rstrip("/") + "/"


def check_hides_nothing(destination: Store) -> None:
    """Refuse a folder that holds a checkpoint of another format, which a manifest beside it would hide."""
    if contents := foreign_contents(destination.list()):
        raise ExistsError(
            f"{destination.url()} already holds {contents}, which the output would hide but not replace; "
            "write to another folder, or delete the old files first"
        )


def write_foreign_folder(
    job: Job, store: Store, files: Sequence[OutputFile], overwrite: bool, *, read_back: bool = False
) -> int:
    """`write_folder`, refusing a place with any file that one of the known formats would read."""
    return write_folder(job, store, files, overwrite, is_marker=is_marker, read_back=read_back)
