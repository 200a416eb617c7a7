"""Makes the items of one parameter's optimizer state, each on the device and in the form that it needs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.limits import MAX_INTEGER
from shardfmt.format.names import unescape
from shardfmt.format.state_notes import Note
from shardfmt.layout import Shape
from shardfmt.layout.layout import whole_layout
from shardfmt.training.adapters.dtensor import is_partial, mesh_of, plain_placements
from shardfmt.training.load.homes import CPU, TensorHome, home_like, home_on_mesh
from shardfmt.training.load.match_composite import CompositeLoader
from shardfmt.training.load.new_objects import ABSENT, SavedObjects, constant
from shardfmt.training.load.plan import Build
from shardfmt.training.load.saved_optimizer import SavedOptimizer
from shardfmt.training.load.views import fill_new_rows
from shardfmt.training.state.keys import key_part
from shardfmt.training.state.local_shard import LocalShard, is_dense, stored_dtype, unwrapped
from shardfmt.training.state.optimizers import FACTORS, OptimizerView, Parameter, ParameterGroup, is_counter
from shardfmt.training.state.tensor_forms import has_strides, tensors_within

_COUNT_IN_INTEGERS = (torch.optim.SparseAdam, torch.optim.LBFGS)

# The state of torch's own optimizers that has one element for each of the parameter's.
_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"}
_ELEMENTWISE |= {"grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"}


class ParameterStateReader:
    """The `LeafMaker` for the names below one parameter's state."""

    def __init__(
        self,
        objects: SavedObjects,
        composites: CompositeLoader,
        old: SavedOptimizer,
        view: OptimizerView,
        group: ParameterGroup,
        parameter: Parameter,
        stepped: LocalShard,
        prefixes: list[str],
    ) -> None:
        self._objects, self._composites, self._old = objects, composites, old
        self._plan, self._saved = objects.plan, objects.saved
        self._view, self._parameter, self._stepped = view, parameter, stepped
        self._prefixes = prefixes  # several for a tied parameter, whose saved states must be equal
        self._kernel_reads_step = bool(group.live.get("capturable") or group.live.get("fused"))

    def _path(self, name: str) -> list[str]:
        return name[len(self._prefixes[0]) :].split("/")[1:]

    def _all_names(self, name: str) -> list[str]:
        return [prefix + name[len(self._prefixes[0]) :] for prefix in self._prefixes]

    def _key(self, name: str) -> tuple[str, bool]:
        """The innermost key of a dict around a name, and whether a list lies around it too."""
        key, in_list, container = "", False, self._prefixes[0]
        for part in self._path(name):
            if self._saved.containers.get(container) in ("list", "tuple"):
                in_list = True
            else:
                key = unescape(part)
            container = f"{container}/{part}"
        return key, in_list

    def _live(self, name: str) -> Any:
        """What the optimizer has at that place now, or None."""
        item = self._view.state_of(self._parameter)
        for part in self._path(name):
            if isinstance(item, Mapping):
                item = next((each for key, each in item.items() if key_part(key) == part), None)
            elif isinstance(item, list | tuple) and part.isdecimal() and int(part) < len(item):
                item = item[int(part)]
            else:
                return None
        return item

    def value(self, name: str) -> Build | None:
        for other in self._all_names(name)[1:]:
            self._saved.use_all(other)
        value = self._objects.value(name, self._stepped.tensor.device)
        if value is ABSENT:
            return None
        counts_in_integers = isinstance(self._view.optimizer, _COUNT_IN_INTEGERS)
        counts_in_tensor = self._view.is_unaltered and not counts_in_integers
        if counts_in_tensor and self._path(name) == ["step"] and type(value) in (int, float):
            if abs(value) > MAX_INTEGER:
                raise self._plan.malformed(name)
            device = self._stepped.tensor.device if self._kernel_reads_step else CPU
            return constant(torch.empty((), dtype=torch.float32, device=device).fill_(value))
        if self._stepped.split and any(tensor.ndim for _, tensor in tensors_within(value, name)):
            self._old.refuse_reshard(name, "where that parameter is whole")
        return constant(self._objects.in_live_types(name, value, self._live(name), report_keys=False))

    def composite(self, name: str) -> Build | None:
        home = self._home(name, self._objects.shape_of(name))
        if home is None:
            return None
        live = self._live(name)
        return self._composites.build(name, home, unwrapped(live) if isinstance(live, torch.Tensor) else None)

    def tensor(self, name: str, tensor: TensorInfo) -> Build | None:
        """The tensor to fill: the one that the optimizer has, if it is of the right form, or a new one."""
        if (home := self._home(name, tensor.shape)) is None:
            return None
        names, live = self._all_names(name), self._live(name)
        resizable = tensor.shape != home.layout.unsharded_shape and self._is_resizable(name)
        if self._kernel_reads_step and self._key(name)[0] == "step" and not tensor.shape:
            return self._step_for_kernel(names, tensor, home, live)
        if (shard := self._fillable(name, tensor, home, live)) is not None:
            self._plan.tensor(names, shard, resizable)
            if resizable:
                self._plan.copies.append(partial(fill_new_rows, shard, tensor.shape[0], None))
            return constant(live)
        is_elementwise = home.layout is self._stepped.layout and not is_counter(
            self._key(name)[0], tensor.shape
        )
        dtype = self._dtype(tensor, is_elementwise)
        return constant(self._objects.new_tensor(names, tensor, home, dtype, resizable))

    def _step_for_kernel(self, names: list[str], tensor: TensorInfo, home: TensorHome, live: Any) -> Build:
        """Fused and capturable kernels read the step as a float32 on the parameter's device."""
        fits = isinstance(live, torch.Tensor) and (live.shape, live.dtype, live.device) == (
            (),
            torch.float32,
            home.device,
        )
        step = live if fits else home.empty(torch.float32)
        for name in names:
            self._saved.use_all(name)
        self._plan.fill(
            names[0], tensor, LocalShard(step, home.layout, stored_dtype(step.dtype), step), exact=False
        )
        return constant(step)

    def _fillable(self, name: str, tensor: TensorInfo, home: TensorHome, live: Any) -> LocalShard | None:
        if not isinstance(live, torch.Tensor) or torch_compat.is_dtensor(live) != (home.wrap is not None):
            return None
        local = unwrapped(live)
        if not is_dense(local) or local.shape != home.layout.shape or 0 in local.stride():
            return None
        if home.wrap is not None and home.layout is not self._stepped.layout:
            return None  # its placements may be others
        shard = LocalShard(local, home.layout, stored_dtype(local.dtype), live)
        if self._view.is_stock:
            return shard
        if shard.dtype is not tensor.dtype and not self._plan.options.cast:
            return None
        is_free = self._plan.twin(name, shard) is None  # fresh state may be the weight itself, or shared
        return shard if is_free and has_strides(local, self._saved.note(name).strides) else None

    def _home(self, name: str, shape: Shape) -> TensorHome | None:
        """Where a tensor of this state goes, or None after refusing it."""
        (key, in_list), note, stepped = self._key(name), self._saved.note(name), self._stepped
        on_dtensor = torch_compat.is_dtensor(stepped.original)
        device = self._device(key, note)
        if note.mesh and on_dtensor:
            return home_on_mesh(stepped.original.device_mesh, note, shape, device)

        may_be_elementwise = not (in_list and stepped.split and not on_dtensor)
        if shape == stepped.layout.unsharded_shape:
            is_elementwise = may_be_elementwise and not is_counter(key, shape)
        else:  # as elementwise state, it is resized or refused for its shape
            is_elementwise = bool(shape) and key != "step" and self._was_elementwise(key, shape)
        if is_elementwise:
            strides = note.strides or (stepped.tensor.stride() if is_dense(stepped.tensor) else None)
            home = home_like(stepped, device, strides)
            return home._replace(wrap=None) if note.local else home

        live = self._live(name)
        if torch_compat.is_dtensor(live) and live.shape == shape and not is_partial(live):
            placed = Note(mesh=list(mesh_of(live.device_mesh).sizes), placements=plain_placements(live))
            return home_on_mesh(live.device_mesh, placed, shape, device)
        if not shape or key == "step":
            return TensorHome(whole_layout(shape), device)
        if stepped.split:
            self._saved.use_all(name)
            self._old.refuse_reshard(name, "where that parameter is whole")
            return None
        if on_dtensor and not note.local:
            return home_on_mesh(stepped.original.device_mesh, note, shape, device)
        return TensorHome(whole_layout(shape), device, note.strides)

    def _device(self, key: str, note: Note) -> torch.device:
        """torch keeps its counters on the CPU, unless a kernel reads them."""
        own = self._stepped.tensor.device
        is_host_counter = key == "step" or (key == "mu_product" and self._view.is_stock)
        if is_host_counter and self._kernel_reads_step:
            return own
        if note.device is not None and not self._view.is_stock:
            return CPU if note.device == "cpu" else own
        return CPU if is_host_counter else own

    def _was_elementwise(self, key: str, shape: Shape) -> bool:
        """Whether state of another shape belonged to a weight of that shape, such as a replaced head."""
        if key in FACTORS:
            return False
        weight = self._parameter.weight
        saved = list(filter(None, map(self._saved.tensor, weight.full_names if weight else ())))
        if self._view.is_stock and key in _ELEMENTWISE and (self._view.is_unaltered or not saved):
            return True
        return any(tensor.shape == shape for tensor in saved)

    def _is_resizable(self, name: str) -> bool:
        weight = self._parameter.weight
        return self._plan.is_resizable(name, weight.tensor if weight else None)

    def _dtype(self, tensor: TensorInfo, is_elementwise: bool) -> torch.dtype:
        """torch's own optimizers need state in the parameter's dtype, but it is rounded only on request."""
        is_narrower = self._view.is_unaltered and tensor.dtype.bits <= self._stepped.dtype.bits
        follows = self._plan.options.cast or is_narrower
        if follows and is_elementwise and self._view.is_stock and tensor.dtype.floating:
            return self._stepped.tensor.dtype
        return tensor.dtype.to_torch()
