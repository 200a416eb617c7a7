"""Opens the sources of an operation, with the checks that all operations share."""

import dataclasses
from collections.abc import Sequence

from shardfmt.engine.offline.job import Job
from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError
from shardfmt.format.optimizers import optimizer_names
from shardfmt.interop.destination import check_outside
from shardfmt.interop.detect import damaged_parts, open_accounted, open_whole
from shardfmt.interop.megatron.names import model_settings
from shardfmt.operations.selection import Selection
from shardfmt.operations.verify import check_hints, check_sizes
from shardfmt.runs.readers import hold_while_reading
from shardfmt.storage import Location, Store


def open_to_read(job: Job, location: Location) -> Source:
    """Open a source from which nothing is written. It may be one shard of something larger."""
    source = open_accounted(location)
    job.same_source(source)
    return source


def open_input(
    job: Job, location: Location, destination: Store, selection: Selection, *, weights_only: bool = False
) -> Source:
    """Open a source that is to be written to `destination`, as `selection` shows it."""
    (source,) = open_inputs(job, [location], destination, selection, weights_only=weights_only)
    return source


def open_inputs(
    job: Job,
    locations: Sequence[Location],
    destination: Store,
    selection: Selection,
    *,
    weights_only: bool = False,
) -> list[Source]:
    """Like `open_input`, for several sources. A pattern need only match in one of them.

    With `weights_only`, a damaged file that holds no weights, such as a trainer's optimizer, is no obstacle.
    """
    sources = []
    for location in locations:
        source = open_whole(location, weights_only=weights_only or selection.drops_names)
        guard_source(job, source, location, destination)
        sources.append(source)
    selection.check(sources)
    selected = [selection.apply(source, with_weights=model_settings(source.catalogue)) for source in sources]
    for source, view in zip(sources, selected, strict=True):
        if not weights_only and (faults := damaged_parts(view)):
            raise DamagedError(f"{faults[0]} Exclude that part, and the rest can be written.")
        with source.gone_is_not_damage():
            check_sizes(_with_needed_files(view, weights_only))
        check_hints(source)
    return selected


def guard_source(job: Job, source: Source, location: Location, destination: Store) -> None:
    """Check that a source can be written to `destination`, and keep a live run from pruning it meanwhile."""
    job.same_source(source)
    check_outside(source, destination, location)
    if job.team.leads:
        job.cleanup.enter_context(hold_while_reading(source))


def _with_needed_files(source: Source, weights_only: bool) -> Source:
    """A view that lists only the data files that will be read, since the others may be gone."""
    catalogue = source.catalogue
    unread = optimizer_names(catalogue) if weights_only and catalogue.files else set()
    placements = {tensor.placement for name, tensor in catalogue.tensors.items() if name not in unread}
    needed = {piece.file for placement in placements for piece in placement.pieces}
    files = {path: record for path, record in catalogue.files.items() if path in needed}
    return source.view(dataclasses.replace(catalogue, files=files))


def source_notices(sources: Sequence[Source]) -> list[str]:
    """What each of several sources holds that is not read, with the source named."""
    notices = (f"in {source.url}: {notice}" for source in sources for notice in source.catalogue.notices)
    return list(dict.fromkeys(notices))
