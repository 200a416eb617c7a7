"""Puts the commands together, and turns errors into messages and exit codes."""

import io
import signal
import sys
import warnings
from contextlib import suppress
from typing import Annotated, Any

import typer

from shardfmt import errors
from shardfmt.cli import reading, runs, writing
from shardfmt.cli.output import notify, print_json

EXIT_CODES: dict[type[errors.CheckpointError], int] = {
    errors.UsageError: 2,
    errors.NotFoundError: 3,
    errors.DamagedError: 4,
    errors.TooNewError: 5,
    errors.MismatchError: 6,
    errors.ExistsError: 7,
    errors.StorageError: 8,
    errors.CheckpointError: 9,
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    reading.inspect,
    reading.verify,
    reading.diff,
    writing.reshard,
    writing.export,
    writing.average,
):
    app.command()(command)
app.command("list")(runs.list_run)
app.command()(runs.prune)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from shardfmt.format.versions import VERSION

        print(f"shardfmt {version('shardfmt')}, format {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Inspect, verify, reshard and convert sharded training checkpoints."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    notify([message], "warning")


def main() -> None:
    warnings.showwarning = _show_warning
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that unfinished output is removed
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="shardfmt")
    except errors.CheckpointError as error:
        print(f"error: {error}", file=sys.stderr)
        if "--json" in sys.argv:
            with suppress(SystemExit, errors.StorageError):  # the first error decides the exit code
                print_json({"error": type(error).__name__, "message": str(error)})
        sys.exit(next(code for kind, code in EXIT_CODES.items() if isinstance(error, kind)))
