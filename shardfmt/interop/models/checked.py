"""Takes the prefixes of wrappers off a checkpoint's weights, and checks them against their config."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import PerRankValue, TensorInfo, UnreadableValue
from shardfmt.format.names import is_under
from shardfmt.interop.families.config import CONFIG, Config, read_config
from shardfmt.interop.families.table import ties_head
from shardfmt.interop.hf.read import HF
from shardfmt.interop.model_weights import weights_root
from shardfmt.interop.models.adapter import has_adapter_layers
from shardfmt.interop.models.find import FoundModel, find_model
from shardfmt.interop.models.wrappers import outer_prefix, without_torch_wrappers
from shardfmt.interop.trainers.models import DIFFUSERS

_EXTRA_STATE = re.compile(r"_extra_state(/|$)")


@dataclass
class CheckedModel:
    """A model as transformers or diffusers would save it, but with tied tensors under all their names."""

    tensors: dict[str, TensorInfo]
    config: Config | None
    is_config_new: bool = False
    """Whether `config` differs from the attached file."""
    found: FoundModel | None = None
    """None if the model is of no known family, so that its names and shapes could not be checked."""
    notices: list[str] = field(default_factory=list)

    @property
    def is_tied(self) -> bool:
        """Whether the consumer ties the head to the embedding. diffusers ties nothing."""
        return self.config is not None and "_class_name" not in self.config and ties_head(self.config)

    def change_config(self, **settings: object) -> None:
        """Change settings, also where a composite model states them again for its decoder."""
        config = {**(self.config or {}), **settings}
        if isinstance(decoder := config.get("text_config"), dict):
            config["text_config"] = {**decoder, **settings}
        self.config = config
        self.is_config_new = True


def check_model(source: Source, weights: Mapping[str, TensorInfo], window: int) -> CheckedModel:
    """The model that `weights` make up, in the layout in which its family is published.

    Raises:
        MismatchError: Its family is known, and the weights do not fit the config.
        UsageError: Some weights cannot be read, or several models are there.
    """
    refuse_unreadable_weights(source)
    plain = {key: weights[stored] for key, stored in without_torch_wrappers(weights).items()}
    if has_adapter_layers(plain):
        raise UsageError(
            f"{source.url} holds an adapter beside the weights; merge it first, by an export with "
            "merge_adapter"
        )
    found = find_model(source, plain)
    if found is None:
        return _unknown_model(source, plain)
    found.check(source)
    return _known_model(source, found, plain, window)


def refuse_unreadable_weights(source: Source) -> None:
    """A module's extra state is no weight, and may be left behind."""
    root = weights_root(source.catalogue)
    for name, value in source.catalogue.values.items():
        is_among_weights = is_under(name, [root]) if root else "/" not in name and "." in name
        if not is_among_weights or _EXTRA_STATE.search(name):
            continue
        if isinstance(value, UnreadableValue):
            raise UsageError(f"{name} is among the weights and cannot be read: {value.reason}")
        if isinstance(value, PerRankValue):
            raise UsageError(f"{name} is among the weights and differs from rank to rank; exclude it")


def _known_model(
    source: Source, found: FoundModel, plain: Mapping[str, TensorInfo], window: int
) -> CheckedModel:
    architecture = found.stored.architecture
    converted = found.stored.in_layout(architecture.family.layouts[0])
    tensors = {found.inner_key(key): tensor for key, tensor in converted.tensors.items()}
    extras = {found.inner_key(key): found.stored.tensors[key] for key in found.stored.unexplained()}
    model = CheckedModel(tensors | extras, architecture.config, found.trainer is not None, found)

    if found.trainer:
        model.notices += found.trainer.notices
        if CONFIG in source.catalogue.attachments and found.trainer.settings_name != CONFIG:
            model.notices.append(
                f"the attached {CONFIG} is left behind: the model's settings come from "
                f"{found.trainer.settings_name}"
            )
    model.notices += _wrapper_notices(found.prefix, plain)
    if unused := [key for key in extras if not key.startswith("score.")]:
        model.notices.append(
            f"{list_some(unused)}: kept, though {architecture.family.class_name} does not use them"
        )

    tables = [converted.tensors[key] for key in converted.tensors if converted.is_vocabulary(key)]
    if model.is_tied and len(tables) == 2 and not _are_equal(source, *tables, window=window):
        model.change_config(tie_word_embeddings=False)
        model.notices.append(f"the head differs from the embedding, so {CONFIG} no longer ties them")
    return model


def _wrapper_notices(prefix: str, keys: Iterable[str]) -> Iterator[str]:
    if prefix:
        yield f"the prefix {prefix!r} is a wrapper's, so it is taken off the names"
    if outside := [key for key in keys if not key.startswith(prefix)]:
        yield f"outside the model, so left behind: {list_some(outside)}"


def _are_equal(source: Source, first: TensorInfo, second: TensorInfo, *, window: int) -> bool:
    if first.name == second.name:
        return True
    if first.dtype != second.dtype:
        return False
    streams = [source.stream(tensor, None, window // 4) for tensor in (first, second)]
    return all(bytes(one) == bytes(other) for one, other in zip(*streams, strict=True))


def _unknown_model(source: Source, plain: dict[str, TensorInfo]) -> CheckedModel:
    config = read_config(source)
    model = CheckedModel(plain, config)
    if config is None or source.catalogue.format in (HF, DIFFUSERS):
        return model  # the names of a Hugging Face folder are its consumer's own
    if prefix := outer_prefix(plain, config):
        model.tensors = {key.removeprefix(prefix): plain[key] for key in plain if key.startswith(prefix)}
        model.notices += _wrapper_notices(prefix, plain)
    kind = config.get("_class_name") or config.get("model_type") or "model with no model_type"
    what = f"a quantized {kind}" if config.get("quantization_config") else f"a {kind}"
    model.notices.append(
        f"the parameters of {what} are not known here, so they were not checked against {CONFIG}"
    )
    return model
