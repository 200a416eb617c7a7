"""Describes a Megatron GPT model in transformers' terms, from its weights and the trainer's arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, itemize
from shardfmt.format.catalogue import Blob, InlineValue, TensorInfo
from shardfmt.format.strict_json import short_repr
from shardfmt.interop.families import layouts as canonical
from shardfmt.interop.families.config import CONFIG, Config, read_config
from shardfmt.interop.families.layouts import ModelLayout, Stored, TrainerModel, gate_and_up
from shardfmt.interop.families.table import family_of, model_type
from shardfmt.interop.megatron.names import ARGS, EMBEDDING, FORMAT, HEAD, LAYER, query_groups, size_in

_LAYER = "decoder.layers.{layer}"
_EXPERT = _LAYER + ".mlp.experts.local_experts.{expert}"
_SHARED = _LAYER + ".mlp.shared_experts"

# What an argument must be for transformers to compute the same. One that is absent counts as its first value.
_REQUIRED: dict[str, tuple[object, ...]] = {
    "rotary_percent": (1.0,),
    "softmax_type": ("vanilla",),
    "rope_type": (None, "rope"),
}
_REQUIRED_OF_ROUTERS: dict[str, tuple[object, ...]] = {
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (None, 1.0),
}
_MUST_BE_OFF = (
    "activation_func_clamp_value",
    "apply_layernorm_1p",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "experimental_attention_variant",
    "glu_linear_offset",
    "heterogeneous_layers_config_path",
    "is_hybrid_model",
    "layernorm_zero_centered_gamma",
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_router_enable_expert_bias",
    "moe_router_force_load_balancing",
    "moe_router_group_topk",
    "mtp_num_layers",
    "multi_latent_attention",
    "no_rope_freq",
    "qk_l2_norm",
    "softmax_scale",
    "use_mup",
    "window_size",
)
_SIZES = ("num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")


def describe_model(source: Source, weights: Mapping[str, TensorInfo]) -> TrainerModel | None:
    """The layout and the `config.json` of a Megatron model, or None if the weights are not Megatron's.

    Raises:
        UsageError: If no model of transformers computes what Megatron does with these arguments.
    """
    if EMBEDDING not in weights or "decoder.final_layernorm.weight" not in weights:
        return None
    saved = source.catalogue.values.get(ARGS)
    args = source.decode(saved, ARGS, torch_types=False) if isinstance(saved, InlineValue | Blob) else None
    if type(args) is not dict:
        return _described_by_config(source)
    model = _GptModel(args, weights)
    if obstacles := list(model.obstacles()):
        headline = f"{source.url} cannot be exported, since transformers would compute something else"
        raise UsageError(itemize(headline, obstacles))
    layout = _layout(rope_pairs=bool(args.get("rotary_interleaved")))
    return TrainerModel(layout, model.config(), "its args", model.notices)


def _described_by_config(source: Source) -> TrainerModel | None:
    """Programs that use megatron-core alone save no arguments, so the user attaches a `config.json`."""
    config = read_config(source)
    if config is None or family_of(config) is None:
        if source.catalogue.format != FORMAT:  # its names may be like Megatron's for a reason of their own
            return None
        raise UsageError(
            f"{source.url} has no args that describe its model. Attach the {CONFIG} of a known "
            "family, or export safetensors under Megatron's names"
        )
    notice = f"it has no args, so {CONFIG} is trusted, and RoPE is taken to be Megatron's default"
    config = {**config, "model_type": model_type(config)}
    return TrainerModel(_layout(rope_pairs=False), config, CONFIG, [notice])


def _layout(rope_pairs: bool) -> ModelLayout:
    attention = _LAYER + ".self_attention"
    tensors = [
        Stored(EMBEDDING, (canonical.EMBEDDING,)),
        Stored(HEAD, (canonical.HEAD,)),
        Stored("decoder.final_layernorm.weight", (canonical.FINAL_NORM,)),
        Stored(_LAYER + ".input_layernorm.weight", (canonical.LAYER + ".input_layernorm.weight",)),
        Stored(_LAYER + ".pre_mlp_layernorm.weight", (canonical.LAYER + ".post_attention_layernorm.weight",)),
        Stored(attention + ".linear_qkv.{leaf}", canonical.QKV, by_group=True, rope_pairs=rope_pairs),
        Stored(attention + ".linear_proj.{leaf}", (canonical.ATTENTION + ".o_proj.{leaf}",)),
        Stored(_LAYER + ".mlp.router.weight", (canonical.ROUTER,)),
        Stored(_SHARED + ".gate_weight", (canonical.SHARED_EXPERT + "_gate.weight",)),
    ]
    for head in "qk":
        norm = f"{canonical.ATTENTION}.{head}_norm.weight"
        tensors.append(Stored(f"{attention}.{head}_layernorm.weight", (norm,), rope_pairs=rope_pairs))
    modules = {_LAYER + ".mlp": canonical.MLP, _EXPERT: canonical.EXPERT, _SHARED: canonical.SHARED_EXPERT}
    for ours, theirs in modules.items():
        tensors.append(Stored(ours + ".linear_fc1.{leaf}", gate_and_up(theirs)))
        tensors.append(Stored(ours + ".linear_fc2.{leaf}", (theirs + ".down_proj.{leaf}",)))
    return ModelLayout("Megatron", tuple(tensors), padded_vocabulary=True)


class _GptModel:
    """Which parts a model has is taken from its weights, and what they compute from its arguments."""

    def __init__(self, args: dict[str, Any], weights: Mapping[str, TensorInfo]) -> None:
        self._args, self._weights = args, weights
        self.notices: list[str] = []
        self._parts: dict[str, TensorInfo] = {}
        """An example of each tensor that some layer has, by its name within the layer."""
        self._expert_layers = set()
        for name, weight in weights.items():
            if match := LAYER.fullmatch(name):
                self._parts.setdefault(match[3], weight)
                if match[3] == "mlp.router.weight":
                    self._expert_layers.add(int(match[2]))
        self._qkv_bias = "self_attention.linear_qkv.bias" in self._parts
        self._output_bias = "self_attention.linear_proj.bias" in self._parts
        self._qk_norm = "self_attention.q_layernorm.weight" in self._parts
        self._shared = "mlp.shared_experts.linear_fc2.weight" in self._parts
        # Megatron's default takes the softmax of the chosen experts' scores, which is to normalise them.
        self._normalises = not args.get("moe_router_pre_softmax")

    def obstacles(self) -> Iterator[str]:
        args = self._args
        yield from (f"its args lack {key}" for key in _SIZES if not size_in(args, key, 0))
        if args.get("normalization") != "RMSNorm":
            yield f"normalization is {short_repr(args.get('normalization', 'LayerNorm'))}, not 'RMSNorm'"
        if not args.get("swiglu"):
            yield "its MLP is not SwiGLU"
        if args.get("position_embedding_type") != "rope" and not args.get("use_rotary_position_embeddings"):
            yield f"position_embedding_type is {short_repr(args.get('position_embedding_type'))}, not 'rope'"
        for key, allowed in (_REQUIRED | (_REQUIRED_OF_ROUTERS if self._expert_layers else {})).items():
            if args.get(key, allowed[0]) not in allowed:
                yield f"{key} is {short_repr(args[key])}"
        yield from (f"{key} is {short_repr(args[key])}" for key in _MUST_BE_OFF if args.get(key))
        if args.get("use_rope_scaling") and args.get("rotary_seq_len_interpolation_factor"):
            yield "RoPE is scaled in two ways at once"
        if self._expert_layers:
            yield from self._router_obstacles()

    def _router_obstacles(self) -> Iterator[str]:
        if "sinkhorn" in str(self._args.get("moe_router_load_balancing_type")):
            yield "its routers use Sinkhorn's algorithm"
        if self._shared and "mlp.shared_experts.gate_weight" not in self._parts:
            yield "its shared experts have no gate"
        is_mixtral = not (self._shared or self._qk_norm)
        if is_mixtral and not self._normalises:
            yield "moe_router_pre_softmax is on, and transformers' Mixtral has no such option"
        if is_mixtral and self._dense_layers():
            yield "only some layers have experts, and transformers' Mixtral has no such option"

    def _dense_layers(self) -> list[int]:
        layers = {int(match[2]) for match in map(LAYER.fullmatch, self._weights) if match}
        return sorted(layers - self._expert_layers)

    def _width(self, mlp: str) -> int | None:
        """The intermediate size of an MLP, if some layer has it."""
        weight = self._parts.get(f"{mlp}.linear_fc2.weight")
        return weight.shape[-1] if weight and weight.shape else None

    def config(self) -> Config:
        args = self._args
        heads = args["num_attention_heads"]
        config: Config = {
            **(self._expert_family() if self._expert_layers else self._dense_family()),
            "vocab_size": self._vocabulary(),
            "hidden_size": args["hidden_size"],
            "intermediate_size": self._width("mlp") or self._width("mlp.experts.local_experts.0"),
            "num_hidden_layers": args["num_layers"],
            "num_attention_heads": heads,
            "num_key_value_heads": query_groups(args),
            "head_dim": size_in(args, "kv_channels", args["hidden_size"] // heads),
            "hidden_act": "silu",
            "max_position_embeddings": args["max_position_embeddings"],
            "rms_norm_eps": args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5)),
            "rope_theta": args.get("rotary_base", 10000),
            "tie_word_embeddings": HEAD not in self._weights
            and not args.get("untie_embeddings_and_output_weights"),
        }
        if args.get("use_rope_scaling"):  # Megatron fixes all but the factor at the values of Llama 3.1
            config["rope_scaling"] = {
                "rope_type": "llama3",
                "factor": args.get("rope_scaling_factor", 8.0),
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            }
        elif factor := args.get("rotary_seq_len_interpolation_factor"):
            config["rope_scaling"] = {"rope_type": "linear", "factor": factor}
        return config

    def _dense_family(self) -> Config:
        if self._qk_norm:
            return {"model_type": "qwen3", "attention_bias": self._qkv_bias}
        if self._qkv_bias and not self._output_bias:
            return {"model_type": "qwen2"}
        mlp_bias = "mlp.linear_fc1.bias" in self._parts
        return {"model_type": "llama", "attention_bias": self._qkv_bias, "mlp_bias": mlp_bias}

    def _expert_family(self) -> Config:
        experts = self._parts["mlp.router.weight"].shape[0]
        chosen = size_in(self._args, "moe_router_topk", 2)
        if "moe_router_topk" not in self._args:
            self.notices.append("its args lack moe_router_topk, so Megatron's default of 2 is taken")
        if self._args.get("moe_expert_capacity_factor"):
            self.notices.append(
                "Megatron dropped the tokens beyond an expert's capacity; transformers drops none"
            )
        if not (self._shared or self._qk_norm):
            return {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": chosen}
        config: Config = {
            "num_experts": experts,
            "num_experts_per_tok": chosen,
            "norm_topk_prob": self._normalises,
            "moe_intermediate_size": self._width("mlp.experts.local_experts.0"),
            "mlp_only_layers": self._dense_layers(),
        }
        if not self._shared:
            return {"model_type": "qwen3_moe", "attention_bias": self._qkv_bias, **config}
        config["shared_expert_intermediate_size"] = self._width("mlp.shared_experts")
        return {"model_type": "qwen2_moe", "qkv_bias": self._qkv_bias, **config}

    def _vocabulary(self) -> int:
        """The rows that belong to tokens. A tokenizer may add tokens to `vocab_size` without a record."""
        rows = self._weights[EMBEDDING].shape[0] if self._weights[EMBEDDING].shape else 0
        stated = size_in(self._args, "vocab_size", 0)
        if stated and not self._args.get("tokenizer_type") and not self._args.get("vocab_extra_ids"):
            return stated
        self.notices.append(
            f"its args do not tell the tokenizer's size, so all {rows} rows of the vocabulary are kept, with "
            "any padding"
        )
        return rows
