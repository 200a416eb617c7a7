"""FSDP1, whose parameters are flattened, so that only its own functions can say what each rank holds.

Those functions run collectives, so every rank of the module's group must make the same calls.
"""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn


def sharded_state_dicts(model: nn.Module) -> AbstractContextManager[Any]:
    """Within the block, the model's and its optimizer's state dicts hold this rank's shards by name."""
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    return FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT)


class Fsdp1Optimizer:
    """Gives the state of an optimizer over FSDP1 parameters by their names, as DCP's `get_state_dict` does.

    Unlike that function, it takes no dummy step.
    """

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self._model, self._optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.fsdp import FullyShardedDataParallel

        with sharded_state_dicts(self._model):
            named = FullyShardedDataParallel.optim_state_dict(self._model, self._optimizer)
        return {"state": {}, **named}

    def load_state_dict(self, named: dict[str, Any]) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        with sharded_state_dicts(self._model):
            flattened = FullyShardedDataParallel.optim_state_dict_to_load(self._model, self._optimizer, named)
        self._optimizer.load_state_dict(flattened)
