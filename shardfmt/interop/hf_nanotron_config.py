"""From nanotron's model_config.json to the config.json of the transformers class that computes the same."""

from collections.abc import Iterator
from typing import NamedTuple

from shardfmt.errors import UsageError, itemize
from shardfmt.format.strict_json import brief, count, field
from shardfmt.interop.hf_config import Config, read_heads

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# nanotron's defaults. They are written out, since those of transformers vary with the class.
_DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "use_cache": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_NO_COUNTERPART = ("no_rope_layer", "sliding_window_size", "rope_seq_len_interpolation_factor")
_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen2_moe": "Qwen2MoeForCausalLM"}


class Observed(NamedTuple):
    """What the weights show, and the config may not."""

    vocabulary: int
    qkv_bias: bool
    output_bias: bool
    expert_layers: list[int]


def translate_config(settings: Config, observed: Observed) -> Config:
    """The class goes by the weights: without biases or experts, nanotron's Qwen2 is a Llama."""
    heads = read_heads(settings)
    sizes = {key: count(settings.get(key), key, least=1) for key in _SIZES}
    if observed.expert_layers:
        family, particular = "qwen2_moe", _experts(settings, observed)
    elif observed.qkv_bias and not observed.output_bias:
        family, particular = "qwen2", {"use_sliding_window": False}
    else:
        family, particular = "llama", {"attention_bias": observed.qkv_bias}
    return {
        "architectures": [_CLASSES[family]],
        "model_type": family,
        **sizes,
        "num_key_value_heads": heads.keys,
        "head_dim": heads.size,
        "vocab_size": observed.vocabulary,
        **{key: settings.get(key, default) for key, default in _DEFAULTS.items()},
        **particular,
    }


def _experts(settings: Config, observed: Observed) -> Config:
    moe = field(settings, "moe_config", dict)
    sizes = ("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size")
    return {
        **{key: count(moe.get(key), key, least=1) for key in sizes},
        "num_experts_per_tok": count(moe.get("top_k"), "top_k", least=1),
        "norm_topk_prob": False,  # nanotron takes the top of the softmax as it is
        "decoder_sparse_step": 1,
        "mlp_only_layers": [
            layer for layer in range(settings["num_hidden_layers"]) if layer not in observed.expert_layers
        ],
        "qkv_bias": observed.qkv_bias,
        "use_sliding_window": False,
    }


def check_representable(settings: Config, observed: Observed, uses_mup: bool) -> None:
    if obstacles := list(_obstacles(settings, observed, uses_mup)):
        headline = "transformers' Llama and Qwen2 would compute something else (export safetensors instead)"
        raise UsageError(itemize(headline, obstacles))


def _obstacles(settings: Config, observed: Observed, uses_mup: bool) -> Iterator[str]:
    if not (settings.get("is_llama_config") or settings.get("is_qwen2_config")):
        yield "the model is of neither family"
    for key in _NO_COUNTERPART:
        if settings.get(key):
            yield f"the model has {key}={brief(settings[key])}"
    moe = settings.get("moe_config")
    if observed.expert_layers and isinstance(moe, dict) and not moe.get("enable_shared_expert", True):
        yield "the MoE layers have no shared expert"
    if observed.output_bias and (observed.expert_layers or not observed.qkv_bias):
        yield "the attention's output has a bias"
    if uses_mup and not settings.get("is_qwen2_config"):  # whose attention takes no notice of muP
        yield "the model was trained with muP, which scales attention differently"
