"""The optimizer of the legacy format, whose state has no names: it lies in buckets, or by position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UnsupportedError
from shardfmt.format.catalogue import TensorInfo, UnreadableValue
from shardfmt.format.names import join_name
from shardfmt.format.optimizers import GROUPS, STATE
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.interop.megatron import buckets
from shardfmt.interop.megatron.common import CLASSES, add_groups, add_steps, found_under
from shardfmt.interop.megatron.rank_folders import OPTIMIZER_FILE, MegatronRank, RankFolder, incomplete
from shardfmt.interop.reassembly.owners import OwnerSearch, ParameterShard
from shardfmt.interop.reassembly.positional import PositionalState
from shardfmt.interop.reassembly.runs import ElementRun
from shardfmt.interop.reassembly.saved import as_dict, as_tensor
from shardfmt.interop.reassembly.state import OPTIMIZER, STEP, NamedState, refuse_optimizer
from shardfmt.interop.torch_save.read import FileTensor, read_torch_file
from shardfmt.layout import Layout

_MASTERS = "fp32_from_fp16_params"


class LegacyOptimizer:
    """Finds the state of each shard that a rank holds, and joins it as the weights are joined."""

    def __init__(
        self,
        source: Source,
        folders: Mapping[MegatronRank, RankFolder],
        weights: dict[str, TensorInfo],
        layouts: Mapping[str, list[Layout]],
        tied: Mapping[str, str],
    ) -> None:
        """`layouts` are by tensor-parallel rank. `tied` leads from a tied head to its embedding."""
        self._source, self._catalogue, self._folders = source, source.catalogue, folders
        self._layouts, self._tied = layouts, tied
        self._named = NamedState(weights)

    def read(self) -> NamedState:
        """The weights with their state, or without it if that cannot be named."""
        try:
            self._read_optimizer()
        except UnsupportedError as error:
            refuse_optimizer(self._catalogue, str(error))
            return NamedState(self._named.weights)
        return self._named

    def _search(self, place: MegatronRank) -> OwnerSearch:
        """A search among the shards that one rank holds."""
        shards = {}
        for name, item in self._folders[place].items.items():
            owner = self._tied.get(name, name)
            if owner in self._layouts and isinstance(item, FileTensor):
                shards[ParameterShard(owner, self._layouts[owner][place.tp])] = as_tensor(item, name)
        return OwnerSearch(self._source, shards)

    def _read_optimizer(self) -> None:
        saved = [folder.optimizer for folder in self._folders.values()]
        distributed = any(folder.has_optimizer_file for folder in self._folders.values())
        if not distributed and not any(saved):
            return
        if not distributed and not list(found_under(STATE, saved)):
            fault = str(incomplete(self._source, [f"its {OPTIMIZER_FILE} files"]))
            self._catalogue.values[join_name(OPTIMIZER, GROUPS)] = UnreadableValue(fault, damaged=True)
            self._catalogue.notices.append(f"there is no {OPTIMIZER_FILE}, so only the weights are read")
            return

        searches = {place: self._search(place) for place in self._folders}
        found: list[buckets.ShardState] = []
        stages: list[NamedState] = []
        for place, folder in self._folders.items():
            if distributed:
                found += self._read_buckets(place, searches)
            else:
                own = self._read_by_position(folder, searches[place])
                found += [self._as_runs(stage, place) for stage in own]
                stages += own
        samples = {shard: sample for search in searches.values() for shard, sample in search.samples.items()}
        self._named.state = buckets.whole_state(self._named.weights, found, samples)
        add_steps(self._source, self._named, saved)
        if distributed:
            add_groups(self._source, self._named, saved, next(iter(self._folders.values())).args)
        else:
            self._named.groups = [group for stage in stages for group in stage.groups]

    def _read_buckets(
        self, place: MegatronRank, searches: Mapping[MegatronRank, OwnerSearch]
    ) -> list[buckets.ShardState]:
        store, folder = self._source.store, self._folders[place]
        path = f"{folder.name}/{OPTIMIZER_FILE}"
        if not folder.has_optimizer_file:
            raise incomplete(self._source, [path])
        saved = read_torch_file(store, path, allowed=CLASSES)
        self._catalogue.read_files.add(path)
        with reading_file(store.url(path)):
            buffers = buckets.gathered_buffers(saved)
        try:
            return [buckets.find_shards(searches[place], buffer) for buffer in buffers]
        except UnsupportedError:
            # If the model's files are the ones that were swapped, the weights are joined wrongly too.
            for other, search in searches.items():
                if other != place and _all_found(search, buffers):
                    fault = f"it has the masters of {self._folders[other].path}, so some files are swapped"
                    raise damaged(store.url(path), fault) from None
            raise

    def _read_by_position(self, folder: RankFolder, search: OwnerSearch) -> list[NamedState]:
        """The state of an optimizer that is not distributed. A model with experts has two."""
        stages = []
        with reading_file(folder.url):
            for saved in folder.optimizer if isinstance(folder.optimizer, list) else [folder.optimizer]:
                optimizer = as_dict(saved, "the optimizer")
                if _MASTERS not in optimizer:
                    raise UnsupportedError(
                        "its state has no names, and no masters that would show whose it is"
                    )
                state = PositionalState(self._source, optimizer.get(OPTIMIZER))
                stages.append(state.name_by_masters(search, optimizer[_MASTERS], buckets.by_module_order))
        return stages

    def _as_runs(self, stage: NamedState, place: MegatronRank) -> buckets.ShardState:
        found: buckets.ShardState = {}
        for name, entry in stage.state.items():
            layout = self._layouts[name][place.tp]
            runs = {}
            for key, item in entry.items():
                if isinstance(item, TensorInfo):
                    runs[key] = [ElementRun(layout, item, piece=0)]
                elif key != STEP:
                    raise UnsupportedError(f"its state {key!r} does not have one element for each master")
            found[ParameterShard(name, layout)] = runs
        return found


def _all_found(search: OwnerSearch, buffers: list[list[buckets.Bucket]]) -> bool:
    try:
        return all(buckets.find_shards(search, buffer) for buffer in buffers)
    except UnsupportedError:
        return False


def without_tensors(optimizer: Any) -> Any:
    """An optimizer's settings and loss scale, without its state and its masters."""
    if isinstance(optimizer, dict):
        return {key: without_tensors(item) for key, item in optimizer.items() if key not in (STATE, _MASTERS)}
    if isinstance(optimizer, list):
        return [without_tensors(item) for item in optimizer]
    return optimizer
