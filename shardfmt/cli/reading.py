"""The commands that only read: inspect, verify and diff. Each imports its operation when it runs."""

import dataclasses
import json
import re
from collections import Counter
from typing import Annotated, Any

import typer

from shardfmt.cli.launch import Distributed, launched
from shardfmt.cli.output import (
    AsJson,
    counted,
    emit,
    notify,
    print_json,
    print_table,
    progress_bar,
    say,
    size_text,
)
from shardfmt.cli.picture import draw

Source = Annotated[
    str, typer.Argument(help="A checkpoint or a run folder, as a path or URI.", show_default=False)
]
MaxMemory = Annotated[str | None, typer.Option(metavar="SIZE", help="A cap on buffers. [default: 128MiB]")]

DIFFERENT = 1
_UNFOLDED = 40  # with more tensors than this, those that are alike share a line
_VALUE_WIDTH = 80
_NUMBER = re.compile(r"(?<=[./])\d+(?=[./]|$)")
_STATE = re.compile(r"(.*/state/[^/]+/)([^/]+)")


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
            emit(f"  {line}")
        say()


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
    sections: list[list[tuple[object, ...]]] = [
        _tensor_rows(tensors),
        [(alias, f"tied to {target}") for alias, target in summary["aliases"].items()],
        [(name, _value_text(value)) for name, value in summary["values"].items()],
        [("metadata", _value_text({"value": summary["metadata"]}))] if summary["metadata"] else [],
        [(name, "attached file") for name in summary["attachments"]],
    ]
    for section in filter(None, sections):
        say()
        print_table(section)
    notify(summary["notices"])


def _tensor_rows(tensors: dict[str, Any]) -> list[tuple[object, ...]]:
    """In a large checkpoint, layers share a line, and so do the kinds of a parameter's optimizer state."""
    fold = len(tensors) > _UNFOLDED
    counts = Counter(
        (_NUMBER.sub("*", name) if fold else name, tensor["dtype"], tuple(tensor["shape"]), _division(tensor))
        for name, tensor in tensors.items()
    )
    lines: dict[tuple[Any, ...], list[str]] = {}
    for (name, *facts), count in counts.items():
        state = _STATE.fullmatch(name) if fold else None
        stem, kind = state.groups() if state else (name, "")
        lines.setdefault((stem, count, *facts), []).append(kind)
    return [
        (stem + (f"{{{','.join(kinds)}}}" if kinds[1:] else kinds[0]) + f" (x{count})" * (count > 1), *facts)
        for (stem, count, *facts), kinds in lines.items()
    ]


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
    text = json.dumps(_untagged(value["value"]))
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 3]}..."


def _untagged(tree: Any) -> Any:
    """A value without the tags that say which container it is, and with group settings ahead of names."""
    if isinstance(tree, list):
        return list(map(_untagged, tree))
    if not isinstance(tree, dict):
        return tree
    if isinstance(groups := tree.get("$per_group"), list):
        return [_untagged(group.get("value") if isinstance(group, dict) else group) for group in groups]
    if len(tree) == 1 and tree.keys() <= {"$tuple", "$set", "$size", "$progress", "$path", "$float"}:
        return _untagged(*tree.values())
    return {key: _untagged(item) for key, item in tree.items()}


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
        verdict = (
            "every checksum holds" if report.checksums else "no checksums of its own, and no fault found"
        )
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
    """Compare two checkpoints by value.

    Their layouts and formats do not matter. Exits with 1 if they differ.
    """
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
