"""What nanotron's model code decides and its files do not record: order, stages, heads and ties."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from shardfmt.format.limits import MAX_PIECES
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.strict_json import Json, count, expect
from shardfmt.layout import Shape, Split

EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
FINAL_NORM = "model.final_layer_norm.pp_block.weight"
HEAD = "model.lm_head.pp_block.weight"
VOCABULARY = (EMBEDDING, HEAD)

_LAYER = re.compile(r"model\.decoder\.([0-9]{1,7})\.pp_block\.(.+)")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")  # the second is Starcoder2's

# The parameters of a layer, by their names within it.
_INPUT_NORM = "input_layernorm.weight"
_MLP_NORM = "post_attention_layernorm.weight"
_QKV = "attn.qkv_proj.weight"
_OUTPUT = "attn.o_proj.weight"
_ATTENTION = (_QKV, "attn.qkv_proj.bias", _OUTPUT)
_DENSE = ("mlp.gate_up_proj.weight", "mlp.down_proj.weight")
_EXPERTS = (
    "mlp.router.weight",
    "mlp.shared_expert.gate_up_proj.weight",
    "mlp.shared_expert.down_proj.weight",
    "mlp.shared_expert_gate.weight",
    "mlp.experts.merged_gate_up_proj",
    "mlp.experts.merged_down_proj",
)
_LAYER_ORDER = {
    "is_llama_config": (_INPUT_NORM, *_ATTENTION, _MLP_NORM, *_DENSE),
    "is_qwen2_config": (_INPUT_NORM, _MLP_NORM, *_ATTENTION, *_DENSE, *_EXPERTS),
}


class Model:
    """What a `model_config.json` says of the parameters.

    Attributes:
        known: Whether it is nanotron's Llama or Qwen2. Of another model, only the heads and the tie are
            used, and a size that it does not state is 0.
    """

    def __init__(self, config: Json) -> None:
        self.config: dict[str, Json] = expect(config, dict, "a model's config")
        self._layer_order = next((order for key, order in _LAYER_ORDER.items() if config.get(key)), ())
        self.known = bool(self._layer_order)
        self.tied = config.get("tie_word_embeddings") is True
        self.layers = self._size("num_hidden_layers")
        self.hidden = self._size("hidden_size")
        self.intermediate = self._size("intermediate_size")
        self.heads = self._size("num_attention_heads")
        stated = next(filter(config.get, _KV_HEADS), None)
        self.kv_heads = self._size(stated) if stated else self.heads

    def _size(self, key: str) -> int:
        stated = self.config.get(key)
        if self.known:
            return count(stated, repr(key), MAX_PIECES, least=1)
        return count(stated, repr(key), MAX_PIECES) if type(stated) is int else 0

    def refined(self, parameter: str, shape: Shape, rule: Split) -> Split:
        """`rule` with what slice pairs do not show: heads stay whole, and the vocabulary may be padded."""
        if parameter in VOCABULARY:
            return dataclasses.replace(rule, pad_to=1)
        if not (self.heads and parameter.endswith(_ATTENTION)):
            return rule
        chunks = rule.chunks or (shape[rule.dim],)
        head_size = chunks[0] // self.heads
        if head_size and all(chunk % head_size == 0 for chunk in chunks):
            return dataclasses.replace(rule, unit=head_size)
        return rule

    def is_sharded(self, parameter: str) -> bool:
        """Whether nanotron is known to split `parameter` over tp."""
        return self.known and parameter.endswith((*VOCABULARY, *_ATTENTION, *_DENSE))

    def block(self, parameter: str) -> int | None:
        """The index of its pipeline block: the embedding, each layer, the final norm, the head."""
        if layer := _LAYER.fullmatch(parameter):
            return int(layer[1]) + 1 if int(layer[1]) < self.layers else None
        ends = {EMBEDDING: 0, FINAL_NORM: self.layers + 1, HEAD: self.layers + 2}
        module = parameter.partition(".pp_block.")[0]
        return next((index for name, index in ends.items() if name.startswith(f"{module}.pp_block.")), None)

    def ordered(self, parameters: Iterable[str]) -> list[str]:
        """In the order of `named_parameters`, for when no optimizer has recorded that."""
        places = {name: place for place, name in enumerate(self._layer_order)}

        def key(parameter: str) -> tuple[int, int]:
            block = self.block(parameter)
            if block is None:
                block = self.layers + 3  # after the head
            inner = parameter.partition(".pp_block.")[2]
            return block, places.get(inner, len(places))

        return sorted(parameters, key=key)

    def missing(self, parameters: Collection[str]) -> list[str]:
        """The first few parameters that every model of this config has, and `parameters` lacks."""
        return list(itertools.islice((name for name in self._required() if name not in parameters), 4))

    def _required(self) -> Iterator[str]:
        if not self.known:
            return
        yield from (EMBEDDING, FINAL_NORM)
        if not self.tied:
            yield HEAD
        dense = () if self.config.get("moe_config") else _DENSE
        for layer in range(self.layers):
            for inner in (_INPUT_NORM, _MLP_NORM, _QKV, _OUTPUT, *dense):
                yield f"model.decoder.{layer}.pp_block.{inner}"

    def block_stages(self, pp: int, vocabulary: int) -> list[int]:
        """The stage of each block. A block joins a stage first, and only then may the stage be full."""
        attention = 4 * self.heads * (self.hidden // self.heads) * self.hidden
        layer = attention + 3 * self.intermediate * self.hidden
        costs = [0, *[layer] * self.layers, 0, vocabulary * self.hidden]
        total = sum(costs)
        stages, stage = [], 0
        for cost_so_far in itertools.accumulate(costs):
            stages.append(stage)
            if cost_so_far > total * ((stage + 1) / pp):  # in floating point, as nanotron has it
                stage += 1
        return stages

    def stage_parameters(self, stage_of: Mapping[str, int], pp: int) -> list[list[str]]:
        """What each stage's optimizer holds. A tied head goes by the embedding's name, in its own place."""
        stages: list[list[str]] = [[] for _ in range(pp)]
        for parameter, stage in stage_of.items():
            stages[stage].append(parameter)
        if self.tied and stage_of.get(EMBEDDING, pp - 1) != pp - 1:
            stages[-1].append(EMBEDDING)
        return stages


def row_biases(rules: Mapping[str, Split | None]) -> set[str]:
    """The biases of row-parallel layers. Each must be added once, so only tp rank 0 has it."""
    rows = (name for name, rule in rules.items() if rule and rule.dim == 1 and name.endswith(".weight"))
    biases = {f"{name.removesuffix('.weight')}.bias" for name in rows}
    return {name for name in biases if name in rules and rules[name] is None}


def groups_of(merged: PerGroup, parameters: Iterable[str]) -> PerGroup:
    """The groups of a rank that has `parameters`.

    Where each parameter has a group of its own, the rank has only those. Otherwise it has every group, even
    one that is left empty.
    """
    values: dict[str, Any] = merged.by_parameter()
    present = [name for name in parameters if name in values]
    if all(len(names) <= 1 for _, names in merged.groups):
        return PerGroup([(values[name], [name]) for name in present])
    members = [(value, set(names)) for value, names in merged.groups]
    return PerGroup([(value, [name for name in present if name in names]) for value, names in members])
