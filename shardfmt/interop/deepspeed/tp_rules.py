"""Where each tensor-parallel rank's shard lies in the whole tensor, by `universal_checkpoint_info`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from shardfmt.errors import DamagedError, UnsupportedError
from shardfmt.format.strict_json import count, short_repr
from shardfmt.interop.reassembly.saved import as_dict, as_list, as_sizes
from shardfmt.layout import Box, Layout, Shape
from shardfmt.layout.boxes import full_box, row_major
from shardfmt.layout.layout import as_shape, checked_layout, whole_layout

_REPLICATED = "tp_replicated_parameter_patterns"
_AVERAGED = "parameter_to_average_patterns"
_ROWS = "parameter_with_row_parallelism_patterns"
_VOCABULARY = "vocabulary_parameter_patterns"
_TWO_HALVES = "parameter_with_2_sub_params_cat_dim_0"
_FUSED = "parameter_with_sub_params"
_UNSUPPORTED = "autotp_unsupported_parameter_patterns"

_ONE_NAME = re.compile(r"\^(?:\w|\\\W)*\$")  # how AutoTP writes a name
_MOST_REPEATS, _MOST_CHARACTERS = 3, 256


class Patterns:
    """Regular expressions from a checkpoint. Only those that are sure to finish quickly are ever matched."""

    def __init__(self, patterns: Iterable[object]) -> None:
        self._names: dict[str, str] = {}
        self._expressions: list[re.Pattern[str]] = []
        for pattern in map(str, patterns):
            if _ONE_NAME.fullmatch(pattern):
                self._names[re.sub(r"\\(.)", r"\1", pattern[1:-1])] = pattern
            else:
                self._expressions.append(_compiled(pattern))

    def __bool__(self) -> bool:
        return bool(self._names or self._expressions)

    def find(self, names: Sequence[str]) -> str | None:
        """The pattern that matches one of a parameter's names."""
        for name in names:
            if name in self._names:
                return self._names[name]
            for expression in self._expressions:
                if expression.match(name[:_MOST_CHARACTERS]):
                    return expression.pattern
        return None


def _compiled(pattern: str) -> re.Pattern[str]:
    choices = sum(pattern.count(mark) for mark in "*+?{")
    repeats_group = re.search(r"\)[*+{]", pattern)
    if repeats_group or choices > _MOST_REPEATS or pattern.count("|") > 8 or len(pattern) > _MOST_CHARACTERS:
        raise UnsupportedError(
            f"the tensor-parallel rule {short_repr(pattern)} is too intricate to be matched safely; convert "
            "the checkpoint with DeepSpeed's ds_to_universal, and open its result"
        )
    try:
        return re.compile(pattern)
    except re.error:
        raise DamagedError(f"the rule {short_repr(pattern)} is no regular expression") from None


class TpRules:
    """The record of one model file. AutoTP maps each parameter exactly, and other trainers list patterns."""

    def __init__(self, info: dict[Any, Any]) -> None:
        kinds = (_REPLICATED, _AVERAGED, _ROWS, _VOCABULARY, _TWO_HALVES, _UNSUPPORTED)
        self._kinds = {kind: Patterns(_keys(info.get(kind), kind)) for kind in kinds}
        self._fused: dict[str, dict[Any, Any]] = {}
        for saved in as_list(info.get(_FUSED) or [], _FUSED):
            entry = as_dict(saved, "a fused parameter")
            self._fused.update(dict.fromkeys(map(str, as_list(entry.get("patterns"), "'patterns'")), entry))
        self._widths = as_dict(info.get("sub_param_shard_widths") or {}, "the shards' widths")
        affine = as_dict(info.get("affine_map") or {}, "'affine_map'")
        if affine.get("version", 1) != 1:
            raise UnsupportedError("its tensor-parallel map is of a newer version; upgrade shardfmt")
        self._maps = as_dict(affine.get("params") or {}, "the map's 'params'")
        self._fused_patterns, self._map_patterns = Patterns(self._fused), Patterns(self._maps)

    def __bool__(self) -> bool:
        return any(self._kinds.values()) or bool(self._fused or self._maps)

    def is_averaged(self, names: Sequence[str]) -> bool:
        return self._is(_AVERAGED, names)

    def _is(self, kind: str, names: Sequence[str]) -> bool:
        return self._kinds[kind].find(names) is not None

    def layouts(self, names: Sequence[str], shapes: Sequence[Shape]) -> list[Layout] | None:
        """Each rank's layout of the parameter with these names, or None if no rule mentions it."""
        if self._is(_UNSUPPORTED, names):
            raise UnsupportedError(
                f"DeepSpeed itself has recorded that it cannot join the shards of {names[0]}"
            )
        if pattern := self._map_patterns.find(names):
            return _mapped(names[0], as_dict(self._maps[pattern], "a parameter's map"), shapes)
        if self._is(_REPLICATED, names) or self._is(_AVERAGED, names):
            return [whole_layout(shape) for shape in shapes]
        if self._is(_TWO_HALVES, names):
            return _concatenated(shapes, 0, [[size // 2 for size in _sizes(shapes, 0)]] * 2)
        if pattern := self._fused_patterns.find(names):
            return self._fused_layouts(pattern, shapes)
        if self._is(_ROWS, names):
            return _concatenated(shapes, 1, [_sizes(shapes, 1)])
        if self._is(_VOCABULARY, names):
            return by_rows(shapes)
        return None

    def _fused_layouts(self, pattern: str, shapes: Sequence[Shape]) -> list[Layout]:
        entry, ranks = self._fused[pattern], len(shapes)
        dim = count(entry.get("partition_dim"), "'partition_dim'")
        view = as_list(entry.get("shape"), "a fused parameter's shape")
        if len(view) != len(shapes[0]) or dim >= len(view):
            raise UnsupportedError(f"the shards of {short_repr(pattern)} are cut in a view of another shape")
        if pattern in self._widths:
            widths = [as_sizes(row, "the widths") for row in as_list(self._widths[pattern], "the widths")]
        elif type(view[dim]) is int:  # older releases give the number of equal parts
            parts = count(view[dim], "the number of fused parts", max(_sizes(shapes, dim)), least=1)
            widths = [tuple(size // parts for size in _sizes(shapes, dim))] * parts
        else:
            widths = [(size // ranks,) * ranks for size in as_sizes(view[dim], "the fused sizes")]
        return _concatenated(shapes, dim, widths)


def _keys(saved: object, what: str) -> list[Any]:
    return list(saved) if isinstance(saved, dict) else as_list(saved or [], what)


def by_rows(shapes: Sequence[Shape]) -> list[Layout]:
    """The shards one after the other along dimension 0, which is DeepSpeed's default."""
    return _concatenated(shapes, 0, [_sizes(shapes, 0)])


def _sizes(shapes: Sequence[Shape], dim: int) -> list[int]:
    if any(dim >= len(shape) for shape in shapes):
        raise DamagedError(f"a rule splits dimension {dim} of a shard with the shape {shapes[0]}")
    return [shape[dim] for shape in shapes]


def _concatenated(shapes: Sequence[Shape], dim: int, widths: Sequence[Sequence[int]]) -> list[Layout]:
    """The whole tensor has its fused parts in turn along `dim`. `widths[part][rank]` is a rank's share."""
    others = {shape[:dim] + shape[dim + 1 :] for shape in shapes}
    totals = [sum(shares) for shares in itertools.zip_longest(*widths, fillvalue=0)]
    if len(others) > 1 or totals != _sizes(shapes, dim):
        raise DamagedError(f"shards with the shapes {list(shapes)} do not fit their rule")
    whole = as_shape((*shapes[0][:dim], sum(totals), *shapes[0][dim + 1 :]))
    boxes: list[list[tuple[Box, Box]]] = [[] for _ in shapes]
    filled, start = [0] * len(shapes), 0
    for part in widths:
        for rank, width in enumerate(part):
            if width and all(whole):
                local = _band(shapes[rank], dim, filled[rank], width)
                boxes[rank].append((local, _band(whole, dim, start, width)))
            filled[rank] += width
            start += width
    return [checked_layout(whole, shape, tuple(own), None) for shape, own in zip(shapes, boxes, strict=True)]


def _band(shape: Shape, dim: int, start: int, width: int) -> Box:
    box = full_box(shape)
    return (*box[:dim], (start, start + width), *box[dim + 1 :])


def _mapped(name: str, entry: dict[Any, Any], shapes: Sequence[Shape]) -> list[Layout]:
    """The layouts in an affine map, which gives each piece as an offset and strides on either side."""
    whole = as_sizes(entry.get("logical_shape"), "'logical_shape'")
    ranks = as_dict(entry.get("ranks"), "the map's 'ranks'")
    layouts = []
    for rank, shape in enumerate(shapes):
        own = as_dict(ranks.get(rank), "a rank's map")
        if as_sizes(own.get("shard_shape"), "'shard_shape'") != shape:
            raise DamagedError(f"the shard of {name} has the shape {shape}, and its map has another")
        boxes = []
        for saved in as_list(own.get("pieces"), "'pieces'"):
            piece = as_dict(saved, "a piece")
            size = as_sizes(piece.get("shape"), "a piece's shape")
            if piece.get("scale", 1.0) != 1.0:
                raise UnsupportedError(f"each rank holds {name} multiplied by a factor, which is not undone")
            if all(size):
                local = _box(name, piece.get("dest"), size, shape)
                boxes.append((local, _box(name, piece.get("source"), size, whole)))
        layouts.append(checked_layout(whole, shape, tuple(boxes), None))
    return layouts


def _box(name: str, address: object, size: Shape, shape: Shape) -> Box:
    """The box of `size` that starts at an offset in a row-major tensor of `shape`."""
    parts = as_list(address, "a piece's address")
    if len(parts) != 2:
        raise DamagedError("a piece's address must be an offset and strides")
    offset, strides = count(parts[0], "a piece's offset"), as_sizes(parts[1], "a piece's strides")
    box = []
    if len(size) == len(strides) == len(shape) and all(shape):
        for length, stride, usual, limit in zip(size, strides, row_major(shape), shape, strict=True):
            start, offset = divmod(offset, usual)
            if (stride == usual or length == 1) and start + length <= limit:
                box.append((start, start + length))
    if len(box) != len(shape) or len(size) != len(shape):
        raise UnsupportedError(f"the shards of {name} are not plain blocks of the whole tensor")
    return tuple(box)
