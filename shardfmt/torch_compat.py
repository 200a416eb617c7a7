"""Every use of a private name of torch, and every difference between its versions from 2.6 on.

When a new torch breaks shardfmt, the mend belongs here. torch is imported only by the functions that need
it, so any layer may import this module.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import nn

# The attributes under which torch.compile, activation checkpointing and FSDP1 keep the module that they wrap.
COMPILED_MODULE = "_orig_mod"
WRAPPED_MODULES = (COMPILED_MODULE, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# The end of the key under which a module's state dict has the result of `get_extra_state`.
EXTRA_STATE = "_extra_state"

# The attribute of a state dict that has the version of each submodule.
DICT_METADATA = "_metadata"


def _is_instance(thing: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing. These modules are slow to import, and loaded if they are in use."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(thing, getattr(loaded, name, ()))


# Process groups and meshes


def group_store(group: Any) -> Any:
    """The key-value store of a process group."""
    if hasattr(group, "get_group_store"):  # not in torch 2.6
        return group.get_group_store()
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_process_group_store(group)


def gloo_obeys_timeouts_of_calls() -> bool:
    """Whether gloo is known to use the timeout of each collective. torch 2.6 uses that of the group."""
    import torch

    return bool(torch.__version__ >= "2.13")


def root_mesh(device_mesh: Any) -> Any:
    """The `DeviceMesh` that this one was sliced from, or else itself."""
    if hasattr(device_mesh, "_get_root_mesh"):  # from torch 2.10
        return device_mesh._get_root_mesh()
    from torch.distributed.device_mesh import _mesh_resources

    return _mesh_resources.get_root_mesh(device_mesh)


# DTensor


def is_dtensor(thing: object) -> bool:
    return _is_instance(thing, "torch.distributed.tensor", "DTensor")


def to_local(tensor: torch.Tensor) -> torch.Tensor:
    """The very tensor that a DTensor wraps, where `to_local()` may give a view. Others stay as they are."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    if _is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.wait()  # type: ignore[attr-defined]
    return tensor


def split_factor(placement: Any) -> int | None:
    """1 for a plain `Shard`, the factor of a strided one, and None for any other placement."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    if type(placement) is _StridedShard:  # a subclass of Shard only before torch 2.10
        return int(placement.split_factor)
    return 1 if type(placement) is Shard else None


def fsdp2_hides_strided_splits() -> bool:
    """Whether FSDP2 may call its split of a strided shard a plain `Shard`, as torch 2.10 and 2.11 do."""
    import torch

    return bool(torch.__version__ < "2.13")


def strided_shard(dim: int, factor: int) -> Any:
    """The placement that FSDP2 gives a dimension which tensor parallelism has split already."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=factor)


def shard_order(dtensor: Any) -> tuple[int, ...]:
    """The mesh dimensions that split a DTensor, in the order in which they do. Empty if it does not say."""
    entries = getattr(dtensor._spec, "shard_order", None) or ()  # from torch 2.10
    return tuple([mesh_dim for entry in entries for mesh_dim in entry.mesh_dims])


def make_dtensor(local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """A DTensor around this very tensor. `from_local` would move an offloaded one to the mesh's device."""
    import torch
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    order = sorted(range(local.ndim), key=local.stride().__getitem__, reverse=True)
    if local.is_contiguous() or local.ndim != len(shape):
        order = list(range(len(shape)))
    strides = torch.empty_permuted(tuple(shape), order, device="meta").stride()
    meta = TensorMeta(torch.Size(shape), strides, local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), tensor_meta=meta), requires_grad=False)


def dtensor_like(local: torch.Tensor, other: Any) -> Any:
    """A DTensor around `local` that is divided as `other` is."""
    made = make_dtensor(local, other.device_mesh, other.placements, other.shape)
    if shard_order(other):
        made._spec.shard_order = other._spec.shard_order
    return made


# ShardedTensor and FSDP1


def is_sharded_tensor(thing: object) -> bool:
    return _is_instance(thing, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def sharded_tensor_like(other: Any, make_local: Callable[[torch.Tensor], torch.Tensor], dtype: Any) -> Any:
    """A ShardedTensor that is divided as `other` is. Unlike torch's constructors, it needs no collective."""
    import dataclasses

    from torch.distributed._shard.sharded_tensor.api import ShardedTensor
    from torch.distributed._shard.sharded_tensor.shard import Shard

    metadata = other.metadata()
    properties = dataclasses.replace(metadata.tensor_properties, dtype=dtype, requires_grad=False)
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        [Shard(make_local(shard.tensor), shard.metadata) for shard in other.local_shards()],
        dataclasses.replace(metadata, tensor_properties=properties),
        process_group=other._process_group,
    )


def is_fsdp1(module: object) -> bool:
    return _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def fsdp1_tensors(module: Any) -> list[torch.Tensor]:
    """The tensors of one FSDP1 unit that an optimizer may step: the flat one, and those that it holds."""
    flat = module._flat_param
    return [] if flat is None else [flat, *(flat._params or ())]


# Tensors and devices


def version_of(tensor: torch.Tensor) -> int:
    """A counter that most operations in place raise."""
    return int(tensor._version)


def accelerator_kind() -> str | None:
    """The kind of device that this build of torch accelerates with, such as `cuda`, without starting it."""
    import torch

    try:
        device = torch.accelerator.current_accelerator()
    except RuntimeError:  # how torch 2.6 says that there is none
        return None
    return None if device is None else device.type


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor as they are. Coalescing first would change later sums."""
    return tensor._indices(), tensor._values()


def make_quantized(
    integers: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, axis: int | None
) -> torch.Tensor:
    """One of torch's own quantized tensors, with one scale or with one for each index on `axis`."""
    import torch

    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, float(scale), int(zero_point))
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether its class gives operations another meaning, so that its memory is not its elements."""
    import torch

    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters by name. Unlike `named_parameters`, it is cheap and cannot be overridden."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def code_before_load(module: nn.Module) -> list[Any]:
    """The functions that see this module's part of a state dict before its tensors are copied."""
    hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    return [module._load_from_state_dict, *hooks]


def code_after_load(module: nn.Module) -> list[Any]:
    return list(module._load_state_dict_post_hooks.values())


def bare_name(name: str) -> str:
    """A name from `named_parameters()`, as it would be without wrappers."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_MODULES).removeprefix("module.")


def dict_metadata(state_dict: Any) -> dict[str, Any]:
    """What a state dict carries beside its items, by the path of each submodule: its version, for one."""
    metadata = getattr(state_dict, "__dict__", {}).get(DICT_METADATA)
    return metadata if isinstance(metadata, dict) else {}


def set_dict_metadata(state_dict: Any, metadata: dict[str, Any]) -> None:
    setattr(state_dict, DICT_METADATA, OrderedDict(metadata))


# torchdata


def forget_idle_iterator(loader: object) -> None:
    """Asked for its state, a fresh `torchdata.nodes.Loader` makes an iterator that would ignore a load."""
    if _is_instance(loader, "torchdata.nodes", "Loader"):
        loader._iter_for_state_dict = False  # type: ignore[attr-defined]


# Optimizers


def takes_optimizer_hooks(optimizer: object) -> bool:
    """Whether torch's constructor has run on it. Many wrappers skip that."""
    return "_optimizer_load_state_dict_pre_hooks" in getattr(optimizer, "__dict__", ())


def has_state_dict_hooks(optimizer: object) -> bool:
    return bool(getattr(optimizer, "_optimizer_state_dict_post_hooks", None))


def has_load_hooks(optimizer: object) -> bool:
    before = getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
    return bool(before or getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None))


def overlaps_with_ddp(optimizer: object) -> bool:
    """Whether a ZeroRedundancyOptimizer steps within DDP's hook, where its state is out of reach."""
    return bool(getattr(optimizer, "_overlap_with_ddp", False))


@contextmanager
def before_setstate(optimizer: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    """Within the block, `change` edits what `Optimizer.load_state_dict` passes to `__setstate__`.

    That is after torch has cast the state, and before the optimizer's own code or a post hook sees it.
    """

    def setstate(state: dict[str, Any]) -> None:
        type(optimizer).__setstate__(optimizer, change(state))

    vars(optimizer)["__setstate__"] = setstate  # torch calls it as an ordinary method
    try:
        yield
    finally:
        vars(optimizer).pop("__setstate__", None)


# Collectives


def count_collectives(group: Any) -> int | None:
    """How many collectives this rank has started on a group. None if it is gone, or does not count them."""
    try:
        count: int = group._get_sequence_number_for_group()
    except (AttributeError, ReferenceError, RuntimeError):
        return None
    return count


# DataLoader workers


def wrap_worker_loop(wrapper: Callable[..., None] | None) -> None:
    """Have new `DataLoader` workers run `wrapper(loop, *args)`, or with None their plain loop again."""
    from torch.utils.data._utils import worker

    module: Any = worker
    plain_loop = getattr(module._worker_loop, "plain_loop", module._worker_loop)
    module._worker_loop = plain_loop if wrapper is None else _WrappedLoop(wrapper, plain_loop)


class _WrappedLoop:
    """Takes the place of torch's worker loop, and runs that inside `wrapper`. It can be pickled."""

    def __init__(self, wrapper: Callable[..., None], plain_loop: Callable[..., None] | None = None) -> None:
        from torch.utils.data._utils import worker

        self._wrapper = wrapper
        self.plain_loop = plain_loop or worker._worker_loop

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._wrapper(self.plain_loop, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return _WrappedLoop, (self._wrapper,)  # pickle would look for the plain loop under its name


def after_worker_sets_signals(callback: Callable[[Callable[[], None]], None]) -> None:
    """If this process becomes a `DataLoader` worker, call `callback` once torch has set its signal handlers.

    It gets the function that sets them again.
    """
    import torch
    from torch.utils.data._utils import signal_handling

    def set_handlers() -> None:
        torch._C._set_worker_signal_handlers()
        callback(torch._C._set_worker_signal_handlers)

    module: Any = signal_handling
    module._set_worker_signal_handlers = set_handlers
