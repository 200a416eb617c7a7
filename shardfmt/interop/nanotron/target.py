"""How nanotron would hold a model at the new sizes: each rank's shards, the vocabulary, the stages."""

import dataclasses
import math
from collections.abc import Mapping

from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.param_groups import PerGroup
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.contents import NanotronContents
from shardfmt.interop.nanotron.model import VOCABULARY, groups_of, row_biases
from shardfmt.interop.nanotron.paths import Rank, Topology
from shardfmt.interop.nanotron.vocabulary import resize_vocabulary
from shardfmt.layout import Flat, Layout, Shape, SlicesPair, Split
from shardfmt.layout.layout import as_shape, is_whole
from shardfmt.layout.rules import apply_rules

_AXES = ("pp", "dp", "tp")


class OutputTopology:
    """The shards, stages and vocabulary of each rank at the sizes that were asked for.

    It refuses, before anything is written, sizes at which nanotron could not build the model.

    Attributes:
        zero: Whether the optimizer's state is divided over dp.
        rules: Each parameter's split over tp, or None if every rank has all of it.
        stages: Each parameter's pipeline stage, in nanotron's order of parameters.
    """

    def __init__(
        self, contents: NanotronContents, sizes: Mapping[str, int], zero: int | None, vocab_size: int | None
    ) -> None:
        self._contents = contents
        self._model = contents.model
        self.sizes = _topology(contents, sizes)
        self.zero = _has_zero(contents) if zero is None else zero == 1
        self._check_heads()
        self.vocabulary = resize_vocabulary(contents, self.sizes.tp, vocab_size)
        self.notices = list(self.vocabulary.notices(self.sizes.tp))
        self.rules = {name: self._rule(name, tensor) for name, tensor in contents.weights.items()}
        self._shards = {name: self._divide(name) for name in contents.weights}
        self._row_biases = row_biases(self.rules)
        self.stages = self._assign_stages()
        self._stage_parameters = self._model.stage_parameters(self.stages, self.sizes.pp)

    def shape(self, parameter: str) -> Shape:
        """The unsharded shape in the output, with the vocabulary's padding."""
        shape = self._contents.weights[parameter].shape
        if self._is_vocabulary(parameter):
            return as_shape((self.vocabulary.rows, *shape[1:]))
        return shape

    def shard(self, parameter: str, tp: int) -> Layout:
        """What a tp rank takes from the stored tensor. New rows are its padding, so they come out as zero."""
        shards = self._shards[parameter]
        return shards[0] if self.rules[parameter] is None else shards[tp]

    def pairs(self, parameter: str, rule: Split, tp: int) -> tuple[SlicesPair, ...]:
        """A shard's pairs as nanotron spells them: with numbers only where the tensor is cut."""
        shape = self.shape(parameter)
        everything = [slice(None)] * len(shape)
        pairs = []
        for pair in apply_rules(shape, [rule], {"tp": (self.sizes.tp, tp)}).pairs:
            local, whole = list(everything), list(everything)
            whole[rule.dim] = pair.global_slices[rule.dim]
            if rule.chunks:
                local[rule.dim] = pair.local_slices[rule.dim]
            pairs.append(SlicesPair(tuple(local), tuple(whole)))
        return tuple(pairs)

    def groups(self, merged: PerGroup, rank: Rank) -> PerGroup:
        """The groups of one rank's optimizer, in the order in which nanotron makes them."""
        absent = self._row_biases if rank.tp else ()
        return groups_of(merged, (name for name in self._stage_parameters[rank.pp] if name not in absent))

    def _check_heads(self) -> None:
        model, tp = self._model, self.sizes.tp
        if model.heads % tp or model.kv_heads % tp:
            largest = math.gcd(model.heads, model.kv_heads)
            fitting = [size for size in range(1, largest + 1) if largest % size == 0]
            raise UsageError(
                f"tp={tp} would cut a head: the model has {model.heads} query heads and {model.kv_heads} "
                f"key/value heads. Choose a tp of {list_some(fitting, 16)}"
            )

    def _is_vocabulary(self, parameter: str) -> bool:
        return parameter in VOCABULARY and self.vocabulary.rows > 0

    def _rule(self, parameter: str, tensor: TensorInfo) -> Split | None:
        """The even split over tp, or None for a replicated tensor."""
        rules = tensor.hint.rules if tensor.hint else ()
        rule = next((rule for rule in rules if rule.axis == "tp"), None)
        is_recorded = tensor.hint is not None or all(is_whole(piece.layout) for piece in tensor.pieces)
        if rule is None and is_recorded and not self._model.is_sharded(parameter):
            return None
        if not isinstance(rule, Split):
            raise UsageError(
                f"{tensor.name} has no rule that splits it over tp, so its shards cannot be known; "
                "give the rule in a plan file"
            )
        dim, unit = rule.dim % len(tensor.shape), rule.unit or 1
        return dataclasses.replace(rule, dim=dim, unit=unit, repeat=False, pad_to=None, balanced=False)

    def _divide(self, parameter: str) -> list[Layout]:
        """The shard of each tp rank, or the one that all have."""
        tensor, rule = self._contents.weights[parameter], self.rules[parameter]
        rules = [rule] if rule else []
        ranks = self.sizes.tp if rule else 1
        try:
            shards = [apply_rules(self.shape(parameter), rules, {"tp": (ranks, i)}) for i in range(ranks)]
        except UsageError as error:
            raise UsageError(f"{tensor.name} cannot be divided: {error}") from None
        if self._is_vocabulary(parameter):
            return [_first_rows(shard, tensor.shape, self.vocabulary.kept) for shard in shards]
        return shards

    def _assign_stages(self) -> dict[str, int]:
        """The parameters in nanotron's order, with their stages."""
        contents, model, pp = self._contents, self._model, self.sizes.pp
        trained = contents.groups.by_parameter() if contents.groups else {}
        order = list(dict.fromkeys([*trained, *contents.weights]))
        if pp == 1:
            return dict.fromkeys(order, 0)
        blocks = {name: block for name in order if (block := model.block(name)) is not None}
        if not model.known or len(blocks) < len(order):
            raise UsageError(
                f"pp={pp} cannot be written: stages are known only for nanotron's own Llama and Qwen2, and "
                f"this model, by its {paths.MODEL_CONFIG} and its names, is neither. Use pp=1"
            )
        stages = model.block_stages(pp, self.vocabulary.rows)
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


def _topology(contents: NanotronContents, sizes: Mapping[str, int]) -> Topology:
    """The sizes that were asked for, and else the source's."""
    mesh = {**dict(contents.source.catalogue.mesh), **sizes}
    if "cp" not in sizes:
        mesh.pop("cp", None)  # context-parallel ranks hold copies, so that size is in no file's name
    if others := [axis for axis, size in mesh.items() if size > 1 and axis not in _AXES]:
        raise UsageError(
            f"nanotron output has only the axes pp, dp and tp, and no place for {list_some(others)}; "
            "use the format shardfmt"
        )
    config = contents.run_config
    pp, dp, tp = (mesh.get(axis) or config.number(f"parallelism.{axis}") or 1 for axis in _AXES)
    return Topology(pp, dp, tp).checked()


def _has_zero(contents: NanotronContents) -> bool:
    """Whether the source was saved with ZeRO-1."""
    items = [item for entry in contents.state.values() for item in entry.values()]
    tensors = [item for item in items if isinstance(item, TensorInfo) and item.shape]
    if not tensors:
        return bool(contents.run_config.number("optimizer.zero_stage"))
    return any(isinstance(rule, Flat) for tensor in tensors if tensor.hint for rule in tensor.hint.rules)
