"""Applies a checkpoint's stored split rules to a mesh of new sizes."""

from collections.abc import Iterator, Mapping

from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import Catalogue
from shardfmt.format.optimizers import state_parameters
from shardfmt.layout import Axes, Flat, Hint, Mesh, Rule
from shardfmt.layout.layout import is_whole
from shardfmt.layout.mesh import describe_axes


def resized_mesh(catalogue: Catalogue, sizes: Mapping[str, int], zero: int | None) -> Axes:
    """The checkpoint's mesh with the new `sizes`. Refuses a size that no rule could act on."""
    hints = list(dict.fromkeys(tensor.hint for tensor in catalogue.tensors.values() if tensor.hint))
    hinted_axes = {axis: size for hint in hints for axis, size in hint.axes}
    old = dict(catalogue.mesh) or hinted_axes
    ruled_axes = {rule.axis for hint in hints for rule in hint.rules}
    for axis, size in sizes.items():
        if size != old.get(axis, 1) and axis not in ruled_axes and _needs_a_rule(axis, old):
            raise _no_rule(axis, old)

    asked = dict(sizes)
    if zero == 1:
        asked = {"dp": old.get("dp", 1), **asked}
    # New axes for stages and replicas go outermost, as trainers have them.
    mesh: dict[str, int] = {axis: asked[axis] for axis in ("pp", "dp") if axis in asked and axis not in old}
    mesh |= old
    for axis, size in asked.items():
        belongs_to_another_mesh = axis in hinted_axes and axis not in old  # as that of experts may
        if axis == "tp" or not belongs_to_another_mesh:
            mesh[axis] = size
    return Mesh(**mesh)._axes


def _needs_a_rule(axis: str, mesh: Mapping[str, int]) -> bool:
    """Whether a new size for `axis` is a mistake unless some tensor is split over it."""
    if axis == "tp":
        return True
    if axis == "pp" or axis in mesh:
        return False
    if axis == "dp":  # more replicas need no rule, unless the data axis goes by another name
        return any("dp" in name for name in mesh)
    return True


def _no_rule(axis: str, mesh: Mapping[str, int]) -> UsageError:
    advice = "Give the rules in a plan file"
    if mesh:
        axes = describe_axes(tuple(mesh.items()))
        advice += f", or name an axis of the checkpoint's mesh ({axes}) as in --mesh AXIS=N"
    return UsageError(
        f"no tensor has a rule for the axis {axis!r}, so there is no way to know how to split by it. {advice}"
    )


def new_hints(
    catalogue: Catalogue, mesh: Axes, sizes: Mapping[str, int], zero: int | None
) -> dict[str, Hint]:
    """For each tensor, the mesh and the rules to write it by."""
    old = dict(catalogue.mesh)
    resized = any(size != old.get(axis, 1) for axis, size in sizes.items() if axis != "pp")
    if resized and (unknown := _without_rule(catalogue)):
        raise UsageError(
            f"{list_some(unknown, 3)}: stored in shards, with no record of the rule that made them, so the "
            "rule for the new size cannot be known. Give it in a plan file, or load the checkpoint in the "
            "trainer"
        )
    optimizer_state = state_parameters(catalogue) if zero is not None else {}
    hints = {}
    for name, tensor in catalogue.tensors.items():
        old_axes, rules = tensor.hint or ((), ())
        own_axes = tuple([(axis, sizes.get(axis, size)) for axis, size in old_axes])
        split_over = {rule.axis for rule in rules}
        fits_mesh = all((axis, size) in mesh for axis, size in own_axes if axis in split_over)
        axes = mesh if fits_mesh else own_axes  # experts, say, may live on a mesh of their own
        if name in optimizer_state:
            rules = _with_zero(rules, zero, axes)
        hints[name] = Hint(axes, rules)
    return hints


def resize_notices(catalogue: Catalogue, hints: Mapping[str, Hint], zero: int | None) -> Iterator[str]:
    """Where the output is divided less than its user may think."""
    if joined := _without_rule(catalogue):
        yield f"{list_some(joined, 3)}: stored in shards with no record of their rule, so now joined"
    if zero == 1 and not any(_is_split_over_dp(hints[name]) for name in state_parameters(catalogue)):
        yield "ZeRO-1 divides nothing here: it needs a dp above 1, and optimizer state with parameter names"


def _without_rule(catalogue: Catalogue) -> list[str]:
    """The tensors that are stored in shards, with no record of how those were made."""
    return [
        name
        for name, tensor in catalogue.tensors.items()
        if tensor.hint is None and not all(is_whole(piece.layout) for piece in tensor.pieces)
    ]


def _is_split_over_dp(hint: Hint) -> bool:
    return any(rule.axis == "dp" for rule in hint.rules) and dict(hint.axes)["dp"] > 1


def _with_zero(rules: tuple[Rule, ...], zero: int | None, mesh: Axes) -> tuple[Rule, ...]:
    """The rules of an optimizer tensor at the ZeRO stage `zero`."""
    if zero == 0:
        return tuple([rule for rule in rules if not (isinstance(rule, Flat) and rule.axis == "dp")])
    if "dp" not in dict(mesh) or any(rule.axis == "dp" for rule in rules):
        return rules
    return (*rules, Flat("dp", balanced=True))
