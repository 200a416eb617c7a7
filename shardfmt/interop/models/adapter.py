"""Tells a PEFT adapter's tensors from those of the model that it adapts."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import MismatchError, UnsupportedError, UsageError, itemize, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.strict_json import Json, expect, short_repr
from shardfmt.interop.families.config import CONFIG, Config, read_config
from shardfmt.interop.hf.files import ADAPTER_CONFIG, PEFT_STEM
from shardfmt.interop.model_weights import frozen_keys
from shardfmt.interop.models.find import find_model
from shardfmt.interop.models.wrappers import has_no_head, outer_prefix, starts_at_top, without_torch_wrappers

PEFT_PREFIX = "base_model.model."
BASE_LAYER = ".base_layer."

# In memory, each of these is a dict of adapters. In a file, the adapter's name is left out.
_PARTS = "lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector|ia3_l|modules_to_save"
_IN_MEMORY = re.compile(
    rf"(?P<module>.+?)\.(?P<part>{_PARTS})\.(?!(?:weight|bias)$)(?P<adapter>[^.]+)(?P<rest>\..+)?"
)
_ADAPTER_PART = re.compile(rf"\.(?:{_PARTS})(?:\.|$)")
_SAVED = re.compile(rf"(?P<module>.+?)\.(?P<part>{_PARTS})(?P<rest>\.weight|\.bias)?")
_FACTOR = re.compile(r"(.+\.lora_(?:embedding_)?)[AB](\.weight|)")
_BEFORE_LAYERS = re.compile(r"(.+\.|)model\.layers\.")
_BEFORE_PARTS = re.compile(r"(|.+?\.)(model\.)?(language_model|vision_tower|multi_modal_projector)\.")
_ORIGINAL = ".original_module."
_IN_MEMORY_TYPES = ("LORA", "IA3")
_DEFAULT_NAME = "default"


class Adapter(NamedTuple):
    """An adapter, with as much of the model under it as the checkpoint holds."""

    config: Config
    tensors: dict[str, TensorInfo]
    """By their keys in a PEFT folder."""
    base: dict[str, TensorInfo]
    """By the keys that they have in the model without PEFT."""
    outside: tuple[str, ...] = ()
    """The keys of what a module around the PeftModel holds besides."""
    is_top_known: bool = True
    """False if the keys may still begin with the name of a module around the model."""


def has_adapter_layers(keys: Iterable[str]) -> bool:
    """Whether some keys are those of layers that PEFT has put into a model."""
    return any(map(_is_adapter_layer, keys))


def _is_adapter_layer(key: str) -> bool:
    # LoRA layers that are somebody's own have neither of PEFT's marks.
    return BASE_LAYER in key or (PEFT_PREFIX in key and _ADAPTER_PART.search(key) is not None)


def find_adapter(source: Source, weights: Mapping[str, TensorInfo]) -> Adapter | None:
    """The adapter among `weights`, if any. They may be those of a PEFT folder or of a live model."""
    config = read_config(source, ADAPTER_CONFIG)
    if config is None:
        if has_adapter_layers(weights):
            raise UsageError(
                f"{source.url} holds a PEFT adapter but no {ADAPTER_CONFIG}, which alone tells how it is "
                "scaled. Write that with `model.peft_config[name].save_pretrained(folder)`, and attach it "
                "when you save"
            )
        return None

    prefix = _outer_module(source, weights)
    start = prefix or ""
    keys = {key.removeprefix(start): key for key in weights if key.startswith(start)}
    is_live = any(_IN_MEMORY.fullmatch(key) for key in keys) or any(_ORIGINAL in key for key in keys)
    if config.get("peft_type") not in _IN_MEMORY_TYPES and _has_adapter_name(keys):
        raise UnsupportedError(
            f"an adapter of the type {short_repr(config.get('peft_type'))} is exported only from a folder "
            f"that PEFT saved; from a live model, only {list_some(_IN_MEMORY_TYPES)} are"
        )
    if is_live:
        live = {key: weights[stored] for key, stored in keys.items()}
        adapter = _split_live(config, live, without_frozen=bool(source.catalogue.omitted))
    elif _is_saved_form(keys) or _is_other_kind_alone(source, config):
        adapter = Adapter(config, {key: weights[stored] for key, stored in keys.items()}, {})
    elif any(map(_ADAPTER_PART.search, keys)):
        # The state dict of an adapter that was added to a model lacks the prefix that PEFT looks for.
        adapter = Adapter(config, {PEFT_PREFIX + key: weights[stored] for key, stored in keys.items()}, {})
    elif _lie_in_pefts_file(weights):
        return Adapter(config, dict(weights), {})  # under names that are not known, so they stay as they are
    else:
        return None  # a model into which the adapter has been merged already
    _check_factors(source, adapter)
    inside = set(keys.values())
    outside = tuple(key for key in weights if key not in inside)
    return adapter._replace(outside=outside, is_top_known=prefix is not None)


def _is_other_kind_alone(source: Source, config: Config) -> bool:
    """The names of other kinds of adapter are not known, so only the lack of a model's config tells."""
    return config.get("peft_type") not in _IN_MEMORY_TYPES and CONFIG not in source.catalogue.attachments


def _lie_in_pefts_file(weights: Mapping[str, TensorInfo]) -> bool:
    return any(piece.file.startswith(PEFT_STEM) for tensor in weights.values() for piece in tensor.pieces)


def _is_saved_form(keys: Iterable[str]) -> bool:
    return any(key.startswith("base_model.") or key == "prompt_embeddings" for key in keys)


def _has_adapter_name(keys: Iterable[str]) -> bool:
    """Whether some key has the name that PEFT gives an adapter in memory, unless it is told another."""
    return any(f".{_DEFAULT_NAME}." in f"{key}." for key in keys)


def _outer_module(source: Source, weights: Mapping[str, TensorInfo]) -> str | None:
    """What a module around the adapted model puts before its names. None if the names do not tell."""
    outer = {key.partition(PEFT_PREFIX)[0] for key in weights if PEFT_PREFIX in key}
    if len(outer) > 1:
        raise UsageError(
            f"the weights hold several PEFT models, under {list_some(sorted(outer))}; exclude some"
        )
    return outer.pop() if outer else _prefix_of_added_adapter(source, weights)


def _prefix_of_added_adapter(source: Source, weights: Mapping[str, TensorInfo]) -> str | None:
    """A wrapper's prefix, where the adapter was added to the model itself and no PeftModel marks its top."""
    config = read_config(source, CONFIG) or {}
    adapted = list(filter(_ADAPTER_PART.search, weights))
    keys = [*weights, *without_torch_wrappers(frozen_keys(source.catalogue))]
    if found := find_model(source, weights):
        # Without the frozen weights, only the layers show where the model begins.
        before = _BEFORE_PARTS if found.stored.architecture.family.other_parts else _BEFORE_LAYERS
        starts = {match[1] for key in adapted if (match := before.match(key))}
        if found.prefix or (len(starts) == 1 and not has_no_head(config)):
            return found.prefix or starts.pop()
    if any(BASE_LAYER in key for key in keys) and (prefix := outer_prefix(keys, config)):
        return prefix
    return "" if starts_at_top(adapted, keys, config) else None


def _split_live(config: Config, weights: Mapping[str, TensorInfo], without_frozen: bool) -> Adapter:
    """Sorts a live model's tensors as PEFT's `save_pretrained` does."""
    # `add_adapter` of transformers and diffusers puts the layers into the model, with no PeftModel around it.
    tensors = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in weights.items()}
    found = {key: match for key in tensors if (match := _IN_MEMORY.fullmatch(key))}
    names = sorted({match["adapter"] for match in found.values()})
    if len(names) > 1:
        raise UsageError(f"the weights hold the adapters {list_some(names)}; exclude all but one")
    if unknown := [
        key for key in tensors if key not in found and any(f".{name}." in f"{key}." for name in names)
    ]:
        raise UnsupportedError(f"these parts of the adapter are not known: {list_some(unknown)}")

    saved = {_saved_key(match): tensors[key] for key, match in found.items()}
    rest = {key: tensor for key, tensor in tensors.items() if key not in found}
    adapted = {match["module"] for match in found.values()}
    saved |= {
        key: tensor for key, tensor in rest.items() if _is_trained_bias(key, config.get("bias"), adapted)
    }
    if without_frozen:
        # Whatever else was saved has been trained too, and PEFT loads it with the adapter. The scales of a
        # quantized weight lie below that weight's name, and are frozen with it.
        saved |= {
            key: tensor for key, tensor in rest.items() if ".weight." not in key and _ORIGINAL not in key
        }
        rest = {}

    base = {key.replace(BASE_LAYER, ".").replace(_ORIGINAL, "."): tensor for key, tensor in rest.items()}
    return Adapter(config, {PEFT_PREFIX + key: tensor for key, tensor in saved.items()}, base)


def _saved_key(match: re.Match[str]) -> str:
    module, part, rest = match["module"], match["part"], match["rest"] or ""
    if part == "modules_to_save":
        return module + rest
    if part == "lora_magnitude_vector":
        return f"{module}.{part}"
    return f"{module}.{part}{rest}"


def is_live_adapter_key(key: str) -> bool:
    """Whether a key of a live model is that of an adapter's own tensor."""
    return _IN_MEMORY.fullmatch(key) is not None


def live_adapter_name(keys: Iterable[str]) -> str:
    """What a live model calls its one adapter. Of several, it is the default one."""
    names = {match["adapter"] for key in keys if (match := _IN_MEMORY.fullmatch(key))}
    return names.pop() if len(names) == 1 else _DEFAULT_NAME


def live_key(key: str, config: Config, adapter: str) -> str:
    """The inverse of `_saved_key`: what a PeftModel calls a tensor of a PEFT folder."""
    if match := _SAVED.fullmatch(key):
        rest = ".weight" if match["part"] == "lora_magnitude_vector" else match["rest"] or ""
        return f"{match['module']}.{match['part']}.{adapter}{rest}"
    trained_whole = tuple(map(str, expect(config.get("modules_to_save") or [], list, "modules_to_save")))
    modules = key.split(".")
    for depth in range(1, len(modules)):
        module = ".".join(modules[:depth])
        if module.endswith(trained_whole):
            return f"{module}.modules_to_save.{adapter}.{'.'.join(modules[depth:])}"
    return key


def _is_trained_bias(key: str, policy: Json, adapted: set[str]) -> bool:
    if not key.endswith(".bias") or _ORIGINAL in key:
        return False
    if policy == "lora_only":
        return key.removesuffix(".base_layer.bias") in adapted
    return bool(policy == "all")


def setting_for(config: Config, module: str, key: str, pattern_key: str) -> Json:
    """A LoRA setting for one module: that of the first pattern which matches its name, or the common one."""
    patterns = expect(config.get(pattern_key) or {}, dict, f"{pattern_key} of {ADAPTER_CONFIG}")
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise UsageError(
                f"{pattern_key} of {ADAPTER_CONFIG} has the bad pattern {pattern!r}: {error}"
            ) from None
    return config.get(key, 8)  # PEFT's default for both the rank and alpha


def _check_factors(source: Source, adapter: Adapter) -> None:
    """PEFT would make up a factor that is missing. With a config from another run, it would fail on the
    shapes, or scale the adapter wrongly.
    """
    if adapter.config.get("peft_type") != "LORA" or adapter.config.get("target_parameters"):
        return
    problems = [f"missing: {key}" for key in _missing_factors(adapter.tensors)]
    for key, tensor in adapter.tensors.items():
        module, found, _ = key.removeprefix(PEFT_PREFIX).partition(".lora_A.")
        if not found:
            continue
        rank = setting_for(adapter.config, module, "r", "rank_pattern")
        if tensor.shape[:1] != (rank,):
            problems.append(f"{key} has the shape {tensor.shape}, and the config gives it the rank {rank}")
    if problems:
        raise MismatchError(
            itemize(f"the adapter in {source.url} does not fit {ADAPTER_CONFIG}", problems[:8])
        )


def _missing_factors(keys: Collection[str]) -> list[str]:
    factors = [match for key in keys if (match := _FACTOR.fullmatch(key))]
    if not factors:
        return ["every lora_A and lora_B"]
    pairs = [match[1] + letter + match[2] for match in factors for letter in "AB"]
    return [key for key in pairs if key not in keys]
