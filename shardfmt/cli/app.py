"""Runs a command, and turns errors into messages and exit codes."""

import io
import logging
import os
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from typing import Any, NoReturn

import shardfmt
from shardfmt import errors
from shardfmt.cli.arguments import build_parser
from shardfmt.cli.output import clean, notify, print_json, say

# An error gets the code of the first class that it is an instance of.
EXIT_CODES: dict[type[Exception], int] = {
    errors.UsageError: 2,
    errors.NotFoundError: 3,
    errors.DamagedError: 4,
    errors.TooNewError: 5,
    errors.MismatchError: 6,
    errors.ExistsError: 7,
    errors.StorageError: 8,
    errors.CheckpointError: 9,
    Exception: 9,  # not Python's 1, which a script would take for "the checkpoints differ"
}


def main() -> None:
    """Run the command that `sys.argv` names."""
    _prepare_process()
    parser = build_parser()
    options = vars(parser.parse_args())
    show_traceback = options.pop("traceback", False)
    _show_log(options.pop("verbose", 0))
    try:
        if options.pop("version"):
            _print_version()
        elif "function" in options:
            command = options.pop("function")
            command(**options)
        else:
            parser.exit(EXIT_CODES[errors.UsageError], parser.format_help())
    except KeyboardInterrupt as interrupt:
        if show_traceback:  # it tells where a command that hangs was waiting
            _print_traceback(interrupt)
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        _fail(error, show_traceback, options.get("as_json", False))


def _prepare_process() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool would spin, and no command uses it
    warnings.showwarning = _show_warning
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so
            signal.signal(number, _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    """Exit by an exception, so that unfinished output is removed."""
    sys.exit(128 + number)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    notify([message], "warning")


class _LogFormatter(logging.Formatter):
    """Log lines quote names from checkpoints, which must not drive the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return clean(super().format(record))


def _show_log(verbosity: int) -> None:
    if not verbosity:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logger = logging.getLogger("shardfmt")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)


def _print_version() -> None:
    from shardfmt.format.versions import LATEST_VERSION

    say(f"shardfmt {shardfmt.__version__}, format {LATEST_VERSION}")


def _print_traceback(error: BaseException) -> None:
    print(errors.printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _fail(error: Exception, show_traceback: bool, as_json: bool) -> NoReturn:
    code = next(code for kind, code in EXIT_CODES.items() if isinstance(error, kind))
    message = str(error)
    if not isinstance(error, errors.CheckpointError):
        message = errors.printable(f"{type(error).__name__}: {error}")
    if show_traceback:
        _print_traceback(error)
    print(f"error: {message}", file=sys.stderr)
    if code == EXIT_CODES[Exception] and not show_traceback:
        notify(["run the command again with --traceback to see where this came from"])
    if as_json:
        with suppress(SystemExit, errors.StorageError):  # the first error decides the exit code
            print_json({"error": type(error).__name__, "message": message})
    sys.exit(code)
