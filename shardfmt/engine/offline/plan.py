"""Plans the pieces and files of tensors for a mesh whose ranks do not exist.

It makes up the local plan that each rank would send in a real save, and hands those to the same planner.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from shardfmt.engine.write.assign_tensors import FilePlan, Files, assign_tensors
from shardfmt.engine.write.data_file import Entry
from shardfmt.engine.write.local_plan import LocalPlan, Schema, TensorSpec
from shardfmt.engine.write.ownership import find_owners
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.data_header import EntryInfo, piece_key
from shardfmt.format.dtypes import DType
from shardfmt.format.names import check_name
from shardfmt.layout import Axes, Hint, Layout, Mesh, Shape
from shardfmt.layout.layout import box_layout
from shardfmt.storage import Buffer

_MOST_LAYOUTS = 1 << 22  # each takes about a kilobyte; 8,192 ranks need a twentieth of this


class OutputTensor(NamedTuple):
    """A tensor to be written, and how to divide it."""

    name: str
    dtype: DType
    shape: Shape
    hint: Hint
    """The mesh to divide it over, and the rules."""
    stage: int | None
    """The index on the axis `pp` of the ranks that hold it. None if all do."""
    chunks: Callable[[Layout], Iterable[Buffer]]
    """Gives the bytes of any shard of it."""


class OutputPiece(NamedTuple):
    key: str
    """Its entry in the file."""
    name: str
    layout: Layout


class PlannedFile(NamedTuple):
    """A data file to be written. Its entries are listed only when its turn comes, to save memory."""

    name: str
    rank: int | None
    nbytes: int
    entries: Callable[[], list[Entry]]
    pieces: Callable[[], list[OutputPiece]] = list


class _Holders(NamedTuple):
    """The ranks that hold a tensor: one stage of a mesh, or all of it."""

    axes: Axes
    stage: int | None


def plan_tensors(tensors: Sequence[OutputTensor]) -> tuple[dict[str, TensorInfo], list[PlannedFile]]:
    """The new pieces of each tensor, and the files that hold them."""
    local_plans = _local_plans(tensors)
    by_name = {tensor.name: tensor for tensor in tensors}
    files = Files()
    placed = assign_tensors(find_owners(local_plans)[0], files)

    def pieces(file: FilePlan) -> list[OutputPiece]:
        plan = local_plans[file.rank]
        found = []
        for piece in file.pieces:
            spec, box = plan.schema.tensors[piece.tensor], piece.box
            layout = plan.layouts[spec.slot] if box is None else box_layout(by_name[spec.name].shape, box)
            found.append(OutputPiece(piece_key(spec.name, piece.part), spec.name, layout))
        return found

    def entries(file: FilePlan) -> list[Entry]:
        found = []
        for key, name, layout in pieces(file):
            tensor = by_name[name]
            found.append(
                Entry(EntryInfo(key, tensor.dtype, layout.shape, layout), partial(tensor.chunks, layout))
            )
        return found

    planned = [
        PlannedFile(file.name, file.rank, file.nbytes, partial(entries, file), partial(pieces, file))
        for file in files.all()
    ]
    return {name: placed[name] for name in by_name}, planned


def _local_plans(tensors: Sequence[OutputTensor]) -> dict[int, LocalPlan]:
    meshes = {axes: Mesh(**dict(axes)) for axes in {tensor.hint.axes for tensor in tensors}}
    ranks = max((mesh.size for mesh in meshes.values()), default=0)
    kinds = len({(tensor.shape, tensor.hint) for tensor in tensors})
    if ranks * kinds > _MOST_LAYOUTS:
        raise UsageError(
            f"{kinds} kinds of tensor on {ranks} ranks are more than the {_MOST_LAYOUTS} layouts that can be "
            "planned offline; name smaller sizes for the axes"
        )
    all_holders = {_holders(tensor) for tensor in tensors}
    schemas: dict[frozenset[_Holders], tuple[Schema, list[OutputTensor]]] = {}  # one for each stage
    local_plans = {}
    for rank in range(ranks):
        own = frozenset(each for each in all_holders if _is_among(rank, meshes[each.axes], each.stage))
        if own not in schemas:
            schemas[own] = _schema([tensor for tensor in tensors if _holders(tensor) in own])
        schema, examples = schemas[own]
        layouts = [_layout(tensor, meshes[tensor.hint.axes], rank) for tensor in examples]
        local_plans[rank] = LocalPlan(schema, tuple(layouts))
    return local_plans


def _holders(tensor: OutputTensor) -> _Holders:
    return _Holders(tensor.hint.axes, tensor.stage)


def _is_among(rank: int, mesh: Mesh, stage: int | None) -> bool:
    if rank >= mesh.size:
        return False
    return stage is None or mesh.coordinates(rank).get("pp", 0) == stage


def _schema(tensors: Sequence[OutputTensor]) -> tuple[Schema, list[OutputTensor]]:
    """The schema of a rank that holds `tensors`, and one of them for each distinct shape and hint."""
    examples = {(tensor.shape, tensor.hint): tensor for tensor in tensors}
    slots = {key: slot for slot, key in enumerate(examples)}
    specs = [
        TensorSpec(check_name(tensor.name), tensor.dtype.code, slots[tensor.shape, tensor.hint])
        for tensor in tensors
    ]
    hints = [hint if hint.rules else None for _, hint in examples]
    return Schema(tuple(specs), tuple(hints)), list(examples.values())


def _layout(tensor: OutputTensor, mesh: Mesh, rank: int) -> Layout:
    try:
        return mesh.layout(tensor.shape, *tensor.hint.rules, rank=rank)
    except UsageError as error:
        raise UsageError(f"{tensor.name} cannot be divided: {error}") from None
