"""Layouts, meshes and rules as JSON."""

from collections.abc import Callable
from functools import lru_cache

from shardfmt.errors import DamagedError
from shardfmt.format.strict_json import Json, count, counts, expect, field, short_repr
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
    """A layout as manifests and headers store it."""
    record: dict[str, Json] = {
        "unsharded_shape": layout.unsharded_shape,
        "local_shape": layout.local_shape,
        "pairs": [{"local": local, "global": whole} for local, whole in layout._boxes],
    }
    if layout.flat_range is not None:
        record["flat_range"] = layout.flat_range
    return record


def decode_layout(record: Json) -> Layout:
    """The layout in `record`, checked against every rule and limit."""
    whole, local = decode_shape(record, "unsharded_shape"), decode_shape(record, "local_shape")
    pairs = field(record, "pairs", list)
    if len(pairs) > MAX_PAIRS:
        raise DamagedError(f"a layout has {len(pairs)} slice pairs, and the limit is {MAX_PAIRS}")
    boxes = tuple([(_box(pair, "local", local), _box(pair, "global", whole)) for pair in pairs])
    for here, there in boxes:
        if box_shape(here) != box_shape(there):
            raise DamagedError(f"the two sides of a slice pair differ in size: {here} and {there}")
    flat_range = None
    if "flat_range" in record:
        flat_range = _interval(record["flat_range"])
    return checked_layout(whole, local, boxes, flat_range)


def decode_shape(record: Json, key: str) -> Shape:
    """The shape in `record[key]`."""
    sizes = field(record, key, list)
    if set(map(type, sizes)) - {int}:
        raise DamagedError(f"the sizes in {key!r} must be integers, not {short_repr(sizes)}")
    return _checked_shape(tuple(sizes))


def _interval(value: Json) -> tuple[int, int]:
    if type(value) is not list or len(value) != 2 or type(value[0]) is not int or type(value[1]) is not int:
        raise DamagedError(f"a range must be two integers, not {short_repr(value)}")
    return value[0], value[1]


def _box(pair: Json, side: str, shape: Shape) -> Box:
    """One side of a slice pair, which must be a box within `shape` that is not empty."""
    box = tuple(map(_interval, field(pair, side, list)))
    if not _lies_within(box, shape):
        raise DamagedError(f"the {side} slices {short_repr(box)} are empty or do not fit the shape {shape}")
    return box


def _lies_within(box: Box, shape: Shape) -> bool:
    if len(box) != len(shape):
        return False
    return all(0 <= start < stop <= size for (start, stop), size in zip(box, shape, strict=True))


def decode_axes(value: Json) -> Axes:
    """The axes of a mesh, from a list of names with sizes."""
    sizes = {}
    for axis in expect(value, list, "a mesh")[: MAX_AXES + 1]:  # one too many is enough to be refused
        if type(axis) is not list or len(axis) != 2 or expect(axis[0], str, "an axis name") in sizes:
            raise DamagedError(f"a mesh axis must be a name of its own and a size, not {short_repr(axis)}")
        name, size = axis
        sizes[name] = count(size, "the size of an axis", least=1)
    return Mesh(**sizes)._axes


def encode_hint(hint: Hint) -> dict[str, Json]:
    """A mesh and the rules that divided a tensor over it, as a manifest stores them."""
    return {"mesh": hint.axes, "rules": [_encode_rule(rule) for rule in hint.rules]}


def _encode_rule(rule: Rule) -> dict[str, Json]:
    record = {"type": "split" if isinstance(rule, Split) else "flat"}
    for option, value in vars(rule).items():
        if value is not None and value is not False:  # defaults are left out
            record[option] = value
    return record


def decode_hint(record: Json) -> Hint | None:
    """The hint in `record`, or None if it has a rule or an option that a later version added.

    Such a hint can be ignored, since reading never needs one.
    """
    axes, records = decode_axes(field(record, "mesh", list)), field(record, "rules", list)
    are_known = [_is_known_rule(rule) for rule in records]
    if not all(are_known):
        return None
    rules = tuple(map(_decode_rule, records))
    check_rules(rules, dict(axes))
    return Hint(axes, rules)


def _is_known_rule(record: Json) -> bool:
    known_fields = _RULE_FIELDS.get(field(record, "type", str), set())
    return bool(record.keys() <= known_fields)


def _decode_rule(record: Json) -> Rule:
    axis, balanced = field(record, "axis", str), field(record, "balanced", bool, False)
    if record["type"] == "flat":
        return Flat(axis, balanced=balanced)
    dim = count(field(record, "dim", int), "'dim'", most=MAX_DIMS - 1, least=-MAX_DIMS)
    options: dict[str, Json] = {}
    if "chunks" in record:
        options["chunks"] = counts(record["chunks"], "'chunks'")
    if "unit" in record:
        options["unit"] = _one_or_each(record["unit"], lambda unit: count(unit, "'unit'"))
    if "repeat" in record:
        options["repeat"] = _one_or_each(record["repeat"], lambda flag: expect(flag, bool, "'repeat'"))
    if "pad_to" in record:
        options["pad_to"] = count(record["pad_to"], "'pad_to'")
    return Split(axis, dim, balanced=balanced, **options)


def _one_or_each(value: Json, decode: Callable[[Json], Json]) -> Json:
    """Decode an option that is given once for all chunks, or as a list with an item for each."""
    if type(value) is list:
        return [decode(item) for item in value]
    return decode(value)
