"""Sharded training checkpoints that load exactly at any TP, PP or DP size.

Names are imported on first use, so that `import shardfmt` does not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointMetadata",
    "CheckpointWarning",
    "DamagedError",
    "DataPosition",
    "DataStageMetadata",
    "DiffReport",
    "ExistsError",
    "Flat",
    "Layout",
    "LoadReport",
    "Mesh",
    "MismatchError",
    "MustMatch",
    "NotFoundError",
    "OptimizerState",
    "PendingSave",
    "PerGroup",
    "PerRank",
    "Piece",
    "Progress",
    "PruneReport",
    "RandomState",
    "RankError",
    "RunEntry",
    "SaveReport",
    "Shard",
    "SlicesPair",
    "Split",
    "Stages",
    "StorageError",
    "StoredTensor",
    "TensorMetadata",
    "TooNewError",
    "TrainingMetadata",
    "UsageError",
    "VerifyReport",
    "WriteReport",
    "annotate",
    "async_save",
    "average",
    "diff",
    "export",
    "inspect",
    "load",
    "open",
    "reshard",
    "save",
    "verify",
]

if TYPE_CHECKING:
    from shardfmt.engine.job import WriteReport
    from shardfmt.engine.meter import Progress
    from shardfmt.errors import (
        CheckpointError,
        CheckpointWarning,
        DamagedError,
        ExistsError,
        MismatchError,
        NotFoundError,
        RankError,
        StorageError,
        TooNewError,
        UsageError,
    )
    from shardfmt.format.groups import PerGroup
    from shardfmt.format.metadata import CheckpointMetadata, TensorMetadata
    from shardfmt.format.progress import DataPosition, DataStageMetadata, TrainingMetadata
    from shardfmt.layout import Flat, Layout, Mesh, SlicesPair, Split
    from shardfmt.manager import CheckpointManager
    from shardfmt.manager.listing import RunEntry
    from shardfmt.manager.pruning import PruneReport
    from shardfmt.operations.average import average
    from shardfmt.operations.checkpoint import Checkpoint, Piece, StoredTensor, open
    from shardfmt.operations.diff import DiffReport, diff
    from shardfmt.operations.export import export
    from shardfmt.operations.inspect import inspect
    from shardfmt.operations.reshard import reshard
    from shardfmt.operations.verify import VerifyReport, verify
    from shardfmt.training.background import PendingSave
    from shardfmt.training.load import LoadReport, load
    from shardfmt.training.random_state import RandomState
    from shardfmt.training.save import async_save, save
    from shardfmt.training.saving import SaveReport
    from shardfmt.training.wrappers import MustMatch, OptimizerState, PerRank, Shard, Stages, annotate
else:
    _HOMES = {
        "engine.job": "WriteReport",
        "engine.meter": "Progress",
        "errors": "CheckpointError CheckpointWarning DamagedError ExistsError MismatchError "
        "NotFoundError RankError StorageError TooNewError UsageError",
        "format.groups": "PerGroup",
        "format.metadata": "CheckpointMetadata TensorMetadata",
        "format.progress": "DataPosition DataStageMetadata TrainingMetadata",
        "layout": "Flat Layout Mesh SlicesPair Split",
        "manager": "CheckpointManager",
        "manager.listing": "RunEntry",
        "manager.pruning": "PruneReport",
        "operations.average": "average",
        "operations.checkpoint": "Checkpoint Piece StoredTensor open",
        "operations.diff": "DiffReport diff",
        "operations.export": "export",
        "operations.inspect": "inspect",
        "operations.reshard": "reshard",
        "operations.verify": "VerifyReport verify",
        "training.background": "PendingSave",
        "training.load": "LoadReport load",
        "training.random_state": "RandomState",
        "training.save": "async_save save",
        "training.saving": "SaveReport",
        "training.wrappers": "MustMatch OptimizerState PerRank Shard Stages annotate",
    }
    _MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
