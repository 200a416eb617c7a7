"""Turns a rank's assignment into the entries of its data files."""

from collections.abc import Mapping, Sequence

from shardfmt.engine.write.data_file import DataFileWriter, Entry, blob_entry, file_order
from shardfmt.engine.write.global_plan import FileTask
from shardfmt.engine.write.local_plan import LocalPlan
from shardfmt.engine.write.shard_data import ShardData, ShardPart
from shardfmt.format.data_header import EntryInfo, attachment_key, piece_key, value_key
from shardfmt.format.dtypes import BY_CODE
from shardfmt.format.strict_json import Json, dumps
from shardfmt.layout import Box
from shardfmt.layout.layout import box_layout


def file_entries(
    task: FileTask, local_plan: LocalPlan, renames: Mapping[str, str], values: Sequence[Json], data: ShardData
) -> list[Entry]:
    """The entries of one file, in the order in which it is written."""
    schema = local_plan.schema
    specs = schema.tensors
    order = {code: file_order(dtype) for code, dtype in BY_CODE.items()}
    pieces = sorted(task.pieces, key=lambda piece: order[specs[piece.tensor].dtype])
    parts = [shard_part(local_plan, piece.tensor, piece.box) for piece in pieces]
    entries = []
    for piece, part, source in zip(pieces, parts, data.piece_bytes(parts), strict=True):
        spec = specs[piece.tensor]
        key = piece_key(renames.get(spec.name, spec.name), piece.part)
        info = EntryInfo(key, BY_CODE[spec.dtype], part.layout.shape, part.layout)
        entries.append(Entry(info, source.chunks, source.live))
    for index, place in task.blobs:
        value = schema.values[index]
        key = attachment_key(value.name) if value.kind == "attachment" else value_key(value.name, place)
        entries.append(blob_entry(key, value_bytes(values[index])))
    return entries


def file_writer(entries: Sequence[Entry], compress: bool) -> DataFileWriter:
    if not compress:
        return DataFileWriter(entries)
    from shardfmt.engine.write.coded_file import CodedFileWriter  # slow to import

    return CodedFileWriter(entries)


def shard_part(local_plan: LocalPlan, index: int, box: Box | None) -> ShardPart:
    """This rank's shard of a tensor, or just `box` of it."""
    layout = local_plan.layouts[local_plan.schema.tensors[index].slot]
    if box is not None:
        layout = box_layout(layout.unsharded_shape, box)
    return ShardPart(index, layout)


def value_bytes(value: Json, sort_keys: bool = False) -> bytes:
    """An encoded value as it is stored. An attached file is bytes already."""
    if isinstance(value, bytes):
        return value
    return dumps(value, sort_keys=sort_keys)
