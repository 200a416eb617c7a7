"""Feeds changed checkpoints to shardfmt. Any outcome but a correct result or a CheckpointError is a bug.

    python -m tools.fuzz --seconds 300
    python -m tools.fuzz --target foreign --first 1234 --count 1 --keep found     # one round again

Our own format is changed beneath its checksums, which are then made anew, so that changes reach the parsers.
The target `coded` does that to format 1.1, where changes reach the decoder, and asks the second reader too.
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
from tests.interop.nanotron.folders import Run
from tools import coded_mutations, mutations, second_reader
from tools.conformance.corpus import Files, Json, stored_files, write_files
from tools.conformance.descriptions import describe_tensor
from tools.conformance.generate import valid, valid_coded, valid_values
from tools.conformance.generate.coded_draft import STEP, CodedDraft
from tools.conformance.generate.draft import Draft
from tools.conformance.run import SCHEMA

TARGETS = ("own", "coded", "foreign")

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
    """The files of a valid case of the corpus, after a few changes."""
    draft = copy.deepcopy(rng.choice(_drafts()))
    for _ in range(rng.choice([1, 1, 2, 3])):
        _change(draft, rng)
    return draft.render()


def _change(draft: Draft, rng: random.Random) -> None:
    """Make one change, in a part that is chosen by these weights."""
    parts = ["member"] * 6 + ["manifest", "text"]
    if draft.files:
        file = rng.choice(list(draft.files.values()))
        parts += ["header", "described", "blob"]
    part = rng.choice(parts)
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


@cache
def _coded_drafts() -> list[CodedDraft]:
    drafts = [draft for _, draft in valid_coded.cases()]
    return [draft for draft in drafts if "coded" in draft.manifest["required_features"]]


def coded_files(rng: random.Random) -> Files:
    """The files of a changed checkpoint of format 1.1, and of the folder around it."""
    draft = copy.deepcopy(rng.choice(_coded_drafts()))
    for _ in range(rng.choice([1, 1, 1, 2])):
        coded_mutations.change(draft, rng)
    return draft.render()


def _stored_elements(files: Files, record: Json, key: str, kind: str) -> np.ndarray:
    data, header_size = files[record["path"]], record["header_size"]
    start, stop = json.loads(data[8:header_size])[key]["data_offsets"]
    return np.frombuffer(data[header_size + start : header_size + stop], kind)


def _indices(box: Json) -> tuple[np.ndarray, ...]:
    return np.ix_(*(range(start, stop) for start, stop in box))


def _assembled(files: Files, name: str) -> str:
    """A tensor's bytes by plain indexing. It checks only that each element is stored once."""
    manifest = json.loads(files["manifest.json"])
    tensor = next(tensor for tensor in manifest["tensors"] if tensor["name"] == name)
    placement = manifest["placements"][tensor["placement"]]
    kind = f"u{manifest['dtypes'][tensor['dtype']] // 8}"
    whole, uses = np.zeros(placement["shape"], kind), np.zeros(placement["shape"], "u1")
    parts_in_file = Counter()
    for layout_index, file in placement["pieces"]:
        layout, key = manifest["layouts"][layout_index], f"{name}#{parts_in_file[file]}"
        parts_in_file[file] += 1
        start, stop = layout.get("flat_range", (0, np.inf))
        for pair in layout["pairs"]:
            local, target = _indices(pair["local"]), _indices(pair["global"])
            # Each element's place in the flattened local tensor, and whether the flat range has it.
            places = np.asarray(np.ravel_multi_index(local, layout["local_shape"]) if local else 0)
            is_stored = (start <= places) & (places < stop)
            if is_stored.any():
                stored = _stored_elements(files, manifest["files"][file], key, kind)
                elements = stored[np.where(is_stored, places - start, 0)]
                whole[target] = np.where(is_stored, elements, whole[target])
                uses[target] += is_stored
    if (uses != 1).any():
        raise Wrong(f"{name!a} was read, though its pieces do not hold each element once")
    return whole.tobytes().hex()


def _passes(function: Callable[..., object], *args: object, **options: object) -> bool:
    """Whether a call succeeds. It may fail only with a CheckpointError that is fit to be printed."""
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


def _exercise_coded(path: Path, scratch: Path, rng: random.Random) -> str:
    """Hold shardfmt against the second reader: both refuse a checkpoint, or both read the same from it."""
    theirs = second_reader.answer({"op": "read", "path": str(path)})
    verified = _passes(sf.verify, path)
    if verified != ("ok" in theirs):
        raise Wrong(f"verify gives {verified}, and the second reader {theirs.get('message', 'passes it')}")
    if not _passes(sf.open, path):
        return "refused"
    tensors, damage = _contents(path)  # also where verify fails: a read must refuse by itself, and not crash
    if not verified:
        return "opened"
    expected = {tensor.pop("name"): tensor for tensor in theirs["ok"]["tensors"]}
    if damage or tensors != expected:
        raise Wrong("shardfmt and the second reader read different tensors")
    sf.reshard(path, scratch / "resharded", compress=rng.random() < 0.5)
    copied = second_reader.answer({"op": "read", "path": str(scratch / "resharded")})
    if {tensor.pop("name"): tensor for tensor in copied["ok"]["tensors"]} != expected:
        raise Wrong("resharding changed the tensors")
    return "verified"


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
        entries = {"safetensors": "file.safetensors", "torch": "file.pt"}
        return [(stored_files(folder), entries.get(name, "")) for name, folder in folders.items()]


def foreign_files(rng: random.Random) -> tuple[Files, str]:
    """The files of another format with one of them changed, and the one to open if it is not the folder."""
    files, entry = rng.choice(_foreign_seeds())
    ending = rng.choice(sorted({Path(name).suffix for name in files}))  # or weight files would get most turns
    name = rng.choice([name for name in files if Path(name).suffix == ending])
    return files | {name: mutations.foreign_file(name, files[name], rng)}, entry


def run_round(target: str, seed: int, keep: Path | None = None) -> str:
    """One changed checkpoint, which depends only on `seed`. It is also written to the folder `keep`."""
    rng = random.Random(seed)
    if target == "own":
        files, entry = own_files(rng), ""
    elif target == "coded":
        files, entry = coded_files(rng), STEP
    else:
        files, entry = foreign_files(rng)
    if keep:
        write_files(files, keep)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        path = write_files(files, Path(scratch, "source")) / entry
        if target == "coded":
            return _exercise_coded(path, Path(scratch), rng)
        return _exercise(path, Path(scratch), rng, files if target == "own" else None)


def _limit_process() -> None:
    def too_slow(*_: object) -> None:
        raise Wrong(f"a round took over {_ROUND_SECONDS} s")

    signal.signal(signal.SIGALRM, too_slow)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(
        resource.RLIMIT_AS, (mapped + _SPARE_MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1])
    )


def _try_round(target: str, seed: int, keep: Path | None, bugs: set[object]) -> str:
    """The outcome of a round. A bug is printed and added to `bugs`, unless it has been seen before."""
    signal.alarm(_ROUND_SECONDS)
    try:
        return run_round(target, seed, keep)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        finding = str(error)[:60] if isinstance(error, Wrong) else type(error)
        place = (finding, frame.filename, frame.lineno)
        if place not in bugs:
            bugs.add(place)
            print(f"--target {target} --first {seed} --count 1")
            print(traceback.format_exc(-5)[-3000:], flush=True)
        return "BUG"
    finally:
        signal.alarm(0)


def main() -> bool:
    """Returns whether a bug was found."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: all")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=sys.maxsize, help="stop after this many seeds")
    parser.add_argument("--keep", type=Path, help="write each input below this folder")
    options = parser.parse_args()
    _foreign_seeds()
    _limit_process()
    deadline = time.monotonic() + options.seconds
    outcomes, bugs = Counter(), set()
    for seed in range(options.first, options.first + options.count):
        if time.monotonic() >= deadline:
            break
        for target in options.target or TARGETS:
            keep = options.keep / f"{target}-{seed}" if options.keep else None
            outcomes[target, _try_round(target, seed, keep, bugs)] += 1
    for (target, outcome), count in sorted(outcomes.items()):
        print(f"{target} {outcome}: {count}")
    return bool(bugs)


if __name__ == "__main__":
    sys.exit(main())
