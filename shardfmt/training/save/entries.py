"""The named tensors, values and notes that one rank has to save."""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from shardfmt import torch_compat
from shardfmt.engine.write.local_plan import INLINE_BYTES, ValueKind, ValueSpec
from shardfmt.errors import UsageError, warn
from shardfmt.format import param_groups
from shardfmt.format.catalogue import ContainerKind
from shardfmt.format.names import branches, check_name, is_under
from shardfmt.format.state_notes import NO_NOTE, Note, metadata_note
from shardfmt.format.strict_json import Json, dumps
from shardfmt.format.values import encode_value
from shardfmt.training.state.composite import CompositeNode
from shardfmt.training.state.keys import child_name, plain_key
from shardfmt.training.state.local_shard import LocalShard, check_empty, same_elements
from shardfmt.training.state.subclasses import DESCRIPTION
from shardfmt.training.state.tensor_forms import dicts_within, form_of, tensors_within


@dataclass(slots=True)
class ValueEntry:
    spec: ValueSpec
    tree: Json
    """The encoded value, or the bytes of an attached file."""


class Entries:
    """A flat list of what a state holds. Values are encoded at once, and tensors are not copied."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.tensors: list[LocalShard] = []
        self.values: list[ValueEntry] = []
        self.aliases: list[tuple[str, str]] = []
        self.containers: list[tuple[str, ContainerKind]] = []
        self.omitted: list[str] = []
        self.notes: dict[str, Note] = {}
        self.by_shard: dict[str, LocalShard] = {}
        """The composite tensors of which each shard must be stored by itself."""
        self._at_address: dict[int, int | list[int]] = {}
        self._finds_ties = True

    def __len__(self) -> int:
        return len(self.names) + len(self.values) + len(self.aliases)

    @contextmanager
    def droppable(self) -> Iterator[None]:
        """Tensors added in this block may be dropped later, so nothing else is stored as their alias."""
        before, self._finds_ties = self._finds_ties, False
        yield
        self._finds_ties = before

    def add_tensor(self, name: str, shard: LocalShard) -> None:
        check_name(name)
        if shard.tied_to is not None:
            self.aliases.append((name, check_name(shard.tied_to)))
            name = shard.tied_to
        address = shard.tensor.data_ptr()
        if not address:  # an empty shard shows nothing about what its tensor is tied to
            check_empty(name, shard)
        elif self._finds_ties and (first := self._same_tensor(address, shard)) is not None:
            if name != first:
                self.aliases.append((name, first))
            return
        self.names.append(name)
        self.tensors.append(shard)

    def _same_tensor(self, address: int, shard: LocalShard) -> str | None:
        """The name of an earlier tensor with these very elements. If there is none, this one is noted."""
        new = len(self.tensors)
        earlier = self._at_address.setdefault(address, new)  # a list only where several share an address
        if earlier == new:
            return None
        indexes = [earlier] if isinstance(earlier, int) else earlier
        for index in indexes:
            if same_elements(self.tensors[index], shard):
                return self.names[index]
        self._at_address[address] = [*indexes, new]
        return None

    def add_composite(self, name: str, node: CompositeNode) -> None:
        if node.by_shard:
            self.by_shard[name] = LocalShard(torch.empty(0), node.outer.layout, node.outer.dtype)
            if node.outer.followers is not None:
                node.outer.followers.append(self.by_shard[name])
        self.add_value(f"{name}/{DESCRIPTION}", node.description)
        for attribute, part in node.parts.items():
            if isinstance(part, CompositeNode):
                self.add_composite(child_name(name, attribute), part)
            else:
                part.buffer, part.stepped = node.outer.buffer, node.outer.stepped
                self.add_tensor(child_name(name, attribute), part)

    def add_value(
        self,
        name: str,
        value: Any,
        kind: ValueKind | None = None,
        over: tuple[str, ...] | None = None,
        usual_device: str = "cpu",
    ) -> ValueEntry:
        classes: set[str] = set()
        tree = encode_value(value, check_name(name), classes)
        text = dumps(tree)
        if classes:
            self.note(name, Note(types=sorted(classes)))
        if b'"$ordered_dict"' in text:
            for where, inner in dicts_within(value, name):
                self.note_metadata(where, torch_compat.dict_metadata(inner))
        if b'"$tensor"' in text:
            for where, tensor in tensors_within(value, name):
                self.note(where, form_of(tensor, usual_device))
        self.values.append(ValueEntry(ValueSpec(name, kind or value_kind(tree, text), over), tree))
        return self.values[-1]

    def add_container(self, name: str, container: Any) -> None:
        """Record the kind of a container that has entries below it, unless it is a dict with string keys."""
        if isinstance(container, list | tuple | deque):
            self.containers.append((name, "tuple" if isinstance(container, tuple) else "list"))
        elif isinstance(container, Mapping):
            kinds = {type(plain_key(key)) for key in container}
            if kinds == {int}:
                self.containers.append((name, "int_keys"))
            elif kinds != {str}:
                self.note_keys(name, container)

    def note_keys(self, name: str, keys: Any) -> None:
        self.note(name, Note(keys=[encode_value(key, name) for key in keys]))

    def note_metadata(self, name: str, metadata: dict[str, Any]) -> None:
        try:
            self.note(name, metadata_note(metadata, name))
        except UsageError as error:
            warn(f"{error}. It is left out, and a load passes on that of the live state")

    def note(self, name: str, note: Note) -> None:
        """Add to what is noted of a name."""
        if note is NO_NOTE or note == NO_NOTE:
            return
        if name in self.notes:
            note = msgspec.convert(msgspec.to_builtins(self.notes[name]) | msgspec.to_builtins(note), Note)
        self.notes[name] = note

    def leaves(self) -> set[str]:
        values = [entry.spec.name for entry in self.values if entry.spec.kind != "attachment"]
        return {*self.names, *values, *(alias for alias, _ in self.aliases)}

    def branches(self) -> set[str]:
        return branches(self.leaves())

    def drop(self, roots: Container[str]) -> None:
        """Leave these names, and all below them, for another rank to save."""
        self.rename(lambda name: None if is_under(name, roots) else name)
        self.notes = {name: note for name, note in self.notes.items() if not is_under(name, roots)}

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Give entries other names. Those for which the function returns None are dropped."""
        tensors = [(new_name(name), shard) for name, shard in zip(self.names, self.tensors, strict=True)]
        self.names = [name for name, _ in tensors if name is not None]
        self.tensors = [shard for name, shard in tensors if name is not None]
        values = []
        for entry in self.values:
            name = entry.spec.name if entry.spec.kind == "attachment" else new_name(entry.spec.name)
            if name is not None:
                entry.spec = entry.spec._replace(name=name)
                values.append(entry)
        self.values = values
        aliases = [(new_name(alias), new_name(target) or target) for alias, target in self.aliases]
        self.aliases = [(alias, target) for alias, target in aliases if alias is not None]
        containers = [(new_name(name), kind) for name, kind in self.containers]
        self.containers = [(name, kind) for name, kind in containers if name is not None]


def value_kind(tree: Json, text: bytes) -> ValueKind:
    """How a value that is the same on all ranks is stored, given its encoded form and the text of that."""
    if param_groups.TAG.encode() in text:
        return "merged"
    if len(text) > INLINE_BYTES:
        return "large"
    return "empty" if tree in ({}, {"$ordered_dict": []}, {"$counter": []}) else "inline"
