"""Takes out of parameter names what a trainer's wrappers have put into them."""

import re
from collections.abc import Collection, Iterable

from shardfmt.errors import UsageError, list_some
from shardfmt.interop.families.config import Config
from shardfmt.interop.families.table import model_type

# torch.compile, FSDP, activation checkpointing and Lightning's Fabric may wrap a module at any depth.
_INNER_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)
_DATA_PARALLEL = "module."

# Modules that transformers' models have at their top level, and never further down.
_HEADS = frozenset({"lm_head", "cls", "classifier", "score", "qa_outputs", "embed_out", "proj_out"})
_BEFORE_HEAD = re.compile(rf"(|.+?\.)({'|'.join(sorted(_HEADS))})\.")
_LANGUAGE_HEADS = ("lm_head.", "embed_out.", "proj_out.", "cls.predictions.")
# Classes whose heads may all be tied to weights of the trunk, so that a file can leave them out.
_TIED_HEAD = re.compile(r"(LM|LMHead\w*|Generation|PreTraining|2Text|Seq2Seq|ObjectDetection|MarianMTModel)$")
# Modules that begin the names of a model with no head.
_TRUNKS = frozenset({"embeddings", "encoder", "decoder", "shared", "wte", "embed_tokens", "word_embeddings"})
# Modules that may be the only one of a model, so that all its names start alike.
_ONLY_CHILDREN = frozenset(
    {"model", "transformer", "backbone", "encoder", "decoder", "text_model", "vision_model", "audio_model"}
    | {"audio_tower", "timm_model", "vision_encoder"}
)
# These families hold one whole model, just as a wrapper does.
_WRAPPING_FAMILIES = ("dpr", "embedding_gemma2", "shieldgemma2")
# How the names of layers start in most models, and hardly ever under a wrapper.
_LAYERS_AT_TOP = re.compile(
    r"((model\.)?layers|(transformer\.)?h|(en|de)coder\.(block|layers?)|\w+_blocks)\.\d+\."
    r"|model\.(language_model|vision_tower|multi_modal_projector)\.|(lm_head|mid_block)\."
)


def without_torch_wrappers(keys: Iterable[str]) -> dict[str, str]:
    """From each key, as it is without the wrappers of torch, to the key."""
    pairs = [(_INNER_WRAPPER.sub("", key), key) for key in keys]
    while pairs and all(plain.startswith(_DATA_PARALLEL) for plain, _ in pairs):
        pairs = [(plain.removeprefix(_DATA_PARALLEL), key) for plain, key in pairs]
    found: dict[str, str] = {}
    for plain, key in pairs:
        if found.setdefault(plain, key) != key:
            raise UsageError(f"{found[plain]} and {key} would both be the parameter {plain}; exclude one")
    return found


def outer_prefix(keys: Collection[str], config: Config) -> str:
    """What a module around the model, such as a LightningModule, puts before all names. It may be nothing.

    This is for models whose names the table of families does not give. A start that all names share counts
    as a wrapper's, unless models are known to have that as their only module.
    """
    if "auto_map" in config or model_type(config) in _WRAPPING_FAMILIES:
        return ""  # its own code may call its modules anything
    shared = _shared_modules(keys)
    if not shared:
        return _module_with_head(keys, config)
    prefix = _joined(shared)
    top_level = {key.removeprefix(prefix).partition(".")[0] for key in keys}
    if "_class_name" in config or top_level & _HEADS:
        return prefix  # a model of diffusers, and one with a head, has several modules at its top level

    if model_type(config) in top_level and len(top_level) > 1:
        return prefix  # the trunk under the name of its family, and a head of any name beside it
    if shared[-2:] in (["model", "decoder"], ["model", "language_model"]) and not has_no_head(config):
        return _joined(shared[:-2])  # as OPT has, once its tied head is left out
    if shared[-2:] == ["backbone", "encoder"] and "backbone_config" in config:
        return _joined(shared[:-2])
    if shared[-1] == "model" and _is_whole_model(keys, top_level, config):
        return prefix

    own = {*_ONLY_CHILDREN, model_type(config)}
    if "text_config" in config:
        own.add("language_model")  # its other parts may be turned off
    if shared[-1] in own:
        return _joined(shared[:-1])
    is_of_transformers = "model_type" in config and not all(module.isdigit() for module in top_level)
    return prefix if is_of_transformers or top_level & _TRUNKS else ""


def _joined(modules: Iterable[str]) -> str:
    return "".join(f"{module}." for module in modules)


def _is_whole_model(keys: Collection[str], top_level: set[str], config: Config) -> bool:
    """Whether what lies under `model.` is surely the model, and not a trunk whose tied head is left out."""
    if top_level & {"model", "transformer"} or any("_model.lm_head." in key for key in keys):
        return True
    classes = class_names(config)
    if not classes or model_type(config) == "dinov3_convnext":  # whose only module is `model`
        return has_no_head(config)
    return not any(map(_TIED_HEAD.search, classes))


def _module_with_head(keys: Collection[str], config: Config) -> str:
    """Where a wrapper holds more than the model, such as a loss's weights, a head beside a trunk shows it."""
    is_composite = any(isinstance(part, dict) and part.get("model_type") for part in config.values())
    has_own_trunk = any(key.partition(".")[0] in _TRUNKS for key in keys)
    if is_composite or has_own_trunk or "model_type" not in config:
        return ""
    parents = {match[1] for key in keys if (match := _BEFORE_HEAD.match(key))}
    trunks = _ONLY_CHILDREN | _family_names(config)
    starts = {module: tuple(f"{module}{trunk}." for trunk in trunks) for module in parents}
    models = [module for module in parents if any(key.startswith(starts[module]) for key in keys)]
    if not models or "" in parents:
        return ""
    if len(models) > 1:
        raise several_models(models)
    return models[0]


def several_models(prefixes: Iterable[str]) -> UsageError:
    return UsageError(
        f"the weights hold several models, under {list_some(sorted(prefixes))}; choose one with only or "
        "exclude"
    )


def starts_at_top(layer_keys: Collection[str], all_keys: Iterable[str], config: Config) -> bool:
    """Whether the names of some layers are recognisably those that the model itself has for them."""
    if any(key.startswith(_LANGUAGE_HEADS) for key in all_keys):
        return True
    tops = {key.partition(".")[0] for key in layer_keys}
    if "model" in tops and has_no_head(config):
        return False
    return tops <= _family_names(config) or all(map(_LAYERS_AT_TOP.match, layer_keys))


def _family_names(config: Config) -> set[str]:
    """What a model with a head may call its trunk: that of `xlm-roberta` is `roberta`."""
    return {model_type(config), *model_type(config).split("-")}


def _shared_modules(keys: Iterable[str]) -> list[str]:
    """The modules that all keys lie in, outermost first."""
    shared = []
    for modules in zip(*(key.split(".")[:-1] for key in keys), strict=False):
        if len(set(modules)) > 1:
            break
        shared.append(modules[0])
    return shared


def class_names(config: Config) -> list[str]:
    """The classes of transformers that a config says it was saved from."""
    classes = config.get("architectures")
    return [str(name) for name in classes] if isinstance(classes, list) else []


def has_no_head(config: Config) -> bool:
    classes = class_names(config)
    return bool(classes) and all(name.endswith("Model") and "Head" not in name for name in classes)
