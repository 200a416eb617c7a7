"""Libraries that keep a dict of tensors in one file. Each rank has its own, so they cannot reshard."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file

from tools.benchmark.baselines import sync
from tools.benchmark.models import RankShards


class Peer(NamedTuple):
    module: str
    write: Callable[[RankShards, str], None]
    read: Callable[[RankShards, str], None]

    def save(self, shards: RankShards, folder: Path) -> None:
        """None of them syncs. This does, to be as durable as the others."""
        os.makedirs(folder, exist_ok=True)
        self.write(shards, _file(shards, folder))
        sync(_file(shards, folder))

    def load(self, shards: RankShards, folder: Path) -> None:
        self.read(shards, _file(shards, folder))


def _file(shards: RankShards, folder: Path) -> str:
    return str(folder / f"{shards.rank}.safetensors")


def _write_safetensors(shards: RankShards, file: str) -> None:
    save_file(shards.locals, file)


def _read_safetensors(shards: RankShards, file: str) -> None:
    with safe_open(file, "pt") as opened:
        for name, tensor in shards.locals.items():
            tensor.copy_(opened.get_tensor(name))


def _write_flashpack(shards: RankShards, file: str) -> None:
    from flashpack import pack_to_file

    pack_to_file(shards.locals, file, target_dtype=None)


def _read_flashpack(shards: RankShards, file: str) -> None:
    from flashpack.deserialization import iterate_from_flash_tensor, read_flashpack_file

    for name, view in iterate_from_flash_tensor(*read_flashpack_file(file, device=shards.device)):
        shards.locals[name].copy_(view)


def _read_with_streamer(shards: RankShards, file: str) -> None:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(file, owned=False)  # each tensor is copied on at once, so none need be kept
        for name, tensor in streamer.get_tensors():
            shards.locals[name].copy_(tensor)


_PEERS = {
    "safetensors": Peer("safetensors", _write_safetensors, _read_safetensors),
    "flashpack": Peer("flashpack", _write_flashpack, _read_flashpack),
    "Run:ai streamer": Peer("runai_model_streamer", _write_safetensors, _read_with_streamer),
}
READ_ONLY = {"Run:ai streamer"}
"""These have no writer of their own, so their saves are not timed."""


def installed() -> dict[str, Peer]:
    return {name: peer for name, peer in _PEERS.items() if find_spec(peer.module)}


def report_missing() -> None:
    for name in _PEERS.keys() - installed().keys():
        print(f"skipping {name}, which is not installed", file=sys.stderr)
