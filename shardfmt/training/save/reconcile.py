"""Settles what no rank can know from its own state, before the ranks plan a save.

- Which reading of a DTensor's placements fits all ranks.
- Which rank saves a `RankZero`.
- Which dicts have other keys on other ranks, and so are stored key by key.
- Which None stands for an object that only other ranks have, and which optimizer state is a stale copy.
- Which composite tensors are stored shard by shard.

The questions ride on the save's first round. More rounds are played only if the ranks' states differ.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shardfmt.distributed.messages import Round, decode, encode
from shardfmt.distributed.team import Team
from shardfmt.engine.write.local_plan import ValueSpec
from shardfmt.format.names import ancestors, check_name
from shardfmt.format.state_notes import Note
from shardfmt.format.strict_json import Json, dumps
from shardfmt.format.values import decode_value, mapping_items
from shardfmt.layout.layout import whole_layout
from shardfmt.training.save.entries import Entries, ValueEntry, value_kind
from shardfmt.training.state.composite import shard_key
from shardfmt.training.state.keys import child_name
from shardfmt.training.state.local_shard import LayoutResolver, choose_layouts
from shardfmt.training.state.value_sizes import check_keys

FirstRound = Callable[[bytes, Callable[[list[bytes]], bytes]], bytes]
"""Sends a question, runs a function over all ranks' questions on rank 0, and returns its answer."""

# What a rank has under a name. For a dict that is one value, it gives a hash of the keys instead.
_NONE, _STALE, _BRANCH, _OTHER = "none", "stale", "branch", "other"


@dataclass
class Doubts:
    """The names whose fate depends on what the other ranks have."""

    values: dict[str, ValueEntry] = field(default_factory=dict)
    """Those that are None or a dict."""
    stale: list[str] = field(default_factory=list)
    """Optimizer state that has not changed since it was loaded."""
    rank_zero: list[str] = field(default_factory=list)

    def consider(self, entry: ValueEntry) -> None:
        if entry.tree is None or (type(entry.tree) is dict and mapping_items(entry.tree) is not None):
            self.values[entry.spec.name] = entry


class _Decision(NamedTuple):
    split: list[str]
    """Dicts to store key by key."""
    drop: list[str]
    """Names to leave out on the ranks that have None or a stale copy there."""
    ask: list[str]
    """Names that only some ranks have mentioned. All must say what they have there."""


class _Question(NamedTuple):
    layouts: dict[str, list[bool]]
    rank_zero: list[str]
    by_shard: list[str]
    forms: dict[str, str]


class _Answer(NamedTuple):
    layouts: dict[str, int]
    savers: dict[str, int]
    """For each `RankZero`, the lowest rank that has it."""
    by_shard: list[str]
    decision: _Decision


_COMPARE_FORMS = Round("compare forms", dict[str, str], _Decision)


def reconcile(
    entries: Entries, doubts: Doubts, resolver: LayoutResolver, team: Team, first_round: FirstRound
) -> None:
    """Bring this rank's entries into agreement with those of the other ranks."""
    forms = {}
    if team.size > 1:
        own_affair = set(doubts.rank_zero)
        for name, entry in doubts.values.items():
            if own_affair.isdisjoint((name, *ancestors(name))):
                forms[name] = _form(entry.tree)
        forms.update(dict.fromkeys(doubts.stale, _STALE))
    question = _Question(resolver.layout_candidates(), doubts.rank_zero, list(entries.by_shard), forms)
    answer = decode(first_round(encode(question), _answer), _Answer)

    resolver.apply_layouts(answer.layouts)
    if lost := {name for name, rank in answer.savers.items() if rank != team.rank}:
        entries.drop(lost)
    if answer.by_shard:
        _store_by_shard(entries, answer.by_shard)
    decision = answer.decision
    while True:
        if dropped := {name for name in decision.drop if forms.get(name) in (_NONE, _STALE)}:
            entries.drop(dropped)
            for name in sorted(dropped):
                entries.note(name, Note(none=forms[name] == _NONE))
        if not decision.split and not decision.ask:
            return
        _split_values(entries, set(decision.split))
        forms = _describe(entries, decision, set(doubts.stale))
        decision = team.agree(_COMPARE_FORMS, forms, partial(_decide, may_ask=False))


def _answer(encoded: list[bytes]) -> bytes:
    decoded = {text: decode(text, _Question) for text in set(encoded)}  # most ranks send the same
    questions = [decoded[text] for text in encoded]
    savers: dict[str, int] = {}
    for rank, question in enumerate(questions):
        for name in question.rank_zero:
            savers.setdefault(name, rank)
    layouts = choose_layouts([question.layouts for question in decoded.values()])
    by_shard = sorted({name for question in decoded.values() for name in question.by_shard})
    decision = _decide([question.forms for question in questions], may_ask=True)
    return encode(_Answer(layouts, savers, by_shard, decision))


def _decide(all_forms: list[dict[str, str]], may_ask: bool) -> _Decision:
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for forms in all_forms:
        for name, form in forms.items():
            found[name][form] += 1
    decision = _Decision([], [], [])
    for name, counts in found.items():
        if may_ask and counts.total() < len(all_forms):
            decision.ask.append(name)
            continue
        containers = counts.keys() - {_NONE, _STALE, _OTHER}
        if (_NONE in counts and containers) or (_STALE in counts and len(counts) > 1):
            decision.drop.append(name)
        if len(containers) > 1:
            decision.split.append(name)
    return decision


def _form(tree: Json) -> str:
    if tree is None:
        return _NONE
    keys = _nested_keys(tree)
    return _OTHER if keys is None else xxh3_64_hexdigest(dumps(keys, sort_keys=True))


def _nested_keys(tree: Json) -> Json:
    """The keys of an encoded dict and of the dicts within it, or None if it is no dict."""
    if (items := mapping_items(tree)) is None:
        return None
    return {key if type(key) is str else f"${dumps(key).decode()}": _nested_keys(item) for key, item in items}


def _describe(entries: Entries, decision: _Decision, stale: set[str]) -> dict[str, str]:
    """What this rank has under the names that were asked for, and directly below those that were split."""
    asked, split = set(decision.ask), set(decision.split)

    def in_doubt(names: Iterable[str]) -> list[str]:
        return [name for name in names if name in asked or name.rpartition("/")[0] in split]

    forms = dict.fromkeys(in_doubt(entries.leaves()), _OTHER)
    for entry in entries.values:
        if entry.spec.name in forms and entry.spec.kind not in ("per_rank", "attachment"):
            forms[entry.spec.name] = _form(entry.tree)
    forms.update(dict.fromkeys(in_doubt(entries.branches()), _BRANCH))
    forms.update(dict.fromkeys(stale & asked, _STALE))
    return forms


def _split_values(entries: Entries, names: set[str]) -> None:
    """Replace each of these dicts by one value for each of its keys."""
    values = []
    for entry in entries.values:
        name = entry.spec.name
        is_chosen = name in names and entry.spec.kind not in ("per_rank", "attachment")
        items = mapping_items(entry.tree) if is_chosen else None
        if items is None:
            values.append(entry)
            continue
        trees = {decode_value(key): tree for key, tree in items}
        check_keys(name, trees)
        for key, tree in trees.items():
            spec = ValueSpec(check_name(child_name(name, key)), value_kind(tree, dumps(tree)))
            values.append(ValueEntry(spec, tree))
        if trees:
            entries.add_container(name, trees)
        entries.note_keys(name, trees)
    entries.values = values


def _store_by_shard(entries: Entries, names: list[str]) -> None:
    """Move each of these tensors below the key of this rank's shard. On some ranks it may be a dense one."""
    keys = {name: shard_key(outer.layout) for name, outer in entries.by_shard.items()}
    chosen = set(names)
    for name, shard in zip(entries.names, entries.tensors, strict=True):
        if name in chosen:
            keys[name] = shard_key(shard.layout)
            shard.layout = whole_layout(shard.layout.shape)

    def new_name(name: str) -> str:
        for root in (name, *ancestors(name)):
            if root in keys:
                return f"{root}/{keys[root]}{name[len(root) :]}"
        return name

    entries.rename(new_name)
