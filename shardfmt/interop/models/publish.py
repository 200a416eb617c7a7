"""Makes the folder that transformers, diffusers or PEFT loads as the model in a checkpoint."""

import dataclasses
from typing import NamedTuple

from shardfmt.engine.offline.folder import OutputFile
from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, list_some
from shardfmt.format.optimizers import below
from shardfmt.interop.families.config import CONFIG
from shardfmt.interop.hf import files
from shardfmt.interop.hf.write import HfModel
from shardfmt.interop.model_weights import find_weights, weights_root
from shardfmt.interop.models.adapter import PEFT_PREFIX, Adapter, find_adapter
from shardfmt.interop.models.checked import check_model, refuse_unreadable_weights
from shardfmt.interop.models.json_files import with_plain_json
from shardfmt.interop.models.merged_model import merged_model
from shardfmt.interop.models.views import with_tensors
from shardfmt.interop.models.whole_model import (
    PublishOptions,
    cast_tensors,
    companion_files,
    streamed,
    whole_model,
)
from shardfmt.interop.models.wrappers import without_torch_wrappers


class PublishedFolder(NamedTuple):
    """The files to write, the number of tensors in them, and what the user should know."""

    files: list[OutputFile]
    """The last is the one by which the consumer recognises the folder."""
    tensors: int
    notices: list[str]


def publish(source: Source, options: PublishOptions) -> PublishedFolder:
    """The files of a Hugging Face folder for the weights of `source`. They are read as they are written.

    Raises:
        MismatchError: The weights do not fit their config.
        UsageError: The folder would not load as the same model for another reason.
    """
    if files.PIPELINE_INDEX in source.catalogue.attachments and not options.merge_adapter:
        folder = _publish_pipeline(source, options)
    else:
        folder = _publish_model(source, options)
    output, notices = with_plain_json(folder.files)
    return PublishedFolder(output, folder.tensors, [*folder.notices, *notices])


def _publish_model(source: Source, options: PublishOptions) -> PublishedFolder:
    weights = find_weights(source)
    plain = {key: weights.tensors[stored] for key, stored in without_torch_wrappers(weights.tensors).items()}
    adapter = find_adapter(source, plain)
    if adapter is None and options.merge_adapter:
        raise UsageError(f"{source.url} holds no PEFT adapter, so there is nothing to merge")
    if adapter is None:
        model = whole_model(source, check_model(source, plain, options.window), options)
    elif options.merge_adapter:
        model = merged_model(source, adapter, options)
    else:
        model = _adapter_alone(source, adapter, options)

    notices = [*weights.left_behind(source.catalogue), *model.notices]
    if adapter and adapter.outside:
        notices.append(f"outside the model, so left behind: {list_some(adapter.outside)}")
    used = {*model.companions, files.ADAPTER_CONFIG if adapter else files.LORA_METADATA}
    if rest := [name for name in source.catalogue.attachments if name not in used]:
        notices.append(f"attached files that this model does not use are left behind: {list_some(rest)}")
    return PublishedFolder(model.files(options.max_file_bytes), len(model.tensors), notices)


def _adapter_alone(source: Source, adapter: Adapter, options: PublishOptions) -> HfModel:
    refuse_unreadable_weights(source)
    if not adapter.is_top_known:
        raise _unknown_top(source, adapter)
    tensors = {key: streamed(source, tensor, options.window) for key, tensor in adapter.tensors.items()}
    # With a config.json beside the adapter, transformers would look for a whole model in the folder.
    model = HfModel(files.PEFT_STEM, cast_tensors(tensors, options), companion_files(source, without=CONFIG))
    if adapter.base:
        model.notices.append(
            f"only the adapter is written, not the {len(adapter.base)} tensors under it; merge_adapter gives "
            "one model of both"
        )
    return model


def _unknown_top(source: Source, adapter: Adapter) -> UsageError:
    """PEFT only warns of an adapter whose names fit none of its layers."""
    root = below(weights_root(source.catalogue), "")
    key = next(iter(adapter.tensors)).removeprefix(PEFT_PREFIX)
    first = key.partition(".")[0]
    return UsageError(
        f"the names of the adapter in {source.url}, such as {key}, do not show where the model begins, and "
        f"under a wrong name PEFT loads nothing. If they are the model's own, add --rename "
        f"'{root}={root}{PEFT_PREFIX}' to the export; if {first} is a module around it, --rename "
        f"'{root}{first}.={root}{PEFT_PREFIX}'"
    )


def _publish_pipeline(source: Source, options: PublishOptions) -> PublishedFolder:
    """A pipeline of diffusers: each model, tokenizer and scheduler has a folder of its own."""
    catalogue = source.catalogue
    names = [*catalogue.tensors, *catalogue.attachments]
    output: list[OutputFile] = []
    notices: list[str] = []
    tensors = 0
    for part in dict.fromkeys(name.partition("/")[0] for name in names if "/" in name):
        component = _component(source, part)
        if component.catalogue.tensors:
            folder = _publish_model(component, options)
            tensors += folder.tensors
            notices += [f"{part}: {notice}" for notice in folder.notices if "no tokenizer" not in notice]
            part_files = folder.files
        else:
            part_files = list(companion_files(component, without=files.ADAPTER_CONFIG).values())
        output += [file._replace(path=f"{part}/{file.path}") for file in part_files]

    output.append(files.attached_file(source, files.PIPELINE_INDEX))
    written = {file.path for file in output}
    rest = [name for name in catalogue.attachments if name not in written]
    rest += [name for name in catalogue.tensors if "/" not in name]
    if rest := [*rest, *catalogue.values]:
        notices.append(f"no part of the pipeline, so left behind: {list_some(rest)}")
    return PublishedFolder(output, tensors, notices)


def _component(pipeline: Source, part: str) -> Source:
    """One folder of a pipeline, as a checkpoint of its own."""
    catalogue, start = pipeline.catalogue, f"{part}/"
    tensors = {}
    for name in catalogue.names():
        if name.startswith(start) and (tensor := catalogue.tensor(name)):
            tensors[f"model/{name.removeprefix(start)}"] = tensor
    attachments = {
        name.removeprefix(start): blob
        for name, blob in catalogue.attachments.items()
        if name.startswith(start)
    }
    component = dataclasses.replace(catalogue, attachments=attachments, values={}, containers={})
    return pipeline.view(with_tensors(component, tensors))
