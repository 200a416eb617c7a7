"""Places that no operation writes to, whether or not it was asked to overwrite."""

from shardfmt.engine.job import check_apart
from shardfmt.engine.source import Source
from shardfmt.errors import ExistsError, UsageError
from shardfmt.interop.detect import foreign_contents
from shardfmt.storage import Location, Store, open_store


def check_outside(source: Source, destination: Store, named: Location | None = None) -> None:
    """Refuse a place at, around or in the source. In most formats, one more file makes a folder invalid.

    `named` is what the user gave for the source, which may be a whole run.
    """
    check_apart(source, destination)
    homes = [source.store] if source.url == source.store.url() else []  # a single file owns no folder
    homes += [] if named is None else [open_store(named)]
    if f"{destination.resolved()}/".startswith(tuple([f"{home.resolved().rstrip('/')}/" for home in homes])):
        raise UsageError(f"{destination.url()} lies in the source, which is never changed; write elsewhere")


def check_hides_nothing(destination: Store) -> None:
    """A folder with a manifest opens as a shardfmt checkpoint, whatever else it holds."""
    if contents := foreign_contents(destination.list()):
        raise ExistsError(
            f"{destination.url()} already holds {contents}, which the output would hide but not replace; "
            "write to another folder, or delete the old files first"
        )
