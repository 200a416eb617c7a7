"""One unsharded file, of safetensors or of `torch.save`, streamed from any checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from shardfmt.engine.cast import cast_chunks
from shardfmt.engine.offline.folder import write_file
from shardfmt.engine.offline.job import Job, WriteReport
from shardfmt.engine.offline.shared_file import JointFile, write_jointly
from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import Catalogue, InlineValue, PerRankValue, TensorInfo, UnreadableValue
from shardfmt.format.dtypes import DType
from shardfmt.format.names import ancestors, unescape
from shardfmt.format.optimizers import optimizer_names
from shardfmt.format.strict_json import Json
from shardfmt.interop.hf.files import LORA_METADATA, lora_metadata
from shardfmt.interop.model_weights import Weights, find_weights
from shardfmt.interop.quantized import quantized_keys
from shardfmt.interop.single_file.index import INDEX_KEY, encode_index
from shardfmt.interop.single_file.safetensors import MODEL
from shardfmt.interop.single_file.state_dict import PlainState
from shardfmt.interop.streamed import FRAMEWORK, StreamedTensor, arrange
from shardfmt.interop.torch_save.flatten import Path
from shardfmt.interop.torch_save.write import torch_file_chunks
from shardfmt.layout.layout import whole_layout, window
from shardfmt.storage import Buffer, Store


class _FileContents(NamedTuple):
    """What goes into the file."""

    tensors: dict[str, StreamedTensor]
    """The names of a tied tensor share one."""
    values: list[str]
    prefix: str
    """The container whose contents lie at the top of the file."""
    metadata: Json
    whole: bool
    """Whether it is more than weights."""


def write_single_file(
    job: Job,
    source: Source,
    destination: Store,
    format: str,
    *,
    optimizer: bool,
    dtype: DType | None,
    overwrite: bool,
    extras: bool = False,
) -> WriteReport:
    """Write the weights of `source`, cast to `dtype` if that is given, to the file that `destination` names.

    With `optimizer` the file holds the whole state, and with `extras` all of it but the optimizers.
    """
    if format not in ("safetensors", "torch"):
        raise UsageError(f"a single file is of the format safetensors or torch, not {format!r}")
    if format == "torch" and destination.url().endswith(".safetensors"):
        raise UsageError(
            f"torch.load would take {destination.url()} for a safetensors file; end its name in .pt, or ask "
            "for the format safetensors"
        )
    catalogue = source.catalogue
    whole = optimizer or extras
    of_optimizers = optimizer_names(catalogue)
    weights = Weights({}, {})
    if dtype or not whole:
        weights = find_weights(source)
    if whole:
        names = [name for name in catalogue.names() if optimizer or name not in of_optimizers]
        prefix, metadata = "", catalogue.metadata
    else:
        names = _with_module_values(catalogue, list(weights.names.values()))
        prefix, metadata = _common_container(catalogue, names), None
    quantized = [weights.names[key] for key in sorted(quantized_keys(weights.tensors))] if dtype else []
    streams = _streams(job, source, names, set(weights.names.values()) - set(quantized), dtype)
    values = [name for name in names if name in catalogue.values]
    readable = [name for name in values if not isinstance(catalogue.values[name], UnreadableValue)]
    contents = _FileContents(streams, readable, prefix, metadata, whole)
    notices = [*catalogue.notices, *_notices(catalogue, values, of_optimizers, optimizer)]
    in_header = [LORA_METADATA] if format == "safetensors" else []
    if attachments := [name for name in catalogue.attachments if name not in in_header]:
        notices.append(f"a single file has no room for {list_some(attachments)}")
    if uncast := [name for name in quantized if streams[name].dtype.floating]:
        notices.append(f"{list_some(uncast, 3)}: part of a quantized weight, so not cast")
    if format == "torch":
        size = sum(tensor.nbytes for tensor in contents.tensors.values())
        written = write_file(job, destination, size, partial(_torch_chunks, source, contents), overwrite)
    else:
        file = _safetensors_file(job, source, contents)
        written = file.size
        notices += write_jointly(job, destination, file, overwrite)
    notices += weights.left_behind(catalogue, catalogue.names() if whole else names)
    return WriteReport(destination.url(), format, len(set(contents.tensors.values())), written, notices)


def _with_module_values(catalogue: Catalogue, weights: list[str]) -> list[str]:
    """The weights, and the values that lie among them: a strict `load_state_dict` needs those too."""
    modules = {name.rpartition("/")[0] for name in weights} - {""}
    return [*weights, *(name for name in catalogue.values if name.rpartition("/")[0] in modules)]


def _common_container(catalogue: Catalogue, names: list[str]) -> str:
    """The innermost dict of names that holds all of `names`."""
    for container in ancestors(names[0]):
        if container not in catalogue.containers and all(name.startswith(f"{container}/") for name in names):
            return container
    return ""


def _chunks(
    job: Job, source: Source, tensor: TensorInfo, target: DType, elements: tuple[int, int] | None = None
) -> Iterator[memoryview]:
    """The bytes of `tensor` as the dtype `target`: all of them, or those of a range of its elements."""
    layout = None if elements is None else window(whole_layout(tensor.shape), *elements)
    most = job.budget.window
    return cast_chunks(source.stream(tensor, layout, most), tensor.dtype, target, tensor.name, most)


def _streams(
    job: Job, source: Source, names: list[str], weights: set[str], dtype: DType | None
) -> dict[str, StreamedTensor]:
    """A stream for each tensor among `names`. Only floating-point `weights` are cast to `dtype`."""
    streams: dict[tuple[str, DType], StreamedTensor] = {}
    named = {}
    for name in names:
        if tensor := source.catalogue.tensor(name):
            target = tensor.dtype
            if dtype and name in weights and tensor.dtype.floating:
                target = dtype
            stream = StreamedTensor(target, tensor.shape, partial(_chunks, job, source, tensor, target))
            named[name] = streams.setdefault((tensor.name, target), stream)
    return named


def _notices(
    catalogue: Catalogue, values: list[str], of_optimizers: set[str], optimizer: bool
) -> Iterator[str]:
    for name in values:
        if isinstance(value := catalogue.values.get(name), UnreadableValue):
            yield f"{name} is left behind: {value.reason}"
        if name in of_optimizers and isinstance(value, PerRankValue):
            yield f"{name} belongs to single ranks' shards, so an unsharded optimizer goes on without it"
    if optimizer and not of_optimizers:
        yield "the source holds no optimizer"


def _index(source: Source, contents: _FileContents, places: dict[str, Path]) -> dict[str, bytes]:
    """The file's index under its key, or nothing if the file opens under the same names without one."""
    flat = contents.prefix == MODEL and all(name.count("/") == 1 for name in places)
    if flat and not contents.values and not source.catalogue.omitted:
        return {}
    return {INDEX_KEY: encode_index(source, places, contents.values, contents.metadata)}


def _torch_chunks(source: Source, contents: _FileContents) -> Iterator[Buffer]:
    state = PlainState(source, contents.prefix, contents.whole)
    places = {name: state.place(name) for name in contents.tensors}
    leaves: list[tuple[Path, Any]] = [(places[name], tensor) for name, tensor in contents.tensors.items()]
    leaves += [(state.place(name), state.value(name)) for name in contents.values]
    tree = state.tree(leaves)
    if contents.metadata is not None:
        metadata = source.decode(InlineValue(contents.metadata), "metadata", torch_types=False)
        tree.setdefault("metadata", state.plain(metadata))
    return torch_file_chunks(tree, _index(source, contents, places))[1]


def _safetensors_file(job: Job, source: Source, contents: _FileContents) -> JointFile:
    """A safetensors file cannot share data, so a tied tensor is written under each of its names."""
    keys = {name: _key(name, contents.prefix) for name in contents.tensors}
    index = _index(source, contents, {name: (key,) for name, key in keys.items()})
    metadata = {**FRAMEWORK, **lora_metadata(source), **{key: text.decode() for key, text in index.items()}}
    header, entries = arrange({keys[name]: tensor for name, tensor in contents.tensors.items()}, metadata)
    stored = {key: tensor for name, key in keys.items() if (tensor := source.catalogue.tensor(name))}

    def between(start: int, stop: int) -> Iterator[Buffer]:
        yield header[start:stop]
        offset = len(header)
        for key, entry in entries.items():
            first, end = max(start - offset, 0), min(stop - offset, entry.nbytes)
            if first < end:
                elements = (first // entry.dtype.itemsize, end // entry.dtype.itemsize)
                yield from _chunks(job, source, stored[key], entry.dtype, elements)
            offset += entry.nbytes

    return JointFile(header, len(header) + sum(entry.nbytes for entry in entries.values()), between)


def _key(name: str, prefix: str) -> str:
    """The key of a tensor in a safetensors file: its name below `prefix`, unescaped if it is one key."""
    rest = name[len(prefix) + 1 :] if prefix else name
    return rest if "/" in rest else unescape(rest)
