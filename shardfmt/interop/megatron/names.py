"""Megatron's parameters: one name for each, their order in the module, and their tensor-parallel splits.

The names are those of megatron-core's `GPTModel` on one rank, built without Transformer Engine.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from shardfmt.format.catalogue import Catalogue
from shardfmt.layout import Shape, Split

FORMAT, ARGS = "megatron", "args"
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"

LAYER = re.compile(r"((?:.*\.)?(?:decoder|encoder|transformer)\.layers\.)([0-9]{1,7})\.(.*)")
EXPERT = re.compile(r"(.*\.experts\.local_experts\.)([0-9]{1,7})(\..*)")

# Transformer Engine keeps a norm inside the linear layer that follows it, and numbers experts at the end.
_RESPELLINGS = [
    (re.compile(r"\.self_attention\.linear_qkv\.layer_norm_(weight|bias)$"), r".input_layernorm.\1"),
    (re.compile(r"\.mlp\.linear_fc1\.layer_norm_(weight|bias)$"), r".pre_mlp_layernorm.\1"),
    (re.compile(r"\.experts\.experts\.([0-9]+)\."), r".experts.local_experts.\1."),
    (re.compile(r"\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)$"), r".experts.local_experts.\2.\1"),
]

# The order in which a layer registers its parts. Transformer Engine moves the input norm behind
# `linear_proj`, which leaves the order of any two parameters of equal size as it is.
_PARTS_OF_LAYER = (
    "input_layernorm.",
    "self_attention.linear_proj.",
    "self_attention.linear_qkv.",
    "self_attention.q_layernorm.",
    "self_attention.k_layernorm.",
    "pre_mlp_layernorm.",
    "mlp.linear_fc1.",
    "mlp.linear_fc2.",
    "mlp.router.",
    "mlp.experts.",
    "mlp.shared_experts.",
)
_BEFORE_LAYERS, _IN_LAYERS, _FINAL_NORM, _AFTER_LAYERS = range(4)

# The second name in each pair is that of Megatron-LM's models from before megatron-core.
_MLP_OUTPUTS = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
_QKV = ("linear_qkv", "query_key_value")
_SPLIT_BY_ROWS = {
    *_MLP_OUTPUTS,
    *_QKV,
    "word_embeddings",
    "output_layer",
    "linear_q",
    "linear_kv",
    "linear_q_proj",
    "linear_q_up_proj",
    "linear_kv_up_proj",
}
_SPLIT_BY_COLUMNS = re.compile(r".*(linear_proj|linear_fc2|attention\.dense|dense_4h_to_h)\.weight")
_REPLICATED = re.compile(
    r".*(norm|router\.|position_embeddings|(linear_proj|linear_fc2|dense|4h_to_h)\.bias).*"
)


def respelled(name: str) -> str:
    """The one name of a parameter that Megatron spells in several ways."""
    for pattern, replacement in _RESPELLINGS:
        name = pattern.sub(replacement, name)
    return name


def layer_of(name: str) -> tuple[int, int]:
    """A key that sorts the embedding, each layer, the final norm and the head as the model runs them."""
    if match := LAYER.fullmatch(name):
        return _IN_LAYERS, int(match[2])
    if "embedding" in name:
        return _BEFORE_LAYERS, 0
    if "final_" in name:
        return _FINAL_NORM, 0
    return _AFTER_LAYERS, 0


def _part_of_layer(name: str) -> int | None:
    match = LAYER.fullmatch(name)
    if match is None:
        return None
    return next((index for index, part in enumerate(_PARTS_OF_LAYER) if match[3].startswith(part)), None)


def module_order(name: str) -> tuple[Any, ...]:
    """A key that sorts parameters as `named_parameters()` lists them, as far as `has_known_place` says."""
    part = _part_of_layer(name)
    expert = EXPERT.fullmatch(name)
    module, _, leaf = name.rpartition(".")
    return (
        layer_of(name),
        len(_PARTS_OF_LAYER) if part is None else part,
        int(expert[2]) if expert else 0,
        module,
        leaf != "weight",
    )


def has_known_place(name: str) -> bool:
    in_decoder = name.startswith("decoder.")
    return in_decoder and (_part_of_layer(name) is not None or layer_of(name)[0] == _FINAL_NORM)


def is_replicated(name: str) -> bool:
    """Whether Megatron is known to keep all of a parameter on each tensor-parallel rank."""
    return _REPLICATED.fullmatch(name) is not None


def split_dim(name: str) -> int | None:
    """The dimension that tensor parallelism splits, or None for a replicated or unknown parameter."""
    module, _, leaf = name.rpartition(".")
    if leaf in ("weight", "bias") and module.rpartition(".")[2] in _SPLIT_BY_ROWS:
        return 0
    return 1 if _SPLIT_BY_COLUMNS.fullmatch(name) else None


def split_rule(name: str, shapes: Mapping[str, Shape], args: Mapping[str, Any]) -> Split | None:
    """The rule over tp for a parameter. `shapes` has the whole shapes of it and of its neighbours."""
    dim, shape = split_dim(name), shapes[name]
    if dim is None or dim >= len(shape):
        return None
    parent, _, module = name.rpartition(".")[0].rpartition(".")
    if module in _MLP_OUTPUTS:
        # With a gate, the first projection has twice the rows that the second has columns.
        output = shapes.get(f"{parent}.{_MLP_OUTPUTS[module]}.weight", ())
        if len(output) == 2 and shape[0] == 2 * output[1]:
            return Split("tp", 0, (output[1], output[1]), unit=1)
    if module in _QKV:
        groups, tp = query_groups(args), size_in(args, "tensor_model_parallel_size")
        if groups and shape[0] and shape[0] % groups == 0 and groups % tp == 0:
            return Split("tp", 0, unit=shape[0] // groups)
    return Split("tp", dim, unit=1)


def size_in(args: Mapping[str, Any], key: str, default: int = 1) -> int:
    """A positive number among the trainer's arguments."""
    size = args.get(key)
    return size if type(size) is int and size > 0 else default


def query_groups(args: Mapping[str, Any]) -> int:
    """The number of key and value heads, or 0 if it is unknown."""
    heads = size_in(args, "num_attention_heads", 0)
    if args.get("group_query_attention") is False:  # the trainer then leaves num_query_groups at 1
        return heads
    return size_in(args, "num_query_groups", heads)


def model_settings(catalogue: Catalogue) -> list[str]:
    """The values that say what a Megatron model computes. They go with its weights, as a config does."""
    is_megatron = catalogue.tensor(f"model/{EMBEDDING}") is not None
    return [ARGS] if is_megatron and ARGS in catalogue.values else []
