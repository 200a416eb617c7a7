"""Writes a checkpoint's weights whole, for programs that know nothing of shards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardfmt.engine.budget import parse_size
from shardfmt.engine.cast import floating_dtype
from shardfmt.engine.groups import Group
from shardfmt.engine.job import Job, WriteReport, start_job
from shardfmt.engine.meter import ProgressCallback
from shardfmt.engine.output import write_folder
from shardfmt.engine.source import Source
from shardfmt.errors import UsageError
from shardfmt.format.dtypes import DType
from shardfmt.interop.destination import check_outside
from shardfmt.interop.detect import open_source
from shardfmt.interop.hf import HF
from shardfmt.interop.hf_export import hf_folder
from shardfmt.interop.model_weights import find_weights
from shardfmt.interop.single_file import write_single_file
from shardfmt.storage import Location, Store, open_store

if TYPE_CHECKING:
    import torch

FORMATS = (HF, "safetensors", "torch")


def export(
    source: Location,
    destination: Location,
    *,
    format: str,
    dtype: str | torch.dtype | None = None,
    optimizer: bool = False,
    max_file_size: int | str = "5GB",
    overwrite: bool = False,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> WriteReport:
    """Write the weights of `source` unsharded. The output appears only when it is complete.

    Args:
        format: `hf` for a folder that transformers loads, or `safetensors` or `torch` for one file.
        dtype: Cast the floating-point weights to this. A value beyond its range is an error.
        optimizer: Put the optimizer, and all other state, into the single file too.
        max_file_size: A cap on each file of an `hf` folder. A larger tensor gets a file to itself.
        max_memory: A cap on buffers, in bytes or as text such as `256MiB`.
        group: A process group whose ranks all make this call, and divide the work, unless it is `torch`.
    """
    kind = str(format).strip().lower()
    if kind not in FORMATS:
        raise UsageError(f"the format of an export is one of {', '.join(FORMATS)}, not {format!r}")
    if kind == HF and optimizer:
        raise UsageError("a Hugging Face folder has no place for an optimizer; export torch or safetensors")
    target, file_bytes = None if dtype is None else floating_dtype(dtype), parse_size(max_file_size)
    if file_bytes < 1:
        raise UsageError(f"max_file_size must be positive, not {max_file_size!r}")
    if kind != HF and isinstance(destination, str) and destination.endswith("/"):
        raise UsageError(f"{destination} names a folder; name the file to write")
    store = open_store(destination)
    with start_job(
        "export", max_memory=max_memory, places=(source, store), progress=progress, group=group
    ) as job:
        opened = open_source(source)
        job.same_source(opened)
        check_outside(opened, store, source)
        if kind == HF:
            return _export_hf(job, opened, store, target, file_bytes, overwrite)
        return write_single_file(
            job, opened, store, kind, optimizer=optimizer, dtype=target, overwrite=overwrite
        )


def _export_hf(
    job: Job, source: Source, store: Store, dtype: DType | None, file_bytes: int, overwrite: bool
) -> WriteReport:
    weights = find_weights(source)
    folder = hf_folder(source, weights.tensors, dtype, file_bytes, job.budget.window)
    written = write_folder(job, store, folder.files, overwrite)
    notices = [*source.catalogue.notices, *weights.left_behind(source.catalogue), *folder.notices]
    return WriteReport(store.url(), HF, folder.tensors, written, notices)
