"""Reading a checkpoint of a run that a trainer goes on pruning. Being gone is not damage."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardfmt.engine.read.source import Source
from shardfmt.errors import CheckpointError, DamagedError, NotFoundError, StorageError, TooNewError
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from shardfmt.format.manifest import MANIFEST, unseal
from shardfmt.format.names import RUN_FILE
from shardfmt.format.strict_json import Json
from shardfmt.format.versions import FORMAT
from shardfmt.runs import names, records
from shardfmt.runs.files import read_records
from shardfmt.runs.holds import Hold, is_being_deleted
from shardfmt.runs.records import Link
from shardfmt.runs.scan import read_history
from shardfmt.storage import Store

MAX_ATTEMPTS = 8  # how often a reader starts again because its checkpoint was pruned under it

_HOLD_SECONDS = 600.0  # for so long, a command that was killed keeps its source from being pruned

_log = logging.getLogger(__name__)


def open_latest(run: Store, open_step: Callable[[Store], Source | None]) -> Source:
    """Open a checkpoint that was the latest of `run` at some moment of this call.

    `open_step` opens a step folder, or gives None if it has no manifest any more.
    """
    for _ in range(MAX_ATTEMPTS):
        source = open_step(run.child(read_history(run).latest()))
        if source is not None:
            return source
    raise pruned_too_fast(run.url())


def pruned_too_fast(url: str) -> NotFoundError:
    return NotFoundError(
        f"the latest checkpoint of {url} was gone before it could be read, {MAX_ATTEMPTS} times in a row; "
        "have the trainer keep more of them"
    )


def is_thinned(run_field: Json) -> bool:
    """Whether the `run` of a manifest says that the checkpoint has lost its optimizer state."""
    return isinstance(run_field, dict) and run_field.get("thinned") is True


def why_gone(checkpoint: Store, save_id: str, was_thinned: bool = False) -> str | None:
    """Explain a failed read if the checkpoint was deleted or replaced meanwhile. Else return None."""
    advice = "Open another, and keep it from being pruned with CheckpointManager.hold or a tag"
    try:
        manifest = unseal(checkpoint.read(MANIFEST, MAX_MANIFEST_BYTES))
    except NotFoundError:
        return f"{checkpoint.url()} is gone: it was pruned or deleted while it was read. {advice}"
    except (DamagedError, TooNewError):
        return None
    if manifest.get("id") != save_id:
        return f"{checkpoint.url()} is gone: another save replaced it while it was read. Open it again"
    if is_thinned(manifest.get("run")) and not was_thinned:
        return f"the optimizer state of {checkpoint.url()} is gone: it was pruned while it was read. {advice}"
    run, folder = checkpoint.split()
    if not names.is_step_folder(folder) or not names.is_id(save_id):
        return None
    # A `delete` hook removes files in any order, and may finish while its notice is looked for.
    doomed = is_being_deleted(run, Link(folder, save_id)) or has_lost_its_lease(run, save_id)
    if doomed or checkpoint.size(MANIFEST) is None:
        return f"{checkpoint.url()} is gone: it is being pruned. {advice}"
    return None


def has_lost_its_lease(run: Store, save_id: str) -> bool:
    """Whether a save that has not ended was taken for dead, so that its data may be cleared at any moment."""
    if run.size(names.lease_path(save_id)) is not None:
        return False
    # A save that ends removes its marker first, so the marker is read second.
    marker = read_records(run, [save_id], names.marker_path, records.decode_marker).get(save_id)
    return marker is not None and bool(marker.writer)


@contextmanager
def hold_while_reading(source: Source) -> Iterator[None]:
    """Keep `source` from being pruned during the block, if it is a step of a run that can be written to."""
    hold = _try_to_hold(source)
    if hold is None:
        yield
        return
    done = threading.Event()

    def keep_renewing() -> None:
        while not done.wait(_HOLD_SECONDS / 4):
            with suppress(CheckpointError):  # if the step is lost, the reader finds out and says so
                hold.renew()

    renewer = threading.Thread(target=keep_renewing, name="shardfmt-hold", daemon=True)
    with hold:
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()


def _try_to_hold(source: Source) -> Hold | None:
    run, folder = source.store.split()
    if source.catalogue.format != FORMAT or not names.is_step_folder(folder):
        return None
    try:
        if run.size(RUN_FILE) is None:
            return None
        return Hold(run, Link(folder, source.catalogue.save_id), names.parse_folder(folder)[0], _HOLD_SECONDS)
    except (StorageError, NotFoundError) as error:
        _log.info("%s is read without a hold: %s", source.url, error)
        return None
