"""The contents of one model's folder: its weights with each tie once, and a config that agrees with them."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from shardfmt.engine.cast import cast_chunks
from shardfmt.engine.offline.folder import OutputFile
from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.dtypes import DType
from shardfmt.interop.families.config import CONFIG, Config
from shardfmt.interop.hf import files
from shardfmt.interop.hf.read import first_weight_file
from shardfmt.interop.hf.write import HfModel, json_file
from shardfmt.interop.models.checked import CheckedModel
from shardfmt.interop.quantized import quantized_keys
from shardfmt.interop.streamed import StreamedTensor

_DTYPE_KEYS = ("dtype", "torch_dtype")  # since transformers 4.56, and before
_WEIGHTS_FILE_KEY = "transformers_weights"  # names the source's file, which an export does not keep
HEAD_KEY = re.compile(r"(?:^|[._])(?:head|embed_out|output|output_layer|predictions\.decoder)\.[a-z]+$")
_TABLE_KEY = re.compile(r"embed|wte|shared\.weight")
_DIFFUSERS_LORA_FILE = f"{files.DIFFUSERS_LORA_STEM}.safetensors"
_LORA_FACTOR = re.compile(r"^(unet|transformer|text_encoder\w*)\..*\.lora(_A|_B|\.down|\.up)\.")


class PublishOptions(NamedTuple):
    """What an export was asked for."""

    dtype: DType | None
    max_file_bytes: int
    window: int
    """The bytes that may be read at a time."""
    merge_adapter: bool = False
    base: Source | None = None
    """The model to merge an adapter into, where its checkpoint does not hold that."""


def whole_model(source: Source, checked: CheckedModel, options: PublishOptions) -> HfModel:
    """A model with no adapter."""
    keys = keys_to_write(checked)
    tensors = {key: streamed(source, checked.tensors[key], options.window) for key in keys}
    model = finish_model(checked, tensors, companion_files(source, without=files.ADAPTER_CONFIG), options)
    file, metadata = first_weight_file(source)
    model.metadata = metadata | files.lora_metadata(source)
    is_only_lora = checked.config is None and all(map(_LORA_FACTOR.search, keys))
    if is_only_lora or files.LORA_METADATA_KEY in model.metadata or file == _DIFFUSERS_LORA_FILE:
        # Such a file is all that diffusers needs, so nothing is absent.
        return dataclasses.replace(model, stem=files.DIFFUSERS_LORA_STEM, notices=checked.notices)
    return model


def keys_to_write(checked: CheckedModel, apart: Collection[str] = ()) -> list[str]:
    """Of the names of a tied tensor, those are left out that transformers will tie again.

    The keys in `apart` are no longer tied to any other, and are not considered.
    """
    keys_by_tensor: dict[str, list[str]] = {}
    for key, tensor in checked.tensors.items():
        if key not in apart:
            keys_by_tensor.setdefault(tensor.name, []).append(key)

    written, dropped, copied = [], [], []
    for keys in keys_by_tensor.values():
        kept, *others = sorted(keys, key=lambda key: bool(HEAD_KEY.search(key)))
        written.append(kept)
        for key in others:
            is_table = HEAD_KEY.search(key) or _TABLE_KEY.search(key)
            if checked.config is None or (checked.is_tied and is_table):
                dropped.append(key)
            else:
                written.append(key)
                copied.append(key)
    if dropped and checked.config is None:
        checked.notices.append(
            f"{list_some(dropped)}: tied, so left out; the model must tie them again when it loads"
        )
    if copied:
        checked.notices.append(
            f"{list_some(copied)}: tied in the source but not by {CONFIG}, so written as copies"
        )
    return written


def finish_model(
    checked: CheckedModel,
    tensors: dict[str, StreamedTensor],
    companions: dict[str, OutputFile],
    options: PublishOptions,
) -> HfModel:
    """Cast the tensors, and bring the config into line with them."""
    tensors = cast_tensors(tensors, options)
    config = checked.config
    is_diffusers = config is not None and "_class_name" in config
    if config is not None and config.get("quantization_config") and options.dtype is not None:
        raise UsageError("the model is quantized, and a cast would not undo that; export it with no dtype")
    if config is not None and not is_diffusers:  # a config of diffusers states no dtype
        config = _with_dtype(checked, config, tensors, options.dtype)
    if config is not None and _WEIGHTS_FILE_KEY in config:
        config = {key: value for key, value in config.items() if key != _WEIGHTS_FILE_KEY}
    if config is not None and (checked.is_config_new or config is not checked.config):
        companions[CONFIG] = json_file(CONFIG, config)

    uncast = [
        key for key, tensor in tensors.items() if tensor.dtype.floating and tensor.dtype != options.dtype
    ]
    if options.dtype is not None and uncast:
        checked.notices.append(f"{list_some(uncast, 3)}: part of a quantized weight, so not cast")

    stem = files.DIFFUSERS_STEM if is_diffusers else files.TRANSFORMERS_STEM
    notices = [*checked.notices, *_absences(companions, needs_tokenizer=not is_diffusers)]
    return HfModel(stem, tensors, companions, notices)


def _with_dtype(
    checked: CheckedModel, config: Config, tensors: Mapping[str, StreamedTensor], asked: DType | None
) -> Config:
    """`config` with the dtype of the weights. transformers rounds them to the one that it states."""
    dtype = asked or _unstated_dtype(checked, config, tensors)
    if dtype is None:
        return config
    result = dict(config)
    for name, part in config.items():
        if name.endswith("_config") and isinstance(part, dict):  # a composite model's parts state their own
            result[name] = part | {key: dtype.name for key in _DTYPE_KEYS if key in part}
    keys = [key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS
    return result | dict.fromkeys(keys, dtype.name)


def _unstated_dtype(
    checked: CheckedModel, config: Config, tensors: Mapping[str, StreamedTensor]
) -> DType | None:
    """The dtype of the weights, if the config is new or states one that cannot hold them."""
    quantized = quantized_keys(tensors)
    dtypes = [tensor.dtype for key, tensor in tensors.items() if key not in quantized]
    dtypes = [dtype for dtype in dtypes if dtype.floating and dtype.bits >= 16]
    if not dtypes or config.get("quantization_config"):
        return None
    if checked.found and checked.found.trainer:
        return dtypes[0]
    stated = next((config[key] for key in _DTYPE_KEYS if config.get(key)), None)
    if stated not in ("float16", "bfloat16") or any(dtype.name == stated for dtype in dtypes):
        return None
    checked.notices.append(f"the weights are {dtypes[0].name}, so {CONFIG} now says that and not {stated}")
    return dtypes[0]


def _absences(companions: Collection[str], needs_tokenizer: bool) -> Iterator[str]:
    if CONFIG not in companions:
        yield (
            f"the source has no {CONFIG}, without which transformers cannot load the folder; export again "
            "with one attached, so that the names and shapes are checked against it"
        )
    if needs_tokenizer and not files.has_tokenizer(companions):
        yield (
            "the source has no tokenizer; give one with the option tokenizer, or add its files to the folder"
        )


def streamed(source: Source, tensor: TensorInfo, window: int) -> StreamedTensor:
    return StreamedTensor(tensor.dtype, tensor.shape, partial(source.stream, tensor, None, window))


def cast_tensors(tensors: Mapping[str, StreamedTensor], options: PublishOptions) -> dict[str, StreamedTensor]:
    """The floating-point tensors in the dtype that was asked for, apart from quantized ones and scales."""

    def chunks(key: str, tensor: StreamedTensor, dtype: DType) -> Iterator[memoryview]:
        return cast_chunks(tensor.data(), tensor.dtype, dtype, key, options.window)

    result = dict(tensors)
    quantized = quantized_keys(tensors)
    for key, tensor in tensors.items():
        if options.dtype is not None and tensor.dtype.floating and key not in quantized:
            result[key] = StreamedTensor(
                options.dtype, tensor.shape, partial(chunks, key, tensor, options.dtype)
            )
    return result


def companion_files(source: Source, without: str) -> dict[str, OutputFile]:
    """The attached config and tokenizer as files to write, but for one name."""
    return {name: files.attached_file(source, name) for name in files.companions(source) if name != without}
