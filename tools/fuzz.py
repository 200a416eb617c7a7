"""Feeds changed checkpoints to shardfmt. Any outcome but a correct result or a CheckpointError is a bug.

    python -m tools.fuzz --seconds 300
    python -m tools.fuzz --target foreign --first 1234 --count 1 --keep found     # one round again

Our own format is changed beneath its checksums, which are then made anew, so that changes reach the parsers.
"""

import argparse
import copy
import itertools
import json
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import shardfmt as sf
from tests.nanotron.folders import Run
from tools import mutations
from tools.conformance.corpus import Files, Json, write_files
from tools.conformance.descriptions import describe_tensor
from tools.conformance.generate import valid, valid_values
from tools.conformance.generate.draft import Draft
from tools.conformance.run import SCHEMA

_SLOW_SEEDS = ("valid/largest-manifest", "valid/limits")
_ROUND_SECONDS = 20
_SPARE_MEMORY = 1 << 30  # no input here is above a megabyte


class Wrong(Exception):
    """A result that should not have been given."""


@cache
def _drafts() -> list[Draft]:
    cases = itertools.chain(valid.cases(), valid_values.cases())
    return [draft for record, draft in cases if record["name"] not in _SLOW_SEEDS]


def own_files(rng: random.Random) -> Files:
    draft = copy.deepcopy(rng.choice(_drafts()))
    for _ in range(rng.choice([1, 1, 2, 3])):
        _change(draft, rng)
    return draft.render()


def _change(draft: Draft, rng: random.Random) -> None:
    file = rng.choice(list(draft.files.values())) if draft.files else None
    part = rng.choice(["member"] * 6 + ["manifest", "text"] + ["header", "described", "blob"] * bool(file))
    members = [item for item in draft.manifest.values() if item and isinstance(item, dict | list)]
    if part == "member":  # a header shares its layouts with the manifest, so those change in both
        mutations.tree(rng.choice(members), rng)
    elif part == "manifest":
        draft.edit_manifest = partial(mutations.tree, rng=rng)
    elif part == "text":
        draft.dump = lambda manifest: mutations.text(json.dumps(manifest).encode(), rng)
    elif part == "header":
        file.edit_text = partial(mutations.json_text, rng=rng)
    elif part == "described":
        file.described = mutations.tree(copy.deepcopy(file.described), rng)
    elif keys := [key for key in file.entries if "#value" in key]:
        key = rng.choice(keys)
        with suppress(ValueError):  # an earlier change left no JSON
            file.blob(key, mutations.json_text(file.entries[key][2], rng))


def _assembled(files: Files, name: str) -> str:
    """A tensor's bytes by plain indexing. It checks only that each element is stored once."""
    manifest = json.loads(files["manifest.json"])
    tensor = next(tensor for tensor in manifest["tensors"] if tensor["name"] == name)
    placement, kind = (
        manifest["placements"][tensor["placement"]],
        f"u{manifest['dtypes'][tensor['dtype']] // 8}",
    )
    whole, uses, parts = np.zeros(placement["shape"], kind), np.zeros(placement["shape"], "u1"), Counter()
    for layout, file in placement["pieces"]:
        layout, record = manifest["layouts"][layout], manifest["files"][file]
        key, parts[file] = f"{name}#{parts[file]}", parts[file] + 1
        for pair in layout["pairs"]:
            here, there = (np.ix_(*(range(*ends) for ends in pair[side])) for side in ("local", "global"))
            order = np.asarray(np.ravel_multi_index(here, layout["local_shape"]) if here else 0)
            start, stop = layout.get("flat_range", (0, np.inf))
            if (held := (start <= order) & (order < stop)).any():
                data, base = files[record["path"]], record["header_size"]
                first, end = json.loads(data[8:base])[key]["data_offsets"]
                stored = np.frombuffer(data[base + first : base + end], kind)
                whole[there] = np.where(held, stored[np.where(held, order - start, 0)], whole[there])
                uses[there] += held
    if (uses != 1).any():
        raise Wrong(f"{name!a} was read, though its pieces do not hold each element once")
    return whole.tobytes().hex()


def _passes(function: Callable[..., object], *args: object, **options: object) -> bool:
    try:
        function(*args, **options)
    except sf.CheckpointError as error:
        if type(error) is sf.CheckpointError and error.__cause__:
            raise error.__cause__ from None  # a job wraps whatever escapes it, which must not hide a bug
        if not str(error).replace("\n", "").isprintable():
            raise Wrong(f"the message {str(error)!a} holds control characters") from None
        return False
    return True


def _contents(path: Path) -> tuple[dict[str, Json], bool]:
    """The tensors that can be read, and whether anything was found damaged."""
    checkpoint, tensors, damage = sf.open(path), {}, []

    def attempt(read: Callable[[], Any]) -> Any:
        try:
            return read()
        except sf.CheckpointError as error:
            damage.append(isinstance(error, sf.DamagedError))
            return None

    for name in checkpoint.tensors:
        if name not in checkpoint.aliases and (tensor := attempt(partial(checkpoint.read, name))) is not None:
            tensors[name] = describe_tensor(tensor)
    for mapping in (checkpoint.values, checkpoint.attachments):
        for name in mapping:
            attempt(partial(mapping.__getitem__, name))
    attempt(lambda: checkpoint.metadata)
    return tensors, any(damage)


def _exercise(path: Path, scratch: Path, rng: random.Random, files: Files | None = None) -> str:
    """Returns how far the checkpoint got. `files` are its files, if it is in our own format."""
    verified = _passes(sf.verify, path)
    if not _passes(sf.open, path):
        return "refused"
    tensors, damage = _contents(path)
    _passes(sf.inspect, path)
    if files:
        _check_own(files, tensors, verified, damage)
    sizes = rng.choice([{}, {}, {"tp": 2}, {"dp": 2, "zero": 1}, {"pp": 2}])
    output = scratch / "resharded"
    if _passes(sf.reshard, path, output, format=rng.choice(["shardfmt", None]), **sizes):
        if not _passes(sf.verify, output) and verified:
            raise Wrong("a checkpoint that passes was resharded into one that does not")
        if sf.open(output).format == "shardfmt" and _contents(output)[0] != tensors:
            raise Wrong("resharding changed the tensors")
    _passes(sf.export, path, scratch / "exported", format=rng.choice(["safetensors", "torch", "hf"]))
    _passes(sf.diff, path, path)
    _passes(sf.average, [path, path], scratch / "averaged")
    if strays := {item.name for item in scratch.iterdir()} - {"source", "resharded", "exported", "averaged"}:
        raise Wrong(f"{strays} appeared outside the destination")
    return "verified" if verified else "opened"


def _check_own(files: Files, tensors: dict[str, Json], verified: bool, damage: bool) -> None:
    for name, tensor in tensors.items():
        if tensor["data"] and tensor["data"] != _assembled(files, name):
            raise Wrong(f"{name!a} was read wrongly")
    if verified and damage:
        raise Wrong("verify passed a checkpoint in which reading finds damage")
    manifest = json.loads(files["manifest.json"])
    # The schema cannot say that a rule with an unknown member hides the faults of its hint.
    if verified and not SCHEMA.is_valid({key: item for key, item in manifest.items() if key != "hints"}):
        raise Wrong("verify passed a manifest that the schema refuses")


@cache
def _foreign_seeds() -> list[tuple[Files, str]]:
    """For each other format: the files, and the one to open if it is not the folder."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3)).sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": [torch.rand(3, 4).T[1:]],
    }
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folders = {name: Path(scratch, name) for name in ("safetensors", "torch", "dcp", "nanotron", "hf")}
        for name in ("safetensors", "torch"):
            folders[name].mkdir()
        save_file(state["model"], folders["safetensors"] / "file.safetensors", {"format": "pt"})
        torch.save(state | {"values": ({1}, b"x", np.arange(2), torch.float16)}, folders["torch"] / "file.pt")
        dcp.save(state, checkpoint_id=folders["dcp"], no_dist=True)
        Run(layers=1).write(folders["nanotron"], tp=2, dp=2, zero=1)
        sf.export(folders["nanotron"], folders["hf"], format="hf", max_file_size=600)
        return [
            (_files_in(folder), {"safetensors": "file.safetensors", "torch": "file.pt"}.get(name, ""))
            for name, folder in folders.items()
        ]


def _files_in(folder: Path) -> Files:
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def foreign_files(rng: random.Random) -> tuple[Files, str]:
    files, entry = rng.choice(_foreign_seeds())
    ending = rng.choice(sorted({Path(name).suffix for name in files}))  # or weight files would get most turns
    name = rng.choice([name for name in files if Path(name).suffix == ending])
    return files | {name: mutations.foreign_file(name, files[name], rng)}, entry


def run_round(target: str, seed: int, keep: Path | None = None) -> str:
    """One changed checkpoint, which depends only on `seed`. It is also written to the folder `keep`."""
    rng = random.Random(seed)
    files, entry = (own_files(rng), "") if target == "own" else foreign_files(rng)
    if keep:
        write_files(files, keep)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        path = write_files(files, Path(scratch, "source")) / entry
        return _exercise(path, Path(scratch), rng, files if target == "own" else None)


def _limit_process() -> None:
    def too_slow(*_: object) -> None:
        raise Wrong(f"a round took over {_ROUND_SECONDS} s")

    signal.signal(signal.SIGALRM, too_slow)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(
        resource.RLIMIT_AS, (mapped + _SPARE_MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1])
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", choices=["own", "foreign"], action="append", help="default: both")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=sys.maxsize, help="stop after this many seeds")
    parser.add_argument("--keep", type=Path, help="write each input below this folder")
    options = parser.parse_args()
    _foreign_seeds()
    _limit_process()
    deadline, outcomes, bugs = time.monotonic() + options.seconds, Counter(), set()
    for seed in itertools.takewhile(
        lambda _: time.monotonic() < deadline, range(options.first, options.first + options.count)
    ):
        for target in options.target or ("own", "foreign"):
            signal.alarm(_ROUND_SECONDS)
            try:
                outcomes[
                    target, run_round(target, seed, options.keep and options.keep / f"{target}-{seed}")
                ] += 1
            except Exception as error:
                outcomes[target, "BUG"] += 1
                frame = traceback.extract_tb(error.__traceback__)[-1]
                if (place := (type(error), frame.filename, frame.lineno)) not in bugs:
                    bugs.add(place)
                    print(
                        f"--target {target} --first {seed} --count 1\n{traceback.format_exc(-5)[-3000:]}",
                        flush=True,
                    )
            signal.alarm(0)
    for (target, outcome), count in sorted(outcomes.items()):
        print(f"{target} {outcome}: {count}")
    return bool(bugs)


if __name__ == "__main__":
    sys.exit(main())
