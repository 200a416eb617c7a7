"""What a trainer puts around the parts of its state that need explaining."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shardfmt.errors import UsageError
from shardfmt.layout import Layout

if TYPE_CHECKING:
    import torch

T = TypeVar("T", bound="torch.Tensor")

ANNOTATION = "_shardfmt_annotation"


@dataclass(eq=False)
class Shard:
    """A local tensor, and the part of the whole tensor that it holds."""

    tensor: torch.Tensor
    layout: Layout

    def __post_init__(self) -> None:
        _check_fit(self.tensor, self.layout)


class Annotation(NamedTuple):
    layout: Layout | None
    tied_to: str | None


def annotate(parameter: T, layout: Layout | None = None, *, tied_to: str | None = None) -> T:
    """Record what a parameter or buffer holds, and return it.

    Do it after anything that replaces the tensor object, such as `fully_shard`, `to_empty` or `deepcopy`.

    Args:
        layout: The layout of the local tensor. On a DTensor it overrides the placements.
        tied_to: The name, from the same root module, of the parameter on another stage that this one is
            tied to.
    """
    if layout is not None:
        _check_fit(parameter, layout)
    before = vars(parameter).get(ANNOTATION, Annotation(None, None))
    vars(parameter)[ANNOTATION] = Annotation(layout or before.layout, tied_to or before.tied_to)
    return parameter


def _check_fit(tensor: Any, layout: Layout) -> None:
    if not isinstance(layout, Layout) or not hasattr(tensor, "data_ptr"):
        kinds = f"{type(tensor).__name__} and {type(layout).__name__}"
        raise UsageError(f"a shard is a torch tensor and a Layout, not {kinds}")
    shape = tuple(getattr(tensor, "_local_tensor", tensor).shape)
    if shape != layout.shape:
        raise UsageError(f"the tensor has the shape {shape}, but its layout is for {layout.shape}")


class Stages:
    """Several modules that are parts of one model, such as one rank's virtual pipeline stages.

    Their names are saved side by side, as if they were one module.
    """

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.modules = list(modules)


class PerRank:
    """State that differs between ranks: a value, a random generator, or an object with `state_dict()`.

    Args:
        over: The mesh axes that it varies over, by default all. Ranks that differ only on other axes must
            hold the same, and those axes may change size.
    """

    def __init__(self, value: Any, over: str | Sequence[str] | None = None) -> None:
        self.value = value
        """The state. `load` replaces it, unless it can be loaded in place."""
        self.over = None if over is None else (over,) if isinstance(over, str) else tuple(over)
        self.saved: dict[tuple[int, ...], Any] | None = None
        """After a load on another mesh with `on_mesh_change="all"`: each saved state, by its coordinates."""


@dataclass
class MustMatch:
    """Settings that are saved like any value, but that `load` compares instead of replacing."""

    value: Any


@dataclass(eq=False)
class OptimizerState:
    """Describes an optimizer whose tensors are not the model's own parameters, as under ZeRO-1.

    Args:
        optimizer: Anything with `param_groups` and `state` laid out as in `torch.optim`.
        parameters: Each tensor in `param_groups`, by its parameter's name in the model. Give a `Shard` for
            one that is not the whole parameter.
        masters: True if those tensors are the master weights; or the masters by name, in the same layouts.
    """

    optimizer: Any
    parameters: Mapping[str, torch.Tensor | Shard]
    masters: bool | Mapping[str, torch.Tensor] = field(default=False, kw_only=True)
