"""Copies a state's tensors into buffers that are kept from one asynchronous save to the next."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from shardfmt.training.held import Held
from shardfmt.training.transfer import copying, host_tensor, raw

_SLAB_BYTES = 1 << 30
_ALIGNMENT = 64

_Form = tuple[torch.Size, torch.dtype, bool]  # and whether it comes from a GPU


class Snapshot:
    def __init__(self) -> None:
        self._forms: list[_Form] = []
        self._copies: list[torch.Tensor] = []

    def take(self, tensors: Sequence[Held]) -> None:
        """Point each of `tensors` at a copy."""
        forms = [(held.tensor.shape, held.tensor.dtype, held.tensor.is_cuda) for held in tensors]
        if forms != self._forms:
            self._forms, self._copies = [], []  # so that the old and the new never exist together
            self._copies, self._forms = _allocate(forms), forms
        by_device: defaultdict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        for copy, held in zip(self._copies, tensors, strict=True):
            by_device[held.tensor.device].append((copy, held.tensor))
        for device, pairs in by_device.items():
            with copying(device):
                for copy, tensor in pairs:
                    source = raw(tensor)
                    copy.view(source.dtype).copy_(source, non_blocking=tensor.is_cuda)
        for held, copy in zip(tensors, self._copies, strict=True):
            held.tensor = copy


def _allocate(forms: Sequence[_Form]) -> list[torch.Tensor]:
    """torch rounds pinned memory up to a power of two, so tensors are cut from slabs of such sizes."""
    sizes = [shape.numel() * dtype.itemsize for shape, dtype, _ in forms]
    room = [size + -size % _ALIGNMENT for size in sizes]
    remaining = {
        pinned: sum(n for n, form in zip(room, forms, strict=True) if form[2] == pinned)
        for pinned in (False, True)
    }
    free: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    copies: dict[int, torch.Tensor] = {}
    with torch.inference_mode(False):
        for index in sorted(range(len(forms)), key=lambda index: -sizes[index]):
            (shape, dtype, pinned), needed = forms[index], room[index]
            slabs = free[pinned]
            place = next((at for at, slab in enumerate(slabs) if len(slab) >= needed), len(slabs))
            if place == len(slabs):
                slabs.append(
                    host_tensor((_slab_bytes(needed, remaining[pinned], pinned),), torch.uint8, pinned)
                )
            copies[index] = slabs[place][: sizes[index]].view(dtype).view(shape)
            slabs[place] = slabs[place][needed:]
            remaining[pinned] -= needed
    return [copies[index] for index in range(len(forms))]


def _slab_bytes(needed: int, remaining: int, pinned: bool) -> int:
    if not pinned:
        return max(remaining, _ALIGNMENT)
    at_least, at_most = (
        1 << max(needed - 1, _ALIGNMENT - 1).bit_length(),
        1 << max(remaining, 1).bit_length() - 1,
    )
    return max(at_least, min(at_most, _SLAB_BYTES))
