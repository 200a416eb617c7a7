"""The commands that only read: inspect, verify, scan and diff. Each imports its operation when it runs."""

import dataclasses
import sys
from typing import Any

from shardfmt.cli.launch import launched
from shardfmt.cli.output import counted, notify, print_json, print_table, progress_bar, say
from shardfmt.cli.summary import print_pictures, print_summary

FOUND = 1  # the exit code for a difference, or for a number that is not finite


def inspect(path: str, tensor: list[str] | None, as_json: bool) -> None:
    """Summarise a checkpoint, without reading its tensors."""
    from shardfmt.operations.inspect import inspect

    summary = inspect(path, tensor)
    if as_json:
        print_json(summary)
        return
    if tensor:
        print_pictures(summary["tensors"])
    else:
        print_summary(summary)
    notify(summary["notices"])


def verify(path: str, max_memory: str | None, distributed: bool | None, as_json: bool) -> None:
    """Read every byte of a checkpoint, and check it."""
    from shardfmt.operations.verify import verify

    with launched(distributed) as launch:
        report = verify(path, max_memory=max_memory, progress=launch.progress, group=launch.group)
    if launch.reports and as_json:
        print_json(report)
    elif launch.reports:
        verdict = "every checksum holds"
        if not report.checksums:
            verdict = "no checksums of its own, and no fault found"
        contents = f"{counted(report.tensors, 'tensor')}, {counted(report.files, 'file')}"
        say(f"{report.path}: {verdict} ({contents})")
        notify(report.notices)


def scan(distributed: bool | None, as_json: bool, **options: Any) -> None:
    """Count the NaNs and infinities in each tensor. Exits with 1 if there are any."""
    from shardfmt.operations.scan import scan

    with launched(distributed) as launch:
        report = scan(progress=launch.progress, group=launch.group, **options)
    if not launch.reports:
        return
    if as_json:
        print_json({"finite": report.finite, **dataclasses.asdict(report)})
    else:
        names = {**report.nan, **report.infinite}
        print_table(
            [
                (name, f"{report.nan.get(name, 0)} NaN", f"{report.infinite.get(name, 0)} infinite")
                for name in names
            ]
        )
        verdict = "all finite" if report.finite else f"{len(names)} not finite"
        say(f"{report.path}: {verdict} ({counted(report.scanned, 'tensor')} scanned)")
        notify(report.notices)
    if not report.finite:
        sys.exit(FOUND)


def diff(first: str, second: str, as_json: bool, **options: Any) -> None:
    """Compare two checkpoints by value.

    Their layouts and formats do not matter. Exits with 1 if they differ.
    """
    from shardfmt.operations.diff import diff

    with progress_bar() as progress:
        report = diff(first, second, progress=progress, **options)
    if as_json:
        print_json({"equal": report.equal, **dataclasses.asdict(report)})
    else:
        rows = [*report.different.items(), *((name, f"only in {first}") for name in report.only_in_first)]
        rows += [(name, f"only in {second}") for name in report.only_in_second]
        print_table(rows)
        verdict = counted(len(rows), "difference") if rows else "equal"
        say(f"{verdict}; {counted(report.compared, 'name')} compared")
        notify(report.notices)
    if not report.equal:
        sys.exit(FOUND)
