"""Sharded training checkpoints that load exactly at any TP, PP or DP size.

Names are imported on first use, so that `import shardfmt` does not pay for torch.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

from shardfmt.old_pickles import register_removed_modules

__version__ = "1.1.0"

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
    "Hold",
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
    "RankZero",
    "RunEntry",
    "SaveReport",
    "ScanReport",
    "Shard",
    "SlicesPair",
    "Split",
    "Stages",
    "StorageError",
    "StoredTensor",
    "TensorMetadata",
    "TooNewError",
    "TrainingMetadata",
    "UnsupportedError",
    "UsageError",
    "VerifyReport",
    "WriteReport",
    "annotate",
    "async_save",
    "average",
    "copy",
    "diff",
    "export",
    "inspect",
    "load",
    "open",
    "reshard",
    "save",
    "scan",
    "verify",
]

# The application decides where the log goes.
logging.getLogger(__name__).addHandler(logging.NullHandler())
register_removed_modules()

if TYPE_CHECKING:
    from shardfmt.engine.offline.job import WriteReport
    from shardfmt.engine.progress import Progress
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
        UnsupportedError,
        UsageError,
    )
    from shardfmt.format.metadata import CheckpointMetadata, TensorMetadata
    from shardfmt.format.param_groups import PerGroup
    from shardfmt.format.training_metadata import DataPosition, DataStageMetadata, TrainingMetadata
    from shardfmt.layout.layout import Layout, SlicesPair
    from shardfmt.layout.mesh import Mesh
    from shardfmt.layout.rules import Flat, Split
    from shardfmt.manager.listing import RunEntry
    from shardfmt.manager.manager import CheckpointManager
    from shardfmt.manager.pruning import PruneReport
    from shardfmt.operations.average.api import average
    from shardfmt.operations.checkpoint import Checkpoint, Piece, StoredTensor, open
    from shardfmt.operations.copy import copy
    from shardfmt.operations.diff import DiffReport, diff
    from shardfmt.operations.export import export
    from shardfmt.operations.inspect import inspect
    from shardfmt.operations.reshard.api import reshard
    from shardfmt.operations.scan import ScanReport, scan
    from shardfmt.operations.verify import VerifyReport, verify
    from shardfmt.runs.holds import Hold
    from shardfmt.training.load.api import load
    from shardfmt.training.load.findings import LoadReport
    from shardfmt.training.pending import PendingSave
    from shardfmt.training.save.api import async_save, save
    from shardfmt.training.save.driver import SaveReport
    from shardfmt.training.state.random_state import RandomState
    from shardfmt.training.state.wrappers import (
        MustMatch,
        OptimizerState,
        PerRank,
        RankZero,
        Shard,
        Stages,
        annotate,
    )
else:
    _MODULES = {
        "Checkpoint": "operations.checkpoint",
        "CheckpointError": "errors",
        "CheckpointManager": "manager.manager",
        "CheckpointMetadata": "format.metadata",
        "CheckpointWarning": "errors",
        "DamagedError": "errors",
        "DataPosition": "format.training_metadata",
        "DataStageMetadata": "format.training_metadata",
        "DiffReport": "operations.diff",
        "ExistsError": "errors",
        "Flat": "layout.rules",
        "Hold": "runs.holds",
        "Layout": "layout.layout",
        "LoadReport": "training.load.findings",
        "Mesh": "layout.mesh",
        "MismatchError": "errors",
        "MustMatch": "training.state.wrappers",
        "NotFoundError": "errors",
        "OptimizerState": "training.state.wrappers",
        "PendingSave": "training.pending",
        "PerGroup": "format.param_groups",
        "PerRank": "training.state.wrappers",
        "Piece": "operations.checkpoint",
        "Progress": "engine.progress",
        "PruneReport": "manager.pruning",
        "RandomState": "training.state.random_state",
        "RankError": "errors",
        "RankZero": "training.state.wrappers",
        "RunEntry": "manager.listing",
        "SaveReport": "training.save.driver",
        "ScanReport": "operations.scan",
        "Shard": "training.state.wrappers",
        "SlicesPair": "layout.layout",
        "Split": "layout.rules",
        "Stages": "training.state.wrappers",
        "StorageError": "errors",
        "StoredTensor": "operations.checkpoint",
        "TensorMetadata": "format.metadata",
        "TooNewError": "errors",
        "TrainingMetadata": "format.training_metadata",
        "UnsupportedError": "errors",
        "UsageError": "errors",
        "VerifyReport": "operations.verify",
        "WriteReport": "engine.offline.job",
        "annotate": "training.state.wrappers",
        "async_save": "training.save.api",
        "average": "operations.average.api",
        "copy": "operations.copy",
        "diff": "operations.diff",
        "export": "operations.export",
        "inspect": "operations.inspect",
        "load": "training.load.api",
        "open": "operations.checkpoint",
        "reshard": "operations.reshard.api",
        "save": "training.save.api",
        "scan": "operations.scan",
        "verify": "operations.verify",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value  # so that the next use does not come here
        return value

    def __dir__() -> list[str]:
        return __all__
