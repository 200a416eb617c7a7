"""Dicts and lists that come back with the keys that they were saved with, which may differ between ranks."""

from collections import deque
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from shardfmt.training.load.new_objects import SavedObjects
from shardfmt.training.load.plan import Build
from shardfmt.training.state.keys import key_part
from shardfmt.training.state.live_types import TypeRestorer, mapping_like


class OtherRanks(NamedTuple):
    """What this rank has learnt of the other ranks' states."""

    taken: set[str]
    """The stored names that some rank has a place for."""
    object_names: Container[str]
    """Where some rank has a module, an optimizer or another object."""
    same_keys: Container[str]
    """The dicts that have the same keys on all ranks now, although they were saved with different ones."""


@dataclass
class OpenQuestions:
    """What one rank's plan leaves open until it has heard from the others, and what they need to hear."""

    adoptions: list[Callable[[OtherRanks], None]] = field(default_factory=list)
    """Each takes saved items that the live state has no place for yet, if they belong on this rank."""
    object_names: list[str] = field(default_factory=list)
    """Where this rank has a module, an optimizer or another object, for the ranks that have None."""
    live_keys: dict[str, str] = field(default_factory=dict)
    """For each dict that ranks saved with different keys, a hash of the keys that it has now."""
    stray_parameters: dict[str, list[str]] = field(default_factory=dict)
    """For each optimizer, the saved parameters without state that it lacks. They may be another stage's."""


class ChangingContainer:
    """Collects the items of one live dict or list, and of the saved one that takes its place."""

    def __init__(self, objects: SavedObjects, name: str, live: Any) -> None:
        self._objects, self._saved, self._name, self._live = objects, objects.saved, name, live
        self._is_mapping = isinstance(live, Mapping)
        self._live_parts = {key_part(key): key for key in (live if self._is_mapping else range(len(live)))}
        self._saved_keys = objects.keys(name)
        self._builds: dict[str, Build | None] = {}  # by part; None keeps the live item
        self._keys = dict(self._live_parts)
        self._keys_by_rank = objects.keys_by_rank(name)
        self._foreign = objects.other_ranks_parts(name)
        if not self._is_mapping and not all(part.isdecimal() for part in self._saved_keys):
            objects.plan.problem(name, "the state has a list here, but the checkpoint has a dict")
            self._saved.use_all(name)
            self._saved_keys = {}
        if type(live) is deque and live.maxlen is not None and len(self._saved_keys) > live.maxlen:
            objects.plan.problem(
                name, f"saved with {len(self._saved_keys)} items, but its maxlen is {live.maxlen}"
            )

    @property
    def varies_by_rank(self) -> bool:
        return len(self._keys_by_rank) > 1

    @property
    def live_keys_hash(self) -> str:
        return xxh3_64_hexdigest("/".join(sorted(self._live_parts)).encode())

    @property
    def has_more(self) -> bool:
        """Whether the checkpoint has keys that the live container lacks."""
        return not self._saved_keys.keys() <= self._live_parts.keys()

    def may_lose_keys(self, is_top: bool) -> bool:
        """With `allow_missing`, an object's new fields stay. Only a dict that has traded keys loses any."""
        if not self._is_mapping or not self._objects.plan.options.allow_missing:
            return True
        return not is_top and self.has_more

    def keep(self, key: Any, build: Build | None) -> None:
        self._builds[key_part(key)] = build

    def adopt(self, others: OtherRanks, read: Callable[[str], Build | None]) -> None:
        """Add the saved items that belong on this rank."""
        # Keys that all ranks start with say nothing about a rank, so each gets back just what it saved.
        as_saved = self._foreign is not None and self._name in others.same_keys
        for part in list(self._builds) if as_saved else ():
            if part in (self._foreign or ()):
                del self._builds[part]
                self._objects.plan.findings.dropped.append(f"{self._name}/{part}")

        keys = list(self._saved_keys.values())
        if self._is_mapping:
            keys = TypeRestorer(text_keys=True).keys(self._name, keys, self._live)
        for part, key in zip(self._saved_keys, keys, strict=True):
            name = f"{self._name}/{part}"
            if part in self._live_parts or name in self._saved.not_offered:
                continue
            if self._belongs_here(part, others, as_saved) and (build := read(name)) is not None:
                self._builds[part], self._keys[part] = build, key if self._is_mapping else int(part)

    def _belongs_here(self, part: str, others: OtherRanks, as_saved: bool) -> bool:
        if part in (self._foreign or ()):
            return False
        if as_saved or (self._keys_by_rank and all(part in keys for keys in self._keys_by_rank)):
            return True
        return not others.taken.issuperset(self._saved.stored_leaves(f"{self._name}/{part}"))

    def build(self) -> Any:
        parts = list(self._builds)
        if self._keys_by_rank:  # then the order of the keys was noted
            parts = [part for part in self._saved_keys if part in self._builds]
            parts += [part for part in self._builds if part not in self._saved_keys]
        items = {}
        for part in parts:
            key, build = self._keys[part], self._builds[part]
            items[key] = self._live[key] if build is None else build()
        if not self._is_mapping:
            listed = [items[index] for index in sorted(items)]
            return deque(listed, self._live.maxlen) if type(self._live) is deque else type(self._live)(listed)
        if not self._live and self._saved.containers.get(self._name) in ("list", "tuple"):
            return self._objects.container(self._name, items)
        return mapping_like(self._live, items)
