"""The tensors of a state that an optimizer may step, and their names."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.format.names import escape, is_under
from shardfmt.format.optimizers import below
from shardfmt.torch_compat import bare_name
from shardfmt.training.state.local_shard import LayoutResolver, LocalShard, address_of
from shardfmt.training.state.modules import ModuleTensors


@dataclass(eq=False)
class Weight:
    """A tensor of the state, with every name that it has there."""

    tensor: Any
    names: list[tuple[str, str]] = field(default_factory=list)
    """Each is the name of a module or container, and the escaped key within that."""
    shard: LocalShard | None = None
    """None until it is needed, for a parameter that no state dict shows."""
    tie: tuple[str, str] | None = None
    """The name of the parameter on another stage that it is tied to."""

    @property
    def full_names(self) -> list[str]:
        return [below(module, key) for module, key in self.names]


class StateWeights:
    """Collects tensors during the walk over a state. Its indexes are built on first use, after the walk."""

    def __init__(self, resolver: LayoutResolver) -> None:
        self._resolver = resolver
        self._seen: list[tuple[Any, str, LocalShard | None]] = []
        self._modules: list[tuple[str, ModuleTensors]] = []
        self.ties: dict[int, tuple[str, str]] = {}
        """By the id of each tensor."""

    def add(self, tensor: Any, name: str, shard: LocalShard | None) -> None:
        self._seen.append((tensor, name, shard))

    def add_module(self, name: str, module: ModuleTensors) -> None:
        """Name a module's parameters even if a hook hides them, or only an object of the state holds it."""
        self._modules.append((name, module))

    @cached_property
    def _by_id(self) -> dict[int, Weight]:
        weights: dict[int, Weight] = {}
        for tensor, name, shard in self._seen:
            if id(tensor) not in weights:
                weights[id(tensor)] = Weight(tensor, [], shard, self.ties.get(id(tensor)))
            module, _, key = name.rpartition("/")
            weights[id(tensor)].names.append((module, key))
        for name, tensors in self._modules:
            for key, tensor in () if tensors.fsdp1_units else tensors.tensors.items():
                if id(tensor) not in weights and not tensors.is_buffer[id(tensor)]:
                    weights[id(tensor)] = Weight(tensor, [(name, escape(key))])
        return weights

    @cached_property
    def _by_address(self) -> dict[int, Weight]:
        """Only whole tensors: an empty shard has no address, and ranks must agree on names."""
        weights = [weight for weight in self._by_id.values() if not torch_compat.is_dtensor(weight.tensor)]
        return {address: weight for weight in reversed(weights) if (address := address_of(weight.tensor))}

    @cached_property
    def _is_buffer_at(self) -> dict[int, bool]:
        """By the address of each tensor of a module."""
        found = {}
        for _, module in self._modules:
            for tensor in module.tensors.values():
                if address := address_of(tensor):
                    found[address] = module.is_buffer[id(tensor)]
        return found

    def is_module_memory(self, shard: LocalShard) -> bool:
        """Whether a tensor is a parameter or buffer of a module, though perhaps detached."""
        return bool(self._modules) and self.is_module_address(address_of(shard.tensor))

    def is_module_address(self, address: int) -> bool:
        return address in self._is_buffer_at

    def is_parameter_memory(self, shard: LocalShard) -> bool:
        return self.is_module_memory(shard) and not self._is_buffer_at[address_of(shard.tensor)]

    def of(self, tensor: torch.Tensor) -> Weight | None:
        """The weight that is this tensor, or that was detached from it."""
        if weight := self._by_id.get(id(tensor)):
            return weight
        weight = self._by_address.get(address_of(tensor))
        if weight and (weight.tensor.shape, weight.tensor.dtype) == (tensor.shape, tensor.dtype):
            return weight
        return None

    def names_outside(self, roots: Container[str]) -> list[str]:
        """The full names of the state's tensors, without those below any of `roots`."""
        names = [name for _, name, _ in self._seen]
        return [name for name in names if not is_under(name, roots)] if roots else names

    def all(self) -> list[Weight]:
        return list(self._by_id.values())

    def any_trains(self) -> bool:
        return any(map(_trains, self._by_id.values()))

    @cached_property
    def _by_name(self) -> dict[str, Weight | None]:
        """By full name, and by the name within a module unless several modules have it."""
        found: dict[str, Weight | None] = {}
        for weight in self._by_id.values():
            for module, key in weight.names:
                found[f"{module}/{key}"] = weight
                rival = found.setdefault(key, weight)
                if rival is None or rival is weight:
                    continue
                # A parameter outranks a plain tensor of the same name, such as its moving average.
                if _trains(weight) == _trains(rival):
                    found[key] = None
                elif _trains(weight):
                    found[key] = weight
        for weight in self._by_id.values():
            if weight.tie is not None:
                found.setdefault(weight.tie[1], weight)
        return found

    def named(self, name: str) -> Weight | None:
        """The weight that a trainer means by a name, which may have the prefixes of wrappers."""
        spellings = (name, escape(name), escape(bare_name(name)))
        return next(filter(None, map(self._by_name.get, spellings)), None)

    @cached_property
    def _modules_of_key(self) -> dict[str, set[str]]:
        modules: dict[str, set[str]] = {}
        for weight in self._by_id.values():
            for module, key in weight.names:
                modules.setdefault(key, set()).add(module)
        return modules

    def modules_with(self, key: str) -> set[str]:
        """The names of the modules and containers that have a tensor under this key."""
        return self._modules_of_key.get(key, set())

    @cached_property
    def parameter_keys(self) -> set[str]:
        return {key for _, module in self._modules for key in module.tensors}

    def shard_of(self, weight: Weight) -> LocalShard:
        if weight.shard is None:
            weight.shard = self._resolver.resolve(weight.tensor, weight.full_names[0])
        return weight.shard


def _trains(weight: Weight) -> bool:
    return not torch_compat.is_sharded_tensor(weight.tensor) and bool(weight.tensor.requires_grad)
