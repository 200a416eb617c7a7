"""Rewrites a checkpoint for other parallel sizes, with no model code."""

import os
from collections.abc import Mapping

from shardfmt.distributed.process_groups import Group
from shardfmt.engine.offline.checkpoint import WriteOptions
from shardfmt.engine.offline.job import WriteReport, start_job
from shardfmt.engine.progress import ProgressCallback
from shardfmt.errors import UsageError
from shardfmt.format.patterns import Filter
from shardfmt.format.renames import Rename
from shardfmt.format.versions import FORMAT
from shardfmt.layout import Mesh
from shardfmt.operations.inputs import open_input
from shardfmt.operations.reshard.rules import apply_plan
from shardfmt.operations.reshard.write import write_for_dcp, write_shardfmt
from shardfmt.operations.selection import Attachments, Selection
from shardfmt.storage import Location, open_store

NANOTRON = "nanotron"
DCP = "dcp"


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
    only: Filter | None = None,
    exclude: Filter | None = None,
    rename: Rename | None = None,
    masters: bool = False,
    tokenizer: Location | None = None,
    attachments: Attachments | None = None,
    compress: bool = False,
    overwrite: bool = False,
    max_memory: int | str | None = None,
    progress: ProgressCallback | None = None,
    group: Group = None,
) -> WriteReport:
    """Write `source` again as the ranks of another mesh would have saved it.

    Args:
        source: A checkpoint of any format, or a run folder for its latest one.
        destination: A folder or URI outside the source.
        tp, pp, dp, mesh: New sizes of axes. An axis that is not named keeps its size.
        zero: 1 flattens over dp each optimizer tensor that has its parameter's shape, and 0 undoes that.
        format: `shardfmt`, `nanotron` or `dcp`. The default is `nanotron` for a nanotron source, and
            `shardfmt` for any other.
        plan: A plan file with split rules, for tensors that have none stored.
        vocab_size: Trim or grow the vocabulary of nanotron output to this many rows.
        only, exclude: The source's names to take or to leave out: glob patterns, each of which also matches
            all below it, or a predicate.
        rename: New beginnings for the source's names, or a function from old names to new. Optimizer
            state follows its weights.
        masters: Take each weight from the optimizer's full-precision master copy.
        tokenizer: A folder or URI whose tokenizer is attached, in place of the source's.
        attachments: Further files to attach, by name: their bytes, or their paths.
        compress: Compress the tensors losslessly. Only for the format `shardfmt`, of which it needs 1.1.
        overwrite: Replace earlier output, where that can be done in one step.
        max_memory: A cap on buffers, in bytes or as text such as `256MiB`.
        progress: Called now and then with a `Progress`, from any thread.
        group: A process group whose ranks all make this call, and divide the work.

    Returns:
        What was written, with notices of what was changed or left behind.

    Raises:
        UsageError: A size does not fit the rules, a rule is unknown, or a pattern matches no name.
        NotFoundError: There is no checkpoint at `source`.
        DamagedError: The source does not match its checksums.
        ExistsError: The destination is taken.

    Example:
        >>> _ = sf.save({"model": torch.nn.Linear(4, 2), "step": 7}, "step-7")
        >>> sf.reshard("step-7", "for-dcp", format="dcp", only="model").notices
        ['left out on request: step']
    """
    sizes = _sizes({"pp": pp, "dp": dp, "tp": tp}, mesh or {})
    if zero not in (None, 0, 1):
        raise UsageError(f"zero is 0 or 1, not {zero!r}")
    if vocab_size is not None and (type(vocab_size) is not int or vocab_size < 1):
        raise UsageError(f"vocab_size is a positive number of rows, not {vocab_size!r}")
    asked = None if format is None else str(format).strip().lower()
    if asked not in (None, FORMAT, NANOTRON, DCP):
        raise UsageError(
            f"reshard writes {FORMAT}, {NANOTRON} or {DCP}, not {format!r}; for other formats, use export"
        )
    selection = Selection(only, exclude, rename, masters, tokenizer, attachments)
    store = open_store(destination)
    with start_job(
        "reshard", max_memory=max_memory, places=(source, store), progress=progress, group=group
    ) as job:
        opened = open_input(job, source, store, selection)
        to_nanotron = (asked or opened.catalogue.format) == NANOTRON
        if compress and (to_nanotron or asked == DCP):
            raise UsageError(
                f"only the format {FORMAT} can be compressed; ask for that, or leave compress out"
            )
        if to_nanotron:
            # These import yaml, which is slow.
            from shardfmt.interop.models.for_nanotron import for_nanotron
            from shardfmt.interop.nanotron.writer import write_nanotron

            opened = apply_plan(for_nanotron(opened, store.url(), job.budget.window), plan)
            return write_nanotron(
                job, opened, store, sizes, zero=zero, vocab_size=vocab_size, overwrite=overwrite
            )
        if vocab_size is not None:
            raise UsageError(f"vocab_size applies only to the format {NANOTRON}; the others keep every row")
        opened = apply_plan(opened, plan)
        if asked == DCP:
            return write_for_dcp(job, opened, store, sizes, zero, overwrite)
        return write_shardfmt(job, opened, store, sizes, zero, WriteOptions(overwrite, compress))


def _sizes(named: Mapping[str, int | None], mesh: Mapping[str, int]) -> dict[str, int]:
    sizes = {axis: size for axis, size in named.items() if size is not None}
    for axis, size in mesh.items():
        if sizes.setdefault(axis, size) != size:
            raise UsageError(f"the axis {axis} is given two sizes, {sizes[axis]} and {size}")
    return dict(Mesh(**sizes).sizes)
