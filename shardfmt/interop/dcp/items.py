"""A checkpoint as DCP would have flattened it: one dotted key for each tensor and each plain value.

Both ways back to DCP start here: the folder that `reshard` writes, and the `StorageReader`.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import InlineValue, PerRankValue, TensorInfo, UnreadableValue
from shardfmt.format.dtypes import DType
from shardfmt.format.names import join_name, split_name
from shardfmt.format.optimizers import EXTRA, GROUPS, STATE, below, optimizer_roots
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.training_metadata import TrainingMetadata
from shardfmt.format.values import RawTensor
from shardfmt.interop.single_file.state_dict import Groups, in_group_order
from shardfmt.interop.streamed import StreamedTensor
from shardfmt.interop.torch_save.flatten import NestedDict, Path, as_list, nest
from shardfmt.interop.torch_save.write import Opcodes, torch_file_chunks
from shardfmt.storage import Buffer

_PLAIN = (type(None), bool, int, float, str, bytes, DType, RawTensor)


class DcpItem(NamedTuple):
    """What DCP keeps under one key."""

    path: Path
    """Its place in the nested state."""
    content: Any
    """A `TensorInfo`, a `RawTensor` from within a value, or a value that DCP pickles whole."""

    @property
    def is_tensor(self) -> bool:
        return _is_tensor(self.content)


class DcpState:
    """The items of a checkpoint by DCP's keys. Optimizers take the form that `get_state_dict` gives."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._catalogue = source.catalogue
        self._optimizers: list[Groups] = []
        self.notices: list[str] = []
        self.items: dict[str, DcpItem] = {}
        for path, content in _flatten((), self._nested_state()):
            key = ".".join(map(str, path))
            if key in self.items:
                raise UsageError(f"two items would both have the DCP key {key}; rename one of them")
            self.items[key] = DcpItem(path, content)

    def pickled(self, value: Any, window_bytes: int) -> tuple[int, Iterator[Buffer]]:
        """The size and the bytes of `torch.save(value)`."""
        return torch_file_chunks(self._picklable(value, window_bytes))

    def _picklable(self, node: Any, window_bytes: int) -> Any:
        kind = type(node)
        if kind is TensorInfo:  # inside a tuple, which DCP does not take apart
            return StreamedTensor(
                node.dtype, node.shape, partial(self._source.stream, node, None, window_bytes)
            )
        if kind in _PLAIN:
            return node
        if kind in (list, tuple):
            return kind(self._picklable(item, window_bytes) for item in node)
        if isinstance(node, dict):
            return kind({key: self._picklable(item, window_bytes) for key, item in node.items()})
        return Opcodes(opcodes(node))  # such as a numpy array or a deque

    def _nested_state(self) -> Any:
        catalogue = self._catalogue
        values = dict(self._decoded_values())
        for optimizer in optimizer_roots(catalogue):
            self._restore_optimizer(below(optimizer, ""), values)
        leaves = {name: tensor for name in catalogue.names() if (tensor := catalogue.tensor(name))}
        leaves |= {name: self._plain(value) for name, value in values.items()}
        root = nest((tuple(split_name(name)), leaf) for name, leaf in leaves.items())
        if catalogue.metadata is not None:
            metadata = self._source.decode(InlineValue(catalogue.metadata), "metadata", torch_types=False)
            if root.setdefault("metadata", metadata) is not metadata:
                self.notices.append("the custom metadata is left behind: the state has the key metadata")
        sequences = {tuple(split_name(name)): kind for name, kind in catalogue.containers.items()}
        return _with_sequences(root, (), sequences)

    def _decoded_values(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._catalogue.values.items():
            if isinstance(value, UnreadableValue):
                self.notices.append(f"{name} is left behind: {value.reason}")
            elif isinstance(value, PerRankValue):
                self.notices.append(f"DCP has no per-rank values, so {name} is now a dict with keys rank_N")
                by_rank = {}
                for blob, rank in filter(None, value.items):
                    by_rank[f"rank_{rank}"] = self._source.decode(blob, name, torch_types=False)
                yield name, by_rank
            else:
                yield name, self._source.decode(value, name, torch_types=False)

    def _restore_optimizer(self, prefix: str, values: dict[str, Any]) -> None:
        """Give an optimizer its list of groups again, and a custom one its own further keys."""
        groups = values.get(prefix + GROUPS)
        if not isinstance(groups, PerGroup):
            return  # it came from another format, and is in torch's form still
        values[prefix + GROUPS] = [{**settings, "params": names} for settings, names in groups.groups]
        self._optimizers.append(groups.groups)
        extra = values.pop(prefix + EXTRA, {})
        for key, item in extra.get("state_dict", {}).items():
            values[prefix + join_name(key)] = item
        for key, item in extra.get(STATE, {}).items():
            values[prefix + join_name(STATE, key)] = item

    def _plain(self, value: Any) -> Any:
        """A value without our own classes. Settings that we key by parameter are lists again."""
        if type(value) is dict:
            return {key: self._plain(item) for key, item in value.items()}
        if type(value) is list:
            return [self._plain(item) for item in value]
        if type(value) is TrainingMetadata:  # or the folder could not be loaded without shardfmt
            return dataclasses.asdict(value)
        if type(value) is PerGroup:
            return in_group_order(value, self._optimizers)
        return value


def opcodes(value: object) -> bytes:
    """The pickle of `value` without the opcodes that begin and end a pickle, for use inside another."""
    return pickle.dumps(value, protocol=2)[2:-1]


def _with_sequences(node: Any, path: Path, kinds: Mapping[Any, str]) -> Any:
    """Turn the branches that were lists and tuples into those again."""
    if type(node) is not NestedDict:
        return node
    items = {key: _with_sequences(child, (*path, key), kinds) for key, child in node.items()}
    if kinds.get(path) not in ("list", "tuple"):
        return items
    listed = as_list({int(key): item for key, item in items.items()})
    if listed is None:
        return items
    return listed if kinds[path] == "list" else tuple(listed)


def _is_tensor(node: object) -> bool:
    return type(node) in (TensorInfo, RawTensor)


def _is_taken_apart(node: Any) -> bool:
    """DCP's rule: it enters every dict, and a list only if there is a tensor or a dict in it."""
    if type(node) is list:
        return any(_is_tensor(item) or _is_taken_apart(item) for item in node)
    return isinstance(node, Mapping)


def _flatten(path: Path, node: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from _flatten((*path, str(key)), child)
    elif _is_taken_apart(node):
        for index, child in enumerate(node):
            yield from _flatten((*path, index), child)
    else:
        yield path, node
