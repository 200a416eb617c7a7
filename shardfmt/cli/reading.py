"""The commands that only read: inspect, verify and diff. Each imports its operation when it runs."""

import dataclasses
import json
import re
from collections import Counter
from typing import Annotated, Any

import typer

from shardfmt.cli.launch import Distributed, launched
from shardfmt.cli.output import AsJson, counted, notify, print_json, print_table, progress_bar, say, size_text
from shardfmt.cli.picture import draw

Source = Annotated[
    str, typer.Argument(help="A checkpoint or a run folder, as a path or URI.", show_default=False)
]
MaxMemory = Annotated[str | None, typer.Option(metavar="SIZE", help="A cap on buffers. [default: 128MiB]")]

DIFFERENT = 1
_UNFOLDED = 40  # with more tensors than this, those that differ only in a number share a line
_VALUE_WIDTH = 80


def inspect(
    path: Source,
    tensor: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Draw which rank holds what of these tensors.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Summarise a checkpoint, without reading its tensors."""
    from shardfmt.operations.inspect import inspect

    summary = inspect(path, tensor or None)
    if as_json:
        print_json(summary)
    elif tensor:
        _print_pictures(summary["tensors"])
    else:
        _print_summary(summary)


def _print_pictures(tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        say(f"{name}  {tensor['dtype']} {tuple(tensor['shape'])}  {_division(tensor)}")
        for line in draw(tensor["shape"], tensor["placement"]) if tensor["placement"] else ():
            print(f"  {line}")
        print()


def _print_summary(summary: dict[str, Any]) -> None:
    tensors, mesh = summary["tensors"], ", ".join(f"{axis}={size}" for axis, size in summary["mesh"].items())
    part = " (one node's part)" if summary["partial"] else ""
    say(summary["path"])
    facts = [
        f"{summary['format']} {summary['version']}".strip() + part,
        mesh,
        counted(len(tensors), "tensor"),
    ]
    say("; ".join([*filter(None, facts), size_text(summary["bytes"])]))
    rows = Counter(
        (_folded(name, len(tensors)), tensor["dtype"], tuple(tensor["shape"]), _division(tensor))
        for name, tensor in tensors.items()
    )
    sections: list[list[tuple[object, ...]]] = [
        [(f"{name} (x{count})" if count > 1 else name, *rest) for (name, *rest), count in rows.items()],
        [(alias, f"tied to {target}") for alias, target in summary["aliases"].items()],
        [(name, _value_text(value)) for name, value in summary["values"].items()],
        [("metadata", _value_text({"value": summary["metadata"]}))] if summary["metadata"] else [],
        [(name, "attached file") for name in summary["attachments"]],
    ]
    for section in filter(None, sections):
        print()
        print_table(section)
    notify(summary["notices"])


def _folded(name: str, tensors: int) -> str:
    return re.sub(r"(?<=[./])\d+(?=[./]|$)", "*", name) if tensors > _UNFOLDED else name


def _division(tensor: dict[str, Any]) -> str:
    rules = [
        f"{rule['axis']}: flat"
        if rule["type"] == "flat"
        else f"{rule['axis']}: dim {rule['dim']}{_fused(rule)}"
        for rule in tensor["rules"]
    ]
    return ", ".join([counted(tensor["pieces"], "piece"), *rules])


def _fused(rule: dict[str, Any]) -> str:
    return f" as {'+'.join(map(str, rule['chunks']))}" if "chunks" in rule else ""


def _value_text(value: dict[str, Any]) -> str:
    if "per_rank" in value:
        return "one for each rank of " + ", ".join(
            f"{axis}={size}" for axis, size in value["per_rank"].items()
        )
    if "value" not in value:
        return f"in {value['file']}" if "file" in value else f"unreadable: {value['unreadable']}"
    text = json.dumps(value["value"])
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 3]}..."


def verify(
    path: Source, max_memory: MaxMemory = None, distributed: Distributed = None, as_json: AsJson = False
) -> None:
    """Read every byte of a checkpoint, and check it."""
    from shardfmt.operations.verify import verify

    with launched(distributed) as launch:
        report = verify(path, max_memory=max_memory, progress=launch.progress, group=launch.group)
    if launch.reports and as_json:
        print_json(report)
    elif launch.reports:
        verdict = "every checksum holds" if report.checksums else "no checksums, but the structure is sound"
        say(
            f"{report.path}: {verdict} ({counted(report.tensors, 'tensor')}, {counted(report.files, 'file')})"
        )
        notify(report.notices)


def diff(
    first: Source,
    second: Source,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Compare only these names.")
    ] = None,
    max_memory: MaxMemory = None,
    as_json: AsJson = False,
) -> None:
    """Compare two checkpoints by value, whatever their layouts and formats. Exits with 1 if they differ."""
    from shardfmt.operations.diff import diff

    with progress_bar() as progress:
        report = diff(first, second, only=only or None, max_memory=max_memory, progress=progress)
    if as_json:
        print_json({"equal": report.equal, **dataclasses.asdict(report)})
    else:
        rows = [*report.different.items(), *((name, f"only in {first}") for name in report.only_in_first)]
        rows += [(name, f"only in {second}") for name in report.only_in_second]
        print_table(rows)
        verdict = counted(len(rows), "difference") if rows else "equal"
        say(f"{verdict}; {counted(report.compared, 'name')} compared")
    if not report.equal:
        raise typer.Exit(DIFFERENT)
