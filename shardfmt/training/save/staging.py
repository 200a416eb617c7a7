"""Host copies of a state's tensors, in memory that is kept from one asynchronous save to the next."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from shardfmt.engine.tensors import as_integers
from shardfmt.integers import round_up
from shardfmt.training.device.host_memory import HostMemory
from shardfmt.training.device.ring import ALIGNMENT
from shardfmt.training.device.streams import QueuedCopies

_Form = tuple[torch.Size, torch.dtype, torch.device]


class StagingBuffers:
    """The host memory of one save in flight: one block for each device, of just the size that is needed."""

    def __init__(self) -> None:
        self._forms: list[_Form] = []
        self._blocks: list[HostMemory] = []
        self._copies: list[torch.Tensor] = []

    def room_for(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A host tensor of the shape and dtype of each of `tensors`: those of the last call, if they fit."""
        forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        if forms != self._forms:
            self.free()  # first, so that the old and the new never exist together
            self._copies = self._allocate(forms)
            self._forms = forms
        return self._copies

    def free(self) -> None:
        for block in self._blocks:
            block.free()
        self._forms, self._blocks, self._copies = [], [], []

    def _allocate(self, forms: Sequence[_Form]) -> list[torch.Tensor]:
        sizes: defaultdict[torch.device, int] = defaultdict(int)
        places = []
        for shape, dtype, device in forms:
            nbytes = shape.numel() * dtype.itemsize
            places.append(slice(sizes[device], sizes[device] + nbytes))
            sizes[device] += round_up(nbytes, ALIGNMENT)
        blocks = {device: HostMemory(max(nbytes, ALIGNMENT), device) for device, nbytes in sizes.items()}
        self._blocks = list(blocks.values())
        with torch.inference_mode(False):
            return [
                blocks[device].tensor[place].view(dtype).view(shape)
                for (shape, dtype, device), place in zip(forms, places, strict=True)
            ]


def queue_copies(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], queued: QueuedCopies) -> None:
    """Copy each pair's first tensor into its second: at once in host memory, and else by `queued`."""
    by_device: defaultdict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for pair in pairs:
        by_device[pair[0].device].append(pair)
    # The CPU comes last, so that its copies run beside those of the devices.
    for device in sorted(by_device, key=lambda device: device.type == "cpu"):
        with queued.on(device) as non_blocking:
            for tensor, host_copy in by_device[device]:
                source = as_integers(tensor)
                host_copy.view(source.dtype).copy_(source, non_blocking=non_blocking)
