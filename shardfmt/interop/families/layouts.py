"""Model layouts: the names, fusions and row orders in which a program stores a model's parameters.

Each layout is given against the canonical names, which are those of a published Llama or Qwen MoE: nothing
is fused, and each expert is a module of its own. In a name, `{layer}` and `{expert}` stand for numbers, and
`{leaf}` for `weight` and `bias`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardfmt.interop.families.config import Config

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

LAYER = "model.layers.{layer}"
ATTENTION = LAYER + ".self_attn"
MLP = LAYER + ".mlp"
EXPERT = MLP + ".experts.{expert}"
SHARED_EXPERT = MLP + ".shared_expert"
ROUTER = MLP + ".gate.weight"

QKV = (ATTENTION + ".q_proj.{leaf}", ATTENTION + ".k_proj.{leaf}", ATTENTION + ".v_proj.{leaf}")


def gate_and_up(module: str) -> tuple[str, str]:
    """The two input projections of the MLP `module`, in the order in which they are fused."""
    return module + ".gate_proj.{leaf}", module + ".up_proj.{leaf}"


class Stored(NamedTuple):
    """One tensor of a layout.

    If `{expert}` is in the parts but not in the name, the experts are stacked along a new first dimension.
    """

    name: str
    parts: tuple[str, ...]
    """The canonical parameters whose rows it holds, one after the other."""
    by_group: bool = False
    """The rows go key/value head by key/value head: its query heads, then its k, then its v."""
    rope_pairs: bool = False
    """In each q and k head, the two rows that RoPE rotates together are neighbours, not half a head apart."""
    transposed: bool = False
    """A matrix is kept as (in, out)."""


class ModelLayout(NamedTuple):
    """How one program stores a model."""

    name: str
    tensors: tuple[Stored, ...] = ()
    prefixes: tuple[tuple[str, str], ...] = ()
    """For the parameters that `tensors` does not mention: how a canonical name starts, and how it starts
    here. The first match counts, and a parameter that matches none has no place in this layout."""
    padded_vocabulary: bool = False
    """The embedding and the head may have further rows, which belong to no token."""


class TrainerModel(NamedTuple):
    """A model that a trainer stores under names of its own, described in transformers' terms."""

    layout: ModelLayout
    config: Config
    """The `config.json` with which transformers computes the same."""
    settings_name: str
    """Where the trainer keeps the settings that the config was made from, for messages."""
    notices: Sequence[str] = ()


_UNCHANGED = (("", ""),)

CANONICAL = ModelLayout("transformers", prefixes=_UNCHANGED)

FUSED_PROJECTIONS = ModelLayout(
    "transformers, with fused projections",
    (
        Stored(ATTENTION + ".qkv_proj.{leaf}", QKV),
        Stored(MLP + ".gate_up_proj.{leaf}", gate_and_up(MLP)),
    ),
    _UNCHANGED,
)

# What transformers 5 has in memory. It still writes its files with the experts apart.
FUSED_EXPERTS = ModelLayout(
    "transformers, with fused experts",
    (
        Stored(MLP + ".experts.gate_up_proj", (EXPERT + ".gate_proj.weight", EXPERT + ".up_proj.weight")),
        Stored(MLP + ".experts.down_proj", (EXPERT + ".down_proj.weight",)),
    ),
    _UNCHANGED,
)

_SPARSE = LAYER + ".block_sparse_moe"

MIXTRAL = ModelLayout(
    "transformers, with Mixtral's experts",
    (
        Stored(_SPARSE + ".gate.weight", (ROUTER,)),
        Stored(_SPARSE + ".experts.{expert}.w1.weight", (EXPERT + ".gate_proj.weight",)),
        Stored(_SPARSE + ".experts.{expert}.w2.weight", (EXPERT + ".down_proj.weight",)),
        Stored(_SPARSE + ".experts.{expert}.w3.weight", (EXPERT + ".up_proj.weight",)),
    ),
    _UNCHANGED,
)

VISION = "vision_tower."
PROJECTOR = "multi_modal_projector."


def _with_vision(name: str, text: str, head: str, vision: str, projector: str) -> ModelLayout:
    prefixes = (("model.", text), ("lm_head.", head), (VISION, vision), (PROJECTOR, projector))
    return ModelLayout(f"transformers, {name}", prefixes=prefixes)


# transformers has moved the parts of its vision-language models twice, and reads the files of each era.
VISION_LANGUAGE = (
    _with_vision(
        "as published",
        "language_model.model.",
        "language_model.lm_head.",
        "vision_tower.vision_model.",
        PROJECTOR,
    ),
    _with_vision("as version 5 saves", "language_model.model.", "language_model.lm_head.", VISION, PROJECTOR),
    _with_vision(
        "in the memory of version 4",
        "model.language_model.",
        "lm_head.",
        "model.vision_tower.vision_model.",
        "model." + PROJECTOR,
    ),
    _with_vision(
        "in the memory of version 5",
        "model.language_model.",
        "lm_head.",
        "model." + VISION,
        "model." + PROJECTOR,
    ),
)
