"""The legacy format's folders, one for each model-parallel rank: which there are, and what each holds."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, UnsupportedError, list_some
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.interop.megatron.common import CLASSES, arguments
from shardfmt.interop.megatron.names import EXPERT, LAYER, respelled, size_in
from shardfmt.interop.reassembly.saved import as_dict, dotted
from shardfmt.interop.torch_save.read import read_torch_file, small_read_threads
from shardfmt.storage import Listing

RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,4})(?:_([0-9]{3,4}))?(?:_([0-9]{3,4}))?")
MODEL_FILE, OPTIMIZER_FILE = "model_optim_rng.pt", "distrib_optim.pt"

SIZE_KEYS = ("pipeline_model_parallel_size", "expert_model_parallel_size", "tensor_model_parallel_size")


class MegatronRank(NamedTuple):
    """A place in the mesh, or the mesh's sizes."""

    pp: int
    ep: int
    tp: int


class RankFolder:
    """One rank's files."""

    def __init__(self, source: Source, name: str) -> None:
        self.name, self.path = name, f"{name}/{MODEL_FILE}"
        self.url, files = source.store.url(self.path), source.store.list(name).files
        if MODEL_FILE not in files:
            raise incomplete(source, [self.path])
        self.has_optimizer_file = OPTIMIZER_FILE in files
        saved = read_torch_file(source.store, self.path, allowed=CLASSES)
        source.catalogue.read_files.add(self.path)
        with reading_file(self.url):
            self.common = as_dict(saved, "what it holds")
            """All but the model and the optimizer."""
            keys = ["model"] if "model" in self.common else _virtual_stages(self.common)
            self.chunks = [dotted(as_dict(self.common.pop(key), "the model")) for key in keys]
            """The state dict of each virtual stage, as the rank numbers its layers and experts."""
        self.optimizer = self.common.pop("optimizer", None)
        self.args = arguments(self.common)
        self.items: dict[str, Any] = {}
        """The state dict under the whole model's names."""


def _virtual_stages(saved: Mapping[Any, Any]) -> list[str]:
    keys = list(itertools.takewhile(saved.__contains__, (f"model{index}" for index in itertools.count())))
    if not keys:
        raise DamagedError("it has no model")
    return keys


def incomplete(source: Source, missing: Sequence[str]) -> DamagedError:
    return DamagedError(
        f"{source.url} lacks {list_some(missing, 3)}. Either the save never finished, or each node wrote "
        "to its own disk: copy all nodes' folders into one, or use another checkpoint."
    )


def read_folders(source: Source, listing: Listing) -> tuple[dict[MegatronRank, RankFolder], MegatronRank]:
    """All ranks' folders in the order of their places, and the mesh's sizes."""
    names = sorted(filter(RANK_FOLDER.fullmatch, listing.folders))
    found = run_all(lambda name: RankFolder(source, name), names, small_read_threads(source.store))
    first = found[0]
    for folder in found:
        ours, theirs = folder.common.get("iteration"), first.common.get("iteration")
        if type(ours) is int and type(theirs) is int and ours != theirs:
            raise damaged(folder.url, f"it is from iteration {ours}, and {first.path} from {theirs}")

    second_is_ep = _second_number_is_ep(found)
    folders = {_place(folder.name, second_is_ep): folder for folder in found}
    seen = MegatronRank(*(1 + max(indices) for indices in zip(*folders, strict=True)))
    sizes = MegatronRank(*(size_in(first.args, key, size) for key, size in zip(SIZE_KEYS, seen, strict=True)))
    if len(folders) < len(found) or any(there > size for there, size in zip(seen, sizes, strict=True)):
        raise DamagedError(
            f"{source.url} has folders for more ranks than its arguments describe, so it mixes two saves. "
            "Move the older save's folders away."
        )
    if len(folders) < math.prod(sizes):
        absent = next(place for place in _places(sizes) if place not in folders)
        raise incomplete(source, [_folder_name(absent, sizes)])
    folders = dict(sorted(folders.items()))
    _check_writers(folders, sizes)
    _name_globally(source, folders, sizes)
    return folders, sizes


def _places(sizes: MegatronRank) -> Iterator[MegatronRank]:
    for pp in range(sizes.pp):
        for ep in range(sizes.ep):
            yield from (MegatronRank(pp, ep, tp) for tp in range(sizes.tp))


def _second_number_is_ep(folders: Sequence[RankFolder]) -> bool:
    """A name with two numbers has the tensor-parallel rank, and then either a stage or an expert rank."""
    args = folders[0].args
    if any(key in args for key in SIZE_KEYS[:2]):
        return size_in(args, SIZE_KEYS[0]) == 1
    return all(any("embedding" in name for name in folder.chunks[0]) for folder in folders) and any(
        ".experts." in name for name in folders[0].chunks[0]
    )


def _place(name: str, second_is_ep: bool) -> MegatronRank:
    tp, *others = map(int, name.split("_")[2:])
    if len(others) == 2:
        return MegatronRank(others[0], others[1], tp)
    second = others[0] if others else 0
    return MegatronRank(0, second, tp) if second_is_ep else MegatronRank(second, 0, tp)


def _folder_name(place: MegatronRank, sizes: MegatronRank) -> str:
    stage = f"_{place.pp:03}" if sizes.pp > 1 else ""
    expert = f"_{place.ep:03}" if sizes.ep > 1 else ""
    return f"mp_rank_{place.tp:02}{stage}{expert}/"


def _check_writers(folders: Mapping[MegatronRank, RankFolder], sizes: MegatronRank) -> None:
    """The arguments have the global rank that wrote them, which follows from the place in the mesh."""
    writers = {place: folder.args.get("rank") for place, folder in folders.items()}
    ranks = {place: rank for place, rank in writers.items() if type(rank) is int}
    if len(set(ranks.values())) <= 1:  # a converter has written all files in one process
        return
    for place, rank in ranks.items():
        stage_before = ranks.get(place._replace(pp=place.pp - 1), -1)
        if rank % sizes.tp != place.tp or rank <= stage_before:
            raise damaged(folders[place].url, f"rank {rank} wrote it, so it belongs in another rank's folder")


def _name_globally(source: Source, folders: Mapping[MegatronRank, RankFolder], sizes: MegatronRank) -> None:
    """Each stage numbers its layers from 0, and each expert-parallel rank its experts."""
    first = next(iter(folders.values()))
    if any(len(folder.chunks) != len(first.chunks) for folder in folders.values()):
        raise damaged(source.url, "its ranks have different numbers of virtual stages")
    layers_before: Counter[str] = Counter()
    for chunk in range(len(first.chunks)):
        for _, stage in itertools.groupby(folders.items(), key=lambda item: item[0].pp):
            layers: Counter[str] = Counter()
            for place, folder in stage:
                items = {respelled(name): item for name, item in folder.chunks[chunk].items()}
                layers, experts = _counts(LAYER, items), _counts(EXPERT, items)
                experts_before = Counter({prefix: count * place.ep for prefix, count in experts.items()})
                for name, item in items.items():
                    if name.endswith((".experts.weight1", ".experts.weight2")) and sizes.ep * sizes.tp > 1:
                        raise UnsupportedError(
                            f"{folder.url} has its experts in the flat form of the legacy GroupedMLP, which "
                            "is not read; let Megatron convert it, with --ckpt-convert-format torch_dist"
                        )
                    name = _shifted(LAYER, _shifted(EXPERT, name, experts_before), layers_before)
                    folder.items[name] = item
            layers_before += layers
    stated, decoder = size_in(first.args, "num_layers", 0), layers_before["decoder.layers."]
    if stated and decoder and decoder != stated:
        raise damaged(source.url, f"its stages have {decoder} layers, and its arguments say {stated}")


def _counts(pattern: re.Pattern[str], items: Mapping[str, Any]) -> Counter[str]:
    """How many numbered modules each list of them has."""
    counts: Counter[str] = Counter()
    for match in filter(None, map(pattern.fullmatch, items)):
        counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
    return counts


def _shifted(pattern: re.Pattern[str], name: str, before: Counter[str]) -> str:
    match = pattern.fullmatch(name)
    if match is None:
        return name
    return f"{match[1]}{int(match[2]) + before[match[1]]}{name[match.end(2) :]}"
