"""A model and its optimizer by parameter name, and how they are entered in a catalogue."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Catalogue, InlineValue, TensorInfo, UnreadableValue, Value
from shardfmt.format.names import check_name, escape, join_name
from shardfmt.format.optimizers import GROUPS, STATE
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.training_metadata import TrainingMetadata
from shardfmt.format.values import encode_value
from shardfmt.interop.reassembly.saved import as_named, as_number, encoded, plain
from shardfmt.interop.torch_save.allow_list import Refused
from shardfmt.interop.torch_save.flatten import Flattener, add_tree

MODEL, OPTIMIZER, SCHEDULER, PROGRESS = "model", "optimizer", "scheduler", "progress"
STEP = "step"


class NamedGroup(NamedTuple):
    """A parameter group of an optimizer."""

    position: int
    """Its place among the groups of the rank that saved it."""
    settings: dict[str, Any]
    names: list[str]


@dataclass
class NamedState:
    """Weights and optimizer state, keyed by the names that the module gives its parameters."""

    weights: dict[str, TensorInfo] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each trained parameter: its master and moments as `TensorInfo`, and plain values such as `step`."""
    groups: list[NamedGroup] = field(default_factory=list)

    def take_optimizer(self, stages: Iterable[NamedState]) -> None:
        """Add the state and groups of several ranks. Where several have a parameter, the first counts."""
        for stage in stages:
            self.groups += stage.groups
            for name, entry in stage.state.items():
                self.state.setdefault(name, entry)

    def add_to(self, catalogue: Catalogue) -> None:
        for parameter, tensor in self.weights.items():
            name = check_name(join_name(MODEL, parameter))
            catalogue.tensors[name] = tensor._replace(name=name)
        for alias, parameter in self.aliases.items():
            catalogue.aliases[check_name(join_name(MODEL, alias))] = join_name(MODEL, parameter)
        for parameter in self._in_order(self.state):
            for key, item in self.state[parameter].items():
                name = check_name(join_name(OPTIMIZER, STATE, parameter, key))
                if isinstance(item, TensorInfo):
                    catalogue.tensors[name] = item._replace(name=name)
                else:
                    catalogue.values[name] = as_value(item)
        if self.groups:
            settings = [group.settings for group in self.groups]
            catalogue.values[join_name(OPTIMIZER, GROUPS)] = as_value(self.per_group(settings))

    def per_group(self, values: Iterable[Any]) -> PerGroup:
        """One value for each of `groups`, keyed by parameter. Groups that several ranks have become one."""
        merged: dict[object, tuple[Any, list[str]]] = {}
        for group, value in zip(self.groups, values, strict=True):
            _, names = merged.setdefault((group.position, encoded(value)), (value, []))
            names += group.names
        keyed = []
        taken: set[str] = set()  # a tied parameter is in a group of each stage that uses it
        for value, names in merged.values():
            keyed.append((value, [escape(name) for name in self._in_order(names) if name not in taken]))
            taken.update(names)
        return PerGroup(keyed)

    def _in_order(self, names: Iterable[str]) -> list[str]:
        """The names once each, in the order of the model's weights."""
        wanted = dict.fromkeys(names)
        ordered = [name for name in self.weights if name in wanted]
        return ordered + [name for name in wanted if name not in self.weights]


def outline(entry: Mapping[str, Any]) -> tuple[dict[str, type], bytes | None]:
    """What all ranks' state of one parameter has in common: its keys, their types, and the step count."""
    return {key: type(item) for key, item in entry.items()}, encoded(entry.get(STEP))


def group_settings(source: Source, saved: object) -> dict[str, Any]:
    """The settings of a saved parameter group, without its list of parameters."""
    group = as_named(saved, "a parameter group")
    return {key: as_number(source, plain(item)) for key, item in group.items() if key != "params"}


def as_value(item: Any) -> Value:
    if isinstance(item, Refused):
        return UnreadableValue(item.reason)
    try:
        return InlineValue(encode_value(item, "it"))
    except UsageError as error:
        return UnreadableValue(str(error))


def refuse_optimizer(catalogue: Catalogue, reason: str) -> None:
    """Record that the optimizer is not read, so that loading one fails with the reason, and weights load."""
    catalogue.values[join_name(OPTIMIZER, GROUPS)] = UnreadableValue(reason)
    catalogue.left_behind["the optimizer"] = reason


def add_progress(catalogue: Catalogue, step: object, samples: object) -> None:
    if type(step) is int:
        progress = TrainingMetadata(samples if type(samples) is int else 0, last_train_step=step)
        catalogue.values[PROGRESS] = as_value(progress)


def add_settings(source: Source, name: str, settings: Mapping[Any, Any]) -> None:
    """Enter a trainer's settings as one dict, without the items that cannot be read, which are named."""
    kept = {}
    for key, item in settings.items():
        if isinstance(Flattener(source).value(plain(item)), UnreadableValue):
            source.catalogue.left_behind[f"{name}.{key}"] = "it is a function, or an object of another class"
        else:
            kept[key] = plain(item)
    source.catalogue.values[name] = Flattener(source).value(kept)


def add_other_keys(source: Source, items: Mapping[Any, Any], if_taken: str) -> None:
    """Enter keys under their own names. One whose name the reader has used goes below `if_taken`."""
    taken = {name.partition("/")[0] for name in source.catalogue.names()} | {MODEL, OPTIMIZER, if_taken}
    tree = {key: item for key, item in items.items() if key not in taken}
    if displaced := {key: item for key, item in items.items() if key in taken}:
        tree[if_taken] = displaced
    add_tree(source, plain(tree))
