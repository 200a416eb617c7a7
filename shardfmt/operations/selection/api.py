"""The options `only`, `exclude`, `rename`, `masters`, `tokenizer` and `attachments` of the commands."""

import dataclasses
import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import Catalogue
from shardfmt.format.names import ancestors, branches
from shardfmt.format.patterns import Filter, matcher
from shardfmt.format.renames import Rename, begins_with, renamer
from shardfmt.operations.selection.attachments import Attachments, with_attachments, with_tokenizer
from shardfmt.operations.selection.masters import with_masters
from shardfmt.operations.selection.names import keep_names, plan_renames, with_new_names
from shardfmt.storage import Location

_MOST_CANDIDATES = 5000  # names that are searched for a suggestion


@dataclass(frozen=True)
class Selection:
    """Patterns and prefixes refer to the names that the source has, as `inspect` shows them."""

    only: Filter | None = None
    exclude: Filter | None = None
    rename: Rename | None = None
    masters: bool = False
    tokenizer: Location | None = None
    attachments: Attachments | None = None

    def __post_init__(self) -> None:
        for option, patterns in (("only", self.only), ("exclude", self.exclude)):
            if not all(isinstance(pattern, str) for pattern in _listed(patterns)):
                raise UsageError(f"{option} takes a pattern, a list of them or a predicate, not {patterns!r}")
        if self.rename is not None and not callable(self.rename):
            pairs = self.rename.items() if isinstance(self.rename, Mapping) else [(None, None)]
            if not all(isinstance(old, str) and isinstance(new, str) for old, new in pairs):
                raise UsageError(f"rename takes a dict of prefixes or a function, not {self.rename!r}")
        if not isinstance(self.attachments, Mapping | None):
            raise UsageError(f"attachments is a dict from names to paths or bytes, not {self.attachments!r}")

    @property
    def drops_names(self) -> bool:
        return self.only is not None or bool(self.exclude)

    @property
    def changes_nothing(self) -> bool:
        attaches = self.tokenizer is not None or bool(self.attachments)
        return not (self.drops_names or self.rename or self.masters or attaches)

    def check(self, sources: Sequence[Source], *, one_pattern_will_do: bool = False) -> None:
        """Refuse a pattern or a prefix that fits no name in any of `sources`: it is most likely a typo.

        With `one_pattern_will_do`, the patterns of `only` are refused only if none of them fits.
        """
        if self.changes_nothing:
            return
        names = [name for source in sources for name in source.catalogue.names()]
        for option, patterns in (("only", self.only), ("exclude", self.exclude)):
            listed = _listed(patterns)
            unmatched = [pattern for pattern in listed if not any(map(matcher(pattern), names))]
            is_excused = one_pattern_will_do and option == "only" and len(unmatched) < len(listed)
            if unmatched and not is_excused:
                raise UsageError(
                    f"{option}={unmatched[0]!r} matches no name{_pattern_advice(unmatched[0], names)}"
                )
        for prefix in self.rename if isinstance(self.rename, Mapping) else ():
            if not any(begins_with(name, prefix) for name in names):
                raise UsageError(f"rename: no name begins with {prefix!r}{_prefix_advice(prefix, names)}")
        if self.drops_names and not any(map(self._is_wanted(), names)):
            raise UsageError("only and exclude leave nothing: what they let through matches no name")

    def apply(self, source: Source, *, with_weights: Collection[str] = ()) -> Source:
        """`source` as a view in which the selection has been made.

        The values `with_weights` describe the model, and stay with its weights unless they are excluded.
        """
        if self.changes_nothing:
            return source
        catalogue = dataclasses.replace(source.catalogue, notices=list(source.catalogue.notices), former=None)
        if self.masters:
            catalogue = with_masters(catalogue, source.url)
        # Which weight some optimizer state belongs to shows only while all names are still there.
        renames = plan_renames(catalogue, renamer(self.rename)) if self.rename else None
        if self.drops_names:
            catalogue = _filtered(catalogue, self._is_wanted_with(with_weights, catalogue))
        if renames is not None:
            catalogue = with_new_names(source.view(catalogue), renames)
        if self.tokenizer is not None:
            catalogue = with_tokenizer(catalogue, self.tokenizer)
        if self.attachments:
            catalogue = with_attachments(catalogue, self.attachments)
        return source.view(catalogue)

    def _is_wanted(self) -> Callable[[str], bool]:
        included = matcher("*" if self.only is None else self.only)
        excluded = matcher(self.exclude or ())
        return lambda name: bool(included(name)) and not excluded(name)

    def _is_wanted_with(self, settings: Collection[str], catalogue: Catalogue) -> Callable[[str], bool]:
        is_wanted = self._is_wanted()
        if not settings or not any(map(is_wanted, catalogue.tensors)):
            return is_wanted
        excluded = matcher(self.exclude or ())
        return lambda name: is_wanted(name) or (name in settings and not excluded(name))


def _listed(patterns: Filter | None) -> list[str]:
    if patterns is None or callable(patterns):
        return []
    if isinstance(patterns, Collection) and not isinstance(patterns, str):
        return list(patterns)
    return [patterns]  # a string, or a mistake that is refused


def _pattern_advice(pattern: str, names: Sequence[str]) -> str:
    bare = pattern.strip(" */")
    if "," in bare:
        return "; give each pattern by itself, as in --only model --only optimizer"
    name = _first_containing(bare, names)
    if name is None:
        return _nearest(bare, names)
    before, _, after = name.partition(bare)
    wider = f"*{bare}" if before else bare
    if after.startswith("."):
        wider += ".*"  # the dot keeps layers.1 from taking layers.10 along
    elif after and not after.startswith("/"):
        wider += "*"
    return f"; it must fit a name from its start to its end or to a /, as {wider!r} fits {name}"


def _prefix_advice(prefix: str, names: Sequence[str]) -> str:
    name = _first_containing(prefix, names)
    if name is None:
        return _nearest(prefix.strip(" */"), names)
    return f"; it must be whole words from the start of a name, and one name is {name}"


def _first_containing(text: str, names: Sequence[str]) -> str | None:
    return next((name for name in names if text and text in name), None)


def _nearest(text: str, names: Sequence[str]) -> str:
    tops = list(dict.fromkeys(name.partition("/")[0] for name in names))
    if close := difflib.get_close_matches(text, [*tops, *names[:_MOST_CANDIDATES]], 1, cutoff=0.8):
        return f"; did you mean {close[0]}?"
    return f"; the names begin with {list_some(tops)}"


def _filtered(catalogue: Catalogue, is_wanted: Callable[[str], bool]) -> Catalogue:
    kept = keep_names(catalogue, is_wanted)
    still_there = {*kept.names(), *branches(kept.names())}
    dropped: dict[str, None] = {}
    for name in catalogue.names():
        if name not in still_there:  # it is reported by the outermost container that has gone with it
            dropped[min({name, *ancestors(name)} - still_there, key=len)] = None
    if dropped:
        kept.notices.append(f"left out on request: {list_some(dropped)}")
    return kept
