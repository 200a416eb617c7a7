"""Copies a state's tensors into buffers that are kept from one asynchronous save to the next."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence

import torch

from shardfmt.engine.threads import cores, run_all
from shardfmt.training.held import Held
from shardfmt.training.transfer import copying, host_tensor, is_plain, raw

_MAX_THREADS = 8  # these fill the memory bus
_JOB_BYTES = 32 << 20

_Move = tuple[int, int, int]


class Snapshot:
    def __init__(self) -> None:
        self._buffers: dict[tuple[object, ...], list[torch.Tensor]] = {}

    def take(self, tensors: Sequence[Held]) -> None:
        """Point each of `tensors` at a copy. Buffers that this state has no use for are freed."""
        spare, self._buffers = self._buffers, defaultdict(list)
        moves: list[_Move] = []
        others: defaultdict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        copies = []
        for tensor in (held.tensor for held in tensors):
            key = (tensor.shape, tensor.dtype, tensor.is_cuda)
            copy = spare[key].pop(0) if spare.get(key) else host_tensor(*key)
            self._buffers[key].append(copy)
            copies.append(copy)
            if is_plain(tensor):
                moves.append((copy.data_ptr(), tensor.data_ptr(), tensor.nbytes))
            else:
                others[tensor.device].append((copy, tensor))
        for device, pairs in others.items():
            with copying(device):
                for copy, tensor in pairs:
                    source = raw(tensor)
                    copy.view(source.dtype).copy_(source, non_blocking=tensor.is_cuda)
        run_all(_move, _jobs(moves), min(cores(), _MAX_THREADS))
        for held, copy in zip(tensors, copies, strict=True):
            held.tensor = copy


def _jobs(moves: Sequence[_Move]) -> list[list[_Move]]:
    jobs: list[list[_Move]] = []
    size = _JOB_BYTES
    for move in moves:
        if size >= _JOB_BYTES:
            jobs.append([])
            size = 0
        jobs[-1].append(move)
        size += move[2]
    return jobs


def _move(job: Sequence[_Move]) -> None:
    for target, source, nbytes in job:
        ctypes.memmove(target, source, nbytes)
