"""`save`, `async_save` and `load` with the signatures and results of `torch.distributed.checkpoint`.

Change one import, and a trainer writes shardfmt checkpoints and still resumes from its old DCP folders:

    import shardfmt.integrations.dcp as dcp

An argument that shardfmt cannot honour raises `shardfmt.UsageError`. A name that is not defined here, such
as `dcp.Metadata`, is DCP's own.
"""

from typing import Any

import torch.distributed.checkpoint as _stock
from torch.distributed.checkpoint.api import CheckpointException as _StockException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from shardfmt.errors import CheckpointError
from shardfmt.integrations.dcp.api import async_save, load, save
from shardfmt.integrations.dcp.deprecated import load_state_dict, save_state_dict
from shardfmt.interop.dcp.storage_reader import StorageReader

__all__ = [
    "CheckpointException",
    "DefaultLoadPlanner",
    "DefaultSavePlanner",
    "FileSystemReader",
    "FileSystemWriter",
    "StorageReader",
    "async_save",
    "load",
    "load_state_dict",
    "save",
    "save_state_dict",
]

FileSystemReader = StorageReader
"""So that `dcp.FileSystemReader(path).read_metadata()` goes on working after the import has changed."""

CheckpointException = (CheckpointError, _StockException)
"""For `except dcp.CheckpointException`: shardfmt's errors, and those of a load that stock DCP runs."""


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_stock, name)
