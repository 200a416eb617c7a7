"""The pipeline engine's tied layers.

The optimizer and the module call their parameters `tied_modules.<key>.<name>`, while their weights lie in the
file of each layer that uses them. Nothing records which layers those are, so the masters' values must tell.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import MASTER
from shardfmt.interop.deepspeed.partitions import reshaped
from shardfmt.interop.deepspeed.tag import Tag
from shardfmt.interop.deepspeed.weights import RankState, rounded_weight
from shardfmt.interop.reassembly.samples import Sample, take_sample
from shardfmt.interop.reassembly.state import NamedState
from shardfmt.layout import Shape

TIED = "tied_modules."


def layer_shape(tag: Tag, rank: RankState, name: str, numel: int) -> Shape:
    """The shape of a parameter of which the optimizer has recorded only the size."""
    if name in rank.weights:
        return rank.weights[name].shape
    for other, weight in rank.weights.items():
        if name.startswith(TIED) and _same_attribute(name, other) and math.prod(weight.shape) == numel:
            return weight.shape  # a guess, which `name_tied_layers` corrects once it has found the layer
    raise tag.files.incomplete([f"the layer file with {name}"])


def _same_attribute(tied: str, name: str) -> bool:
    """Whether `tied_modules.<key>.<a>` and `<layer>.<a>` end alike."""
    return tied.split(".", 2)[-1] == name.partition(".")[2]


def name_tied_layers(tag: Tag, rank: RankState, stages: Sequence[NamedState]) -> None:
    """Give the weights of tied layers the names that the optimizer has for them.

    Only some of a tied module's parameters are kept equal across stages. A later stage's own copy of another
    one, such as a bias, is named after its layer instead.
    """
    trained = {name for stage in stages for name in stage.state}
    first_masters: dict[str, Sample] = {}
    renames: dict[str, str] = {}
    for number, stage in enumerate(stages):
        for name in [name for name in stage.state if name.startswith(TIED)]:
            master = stage.state[name][MASTER]
            sample = take_sample(tag.source, master)
            uses = _layers_using(tag, rank, name, sample, trained)
            if first_masters.setdefault(name, sample) != sample:
                own_name = uses[0] if uses else f"stage_{number}.{name}"
                _rename_state(stage, name, own_name)
                name = own_name
            if uses:
                _reshape_state(stage, name, rank.weights[uses[0]].shape)
            elif name not in rank.weights:  # its layer has a `forward_fn`, and so no file
                rank.weights[name] = rounded_weight(tag, master, None)
            renames.update(dict.fromkeys(uses, name))
    _rename_weights(rank, renames)


def _layers_using(tag: Tag, rank: RankState, tied: str, master: Sample, trained: Container[str]) -> list[str]:
    return [
        name
        for name, weight in rank.weights.items()
        if name not in trained
        and _same_attribute(tied, name)
        and master.rounds_to(take_sample(tag.source, weight))
    ]


def _rename_state(stage: NamedState, old: str, new: str) -> None:
    stage.state[new] = stage.state.pop(old)
    for group in stage.groups:
        if old in group.names:
            group.names[group.names.index(old)] = new


def _reshape_state(stage: NamedState, name: str, shape: Shape) -> None:
    for key, item in stage.state[name].items():
        if isinstance(item, TensorInfo):
            stage.state[name][key] = reshaped(item, shape)


def _rename_weights(rank: RankState, renames: dict[str, str]) -> None:
    """The buffers and frozen parameters of a tied module's first layer go along with its weights."""
    modules: dict[str, str] = {}
    for old, new in renames.items():
        if new.startswith(TIED):
            modules.setdefault(".".join(new.split(".", 2)[:2]), old.partition(".")[0])
    module_of_layer = {layer: module for module, layer in modules.items()}

    def renamed(name: str) -> str:
        layer, _, attribute = name.partition(".")
        if name not in renames and layer in module_of_layer:
            return f"{module_of_layer[layer]}.{attribute}"
        return renames.get(name, name)

    weights: dict[str, TensorInfo] = {}
    for name, weight in rank.weights.items():
        weights.setdefault(renamed(name), weight)
    rank.weights = weights
    rank.order = [renamed(name) for name in rank.order]
