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
    from shardfmt.engine.progress import Progress, ProgressCallback


def clean(text: object) -> str:
    """`text` as one line, with control characters spelled out."""
    line = str(text)
    if line.isprintable():
        return line
    return printable(line).replace("\n", "\\n")


def emit(text: str) -> None:
    """Print text that is already clean. If the pipe is closed, as by `head`, exit as other commands do."""
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        if isinstance(error, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        raise StorageError(f"cannot write to standard output: {error.strerror}") from None


def say(line: object = "") -> None:
    """Print one line of a command's result."""
    emit(clean(line))


def notify(notices: Iterable[object], kind: str = "note") -> None:
    """Print notices on standard error, where they stay out of a pipe."""
    for notice in notices:
        print(f"{kind}: {clean(notice)}", file=sys.stderr)


def print_json(result: Any) -> None:
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        result = dataclasses.asdict(result)
    emit(json.dumps(result, indent=2, allow_nan=False))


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
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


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
