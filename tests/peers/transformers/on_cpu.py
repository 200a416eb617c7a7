"""Lets Accelerate shard a model on CPU ranks, and imports once what each forked rank would."""

import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp  # noqa: F401
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState

from tests.integrations.runs import launcher_environment


def start_rank(fsdp):
    launcher_environment()
    if not fsdp:
        return
    initialize = AcceleratorState.__init__

    def keep_the_plugin(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:  # on CPU, Accelerate would drop it
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = keep_the_plugin
