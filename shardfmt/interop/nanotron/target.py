"""How nanotron would hold a model at the new sizes: each rank's shards, the vocabulary, the stages."""

import dataclasses
from collections.abc import Mapping

from shardfmt.errors import UsageError, some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.groups import PerGroup
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.contents import Contents
from shardfmt.interop.nanotron.model import EMBEDDING, VOCABULARY, groups_of, row_biases
from shardfmt.interop.nanotron.paths import Rank, Topology
from shardfmt.layout import Flat, Layout, Shape, SlicesPair, Split
from shardfmt.layout.layout import as_shape, is_whole
from shardfmt.layout.rules import apply_rules

_AXES = ("pp", "dp", "tp")


class Target:
    """Refuses, before anything is written, the sizes at which nanotron could not build the model."""

    def __init__(
        self, contents: Contents, sizes: Mapping[str, int], zero: int | None, vocab_size: int | None
    ) -> None:
        self._contents, self._model = contents, contents.model
        self.notices: list[str] = []
        self.sizes = _topology(contents, sizes)
        self.zero = _has_zero(contents) if zero is None else zero == 1
        self._check_heads()
        self._real_rows, self.vocabulary = self._vocabulary(vocab_size)
        self.rules = {name: self._rule(name, tensor) for name, tensor in contents.weights.items()}
        self._shards = {name: self._divide(name) for name in contents.weights}
        self._row_biases = row_biases(self.rules)
        self.homes = self._homes()
        self._stages = self._model.stage_parameters(self.homes, self.sizes.pp)

    def shape(self, parameter: str) -> Shape:
        shape = self._contents.weights[parameter].shape
        return as_shape((self.vocabulary, *shape[1:])) if self._is_vocabulary(parameter) else shape

    def shard(self, parameter: str, tp: int) -> Layout:
        """What a tp rank takes from the stored tensor. New rows are its padding, so they come out as zero."""
        shards = self._shards[parameter]
        return shards[tp % len(shards)]

    def pairs(self, parameter: str, rule: Split, tp: int) -> tuple[SlicesPair, ...]:
        """A shard's pairs as nanotron spells them: with numbers only where the tensor is cut."""
        shape = self.shape(parameter)

        def along(slices: tuple[slice, ...] | None) -> tuple[slice, ...]:
            return tuple([slices[d] if slices and d == rule.dim else slice(None) for d in range(len(shape))])

        pairs = apply_rules(shape, [rule], {"tp": (self.sizes.tp, tp)}).pairs
        return tuple(
            [
                SlicesPair(along(p.local_slices if rule.chunks else None), along(p.global_slices))
                for p in pairs
            ]
        )

    def groups(self, merged: PerGroup, rank: Rank) -> PerGroup:
        """The groups of one rank's optimizer, in the order in which nanotron makes them."""
        absent = self._row_biases if rank.tp else ()
        return groups_of(merged, (name for name in self._stages[rank.pp] if name not in absent))

    def _check_heads(self) -> None:
        model, tp = self._model, self.sizes.tp
        if model.heads % tp or model.kv_heads % tp:
            fitting = [
                size
                for size in range(1, model.heads + 1)
                if not (model.heads % size or model.kv_heads % size)
            ]
            raise UsageError(
                f"tp={tp} would cut a head: the model has {model.heads} query heads and {model.kv_heads} "
                f"key/value heads. Choose a tp of {some(fitting, 16)}"
            )

    def _is_vocabulary(self, parameter: str) -> bool:
        return parameter in VOCABULARY and self.vocabulary > 0

    def _vocabulary(self, asked: int | None) -> tuple[int, int]:
        """The stored rows that are kept, and the rows that nanotron will expect."""
        weights = self._contents.weights
        counts = {weights[name].shape[:1] for name in VOCABULARY if name in weights}
        if EMBEDDING not in weights or len(counts) > 1 or counts & {(), (0,)}:
            if asked is not None:
                raise UsageError(
                    f"the vocabulary cannot be resized: its size is not that of {EMBEDDING} alone"
                )
            return 0, 0
        stored = weights[EMBEDDING].shape[0]
        unit = self._contents.run_config.number("model.make_vocab_size_divisible_by") or 1
        kept, multiple = min(asked or stored, stored), unit * self.sizes.tp
        rows = -(-(asked or stored) // multiple) * multiple
        if kept < stored:
            self.notices.append(f"the vocabulary's last {stored - kept} rows are dropped, leaving {kept}")
        if rows > kept:
            self.notices.append(
                f"the vocabulary grows from {kept} to {rows} rows, a multiple of {multiple} as nanotron "
                f"needs at tp={self.sizes.tp}; the new rows and their optimizer state are zero"
            )
        return kept, rows

    def _rule(self, parameter: str, tensor: TensorInfo) -> Split | None:
        """The even split over tp, or None for a replicated tensor."""
        rules = tensor.hint.rules if tensor.hint else ()
        rule = next((rule for rule in rules if rule.axis == "tp"), None)
        whole = all(is_whole(piece.layout) for piece in tensor.pieces)
        if rule is None and (rules or whole) and not self._model.is_sharded(parameter):
            return None
        if not isinstance(rule, Split):
            raise UsageError(
                f"{tensor.name} has no rule that splits it over tp, so its shards cannot be known; "
                "give the rule in a plan file"
            )
        dim, unit = rule.dim % len(tensor.shape), rule.unit or 1
        return dataclasses.replace(rule, dim=dim, unit=unit, repeat=False, pad_to=None, balanced=False)

    def _divide(self, parameter: str) -> list[Layout]:
        tensor, rule = self._contents.weights[parameter], self.rules[parameter]
        rules, ranks = ([rule], self.sizes.tp) if rule else ([], 1)
        try:
            shards = [apply_rules(self.shape(parameter), rules, {"tp": (ranks, i)}) for i in range(ranks)]
        except UsageError as error:
            raise UsageError(f"{tensor.name} cannot be divided: {error}") from None
        if self._is_vocabulary(parameter):
            return [_first_rows(shard, tensor.shape, self._real_rows) for shard in shards]
        return shards

    def _homes(self) -> dict[str, int]:
        """The parameters in nanotron's order, with their stages."""
        contents, model, pp = self._contents, self._model, self.sizes.pp
        order = list({**(contents.groups.by_parameter() if contents.groups else {}), **contents.weights})
        if pp == 1:
            return dict.fromkeys(order, 0)
        blocks = {name: block for name in order if (block := model.block(name)) is not None}
        if not model.known or len(blocks) < len(order):
            raise UsageError(
                f"pp={pp} cannot be written: stages are known only for nanotron's own Llama and Qwen2, and "
                f"this model, by its {paths.MODEL_CONFIG} and its names, is neither. Use pp=1"
            )
        stages = model.block_stages(pp, self.vocabulary)
        if stages[-1] < pp - 1:
            raise UsageError(
                f"at pp={pp}, nanotron would fill only {stages[-1] + 1} stages with this model's "
                f"{model.layers} layers, and cannot train with an empty one; choose a smaller pp"
            )
        return {name: stages[block] for name, block in blocks.items()}


def _first_rows(shard: Layout, stored: Shape, rows: int) -> Layout:
    """`shard` as a part of a tensor of the shape `stored`, of which only the first `rows` rows count."""
    pairs = []
    for pair in shard.pairs:
        (local, *others), (whole, *rest) = pair.local_slices, pair.global_slices
        if (length := min(whole.stop, rows) - whole.start) > 0:
            here, there = slice(local.start, local.start + length), slice(whole.start, whole.start + length)
            pairs.append(SlicesPair((here, *others), (there, *rest)))
    return Layout(stored, shard.local_shape, pairs)


def _topology(contents: Contents, sizes: Mapping[str, int]) -> Topology:
    mesh = {**dict(contents.source.catalogue.mesh), **sizes}
    # Context-parallel ranks hold copies, so that size is in no file's name.
    if others := [
        axis
        for axis, size in mesh.items()
        if size > 1 and axis not in _AXES and (axis != "cp" or axis in sizes)
    ]:
        raise UsageError(
            f"nanotron output has only the axes pp, dp and tp, and no place for {some(others)}; "
            "use the format shardfmt"
        )
    config = contents.run_config
    return Topology(
        *(mesh.get(axis) or config.number(f"parallelism.{axis}") or 1 for axis in _AXES)
    ).checked()


def _has_zero(contents: Contents) -> bool:
    items = [item for entry in contents.state.values() for item in entry.values()]
    tensors = [item for item in items if isinstance(item, TensorInfo) and item.shape]
    if not tensors:
        return bool(contents.run_config.number("optimizer.zero_stage"))
    return any(isinstance(rule, Flat) for tensor in tensors if tensor.hint for rule in tensor.hint.rules)
