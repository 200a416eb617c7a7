"""The commands and their flags. Each command's function takes its flags as keywords.

This is argparse because importing typer takes longer than `inspect` does.
"""

import argparse
from collections.abc import Callable
from typing import Any

from shardfmt.cli import reading, runs, writing

_SOURCE = "a checkpoint or a run folder, as a path or URI"
_DESTINATION = "where to write, as a path or URI"

Add = Callable[..., object]


def build_parser() -> argparse.ArgumentParser:
    """An abbreviated flag is not accepted, since a flag added later could take its meaning."""
    description = "Inspect, verify, reshard and convert sharded training checkpoints."
    parser = argparse.ArgumentParser("shardfmt", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (function, summary, *groups) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=function.__doc__, allow_abbrev=False)
        command.set_defaults(function=function)
        for group in groups:
            group(command.add_argument)
        command.add_argument("--json", dest="as_json", action="store_true", help="print the result as JSON")
    return parser


def _path(add: Add) -> None:
    add("path", metavar="PATH", help=_SOURCE)


def _paths(add: Add) -> None:
    add("source", metavar="SRC", help=_SOURCE)
    add("destination", metavar="DST", help=_DESTINATION)


def _memory(add: Add) -> None:
    add("--max-memory", metavar="SIZE", help="a cap on buffers (default: 128MiB)")


def _job(add: Add) -> None:
    _memory(add)
    add(
        "--distributed",
        action=argparse.BooleanOptionalAction,
        help="divide the work among the ranks that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe "
        "(default: under torchrun)",
    )


def _output(add: Add) -> None:
    add("--overwrite", action="store_true", help="replace earlier output, where that is safe")
    _job(add)


def _inspect(add: Add) -> None:
    add("--tensor", action="append", metavar="PATTERN", help="draw which rank holds what of these tensors")


def _diff(add: Add) -> None:
    add("first", metavar="A", help=_SOURCE)
    add("second", metavar="B", help="another one")
    add("--only", action="append", metavar="PATTERN", help="compare only these names")


def _reshard(add: Add) -> None:
    for axis, kind in (("tp", "tensor"), ("pp", "pipeline"), ("dp", "data")):
        add(f"--{axis}", type=int, metavar="N", help=f"the new {kind}-parallel size")
    add("--mesh", action="append", metavar="AXIS=N", help="the new size of any axis")
    add("--zero", type=int, metavar="0|1", help="flatten optimizer state over dp (1), or undo that (0)")
    add("--format", metavar="shardfmt|nanotron", help="default: nanotron for a nanotron source")
    add("--plan", metavar="FILE", help="a plan file with split rules")
    add("--vocab-size", type=int, metavar="N", help="trim or grow the vocabulary of nanotron output")


def _export(add: Add) -> None:
    add("--format", required=True, metavar="hf|safetensors|torch", help="a folder, or one file")
    add("--dtype", metavar="NAME", help="cast the weights, as to bfloat16")
    add(
        "--optimizer",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="put the optimizer and all other state in the one file",
    )
    add(
        "--max-file-size",
        default="5GB",
        metavar="SIZE",
        help="a cap on each file of hf output (default: 5GB)",
    )


def _average(add: Add) -> None:
    add("sources", nargs="+", metavar="SRC", help="checkpoints in any layouts and formats")
    add("--output", required=True, metavar="DST", help=_DESTINATION)
    add("--weights", metavar="W,W,...", help="one weight for each source (default: equal)")


def _run(add: Add) -> None:
    add("run", metavar="RUN", help="the folder or URI of a run")


def _prune(add: Add) -> None:
    add("--keep-last", type=int, metavar="N", help="keep the last N")
    add("--keep-best", type=int, metavar="K", help="keep the best K by --metric")
    add("--keep-every", type=int, metavar="N", help="keep each multiple of N steps")
    add("--metric", metavar="NAME", help="what the best are chosen by")
    add("--mode", type=str.lower, choices=("min", "max"), default="min", help="which is best (default: min)")
    add("--set-aside", action="store_true", help="also delete what is superseded or damaged")
    add("--dry-run", action="store_true", help="only say what would be deleted")


_COMMANDS: dict[str, tuple[Any, ...]] = {
    "inspect": (reading.inspect, "summarise a checkpoint", _path, _inspect),
    "verify": (reading.verify, "read every byte, and check it", _path, _job),
    "diff": (reading.diff, "compare two checkpoints by value", _diff, _memory),
    "reshard": (writing.reshard, "rewrite a checkpoint for other parallel sizes", _paths, _reshard, _output),
    "export": (writing.export, "write a Hugging Face folder or a single file", _paths, _export, _output),
    "average": (writing.average, "write the mean of several checkpoints", _average, _output),
    "list": (runs.list_run, "list the checkpoints of a run", _run),
    "prune": (runs.prune, "delete the checkpoints that a run need not keep", _run, _prune),
}
