"""What a node of the state lies within, which decides how freely a load may replace it."""

from __future__ import annotations

from dataclasses import dataclass, field

from shardfmt.training.load.match_optimizer import Handover
from shardfmt.training.load.param_groups import GroupReorderer


@dataclass(frozen=True)
class Nesting:
    """What a node lies within."""

    owner: str | None = None
    """The name of the object whose state dict it is part of."""
    takes_saved_form: bool = False
    """Whether containers may gain and lose items, and tensors be replaced by new ones."""
    in_optimizer: bool = False
    """Whether it is part of a plain dict in one of the forms of an optimizer's state."""
    reorderer: GroupReorderer | None = None
    handover: Handover = field(default_factory=Handover)
