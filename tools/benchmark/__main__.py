import argparse
import compileall
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch

import shardfmt
from tools.benchmark import (
    background,
    commands,
    devices,
    files,
    gpu,
    long_run,
    peers,
    report,
    scale,
    smaller,
    store_requests,
    unusual,
)
from tools.benchmark.measure import Case, on_ranks, with_kept_memory
from tools.benchmark.models import Model, llama_shapes, random_model, small_shapes
from tools.s3_server import find_weed, s3_server

SECTIONS = (
    "disk",
    "tmpfs",
    "background",
    "small",
    "unusual",
    "devices",
    "gpu",
    "bucket",
    "commands",
    "scale",
    "runs",
    "smaller",
)


class Benchmark:
    def __init__(self, root: Path, repeats: int, layers: int) -> None:
        self.root, self.repeats, self.layers = root, repeats, layers

    @cached_property
    def llama(self) -> Model:
        return random_model(llama_shapes(self.layers))

    def disk(self) -> Iterator[Case]:
        work = (self.llama, self.root / "llama", self.repeats)
        yield on_ranks(2, with_kept_memory, files.saves, "Durable save", *work)
        for ranks in (2, 4, 1):
            title = f"Warm load, tp 2 to {ranks}"
            yield on_ranks(ranks, with_kept_memory, files.loads, title, *work, 2)
            yield on_ranks(ranks, files.loads, f"{title}, default allocator", *work, 2)
        yield on_ranks(2, with_kept_memory, files.loads, "Cold load", *work, 2, True)
        shutil.rmtree(self.root / "llama")

    def tmpfs(self) -> Iterator[Case]:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            work = (self.llama, Path(folder), self.repeats)
            yield on_ranks(2, with_kept_memory, files.saves, "Save to tmpfs", *work)

    def background(self) -> Iterator[Case]:
        work = (self.llama, self.root / "background", self.repeats)
        yield on_ranks(2, with_kept_memory, background.blocking, "async_save blocks", *work)
        yield on_ranks(2, with_kept_memory, background.slowdown, "Training behind a save", *work)

    def small(self) -> Iterator[Case]:
        work = (random_model(small_shapes()), self.root / "small", self.repeats)
        yield on_ranks(2, with_kept_memory, files.saves, "2,000 small tensors, save", *work)
        yield on_ranks(2, with_kept_memory, files.loads, "2,000 small tensors, load", *work, 2)

    def unusual(self) -> Iterator[Case]:
        repeats = min(self.repeats, 3)
        yield on_ranks(1, unusual.many_tensors, "128,000 tensors", 128_000, self.root / "many", repeats)
        yield on_ranks(1, unusual.large_array, "A value of 100 MiB", 100 << 20, self.root / "array", repeats)

    def devices(self) -> Iterator[Case]:
        title = "Load into the stand-in device, with S3's latency"
        yield on_ranks(
            1, devices.load_under_latency, title, self.llama, self.root / "slow", min(self.repeats, 3)
        )
        yield on_ranks(
            4, devices.staging, "Staging on each of four replicas", self.llama, self.root / "staging"
        )

    def gpu(self) -> Iterator[Case]:
        # torch.cuda.is_available() would start the driver in this process, and break it for forked ranks.
        if shutil.which("nvidia-smi") is None:
            print("skipping the GPU cases: there is no NVIDIA GPU", file=sys.stderr)
            return
        work = (self.llama, self.root / "gpu", self.repeats)
        yield on_ranks(1, with_kept_memory, files.saves, "GPU: save", *work, "cuda")
        yield on_ranks(1, with_kept_memory, files.loads, "GPU: warm load", *work, 1, False, "cuda")
        yield on_ranks(1, with_kept_memory, gpu.step_after_save, "GPU: async_save and the next step", *work)

    def bucket(self) -> Iterator[Case]:
        if find_weed() is None:
            print("skipping the S3 cases: SeaweedFS (`weed`) is not installed", file=sys.stderr)
            return
        from tools.benchmark import bucket

        with s3_server() as server:
            os.environ.update(server.environment)
            yield on_ranks(
                2, with_kept_memory, bucket.loads, "Load from S3", self.llama, server.bucket, self.repeats
            )
            whole = f"s3://{server.bucket}/whole"
            on_ranks(1, files.save_whole, self.llama, whole)
            for title, tp in (("Read-once from S3, dp 4", 1), ("Read-once from S3, tp 1 to tp 4", 4)):
                yield on_ranks(4, files.read_once, title, self.llama, whole, tp, min(self.repeats, 3))

    def commands(self) -> Iterator[Case]:
        compileall.compile_dir(shardfmt.__path__[0], quiet=1)  # as pip does when it installs a package
        yield commands.reshard("reshard, tp 2 to 8", self.llama, 1, self.root / "reshard", self.repeats)
        yield commands.reshard(
            "The same at ten times the size", self.llama, 10, self.root / "reshard", min(self.repeats, 3)
        )
        on_ranks(2, files.save_whole, self.llama, str(self.root / "inspect"))
        yield commands.inspect("inspect", self.root / "inspect", self.repeats)

    def scale(self) -> Iterator[Case]:
        yield scale.opening("Open and plan, 1,024 ranks", self.repeats)
        for ranks in (256, 1024, 8192):
            yield scale.planning(ranks, min(self.repeats, 3))
        yield store_requests.coordination(256, min(self.repeats, 3))

    def runs(self) -> Iterator[Case]:
        yield from long_run.cases(self.root / "long", self.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--repeats", type=int, default=7, help="timed rounds of each case")
    parser.add_argument("--layers", type=int, default=8, help="of the Llama; each adds 88 MB")
    parser.add_argument(
        "--folder", help="on the disk to measure, with 25 GB free (default: the temporary one)"
    )
    parser.add_argument("--chart", type=Path, help="write a PNG here")
    options = parser.parse_args()
    torch.set_num_threads(1)  # ranks are forked, and a fork breaks a running OpenMP pool
    warnings.filterwarnings("ignore", module="torch")
    peers.report_missing()
    cases = []
    print(report.HEADER)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        benchmark = Benchmark(Path(folder), options.repeats, options.layers)
        for section in [name for name in options.only if name != "smaller"]:
            for case in getattr(benchmark, section)():
                cases.append(case)
                print(report.rows(case), flush=True)
        if "smaller" in options.only:  # last, since it has a table of its own
            print(f"\n{smaller.HEADER}", *smaller.rows(Path(folder, "smaller")), sep="\n")
    if options.chart:
        report.chart(cases, options.chart)


main()
