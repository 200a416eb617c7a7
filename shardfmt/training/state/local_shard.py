"""One rank's tensor and its layout, from any of the kinds of tensor that trainers use."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.errors import UsageError
from shardfmt.format.dtypes import BY_NAME, DType, dtype_named
from shardfmt.layout import Layout, Mesh
from shardfmt.layout.layout import box_layout, is_whole, whole_layout, with_flat_range
from shardfmt.training.adapters.dtensor import DTensorLayouts
from shardfmt.training.adapters.trainer import TrainerAdapter
from shardfmt.training.state.subclasses import wrapped_tensor
from shardfmt.training.state.wrappers import ANNOTATION, Shard

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_DTYPES = {getattr(torch, name): dtype for name, dtype in BY_NAME.items() if hasattr(torch, name)}


@dataclass(slots=True, eq=False)
class LocalShard:
    """The elements that this rank holds of one tensor, and where they lie in the whole."""

    tensor: torch.Tensor
    """Never a DTensor. One that is saved or filled is always dense, with plain memory."""
    layout: Layout
    dtype: DType
    original: Any = None
    """The tensor as the trainer knows it."""
    tied_to: str | None = None
    """The full name under which another stage holds it."""
    buffer: bool = False
    frozen: bool = False
    stepped: bool = False
    """Whether only an optimizer's step changes it, as for parameters, masters and optimizer state."""
    followers: list[LocalShard] | None = None
    """While the ranks have yet to choose its layout: the shards that will take the same one."""

    @property
    def split(self) -> bool:
        """Whether any rank holds less than the whole, which need not show in this rank's share."""
        hint = self.layout._hint
        if hint is not None and any(dict(hint.axes)[rule.axis] > 1 for rule in hint.rules):
            return True
        return not is_whole(self.layout)

    def follower(self, tensor: torch.Tensor) -> LocalShard:
        """The shard of a tensor that is divided as this one is, such as its optimizer state."""
        local = unwrapped(tensor)
        shard = LocalShard(local, self.layout, logical_dtype(local), tensor, stepped=True)
        if self.followers is not None:
            shard.followers = []
            self.followers.append(shard)
        return shard

    def with_followers(self) -> list[LocalShard]:
        return [self, *(shard for follower in self.followers or () for shard in follower.with_followers())]


def stored_dtype(dtype: torch.dtype) -> DType:
    return _DTYPES.get(dtype) or dtype_named(dtype)


def logical_dtype(tensor: torch.Tensor) -> DType:
    """The dtype of the numbers that a tensor stands for. torch's quantized ones stand for float32."""
    return stored_dtype(torch.float32 if tensor.is_quantized else tensor.dtype)


def same_elements(first: LocalShard, second: LocalShard) -> bool:
    """Whether two tensors that start at one address are the same, as tied weights are."""
    if first.layout != second.layout or first.dtype is not second.dtype:
        return False
    return first.tensor is second.tensor or _memory_form(first.tensor) == _memory_form(second.tensor)


def _memory_form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.stride(), tensor.device, tensor.is_conj(), tensor.is_neg()


def check_empty(name: str, shard: LocalShard) -> None:
    """Refuse a tensor that has elements but no address. Touching those would crash."""
    if shard.tensor.numel():
        raise UsageError(
            f"{name}: its storage has been freed, as FSDP does to gathered parameters; pass the module"
        )


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds this rank's elements: without a DTensor, or a subclass that only wraps one."""
    if type(tensor) in PLAIN_TYPES:
        return tensor
    tensor = torch_compat.to_local(tensor)
    if type(tensor) in PLAIN_TYPES:
        return tensor
    tensor = getattr(tensor, "sliced_flat_tensor", tensor)  # nanotron's ZeRO-1 parameter
    while type(tensor) not in PLAIN_TYPES and (inner := wrapped_tensor(tensor)) is not None:
        tensor = inner
    return tensor


def is_dense(local: torch.Tensor) -> bool:
    """Whether the memory of an unwrapped tensor holds its elements, and nothing else is needed."""
    if local.layout is not torch.strided or local.is_quantized or local.is_nested:
        return False
    return type(local) in PLAIN_TYPES or not torch_compat.has_own_dispatch(local)


def address_of(tensor: torch.Tensor) -> int:
    """Where this rank's elements start, or 0 if it has none or they are not plain memory."""
    if torch_compat.is_sharded_tensor(tensor) or torch.nn.parameter.is_lazy(tensor):
        return 0
    local = unwrapped(tensor)
    return local.data_ptr() if is_dense(local) else 0


class LayoutResolver:
    """Finds layouts during one walk over a state, and notes the meshes and open questions that it meets."""

    def __init__(self, adapters: Sequence[TrainerAdapter]) -> None:
        self.meshes: dict[Mesh, None] = {}
        self.dtensors = DTensorLayouts(self.meshes)
        self._adapters = adapters
        self._undecided: dict[str, tuple[LocalShard, list[Layout | None]]] = {}
        self._decided = False

    def resolve(self, thing: torch.Tensor | Shard, name: str) -> LocalShard:
        """The shard that a tensor is. Raises `UsageError`, with its name, if that cannot be known."""
        try:
            return self._resolve(thing, name)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None

    def _resolve(self, thing: torch.Tensor | Shard, name: str) -> LocalShard:
        layout: Layout | None
        if isinstance(thing, Shard):
            original, layout = thing.tensor, thing.layout
        else:
            annotation = getattr(thing, ANNOTATION, None)
            original, layout = thing, annotation.layout if annotation else None
        tensor = unwrapped(original)
        _check_has_memory(tensor)
        shape = tensor.shape
        choices: list[Layout | None] = []
        if tensor is not original and torch_compat.is_dtensor(original):
            choices = self.dtensors.choices(original, shape, annotated=layout is not None)
            layout = layout or next(filter(None, choices))
        elif layout is None:
            layout = self._trainers_layout(original) or whole_layout(shape)
        elif layout.mesh is not None:
            self.meshes[layout.mesh] = None
        if shape != layout.shape:
            raise UsageError(f"it has the shape {tuple(shape)}, but its layout is for {layout.shape}")
        shard = LocalShard(tensor, layout, _DTYPES.get(tensor.dtype) or logical_dtype(tensor), original)
        if len(choices) > 1:
            if self._decided:
                raise UsageError("its placements can be read in two ways; put its model in the same state")
            shard.followers = []
            self._undecided[name] = (shard, choices)
        return shard

    def _trainers_layout(self, tensor: torch.Tensor) -> Layout | None:
        for adapter in self._adapters:
            if (layout := adapter.layout_of(tensor)) is not None:
                return layout
        return None

    def layout_candidates(self) -> dict[str, list[bool]]:
        """For each DTensor whose placements can be read in several ways: which fit this rank's shape."""
        return {
            name: [choice is not None for choice in choices] for name, (_, choices) in self._undecided.items()
        }

    def apply_layouts(self, chosen: dict[str, int]) -> None:
        """Take the readings that `choose_layouts` has chosen."""
        for name, (undecided, choices) in self._undecided.items():
            for shard in undecided.with_followers():
                shard.layout = choices[chosen[name]] or shard.layout
        self._decided = True

    def forget_tensors(self, kept: Container[int]) -> None:
        """Drop the references to all tensors but those of the shards with these ids."""
        for undecided, _ in self._undecided.values():
            for shard in undecided.with_followers():
                shard.original = None
                if id(shard) not in kept:
                    shard.tensor = torch.empty(0)


def _check_has_memory(tensor: torch.Tensor) -> None:
    if type(tensor) not in PLAIN_TYPES and torch.nn.parameter.is_lazy(tensor):
        raise UsageError("a lazy parameter has no plain memory yet; run a forward pass first")
    if tensor.is_nested:
        raise UsageError("it is a nested tensor; pass the list that its unbind() gives")
    if tensor.is_meta:
        raise UsageError(
            "it is on the meta device, so it has no memory. Call model.to_empty(device=...) first, then "
            "annotate its parameters and build its optimizer"
        )


def sharded_tensor_shards(tensor: Any) -> list[LocalShard]:
    """The shards that this rank holds of a ShardedTensor. If it has none, one that is empty."""
    shape, dtype = tuple(tensor.size()), stored_dtype(tensor.dtype)
    shards = []
    for local in tensor.local_shards():
        bounds = zip(local.metadata.shard_offsets, local.metadata.shard_sizes, strict=True)
        box = tuple([(start, start + size) for start, size in bounds])
        shards.append(LocalShard(local.tensor, box_layout(shape, box), dtype, tensor))
    if not shards:
        nothing = with_flat_range(whole_layout(shape), (0, 0))
        shards.append(LocalShard(torch.empty(0, dtype=tensor.dtype), nothing, dtype, tensor))
    return shards


def choose_layouts(candidates: list[dict[str, list[bool]]]) -> dict[str, int]:
    """For each undecided DTensor, the first reading that fits the local shapes of all ranks."""
    fitting: dict[str, list[bool]] = {}
    for of_one_rank in candidates:
        for name, fits in of_one_rank.items():
            fitting[name] = [a and b for a, b in zip(fitting.get(name, fits), fits, strict=True)]
    for name, fits in fitting.items():
        if not any(fits):
            raise UsageError(
                f"{name}: no reading of its placements fits every rank's local shape; annotate it"
            )
    return {name: fits.index(True) for name, fits in fitting.items()}
