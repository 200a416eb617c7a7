"""Finds out which family a checkpoint's model is of, and in which layout it is stored."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from shardfmt.engine.read.source import Source
from shardfmt.errors import MismatchError, itemize, list_some
from shardfmt.format.catalogue import Catalogue, TensorInfo
from shardfmt.format.strict_json import reading_file
from shardfmt.interop.families.architecture import Architecture
from shardfmt.interop.families.assembly import stored_name
from shardfmt.interop.families.config import CONFIG, Config, config_location, read_config
from shardfmt.interop.families.convert import StoredModel, best_fit
from shardfmt.interop.families.layouts import EMBEDDING, TrainerModel
from shardfmt.interop.families.table import FAMILIES, Family, family_of
from shardfmt.interop.hf.files import ADAPTER_CONFIG
from shardfmt.interop.megatron import to_transformers as megatron
from shardfmt.interop.megatron.names import ARGS
from shardfmt.interop.models.wrappers import class_names, several_models
from shardfmt.interop.nanotron import to_transformers as nanotron
from shardfmt.interop.nanotron.paths import MODEL_CONFIG

# A model with no head has the modules of `model` at its top level.
_TRUNK = "model."
_SCORE = "score.weight"

# By the end of a class's name: the weight of its head, or None for that of a language model.
_HEADS = {
    "ForCausalLM": None,
    "ForConditionalGeneration": None,
    "ForSequenceClassification": _SCORE,
    "ForTokenClassification": _SCORE,
}

# Buffers that earlier releases of transformers saved, and that every release computes by itself.
_DERIVED_BUFFERS = ("rotary_emb.inv_freq", "embeddings.position_ids")


class TrainerLayout(NamedTuple):
    """A trainer that stores models under names of its own."""

    settings: str
    """The attachment or the value in which it records the model's settings."""
    describe: Callable[[Source, Mapping[str, TensorInfo]], TrainerModel | None]


TRAINERS = (
    TrainerLayout(MODEL_CONFIG, nanotron.describe_model),
    TrainerLayout(ARGS, megatron.describe_model),
)


class FoundModel(NamedTuple):
    """A model of a known family among a checkpoint's weights."""

    stored: StoredModel
    prefix: str = ""
    """What a module around the model puts before its names."""
    is_trunk: bool = False
    """Whether it was saved from the class that has no head, whose names lack `model.`."""
    trainer: TrainerModel | None = None
    """None if the model is in one of transformers' layouts."""

    def inner_key(self, key: str) -> str:
        """A key of a layout, as the model's own class has it."""
        return key.removeprefix(_TRUNK) if self.is_trunk else key

    def outer_key(self, key: str) -> str:
        """A key of a layout, as it is among the checkpoint's weights."""
        return self.prefix + self.inner_key(key)

    def check(self, source: Source) -> None:
        """Refuse weights that are not those of the model that the config describes."""
        classes = class_names(self.stored.architecture.config)
        heads = [head for ending, head in _HEADS.items() if any(name.endswith(ending) for name in classes)]
        is_language_model = None in heads
        if not classes:  # a config names its class only once `save_pretrained` has written it
            is_language_model = not self.is_trunk and _SCORE not in self.stored.tensors
        problems = list(self.stored.problems(needs_head=is_language_model))
        problems += [f"missing: {head}" for head in heads if head and head not in self.stored.tensors]
        if strays := self._strays():
            problems.append(f"it has no place for {list_some(map(self.inner_key, strays))}")
        if problems and source.catalogue.omitted:
            problems.append("the checkpoint was saved without its frozen parameters")
        if problems:
            settings = self.trainer.settings_name if self.trainer else CONFIG
            headline = (
                f"the weights of {source.url} do not fit {settings}, so they would load as another model. "
                "Mend the config, choose weights with only, exclude or rename, or export safetensors"
            )
            raise MismatchError(itemize(headline, problems))

    def _strays(self) -> list[str]:
        """Tensors inside the model that it would not use. A further head beside it does no harm."""
        unexplained = [key for key in self.stored.unexplained() if not key.endswith(_DERIVED_BUFFERS)]
        if self.trainer:
            return unexplained
        modules = {key.partition(".")[0] for key in self.stored.assemblies}
        return [key for key in unexplained if key.partition(".")[0] in modules]


def may_hold_model(catalogue: Catalogue) -> bool:
    """Whether a checkpoint has any record of the settings of a model or an adapter. This reads nothing."""
    records = (CONFIG, ADAPTER_CONFIG, *(trainer.settings for trainer in TRAINERS))
    return any(name in catalogue.attachments or name in catalogue.values for name in records)


def find_model(source: Source, weights: Mapping[str, TensorInfo]) -> FoundModel | None:
    """The model that `weights` make up. None if it is quantized, or of no family in the table.

    The weights need not be complete, or fit the config: `FoundModel.check` tells that.
    """
    for trainer in TRAINERS:
        if described := trainer.describe(source, weights):
            return _trainer_model(source, described, weights)

    config = read_config(source)
    if config is None or config.get("quantization_config"):
        return None
    family = family_of(config)
    if family is None or not _is_stock_class(config):
        return None
    with reading_file(config_location(source)):
        architecture = Architecture(family, config)

    prefix, is_trunk = _locate(family, weights)
    start = _TRUNK if is_trunk else ""
    inside = {start + key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}
    return FoundModel(_with_tie(best_fit(architecture, inside)), prefix, is_trunk)


def _trainer_model(source: Source, described: TrainerModel, weights: Mapping[str, TensorInfo]) -> FoundModel:
    family = FAMILIES[described.config["model_type"]]
    config = {"architectures": [family.class_name], **described.config}
    with reading_file(f"{described.settings_name} of {source.url}"):
        architecture = Architecture(family, config)
    return FoundModel(_with_tie(StoredModel(architecture, described.layout, weights)), trainer=described)


def _with_tie(stored: StoredModel) -> StoredModel:
    """`stored` with both names of a tied embedding, of which a file need hold only one."""
    keys = [key for key, assembly in stored.assemblies.items() if assembly.is_vocabulary]
    present = [key for key in keys if key in stored.tensors]
    if not stored.architecture.tied or len(present) != 1:
        return stored
    tensors = {**stored.tensors, **dict.fromkeys(keys, stored.tensors[present[0]])}
    return StoredModel(stored.architecture, stored.layout, tensors)


def _is_stock_class(config: Config) -> bool:
    """Whether the model is built by its family's code. A class of its own may have any parameters."""
    classes = class_names(config)
    if "auto_map" in config and classes:
        family = family_of(config)
        return family is not None and family.class_name in classes
    return not classes or any(name.endswith(("Model", *_HEADS)) for name in classes)


def _locate(family: Family, keys: Collection[str]) -> tuple[str, bool]:
    """What comes before the model's own names, and whether those are the names of the class with no head."""
    embeddings = {name for layout in family.layouts if (name := stored_name(layout, EMBEDDING))}
    prefixes = _prefixes(keys, embeddings)
    is_trunk = False
    if not prefixes:
        prefixes = _prefixes(keys, {name.removeprefix(_TRUNK) for name in embeddings})
        is_trunk = bool(prefixes)
    if not prefixes or "" in prefixes:
        return "", is_trunk
    if len(prefixes) > 1:
        raise several_models(prefixes)
    return prefixes.pop(), is_trunk


def _prefixes(keys: Collection[str], endings: set[str]) -> set[str]:
    """The modules in which some key continues with one of `endings`."""
    found = set()
    for key in keys:
        prefixes = [key.removesuffix(ending) for ending in endings if f".{key}".endswith(f".{ending}")]
        if prefixes:
            found.add(min(prefixes, key=len))
    return found
