"""The keywords that a manager passes on to `save`, `load` and `average`, typed so that editors list them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from shardfmt.distributed.process_groups import Group
    from shardfmt.engine.progress import ProgressCallback
    from shardfmt.format.patterns import Filter
    from shardfmt.format.renames import Rename
    from shardfmt.layout import Mesh
    from shardfmt.operations.selection.attachments import Attachments
    from shardfmt.storage import Location
    from shardfmt.training.load.plan import MeshChange
    from shardfmt.training.save.replicas import ReplicaCheck

_ADVICE = {
    "overwrite": "a step that is saved again goes to a new folder, and the old one is set aside",
    "group": "give it to the CheckpointManager",
    "node_local": "give it to the CheckpointManager",
}


class StepSaveKeywords(TypedDict, total=False):
    """The keywords of `shardfmt.save` that may differ from one step to the next."""

    timeout: float
    mesh: Mesh | DeviceMesh | None
    metadata: Mapping[str, Any] | None
    attachments: Attachments | None
    check_replicas: ReplicaCheck
    skip_frozen: bool
    compress: bool
    progress: ProgressCallback | None


class RestoreKeywords(TypedDict, total=False):
    """The keywords of `shardfmt.load`, but for `group`."""

    timeout: float
    mesh: Mesh | DeviceMesh | None
    only: Filter | None
    exclude: Filter | None
    rename: Rename | None
    cast: bool
    common_rows: Filter | None
    allow_missing: bool
    allow_unused: bool
    on_mesh_change: MeshChange
    read_once: bool | None
    progress: ProgressCallback | None


class AverageKeywords(TypedDict, total=False):
    """The keywords of `shardfmt.average`."""

    weights: Sequence[float] | None
    only: Filter | None
    exclude: Filter | None
    rename: Rename | None
    masters: bool
    tokenizer: Location | None
    compress: bool
    attachments: Attachments | None
    overwrite: bool
    max_memory: int | str | None
    progress: ProgressCallback | None
    group: Group


def check_keywords(method: str, given: Mapping[str, object], allowed: type) -> None:
    """Refuse a keyword that the `TypedDict` `allowed` lacks."""
    for name in given:
        if name not in allowed.__annotations__:
            advice = _ADVICE.get(name, f"it passes on {', '.join(allowed.__annotations__)}")
            raise UsageError(f"CheckpointManager.{method} has no option {name!r}; {advice}")
