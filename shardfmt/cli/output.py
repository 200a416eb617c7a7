"""What commands print. Text from a checkpoint is never taken as markup or as control codes."""

import dataclasses
import json
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardfmt.errors import StorageError, printable

if TYPE_CHECKING:
    from shardfmt.engine.meter import Progress, ProgressCallback


def clean(text: object) -> str:
    """One line of harmless text."""
    line = str(text)
    return line if line.isprintable() else printable(line).replace("\n", "\\n")


def emit(text: str) -> None:
    """Print harmless text. A closed pipe ends the command as it ends any other."""
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        if isinstance(error, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        raise StorageError(f"cannot write to standard output: {error.strerror}") from None


def say(line: object = "") -> None:
    emit(clean(line))


def notify(notices: Iterable[object], kind: str = "note") -> None:
    for notice in notices:
        print(f"{kind}: {clean(notice)}", file=sys.stderr)


def print_json(result: Any) -> None:
    record = (
        dataclasses.asdict(result)
        if dataclasses.is_dataclass(result) and not isinstance(result, type)
        else result
    )
    emit(json.dumps(record, indent=2, allow_nan=False))


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [[clean(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        emit(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@contextmanager
def progress_bar(shown: bool = True) -> Iterator["ProgressCallback | None"]:
    """A callback that draws on standard error, if that is a terminal."""
    if not (shown and sys.stderr.isatty()):
        yield None
        return
    from rich import console, progress  # slow to import

    columns = (
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("open", total=None)

        def show(event: "Progress") -> None:
            bar.update(task, description=event.phase, completed=event.done_bytes, total=event.total_bytes)

        yield show
