"""Decides where a tensor goes that the live state has not made yet: on which device, and on which mesh."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from shardfmt import torch_compat
from shardfmt.errors import CheckpointError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.optimizers import STATE
from shardfmt.format.state_notes import Note
from shardfmt.layout import Layout, Shape
from shardfmt.layout.layout import is_whole, whole_layout
from shardfmt.training.adapters.dtensor import PlainPlacement, mesh_of, possible_layouts, torch_placements
from shardfmt.training.load.plan import LoadPlan
from shardfmt.training.state.local_shard import LocalShard
from shardfmt.training.state.tensor_forms import empty_with_strides
from shardfmt.training.state.tree import StateTree
from shardfmt.training.state.weights import Weight

CPU = torch.device("cpu")


class TensorHome(NamedTuple):
    """The part of a tensor that this rank gets, and what it is made into."""

    layout: Layout
    device: torch.device
    strides: Sequence[int] | None = None
    wrap: Callable[[torch.Tensor], Any] | None = None
    """Makes the local tensor into a DTensor."""

    def empty(self, dtype: torch.dtype) -> torch.Tensor:
        try:
            return empty_with_strides(self.layout.shape, self.strides, dtype, self.device)
        except RuntimeError as error:
            nbytes = self.layout._numel * dtype.itemsize
            raise CheckpointError(
                f"there is no memory for a tensor of {nbytes} bytes on {self.device}"
            ) from error

    def wrapped(self, local: torch.Tensor) -> Any:
        return local if self.wrap is None else self.wrap(local)


def home_like(
    shard: LocalShard, device: torch.device | None = None, strides: Sequence[int] | None = None
) -> TensorHome:
    """The home of a tensor that is divided as a live one is."""
    wrap = None
    if torch_compat.is_dtensor(shard.original):
        wrap = partial(torch_compat.dtensor_like, other=shard.original)
    return TensorHome(shard.layout, device or shard.tensor.device, strides, wrap)


def home_on_mesh(device_mesh: Any, note: Note, shape: Shape, device: torch.device) -> TensorHome:
    """The home of a DTensor with the noted placements. Axes that it was not saved on hold replicas."""
    saved = dict(zip(note.mesh or (), note.placements or (), strict=False))
    placements: list[PlainPlacement] = [saved.get(axis) for axis in mesh_of(device_mesh).sizes]
    if not all(each is None or (0 <= each[0] < len(shape) and 0 < each[1] <= 1 << 16) for each in placements):
        placements = [None] * len(placements)
    layout = possible_layouts(device_mesh, placements, shape)[0]
    wrap = partial(
        torch_compat.make_dtensor, mesh=device_mesh, placements=torch_placements(placements), shape=shape
    )
    return TensorHome(layout, device, note.strides, wrap)


class HomeFinder:
    """Finds today's device and mesh for what a checkpoint's notes describe."""

    def __init__(self, plan: LoadPlan, tree: StateTree, given_mesh: Any, ranks: int) -> None:
        self._plan, self._saved, self._tree = plan, plan.saved, tree
        self._given_mesh = given_mesh if hasattr(given_mesh, "mesh_dim_names") else None
        self._ranks = ranks
        self._devices: dict[str, torch.device | None] = {"cpu": CPU}

    def device(self, kind: str | None, usual: torch.device) -> torch.device:
        """This rank's device of a noted kind. `usual` serves if none was noted, or there is none."""
        if kind is None or kind == usual.type:
            return usual
        if kind not in self._devices:
            self._devices[kind] = self._find_device(kind)
            if self._devices[kind] is None:
                self._plan.notice(kind, f"some state was saved from such a device, and is now on {usual}")
        return self._devices[kind] or usual

    def _find_device(self, kind: str) -> torch.device | None:
        for weight in self._tree.weights.all():
            if weight.shard and weight.shard.tensor.device.type == kind:
                return weight.shard.tensor.device
        if kind == "meta" or not kind.isidentifier():
            return None
        try:
            return torch.empty(0, device=kind).device
        except (AssertionError, ImportError, RuntimeError):  # how torch says that it has no such device
            return None

    def home(self, name: str, shape: Shape, in_object: bool, usual_device: torch.device = CPU) -> TensorHome:
        """The home of a saved tensor. Within an object, it follows a weight even if no note says so."""
        note, tensor = self._saved.note(name), self._saved.tensor(name)
        was_split = tensor is not None and not all(is_whole(piece.layout) for piece in tensor.pieces)
        if note.mesh is not None or in_object:
            weight = self.weight_like(name, shape, by_shape=note.mesh is not None or was_split)
            shard = None
            if weight is not None and not torch_compat.is_sharded_tensor(weight.tensor):
                shard = self._tree.weights.shard_of(weight)
            if shard and (note.mesh is not None or (shard.split and torch_compat.is_dtensor(shard.original))):
                return home_like(shard, self.device(note.device, shard.tensor.device), note.strides)
        if note.mesh and (device_mesh := self._device_mesh(note.mesh)) is not None:
            device = self.device(note.device, self.device(device_mesh.device_type, CPU))
            return home_on_mesh(device_mesh, note, shape, device)
        if self._ranks > 1 and (note.mesh is not None or (in_object and was_split)):
            self._plan.findings.warnings.append(
                f"{name.partition('/')[0]} holds tensors that were sharded, and the state shows no mesh for "
                "them, so each rank gets them whole. Put their model in the state, or pass mesh=device_mesh"
            )
        return TensorHome(whole_layout(shape), self.device(note.device, usual_device), note.strides)

    def weight_like(self, name: str, shape: Shape, by_shape: bool) -> Weight | None:
        """A weight that was divided as the saved tensor was, found by its name or else by its shape."""
        tensor = self._saved.tensor(name)
        for part in _possible_keys(name):
            weight = self._tree.weights.named(part)
            if weight and weight in self._by_shape[shape] and self._was_alike(weight, tensor):
                return weight
        if not by_shape:
            return None
        sharded = [weight for weight in self._by_shape[shape] if type(weight.tensor) is not torch.Tensor]
        return next((weight for weight in sharded if self._was_alike(weight, tensor)), None)

    def _was_alike(self, weight: Weight, tensor: TensorInfo | None) -> bool:
        saved = next(filter(None, map(self._saved.tensor, weight.full_names)), None)
        if saved is None or tensor is None:
            return True
        if saved.hint or tensor.hint:
            return saved.hint == tensor.hint
        return {piece.layout for piece in saved.pieces} == {piece.layout for piece in tensor.pieces}

    @cached_property
    def _by_shape(self) -> defaultdict[Shape, dict[Weight, None]]:
        weights: defaultdict[Shape, dict[Weight, None]] = defaultdict(dict)
        for weight in self._tree.weights.all():
            if weight.shard is not None:
                weights[tuple(weight.shard.layout.unsharded_shape)][weight] = None
            elif not torch.nn.parameter.is_lazy(weight.tensor):
                weights[tuple(weight.tensor.size())][weight] = None
        return weights

    def _device_mesh(self, axes: list[str]) -> Any:
        """The mesh with these axes, or else any that the caller gave or the state has."""
        meshes = list(self._tree.resolver.dtensors.device_meshes.values())
        if self._given_mesh is not None:
            meshes.insert(0, self._given_mesh)
        for device_mesh in meshes:
            if list(mesh_of(device_mesh).sizes) == axes:
                return device_mesh
        for root in map(torch_compat.root_mesh, meshes):
            if [axis for axis in root.mesh_dim_names or () if axis in axes] == axes:
                return root[tuple(axes)]
        return meshes[0] if meshes else None


def _possible_keys(name: str) -> Iterator[str]:
    """What in a name may be the key of a weight, as in `ema/shadow/<key>` or `optimizer/state.<key>.mean`."""
    for part in reversed(name.split("/")[-3:]):
        yield part
        if part.startswith(f"{STATE}."):
            key = part.removeprefix(f"{STATE}.")
            while key := key.rpartition(".")[0]:
                yield key
