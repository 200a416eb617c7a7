"""One unsharded file, of safetensors or of `torch.save`, streamed from any checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from shardfmt.engine.cast import cast_chunks
from shardfmt.engine.job import Job, WriteReport
from shardfmt.engine.joint_file import JointFile, write_jointly
from shardfmt.engine.output import write_file
from shardfmt.engine.source import Source
from shardfmt.errors import UsageError, some
from shardfmt.format.catalogue import Catalogue, InlineValue, PerRankValue, TensorInfo, UnreadableValue
from shardfmt.format.dtypes import DType
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.format.names import ancestors, is_under, unescape
from shardfmt.format.optimizers import GROUPS, STATE, optimizer_roots
from shardfmt.format.strict_json import Json
from shardfmt.interop.destination import check_outside
from shardfmt.interop.model_weights import Weights, find_weights
from shardfmt.interop.pickles import MAPPINGS, Refused
from shardfmt.interop.safetensors_files import INDEX_KEY, MODEL, WholeTensor, arrange
from shardfmt.interop.single_file_index import encode_index, open_indexed
from shardfmt.interop.single_file_plain import PlainState
from shardfmt.interop.torch_file import StoredTensor, StreamedTensor, torch_file_chunks
from shardfmt.interop.torch_file_reader import read_archive
from shardfmt.interop.torch_file_zip import Archive
from shardfmt.interop.trees import Path, add_tree
from shardfmt.layout.layout import whole_layout, window
from shardfmt.storage import Buffer, Store

_EXTRA_STATE = "_extra_state"  # the one kind of key under which a module saves something else than a tensor


def open_torch(store: Store, filename: str) -> Source:
    """A state dict from `torch.save`. That of a single module appears under `model/`."""
    archive = Archive(store, filename)
    tree = read_archive(archive)
    if INDEX_KEY in archive.records:
        return open_indexed(store, filename, "torch", archive.read(INDEX_KEY, MAX_BLOB_BYTES), tree)
    if type(tree) not in MAPPINGS or not {*map(type, tree)} <= {str, int}:
        found = "a tensor" if isinstance(tree, StoredTensor) else f"a {type(tree).__name__}"
        raise UsageError(
            f"{archive.url} holds {tree.name if isinstance(tree, Refused) else found}, not a dict with names "
            "as its keys; save a state dict, such as model.state_dict()"
        )
    source = Source(store, Catalogue("torch", ""))
    add_tree(source, {MODEL: tree} if _is_flat(tree) else tree)
    return source


def _is_flat(tree: dict[Any, Any]) -> bool:
    def belongs(key: object, item: object) -> bool:
        unusual_tensor = isinstance(item, Refused) and item.name.startswith(("torch.", "a tensor"))
        return isinstance(item, StoredTensor) or unusual_tensor or str(key).endswith(_EXTRA_STATE)

    return bool(tree) and all(belongs(key, item) for key, item in tree.items())


class _Contents(NamedTuple):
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
    check_outside(source, destination)
    if format == "torch" and destination.url().endswith(".safetensors"):
        raise UsageError(
            f"torch.load would take {destination.url()} for a safetensors file; end its name in .pt, or ask "
            "for the format safetensors"
        )
    catalogue, whole = source.catalogue, optimizer or extras
    optimizers = _optimizer_names(catalogue)
    weights = find_weights(source) if dtype or not whole else Weights({}, {})
    if whole:
        names = [name for name in catalogue.names() if optimizer or not is_under(name, optimizers)]
    else:
        names = _with_module_values(catalogue, list(weights.names.values()))
    contents = _Contents(
        _streams(job, source, names, set(weights.names.values()), dtype),
        [name for name in names if not isinstance(catalogue.values.get(name), UnreadableValue | None)],
        "" if whole else _common_container(catalogue, names),
        catalogue.metadata if whole else None,
        whole,
    )
    notices = [*catalogue.notices, *_notices(catalogue, names, optimizers, optimizer)]
    if format == "torch":
        size = sum(tensor.nbytes for tensor in contents.tensors.values())
        written = write_file(job, destination, size, partial(_torch_chunks, source, contents), overwrite)
    else:
        file = _safetensors_file(job, source, contents)
        written = file.size
        notices += write_jointly(job, destination, file, overwrite)
    notices += weights.left_behind(catalogue, catalogue.names() if whole else names)
    return WriteReport(destination.url(), format, len(set(contents.tensors.values())), written, notices)


def _optimizer_names(catalogue: Catalogue) -> set[str]:
    return {name for root in optimizer_roots(catalogue) for name in ([root] if root else [STATE, GROUPS])}


def _with_module_values(catalogue: Catalogue, weights: list[str]) -> list[str]:
    """A module's state dict may hold more than tensors, and a strict load wants that too."""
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
    layout = None if elements is None else window(whole_layout(tensor.shape), *elements)
    most = job.budget.window
    return cast_chunks(source.stream(tensor, layout, most), tensor.dtype, target, tensor.name, most)


def _streams(
    job: Job, source: Source, names: list[str], weights: set[str], dtype: DType | None
) -> dict[str, StreamedTensor]:
    streams: dict[tuple[str, DType], StreamedTensor] = {}
    named = {}
    for name in names:
        if tensor := source.catalogue.tensor(name):
            target = dtype if dtype and name in weights and tensor.dtype.floating else tensor.dtype
            stream = StreamedTensor(target, tensor.shape, partial(_chunks, job, source, tensor, target))
            named[name] = streams.setdefault((tensor.name, target), stream)
    return named


def _notices(catalogue: Catalogue, names: list[str], optimizers: set[str], optimizer: bool) -> Iterator[str]:
    for name in names:
        if isinstance(value := catalogue.values.get(name), UnreadableValue):
            yield f"{name} is left behind: {value.reason}"
        if is_under(name, optimizers) and isinstance(value, PerRankValue):
            yield f"{name} belongs to single ranks' shards, so an unsharded optimizer goes on without it"
    if optimizer and not optimizers:
        yield "the source holds no optimizer"
    if catalogue.attachments:
        yield f"a single file has no room for {some(catalogue.attachments)}"


def _index(source: Source, contents: _Contents, places: dict[str, Path]) -> dict[str, bytes]:
    """None is needed where the file would open under the same names without."""
    flat = contents.prefix == MODEL and all(name.count("/") == 1 for name in places)
    if flat and not contents.values and not source.catalogue.omitted:
        return {}
    return {INDEX_KEY: encode_index(source, places, contents.values, contents.metadata)}


def _torch_chunks(source: Source, contents: _Contents) -> Iterator[Buffer]:
    state = PlainState(source, contents.prefix, contents.whole)
    places = {name: state.place(name) for name in contents.tensors}
    leaves: list[tuple[Path, Any]] = [(places[name], tensor) for name, tensor in contents.tensors.items()]
    leaves += [(state.place(name), state.value(name)) for name in contents.values]
    tree = state.tree(leaves)
    if contents.metadata is not None:
        metadata = source.decode(InlineValue(contents.metadata), "metadata", torch_types=False)
        tree.setdefault("metadata", state.plain(metadata))
    return torch_file_chunks(tree, _index(source, contents, places))[1]


def _safetensors_file(job: Job, source: Source, contents: _Contents) -> JointFile:
    """The format cannot share data, so a tied tensor is written under each name, for a strict load."""
    keys = {name: _key(name, contents.prefix) for name in contents.tensors}
    index = _index(source, contents, {name: (key,) for name, key in keys.items()})
    entries = [WholeTensor(keys[name], t.dtype, t.shape, t.data) for name, t in contents.tensors.items()]
    header, entries = arrange(entries, {key: text.decode() for key, text in index.items()})
    stored = {key: tensor for name, key in keys.items() if (tensor := source.catalogue.tensor(name))}

    def between(start: int, stop: int) -> Iterator[Buffer]:
        yield header[start:stop]
        offset = len(header)
        for entry in entries:
            first, end = max(start - offset, 0), min(stop - offset, entry.nbytes)
            if first < end:
                elements = (first // entry.dtype.itemsize, end // entry.dtype.itemsize)
                yield from _chunks(job, source, stored[entry.key], entry.dtype, elements)
            offset += entry.nbytes

    return JointFile(header, len(header) + sum(entry.nbytes for entry in entries), between)


def _key(name: str, prefix: str) -> str:
    rest = name[len(prefix) + 1 :] if prefix else name
    return rest if "/" in rest else unescape(rest)
