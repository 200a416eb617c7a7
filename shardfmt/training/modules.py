"""A module's state under the names that the bare module would give it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from shardfmt.errors import UsageError
from shardfmt.layout import Mesh
from shardfmt.training import nanotron
from shardfmt.training.wrappers import ANNOTATION

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Item(NamedTuple):
    key: str
    """As the module's own `state_dict` has it."""
    name: str
    value: Any
    buffer: bool
    tied_to: str | None


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        try:
            self.state_dict: dict[str, Any] = module.state_dict(keep_vars=True)
        except TypeError as error:
            if "keep_vars" not in str(error):
                raise
            self.state_dict = module.state_dict()
        self.meshes: list[Mesh] = []
        self._prefixes: dict[int, str] = {}
        self._renamed: dict[str, str] = {}
        self._own: dict[int, bool] = {}  # by id: whether it is a buffer
        self._tensors: dict[str, torch.Tensor] = {}
        self._modules: list[nn.Module] = []
        self.resizable: set[int] = set()
        """The ids of buffers that take their size from a checkpoint, as in quantization observers."""
        self._visit(module, "", "")

    def _visit(self, module: nn.Module, key: str, name: str) -> None:
        self._prefixes.setdefault(id(module), name)
        self._modules.append(module)
        for buffer, tensors in ((True, module._buffers), (False, module._parameters)):
            for leaf, tensor in tensors.items():
                if tensor is not None:
                    self._own[id(tensor)], self._tensors[name + leaf] = buffer, tensor
        if module._buffers and _home(module._load_from_state_dict).startswith("torch.ao."):
            self.resizable.update(map(id, module._buffers.values()))
        if key != name:
            self._renamed[key] = name
        if isinstance(module, nn.parallel.DistributedDataParallel):
            ranks = torch.distributed.get_process_group_ranks(module.process_group)
            self.meshes.append(Mesh.from_ranks(["dp"], ranks))
        elif not name and (mesh := nanotron.mesh_of(module)):
            self.meshes.insert(0, mesh)
        for part, child in module._modules.items():
            if child is not None:
                wrapper = part in _WRAPPED or (part == "module" and isinstance(module, _DATA_PARALLEL))
                # Activation checkpointing and FSDP drop their own prefixes from the keys.
                self._visit(
                    child,
                    key if part in _WRAPPED[1:] else f"{key}{part}.",
                    name if wrapper else f"{name}{part}.",
                )

    def items(self) -> Iterator[Item]:
        for key, value in self.state_dict.items():
            if not isinstance(key, str):
                raise UsageError(f"a module's state_dict has the key {key!r}, which is not a string")
            name = self._name(key)
            if id(value) not in self._own and _same_memory(self._tensors.get(name), value):
                value = self._tensors[name]  # a hook detached it, and with that dropped what it carries
            tied_to = self._tie(value) if isinstance(value, torch.Tensor) else None
            yield Item(key, name, value, self._own.get(id(value), False), tied_to)

    def _name(self, key: str) -> str:
        cut = len(key)
        while self._renamed and (cut := key.rfind(".", 0, cut)) >= 0:
            if key[: cut + 1] in self._renamed:
                return self._renamed[key[: cut + 1]] + key[cut + 1 :]
        return key

    def _tie(self, tensor: torch.Tensor) -> str | None:
        if (annotation := vars(tensor).get(ANNOTATION)) and annotation.tied_to:
            return str(annotation.tied_to)
        if (tie := nanotron.tie_of(tensor)) is None:
            return None
        root, name = tie
        prefix = "" if root is None else self._prefixes.get(id(root))
        return None if prefix is None else prefix + name

    @property
    def needs_loading(self) -> bool:
        """Whether filling its tensors in place is not enough, as with extra state or a hook's copies."""
        return (
            type(self.module).load_state_dict is not nn.Module.load_state_dict
            or bool(self.resizable)
            or any(id(v) not in self._own or is_extra(key) for key, v in self.state_dict.items())
            or any(map(_reacts_to_loading, self._modules))
        )


def is_extra(key: str) -> bool:
    return key.endswith("_extra_state")


def bare_name(name: str) -> str:
    """A name from `named_parameters()`, as it would be without wrappers."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED).removeprefix("module.")


def _reacts_to_loading(module: nn.Module) -> bool:
    """Whether it has code of its own that runs on a load, which may refresh what it derives from weights."""
    pre_hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    hooks = [module._load_from_state_dict, *pre_hooks, *module._load_state_dict_post_hooks.values()]
    return not all(_home(hook).startswith("torch.") for hook in hooks)


def _home(function: object) -> str:
    return str(getattr(function, "__module__", ""))


def _same_memory(own: Any, value: Any) -> bool:
    if own is None or not isinstance(value, torch.Tensor) or value.shape != own.shape:
        return False
    own, value = (getattr(tensor, "_local_tensor", tensor) for tensor in (own, value))
    plain = type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided
    return plain and (value.data_ptr(), value.stride()) == (own.data_ptr(), own.stride())
