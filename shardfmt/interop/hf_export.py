"""The files of a Hugging Face folder, made from a checkpoint's weights."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from shardfmt.engine.cast import cast_chunks
from shardfmt.engine.output import OutputFile, small_file
from shardfmt.engine.source import Source
from shardfmt.errors import UsageError, some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import Json
from shardfmt.interop.hf import INDEX, WEIGHTS
from shardfmt.interop.hf_config import COMPANION, CONFIG, Config, read_config, ties_head
from shardfmt.interop.hf_nanotron import EMBEDDING, from_nanotron
from shardfmt.interop.safetensors_files import WholeTensor, safetensors_chunks

_DTYPE_KEYS = ("dtype", "torch_dtype")  # since transformers 4.56, and before
_HEAD_KEY = re.compile(r"(?:^|[._])(?:head|embed_out|output|output_layer|predictions\.decoder)\.[a-z]+$")
_TABLE_KEY = re.compile(r"embed|wte|shared\.weight")

# Upper bounds on a header: its length, metadata and padding; and an entry but for its key and shape.
_HEADER_BYTES = 104
_ENTRY_BYTES = 96


class Folder(NamedTuple):
    files: list[OutputFile]
    """The last is the one by which transformers finds the weights."""
    tensors: int
    notices: list[str]


def hf_folder(
    source: Source, weights: Mapping[str, TensorInfo], dtype: DType | None, file_bytes: int, window: int
) -> Folder:
    """`weights` has each parameter's name within the model, tied ones under every name."""
    attachments = source.catalogue.attachments
    companions = {name: source.blob(blob) for name, blob in attachments.items() if COMPANION.fullmatch(name)}
    config: Config | None
    if EMBEDDING in weights:
        tensors, config, notices = from_nanotron(source, weights, window)
        companions[CONFIG] = _json(_with_dtype(config, dtype or tensors[0].dtype))
    else:
        config = read_config(source)
        tensors, notices = _stored_tensors(source, weights, config, window)
        if config is not None and dtype is not None:
            companions[CONFIG] = _json(_with_dtype(config, dtype))
    if dtype is not None:
        tensors = [_cast(tensor, dtype, window) for tensor in tensors]
    small = [small_file(name, data) for name, data in companions.items()]
    notices += _absences(source, companions)
    return Folder([*small, *_weight_files(tensors, file_bytes)], len(tensors), notices)


def _stored_tensors(
    source: Source, weights: Mapping[str, TensorInfo], config: Config | None, window: int
) -> tuple[list[WholeTensor], list[str]]:
    """Of the names of a tied tensor, those are left out that transformers will tie again."""
    names: dict[str, list[str]] = {}
    for key, tensor in weights.items():
        names.setdefault(tensor.name, []).append(key)
    tensors, dropped, copied = [], [], []
    for keys in names.values():
        kept, *others = sorted(keys, key=lambda key: bool(_HEAD_KEY.search(key)))
        dropped += [key for key in others if _is_tied_again(key, config)]
        copies = [key for key in others if not _is_tied_again(key, config)]
        copied += copies
        tensor = weights[kept]
        chunks = partial(source.stream, tensor, None, window)
        tensors += [WholeTensor(key, tensor.dtype, tensor.shape, chunks) for key in (kept, *copies)]
    notices = []
    if dropped and config is None:
        notices.append(f"{some(dropped)}: tied, so left out; the model must tie them again when it loads")
    if copied:
        notices.append(f"{some(copied)}: tied in the source but not by {CONFIG}, so written as copies")
    return tensors, notices


def _is_tied_again(key: str, config: Config | None) -> bool:
    return config is None or (ties_head(config) and bool(_HEAD_KEY.search(key) or _TABLE_KEY.search(key)))


def _with_dtype(config: Config, dtype: DType) -> Config:
    """`config` with the dtype stated, also in the parts of a composite model that state their own."""
    if config.get("quantization_config"):
        raise UsageError("the model is quantized, and a cast would not undo that; export it with no dtype")

    def stated(part: Json) -> Json:
        keys = [key for key in _DTYPE_KEYS if key in part] if isinstance(part, dict) else []
        return {**part, **dict.fromkeys(keys, dtype.name)} if keys else part

    keys = [key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS
    parts = {key: stated(part) if key.endswith("_config") else part for key, part in config.items()}
    return {**parts, **dict.fromkeys(keys, dtype.name)}


def _json(record: Json) -> bytes:
    return json.dumps(record, indent=2, sort_keys=True).encode() + b"\n"


def _cast(tensor: WholeTensor, dtype: DType, window: int) -> WholeTensor:
    if not tensor.dtype.floating:
        return tensor
    return tensor._replace(
        dtype=dtype, chunks=lambda: cast_chunks(tensor.chunks(), tensor.dtype, dtype, tensor.key, window)
    )


def _absences(source: Source, companions: Mapping[str, bytes]) -> Iterator[str]:
    if CONFIG not in companions:
        yield f"the source has no {CONFIG}; add one, or transformers cannot load the folder"
    if not any(re.search(r"token|vocab|\.model", name) for name in companions):
        yield "the source has no tokenizer; add its files to the folder before you publish it"
    if rest := [name for name in source.catalogue.attachments if name not in companions]:
        yield f"the attached {some(rest)}: no config or tokenizer files of transformers, so left behind"


def _weight_files(tensors: Sequence[WholeTensor], file_bytes: int) -> list[OutputFile]:
    shards = _shards(tensors, file_bytes)
    if len(shards) == 1:
        return [OutputFile(WEIGHTS, *safetensors_chunks(tensors))]
    named = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)},
        "weight_map": {tensor.key: name for name, shard in named.items() for tensor in shard},
    }
    files = [OutputFile(name, *safetensors_chunks(shard)) for name, shard in named.items()]
    return [*files, small_file(INDEX, _json(index))]


def _shards(tensors: Sequence[WholeTensor], file_bytes: int) -> list[list[WholeTensor]]:
    """Fill files in order. A tensor that is larger than the cap gets a file to itself."""
    shards: list[list[WholeTensor]] = []
    used = 0
    for tensor in tensors:
        size = tensor.nbytes + len(json.dumps([tensor.key, tensor.shape])) + _ENTRY_BYTES
        if not shards or used + size > file_bytes:
            shards.append([])
            used = _HEADER_BYTES
        shards[-1].append(tensor)
        used += size
    return shards
