"""The commands and their flags. Each command's function takes its flags as keywords.

This is argparse because importing typer takes longer than `inspect` does.
"""

import argparse
import os
from collections.abc import Callable
from typing import NamedTuple

from shardfmt.cli import reading, runs, writing

_SOURCE = "a checkpoint or a run folder, as a path or URI"
_DESTINATION = "where to write, as a path or URI"

Add = Callable[..., object]
"""A parser's `add_argument`."""


class Command(NamedTuple):
    function: Callable[..., None]
    """Its docstring is the command's description in `--help`."""
    summary: str
    arguments: list[Callable[[Add], None]]


class _RenameAction(argparse.Action):
    """Collects each `OLD=NEW` in one dict."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, *_: object
    ) -> None:
        old, equals, new = (part.strip() for part in str(value).partition("="))
        renames = getattr(namespace, self.dest) or {}
        if not equals or renames.setdefault(old, new) != new:
            raise argparse.ArgumentError(
                self, f"give OLD=NEW once for each OLD, as in optim=optimizer: {value!r}"
            )
        setattr(namespace, self.dest, renames)


class _AttachAction(argparse.Action):
    """Collects files in one dict, each under the name that is given, or else under its own."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, *_: object
    ) -> None:
        text = str(value)
        name, equals, path = text.partition("=")
        # A path may well be lr=0.1/config.json.
        if not equals or "://" in name or os.path.isfile(os.path.expanduser(text)):
            name, path = os.path.basename(text), text
        if not name:
            raise argparse.ArgumentError(self, f"name one file, such as FOLDER/config.json: {text!r}")
        attachments = getattr(namespace, self.dest) or {}
        if attachments.setdefault(name, path) != path:
            raise argparse.ArgumentError(
                self, f"two files would have the name {name}; give one of them another, as NAME=FILE"
            )
        setattr(namespace, self.dest, attachments)


def build_parser() -> argparse.ArgumentParser:
    """An abbreviated flag is not accepted, since a flag added later could take its meaning."""
    description = "Inspect, verify, reshard and convert sharded training checkpoints."
    parser = argparse.ArgumentParser("shardfmt", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    _diagnostics(parser.add_argument)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.summary, description=command.function.__doc__, allow_abbrev=False
        )
        subparser.set_defaults(function=command.function)
        for add_arguments in (*command.arguments, _json, _diagnostics):
            add_arguments(subparser.add_argument)
    return parser


def _diagnostics(add: Add) -> None:
    """These may stand before or after the command. A default after it would undo a flag before it."""
    add(
        "-v",
        "--verbose",
        action="count",
        default=argparse.SUPPRESS,
        help="show the log on standard error; -vv also shows each phase",
    )
    add("--traceback", action="store_true", default=argparse.SUPPRESS, help="show where an error came from")


def _json(add: Add) -> None:
    add("--json", dest="as_json", action="store_true", help="print the result as JSON")


def _path(add: Add) -> None:
    add("path", metavar="PATH", help=_SOURCE)


def _paths(add: Add) -> None:
    add("source", metavar="SRC", help=_SOURCE)
    add("destination", metavar="DST", help=_DESTINATION)


def _memory(add: Add) -> None:
    add("--max-memory", metavar="SIZE", help="the most memory to use for buffers (default: 128MiB)")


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


def _filters(add: Add) -> None:
    add(
        "--only",
        action="append",
        metavar="PATTERN",
        help="take only the names that match, such as model or '*lora*'; repeat for more",
    )
    add(
        "--exclude",
        action="append",
        metavar="PATTERN",
        help="leave out the names that match; repeat for more",
    )


def _rename(add: Add) -> None:
    add(
        "--rename",
        action=_RenameAction,
        metavar="OLD=NEW",
        help="replace the prefix OLD of names by NEW; repeat for more",
    )


def _selection(add: Add) -> None:
    _filters(add)
    _rename(add)
    add("--masters", action="store_true", help="take the weights from the optimizer's fp32 master copies")
    add("--tokenizer", metavar="PATH", help="attach the tokenizer in this folder or URI")
    add(
        "--attach",
        dest="attachments",
        action=_AttachAction,
        metavar="[NAME=]FILE",
        help="attach a file, such as a config.json",
    )


def _compress(add: Add) -> None:
    add("--compress", action="store_true", help="compress losslessly; shardfmt 1.0 cannot read the result")


def _copy(add: Add) -> None:
    add(
        "--compress",
        action=argparse.BooleanOptionalAction,
        help="compress a shardfmt copy losslessly (default: if the source is compressed)",
    )


def _inspect(add: Add) -> None:
    add("--tensor", action="append", metavar="PATTERN", help="draw which rank holds what of these tensors")


def _diff(add: Add) -> None:
    add("first", metavar="A", help=_SOURCE)
    add("second", metavar="B", help="the one to compare it with")
    add(
        "--rtol",
        type=float,
        metavar="R",
        help="relative tolerance, as in torch.isclose; dtypes may then differ",
    )
    add(
        "--atol",
        type=float,
        metavar="T",
        help="absolute tolerance, as in torch.isclose; dtypes may then differ",
    )


def _reshard(add: Add) -> None:
    for axis, kind in (("tp", "tensor"), ("pp", "pipeline"), ("dp", "data")):
        add(f"--{axis}", type=int, metavar="N", help=f"the new {kind}-parallel size")
    add("--mesh", action="append", metavar="AXIS=N", help="the new size of any axis")
    add("--zero", type=int, metavar="0|1", help="flatten optimizer state over dp (1), or undo that (0)")
    add(
        "--format",
        metavar="shardfmt|nanotron|dcp",
        help="the output's format (default: nanotron for a nanotron source, else shardfmt)",
    )
    add("--plan", metavar="FILE", help="a TOML file of split rules, for a checkpoint that has none")
    add("--vocab-size", type=int, metavar="N", help="trim or grow the vocabulary of nanotron output")


def _export(add: Add) -> None:
    add(
        "--format",
        required=True,
        metavar="hf|safetensors|torch",
        help="hf writes a Hugging Face folder; the others write one file",
    )
    add("--dtype", metavar="NAME", help="cast the weights to this dtype, such as bfloat16")
    add(
        "--optimizer",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="also write the optimizer and all other state (not for hf)",
    )
    add(
        "--max-file-size",
        default="5GB",
        metavar="SIZE",
        help="the largest size of a file of hf output (default: 5GB)",
    )
    add("--merge-adapter", action="store_true", help="merge a LoRA adapter into its base weights")
    add("--base", metavar="MODEL", help="the model to merge the adapter into; implies --merge-adapter")


def _average(add: Add) -> None:
    add("sources", nargs="+", metavar="SRC", help="checkpoints in any layouts and formats")
    add("--output", required=True, metavar="DST", help=_DESTINATION)
    add("--weights", metavar="W,W,...", help="one weight for each source (default: equal)")


def _run(add: Add) -> None:
    add("run", metavar="RUN", help="the folder or URI of a run")


def _tag(add: Add) -> None:
    add("name", metavar="NAME", help="the tag")
    add(
        "which",
        nargs="?",
        default="latest",
        metavar="WHICH",
        help="a step, a tag, a step folder or latest (default: latest)",
    )
    add("--delete", action="store_true", help="remove the tag")


def _prune(add: Add) -> None:
    add("--keep-last", type=int, metavar="N", help="keep the last N checkpoints")
    add("--keep-best", type=int, metavar="K", help="keep the best K by --metric")
    add("--keep-every", type=int, metavar="N", help="keep each multiple of N steps")
    add("--keep-optimizer", type=int, metavar="N", help="delete the optimizer state of all but the last N")
    add("--metric", metavar="NAME", help="the saved metric that --keep-best goes by")
    add("--mode", type=str.lower, choices=("min", "max"), default="min", help="which is best (default: min)")
    add("--set-aside", action="store_true", help="also delete superseded and damaged checkpoints")
    add("--dry-run", action="store_true", help="only say what would be deleted")


_COMMANDS = {
    "inspect": Command(reading.inspect, "summarise a checkpoint", [_path, _inspect]),
    "verify": Command(reading.verify, "read every byte, and check it", [_path, _job]),
    "scan": Command(reading.scan, "find NaN and infinity", [_path, _filters, _job]),
    "diff": Command(reading.diff, "compare two checkpoints by value", [_diff, _filters, _rename, _memory]),
    "copy": Command(
        writing.copy, "copy a checkpoint, and check the copy", [_paths, _selection, _copy, _output]
    ),
    "reshard": Command(
        writing.reshard,
        "rewrite a checkpoint for other parallel sizes",
        [_paths, _reshard, _selection, _compress, _output],
    ),
    "export": Command(
        writing.export, "write a Hugging Face folder or a single file", [_paths, _export, _selection, _output]
    ),
    "average": Command(
        writing.average, "write the mean of several checkpoints", [_average, _selection, _compress, _output]
    ),
    "list": Command(runs.list_run, "list the checkpoints of a run", [_run]),
    "tag": Command(runs.tag, "name a checkpoint of a run, and keep it from being pruned", [_run, _tag]),
    "prune": Command(runs.prune, "delete the checkpoints that a run need not keep", [_run, _prune]),
}
