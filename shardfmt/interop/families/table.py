"""The model families, by the `model_type` of their `config.json`. A new family is one entry of `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardfmt.format.strict_json import Json
from shardfmt.interop.families.config import Config
from shardfmt.interop.families.layouts import (
    CANONICAL,
    FUSED_EXPERTS,
    FUSED_PROJECTIONS,
    MIXTRAL,
    PROJECTOR,
    VISION,
    VISION_LANGUAGE,
    ModelLayout,
)

# Either fixed for a family, or the name of the setting in `config.json` that decides it.
Switch = bool | str


@dataclass(frozen=True)
class Family:
    """A decoder like Llama, described by how it differs from one."""

    class_name: str
    """Its language model in transformers."""
    defaults: Mapping[str, Json] = field(default_factory=dict)
    """What transformers assumes for a setting that `config.json` leaves out, unless that is as for Llama."""
    qkv_bias: Switch = False
    output_bias: Switch = False
    mlp_bias: Switch = False
    qk_norm: bool = False
    """Each query and key head is normalised."""
    extra_norms: tuple[str, ...] = ()
    """A layer's norms besides `input_layernorm` and `post_attention_layernorm`."""
    expert_size: str | None = None
    """The setting that gives an expert's intermediate size. None for a dense family."""
    shared_expert: bool = False
    layouts: tuple[ModelLayout, ...] = (CANONICAL,)
    """Those of transformers. The first is the one in which models are published."""
    text_config: str | None = None
    """The key under which a composite model keeps the decoder's settings."""
    other_parts: tuple[str, ...] = ()
    """How the names of a composite model's other parts start. They are renamed, but not split or checked."""


LLAMA_DEFAULTS: Mapping[str, Json] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
}

_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768}
_QWEN_DENSE = _QWEN | {"intermediate_size": 22016, "num_key_value_heads": 32}
_QWEN_MOE = _QWEN | {"hidden_size": 2048, "num_hidden_layers": 24}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_GEMMA_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm")

_GEMMA3_TEXT = Family(
    "Gemma3ForCausalLM",
    _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072},
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    qk_norm=True,
    extra_norms=_GEMMA_NORMS,
)

FAMILIES: Mapping[str, Family] = {
    "llama": Family(
        "LlamaForCausalLM", qkv_bias="attention_bias", output_bias="attention_bias", mlp_bias="mlp_bias"
    ),
    "mistral": Family("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN_DENSE, qkv_bias=True),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN_DENSE | {"head_dim": 128},
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        qk_norm=True,
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA | {"vocab_size": 256000, "max_position_embeddings": 8192},
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        extra_norms=_GEMMA_NORMS,
    ),
    "gemma3_text": _GEMMA3_TEXT,
    "gemma3": replace(
        _GEMMA3_TEXT,
        class_name="Gemma3ForConditionalGeneration",
        layouts=VISION_LANGUAGE,
        text_config="text_config",
        other_parts=(VISION, PROJECTOR),
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {
            "vocab_size": 128256,
            "hidden_size": 2048,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "rope_theta": 2e6,
            "max_position_embeddings": 32768,
            "no_rope_layer_interval": 4,
        },
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        mlp_bias="mlp_bias",
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
        },
        layouts=(FUSED_PROJECTIONS, CANONICAL),
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MISTRAL | {"num_experts": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        expert_size="intermediate_size",
        layouts=(MIXTRAL, FUSED_EXPERTS, CANONICAL),
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _QWEN_MOE
        | {
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
            "qkv_bias": True,
        },
        qkv_bias="qkv_bias",
        expert_size="moe_intermediate_size",
        shared_expert=True,
        layouts=(CANONICAL, FUSED_EXPERTS),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN_MOE
        | {
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "moe_intermediate_size": 768,
        },
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        qk_norm=True,
        expert_size="moe_intermediate_size",
        layouts=(CANONICAL, FUSED_EXPERTS),
    ),
}


def model_type(config: Config) -> str:
    return str(config.get("model_type")).strip().lower()


def family_of(config: Config) -> Family | None:
    """The family of a `config.json`, if the table has it."""
    return FAMILIES.get(model_type(config))


def ties_head(config: Config) -> bool:
    """Whether transformers takes the head from the embedding. It leaves the key out where that is usual."""
    family = family_of(config)
    usual = True if family is None else family.defaults.get("tie_word_embeddings", False)
    return bool(config.get("tie_word_embeddings", usual))
