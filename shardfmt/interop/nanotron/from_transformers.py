"""From a model's `config.json` to the settings with which nanotron computes the same."""

from collections.abc import Iterator

from shardfmt.errors import DamagedError, UnsupportedError, itemize, list_some
from shardfmt.format.strict_json import Json, count, field, reading_file, short_repr
from shardfmt.interop.families.architecture import Architecture
from shardfmt.interop.families.config import CONFIG, Config
from shardfmt.interop.families.layouts import ATTENTION, MLP
from shardfmt.interop.families.table import model_type
from shardfmt.interop.nanotron.to_transformers import COMMON_SETTINGS, EXPERT_SIZES, SIZES

# The families that differ from nanotron's models, if at all, by settings that `_obstacles` looks at.
_FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen2_moe", "smollm3")

_QKV_BIAS = ATTENTION + ".q_proj.bias"
_OTHER_BIASES = (ATTENTION + ".o_proj.bias", MLP + ".down_proj.bias")


def nanotron_settings(architecture: Architecture, location: str) -> Config:
    """The content of `model_config.json`: that of nanotron's Llama where that will do, or else of its Qwen2.

    Args:
        location: Where the model's config is, for messages.

    Raises:
        UnsupportedError: Neither of them computes the same.
        DamagedError: A setting is malformed.
    """
    with reading_file(location):
        obstacles = list(_obstacles(architecture))
        if not obstacles:
            return _translate(architecture)
    raise UnsupportedError(itemize("nanotron would compute something else with this model", obstacles))


def _translate(architecture: Architecture) -> Config:
    stated = architecture.settings
    settings = {key: stated[key] for key in SIZES}
    settings |= {key: stated.get(key, default) for key, default in COMMON_SETTINGS.items()}
    settings |= {
        "num_key_value_heads": architecture.heads.keys,
        "vocab_size": architecture.vocabulary,
        "tie_word_embeddings": architecture.tied,
        "rope_theta": _number(_rope(stated).get("rope_theta", stated["rope_theta"]), "rope_theta"),
        "rope_interleaved": False,
        # nanotron takes this for a row of each tp rank's shard. It would freeze other tokens, or fail.
        "pad_token_id": None,
    }
    for key in ("bos_token_id", "eos_token_id"):
        settings[key] = _one_token(settings[key], COMMON_SETTINGS[key])

    beyond_llama = {key: value for key, value in _qwen2_settings(architecture).items() if value}
    if beyond_llama:
        return {"is_qwen2_config": True, **settings, **beyond_llama}
    return {"is_llama_config": True, **settings}


def _number(stated: Json, what: str) -> float:
    if type(stated) not in (int, float):
        raise DamagedError(f"{what} must be a number, not {short_repr(stated)}")
    return float(stated)


def _one_token(stated: Json, default: Json) -> Json:
    """nanotron takes exactly one number, where transformers also takes several or none."""
    if isinstance(stated, list):
        stated = next(iter(stated), None)
    return default if stated is None else stated


def _qwen2_settings(architecture: Architecture) -> Config:
    """The settings that only nanotron's Qwen2 has."""
    stated = architecture.settings
    settings: Config = {
        "attention_bias": architecture.parameters[_QKV_BIAS].present,
        "no_rope_layer": _no_rope_interval(architecture),
    }
    if any(_windowed_layers(architecture)):
        settings["sliding_window_size"] = stated["sliding_window"]
    if _rope_type(stated) == "linear":
        settings["rope_seq_len_interpolation_factor"] = _number(
            _rope(stated).get("factor"), "the factor of RoPE"
        )
    if architecture.expert_layers:
        settings["moe_config"] = {
            **{key: stated[key] for key in EXPERT_SIZES},
            "top_k": stated["num_experts_per_tok"],
            "layers": architecture.expert_layers,
            "enable_shared_expert": True,
        }
    return settings


def _obstacles(architecture: Architecture) -> Iterator[str]:
    stated, heads = architecture.settings, architecture.heads
    kind = model_type(architecture.config)
    if kind not in _FAMILIES:
        yield f"it is a {kind}, and nanotron's Llama and Qwen2 can stand in only for {list_some(_FAMILIES)}"
        return
    if heads.queries * heads.size != architecture.hidden:
        yield f"head_dim is {heads.size}, and nanotron always divides the hidden size among the heads"
    if any(architecture.parameters[bias].present for bias in _OTHER_BIASES):
        yield "nanotron has biases only on q, k and v"
    if _rope_type(stated) not in ("default", "linear"):
        yield (
            f"it scales RoPE as {short_repr(_rope_type(stated))}, and nanotron knows only linear scaling. To "
            f"train it without, take the scaling out of {CONFIG}"
        )
    if _rope(stated).get("partial_rotary_factor", stated.get("partial_rotary_factor", 1)) != 1:
        yield "RoPE rotates only a part of each head"
    if architecture.expert_layers and stated.get("norm_topk_prob"):
        yield "its router normalises the weights of the chosen experts"

    interval = _no_rope_interval(architecture)
    uses_rope = _rope_layers(architecture)
    if interval and (
        uses_rope != _every_but(interval, architecture.layers) or architecture.layers % interval
    ):
        yield "its layers without RoPE are not every n-th one, for an n that divides the number of layers"
    windowed = _windowed_layers(architecture)
    if any(windowed) and windowed != uses_rope:
        yield "only some layers have a sliding window, and nanotron gives one to all layers with RoPE"


def _rope(stated: Config) -> Config:
    """transformers 5 keeps all settings of RoPE together. Earlier releases keep only its scaling apart."""
    rope = stated.get("rope_scaling") or stated.get("rope_parameters")
    return rope if isinstance(rope, dict) else {}


def _rope_type(stated: Config) -> Json:
    rope = _rope(stated)
    return rope.get("rope_type", rope.get("type", "default"))


def _every_but(interval: int, layers: int) -> list[bool]:
    """True for each layer, except every `interval`-th."""
    return [(layer + 1) % interval != 0 for layer in range(layers)]


def _rope_layers(architecture: Architecture) -> list[bool]:
    """For each layer, whether it applies RoPE."""
    stated, layers = architecture.settings, architecture.layers
    if model_type(architecture.config) != "smollm3":
        return [True] * layers
    if stated.get("no_rope_layers"):
        return [bool(flag) for flag in field(stated, "no_rope_layers", list)[:layers]]
    return _every_but(count(stated["no_rope_layer_interval"], "no_rope_layer_interval", least=1), layers)


def _no_rope_interval(architecture: Architecture) -> int | None:
    uses_rope = _rope_layers(architecture)
    return None if all(uses_rope) else uses_rope.index(False) + 1


def _windowed_layers(architecture: Architecture) -> list[bool]:
    """For each layer, whether its attention has a sliding window."""
    stated, layers = architecture.settings, range(architecture.layers)
    kind = model_type(architecture.config)
    if kind == "llama" or not stated.get("sliding_window"):
        return [False for _ in layers]
    if kind in ("mistral", "phi3"):
        return [True for _ in layers]
    if not stated.get("use_sliding_window"):
        return [False for _ in layers]
    if stated.get("layer_types"):
        return [layer_type == "sliding_attention" for layer_type in field(stated, "layer_types", list)]
    if kind == "smollm3":
        return [not rope for rope in _rope_layers(architecture)]
    first_windowed = field(stated, "max_window_layers", int, 28)
    if kind == "qwen2_moe":
        return [layer % 2 == 0 and layer < first_windowed for layer in layers]
    return [layer >= first_windowed for layer in layers]
