"""Writes a checkpoint offline, as the ranks of some mesh would have saved it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from shardfmt.engine.assign import FILE_BYTES, FILE_ENTRIES, FilePlan, Files, assign_tensors, subtree_of
from shardfmt.engine.commit import Commit, check_destination, new_save_id
from shardfmt.engine.holdings import find_holdings
from shardfmt.engine.job import Job
from shardfmt.engine.offers import INLINE_BYTES, Offer, Schema, TensorOffer
from shardfmt.engine.source import Source
from shardfmt.engine.writer import Entry, write_data_file
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Blob, Catalogue, FileRecord, InlineValue, PerRankValue
from shardfmt.format.dtypes import U8, DType
from shardfmt.format.header import EntryInfo, attachment_key, piece_key, value_key
from shardfmt.format.manifest import encode_manifest
from shardfmt.format.names import branches, check_name
from shardfmt.format.strict_json import Json, dumps
from shardfmt.format.versions import FORMAT, VERSION
from shardfmt.layout import Axes, Hint, Layout, Mesh, Shape
from shardfmt.layout.layout import box_layout
from shardfmt.storage import Buffer, Store

_MOST_LAYOUTS = 1 << 22  # each takes about a kilobyte; 8,192 ranks need a twentieth of this


class OutputTensor(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    hint: Hint
    """The mesh to divide it over, and how."""
    stage: int | None
    """The index on the axis `pp` of the ranks that hold it, unless all do."""
    chunks: Callable[[Layout], Iterable[Buffer]]


def write_checkpoint(
    job: Job, store: Store, tensors: Sequence[OutputTensor], mesh: Axes, rest: Source, overwrite: bool
) -> int:
    """Write and commit `tensors`, with the aliases, values and attachments of `rest`. Returns the bytes."""

    def begin(_: list[Json]) -> str:
        check_destination(store, overwrite)
        return new_save_id()

    save_id = job.team.agree(None, begin)
    commit = Commit(store, save_id, overwrite)
    if job.team.leads:
        job.cleanup.enter_context(commit.guard())
    catalogue = Catalogue(FORMAT, VERSION, mesh=mesh, save_id=save_id, metadata=rest.catalogue.metadata)
    files = [*_tensor_files(tensors, catalogue), *_value_files(rest, catalogue)]
    _carry_structure(rest.catalogue, catalogue)

    def write(file: _File) -> FileRecord:
        path = f"{commit.folder}/{file.name}"
        return write_data_file(store, path, file.entries(), file.rank, job.meter, job.budget.upload)

    records = [FileRecord(*record) for record in job.divide("write", files, lambda file: file.nbytes, write)]
    if job.team.leads:
        catalogue.files = {file.name: record for file, record in zip(files, records, strict=True)}
        sizes = {name: record.size for name, record in catalogue.files.items()}
        commit.publish(encode_manifest(catalogue, commit.folder), sizes)
    return int(job.team.agree(sum(record.size for record in records), sum))


class _File(NamedTuple):
    name: str
    rank: int | None
    nbytes: int
    entries: Callable[[], list[Entry]]


def _offers(tensors: Sequence[OutputTensor]) -> dict[int, Offer]:
    meshes = {axes: Mesh(**dict(axes)) for axes in {tensor.hint.axes for tensor in tensors}}
    homes = list(dict.fromkeys((tensor.hint.axes, tensor.stage) for tensor in tensors))
    schemas: dict[tuple[tuple[Axes, int | None], ...], tuple[Schema, list[OutputTensor]]] = {}
    offers = {}
    ranks = max((mesh.size for mesh in meshes.values()), default=0)
    kinds = len({(tensor.shape, tensor.hint) for tensor in tensors})
    if ranks * kinds > _MOST_LAYOUTS:
        raise UsageError(
            f"{kinds} kinds of tensor on {ranks} ranks are more than the {_MOST_LAYOUTS} layouts that can be "
            "planned offline; name smaller sizes for the axes"
        )
    for rank in range(ranks):
        stages = {
            axes: mesh.coordinates(rank).get("pp", 0) for axes, mesh in meshes.items() if rank < mesh.size
        }
        mine = tuple(
            [(axes, stage) for axes, stage in homes if axes in stages and stage in (None, stages[axes])]
        )
        if mine not in schemas:
            schemas[mine] = _schema(
                [tensor for tensor in tensors if (tensor.hint.axes, tensor.stage) in mine]
            )
        schema, examples = schemas[mine]
        offers[rank] = Offer(schema, tuple([_layout(t, meshes[t.hint.axes], rank) for t in examples]))
    return offers


def _schema(tensors: Sequence[OutputTensor]) -> tuple[Schema, list[OutputTensor]]:
    """The schema, and a tensor for each of its slots."""
    examples = {(tensor.shape, tensor.hint): tensor for tensor in tensors}
    slots = {key: slot for slot, key in enumerate(examples)}
    offered = [TensorOffer(check_name(t.name), t.dtype.code, slots[t.shape, t.hint]) for t in tensors]
    hints = [hint if hint.rules else None for _, hint in examples]
    return Schema(tuple(offered), tuple(hints)), list(examples.values())


def _layout(tensor: OutputTensor, mesh: Mesh, rank: int) -> Layout:
    try:
        return mesh.layout(tensor.shape, *tensor.hint.rules, rank=rank)
    except UsageError as error:
        raise UsageError(f"{tensor.name} cannot be divided: {error}") from None


def _tensor_files(tensors: Sequence[OutputTensor], catalogue: Catalogue) -> list[_File]:
    offers, files = _offers(tensors), Files()
    by_name = {tensor.name: tensor for tensor in tensors}
    placed = assign_tensors(find_holdings(offers)[0], files)
    catalogue.tensors = {name: placed[name] for name in by_name}

    def entries(file: FilePlan) -> list[Entry]:
        schema, layouts, *_ = offers[file.rank]
        found = []
        for index, part, box in file.pieces:
            tensor = by_name[schema.tensors[index].name]
            layout = layouts[schema.tensors[index].slot] if box is None else box_layout(tensor.shape, box)
            info = EntryInfo(piece_key(tensor.name, part), tensor.dtype, layout.shape, layout)
            found.append(Entry(info, partial(tensor.chunks, layout)))
        return found

    return [_File(file.name, file.rank, file.nbytes, partial(entries, file)) for file in files.all()]


def _value_files(source: Source, catalogue: Catalogue) -> Iterator[_File]:
    """Copies values without decoding them. A per-rank value stays under the mesh that saved it."""
    files: list[tuple[str, list[Entry]]] = []
    room: dict[str, tuple[int, int]] = {}  # for each subtree, its open file and the bytes in it

    def keep(name: str, key: str, content: Blob | bytes) -> Blob:
        size = len(content) if isinstance(content, bytes) else source.blob_size(content)
        index, used = room.get(subtree_of(name), (len(files), 0))
        if index == len(files) or used + size > FILE_BYTES or len(files[index][1]) >= FILE_ENTRIES:
            index, used = len(files), 0
            files.append((f"values-{index}.safetensors", []))
        room[subtree_of(name)] = (index, used + size)
        info = EntryInfo(key, U8, (size,))
        files[index][1].append(
            Entry(info, lambda: [content if isinstance(content, bytes) else source.blob(content)])
        )
        return Blob(files[index][0], key)

    for name, value in source.catalogue.values.items():
        if isinstance(value, PerRankValue):
            items = [
                it and (keep(name, value_key(name, i), it[0]), it[1]) for i, it in enumerate(value.items)
            ]
            catalogue.values[name] = PerRankValue(value.axes, items)
        elif isinstance(value, Blob):
            catalogue.values[name] = keep(name, value_key(name, 0), value)
        elif isinstance(value, InlineValue):
            text = dumps(value.tree)
            large = len(text) > INLINE_BYTES
            catalogue.values[check_name(name)] = keep(name, value_key(name, 0), text) if large else value
    for name, blob in source.catalogue.attachments.items():
        catalogue.attachments[check_name(name)] = keep("", attachment_key(name), blob)
    for name, entries in files:
        yield _File(name, None, sum(entry.info.nbytes for entry in entries), partial(list, entries))


def _carry_structure(old: Catalogue, new: Catalogue) -> None:
    new.aliases = {
        check_name(alias): target for alias, target in old.aliases.items() if target in new.tensors
    }
    inner = branches(new.names())
    new.containers = {name: kind for name, kind in old.containers.items() if name in inner}
    new.omitted = old.omitted
