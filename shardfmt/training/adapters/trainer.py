"""The seam for a trainer whose parameters and optimizers carry their own description of how they are split.

To support another trainer, subclass `TrainerAdapter` and add it to the table in `adapters/known.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardfmt.layout import Layout, Mesh


class SteppedPart(NamedTuple):
    """What an optimizer steps on this rank for one parameter."""

    parameter: str
    """The parameter's name in its model."""
    tensor: Any = None
    """None if other ranks step all of it."""
    layout: Layout | None = None


class AdaptedOptimizer(NamedTuple):
    """A trainer's optimizer, in the terms of `torch.optim`."""

    groups: list[list[SteppedPart]]
    """All parameters of each group, in the order of the inner optimizer's groups."""
    has_masters: bool
    """Whether the stepped tensors are master weights."""


class TrainerAdapter:
    """Recognises one trainer's objects by what they carry, without importing that trainer.

    Each method returns None for an object that is not this trainer's.
    """

    def layout_of(self, parameter: Any) -> Layout | None:
        """The part of the whole tensor that a parameter holds."""
        return None

    def refine_hint(self, layout: Layout, name: str, model: Any) -> None:
        """Add to the rules of a layout from `layout_of` what only the parameter's model can tell."""

    def tie_of(self, parameter: Any) -> tuple[Any, str] | None:
        """For a tied parameter: a module (None for the outermost), and all ranks' name from it."""
        return None

    def mesh_of(self, model: Any) -> Mesh | None:
        """The mesh of the job that a model runs in."""
        return None

    def inner_optimizer(self, optimizer: Any) -> Any:
        """The torch optimizer that holds the state of one of the trainer's optimizers."""
        return None

    def view_optimizer(self, optimizer: Any, weight_layout: Callable[[str], Layout]) -> AdaptedOptimizer:
        """Describe an optimizer for which `inner_optimizer` gave one. `weight_layout` takes a name."""
        raise NotImplementedError
