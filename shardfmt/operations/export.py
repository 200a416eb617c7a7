"""Writes a checkpoint's weights whole, for programs that know nothing of shards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardfmt.distributed.process_groups import Group
from shardfmt.engine.budget import parse_size
from shardfmt.engine.cast import floating_dtype
from shardfmt.engine.offline.job import WriteReport, start_job
from shardfmt.engine.progress import ProgressCallback
from shardfmt.errors import UsageError
from shardfmt.format.patterns import Filter
from shardfmt.format.renames import Rename
from shardfmt.interop.destination import write_foreign_folder
from shardfmt.interop.hf.read import HF
from shardfmt.interop.models.publish import publish
from shardfmt.interop.models.whole_model import PublishOptions
from shardfmt.interop.single_file.write import write_single_file
from shardfmt.operations.inputs import open_input
from shardfmt.operations.selection import Attachments, Selection
from shardfmt.storage import Location, open_store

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
    only: Filter | None = None,
    exclude: Filter | None = None,
    rename: Rename | None = None,
    masters: bool = False,
    tokenizer: Location | None = None,
    attachments: Attachments | None = None,
    merge_adapter: bool = False,
    base: Location | None = None,
    overwrite: bool = False,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> WriteReport:
    """Write the weights of `source` unsharded. The output appears only when it is complete.

    Args:
        format: `hf` for a folder that transformers, diffusers or PEFT loads, or `safetensors` or `torch` for
            one file with the names as they are stored.
        dtype: Cast the floating-point weights to this. A value beyond its range is an error.
        optimizer: Put the optimizer, and all other state, into the single file too.
        max_file_size: A cap on each file of an `hf` folder. A larger tensor gets a file to itself.
        only, exclude, rename: Choose and rename what is taken from `source`, as for `load`.
        masters: Take the weights from the optimizer's fp32 master copies.
        tokenizer: A folder whose tokenizer files go into an `hf` folder.
        attachments: Further files, as for `save`, such as a `config.json` that the source lacks.
        merge_adapter: Add a LoRA adapter to the weights under it, and write one model in place of a PEFT
            folder.
        base: The model to merge the adapter into, if `source` does not hold it. Implies `merge_adapter`.
        overwrite: Replace a single file, or write into a folder that holds unrelated files.
        max_memory: A cap on buffers, in bytes or as text such as `256MiB`.
        progress: Called from time to time with a `Progress`.
        group: A process group whose ranks all make this call, and divide the work, unless it is `torch`.

    Returns:
        What was written. Its `notices` name all that the source holds and the output does not.

    Raises:
        MismatchError: The weights do not fit the config that goes with them.
        UsageError: The options do not go together, or the output would not load as the same model.
        ExistsError: The destination is taken.
        NotFoundError, DamagedError: The source is absent or damaged.

    Example:
        >>> _ = sf.save({"model": torch.nn.Linear(2, 3), "step": 7}, "checkpoint")
        >>> report = sf.export("checkpoint", "weights.safetensors", format="safetensors", dtype="bfloat16")
        >>> report.tensors
        2
    """
    kind = str(format).strip().lower()
    merge_adapter = merge_adapter or base is not None
    _check_options(kind, format, optimizer, merge_adapter)
    if kind != HF and isinstance(destination, str) and destination.endswith("/"):
        raise UsageError(f"{destination} names a folder; name the file to write")
    target_dtype = None if dtype is None else floating_dtype(dtype)
    max_file_bytes = parse_size(max_file_size)
    if max_file_bytes < 1:
        raise UsageError(f"max_file_size must be positive, not {max_file_size!r}")

    selection = Selection(only, exclude, rename, masters, tokenizer, attachments)
    store = open_store(destination)
    places = [source, store] if base is None else [source, base, store]
    with start_job("export", max_memory=max_memory, places=places, progress=progress, group=group) as job:
        opened = open_input(job, source, store, selection, weights_only=not optimizer)
        if kind != HF:
            return write_single_file(
                job, opened, store, kind, optimizer=optimizer, dtype=target_dtype, overwrite=overwrite
            )

        opened_base = None
        if base is not None:
            opened_base = open_input(job, base, store, Selection(), weights_only=True)
        options = PublishOptions(target_dtype, max_file_bytes, job.budget.window, merge_adapter, opened_base)
        folder = publish(opened, options)
        written = write_foreign_folder(job, store, folder.files, overwrite)
        return WriteReport(
            store.url(), HF, folder.tensors, written, [*opened.catalogue.notices, *folder.notices]
        )


def _check_options(kind: str, format: str, optimizer: bool, merge_adapter: bool) -> None:
    if kind not in FORMATS:
        raise UsageError(f"the format of an export is one of {', '.join(FORMATS)}, not {format!r}")
    if kind == HF and optimizer:
        raise UsageError("a Hugging Face folder has no place for an optimizer; export torch or safetensors")
    if kind != HF and merge_adapter:
        raise UsageError(
            f"an adapter is merged only into the format {HF}; export that folder to {kind} afterwards"
        )
