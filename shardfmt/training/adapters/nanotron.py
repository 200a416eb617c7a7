"""Recognises nanotron's parameters, models and optimizers."""

from collections.abc import Callable
from typing import Any

from shardfmt.interop.nanotron.model import Model
from shardfmt.layout import Flat, Hint, Layout, Mesh, Split
from shardfmt.layout.infer import infer_split
from shardfmt.layout.layout import with_flat_range
from shardfmt.layout.mesh import current_rank
from shardfmt.layout.rules import split_range
from shardfmt.training.adapters.trainer import AdaptedOptimizer, SteppedPart, TrainerAdapter

# The axes of the matrix of ranks by its number of dimensions, for versions that do not name them.
_AXES = {3: ("pp", "dp", "tp"), 4: ("ep", "pp", "dp", "tp")}


class NanotronAdapter(TrainerAdapter):
    """Reads the slice pairs and ties of a `NanotronParameter`, and the offsets of nanotron's ZeRO-1."""

    def layout_of(self, parameter: Any) -> Layout | None:
        if not getattr(parameter, "is_sharded", False) or not hasattr(parameter, "get_sharded_info"):
            return None
        info = parameter.get_sharded_info()
        pairs = info.local_global_slices_pairs
        layout = Layout(info.unsharded_shape, parameter.shape, pairs)
        ranks = list(getattr(info, "global_ranks", ()))
        if current_rank() in ranks:
            rule = infer_split(pairs, layout, "tp", len(ranks), ranks.index(current_rank()))
            if rule is not None:
                layout._hint = Hint((("tp", len(ranks)),), (rule,))
        return layout

    def refine_hint(self, layout: Layout, name: str, model: Any) -> None:
        """Add the head size from the model's config, so that a reshard never cuts a head."""
        if layout._hint is None or layout.mesh is not None:  # then it was not inferred from slice pairs
            return
        config = getattr(model, "config", None) or getattr(getattr(model, "module", None), "config", None)
        axes, (rule, *_) = layout._hint
        if isinstance(rule, Split) and (heads := getattr(config, "num_attention_heads", None)):
            refined = Model({"num_attention_heads": heads}).refined(name, layout.unsharded_shape, rule)
            layout._hint = Hint(axes, (refined,))

    def tie_of(self, parameter: Any) -> tuple[Any, str] | None:
        if not getattr(parameter, "is_tied", False) or not hasattr(parameter, "get_tied_info"):
            return None
        info = parameter.get_tied_info()
        return getattr(info, "root_module", None), info.name

    def mesh_of(self, model: Any) -> Mesh | None:
        context = getattr(model, "parallel_context", None)
        ranks = getattr(context, "world_rank_matrix", None)
        if ranks is None:
            return None
        names = getattr(context, "parallel_order", None) or _AXES.get(ranks.ndim)
        return Mesh.from_ranks(names, ranks) if names else None

    def inner_optimizer(self, optimizer: Any) -> Any:
        return _layers(optimizer)[-1] if _is_wrapper(optimizer) else None

    def view_optimizer(self, optimizer: Any, weight_layout: Callable[[str], Layout]) -> AdaptedOptimizer:
        layers = _layers(optimizer)
        zero = next((layer for layer in layers if hasattr(layer, "param_name_to_dp_rank_offsets")), None)
        groups = []
        for index, group in enumerate(layers[-1].param_groups):
            stepped = {optimizer.id_to_name[id(tensor)]: tensor for tensor in group["params"]}
            names = list(stepped)
            if zero is not None:
                names = [name for name, _ in zero.zero_named_param_groups[index]["named_params"]]
            parts = []
            for name in names:
                if name not in stepped:
                    parts.append(SteppedPart(name))
                elif zero is None:
                    parts.append(SteppedPart(name, stepped[name], weight_layout(name)))
                else:
                    parts.append(
                        SteppedPart(name, stepped[name], _zero_layout(weight_layout(name), zero, name))
                    )
            groups.append(parts)
        return AdaptedOptimizer(groups, any(hasattr(layer, "gradient_accumulator") for layer in layers))


def _is_wrapper(thing: object) -> bool:
    has_names = isinstance(getattr(thing, "id_to_name", None), dict)  # some objects answer to any attribute
    return has_names and hasattr(thing, "optimizer") and hasattr(thing, "param_groups")


def _layers(optimizer: Any) -> list[Any]:
    """nanotron's optimizers wrap each other. The last is torch's."""
    layers = [optimizer]
    while _is_wrapper(layers[-1]):
        layers.append(layers[-1].optimizer)
    return layers


def _zero_layout(layout: Layout, zero: Any, name: str) -> Layout:
    """This rank's range of a parameter under `ZeroDistributedOptimizer`."""
    ranks, index = zero.dp_pg.size(), zero.dp_pg.rank()
    start, stop = map(int, zero.param_name_to_dp_rank_offsets[name].get(index, (0, 0)))
    flat = with_flat_range(layout, (start, stop))
    usual_start, usual_stop = split_range(layout._numel, ranks, index, balanced=True)
    is_usual = (usual_start, usual_stop) == (start, stop) or (usual_start == usual_stop and start == stop)
    splits_are_known = layout._hint is not None or layout.shape == layout.unsharded_shape
    if is_usual and splits_are_known:
        axes, rules = layout._hint or ((), ())
        flat._hint = Hint((("dp", ranks), *axes), (*rules, Flat("dp", balanced=True)))
    return flat
