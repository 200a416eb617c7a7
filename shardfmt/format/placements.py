"""Decodes the tensors of a manifest. Work is done once for all tensors that are divided alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format import limits
from shardfmt.format.catalogue import FileRecord, PieceInfo, Placement, TensorInfo
from shardfmt.format.dtypes import BY_CODE, DType
from shardfmt.format.layouts import decode_hint, decode_layout, decode_shape
from shardfmt.format.strict_json import Json, expect, field, pick, short_repr
from shardfmt.layout import Hint, Layout, Shape
from shardfmt.layout.cover import cover_fault
from shardfmt.layout.rules import check_dimensions

_ENTRY_BYTES = 48  # no entry of a header is shorter


class TensorRecord(msgspec.Struct, gc=False):
    """A tensor as the manifest lists it. Its placement and its hint are numbers in the manifest's tables."""

    name: str
    dtype: str
    placement: int
    hint: int | msgspec.UnsetType = msgspec.UNSET


class _Placed(NamedTuple):
    """One item of the manifest's table of placements."""

    shape: Shape
    placement: Placement
    pairs: int
    """How many slice pairs its pieces have, which measures the work that it can cause."""


def decode_tensors(record: Json, files: Mapping[str, FileRecord], partial: bool) -> dict[str, TensorInfo]:
    """The tensors of a manifest by their names. Only a `partial` checkpoint's may have holes."""
    dtypes = {code: _decode_dtype(code, bits) for code, bits in field(record, "dtypes", dict).items()}
    hints = [decode_hint(hint) for hint in field(record, "hints", list, [])]
    layouts = [decode_layout(layout) for layout in field(record, "layouts", list)]
    writers = [(path, file.rank) for path, file in files.items()]
    placements = [_decode_placement(item, layouts, writers) for item in field(record, "placements", list)]
    _check_pairs("placements", sum(placed.pairs for placed in placements), limits.MAX_PLACED_PAIRS)

    items = _tensor_records(field(record, "tensors", list))
    kinds: dict[tuple[object, ...], tuple[DType, Shape, Placement, Hint | None]] = {}
    hinted: dict[tuple[object, int], tuple[Hint, _Placed]] = {}
    tensors: dict[str, TensorInfo] = {}
    for item in items:
        if item.name in tensors:
            raise DamagedError(f"the name {short_repr(item.name)} is used twice")
        key = (item.dtype, item.placement, item.hint)
        if key not in kinds:
            dtype = _listed_dtype(item, dtypes)
            placed = pick(placements, item.placement, "placement")
            hint = None if item.hint is msgspec.UNSET else pick(hints, item.hint, "hint")
            kinds[key] = (dtype, placed.shape, placed.placement, hint)
            if hint is not None:
                hinted[item.hint, item.placement] = (hint, placed)
        dtype, shape, placement, hint = kinds[key]
        tensors[item.name] = TensorInfo(item.name, dtype, shape, placement, hint)

    _check_hints(list(hinted.values()))
    _check_room(Counter([item.placement for item in items]), placements, files)
    _check_covers(placements, partial)
    return tensors


def _tensor_records(items: list[Json]) -> list[TensorRecord]:
    try:
        return msgspec.convert(items, list[TensorRecord])
    except msgspec.ValidationError as error:
        raise DamagedError(f"its list 'tensors' is malformed ({error})") from None


def _listed_dtype(item: TensorRecord, dtypes: Mapping[str, DType]) -> DType:
    if item.dtype not in dtypes:
        raise DamagedError(
            f"the dtype {short_repr(item.dtype)} of {short_repr(item.name)} is not listed under 'dtypes'"
        )
    return dtypes[item.dtype]


def _decode_dtype(code: str, bits: Json) -> DType:
    if code not in BY_CODE:
        raise TooNewError(f"uses the dtype {short_repr(code)}")
    if expect(bits, int, "a number of bits") != BY_CODE[code].bits:
        raise DamagedError(f"the dtype {code} has {BY_CODE[code].bits} bits, not {short_repr(bits)}")
    return BY_CODE[code]


def _decode_placement(record: Json, layouts: list[Layout], writers: list[tuple[str, int | None]]) -> _Placed:
    """Decode one placement. `writers` has the path of each data file, and the rank that wrote it."""
    shape, items = decode_shape(record, "shape"), field(record, "pieces", list)
    if len(items) > limits.MAX_PIECES:
        raise DamagedError(f"a placement has {len(items)} pieces, and the limit is {limits.MAX_PIECES}")
    pieces = []
    pairs = 0
    pieces_in_file: dict[str, int] = {}
    for item in items:
        if type(item) is not list or len(item) != 2:
            raise DamagedError(f"a piece must be the numbers of a layout and a file, not {short_repr(item)}")
        layout = pick(layouts, item[0], "layout")
        path, rank = pick(writers, item[1], "file")
        if layout.unsharded_shape != shape:
            raise DamagedError(f"a tensor of shape {shape} has a piece of one of {layout.unsharded_shape}")
        part = pieces_in_file.get(path, 0)
        pieces_in_file[path] = part + 1
        pieces.append(PieceInfo(layout, path, rank, part))
        pairs += len(layout._boxes)
    return _Placed(shape, Placement(pieces), pairs)


def _check_pairs(what: str, pairs: int, limit: int) -> None:
    if pairs > limit:
        raise DamagedError(f"its {what} come to {pairs} slice pairs, and the limit is {limit}")


def _check_hints(hinted: Sequence[tuple[Hint, _Placed]]) -> None:
    """Check each hint against the shapes that it is used with, and limit the work of applying them all."""
    pairs = 0
    for hint, placed in hinted:
        check_dimensions(hint.rules, placed.shape)
        pairs += max(hint.weight, placed.pairs)
    _check_pairs("hints", pairs, limits.MAX_HINTED_PAIRS)


def _check_room(uses: Counter[int], placements: Sequence[_Placed], files: Mapping[str, FileRecord]) -> None:
    """The pieces must fit their files' headers, so that the sizes of the files bound any work per piece.

    `uses` counts the tensors that have each placement.
    """
    entries: Counter[str] = Counter()
    for index, tensors in uses.items():
        for piece in placements[index].placement.pieces:
            entries[piece.file] += tensors
    for path, count in entries.items():
        if count * _ENTRY_BYTES > files[path].header_size:
            raise DamagedError(f"it places {count} pieces in {path}, whose header is too small for them")


def _check_covers(placements: Sequence[_Placed], partial: bool) -> None:
    """The pieces of each placement must hold every element once. Equal layouts are checked just once."""
    checked = set()
    for index, (shape, placement, _) in enumerate(placements):
        layouts = tuple([piece.layout for piece in placement.pieces])
        if (shape, layouts) in checked:
            continue
        fault = cover_fault(shape, layouts, holes_allowed=partial)
        if fault:
            raise DamagedError(f"in placement {index}, {fault}")
        checked.add((shape, layouts))
