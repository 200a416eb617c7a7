"""Joins the states that several ranks have saved into the one state that they stand for."""

from collections.abc import Callable, Mapping
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.engine.write.assign_values import RANK_AXIS
from shardfmt.errors import UnsupportedError
from shardfmt.format.catalogue import (
    Blob,
    InlineValue,
    PerRankValue,
    Placement,
    TensorInfo,
    UnreadableValue,
    Value,
)
from shardfmt.format.names import join_name
from shardfmt.format.strict_json import dumps
from shardfmt.interop.rank_files.shards import RankShard, is_shard, locate_shards
from shardfmt.interop.torch_save.flatten import Flattener, Path, add_tree, named_children, tensor_info
from shardfmt.interop.torch_save.tensors import FileTensor
from shardfmt.layout import Layout
from shardfmt.layout.cover import cover_fault

_MAX_PER_RANK_BYTES = 1 << 20  # of a tensor that is kept inside a per-rank value, as a generator's state is
_COMPARED_BYTES = 1 << 20  # at a time
_FLAT_PARAMETER = "flat_param"

ByRank = dict[int, Any]


def holds(node: Any, wanted: Callable[[Any], bool]) -> bool:
    """Whether the predicate `wanted` is true of `node`, or of anything in it that can have a name."""
    return wanted(node) or any(holds(child, wanted) for child in (named_children(node) or {}).values())


def same_tensor(source: Source, first: FileTensor, second: FileTensor) -> bool:
    """Whether two stored tensors are equal bit for bit. Their CRCs spare reading them, where they match."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.fingerprint and (first.fingerprint, first.strides) == (second.fingerprint, second.strides):
        return True
    streams = [source.stream(tensor_info("a shard", each), None, _COMPARED_BYTES) for each in (first, second)]
    return all(bytes(one) == bytes(other) for one, other in zip(*streams, strict=True))


def per_rank_value(source: Source, nodes: ByRank, files: Mapping[int, str]) -> Value:
    """One value for each rank. `files` has the file of every rank, also of those that have no node."""
    items: list[tuple[Blob, int] | None] = [None] * (max(files) + 1)
    flattener = Flattener(source)
    for rank, node in nodes.items():
        value = flattener.value(node)
        if not isinstance(value, InlineValue):
            return value
        items[rank] = (Blob(files[rank], data=dumps(value.tree)), rank)
    return PerRankValue(((RANK_AXIS, len(items)),), items)


class RankMerger:
    """Joins ranks' trees. Shards become whole tensors, copies are kept once, and the rest stays per rank.

    Nothing is taken from one rank for all unless the pickles say that it is replicated, or it is equal.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._files: Mapping[int, str] = {}
        self._placements: dict[tuple[RankShard, ...], Placement] = {}
        self.incomplete: list[str] = []
        """The tensors of which some part is in none of the files."""

    def merge(self, trees: ByRank, files: Mapping[int, str]) -> Any:
        """One tree for `add`, from what each rank has saved in its file."""
        self._files = files
        return self._merge((), trees)

    def merge_states(self, states: ByRank, files: Mapping[int, str]) -> dict[Any, Any]:
        """Like `merge`, for dicts whose keys become top-level names whatever they hold."""
        self._files = files
        merged: dict[Any, Any] = self._merge_children((), dict, states)
        return merged

    def add(self, tree: Mapping[Any, Any]) -> None:
        """Enter a merged tree in the catalogue. Names whose shards are the same bytes become aliases."""
        add_tree(self._source, tree)
        catalogue = self._source.catalogue
        joined = {placement for shards, placement in self._placements.items() if shards}
        first_names: dict[Placement, str] = {}
        for name, tensor in list(catalogue.tensors.items()):
            if tensor.placement in joined and first_names.setdefault(tensor.placement, name) != name:
                catalogue.aliases[name] = first_names[tensor.placement]
                del catalogue.tensors[name]

    def _merge(self, path: Path, nodes: ByRank) -> Any:
        listed = list(nodes.values())
        if all(map(is_shard, listed)):
            try:
                return self._join(path, nodes)
            except UnsupportedError as error:
                return UnreadableValue(str(error))
        if all(isinstance(node, FileTensor) for node in listed):
            return self._merge_plain_tensors(nodes)
        children = {rank: named_children(node) for rank, node in nodes.items()}
        alike = len(set(map(type, listed))) == 1 and None not in children.values()
        if alike and any(holds(node, _is_tensor_or_shard) for node in listed):
            return self._merge_children(path, type(listed[0]), children)
        flattener = Flattener(self._source)
        values = [flattener.value(node) for node in listed]
        if all(value == values[0] for value in values):
            return listed[0]
        return per_rank_value(self._source, nodes, self._files)

    def _merge_children(self, path: Path, kind: type, children: ByRank) -> Any:
        """A key may be on some ranks only, as on the stages of a pipeline."""
        by_key: dict[Any, ByRank] = {}
        for rank, items in children.items():
            for key, child in items.items():
                by_key.setdefault(key, {})[rank] = child
        merged = {key: self._merge((*path, key), nodes) for key, nodes in by_key.items()}
        return kind(merged.values()) if kind in (list, tuple) else merged

    def _merge_plain_tensors(self, nodes: ByRank) -> Any:
        first, *others = nodes.values()
        if all(same_tensor(self._source, first, other) for other in others):
            return first
        if all(tensor_info("", node).nbytes <= _MAX_PER_RANK_BYTES for node in nodes.values()):
            return per_rank_value(self._source, nodes, self._files)
        return UnreadableValue("it differs between ranks, and nothing says where each rank's part belongs")

    def _join(self, path: Path, nodes: ByRank) -> TensorInfo | UnreadableValue:
        if path and str(path[-1]).endswith(_FLAT_PARAMETER):
            raise UnsupportedError(
                "it is a flat parameter of FSDP's LOCAL_STATE_DICT, which records no names or shapes; load "
                "it with FSDP and save a SHARDED_STATE_DICT"
            )
        dtype, shape, shards = locate_shards(nodes)
        distinct: dict[Layout, RankShard] = {}
        for shard in shards or ():
            kept = distinct.setdefault(shard.layout, shard)
            if shard.stored.dtype is not dtype:
                raise UnsupportedError("its shards have another dtype than it has")
            if kept is not shard and not same_tensor(self._source, kept.stored, shard.stored):
                raise UnsupportedError(
                    f"ranks {kept.rank} and {shard.rank} hold different values for one part"
                )
        if shards is None or (0 not in shape and cover_fault(shape, list(distinct))):
            self.incomplete.append(join_name(*path))
            return UnreadableValue("it is a shard of a tensor whose other shards lie in other ranks' files")
        key = tuple(distinct.values())
        if key not in self._placements:
            self._placements[key] = Placement(shard.stored.piece(shard.layout, shard.rank) for shard in key)
        return TensorInfo("", dtype, shape, self._placements[key])


def _is_tensor_or_shard(node: object) -> bool:
    return isinstance(node, FileTensor) or is_shard(node)
