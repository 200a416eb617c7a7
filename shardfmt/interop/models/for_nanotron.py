"""Shows a model of transformers, or of another trainer, as if nanotron had saved its weights."""

import dataclasses
import json
from collections.abc import Iterator

import yaml

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import Blob, TensorInfo
from shardfmt.interop.families.architecture import Architecture
from shardfmt.interop.families.assembly import assemblies
from shardfmt.interop.families.config import CONFIG, Config, read_config
from shardfmt.interop.families.convert import ConvertedTensors, StoredModel
from shardfmt.interop.families.layouts import ModelLayout
from shardfmt.interop.families.table import model_type
from shardfmt.interop.model_weights import find_weights
from shardfmt.interop.models.checked import check_model
from shardfmt.interop.models.views import with_tensors
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.family import nanotron_layout
from shardfmt.interop.nanotron.from_transformers import nanotron_settings
from shardfmt.interop.nanotron.model import EMBEDDING, HEAD
from shardfmt.layout import Hint, Rule

_RUN_CONFIG_HEADING = "# Copy these sections into the config of your run.\n"


def for_nanotron(source: Source, destination: str, window: int) -> Source:
    """`source` with its weights in nanotron's layout, and the settings that start a run from them.

    A checkpoint that has nanotron's settings already, or has none at all, is given back as it is.

    Args:
        destination: Where the folder will be written, for `config.yaml`.
        window: The bytes that may be read at a time.

    Raises:
        UsageError: nanotron has no model that computes the same.
        MismatchError: The weights do not fit their config.
    """
    catalogue = source.catalogue
    if paths.MODEL_CONFIG in catalogue.attachments or paths.weight_name(EMBEDDING) in catalogue.tensors:
        return source
    weights = find_weights(source)
    checked = check_model(source, weights.tensors, window)
    if checked.found is None:
        _refuse_unknown(source)
        return source

    stored = checked.found.stored
    settings = nanotron_settings(stored.architecture, f"the {CONFIG} of {source.url}")
    settings["tie_word_embeddings"] = checked.is_tied
    layout = nanotron_layout(rope_interleaved=False)
    converted = stored.in_layout(layout)
    if checked.is_tied:
        converted.tensors[HEAD] = converted.tensors[EMBEDDING]
    elif HEAD not in converted.tensors:
        raise UsageError(f"{source.url} has no language-model head, and nanotron trains only with one")

    run_config = _run_config(settings, converted.tensors[EMBEDDING], destination)
    attachments = {name: blob for name, blob in catalogue.attachments.items() if name != CONFIG}
    attachments[paths.MODEL_CONFIG] = Blob(paths.MODEL_CONFIG, data=json.dumps(settings).encode())
    attachments[paths.RUN_CONFIG] = Blob(paths.RUN_CONFIG, data=run_config)
    notices = [*catalogue.notices, *weights.left_behind(catalogue), *checked.notices]
    notices += _notices(stored, converted)
    mesh = tuple((axis, size) for axis, size in catalogue.mesh if axis in ("pp", "dp", "tp"))
    result = dataclasses.replace(
        catalogue,
        values={},
        containers={},
        metadata=None,
        attachments=attachments,
        mesh=mesh,
        notices=notices,
    )
    return source.view(with_tensors(result, _with_rules(stored.architecture, layout, converted)))


def _refuse_unknown(source: Source) -> None:
    config = read_config(source)
    if config is None:
        return
    what = "quantized" if config.get("quantization_config") else f"a {model_type(config)}"
    raise UsageError(
        f"{source.url} cannot be written for nanotron: by its {CONFIG} it is {what}, and nanotron has no "
        "such model; use the format shardfmt"
    )


def _with_rules(
    architecture: Architecture, layout: ModelLayout, converted: ConvertedTensors
) -> dict[str, TensorInfo]:
    """The tensors under their names in the catalogue, each with the rule by which nanotron splits it."""
    tensors = {}
    for key, assembly in assemblies(architecture, layout).items():
        if key not in converted.tensors:
            continue
        rules: tuple[Rule, ...] = ()
        if assembly.split is not None and ".experts." not in key:  # every tp rank has all routed experts
            rules = (assembly.split,)
        tensors[paths.weight_name(key)] = converted.tensors[key]._replace(hint=Hint((("tp", 1),), rules))
    return tensors


def _run_config(settings: Config, embedding: TensorInfo, destination: str) -> bytes:
    """The sections of a run's config that must agree with the folder. The writer fills in the sizes."""
    model = {
        "dtype": embedding.dtype.name,
        "init_method": {"path": destination},
        "make_vocab_size_divisible_by": 1,
        "model_config": settings,
    }
    sections = {"model": model, "parallelism": {"dp": 1, "pp": 1, "tp": 1}}
    return (_RUN_CONFIG_HEADING + yaml.safe_dump(sections)).encode()


def _notices(stored: StoredModel, converted: ConvertedTensors) -> Iterator[str]:
    used = converted.used()
    if unused := [key for key in stored.tensors if key not in used]:
        yield f"left behind, since nanotron's model has no place for them: {list_some(unused)}"
    if stored.architecture.settings.get("pad_token_id") is not None:
        yield "pad_token_id is left out: nanotron would freeze that row of every tp rank's embedding"
    stops = stored.architecture.settings.get("eos_token_id")
    if isinstance(stops, list) and len(stops) > 1:
        yield f"nanotron takes one eos_token_id, so of {stops} it gets the first"
