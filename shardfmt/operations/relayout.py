"""Replays a checkpoint's stored rules at new sizes."""

import re
from collections.abc import Iterator, Mapping

from shardfmt.errors import UsageError, some
from shardfmt.format.catalogue import Catalogue
from shardfmt.format.optimizers import optimizer_states, state_parameters
from shardfmt.layout import Axes, Flat, Hint, Mesh, Rule
from shardfmt.layout.layout import is_whole
from shardfmt.layout.mesh import describe_axes, unravel
from shardfmt.layout.rules import share

_LAYER = re.compile(r"[./](\d{1,9})[./]")
_LAST_STAGE = re.compile(r"head|norm|ln_f|output|classifier")
_FIRST_STAGE = re.compile(r"emb|wte|wpe")


def resized_mesh(catalogue: Catalogue, sizes: Mapping[str, int], zero: int | None) -> Axes:
    """The checkpoint's mesh with the new `sizes`. Refuses a size that no rule could act on."""
    hints = {tensor.hint: None for tensor in catalogue.tensors.values() if tensor.hint}
    known = dict(catalogue.mesh) or {name: size for hint in hints for name, size in hint.axes}
    ruled = {rule.axis for hint in hints for rule in hint.rules}
    for axis, size in sizes.items():
        # Stages and data replicas need no rule, unless the data axis goes by another name.
        free = axis == "pp" or (axis == "dp" and (axis in known or not any("dp" in name for name in known)))
        if (
            size != known.get(axis, 1)
            and axis not in ruled
            and not free
            and (axis == "tp" or axis not in known)
        ):
            axes = describe_axes(tuple(known.items()))
            other_way = (
                f", or name an axis of the checkpoint's mesh ({axes}) as in --mesh AXIS=N" if known else ""
            )
            raise UsageError(
                f"no tensor has a rule for the axis {axis!r}, so there is no way to know how to split by it. "
                f"Give the rules in a plan file{other_way}"
            )
    elsewhere = {name for hint in hints for name, _ in hint.axes if catalogue.mesh and name not in known}
    asked = {**({"dp": known.get("dp", 1)} if zero == 1 else {}), **sizes}
    outer: dict[str, int] = {
        axis: asked[axis] for axis in ("pp", "dp") if axis in asked and axis not in known
    }
    inner = {
        axis: size for axis, size in asked.items() if axis in known or axis not in elsewhere or axis == "tp"
    }
    return Mesh(**(outer | known | inner))._axes


def new_hints(
    catalogue: Catalogue, mesh: Axes, sizes: Mapping[str, int], zero: int | None
) -> dict[str, Hint]:
    """For each tensor, the mesh and the rules to write it by."""
    old = dict(catalogue.mesh)
    resized = any(size != old.get(axis, 1) for axis, size in sizes.items() if axis != "pp")
    if resized and (unknown := _without_rule(catalogue)):
        raise UsageError(
            f"{some(unknown, 3)}: stored in shards, with no record of the rule that made them, so the rule "
            "for the new size cannot be known. Give it in a plan file, or load the checkpoint in the trainer"
        )
    states = state_parameters(catalogue) if zero is not None else {}
    hints = {}
    for name, tensor in catalogue.tensors.items():
        axes, rules = tensor.hint or ((), ())
        own = tuple([(axis, sizes.get(axis, size)) for axis, size in axes])
        fits = {item for item in own if any(rule.axis == item[0] for rule in rules)} <= set(mesh)
        home = mesh if fits else own  # experts, say, may live on a mesh of their own
        hints[name] = Hint(home, _with_zero(rules, zero, home) if name in states else rules)
    return hints


def _without_rule(catalogue: Catalogue) -> list[str]:
    """The tensors that are stored in shards, with no record of how those were made."""
    return [
        name
        for name, tensor in catalogue.tensors.items()
        if tensor.hint is None and not all(is_whole(piece.layout) for piece in tensor.pieces)
    ]


def relayout_notices(catalogue: Catalogue, hints: Mapping[str, Hint], zero: int | None) -> Iterator[str]:
    """Where the output is divided less than its user may think."""
    if joined := _without_rule(catalogue):
        yield f"{some(joined, 3)}: stored in shards with no record of their rule, so now joined"
    if zero == 1 and not any(
        rule.axis == "dp" and dict(hints[name].axes)["dp"] > 1
        for name in state_parameters(catalogue)
        for rule in hints[name].rules
    ):
        yield "ZeRO-1 divides nothing here: it needs a dp above 1, and optimizer state with parameter names"


def _with_zero(rules: tuple[Rule, ...], zero: int | None, mesh: Axes) -> tuple[Rule, ...]:
    if zero == 0:
        return tuple([rule for rule in rules if not (isinstance(rule, Flat) and rule.axis == "dp")])
    divided = "dp" not in dict(mesh) or any(rule.axis == "dp" for rule in rules)
    return rules if divided else (*rules, Flat("dp", balanced=True))


def stages(catalogue: Catalogue, pp: int) -> dict[str, int]:
    """Each tensor's pipeline stage: the one it had if `pp` is unchanged, or else by its layer number."""
    if pp == 1:
        return {}
    ranks = {name: tensor.pieces[0].rank for name, tensor in catalogue.tensors.items() if tensor.pieces}
    if dict(catalogue.mesh).get("pp") == pp and None not in ranks.values():
        return {name: unravel(catalogue.mesh, rank or 0)["pp"] for name, rank in ranks.items()}
    states = optimizer_states(catalogue)
    names = {
        name: f"/{states[name].parameter}/" if name in states else f"/{name}" for name in catalogue.tensors
    }
    numbers = {name: int(found[1]) for name, text in names.items() if (found := _LAYER.search(text))}
    layers = sorted(set(numbers.values()))
    if len(layers) < pp:
        raise UsageError(
            f"pp={pp} needs at least {pp} layers, and the names hold {len(layers)} layer numbers"
        )
    homes = {
        layer: stage for stage in range(pp) for layer in layers[slice(*share(len(layers), pp, stage, True))]
    }
    last = {
        name for name, text in names.items() if _LAST_STAGE.search(text) and not _FIRST_STAGE.search(text)
    }
    return {name: homes[numbers[name]] if name in numbers else (pp - 1) * (name in last) for name in names}
