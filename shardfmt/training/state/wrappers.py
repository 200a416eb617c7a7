"""What a trainer puts around the parts of its state that need explaining."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shardfmt import torch_compat
from shardfmt.errors import UsageError
from shardfmt.layout import Layout

if TYPE_CHECKING:
    import torch

T = TypeVar("T", bound="torch.Tensor")

ANNOTATION = "_shardfmt_annotation"


@dataclass(eq=False)
class Shard:
    """A local tensor, and the part of the whole tensor that it holds.

    Args:
        tensor: This rank's elements.
        layout: Where they lie in the whole tensor.

    Raises:
        UsageError: The tensor does not have the layout's shape.

    Example:
        >>> _ = sf.save({"weight": torch.arange(4)}, "whole")
        >>> layout = sf.Mesh(tp=2).layout((4,), sf.Split("tp", 0), rank=1)
        >>> shard = sf.Shard(torch.zeros(2, dtype=torch.int64), layout)
        >>> _ = sf.load({"weight": shard}, "whole")
        >>> shard.tensor
        tensor([2, 3])
    """

    tensor: torch.Tensor
    layout: Layout

    def __post_init__(self) -> None:
        _check_fit(self.tensor, self.layout)


class Annotation(NamedTuple):
    layout: Layout | None
    tied_to: str | None


def annotate(parameter: T, layout: Layout | None = None, *, tied_to: str | None = None) -> T:
    """Record on a parameter or buffer which part of the whole tensor it holds, or what it is tied to.

    Do it after anything that replaces the tensor object, such as `fully_shard`, `to_empty` or `deepcopy`.

    Args:
        parameter: The tensor to annotate.
        layout: The layout of the local tensor. On a DTensor it overrides the placements.
        tied_to: The name, from the same root module, of the parameter on another stage that this one is
            tied to.

    Returns:
        The same tensor.

    Raises:
        UsageError: The tensor does not have the layout's shape.

    Example:
        >>> layout = sf.Mesh(tp=2).layout((8, 3), sf.Split("tp", 0), rank=0)
        >>> weight = sf.annotate(torch.nn.Parameter(torch.empty(layout.shape)), layout)
        >>> weight.shape
        torch.Size([4, 3])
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
    shape = tuple(torch_compat.to_local(tensor).shape)
    if shape != layout.shape:
        raise UsageError(f"the tensor has the shape {shape}, but its layout is for {layout.shape}")


class Stages:
    """Several modules that are parts of one model, such as one rank's virtual pipeline stages.

    Their names are saved side by side, as if they were one module.

    Args:
        modules: The parts. No two may give the same name.

    Example:
        >>> first, last = (torch.nn.ModuleDict({key: torch.nn.Linear(2, 2, bias=False)}) for key in "03")
        >>> _ = sf.save({"model": sf.Stages([first, last])}, "stages")
        >>> list(sf.open("stages").tensors)
        ['model/0.weight', 'model/3.weight']
    """

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.modules = list(modules)


class PerRank:
    """State that differs between ranks. Each rank gets its own back.

    Args:
        value: A value, a random generator, or an object with `state_dict()`.
        over: The mesh axes that it varies over, by default all. Ranks that differ only on other axes must
            hold the same, and those axes may change size.

    Example:
        >>> _ = sf.save({"offset": sf.PerRank(640)}, "step-1")
        >>> offset = sf.PerRank(0)
        >>> _ = sf.load({"offset": offset}, "step-1")
        >>> offset.value
        640
    """

    def __init__(self, value: Any, over: str | Sequence[str] | None = None) -> None:
        self.value = value
        """The state. `load` replaces it, unless it can be loaded in place."""
        if isinstance(over, str):
            over = [over]
        self.over = None if over is None else tuple(over)
        self.saved: dict[tuple[int, ...], Any] | None = None
        """After a load on another mesh with `on_mesh_change="all"`: each saved state, by its coordinates."""


@dataclass(eq=False)
class RankZero:
    """State that may differ between ranks, of which rank 0's is saved and every rank gets that back.

    If rank 0 does not have it, the lowest rank that does saves it.

    Args:
        value: A value, a whole tensor, or an object with `state_dict()`. `load` replaces it, unless it can be
            loaded in place.

    Example:
        >>> _ = sf.save({"best_loss": sf.RankZero(0.25)}, "step-1")
        >>> best = sf.RankZero(None)
        >>> _ = sf.load({"best_loss": best}, "step-1")
        >>> best.value
        0.25
    """

    value: Any


@dataclass
class MustMatch:
    """Settings that are saved like any value, but that `load` compares instead of replacing.

    A load with other settings raises `MismatchError`, and lists each difference.

    Args:
        value: The settings, such as a dict or a dataclass.

    Example:
        >>> _ = sf.save({"settings": sf.MustMatch({"sequence_length": 2048})}, "step-1")
        >>> _ = sf.load({"settings": sf.MustMatch({"sequence_length": 2048})}, "step-1")
    """

    value: Any


@dataclass(eq=False)
class OptimizerState:
    """Describes an optimizer whose tensors are not the model's own parameters, as under ZeRO-1.

    Args:
        optimizer: Anything with `param_groups` and `state` laid out as in `torch.optim`.
        parameters: Each tensor in `param_groups`, by its parameter's name in the model. Give a `Shard` for
            one that is not the whole parameter.
        masters: True if those tensors are the master weights; or the masters by name, in the same layouts.

    Example:
        >>> model = torch.nn.Linear(2, 2, bias=False).bfloat16()
        >>> masters = {"weight": model.weight.detach().float()}
        >>> optimizer = sf.OptimizerState(torch.optim.AdamW(masters.values()), masters, masters=True)
        >>> _ = sf.save({"model": model, "optimizer": optimizer}, "step-0")
        >>> list(sf.open("step-0").tensors)
        ['model/weight', 'optimizer/state/weight/master']
    """

    optimizer: Any
    parameters: Mapping[str, torch.Tensor | Shard]
    masters: bool | Mapping[str, torch.Tensor] = field(default=False, kw_only=True)
