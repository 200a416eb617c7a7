"""Makes a checkpoint in a subfolder part of the checkpoint around it."""

from collections.abc import Callable

from shardfmt.format.catalogue import Blob, Catalogue, PerRankValue, Placement, Value
from shardfmt.layout import Layout
from shardfmt.layout.planner import CopyPlan
from shardfmt.storage.base import join


class _MountedPlacement(Placement):
    """The pieces of another placement, with their files' paths from further out."""

    def __init__(self, inner: Placement, folder: str) -> None:
        super().__init__(piece._replace(file=join(folder, piece.file)) for piece in inner.pieces)
        self._inner = inner

    def plan(self, wanted: Layout) -> CopyPlan:
        return self._inner.plan(wanted)  # it may know more than its pieces say, as DCP's does


def mount(outer: Catalogue, inner: Catalogue, folder: str, renamed: dict[str, str] | None = None) -> None:
    """Enter all of `inner`, a foreign checkpoint that lies in `folder`, in `outer`.

    `renamed` gives new names to its top-level keys. Its attachments are named by their paths from `outer`.
    """

    def rename(name: str) -> str:
        root, slash, rest = name.partition("/")
        return (renamed or {}).get(root, root) + slash + rest

    def move(blob: Blob) -> Blob:
        return blob._replace(file=join(folder, blob.file))

    for name, tensor in inner.tensors.items():
        placement = _MountedPlacement(tensor.placement, folder) if folder else tensor.placement
        outer.tensors[rename(name)] = tensor._replace(name=rename(name), placement=placement)
    outer.aliases.update({rename(alias): rename(target) for alias, target in inner.aliases.items()})
    outer.values.update({rename(name): _moved(value, move) for name, value in inner.values.items()})
    outer.containers.update({rename(name): kind for name, kind in inner.containers.items()})
    outer.attachments.update({join(folder, name): move(blob) for name, blob in inner.attachments.items()})
    outer.omitted += map(rename, inner.omitted)
    outer.text_keys += map(rename, inner.text_keys)
    outer.notices += inner.notices
    outer.read_files.update(join(folder, path) for path in inner.read_files)
    outer.left_behind.update({join(folder, path): why for path, why in inner.left_behind.items()})
    outer.archives.update({join(folder, path): ranges for path, ranges in inner.archives.items()})
    outer.mesh = outer.mesh or inner.mesh
    outer.shard_of = outer.shard_of or inner.shard_of


def _moved(value: Value, move: Callable[[Blob], Blob]) -> Value:
    if isinstance(value, Blob):
        return move(value)
    if isinstance(value, PerRankValue):
        return PerRankValue(value.axes, [item and (move(item[0]), item[1]) for item in value.items])
    return value
