"""The command line, timed as whole processes."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shardfmt as sf
from tools.benchmark.measure import TOUCHED_BYTES, Case, Sample, alternate, on_ranks, touch_free_memory
from tools.benchmark.models import Model

SHARDFMT = (sys.executable, "-m", "shardfmt")

# A child starts with the peak memory of its parent, so a small process in between takes the measure.
_PEAK = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(bool(status))
"""


def _timed(command: Sequence[object], output: Path | None = None) -> Sample:
    if output is not None:
        shutil.rmtree(output, ignore_errors=True)
        os.sync()
        touch_free_memory(TOUCHED_BYTES)
    printed = subprocess.check_output([sys.executable, "-S", "-c", _PEAK, *map(str, command)], text=True)
    seconds, kibibytes = printed.split()[-2:]
    return Sample(float(seconds), 1024 * int(kibibytes))


def _save_copies(model: Model, copies: int, path: Path) -> None:
    """Each copy is the model under new names, shifted so that none is taken for a tied weight."""
    mesh = sf.Mesh(tp=dist.get_world_size())
    state = {}
    for name, whole in model.items():
        layout = mesh.layout(whole.tensor.shape, *([] if whole.dim is None else [sf.Split("tp", whole.dim)]))
        local = whole.shard(mesh.size, dist.get_rank()).flatten()
        padded = torch.cat([local, local[:copies]])
        for copy in range(copies):
            state[f"{copy}.{name}"] = sf.Shard(padded[copy : copy + len(local)].view(layout.shape), layout)
    sf.save({"model": state}, path)


def reshard(title: str, model: Model, copies: int, root: Path, repeats: int) -> Case:
    source, output = root / "source", root / "output"
    on_ranks(2, _save_copies, model, copies, source)
    commands = {
        "shardfmt": [*SHARDFMT, "reshard", source, output, "--tp", 8],
        "raw": ["sh", "-c", 'cp -r "$0" "$1" && sync', source, output],
    }
    samples = alternate(commands, repeats, partial(_timed, output=output))
    _timed(commands["shardfmt"], output)
    subprocess.run([*SHARDFMT, "diff", source, output], check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(root)
    return Case(title, samples, "raw is cp -r and sync; memory is the whole process")


def inspect(title: str, path: Path, repeats: int) -> Case:
    commands = {"shardfmt": [*SHARDFMT, "inspect", path], "raw": [sys.executable, "-c", "import numpy"]}
    return Case(title, alternate(commands, 3 * repeats, _timed), "raw is importing numpy")
