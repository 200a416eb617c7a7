"""The commands that only read: inspect, verify and diff. Each imports its operation when it runs."""

import dataclasses
import sys

from shardfmt.cli.launch import launched
from shardfmt.cli.output import counted, notify, print_json, print_table, progress_bar, say
from shardfmt.cli.summary import print_pictures, print_summary

DIFFERENT = 1


def inspect(path: str, tensor: list[str] | None, as_json: bool) -> None:
    """Summarise a checkpoint, without reading its tensors."""
    from shardfmt.operations.inspect import inspect

    summary = inspect(path, tensor)
    if as_json:
        print_json(summary)
    elif tensor:
        print_pictures(summary["tensors"])
    else:
        print_summary(summary)


def verify(path: str, max_memory: str | None, distributed: bool | None, as_json: bool) -> None:
    """Read every byte of a checkpoint, and check it."""
    from shardfmt.operations.verify import verify

    with launched(distributed) as launch:
        report = verify(path, max_memory=max_memory, progress=launch.progress, group=launch.group)
    if launch.reports and as_json:
        print_json(report)
    elif launch.reports:
        verdict = (
            "every checksum holds" if report.checksums else "no checksums of its own, and no fault found"
        )
        contents = f"{counted(report.tensors, 'tensor')}, {counted(report.files, 'file')}"
        say(f"{report.path}: {verdict} ({contents})")
        notify(report.notices)


def diff(first: str, second: str, only: list[str] | None, max_memory: str | None, as_json: bool) -> None:
    """Compare two checkpoints by value.

    Their layouts and formats do not matter. Exits with 1 if they differ.
    """
    from shardfmt.operations.diff import diff

    with progress_bar() as progress:
        report = diff(first, second, only=only, max_memory=max_memory, progress=progress)
    if as_json:
        print_json({"equal": report.equal, **dataclasses.asdict(report)})
    else:
        rows = [*report.different.items(), *((name, f"only in {first}") for name in report.only_in_first)]
        rows += [(name, f"only in {second}") for name in report.only_in_second]
        print_table(rows)
        verdict = counted(len(rows), "difference") if rows else "equal"
        say(f"{verdict}; {counted(report.compared, 'name')} compared")
    if not report.equal:
        sys.exit(DIFFERENT)
