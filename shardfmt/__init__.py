"""Sharded training checkpoints that load exactly at any TP, PP or DP size.

Names are imported on first use, so that `import shardfmt` does not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardfmt.errors import CheckpointError as CheckpointError

_HOMES = {
    "errors": (
        "CheckpointError CheckpointWarning DamagedError ExistsError MismatchError NotFoundError RankError "
        "StorageError TooNewError UsageError"
    ),
    "layout": "Flat Layout Mesh SlicesPair Split",
    "format.catalogue": "TensorInfo",
    "format.groups": "PerGroup",
    "format.metadata": "CheckpointMetadata TensorMetadata",
    "format.progress": "DataPosition DataStageMetadata TrainingMetadata",
    "engine.meter": "Progress",
    "operations.checkpoint": "Checkpoint open",
    "operations.average": "average",
    "operations.diff": "DiffReport diff",
    "operations.export": "export",
    "operations.inspect": "inspect",
    "engine.job": "WriteReport",
    "operations.reshard": "reshard",
    "operations.verify": "VerifyReport verify",
    "training.background": "PendingSave",
    "training.load": "LoadReport load",
    "training.random_state": "RandomState",
    "training.save": "async_save save",
    "training.saving": "SaveReport",
    "training.wrappers": "MustMatch OptimizerState PerRank Shard Stages annotate",
    "manager": "CheckpointManager",
}
_MODULES = {name: f"{__name__}.{module}" for module, names in _HOMES.items() for name in names.split()}

__all__ = sorted(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_MODULES[name]), name)
        return value

    def __dir__():
        return __all__
