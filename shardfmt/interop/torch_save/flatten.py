"""Between a nested state, as torch and DCP save it, and the flat names of a catalogue."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from shardfmt import torch_compat
from shardfmt.engine.read.source import Request, Source
from shardfmt.errors import DamagedError, UsageError
from shardfmt.format.catalogue import InlineValue, PerRankValue, Placement, TensorInfo, UnreadableValue, Value
from shardfmt.format.limits import MAX_BLOB_BYTES, MAX_NAME_KEYS
from shardfmt.format.names import check_name, join_name
from shardfmt.format.optimizers import GROUPS, STATE
from shardfmt.format.state_notes import NoteWriter, merge_notes, metadata_note
from shardfmt.format.strict_json import reading_file, short_repr
from shardfmt.format.values import RawTensor, encode_value
from shardfmt.interop.torch_save.allow_list import Record, Refused
from shardfmt.interop.torch_save.tensors import FileTensor
from shardfmt.interop.torch_save.unpickler import COLLECTIONS, MAPPINGS
from shardfmt.layout.layout import whole_layout

Path = tuple[str | int, ...]

_MAX_GAP = 1 << 16  # items that a list may lack, each of which becomes None
_MAX_SPLIT_ITEMS = 1 << 12  # of a container that is named item by item only because one cannot be read
_VALUES = (InlineValue, PerRankValue, UnreadableValue)


class NestedDict(dict[str | int, Any]):
    """A container that `nest` made, as opposed to a leaf that happens to be a dict."""


def nest(leaves: Iterable[tuple[Path, Any]]) -> NestedDict:
    """Dicts within dicts, with each leaf at its path."""
    root = NestedDict()
    for path, leaf in leaves:
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, NestedDict())
            if type(node) is not NestedDict:
                break
        if type(node) is not NestedDict or path[-1] in node:
            raise DamagedError(f"{short_repr(join_name(*path))} has the same place as another item")
        node[path[-1]] = leaf
    return root


def as_list(items: Mapping[Any, Any]) -> list[Any] | None:
    """The items by their positions, if that is what their keys are."""
    if not all(type(key) is int and 0 <= key < len(items) + _MAX_GAP for key in items):
        return None
    return [items.get(index) for index in range(max(items, default=-1) + 1)]


def add_tree(source: Source, tree: Mapping[Any, Any]) -> None:
    """Enter a state in the source's catalogue.

    Its tensors are each a `FileTensor` or a `TensorInfo`. It may also hold values in the catalogue's own
    form.
    """
    flattener = Flattener(source)
    with reading_file(source.store.url()):
        for key, node in tree.items():
            flattener.add((key,), node)
    if notes := flattener.notes.texts():
        source.catalogue.extensions = merge_notes([(notes, [0])], size=1) | source.catalogue.extensions


def _is_tensor(node: object) -> bool:
    return type(node) in (FileTensor, TensorInfo)


def named_children(node: Any) -> dict[Any, Any] | None:
    """The items of a container whose keys can be parts of names, or else None."""
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    if type(node) not in MAPPINGS:
        return None
    children = {}
    for key, child in node.items():
        if isinstance(key, Refused):  # such as an enum. The item goes with its key, and the others stay
            children[key.name] = key
        else:
            children[key] = child
    if {*map(type, children)} in (set(), {str}, {int}):
        return children
    return None


def holds_tensor(node: Any) -> bool:
    """Whether `node` is a tensor, or has one somewhere that can have a name."""
    return _is_tensor(node) or any(map(holds_tensor, (named_children(node) or {}).values()))


def _is_optimizer(node: Any) -> bool:
    return type(node) in MAPPINGS and type(node.get(GROUPS)) is list


def _needs_own_name(node: Any) -> bool:
    """Whether `node` is, or holds, something that cannot lie inside a value."""
    if _is_tensor(node) or type(node) in _VALUES:
        return True
    if _is_optimizer(node) and STATE in node:
        return True
    return any(map(_needs_own_name, (named_children(node) or {}).values()))


class Flattener:
    """Enters nested states in a source's catalogue, and sees to it that no name is given twice.

    A tensor gets a name of its own, and so do the containers on the way to it. All else is kept in values as
    large as possible, which are divided only where one part cannot be read.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._catalogue = source.catalogue
        self.notes = NoteWriter()
        self._names: set[str] = set()
        self._first_names: dict[FileTensor, str] = {}
        self._bytes_left = MAX_BLOB_BYTES  # for all tensors inside values, which are read at once

    def add(self, path: Path, node: Any, levels: int = 0) -> None:
        """Enter `node` at `path`. `levels` says how deep to go even where there is no tensor."""
        try:
            name = self._claim(join_name(*path))
        except UsageError as error:  # a key that cannot be part of a name
            self._catalogue.left_behind[short_repr(join_name(*path))] = str(error)
            return
        children = named_children(node)
        with suppress(UsageError):  # a note is no value of the checkpoint
            self.notes.add(name, metadata_note(torch_compat.dict_metadata(node), name))
        if _is_tensor(node):
            self.add_tensor(name, node)
        elif children is None:
            self._catalogue.values[name] = self.value(node)
        elif _is_optimizer(node):
            self._add_optimizer(path, children)
        elif levels or _needs_own_name(node):
            self._add_children(path, type(node), children, max(levels - 1, 0))
        else:
            value = self.value(node)
            can_split = len(children) <= _MAX_SPLIT_ITEMS and len(path) < MAX_NAME_KEYS // 2
            if isinstance(value, UnreadableValue) and can_split:
                self._add_children(path, type(node), children, 0)
            else:
                self._catalogue.values[name] = value

    def _add_children(self, path: Path, kind: type, children: Mapping[Any, Any], levels: int) -> None:
        name = join_name(*path)
        if kind is list:
            self._catalogue.containers[name] = "list"
        elif kind is tuple:
            self._catalogue.containers[name] = "tuple"
        elif any(type(key) is int for key in children):
            self._catalogue.containers[name] = "int_keys"
        for key, child in children.items():
            self.add((*path, key), child, levels)

    def _add_optimizer(self, path: Path, children: Mapping[Any, Any]) -> None:
        """Its names are the same before its first step, and when a learning rate is a tensor."""
        for key, child in children.items():
            if key == GROUPS:
                self._catalogue.values[self._claim(join_name(*path, key))] = self.value(child)
            else:
                self.add((*path, key), child, levels=2 if key == STATE else 0)

    def _claim(self, name: str) -> str:
        if name in self._names:
            raise DamagedError(f"two items would both be named {short_repr(name)}")
        self._names.add(check_name(name))
        return name

    def add_tensor(self, name: str, node: FileTensor | TensorInfo) -> None:
        """Enter a tensor, or an alias if the same bytes were already entered under another name."""
        if isinstance(node, FileTensor) and 0 not in node.shape:
            first_name = self._first_names.setdefault(node, name)
            if first_name != name:
                self._catalogue.aliases[name] = first_name
                return
        self._catalogue.tensors[name] = tensor_info(name, node)

    def value(self, node: Any) -> Value:
        """`node` as one value, with any tensors in it read at once."""
        if isinstance(node, _VALUES):
            return node
        try:
            return InlineValue(encode_value(self._embedded(node), "it"))
        except UsageError as error:
            return UnreadableValue(str(error))

    def _embedded(self, node: Any) -> Any:
        """A value with its tensors read into it."""
        kind = type(node)
        if isinstance(node, Refused | UnreadableValue):
            raise UsageError(node.reason)
        if kind is Record:
            raise UsageError(Refused(node.name).reason)
        if _is_tensor(node):
            return self._read(tensor_info("a value", node))
        if kind in MAPPINGS:
            return kind({self._embedded(key): self._embedded(item) for key, item in node.items()})
        if kind is deque:
            return deque(map(self._embedded, node), node.maxlen)
        if kind in COLLECTIONS:
            return kind(map(self._embedded, node))
        return node

    def _read(self, tensor: TensorInfo) -> RawTensor:
        if tensor.nbytes > self._bytes_left:
            raise UsageError(f"tensors that can have no name of their own exceed {MAX_BLOB_BYTES} bytes")
        self._bytes_left -= tensor.nbytes
        data = bytearray(tensor.nbytes)
        self._source.read([Request(tensor, whole_layout(tensor.shape), memoryview(data))])
        return RawTensor(tensor.dtype, tensor.shape, bytes(data))


def tensor_info(name: str, node: FileTensor | TensorInfo) -> TensorInfo:
    """A tensor of a nested state, as a catalogue lists it under `name`."""
    if isinstance(node, TensorInfo):
        return node._replace(name=name)
    pieces = [] if 0 in node.shape else [node.piece(whole_layout(node.shape))]
    return TensorInfo(name, node.dtype, node.shape, Placement(pieces))
