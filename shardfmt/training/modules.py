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
        self._parameters: dict[str, nn.Parameter | None] = {}
        self._visit(module, "", "")

    def _visit(self, module: nn.Module, key: str, name: str) -> None:
        self._prefixes.setdefault(id(module), name)
        self._own.update({id(tensor): True for tensor in module._buffers.values()})
        self._own.update({id(tensor): False for tensor in module._parameters.values()})
        self._parameters.update({name + leaf: tensor for leaf, tensor in module._parameters.items()})
        if key != name:
            self._renamed[key] = name
        if isinstance(module, nn.parallel.DistributedDataParallel):
            ranks = torch.distributed.get_process_group_ranks(module.process_group)
            self.meshes.append(Mesh.from_ranks(["dp"], list(map(int, ranks))))  # nanotron's are numpy's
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
            parameter = self._parameters.get(name)
            if parameter is not None and id(value) not in self._own and _same_memory(parameter, value):
                value = parameter  # a hook detached it, and with that dropped what it carries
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
        root, name = nanotron.tie_of(tensor) or (None, "")
        return self._prefixes[id(root)] + name if id(root) in self._prefixes else None

    @property
    def needs_loading(self) -> bool:
        """Whether filling its tensors in place is not enough, as with extra state or a hook's copies."""
        overridden = type(self.module).load_state_dict is not nn.Module.load_state_dict
        return overridden or any(id(value) not in self._own for value in self.state_dict.values())


def _same_memory(parameter: torch.Tensor, value: Any) -> bool:
    plain = type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided
    return (
        plain
        and value.data_ptr() == parameter.data_ptr()
        and value.shape == parameter.shape
        and value.stride() == parameter.stride()
    )
