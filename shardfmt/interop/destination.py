"""Places that no operation writes to, whether or not it was asked to overwrite."""

from shardfmt.engine.job import check_apart
from shardfmt.engine.source import Source
from shardfmt.errors import ExistsError, UsageError
from shardfmt.interop.detect import foreign_contents
from shardfmt.storage import Store


def check_outside(source: Source, destination: Store) -> None:
    """Refuse a place at, around or in the source. In most formats, one more file makes a folder invalid."""
    check_apart(source, destination)
    is_folder = source.url == source.store.url()
    if is_folder and destination.resolved().startswith(source.store.resolved().rstrip("/") + "/"):
        raise UsageError(f"{destination.url()} lies in the source, which is never changed; write elsewhere")


def check_hides_nothing(destination: Store) -> None:
    """A folder with a manifest opens as a shardfmt checkpoint, whatever else it holds."""
    if contents := foreign_contents(destination.list()):
        raise ExistsError(
            f"{destination.url()} already holds {contents}, which the output would hide but not replace; "
            "write to another folder, or delete the old files first"
        )
