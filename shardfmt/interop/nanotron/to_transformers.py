"""From nanotron's `model_config.json` to the `config.json` with which transformers computes the same."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, itemize
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.strict_json import count, field, reading_file, short_repr
from shardfmt.interop.families.architecture import read_heads
from shardfmt.interop.families.config import Config, config_location, read_config
from shardfmt.interop.families.layouts import TrainerModel
from shardfmt.interop.nanotron.family import nanotron_layout
from shardfmt.interop.nanotron.model import EMBEDDING, HEAD
from shardfmt.interop.nanotron.paths import MODEL_CONFIG, RUN_CONFIG
from shardfmt.interop.nanotron.run_config import read_run_config

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
EXPERT_SIZES = ("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size")

# The other settings that mean the same on both sides, with nanotron's defaults. They are always written out,
# since the defaults of transformers vary with the class.
COMMON_SETTINGS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "use_cache": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}

_ROUTER = re.compile(r"model\.decoder\.([0-9]{1,9})\.pp_block\.mlp\.router\.weight")


class _Observed(NamedTuple):
    """What the weights show, and the config may not."""

    qkv_bias: bool
    output_bias: bool
    expert_layers: list[int]


def describe_model(source: Source, weights: Mapping[str, TensorInfo]) -> TrainerModel | None:
    """nanotron's model in transformers' terms, or None if `weights` do not have nanotron's names.

    Raises:
        UsageError: No class of transformers computes the same.
    """
    if EMBEDDING not in weights:
        return None
    settings = read_config(source, MODEL_CONFIG)
    if settings is None:
        raise UsageError(
            f"{source.store.url()} has nanotron's parameters but no {MODEL_CONFIG}, which tells the heads "
            "and the kind of RoPE; attach that file when saving, or export safetensors"
        )
    run_config = read_run_config(source)
    observed = _observe(weights)
    if obstacles := list(_obstacles(settings, observed, run_config.uses_mup())):
        headline = "no class of transformers computes what this model does (export safetensors instead)"
        raise UsageError(itemize(headline, obstacles))

    embedding = weights[EMBEDDING]
    rows = embedding.shape[0] if embedding.shape else 0
    vocabulary = run_config.unpadded_vocabulary(rows)
    with reading_file(config_location(source, MODEL_CONFIG)):
        count(settings.get("num_hidden_layers"), "num_hidden_layers", most=len(weights))
        config = _translate(settings, observed) | {"vocab_size": vocabulary}
    if weights.get(HEAD, embedding).name != embedding.name:
        config["tie_word_embeddings"] = False  # a head that is stored by itself may differ

    # The releases that had no such key always trained interleaved.
    layout = nanotron_layout(bool(settings.get("rope_interleaved", True)))
    return TrainerModel(layout, config, MODEL_CONFIG, list(_notices(settings, rows, vocabulary)))


def _observe(weights: Mapping[str, TensorInfo]) -> _Observed:
    return _Observed(
        qkv_bias=any(name.endswith(".qkv_proj.bias") for name in weights),
        output_bias=any(name.endswith(".o_proj.bias") for name in weights),
        expert_layers=[int(found[1]) for name in weights if (found := _ROUTER.fullmatch(name))],
    )


def _notices(settings: Config, rows: int, vocabulary: int) -> Iterator[str]:
    if vocabulary < rows:
        yield (
            f"the last {rows - vocabulary} rows only pad the vocabulary of {RUN_CONFIG}, so they are left out"
        )
    elif settings.get("vocab_size") != vocabulary:
        yield f"vocab_size is {vocabulary}, as the embedding has that many rows"
    if settings.get("rope_scaling"):
        yield "rope_scaling is left out: nanotron's models never read it, so this one was trained without"


def _obstacles(settings: Config, observed: _Observed, uses_mup: bool) -> Iterator[str]:
    if not (settings.get("is_llama_config") or settings.get("is_qwen2_config")):
        yield "the model is neither nanotron's Llama nor its Qwen2"
    if uses_mup and not settings.get("is_qwen2_config"):  # whose attention takes no notice of muP
        yield "the model was trained with muP, which scales attention differently"
    if observed.output_bias and (observed.expert_layers or not observed.qkv_bias):
        yield "the attention's output has a bias"

    no_rope, window = settings.get("no_rope_layer"), settings.get("sliding_window_size")
    if observed.expert_layers:
        moe = settings.get("moe_config")
        if isinstance(moe, dict) and not moe.get("enable_shared_expert", True):
            yield "the MoE layers have no shared expert"
        if no_rope:
            yield f"the model has MoE layers and no_rope_layer={short_repr(no_rope)}"
        if window:
            yield f"the model has MoE layers and sliding_window_size={short_repr(window)}"
    elif no_rope and observed.qkv_bias and not observed.output_bias:
        yield f"the model has a bias on q, k and v, and no_rope_layer={short_repr(no_rope)}"
    elif window and observed.output_bias and not no_rope:
        yield f"the attention's output has a bias, and the model has sliding_window_size={short_repr(window)}"


def _translate(settings: Config, observed: _Observed) -> Config:
    heads = read_heads(settings)
    config: Config = {key: count(settings.get(key), key, least=1) for key in SIZES}
    config |= {key: settings.get(key, default) for key, default in COMMON_SETTINGS.items()}
    config |= {"num_key_value_heads": heads.keys, "head_dim": heads.size, "rope_scaling": None}
    if factor := settings.get("rope_seq_len_interpolation_factor"):
        config["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    return config | _family_settings(settings, observed)


def _family_settings(settings: Config, observed: _Observed) -> Config:
    """Chooses the family by what the model does. Without biases or experts, nanotron's Qwen2 is a Llama."""
    window = settings.get("sliding_window_size")
    if observed.expert_layers:
        return _qwen2_moe(settings, observed)
    if settings.get("no_rope_layer"):
        return _smollm3(settings, observed)
    if observed.qkv_bias and not observed.output_bias:
        qwen2 = {"model_type": "qwen2", "use_sliding_window": bool(window)}
        if window:
            qwen2 |= {"sliding_window": window, "max_window_layers": 0}
        return qwen2
    if window:
        return {"model_type": "mistral", "sliding_window": window}
    return {"model_type": "llama", "attention_bias": observed.qkv_bias}


def _smollm3(settings: Config, observed: _Observed) -> Config:
    interval = count(settings["no_rope_layer"], "no_rope_layer", least=1)
    window = settings.get("sliding_window_size")
    uses_rope = [(layer + 1) % interval != 0 for layer in range(settings["num_hidden_layers"])]
    return {
        "model_type": "smollm3",
        "attention_bias": observed.qkv_bias,
        "no_rope_layer_interval": interval,
        # Despite the name, 1 means that a layer has RoPE.
        "no_rope_layers": [int(rope) for rope in uses_rope],
        "use_sliding_window": bool(window),
        "sliding_window": window,
        # nanotron's layers without RoPE also go without the window.
        "layer_types": ["sliding_attention" if window and rope else "full_attention" for rope in uses_rope],
    }


def _qwen2_moe(settings: Config, observed: _Observed) -> Config:
    moe = field(settings, "moe_config", dict)
    layers = range(settings["num_hidden_layers"])
    return {
        "model_type": "qwen2_moe",
        **{key: count(moe.get(key), key, least=1) for key in EXPERT_SIZES},
        "num_experts_per_tok": count(moe.get("top_k"), "top_k", least=1),
        "norm_topk_prob": False,  # nanotron takes the top of the softmax as it is
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer in layers if layer not in observed.expert_layers],
        "qkv_bias": observed.qkv_bias,
        "use_sliding_window": False,
    }
