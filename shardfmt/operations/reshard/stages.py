"""Puts tensors on pipeline stages. A stage decides only which rank's file holds a tensor, never its value."""

import re

from shardfmt.errors import UsageError
from shardfmt.format.catalogue import Catalogue
from shardfmt.format.optimizers import state_entries
from shardfmt.layout.mesh import unravel
from shardfmt.layout.rules import split_range

_LAYER_NUMBER = re.compile(r"[./](\d{1,9})[./]")
_LAST_STAGE = re.compile(r"head|norm|ln_f|output|classifier")
_FIRST_STAGE = re.compile(r"emb|wte|wpe")


def assign_stages(catalogue: Catalogue, pp: int) -> dict[str, int]:
    """Each tensor's stage: the one that it had if `pp` is unchanged, or else by its layer number."""
    if pp == 1:
        return {}
    ranks = {name: tensor.pieces[0].rank for name, tensor in catalogue.tensors.items() if tensor.pieces}
    if dict(catalogue.mesh).get("pp") == pp and None not in ranks.values():
        return {name: unravel(catalogue.mesh, rank or 0)["pp"] for name, rank in ranks.items()}

    # Optimizer state goes by its parameter's name. The slashes let a number at either end be found.
    entries = state_entries(catalogue)
    labels = {name: f"/{name}" for name in catalogue.tensors}
    labels |= {name: f"/{entries[name].parameter}/" for name in catalogue.tensors if name in entries}
    layers = {name: int(found[1]) for name, label in labels.items() if (found := _LAYER_NUMBER.search(label))}
    stage_of_layer = _divide_layers(sorted(set(layers.values())), pp)
    stages = {}
    for name, label in labels.items():
        if name in layers:
            stages[name] = stage_of_layer[layers[name]]
        elif _LAST_STAGE.search(label) and not _FIRST_STAGE.search(label):
            stages[name] = pp - 1
        else:
            stages[name] = 0
    return stages


def _divide_layers(layers: list[int], pp: int) -> dict[int, int]:
    if len(layers) < pp:
        raise UsageError(
            f"pp={pp} needs at least {pp} layers, and the names hold {len(layers)} layer numbers"
        )
    stage_of_layer: dict[int, int] = {}
    for stage in range(pp):
        start, stop = split_range(len(layers), pp, stage, True)
        stage_of_layer |= dict.fromkeys(layers[start:stop], stage)
    return stage_of_layer
