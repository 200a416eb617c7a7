"""Runs a command, and turns errors into messages and exit codes."""

import io
import os
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any

from shardfmt import errors
from shardfmt.cli.arguments import build_parser
from shardfmt.cli.output import notify, print_json, say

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


def _print_version() -> None:
    from importlib.metadata import version

    from shardfmt.format.versions import VERSION

    say(f"shardfmt {version('shardfmt')}, format {VERSION}")


def _run() -> None:
    parser = build_parser()
    options = vars(parser.parse_args())
    if options.pop("version"):
        _print_version()
    elif "function" in options:
        options.pop("function")(**options)
    else:
        parser.exit(EXIT_CODES[errors.UsageError], parser.format_help())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    notify([message], "warning")


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool would spin, and no command uses it
    warnings.showwarning = _show_warning
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that unfinished output is removed
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except errors.CheckpointError as error:
        print(f"error: {error}", file=sys.stderr)
        if "--json" in sys.argv:
            with suppress(SystemExit, errors.StorageError):  # the first error decides the exit code
                print_json({"error": type(error).__name__, "message": str(error)})
        sys.exit(next(code for kind, code in EXIT_CODES.items() if isinstance(error, kind)))
