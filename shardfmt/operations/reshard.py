"""Rewrites a checkpoint for other parallel sizes, with no model code."""

import os
from collections.abc import Mapping
from functools import partial

from shardfmt.engine.groups import Group
from shardfmt.engine.job import Job, WriteReport, start_job
from shardfmt.engine.meter import ProgressCallback
from shardfmt.engine.rewrite import OutputTensor, write_checkpoint
from shardfmt.engine.source import Source
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import UnreadableValue
from shardfmt.format.versions import FORMAT
from shardfmt.interop.destination import check_hides_nothing, check_outside
from shardfmt.interop.detect import open_source
from shardfmt.interop.plan import apply_plan
from shardfmt.layout import Mesh
from shardfmt.operations.relayout import new_hints, relayout_notices, resized_mesh, stages
from shardfmt.operations.verify import check_hints, check_sizes
from shardfmt.storage import Location, Store, open_store

NANOTRON = "nanotron"


def reshard(
    source: Location,
    destination: Location,
    *,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    mesh: Mapping[str, int] | None = None,
    zero: int | None = None,
    format: str | None = None,
    plan: str | os.PathLike[str] | None = None,
    vocab_size: int | None = None,
    overwrite: bool = False,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> WriteReport:
    """Write `source` again as the ranks of another mesh would have saved it.

    Args:
        tp, pp, dp, mesh: New sizes of axes. An axis that is not named keeps its size.
        zero: 1 flattens over dp each optimizer tensor that has its parameter's shape, and 0 undoes that.
        format: `shardfmt` or `nanotron`. The default is `nanotron` for a nanotron source.
        plan: A plan file with split rules, for tensors that have none stored.
        vocab_size: Trim or grow the vocabulary of nanotron output to this many rows.
        max_memory: A cap on buffers, in bytes or as text such as `256MiB`.
        group: A process group whose ranks all make this call, and divide the work.
    """
    sizes = _sizes({"pp": pp, "dp": dp, "tp": tp}, mesh or {})
    if zero not in (None, 0, 1):
        raise UsageError(f"zero is 0 or 1, not {zero!r}")
    if vocab_size is not None and (type(vocab_size) is not int or vocab_size < 1):
        raise UsageError(f"vocab_size is a positive number of rows, not {vocab_size!r}")
    asked = None if format is None else str(format).strip().lower()
    if asked not in (None, FORMAT, NANOTRON):
        raise UsageError(
            f"reshard writes {FORMAT} or {NANOTRON}, not {format!r}; for other formats, use export"
        )
    store = open_store(destination)
    with start_job(
        "reshard", max_memory=max_memory, places=(source, store), progress=progress, group=group
    ) as job:
        opened = open_source(source)
        job.same_source(opened)
        check_outside(opened, store, source)
        check_sizes(opened)
        check_hints(opened)
        opened = apply_plan(opened, plan)
        if (asked or opened.catalogue.format) == NANOTRON:
            from shardfmt.interop.nanotron.writer import write_nanotron  # imports yaml, which is slow

            return write_nanotron(
                job, opened, store, sizes, zero=zero, vocab_size=vocab_size, overwrite=overwrite
            )
        if vocab_size is not None:
            raise UsageError(f"vocab_size applies only to the format {NANOTRON}; {FORMAT} keeps every row")
        return _write_shardfmt(job, opened, store, sizes, zero, overwrite)


def _sizes(named: Mapping[str, int | None], mesh: Mapping[str, int]) -> dict[str, int]:
    sizes = {axis: size for axis, size in named.items() if size is not None}
    for axis, size in mesh.items():
        if sizes.setdefault(axis, size) != size:
            raise UsageError(f"the axis {axis} is given two sizes, {sizes[axis]} and {size}")
    return dict(Mesh(**sizes).sizes)


def _write_shardfmt(
    job: Job, source: Source, store: Store, sizes: Mapping[str, int], zero: int | None, overwrite: bool
) -> WriteReport:
    check_hides_nothing(store)
    catalogue = source.catalogue
    mesh = resized_mesh(catalogue, sizes, zero)
    hints = new_hints(catalogue, mesh, sizes, zero)
    homes = stages(catalogue, dict(mesh).get("pp", 1))
    tensors = [
        OutputTensor(
            name,
            tensor.dtype,
            tensor.shape,
            hints[name],
            homes.get(name) if hints[name].axes == mesh else None,
            partial(source.stream, tensor, window_bytes=job.budget.window),
        )
        for name, tensor in catalogue.tensors.items()
    ]
    written = write_checkpoint(job, store, tensors, mesh, source, overwrite)
    unread = [
        f"{name} is left behind: {value.reason}"
        for name, value in catalogue.values.items()
        if isinstance(value, UnreadableValue)
    ]
    notices = [*catalogue.notices, *unread, *relayout_notices(catalogue, hints, zero)]
    return WriteReport(store.url(), FORMAT, len(tensors), written, notices)
