"""Layouts, meshes and rules as JSON."""

from collections.abc import Callable
from functools import lru_cache

from shardfmt.errors import DamagedError
from shardfmt.format.strict_json import Json, brief, count, counts, expect, field
from shardfmt.layout import Axes, Box, Flat, Hint, Layout, Mesh, Rule, Shape, Split
from shardfmt.layout.boxes import box_shape
from shardfmt.layout.layout import MAX_DIMS, MAX_PAIRS, as_shape, checked_layout
from shardfmt.layout.mesh import MAX_AXES
from shardfmt.layout.rules import check_rules

_checked_shape = lru_cache(maxsize=1024)(as_shape)  # the layouts of a manifest have few distinct shapes
_RULE_FIELDS = {
    "split": {"type", "axis", "balanced", "dim", "chunks", "unit", "repeat", "pad_to"},
    "flat": {"type", "axis", "balanced"},
}


def encode_layout(layout: Layout) -> dict[str, Json]:
    record: dict[str, Json] = {
        "unsharded_shape": layout.unsharded_shape,
        "local_shape": layout.local_shape,
        "pairs": [{"local": local, "global": whole} for local, whole in layout._boxes],
    }
    if layout.flat_range is not None:
        record["flat_range"] = layout.flat_range
    return record


def decode_layout(record: Json) -> Layout:
    whole, local = decode_shape(record, "unsharded_shape"), decode_shape(record, "local_shape")
    pairs = field(record, "pairs", list)
    if len(pairs) > MAX_PAIRS:
        raise DamagedError(f"a layout has {len(pairs)} slice pairs, and the limit is {MAX_PAIRS}")
    boxes = tuple([(_box(pair, "local", local), _box(pair, "global", whole)) for pair in pairs])
    for here, there in boxes:
        if box_shape(here) != box_shape(there):
            raise DamagedError(f"the two sides of a slice pair differ in size: {here} and {there}")
    flat = _interval(record["flat_range"]) if "flat_range" in record else None
    return checked_layout(whole, local, boxes, flat)


def decode_shape(record: Json, key: str) -> Shape:
    sizes = field(record, key, list)
    if set(map(type, sizes)) - {int}:
        raise DamagedError(f"the sizes in {key!r} must be integers, not {brief(sizes)}")
    return _checked_shape(tuple(sizes))


def _interval(value: Json) -> tuple[int, int]:
    if type(value) is not list or len(value) != 2 or type(value[0]) is not int or type(value[1]) is not int:
        raise DamagedError(f"a range must be two integers, not {brief(value)}")
    return value[0], value[1]


def _box(pair: Json, side: str, shape: Shape) -> Box:
    box = tuple(map(_interval, field(pair, side, list)))
    if len(box) != len(shape) or not all(0 <= a < b <= n for (a, b), n in zip(box, shape, strict=True)):
        raise DamagedError(f"the {side} slices {brief(box)} are empty or do not fit the shape {shape}")
    return box


def decode_axes(value: Json) -> Axes:
    sizes = {}
    for axis in expect(value, list, "a mesh")[: MAX_AXES + 1]:
        if type(axis) is not list or len(axis) != 2 or expect(axis[0], str, "an axis name") in sizes:
            raise DamagedError(f"a mesh axis must be a name of its own and a size, not {brief(axis)}")
        sizes[axis[0]] = count(axis[1], "the size of an axis", least=1)
    return Mesh(**sizes)._axes


def encode_hint(hint: Hint) -> dict[str, Json]:
    return {"mesh": hint.axes, "rules": [_encode_rule(rule) for rule in hint.rules]}


def _encode_rule(rule: Rule) -> dict[str, Json]:
    options = {key: value for key, value in vars(rule).items() if value is not None and value is not False}
    return {"type": "split" if isinstance(rule, Split) else "flat", **options}


def decode_hint(record: Json) -> Hint | None:
    """None for a hint with a rule or an option that a later version added: a hint is never needed to read."""
    axes, records = decode_axes(field(record, "mesh", list)), field(record, "rules", list)
    known = [_RULE_FIELDS.get(field(rule, "type", str), set()) for rule in records]
    if any(rule.keys() - fields for rule, fields in zip(records, known, strict=True)):
        return None
    rules = tuple(map(_decode_rule, records))
    check_rules(rules, dict(axes))
    return Hint(axes, rules)


def _decode_rule(record: Json) -> Rule:
    axis, balanced = field(record, "axis", str), field(record, "balanced", bool, False)
    if record["type"] == "flat":
        return Flat(axis, balanced=balanced)
    return Split(
        axis,
        count(field(record, "dim", int), "'dim'", MAX_DIMS - 1, -MAX_DIMS),
        counts(record["chunks"], "'chunks'") if "chunks" in record else None,
        unit=_one_or_each(record["unit"], lambda unit: count(unit, "'unit'")) if "unit" in record else None,
        repeat=_one_or_each(record.get("repeat", False), lambda flag: expect(flag, bool, "'repeat'")),
        pad_to=count(record["pad_to"], "'pad_to'") if "pad_to" in record else None,
        balanced=balanced,
    )


def _one_or_each(value: Json, decode: Callable[[Json], Json]) -> Json:
    return list(map(decode, value)) if type(value) is list else decode(value)
