"""Recognises nanotron's parameters, models and optimizers by what they carry, without importing nanotron."""

from collections.abc import Iterator
from typing import Any

from shardfmt.interop.nanotron.model import Model
from shardfmt.layout import Flat, Hint, Layout, Mesh, Split
from shardfmt.layout.infer import infer_split
from shardfmt.layout.layout import with_flat_range
from shardfmt.layout.mesh import current_rank
from shardfmt.layout.rules import share

_AXES = {3: ("pp", "dp", "tp"), 4: ("ep", "pp", "dp", "tp")}  # of versions that do not name them


def layout_of(parameter: Any) -> Layout | None:
    if not getattr(parameter, "is_sharded", False) or not hasattr(parameter, "get_sharded_info"):
        return None
    info = parameter.get_sharded_info()
    layout = Layout(info.unsharded_shape, parameter.shape, info.local_global_slices_pairs)
    ranks = list(getattr(info, "global_ranks", ()))
    if current_rank() in ranks:
        rule = infer_split(
            info.local_global_slices_pairs, layout, "tp", len(ranks), ranks.index(current_rank())
        )
        layout._hint = None if rule is None else Hint((("tp", len(ranks)),), (rule,))
    return layout


def keep_heads_whole(layout: Layout, name: str, module: Any) -> None:
    """Add to an inferred rule what only the model's config tells, so that a reshard never cuts a head."""
    if layout._hint is None or layout.mesh is not None:
        return
    config = getattr(module, "config", None) or getattr(getattr(module, "module", None), "config", None)
    axes, (rule, *_) = layout._hint
    if isinstance(rule, Split) and (heads := getattr(config, "num_attention_heads", None)):
        model = Model({"num_attention_heads": heads})
        layout._hint = Hint(axes, (model.refined(name, layout.unsharded_shape, rule),))


def tie_of(parameter: Any) -> tuple[Any, str] | None:
    """A module (None for the outermost), and the name from it under which all ranks know a tied parameter."""
    if not getattr(parameter, "is_tied", False) or not hasattr(parameter, "get_tied_info"):
        return None
    info = parameter.get_tied_info()
    return getattr(info, "root_module", None), info.name


def mesh_of(module: Any) -> Mesh | None:
    context = getattr(module, "parallel_context", None)
    ranks = getattr(context, "world_rank_matrix", None)
    names = None if ranks is None else getattr(context, "parallel_order", None) or _AXES.get(ranks.ndim)
    return Mesh.from_ranks(names, ranks) if names else None


def is_optimizer(thing: object) -> bool:
    return hasattr(thing, "id_to_name") and hasattr(thing, "optimizer") and hasattr(thing, "param_groups")


def layers(optimizer: Any) -> Iterator[Any]:
    """nanotron's optimizers wrap each other. The last is torch's."""
    yield optimizer
    if is_optimizer(optimizer):
        yield from layers(optimizer.optimizer)


def zero_layout(layout: Layout, zero: Any, name: str) -> Layout:
    """This rank's range of a parameter under `ZeroDistributedOptimizer`."""
    ranks, index = zero.dp_pg.size(), zero.dp_pg.rank()
    start, stop = map(int, zero.param_name_to_dp_rank_offsets[name].get(index, (0, 0)))
    flat = with_flat_range(layout, (start, stop))
    usual = share(layout._numel, ranks, index, balanced=True)
    axes, rules = layout._hint or ((), ())
    known = layout._hint is not None or layout.shape == layout.unsharded_shape
    if known and (usual == (start, stop) or usual[1] - usual[0] == stop - start == 0):
        flat._hint = Hint((("dp", ranks), *axes), (*rules, Flat("dp", balanced=True)))
    return flat
