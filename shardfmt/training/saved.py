"""A checkpoint's names as one load sees them: renamed, filtered, and ticked off as they are used."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Catalogue, TensorInfo, Value
from shardfmt.format.patterns import Filter, matcher

Rename = Mapping[str, str] | Callable[[str], str]


def _renamer(rename: Rename) -> Callable[[str], str]:
    if callable(rename):
        return rename
    prefixes = sorted(rename, key=len, reverse=True)

    def renamed(name: str) -> str:
        # "layers.1" is not meant to catch "layers.10".
        for old in prefixes:
            rest = name[len(old) :]
            if name.startswith(old) and not (old[-1:].isalnum() and rest[:1].isalnum()):
                return rename[old] + rest
        return name

    return renamed


class Saved:
    def __init__(
        self, catalogue: Catalogue, only: Filter | None, exclude: Filter | None, rename: Rename | None
    ) -> None:
        self.catalogue = catalogue
        self._only = None if only is None else matcher(only)
        self._exclude = None if exclude is None else matcher(exclude)
        renamed = _renamer(rename) if rename else str
        self.stored: dict[str, str] = {}
        """From each name as the state has it to the name in the checkpoint."""
        for name in catalogue.names():
            if self.stored.setdefault(renamed(name), name) != name:
                raise UsageError(f"rename gives {self.stored[renamed(name)]} and {name} the same name")
        self.containers = {renamed(name): kind for name, kind in catalogue.containers.items()}
        self.renamed_away = set(self.stored.values()).difference(self.stored) if rename else set()
        self.omitted = set(map(renamed, catalogue.omitted))
        self.used: set[str] = set()
        if self._only and not any(map(self._only, self.stored)):
            raise UsageError(f"only={only!r} matches no name in the checkpoint")

    def wanted(self, name: str) -> bool:
        return bool(not self._only or self._only(name)) and not (self._exclude and self._exclude(name))

    def tensor(self, name: str) -> TensorInfo | None:
        return self.catalogue.tensor(self.stored[name]) if name in self.stored else None

    def value(self, name: str) -> Value | None:
        return self.catalogue.values.get(self.stored[name]) if name in self.stored else None

    def identity(self, name: str) -> str:
        """What `used` holds for `name`. All names of a tied tensor have the same."""
        return self.catalogue.aliases.get(self.stored[name], self.stored[name])

    def use(self, name: str) -> None:
        self.used.add(self.identity(name))

    @cached_property
    def _children(self) -> dict[str, dict[str, None]]:
        children: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for name in self.stored:
            while "/" in name:
                name, _, part = name.rpartition("/")
                children[name][part] = None
        return dict(children)

    def children(self, name: str) -> list[str]:
        """The escaped keys directly below `name`."""
        return list(self._children.get(name, ()))

    def leaves(self, name: str) -> Iterator[str]:
        """`name` if it is a tensor or value, or else all of those below it."""
        if name in self.stored:
            yield name
        for part in self.children(name):
            yield from self.leaves(f"{name}/{part}")

    def mask(self, identities: set[str]) -> str:
        """A set of names, in a form that stays small for thousands of ranks."""
        return "".join(["1" if name in identities else "0" for name in self.stored.values()]) or "0"

    def unmask(self, mask: str) -> set[str]:
        return {name for name, bit in zip(self.stored.values(), mask, strict=False) if bit == "1"}
