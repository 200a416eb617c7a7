"""A stand-in accelerator, on which the package's real device branches run without a GPU.

Its tensors live in host memory, but claim a device. Work on them is only queued on a stream, and runs as late
as CUDA allows: when something waits for it. So code that lacks a wait gets wrong bytes every time, not by
chance.

It cannot show what depends on a real driver: contexts, allocators, kernels and speed.
"""

import contextlib
import threading
from collections import Counter
from types import SimpleNamespace

import torch

from shardfmt.training.device import streams

_UNMAPPED = 1 << 61  # added to a device tensor's address, so that host code which uses it crashes
_QUEUED = {"copy_", "fill_", "zero_", "add_", "mul_"}
# These touch no element, so they neither wait nor are queued.
_IMMEDIATE = {
    *(
        "__get__",
        "__set__",
        "__getitem__",
        "__hash__",
        "__len__",
        "as_strided",
        "detach",
        "dim",
        "element_size",
    ),
    *(
        "empty_like",
        "is_complex",
        "is_conj",
        "is_contiguous",
        "is_floating_point",
        "is_neg",
        "numel",
        "permute",
    ),
    *("requires_grad_", "size", "storage_offset", "stride", "t", "untyped_storage", "view"),
}

_as_plain_tensors = torch._C.DisableTorchFunctionSubclass


class Stream:
    def __init__(self, accelerator):
        self._accelerator = accelerator
        self._work = []
        self._done = 0

    def queue(self, work):
        with self._accelerator.lock:
            self._work.append(work)

    def run_until(self, mark):
        with self._accelerator.lock, _as_plain_tensors(), torch.inference_mode():
            while self._done < mark:
                work, self._work[self._done] = self._work[self._done], None
                self._done += 1
                work()

    def is_busy(self):
        return self._done < len(self._work)

    def record_event(self):
        return Event(self._accelerator, self, len(self._work))

    def wait_event(self, event):
        self.queue(event.complete)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, accelerator, stream, mark):
        self._accelerator, self._stream, self._mark = accelerator, stream, mark

    def complete(self):
        self._stream.run_until(self._mark)

    def synchronize(self):
        self._accelerator.counts["waits"] += 1
        self._accelerator.before_wait()
        self.complete()


class StandIn:
    """Takes the place of a torch backend, such as `torch.cuda` or `torch.xpu`, for the rest of a test."""

    def __init__(self, monkeypatch, backend="cuda"):
        self.device = torch.device(backend, 3)
        self.lock = threading.RLock()
        self.counts = Counter()
        self.registered = {}
        """The size of each range that `cudaHostRegister` has pinned, by its address."""
        self.before_wait = lambda: None
        """Runs whenever a thread is about to wait for the device."""
        self._allocated_pinned = set()
        self.copy_stream = Stream(self)
        self._default_stream = Stream(self)
        self._thread = threading.local()
        self._tensor_class = _tensor_class(self)
        self._install(monkeypatch, getattr(torch, backend))

    def _install(self, monkeypatch, backend):
        monkeypatch.setattr(backend, "Stream", lambda device=None: Stream(self))
        monkeypatch.setattr(backend, "current_stream", self.current_stream)
        monkeypatch.setattr(backend, "stream", self.use_stream)
        monkeypatch.setattr(backend, "device", lambda device: contextlib.nullcontext())
        runtime = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self.registered.pop)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
        real_empty = torch.empty

        def empty(*shape, device=None, pin_memory=False, **options):
            if device is not None and torch.device(device) == self.device:
                return real_empty(*shape, **options).as_subclass(self._tensor_class)
            tensor = real_empty(*shape, device=device, **options)
            if pin_memory:
                self._allocated_pinned.add(tensor.untyped_storage().data_ptr())
            return tensor

        monkeypatch.setattr(torch, "empty", empty)
        # The real one is cached.
        monkeypatch.setattr(streams, "_copy_stream", lambda device: self.copy_stream)

    def _register(self, address, nbytes, flags):
        self.registered[address] = nbytes
        return 0

    def is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return address in self._allocated_pinned or address in self.registered

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default_stream)

    @contextlib.contextmanager
    def use_stream(self, stream):
        outer, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = outer

    def put(self, tensor):
        """A copy of a host tensor on the device, with the same strides."""
        return tensor.detach().clone().as_subclass(self._tensor_class)

    def get(self, tensor):
        """A copy of a device tensor on the host, once the current stream has run."""
        self.current_stream().record_event().complete()
        with _as_plain_tensors():
            return tensor.detach().as_subclass(torch.Tensor).clone()


def _tensor_class(accelerator):
    class DeviceTensor(torch.Tensor):
        device = accelerator.device
        is_cuda = accelerator.device.type == "cuda"
        is_cpu = False

        def data_ptr(self):
            with _as_plain_tensors():
                address = super().data_ptr()
            return address + _UNMAPPED if address else 0

        def numpy(self, **_):
            raise TypeError(f"cannot convert a tensor on {self.device} to numpy")

        def cpu(self):
            return accelerator.get(self)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            on_host = [each for each in args if isinstance(each, torch.Tensor) and not isinstance(each, cls)]
            stream = accelerator.current_stream()
            if name in _QUEUED:
                stream.queue(lambda: function(*args))
                torch.autograd.graph.increment_version(args[0])
                if on_host and not (kwargs.get("non_blocking") and accelerator.is_pinned(on_host[0])):
                    accelerator.counts["blocking copies"] += 1
                    stream.synchronize()
                return args[0]
            if name not in _IMMEDIATE:
                if any(tensor.dim() for tensor in on_host):
                    raise RuntimeError(f"{name} got tensors on both {cls.device} and the CPU")
                stream.synchronize()
            return super().__torch_function__(function, types, args, kwargs)

    return DeviceTensor
