"""`save` and `async_save`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from shardfmt.engine.groups import Group
from shardfmt.engine.meter import ProgressCallback
from shardfmt.engine.team import DEFAULT_TIMEOUT
from shardfmt.layout import Mesh
from shardfmt.storage import Location
from shardfmt.training.background import PendingSave, async_save_to, save_to
from shardfmt.training.contribution import ReplicaCheck
from shardfmt.training.saving import Attachments, PathTarget, SaveOptions, SaveReport

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def save(
    state: Mapping[str, Any],
    path: Location,
    *,
    overwrite: bool = False,
    group: Group = None,
    timeout: float = DEFAULT_TIMEOUT,
    mesh: Mesh | DeviceMesh | None = None,
    metadata: Mapping[str, Any] | None = None,
    attachments: Attachments | None = None,
    check_replicas: ReplicaCheck = "sample",
    skip_frozen: bool = False,
    node_local: bool = False,
    progress: ProgressCallback | None = None,
) -> SaveReport:
    """Save `state` to the folder or URI `path`. Every rank calls it, and it commits or raises on all.

    Args:
        overwrite: Replace a checkpoint that is there. The old one stays whole until the new one commits.
        group: The ranks that take part: a process group, `"self"` for this process alone, or by default all.
        timeout: The seconds to wait while no rank makes progress.
        mesh: The mesh that per-rank state is keyed by and that is recorded. By default, that of the layouts.
        metadata: Values of your own, which `open(path).metadata.custom_metas` gives back.
        attachments: Files to keep with the checkpoint, by name: their bytes, or their paths.
        check_replicas: How replicas of over 1 MiB are compared. Smaller ones always are, in full.
        skip_frozen: Leave out parameters that need no gradient. The result loads over a base model.
        node_local: For nodes that share no folder: each keeps all that its own ranks need. Several nodes
            cannot overwrite.
        progress: Called now and then with a `Progress`, from any thread.
    """
    options = SaveOptions(
        group, timeout, mesh, metadata, attachments, check_replicas, skip_frozen, node_local, progress
    )
    return cast(SaveReport, save_to(state, PathTarget(path, overwrite), options))


def async_save(
    state: Mapping[str, Any], path: Location, *, overwrite: bool = False, **options: Any
) -> PendingSave:
    """Like `save`, with the same options, but returns as soon as the state is copied to host memory.

    Saves commit in order, and a third waits for the first. An error is raised by `result()`, or else by a
    later save. A normal exit waits for the commit.
    """
    return async_save_to(state, PathTarget(path, overwrite), SaveOptions(**options))
