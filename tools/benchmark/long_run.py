"""What a save and a look for the latest checkpoint cost in a run that keeps thousands of steps."""

import gc
import itertools
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import shardfmt as sf
from shardfmt.format.manifest import MANIFEST, seal, unseal
from shardfmt.storage.local import LocalStore
from tools.benchmark.measure import Case, Sample, alternate

KEPT = (20, 2000)

_STATE = {"w": torch.ones(2)}  # so small that only the run's own cost shows
_CALLS = ("size", "read_into", "write", "publish", "delete", "delete_tree", "list")


class _Run:
    """A run that keeps its last `kept` steps, and has as many."""

    def __init__(self, root: Path, kept: int) -> None:
        self.root = root
        sf.CheckpointManager(root).save(1, _STATE)
        for step in range(2, kept):  # copies, which are quicker to make than saves
            folder = shutil.copytree(root / "step-1", root / f"step-{step}")
            manifest = unseal((folder / MANIFEST).read_bytes())
            del manifest["checksum"]
            manifest["run"].update(folder=folder.name, step=step, commit=step)
            (folder / MANIFEST).write_bytes(seal(manifest))
        self._manager = sf.CheckpointManager(root, keep_last=kept)
        self._steps = itertools.count(kept)
        self.save()

    def save(self) -> None:
        self._manager.save(next(self._steps), _STATE)

    def open(self) -> None:
        sf.open(self.root)

    def resume(self) -> None:
        sf.CheckpointManager(self.root).restore_or_initialize({"w": torch.zeros(2)})


def cases(folder: Path, repeats: int) -> Iterator[Case]:
    runs = {f"{kept:,} steps kept": _Run(folder / f"run-{kept}", kept) for kept in KEPT}
    for title, method in [
        ("Save and prune in a long run", "save"),
        ("Open the latest of a long run", "open"),
        ("Resume a long run", "resume"),
    ]:
        contenders = {name: getattr(run, method) for name, run in runs.items()}
        samples = alternate(contenders, repeats, _timed)
        counts = [_count_calls(work) for work in contenders.values()]
        notes = [
            f"{' and '.join(str(counted[kind]) for counted in counts)} {kind}"
            for kind in ("listings", "other storage calls", "manifests read")
        ]
        yield Case(title, samples, "; ".join(notes))
    for run in runs.values():
        shutil.rmtree(run.root)


def _timed(work: Callable[[], None]) -> Sample:
    gc.collect()
    started = time.perf_counter()
    work()
    return Sample(time.perf_counter() - started)


def _count_calls(work: Callable[[], None]) -> Counter[str]:
    counted: Counter[str] = Counter()

    def counting(method: str) -> Callable[..., Any]:
        real = getattr(LocalStore, method)

        def call(store: LocalStore, path: str = "", *arguments: Any, **options: Any) -> Any:
            counted["listings" if method == "list" else "other storage calls"] += 1
            if method == "read_into" and path.endswith(MANIFEST):
                counted["manifests read"] += 1
            return real(store, path, *arguments, **options)

        return call

    with ExitStack() as patches:
        for method in _CALLS:
            patches.enter_context(mock.patch.object(LocalStore, method, counting(method)))
        work()
    return counted
