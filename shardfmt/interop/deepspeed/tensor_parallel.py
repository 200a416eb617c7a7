"""Joins the states of the tensor-parallel ranks into one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardfmt.errors import DamagedError, UnsupportedError, UsageError, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.interop.deepspeed.tag import Tag
from shardfmt.interop.deepspeed.tp_rules import TpRules, by_rows
from shardfmt.interop.deepspeed.weights import RankState
from shardfmt.interop.reassembly.join import join_shards, without_repeats
from shardfmt.interop.reassembly.samples import take_sample
from shardfmt.interop.reassembly.state import NamedState, outline
from shardfmt.layout import Hint, Layout, Split
from shardfmt.layout.boxes import volume
from shardfmt.layout.cover import cover_fault
from shardfmt.layout.layout import is_whole, whole_layout

_WAY_OUT = "Load the checkpoint in its trainer at the same sizes, and save the whole model from there"


def recorded_rules(tag: Tag) -> TpRules:
    """How the tensors were cut. Without a record, joining them would be a guess."""
    if tag.tp == 1:
        return TpRules({})
    with reading_file(tag.first.url):
        rules = TpRules(tag.first.tp_rules)
    if not rules:
        raise UnsupportedError(
            f"{tag.url} has the shards of {tag.tp} tensor-parallel ranks, and no record of how they were cut "
            f"(universal_checkpoint_info). {_WAY_OUT}"
        )
    return rules


def join_ranks(tag: Tag, ranks: Sequence[RankState], rules: TpRules) -> NamedState:
    """Whole tensors from each rank's shards. Optimizer state is divided as its weight is."""
    first = ranks[0]
    for tp_rank, rank in enumerate(ranks):
        odd = (first.weights.keys() ^ rank.weights.keys()) | (first.state.keys() ^ rank.state.keys())
        if odd:
            raise UnsupportedError(
                f"in {tag.url}, only one of the tensor-parallel ranks 0 and {tp_rank} has "
                f"{list_some(sorted(odd), 3)}. {_WAY_OUT}"
            )
    joiner = _Joiner(tag, ranks, rules)
    joined = NamedState(aliases=first.aliases, groups=first.groups)
    for name in first.weights:
        joined.weights[name] = joiner.join(name, [rank.weights[name] for rank in ranks])
    for name, entry in first.state.items():
        entries = [rank.state[name] for rank in ranks]
        if any(outline(other) != outline(entry) for other in entries):
            raise damaged(tag.url, f"its tensor-parallel ranks have the state of {name} from different steps")
        joined.state[name] = dict(entry)
        for key, item in entry.items():
            if isinstance(item, TensorInfo):
                joined.state[name][key] = joiner.join(name, [other[key] for other in entries])
    if joiner.drifted:
        tag.source.catalogue.notices.append(
            f"the tensor-parallel ranks' copies of {list_some(joiner.drifted)} differ; rank 0's are taken"
        )
    return joined


class _Joiner:
    """Finds each parameter's layouts once, for its weight and for all its state."""

    def __init__(self, tag: Tag, ranks: Sequence[RankState], rules: TpRules) -> None:
        self._tag, self._rules = tag, rules
        self._trained = {
            name for model in tag.models.values() for flat in model.param_shapes for name in flat
        }
        self._trained.update(ranks[0].state)
        self._names: dict[str, list[str]] = {}
        for alias, name in ranks[0].aliases.items():
            self._names.setdefault(name, [name]).append(alias)
        self._known: dict[str, tuple[list[Layout], Hint | None]] = {}
        self.drifted: list[str] = []
        """Replicated weights that are not the same on all ranks."""

    def join(self, name: str, shards: Sequence[TensorInfo]) -> TensorInfo:
        if len(shards) == 1:
            return shards[0]._replace(hint=Hint(self._tag.axes, ()))
        if name not in self._known:
            self._known[name] = self._place(name, shards)
        layouts, hint = self._known[name]
        for shard, layout in zip(shards, layouts, strict=True):
            if (shard.dtype, shard.shape) != (shards[0].dtype, layout.shape):
                raise damaged(self._tag.url, f"the shards of {name} and of its state do not fit each other")
        return join_shards(shards, layouts, hint)

    def _place(self, name: str, shards: Sequence[TensorInfo]) -> tuple[list[Layout], Hint | None]:
        try:
            with reading_file(self._tag.first.url):
                layouts = self._layouts(name, shards)
                distinct = without_repeats(layouts)
                whole = layouts[0].unsharded_shape
                if any(layout.unsharded_shape != whole for layout in layouts):
                    raise DamagedError(f"the copies of {name} have different shapes")
                if fault := cover_fault(whole, distinct):
                    raise DamagedError(f"by its rules for {name}, {fault}")
        except UnsupportedError as error:
            raise UnsupportedError(f"{self._tag.url} cannot be joined: {error}. {_WAY_OUT}") from None
        return distinct, self._hint(layouts)

    def _layouts(self, name: str, shards: Sequence[TensorInfo]) -> list[Layout]:
        names, shapes = self._names.get(name, [name]), [shard.shape for shard in shards]
        layouts = self._rules.layouts(names, shapes)
        if layouts is not None and not all(map(is_whole, layouts)):
            return layouts
        equal = len({take_sample(self._tag.source, shard) for shard in shards}) == 1
        if layouts is None:
            # DeepSpeed's rules are about trained parameters, of which all others are split by rows. They
            # say nothing of buffers and frozen parameters.
            if name in self._trained and not equal:
                return by_rows(shapes)
            if name in self._trained or not equal:
                raise UnsupportedError(f"no rule tells whether {name} is split or replicated")
            return [whole_layout(shape) for shape in shapes]
        if not equal and self._rules.is_averaged(names):
            raise UnsupportedError(f"the ranks' copies of {name} differ, and its trainer would average them")
        if not equal:
            self.drifted.append(name)
        return layouts

    def _hint(self, layouts: Sequence[Layout]) -> Hint | None:
        """The rule that gives just these layouts, so that a reshard can replay it at another size."""
        axes, whole = self._tag.axes, layouts[0].unsharded_shape
        if all(map(is_whole, layouts)):
            return Hint(axes, ())
        if len({len(layout._boxes) for layout in layouts}) > 1 or not all(whole):
            return None
        # Each fused part is one box on each rank.
        parts = list(zip(*(layout._boxes for layout in layouts), strict=True))
        for dim, size in enumerate(whole):
            per_index = math.prod(whole) // size
            chunks = tuple(sum(volume(box) for _, box in part) // per_index for part in parts)
            for balanced in (False, True):
                hint = Hint(axes, (Split("tp", dim, chunks if len(chunks) > 1 else None, balanced=balanced),))
                if _replays(hint, layouts):
                    return hint
        return None


def _replays(hint: Hint, layouts: Sequence[Layout]) -> bool:
    try:
        return list(hint.layouts(layouts[0].unsharded_shape)) == list(layouts)
    except UsageError:
        return False
