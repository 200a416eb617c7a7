"""One rank's tensor and its layout, from any of the kinds of tensor that trainers use."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from shardfmt.errors import UsageError
from shardfmt.format.dtypes import BY_NAME, DType, dtype_named
from shardfmt.layout import Layout, Mesh
from shardfmt.layout.layout import is_whole, whole_layout
from shardfmt.training import nanotron
from shardfmt.training.dtensors import DTensorLayouts, is_dtensor
from shardfmt.training.wrappers import ANNOTATION, Shard

_DTYPES = {getattr(torch, name): dtype for name, dtype in BY_NAME.items() if hasattr(torch, name)}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(slots=True, eq=False)
class Held:
    tensor: torch.Tensor
    """Never a DTensor or another wrapper."""
    layout: Layout
    dtype: DType
    original: Any = None
    """The tensor as the trainer knows it."""
    tied_to: str | None = None
    """The full name under which another stage holds it."""
    buffer: bool = False
    frozen: bool = False
    followers: list[Held] = field(default_factory=list)
    """Optimizer state, which takes this layout even if that is settled later."""

    @property
    def split(self) -> bool:
        """Whether any rank holds less than the whole, which need not show in this rank's share."""
        hint = self.layout._hint
        divided = hint is not None and any(dict(hint.axes)[rule.axis] > 1 for rule in hint.rules)
        return divided or not is_whole(self.layout)

    def follower(self, tensor: torch.Tensor) -> Held:
        local = local_tensor(tensor)
        self.followers.append(Held(local, self.layout, stored_dtype(local.dtype), tensor))
        return self.followers[-1]

    def settle(self, layout: Layout) -> None:
        self.layout = layout
        for follower in self.followers:
            follower.settle(layout)


def stored_dtype(dtype: torch.dtype) -> DType:
    return _DTYPES.get(dtype) or dtype_named(dtype)


def check_empty(name: str, held: Held) -> None:
    """For a tensor without an address. Touching elements that it only claims to have would crash."""
    if held.tensor.numel():
        raise UsageError(
            f"{name}: its storage has been freed, as FSDP does to gathered parameters; pass the module"
        )


def local_tensor(tensor: Any) -> torch.Tensor:
    """The dense tensor that holds this rank's elements."""
    if type(tensor) not in _PLAIN:
        tensor = tensor._local_tensor if is_dtensor(tensor) else getattr(tensor, "sliced_flat_tensor", tensor)
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = tensor.wait()
        if torch.nn.parameter.is_lazy(tensor):
            raise UsageError("a lazy parameter has no plain memory yet; run a forward pass first")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UsageError(
                f"a {type(tensor).__name__} has no plain memory; pass its data as a tensor or Shard"
            )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UsageError("it is sparse or nested; pass it as a dense tensor")
    if tensor.is_meta:
        raise UsageError(
            "it is on the meta device, so it has no memory. Call model.to_empty(device=...) first, then "
            "annotate its parameters and build its optimizer"
        )
    dense: torch.Tensor = tensor
    return dense


class Describer:
    """Finds layouts during one walk over a state, and notes the meshes and open questions that it meets."""

    def __init__(self) -> None:
        self.meshes: dict[Mesh, None] = {}
        self._dtensors = DTensorLayouts(self.meshes)
        self._undecided: dict[str, tuple[Held, list[Layout | None]]] = {}
        self._settled = False

    def hold(self, thing: torch.Tensor | Shard, name: str) -> Held:
        try:
            return self._hold(thing, name)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None

    def _hold(self, thing: torch.Tensor | Shard, name: str) -> Held:
        original = thing.tensor if isinstance(thing, Shard) else thing
        tensor = local_tensor(original)
        attributes = vars(original)
        annotation = attributes.get(ANNOTATION)
        layout = thing.layout if isinstance(thing, Shard) else annotation and annotation.layout
        choices: list[Layout | None] = []
        if is_dtensor(original):
            choices = self._dtensors.choices(original, annotated=layout is not None)
            layout = layout or next(filter(None, choices))
        elif layout is None:
            layout = nanotron.layout_of(original) if attributes or type(original) not in _PLAIN else None
            layout = layout or whole_layout(tensor.shape)
        elif layout.mesh is not None:
            self.meshes[layout.mesh] = None
        if tensor.shape != layout.shape:
            raise UsageError(f"it has the shape {tuple(tensor.shape)}, but its layout is for {layout.shape}")
        held = Held(tensor, layout, stored_dtype(tensor.dtype), original)
        if len(choices) > 1:
            if self._settled:
                raise UsageError("its placements can be read in two ways; put its model in the same state")
            self._undecided[name] = (held, choices)
        return held

    def question(self) -> dict[str, list[bool]]:
        """For each DTensor whose placements can be read in several ways: which fit this rank's shape."""
        return {name: [c is not None for c in choices] for name, (_, choices) in self._undecided.items()}

    def accept(self, answer: dict[str, int]) -> None:
        for name, (held, choices) in self._undecided.items():
            held.settle(choices[answer[name]] or held.layout)
        self._settled = True


def settle(questions: list[dict[str, list[bool]]]) -> dict[str, int]:
    """For each undecided DTensor, the first reading that fits the local shapes of all ranks."""
    fitting: dict[str, list[bool]] = {}
    for question in questions:
        for name, fits in question.items():
            fitting[name] = [a and b for a, b in zip(fitting.get(name, fits), fits, strict=True)]
    for name, fits in fitting.items():
        if not any(fits):
            raise UsageError(
                f"{name}: no reading of its placements fits every rank's local shape; annotate it"
            )
    return {name: fits.index(True) for name, fits in fitting.items()}
