"""The commands that write: reshard, export and average. Each imports its operation when it runs."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from shardfmt.cli.launch import Distributed, launched
from shardfmt.cli.output import AsJson, counted, notify, print_json, say, size_text
from shardfmt.cli.reading import MaxMemory, Source
from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from shardfmt.engine.job import WriteReport

Destination = Annotated[str, typer.Argument(help="Where to write, as a path or URI.", show_default=False)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier output, where that is safe.")]
Size = Annotated[int | None, typer.Option(metavar="N", min=1, help="The new size of this axis.")]


def _write(operation: Callable[..., "WriteReport"], distributed: bool | None, as_json: bool) -> None:
    with launched(distributed) as launch:
        report = operation(progress=launch.progress, group=launch.group)
    if launch.reports and as_json:
        print_json(report)
    elif launch.reports:
        contents = f"{report.format}, {counted(report.tensors, 'tensor')}, {size_text(report.bytes_written)}"
        say(f"wrote {report.path} ({contents})")
        notify(report.notices)


def reshard(
    source: Source,
    destination: Destination,
    tp: Size = None,
    pp: Size = None,
    dp: Size = None,
    mesh: Annotated[
        list[str] | None, typer.Option(metavar="AXIS=N", help="The new size of any axis.")
    ] = None,
    zero: Annotated[
        int | None, typer.Option(metavar="0|1", help="Flatten optimizer state over dp (1), or undo that (0).")
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(metavar="shardfmt|nanotron", help="[default: nanotron for a nanotron source]"),
    ] = None,
    plan: Annotated[str | None, typer.Option(metavar="FILE", help="A plan file with split rules.")] = None,
    vocab_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Trim or grow the vocabulary of nanotron output.")
    ] = None,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = None,
    distributed: Distributed = None,
    as_json: AsJson = False,
) -> None:
    """Rewrite a checkpoint for other parallel sizes. An axis that is not named keeps its size."""
    from shardfmt.operations.reshard import reshard

    sized = partial(
        reshard, source, destination, tp=tp, pp=pp, dp=dp, mesh=_axis_sizes(mesh or []), zero=zero
    )
    operation = partial(sized, format=format, plan=plan, vocab_size=vocab_size)
    _write(partial(operation, overwrite=overwrite, max_memory=max_memory), distributed, as_json)


def _axis_sizes(options: list[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in (item for option in options for item in option.split(",")):
        axis, _, size = (part.strip() for part in item.partition("="))
        if (
            not axis
            or not size.isdecimal()
            or len(size) > 9
            or sizes.setdefault(axis, int(size)) != int(size)
        ):
            raise UsageError(f"--mesh takes AXIS=N once for each axis, as in ep=4, not {item!r}")
    return sizes


def export(
    source: Source,
    destination: Destination,
    format: Annotated[str, typer.Option(metavar="hf|safetensors|torch", help="A folder, or one file.")],
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Cast the weights, as to bfloat16.")
    ] = None,
    optimizer: Annotated[
        bool, typer.Option(help="Put the optimizer and all other state in the one file.")
    ] = False,
    max_file_size: Annotated[
        str, typer.Option(metavar="SIZE", help="A cap on each file of hf output.")
    ] = "5GB",
    overwrite: Overwrite = False,
    max_memory: MaxMemory = None,
    distributed: Distributed = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint's weights unsharded."""
    from shardfmt.operations.export import export

    chosen = partial(export, source, destination, format=format, dtype=dtype, optimizer=optimizer)
    operation = partial(chosen, max_file_size=max_file_size, overwrite=overwrite, max_memory=max_memory)
    _write(operation, distributed, as_json)


def average(
    sources: Annotated[
        list[str], typer.Argument(help="Checkpoints in any layouts and formats.", show_default=False)
    ],
    output: Annotated[str, typer.Option(metavar="DST", help="Where to write, as a path or URI.")],
    weights: Annotated[
        str | None, typer.Option(metavar="W,W,...", help="One weight for each source. [default: equal]")
    ] = None,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = None,
    distributed: Distributed = None,
    as_json: AsJson = False,
) -> None:
    """Write the mean of several checkpoints' weights."""
    from shardfmt.operations.average import average

    try:
        shares = None if weights is None else [float(weight) for weight in weights.replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"--weights takes numbers, as in 1,2,1, not {weights!r}") from None
    operation = partial(average, sources, output, weights=shares, overwrite=overwrite, max_memory=max_memory)
    _write(operation, distributed, as_json)
