"""Between a nested state, as torch and DCP save it, and the flat names of a catalogue."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from shardfmt.engine.source import Request, Source
from shardfmt.errors import DamagedError, UsageError
from shardfmt.format.catalogue import InlineValue, Placement, TensorInfo, UnreadableValue, Value
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.format.names import check_name, join_name
from shardfmt.format.optimizers import GROUPS, STATE
from shardfmt.format.strict_json import blame, brief
from shardfmt.format.values import RawTensor, encode_value
from shardfmt.interop.pickles import COLLECTIONS, MAPPINGS, Refused
from shardfmt.interop.torch_file import StoredTensor
from shardfmt.layout.layout import whole_layout

Path = tuple[str | int, ...]

_MAX_GAP = 1 << 16  # items that a list may lack, each of which becomes None


class Branch(dict[str | int, Any]):
    """A container that `nest` made, as opposed to a leaf that happens to be a dict."""


def nest(leaves: Iterable[tuple[Path, Any]]) -> Branch:
    """Dicts within dicts, with each leaf at its path."""
    root = Branch()
    for path, leaf in leaves:
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, Branch())
            if type(node) is not Branch:
                break
        if type(node) is not Branch or path[-1] in node:
            raise DamagedError(f"{brief(join_name(*path))} has the same place as another item")
        node[path[-1]] = leaf
    return root


def as_list(items: Mapping[Any, Any]) -> list[Any] | None:
    """The items by their positions, if that is what their keys are."""
    if not all(type(key) is int and 0 <= key < len(items) + _MAX_GAP for key in items):
        return None
    return [items.get(index) for index in range(max(items, default=-1) + 1)]


def add_tree(source: Source, tree: Mapping[Any, Any]) -> None:
    """Enter a state in the source's catalogue. Its tensors are each a `StoredTensor` or a `TensorInfo`."""
    flattener = Flattener(source)
    with blame(source.store.url()):
        for key, node in tree.items():
            flattener.add((key,), node)


def _is_tensor(node: object) -> bool:
    return type(node) in (StoredTensor, TensorInfo)


def _children(node: Any) -> Mapping[Any, Any] | None:
    """The items of a container whose keys can be parts of names."""
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    if type(node) in MAPPINGS and {*map(type, node)} in (set(), {str}, {int}):
        return dict(node)
    return None


def holds_tensor(node: Any) -> bool:
    return _is_tensor(node) or any(map(holds_tensor, (_children(node) or {}).values()))


def _is_optimizer(node: Any) -> bool:
    return type(node) in MAPPINGS and type(node.get(GROUPS)) is list


class Flattener:
    def __init__(self, source: Source) -> None:
        self._source, self._catalogue = source, source.catalogue
        self._names: set[str] = set()
        self._owners: dict[StoredTensor, str] = {}
        self._room = MAX_BLOB_BYTES  # for all tensors inside values, which are read at once

    def add(self, path: Path, node: Any, levels: int = 0) -> None:
        """`levels` says how deep to go even where there is no tensor."""
        name, children = self._claim(join_name(*path)), _children(node)
        if _is_tensor(node):
            self.add_tensor(name, node)
        elif children is None or not (levels or _is_optimizer(node) or holds_tensor(node)):
            self._catalogue.values[name] = self._value(node)
        elif _is_optimizer(node):
            self._add_optimizer(path, children)
        else:
            if type(node) in (list, tuple):
                self._catalogue.containers[name] = "list" if type(node) is list else "tuple"
            elif any(type(key) is int for key in children):
                self._catalogue.containers[name] = "int_keys"
            for key, child in children.items():
                self.add((*path, key), child, max(levels - 1, 0))

    def _add_optimizer(self, path: Path, children: Mapping[Any, Any]) -> None:
        """Its names are the same before its first step, and when a learning rate is a tensor."""
        for key, child in children.items():
            if key == GROUPS:
                self._catalogue.values[self._claim(join_name(*path, key))] = self._value(child)
            else:
                self.add((*path, key), child, levels=2 if key == STATE else 0)

    def _claim(self, name: str) -> str:
        if name in self._names:
            raise DamagedError(f"two items would both be named {brief(name)}")
        self._names.add(check_name(name))
        return name

    def add_tensor(self, name: str, node: StoredTensor | TensorInfo) -> None:
        if isinstance(node, StoredTensor) and all(node.shape) and self._owners.setdefault(node, name) != name:
            self._catalogue.aliases[name] = self._owners[node]
        else:
            self._catalogue.tensors[name] = _info(name, node)

    def _value(self, node: Any) -> Value:
        try:
            return InlineValue(encode_value(self._embedded(node), "it"))
        except UsageError as error:
            return UnreadableValue(str(error))

    def _embedded(self, node: Any) -> Any:
        """A value with its tensors read into it."""
        kind = type(node)
        if isinstance(node, Refused):
            raise UsageError(node.reason)
        if _is_tensor(node):
            return self._read(_info("a value", node))
        if kind in MAPPINGS:
            return kind({self._embedded(key): self._embedded(item) for key, item in node.items()})
        if kind in COLLECTIONS:
            items = map(self._embedded, node)
            return deque(items, node.maxlen) if kind is deque else kind(items)
        return node

    def _read(self, tensor: TensorInfo) -> RawTensor:
        if tensor.nbytes > self._room:
            raise UsageError(f"tensors that can have no name of their own exceed {MAX_BLOB_BYTES} bytes")
        self._room -= tensor.nbytes
        data = bytearray(tensor.nbytes)
        self._source.read([Request(tensor, whole_layout(tensor.shape), memoryview(data))])
        return RawTensor(tensor.dtype, tensor.shape, bytes(data))


def _info(name: str, node: StoredTensor | TensorInfo) -> TensorInfo:
    if isinstance(node, TensorInfo):
        return node._replace(name=name)
    pieces = [] if 0 in node.shape else [node.piece(whole_layout(node.shape))]
    return TensorInfo(name, node.dtype, node.shape, Placement(pieces))
