"""Decodes the tensors of a manifest. Work is done once per placement, however many tensors share it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format import limits
from shardfmt.format.catalogue import FileRecord, Piece, Placement, TensorInfo
from shardfmt.format.dtypes import BY_CODE, DType
from shardfmt.format.layouts import decode_hint, decode_layout, decode_shape
from shardfmt.format.strict_json import Json, brief, expect, field, pick
from shardfmt.layout import Hint, Layout, Shape
from shardfmt.layout.cover import cover_fault
from shardfmt.layout.rules import check_dimensions

_ENTRY_BYTES = 48  # no entry of a header is shorter

_Placed = tuple[Shape, Placement]


def decode_tensors(record: Json, files: Mapping[str, FileRecord], partial: bool) -> dict[str, TensorInfo]:
    dtypes = {code: _decode_dtype(code, bits) for code, bits in field(record, "dtypes", dict).items()}
    hints = [decode_hint(hint) for hint in field(record, "hints", list, [])]
    layouts = [decode_layout(layout) for layout in field(record, "layouts", list)]
    homes = [(path, file.rank) for path, file in files.items()]
    placements = [_decode_placement(item, layouts, homes) for item in field(record, "placements", list)]
    weights = [sum([len(piece.layout._boxes) for piece in placement.pieces]) for _, placement in placements]
    _check_weight("placements", sum(weights), limits.MAX_PLACED_PAIRS)
    tensors: dict[str, TensorInfo] = {}
    hinted: dict[tuple[int, int], tuple[Hint, Shape, int]] = {}
    for item in field(record, "tensors", list):
        name, code = field(item, "name", str), field(item, "dtype", str)
        if name in tensors:
            raise DamagedError(f"the name {brief(name)} is used twice")
        if code not in dtypes:
            raise DamagedError(f"the dtype {brief(code)} of {brief(name)} is not listed under 'dtypes'")
        shape, placement = pick(placements, item.get("placement"), "placement")
        hint = pick(hints, item["hint"], "hint") if "hint" in item else None
        if hint is not None:
            hinted[item["hint"], item["placement"]] = (hint, shape, weights[item["placement"]])
        tensors[name] = TensorInfo(name, dtypes[code], shape, placement, hint)
    for hint, shape, _ in hinted.values():
        check_dimensions(hint.rules, shape)
    hint_weight = sum(max(hint.weight, weight) for hint, _, weight in hinted.values())
    _check_weight("hints", hint_weight, limits.MAX_HINTED_PAIRS)
    _check_room(tensors.values(), files)
    _check_covers(placements, partial)
    return tensors


def _decode_dtype(code: str, bits: Json) -> DType:
    if code not in BY_CODE:
        raise TooNewError(f"uses the dtype {brief(code)}")
    if expect(bits, int, "a number of bits") != BY_CODE[code].bits:
        raise DamagedError(f"the dtype {code} has {BY_CODE[code].bits} bits, not {brief(bits)}")
    return BY_CODE[code]


def _decode_placement(record: Json, layouts: list[Layout], files: list[tuple[str, int | None]]) -> _Placed:
    shape, items = decode_shape(record, "shape"), field(record, "pieces", list)
    if len(items) > limits.MAX_PIECES:
        raise DamagedError(f"a placement has {len(items)} pieces, and the limit is {limits.MAX_PIECES}")
    pieces = []
    parts: dict[str, int] = {}
    for item in items:
        if type(item) is not list or len(item) != 2:
            raise DamagedError(f"a piece must be the numbers of a layout and a file, not {brief(item)}")
        layout, (path, rank) = pick(layouts, item[0], "layout"), pick(files, item[1], "file")
        if layout.unsharded_shape != shape:
            raise DamagedError(f"a tensor of shape {shape} has a piece of one of {layout.unsharded_shape}")
        part = parts[path] = parts.get(path, -1) + 1
        pieces.append(Piece(layout, path, rank, part))
    return shape, Placement(pieces)


def _check_weight(what: str, pairs: int, limit: int) -> None:
    if pairs > limit:
        raise DamagedError(f"its {what} come to {pairs} slice pairs, and the limit is {limit}")


def _check_room(tensors: Iterable[TensorInfo], files: Mapping[str, FileRecord]) -> None:
    """The pieces must fit their files, so that the sizes of the files bound any work per piece."""
    users = Counter(tensor.placement for tensor in tensors)
    entries: Counter[str] = Counter()
    for placement, count in users.items():
        for piece in placement.pieces:
            entries[piece.file] += count
    for path, count in entries.items():
        if count * _ENTRY_BYTES > files[path].header_size:
            raise DamagedError(f"it places {count} pieces in {path}, whose header is too small for them")


def _check_covers(placements: Sequence[_Placed], partial: bool) -> None:
    checked = set()
    for index, (shape, placement) in enumerate(placements):
        layouts = tuple([piece.layout for piece in placement.pieces])
        if (shape, layouts) not in checked and (fault := cover_fault(shape, layouts, holes_allowed=partial)):
            raise DamagedError(f"in placement {index}, {fault}")
        checked.add((shape, layouts))
