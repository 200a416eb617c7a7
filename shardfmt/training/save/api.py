"""`save` and `async_save`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from shardfmt.distributed.process_groups import Group
from shardfmt.distributed.team import DEFAULT_TIMEOUT
from shardfmt.engine.progress import ProgressCallback
from shardfmt.layout import Mesh
from shardfmt.operations.selection.attachments import Attachments
from shardfmt.storage import Location
from shardfmt.training.pending import PendingSave
from shardfmt.training.save.background import async_save_to, save_to
from shardfmt.training.save.driver import PathTarget, SaveOptions, SaveReport
from shardfmt.training.save.replicas import ReplicaCheck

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
    compress: bool = False,
) -> SaveReport:
    """Save `state` to the folder or URI `path`. Every rank calls it, and it commits or raises on all.

    Args:
        state: A dict of modules, optimizers, schedulers, tensors, plain values, and objects with
            `state_dict()`. It may be nested.
        overwrite: Replace a checkpoint that is there. The old one stays whole until the new one commits.
        group: The ranks that take part: a process group, `"self"` for this process alone, or by default all.
        timeout: The seconds to wait while no rank makes progress.
        mesh: The mesh that per-rank state is keyed by and that is recorded. By default, that of the layouts.
        metadata: Values of your own, which `open(path).metadata.custom_metas` gives back.
        attachments: Files to keep with the checkpoint, by name: their bytes, or their paths.
        check_replicas: How replicas of over 1 MiB are compared. Smaller ones always are, in full.
            `"warn"` compares as `"sample"` does, but where a value, a vector or a scalar differs, it saves
            one rank's with a warning.
        skip_frozen: Leave out parameters that need no gradient. The result loads over a base model.
        node_local: For nodes that share no folder: each keeps all that its own ranks need. Several nodes
            cannot overwrite.
        progress: Called now and then with a `Progress`, from any thread.
        compress: Compress the data, without loss. The result has format 1.1, which release 1.0 cannot read.

    Returns:
        A report, once the checkpoint is committed and synced.

    Raises:
        UsageError: If a part of the state cannot be stored.
        ExistsError: If `path` holds a checkpoint, and `overwrite` is not set.
        MismatchError: If the ranks' states do not form one checkpoint, as when replicas differ.
        StorageError: If the disk or the object store fails.
        RankError: If another rank fails or falls silent.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> report = sf.save({"model": model, "step": 100}, "ckpt")
        >>> list(sf.open(report.path).tensors)
        ['model/weight', 'model/bias']
    """
    options = SaveOptions(
        group,
        timeout,
        mesh,
        metadata,
        attachments,
        check_replicas,
        skip_frozen,
        node_local,
        progress,
        compress,
    )
    return cast(SaveReport, save_to(state, PathTarget(path, overwrite), options))


def async_save(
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
    compress: bool = False,
    max_in_flight: int = 2,
    overlap: bool = False,
) -> PendingSave:
    """Like `save`, but return as soon as this rank's share of the state is copied to host memory.

    Saves commit in the order of their calls. A normal exit waits for the last commit.

    Args:
        max_in_flight: How many saves may run at once, each with staging memory of its own. One more call
            waits for the oldest.
        overlap: Return while parameters and optimizer state are still being copied from the device. The next
            forward and backward pass run beside that copy, and the step of any `torch.optim.Optimizer` waits
            for it. Nothing else may change them before that step. Buffers and all other tensors are copied
            before the call returns.

    Returns:
        A handle, whose `result()` waits for the commit.

    Raises:
        CheckpointError: The failure of an earlier asynchronous save that nobody has seen; this one goes
            ahead.
            Its own errors, which are those of `save`, come from `result()`.

    Example:
        >>> weight = torch.zeros(3)
        >>> pending = sf.async_save({"weight": weight}, "ckpt")
        >>> weight += 1  # training goes on
        >>> sf.open(pending.result().path).read("weight")
        tensor([0., 0., 0.])
    """
    options = SaveOptions(
        group,
        timeout,
        mesh,
        metadata,
        attachments,
        check_replicas,
        skip_frozen,
        node_local,
        progress,
        compress,
        max_in_flight,
        overlap,
    )
    return async_save_to(state, PathTarget(path, overwrite), options)
