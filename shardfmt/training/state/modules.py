"""A module's state under the names that the bare module would give it, and the code that runs as it loads."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardfmt import torch_compat
from shardfmt.errors import UsageError
from shardfmt.layout import Mesh
from shardfmt.torch_compat import COMPILED_MODULE, EXTRA_STATE, WRAPPED_MODULES
from shardfmt.training.adapters.fsdp1 import sharded_state_dicts
from shardfmt.training.adapters.trainer import TrainerAdapter
from shardfmt.training.state.local_shard import address_of, unwrapped
from shardfmt.training.state.wrappers import ANNOTATION

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)

# What a fresh object raises when it is asked for state that it has not made yet.
NOT_READY = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)

# The load code of these modules of torch changes nothing about a state dict that the same torch made.
_HARMLESS_CODE = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.",
    "torch._dynamo.",
)


class ModuleEntry(NamedTuple):
    """One item of a module's state dict."""

    key: str
    """As the module's own `state_dict` has it."""
    name: str
    """Without the prefixes of wrappers."""
    value: Any
    buffer: bool
    tied_to: str | None


class ModuleTensors:
    """The parameters and buffers of a module by their bare names. It calls none of the module's code."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tensors: dict[str, torch.Tensor] = {}
        self.is_buffer: dict[int, bool] = {}
        """By the id of each tensor."""
        self.submodules: list[tuple[str, nn.Module]] = []
        """Each with the prefix of its bare names."""
        self._name_of_prefix: dict[str, str] = {}
        self._key_of_prefix: dict[str, str] = {}
        self._visit(module, "", "")

    def _visit(self, module: nn.Module, key: str, name: str) -> None:
        self.submodules.append((name, module))
        owned = ((True, torch_compat.own_buffers(module)), (False, torch_compat.own_parameters(module)))
        for is_buffer, tensors in owned:
            for leaf, tensor in tensors.items():
                if tensor is not None:
                    self.is_buffer[id(tensor)] = is_buffer
                    self.tensors[name + leaf] = tensor
        if key != name:
            self._name_of_prefix[key], self._key_of_prefix[name] = name, key
        for part, child in torch_compat.child_modules(module).items():
            if child is None:
                continue
            if part == COMPILED_MODULE or (part == "module" and isinstance(module, _DATA_PARALLEL)):
                self._visit(child, f"{key}{part}.", name)
            elif part in WRAPPED_MODULES:  # these wrappers drop their own prefixes from the keys
                self._visit(child, key, name)
            else:
                self._visit(child, f"{key}{part}.", f"{name}{part}.")

    def name_of(self, key: str) -> str:
        """The bare name for a key of the module's state dict."""
        return _replace_prefix(key, self._name_of_prefix)

    def key_of(self, name: str) -> str:
        """The key under which the module's `load_state_dict` expects a bare name."""
        return _replace_prefix(name, self._key_of_prefix)

    @cached_property
    def fsdp1_units(self) -> list[nn.Module]:
        return [module for _, module in self.submodules if torch_compat.is_fsdp1(module)]


def _replace_prefix(text: str, replacements: dict[str, str]) -> str:
    if replacements:
        for prefix in _prefixes(text):
            if prefix in replacements:
                return replacements[prefix] + text[len(prefix) :]
    return text


def _prefixes(name: str) -> Iterator[str]:
    """The prefixes of the submodules around a dotted name, from the innermost to the empty one."""
    cut = len(name)
    while (cut := name.rfind(".", 0, cut)) >= 0:
        yield name[: cut + 1]
    yield ""


class ModuleState(ModuleTensors):
    """A module and what its `state_dict` gave."""

    def __init__(self, module: nn.Module, adapters: Sequence[TrainerAdapter], loading: bool = False) -> None:
        super().__init__(module)
        self._adapters = adapters
        for _, submodule in self.submodules:
            if isinstance(submodule, nn.parallel.DistributedDataParallel):
                _refuse_weights_that_ddp_hides(submodule)
        try:
            self.state_dict = self._call_state_dict()
        except NOT_READY:
            if not loading:
                raise
            with self._extra_state_if_ready():
                self.state_dict = self._call_state_dict()

    def _call_state_dict(self) -> dict[str, Any]:
        # Hooks are written for detached tensors, so they must not build a graph on the parameters.
        with self._protocol(), torch.no_grad():
            try:
                return self.module.state_dict(keep_vars=True)
            except TypeError as error:
                if "keep_vars" not in str(error):
                    raise
                return self.module.state_dict()

    @contextmanager
    def _extra_state_if_ready(self) -> Iterator[None]:
        """Within the block, a submodule that cannot give its extra state yet gives None."""
        with ExitStack() as restore:
            for _, module in self.submodules:
                has_extra_state = type(module).get_extra_state is not nn.Module.get_extra_state
                if has_extra_state and "get_extra_state" not in vars(module):
                    vars(module)["get_extra_state"] = partial(_none_unless_ready, module.get_extra_state)
                    restore.callback(vars(module).pop, "get_extra_state")
            yield

    def _protocol(self) -> AbstractContextManager[Any]:
        return sharded_state_dicts(self.module) if self.fsdp1_units else nullcontext()

    def meshes(self) -> list[Mesh]:
        """The meshes that the module runs on, the most telling first."""
        of_trainers: list[Mesh] = []
        of_replicas = []
        for prefix, module in self.submodules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                ranks = torch.distributed.get_process_group_ranks(module.process_group)
                of_replicas.append(Mesh.from_ranks(["dp"], ranks))
            elif not prefix:
                of_trainers += filter(None, [adapter.mesh_of(module) for adapter in self._adapters])
        return of_trainers + of_replicas

    def entries(self) -> Iterator[ModuleEntry]:
        for key, value in self.state_dict.items():
            if not isinstance(key, str):
                raise UsageError(f"a module's state_dict has the key {key!r}, which is not a string")
            name = self.name_of(key)
            if id(value) not in self.is_buffer and _same_memory(self.tensors.get(name), value):
                value = self.tensors[name]  # a hook detached it, and with that dropped what it carries
            is_buffer = self.is_buffer.get(id(value))
            tied_to = self._tie(value) if is_buffer is not None or isinstance(value, torch.Tensor) else None
            yield ModuleEntry(key, name, value, bool(is_buffer), tied_to)

    def _tie(self, tensor: torch.Tensor) -> str | None:
        if (annotation := getattr(tensor, ANNOTATION, None)) and annotation.tied_to:
            return str(annotation.tied_to)
        for adapter in self._adapters:
            if (tie := adapter.tie_of(tensor)) is not None:
                root, name = tie
                if root is None:
                    return name
                return next((prefix + name for prefix, module in self.submodules if module is root), None)
        return None

    @cached_property
    def _hooks(self) -> tuple[set[str], set[str]]:
        """The prefixes of the submodules with code of their own that runs before a load, and after it."""
        before, after = set(), set()
        if not _is_harmless(self.module.load_state_dict):
            before.add("")
        for prefix, module in self.submodules:
            if not all(map(_is_harmless, torch_compat.code_before_load(module))):
                before.add(prefix)
            if not all(map(_is_harmless, torch_compat.code_after_load(module))):
                after.add(prefix)
        return before, after

    @property
    def has_hooks(self) -> bool:
        return any(self._hooks)

    def is_intercepted(self, name: str) -> bool:
        """Whether code of the module's own sees the saved item before it is copied, and may change it."""
        return any(prefix in self._hooks[0] for prefix in _prefixes(name))

    def is_hooked(self, name: str) -> bool:
        """Whether code of the module's own decides if a name is missing or unexpected."""
        return self.is_intercepted(name) or any(prefix in self._hooks[1] for prefix in _prefixes(name))

    @property
    def needs_loading(self) -> bool:
        """Whether filling its tensors in place is not enough, as with extra state or a hook's copies."""
        if self.has_hooks or self.fsdp1_units:
            return True
        items = self.state_dict.items()
        return any(id(value) not in self.is_buffer or key.endswith(EXTRA_STATE) for key, value in items)

    @property
    def takes_strict(self) -> bool:
        parameters = inspect.signature(self.module.load_state_dict).parameters.values()
        return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)

    def load(self, strict: bool) -> Any:
        """Pass `state_dict` to the module."""
        with self._protocol():
            if strict or not self.takes_strict:
                return self.module.load_state_dict(self.state_dict)
            return self.module.load_state_dict(self.state_dict, strict=False)


def _refuse_weights_that_ddp_hides(ddp: nn.Module) -> None:
    """Over tensor parallelism, DDP's first forward pass takes the sharded weights out of the state dict."""
    if getattr(ddp, "device_mesh", None) is None:
        return
    for path, module in ddp.named_modules():
        for leaf, value in vars(module).items():
            if torch_compat.is_dtensor(value) and value.requires_grad:
                raise UsageError(
                    f"DistributedDataParallel has turned {path}.{leaf} into a plain attribute, which is "
                    'in no state dict. Over TP, use fully_shard(model, mesh=mesh["dp"]) in its place'
                )


def _none_unless_ready(get_state: Callable[[], Any]) -> Any:
    try:
        return get_state()
    except NOT_READY:
        return None


def _is_harmless(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_HARMLESS_CODE)


def _same_memory(own: torch.Tensor | None, value: Any) -> bool:
    if own is None or not isinstance(value, torch.Tensor) or not (address := address_of(value)):
        return False
    if address != address_of(own) or value.shape != own.shape or value.dtype != own.dtype:
        return False
    return unwrapped(value).stride() == unwrapped(own).stride()
