"""The commands that write: copy, reshard, export and average. Each imports its operation when it runs."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardfmt.cli.launch import launched
from shardfmt.cli.output import counted, notify, print_json, say, size_text
from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from shardfmt.engine.offline.job import WriteReport


def _write(
    operation: Callable[..., "WriteReport"], distributed: bool | None, as_json: bool, **options: Any
) -> None:
    """Run an operation, and print its report from one rank."""
    with launched(distributed) as launch:
        report = operation(progress=launch.progress, group=launch.group, **options)
    if launch.reports and as_json:
        print_json(report)
    elif launch.reports:
        contents = f"{report.format}, {counted(report.tensors, 'tensor')}, {size_text(report.bytes_written)}"
        say(f"wrote {report.path} ({contents})")
        notify(report.notices)


def copy(**options: Any) -> None:
    """Copy a checkpoint of any format between any stores, and read the copy back to check it."""
    from shardfmt.operations.copy import copy

    _write(copy, **options)


def reshard(mesh: list[str] | None, **options: Any) -> None:
    """Rewrite a checkpoint for other parallel sizes. An axis that is not named keeps its size."""
    from shardfmt.operations.reshard.api import reshard

    _write(reshard, mesh=_axis_sizes(mesh or []), **options)


def _axis_sizes(options: list[str]) -> dict[str, int]:
    """The sizes that `--mesh` gives, in one option with commas or in several."""
    sizes: dict[str, int] = {}
    for option in options:
        for item in option.split(","):
            found = re.fullmatch(r"\s*([^=\s][^=]*?)\s*=\s*(\d{1,9})\s*", item)
            if found is None or sizes.setdefault(found[1], int(found[2])) != int(found[2]):
                raise UsageError(f"--mesh takes AXIS=N once for each axis, as in ep=4, not {item!r}")
    return sizes


def export(**options: Any) -> None:
    """Write a checkpoint's weights unsharded, as a Hugging Face folder or a single file."""
    from shardfmt.operations.export import export

    _write(export, **options)


def average(weights: str | None, **options: Any) -> None:
    """Write the mean of several checkpoints' weights."""
    from shardfmt.operations.average import average

    _write(average, weights=None if weights is None else _numbers(weights), **options)


def _numbers(weights: str) -> list[float]:
    try:
        return [float(weight) for weight in weights.replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"--weights takes numbers, as in 1,2,1, not {weights!r}") from None
