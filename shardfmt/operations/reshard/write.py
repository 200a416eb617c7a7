"""Divides an open checkpoint over a resized mesh, and writes it in our format or in DCP's."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from shardfmt.engine.offline.checkpoint import WriteOptions, write_checkpoint
from shardfmt.engine.offline.job import Job, WriteReport
from shardfmt.engine.offline.plan import OutputTensor, plan_tensors
from shardfmt.engine.read.source import Source
from shardfmt.format.catalogue import UnreadableValue
from shardfmt.format.versions import FORMAT
from shardfmt.interop.destination import check_hides_nothing
from shardfmt.layout import Axes
from shardfmt.operations.reshard.resize import new_hints, resize_notices, resized_mesh
from shardfmt.operations.reshard.stages import assign_stages
from shardfmt.storage import Store


class Resized(NamedTuple):
    """A checkpoint's tensors on a new mesh."""

    mesh: Axes
    tensors: list[OutputTensor]
    notices: list[str]


def resize(job: Job, source: Source, sizes: Mapping[str, int], zero: int | None) -> Resized:
    catalogue = source.catalogue
    mesh = resized_mesh(catalogue, sizes, zero)
    hints = new_hints(catalogue, mesh, sizes, zero)
    stages = assign_stages(catalogue, dict(mesh).get("pp", 1))
    tensors = []
    for name, tensor in catalogue.tensors.items():
        stage = stages.get(name) if hints[name].axes == mesh else None  # another mesh has no such stages
        chunks = partial(source.stream, tensor, window_bytes=job.budget.window)
        tensors.append(OutputTensor(name, tensor.dtype, tensor.shape, hints[name], stage, chunks))
    return Resized(mesh, tensors, list(resize_notices(catalogue, hints, zero)))


def write_shardfmt(
    job: Job, source: Source, store: Store, sizes: Mapping[str, int], zero: int | None, options: WriteOptions
) -> WriteReport:
    check_hides_nothing(store)
    mesh, tensors, notices = resize(job, source, sizes, zero)
    written = write_checkpoint(job, store, tensors, mesh, source, options, copied_from=source)
    unreadable = [
        f"{name} is left behind: {value.reason}"
        for name, value in source.catalogue.values.items()
        if isinstance(value, UnreadableValue)
    ]
    return WriteReport(
        store.url(), FORMAT, len(tensors), written, [*source.catalogue.notices, *unreadable, *notices]
    )


def write_for_dcp(
    job: Job, source: Source, store: Store, sizes: Mapping[str, int], zero: int | None, overwrite: bool
) -> WriteReport:
    """DCP reads a whole chunk to take any part of it, so chunks follow the new mesh as our pieces would."""
    from shardfmt.interop.dcp.write import write_dcp

    _, tensors, notices = resize(job, source, sizes, zero)
    planned, _ = plan_tensors(tensors)
    placements = {name: tensor.placement for name, tensor in planned.items()}
    report = write_dcp(job, source, store, placements, overwrite)
    return dataclasses.replace(report, notices=[*source.catalogue.notices, *report.notices, *notices])
