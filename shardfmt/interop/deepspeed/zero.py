"""Reads the ZeRO optimizer's files of one model-parallel rank, and names their state by parameter."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError, UnsupportedError, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import MASTER
from shardfmt.format.strict_json import count, damaged, reading_file
from shardfmt.interop.deepspeed.files import read_file
from shardfmt.interop.deepspeed.model_file import Shapes, too_old
from shardfmt.interop.deepspeed.partitions import unflatten
from shardfmt.interop.deepspeed.pipeline import layer_shape
from shardfmt.interop.deepspeed.tag import Tag
from shardfmt.interop.deepspeed.weights import EXPERT, RankState
from shardfmt.interop.deepspeed.zero_file import FlatPartition, ZeroFile
from shardfmt.interop.reassembly.samples import can_round, take_sample
from shardfmt.interop.reassembly.saved import as_dict, as_list, as_named, as_sizes, plain
from shardfmt.interop.reassembly.state import NamedGroup, NamedState
from shardfmt.interop.torch_save.read import small_read_threads


class ZeroStage(NamedState):
    """The masters, state and groups of one model-parallel rank. It has no weights."""

    def __init__(self, tag: Tag, mp_rank: int, rank: RankState) -> None:
        super().__init__()
        self._tag, self._rank, self._model = tag, rank, tag.models[0, mp_rank]
        paths = [tag.files.zero[dp_rank, mp_rank] for dp_rank in range(tag.dp)]
        self._files = run_all(self._read, paths, small_read_threads(tag.source.store))
        self.first = self._files[0]
        self.refusal = ""
        """Why there are only masters, if the optimizer's own state cannot be divided."""

        shapes = self._model.param_shapes or self._shapes_from_mappings()
        for file in self._files:
            if len(file.partitions) != len(shapes) or file.by_parameter != tag.files.weights_partitioned:
                raise damaged(file.url, f"its groups are not those of {self._model.path}")
        members: dict[int, list[str]] = {position: [] for position in range(len(self.first.settings))}
        for index, flat_shapes in enumerate(shapes):
            for partitions, named_shapes in self._copies(index, flat_shapes):
                self.state.update(self._unflatten(partitions, named_shapes, index))
                members.setdefault(partitions[0].group, []).extend(named_shapes)
        for position, names in members.items():
            settings = self.first.settings[position] if self.first.settings else {}
            self.groups.append(NamedGroup(position, settings, names))

    def _read(self, path: str) -> ZeroFile:
        source = self._tag.source
        saved = read_file(source, path)
        with reading_file(source.store.url(path)):
            items = as_dict(saved, "what it holds")
        state = items.pop("optimizer_state_dict", None)
        for key in items.keys() - {"ds_config", "ds_version"}:  # the model file has those two as well
            source.catalogue.left_behind[f"the optimizer files' key {key}"] = "its meaning is not known"
        return ZeroFile(source, path, state)

    def _shapes_from_mappings(self) -> list[Shapes]:
        """With ZeRO off, the pipeline engine's bf16 optimizer is partitioned, but `param_shapes` is empty."""
        if self.first.slice_mappings is None:
            raise too_old(self._model.url)
        sizes: list[Counter[str]] = [Counter() for _ in self.first.partitions]
        for file in self._files:
            with reading_file(file.url):
                for group, mapping in zip(sizes, as_list(file.slice_mappings, "the mappings"), strict=False):
                    for name, numel in _fragment_sizes(mapping):
                        group[name] += numel
        return [
            {name: layer_shape(self._tag, self._rank, name, numel) for name, numel in group.items()}
            for group in sizes
        ]

    def _copies(self, index: int, shapes: Shapes) -> Iterator[tuple[list[FlatPartition], Shapes]]:
        """The partitions of a flat tensor, and its parameters. Each expert-parallel rank has its own."""
        partitions = [file.partitions[index] for file in self._files]
        sharing = self.first.counts[index]
        if sharing == len(partitions):
            yield partitions, shapes
            return
        ep, uneven = divmod(len(partitions), sharing)
        if uneven or not all(map(EXPERT.fullmatch, shapes)):
            fault = f"it is one of {sharing} partitions, and {self._model.path} has {len(partitions)} ranks"
            raise damaged(self.first.url, fault)
        totals = Counter({m[1]: int(m[2]) + 1 for name in self._rank.order if (m := EXPERT.fullmatch(name))})
        for ep_rank in range(ep):
            if self._model.config.get("use_data_before_expert_parallelism") is True:
                own = partitions[ep_rank * sharing : (ep_rank + 1) * sharing]
            else:
                own = partitions[ep_rank::ep]
            yield own, {_global_name(name, ep_rank, ep, totals): shape for name, shape in shapes.items()}

    def _unflatten(self, partitions: list[FlatPartition], shapes: Shapes, index: int) -> dict[str, Any]:
        store, gaps = self._tag.source.store, self._gaps(index, len(shapes))
        try:
            state = unflatten(store, partitions, shapes, gaps)
        except UnsupportedError as error:
            self.refusal = str(error)
            state = unflatten(store, [each._replace(state={}) for each in partitions], shapes, gaps)
        self._check_masters({name: entry[MASTER] for name, entry in state.items()})
        return state

    def _gaps(self, index: int, parameters: int) -> Sequence[int] | None:
        """The unused elements after each parameter of a flat tensor, or None under ZeRO-3."""
        if self.first.by_parameter:
            return None
        if self.first.gaps is None:
            return [0] * parameters
        with reading_file(self.first.url):
            groups = [
                as_sizes(gaps, "a group's paddings") for gaps in as_list(self.first.gaps, "the paddings")
            ]
            if index >= len(groups) or len(groups[index]) != parameters:
                raise DamagedError(f"its paddings are not for the parameters of {self._model.path}")
        return groups[index]

    def _check_masters(self, masters: dict[str, TensorInfo]) -> None:
        """Hold each file's largest fragment against the stored weight, which must be its rounded copy.

        The files have no checksums in common, so nothing else shows one that comes from another run.
        """
        if self._model.zero_option("zenflow"):  # it updates the masters behind the weights' back
            return
        largest: dict[str, tuple[int, str, int]] = {}
        for name, master in masters.items():
            weight = self._rank.weights.get(name)
            if weight is not None and math.prod(weight.shape) != math.prod(master.shape):
                raise damaged(self._model.url, f"{name} has the shapes {weight.shape} and {master.shape}")
            if weight is not None and weight.shape == master.shape and can_round(master.dtype, weight.dtype):
                for index, piece in enumerate(master.pieces):
                    candidate = (piece.layout._numel, name, index)
                    largest[piece.file] = max(largest.get(piece.file, candidate), candidate)
        source = self._tag.source

        def fits(path: str) -> bool:
            _, name, index = largest[path]
            layout = masters[name].pieces[index].layout
            weight = take_sample(source, self._rank.weights[name], layout)
            return take_sample(source, masters[name], layout).rounds_to(weight)

        fitting = run_all(fits, largest, small_read_threads(source.store))
        if wrong := [path for path, fit in zip(largest, fitting, strict=True) if not fit]:
            raise DamagedError(
                f"in {self._tag.url}, the masters in {list_some(wrong, 3)} are not those of the weight "
                f"{largest[wrong[0]][1]}, so the files are mixed up or come from different saves. Restore "
                "them from a copy. To read the weights alone, move all *_optim_states.pt files away."
            )


def _fragment_sizes(mapping: object) -> list[tuple[str, int]]:
    """The parameters in one rank's partition, in order, and how many elements it has of each."""
    fragments = []
    for name, saved in as_named(mapping, "a group's mapping").items():
        address = as_dict(plain(saved), "a fragment's address")
        fragments.append(
            (count(address.get("start"), "'start'"), name, count(address.get("numel"), "'numel'"))
        )
    return [(name, numel) for _, name, numel in sorted(fragments)]


def _global_name(name: str, ep_rank: int, ep: int, totals: Counter[str]) -> str:
    """The optimizer numbers experts within each rank, and the model's files number them globally."""
    match = EXPERT.fullmatch(name)
    if match is None:
        return name
    layer, local, rest = match.groups()
    return f"{layer}{ep_rank * (totals[layer] // ep) + int(local)}{rest}"
