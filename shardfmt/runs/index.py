"""The index of a long run: what its manifests said at the last prune, so that they need not be read again.

It is a cache. The manifests stay the record, `scan` checks the index against the newest of them, and it can
be deleted at any time.
"""

from collections.abc import Collection
from typing import NamedTuple

from shardfmt.errors import DamagedError, NotFoundError, TooNewError
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.runs.files import write_record
from shardfmt.runs.history import History
from shardfmt.runs.names import INDEX
from shardfmt.runs.records import SUPERSEDED, StepInfo, encode_metrics, seal_record, unseal_record
from shardfmt.storage import Store

SHORT_RUN = 8  # up to this many step folders, every manifest is read and no index is kept

_KIND = "index-2"  # the number changes with the fields of StepInfo


class RunIndex(NamedTuple):
    commit: int
    """The last commit that it knows of."""
    steps: dict[str, StepInfo]
    """Only checkpoints whose whole manifest was found valid."""
    bare: list[str]
    """Old step folders in which only a user's own files are left."""
    superseded: list[str]


def read_index(run: Store) -> RunIndex | None:
    """The run's index, or None if it has none that this release can use."""
    import msgspec  # only long runs pay for the import

    try:
        record = unseal_record(_KIND, run.read(INDEX, MAX_MANIFEST_BYTES))
        return msgspec.convert(record.get("index"), RunIndex, strict=False)  # it reads "nan" as a float
    except (NotFoundError, DamagedError, TooNewError, msgspec.ValidationError):
        return None


def update_index(run: Store, history: History, deleting: Collection[str]) -> None:
    """Write the index from a history whose manifests were validated. A short run loses its index."""
    contents, last = history.contents, history.last_commit()
    if len({*contents.steps, *contents.bare}) <= SHORT_RUN or last is None:
        if contents.has_index:
            run.delete(INDEX)
        return
    changing = {*deleting, *(link.folder for link in history.being_deleted())}  # another may be thinning them
    steps = {
        folder: info._replace(metrics=encode_metrics(info.metrics))
        for folder, info in contents.steps.items()
        if folder not in changing and not info.damage and not info.too_new
    }
    bare = [folder for folder in (*history.foreign(), *contents.empty) if history.step(folder) < last.step]
    superseded = [folder for folder, aside in history.recorded.items() if aside.reason == SUPERSEDED]
    write_record(run, INDEX, seal_record(_KIND, index=RunIndex(last.commit, steps, bare, superseded)))
