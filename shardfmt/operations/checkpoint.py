"""A checkpoint opened for reading, with no model and no process group."""

from __future__ import annotations

import difflib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from shardfmt.engine.read.source import Request, Source
from shardfmt.engine.tensors import empty_tensor, memory_of
from shardfmt.errors import MismatchError, NotFoundError, UnsupportedError
from shardfmt.format.catalogue import Catalogue, InlineValue, TensorInfo, UnreadableValue
from shardfmt.format.state_notes import SavedNotes
from shardfmt.format.strict_json import damaged
from shardfmt.format.values import PROGRESS_TAG
from shardfmt.interop.detect import open_source
from shardfmt.layout import Layout, Rule
from shardfmt.layout.layout import whole_layout
from shardfmt.storage import Location

if TYPE_CHECKING:
    import torch

    from shardfmt.format.metadata import CheckpointMetadata

V = TypeVar("V")

_MOST_COMPARED = 5000  # names, for a suggestion. Comparing is slow


class _ReadOnDemand(Mapping[str, V]):
    """A mapping that reads an item each time that it is asked for.

    The items of `former` are not listed, but can be asked for.
    """

    def __init__(
        self,
        stored: Mapping[str, Any],
        read: Callable[[str, Any], V],
        former: Mapping[str, Any] | None = None,
    ) -> None:
        self._stored = stored
        self._read = read
        self._former = former or {}

    def __getitem__(self, name: str) -> V:
        if name not in self._stored and name in self._former:
            return self._read(name, self._former[name])
        return self._read(name, self._stored[name])

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __repr__(self) -> str:
        return f"<mapping of {list(self._stored)}>"


@dataclass(frozen=True)
class Piece:
    """A stored part of a tensor, as `StoredTensor.pieces` lists it.

    Example:
        >>> _ = sf.save({"w": torch.ones(2, 3)}, "checkpoint")
        >>> (piece,) = sf.open("checkpoint").tensors["w"].pieces
        >>> piece.layout.shape, piece.rank
        ((2, 3), 0)
    """

    layout: Layout
    file: str
    """Its path within the checkpoint."""
    rank: int | None
    """The rank that wrote it, where that is known."""


class StoredTensor:
    """What a checkpoint tells of a tensor without reading it.

    Example:
        >>> _ = sf.save({"w": torch.ones(2, 3)}, "checkpoint")
        >>> stored = sf.open("checkpoint").tensors["w"]
        >>> stored.shape, stored.dtype, stored.nbytes
        ((2, 3), torch.float32, 24)
    """

    def __init__(self, info: TensorInfo) -> None:
        self._info = info

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return self._info.shape

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which it is stored."""
        return self._info.dtype.to_torch()

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor, in bytes."""
        return self._info.nbytes

    @property
    def pieces(self) -> list[Piece]:
        """The parts in which it is stored. They do not overlap."""
        return [Piece(piece.layout, piece.file, piece.rank) for piece in self._info.pieces]

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules that divided it, if the checkpoint knows them."""
        return self._info.hint.rules if self._info.hint else ()

    def __repr__(self) -> str:
        return f"<StoredTensor {self._info.dtype} {self.shape} in {len(self._info.pieces)} pieces>"


def _stored_tensors(catalogue: Catalogue) -> dict[str, StoredTensor]:
    tensors = {name: StoredTensor(info) for name, info in catalogue.tensors.items()}
    for alias, target in catalogue.aliases.items():
        tensors[alias] = tensors[target]
    return tensors


class Checkpoint:
    """A checkpoint opened for reading, as `open` returns it. It holds no file open, and reads on demand.

    Example:
        >>> _ = sf.save({"w": torch.ones(2), "step": 7}, "checkpoint")
        >>> checkpoint = sf.open("checkpoint")
        >>> list(checkpoint.tensors), checkpoint.values["step"]
        (['w'], 7)
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._catalogue = source.catalogue

    @property
    def path(self) -> str:
        """Its folder or file. If a run folder was opened, it is that of the step."""
        return self._source.url

    @property
    def format(self) -> str:
        """`shardfmt`, or the name of another program's format, such as `dcp`, `hf` or `torch`."""
        return self._catalogue.format

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """The shape, dtype and pieces of each tensor. A tied tensor is here under each of its names."""
        tensors = _stored_tensors(self._catalogue)
        if self._catalogue.former is None:
            return tensors
        return _ReadOnDemand(tensors, lambda _, tensor: tensor, _stored_tensors(self._catalogue.former))

    @property
    def aliases(self) -> Mapping[str, str]:
        """For each further name of a tied tensor, the name under which it is stored."""
        return dict(self._catalogue.aliases)

    @property
    def values(self) -> Mapping[str, Any]:
        """All that was saved and is not a tensor. A per-rank value is a dict from mesh coordinates to values.

        A large numpy array is stored as a tensor, so it is both here and in `tensors`.
        """
        former = self._catalogue.former
        return _ReadOnDemand(
            ChainMap[str, Any](self._arrays, self._catalogue.values),
            self._read_value,
            former.values if former else None,
        )

    @cached_property
    def _arrays(self) -> dict[str, StoredTensor]:
        notes = SavedNotes(self._catalogue.extensions)
        return {name: tensor for name, tensor in self.tensors.items() if notes.get(name).numpy}

    def _read_value(self, name: str, stored: Any) -> Any:
        if isinstance(stored, StoredTensor):
            return self.read(name).numpy()
        return self._source.decode(stored, name)

    @property
    def attachments(self) -> Mapping[str, bytes]:
        """The contents of attached files, such as a config or a tokenizer."""
        return _ReadOnDemand(self._catalogue.attachments, lambda _, blob: self._source.blob(blob))

    @property
    def notices(self) -> list[str]:
        """What lies in another program's checkpoint and is not listed here, and why."""
        return list(self._catalogue.notices)

    @cached_property
    def metadata(self) -> CheckpointMetadata:
        """The version, mesh, progress and custom metadata. No tensor is read."""
        from packaging.version import InvalidVersion, Version

        from shardfmt.format.metadata import CheckpointMetadata

        catalogue, mesh = self._catalogue, dict(self._catalogue.mesh)
        try:
            version = Version(catalogue.version or "0")
        except InvalidVersion as error:
            raise damaged(self.path, str(error)) from None
        progress = next((name for name, value in catalogue.values.items() if is_progress(value)), None)
        return CheckpointMetadata(
            version=version,
            tp=mesh.get("tp", 1),
            dp=mesh.get("dp", 1) * mesh.get("dp_replicate", 1) * mesh.get("dp_shard", 1),
            pp=mesh.get("pp", 1),
            mesh=mesh,
            metas=None if progress is None else self.values[progress],
            custom_metas=self._source.decode(InlineValue(catalogue.metadata), "metadata"),
        )

    def read(self, name: str, layout: Layout | None = None) -> torch.Tensor:
        """Read a tensor onto the CPU: whole, or the shard that `layout` describes.

        Raises:
            NotFoundError: There is no tensor of this name.
            MismatchError: The layout is for a tensor of another shape.
            DamagedError: The stored bytes are missing or altered.
            UnsupportedError: It is stored in a form that cannot be read, such as a tensor subclass.

        Example:
            >>> _ = sf.save({"w": torch.arange(4)}, "checkpoint")
            >>> second_half = sf.Mesh(tp=2).layout((4,), sf.Split("tp", 0), rank=1)
            >>> sf.open("checkpoint").read("w", second_half)
            tensor([2, 3])
        """
        tensor = self._catalogue.tensor(name)
        if isinstance(value := self._catalogue.values.get(name), UnreadableValue):
            raise UnsupportedError(f"{name} in {self.path} cannot be read: {value.reason}")
        if tensor is None:
            raise NotFoundError(f"{self.path} has no tensor {name}{suggestion(name, self.tensors)}")
        layout = layout or whole_layout(tensor.shape)
        if layout.unsharded_shape != tensor.shape:
            raise MismatchError(
                f"{name} has the shape {tensor.shape}, and the layout is for {layout.unsharded_shape}"
            )
        self._source.check_backed(tensor, layout)
        result = empty_tensor(layout.shape, tensor.dtype)
        self._source.read([Request(tensor, layout, memory_of(result))])
        return result

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self._catalogue.tensors)} tensors>"


def is_progress(value: object) -> bool:
    """Whether a value of a catalogue is a `TrainingMetadata`."""
    return isinstance(value, InlineValue) and type(value.tree) is dict and PROGRESS_TAG in value.tree


def suggestion(name: str, names: Iterable[str]) -> str:
    """The end of an error message, which offers the closest of `names` if any is close."""
    listed = list(names)
    close = [other for other in listed if other.endswith(f"/{name}")]
    if not close:
        close = difflib.get_close_matches(name, listed[:_MOST_COMPARED])
    return f"; did you mean {close[0]}?" if close else ""


def open(path: Location) -> Checkpoint:
    """Open a checkpoint of any format that shardfmt reads, with no model and no process group.

    Args:
        path: A checkpoint's folder or file, or a run folder for its latest checkpoint.

    Returns:
        The checkpoint. No tensor has been read yet.

    Raises:
        NotFoundError: There is no checkpoint at `path`.
        DamagedError: What describes the checkpoint is damaged.
        UnsupportedError: It is in a form that shardfmt cannot read.
        TooNewError: It needs a later release of shardfmt.

    Example:
        >>> torch.save({"weight": torch.ones(2)}, "plain.pt")
        >>> sf.open("plain.pt").read("model/weight")
        tensor([1., 1.])
    """
    return Checkpoint(open_source(path))
