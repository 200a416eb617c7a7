"""Makes megatron-core run on CPU. It changes where tensors live, and nothing of what is computed or saved."""

import contextlib
import functools
import queue
from unittest import mock

import torch


def _to_cpu(argument):
    is_cuda = isinstance(argument, str | torch.device) and str(argument).startswith("cuda")
    return "cpu" if is_cuda else argument


def _on_cpu(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*map(_to_cpu, args), **{key: _to_cpu(item) for key, item in kwargs.items()})

    return call


def patch():
    """Call it in a forked rank: it changes torch for the whole process."""
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    for name in ("tensor", "empty", "zeros", "ones", "full", "arange"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.Stream = mock.Mock()

    # The optimizers tell dtypes apart by the names of CUDA's tensor types.
    cpu_type = torch.Tensor.type

    def cuda_type(self, *args):
        return cpu_type(self, *args) if args else cpu_type(self).replace("torch.", "torch.cuda.")

    torch.Tensor.type = cuda_type
    random.CudaRNGStatesTracker.fork = lambda self, *args: contextlib.nullcontext()
    moe_utils.te_general_gemm = None  # without Transformer Engine, the router uses this name undefined
    filesystem_async._results_queue = queue.Queue()  # its own would spawn a process that imports everything
