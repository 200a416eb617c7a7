"""A checkpoint opened for reading, with no model and no process group."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from shardfmt.engine.source import Request, Source
from shardfmt.engine.tensors import empty_tensor, memory_of
from shardfmt.errors import MismatchError, NotFoundError
from shardfmt.format.catalogue import InlineValue, TensorInfo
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


class _ReadOnDemand(Mapping[str, V]):
    def __init__(self, stored: Mapping[str, Any], read: Callable[[str], V]) -> None:
        self._stored, self._read = stored, read

    def __getitem__(self, name: str) -> V:
        return self._read(name)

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
    """A stored part of a tensor."""

    layout: Layout
    file: str
    """Its path within the checkpoint."""
    rank: int | None
    """The rank that wrote it, where that is known."""


class StoredTensor:
    """What a checkpoint tells of a tensor without reading it."""

    def __init__(self, info: TensorInfo) -> None:
        self._info = info

    @property
    def shape(self) -> tuple[int, ...]:
        return self._info.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._info.dtype.to_torch()

    @property
    def nbytes(self) -> int:
        return self._info.nbytes

    @property
    def pieces(self) -> list[Piece]:
        return [Piece(piece.layout, piece.file, piece.rank) for piece in self._info.pieces]

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules that divided it, if the checkpoint knows them."""
        return self._info.hint.rules if self._info.hint else ()

    def __repr__(self) -> str:
        return f"<StoredTensor {self._info.dtype} {self.shape} in {len(self._info.pieces)} pieces>"


class Checkpoint:
    """What `open` returns. It holds no file open, and reads only what is asked for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._catalogue = source.catalogue

    @property
    def path(self) -> str:
        return self._source.url

    @property
    def format(self) -> str:
        """`shardfmt`, `nanotron`, `dcp`, `hf`, `safetensors` or `torch`."""
        return self._catalogue.format

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """The shape, dtype and pieces of each tensor. A tied tensor is here under each of its names."""
        stored = {name: StoredTensor(info) for name, info in self._catalogue.tensors.items()}
        return {**stored, **{alias: stored[target] for alias, target in self._catalogue.aliases.items()}}

    @property
    def aliases(self) -> Mapping[str, str]:
        """For each further name of a tied tensor, the name under which it is stored."""
        return dict(self._catalogue.aliases)

    @property
    def values(self) -> Mapping[str, Any]:
        """All that is not a tensor. A per-rank value is a dict from mesh coordinates to values."""
        values = self._catalogue.values
        return _ReadOnDemand(values, lambda name: self._source.decode(values[name], name))

    @property
    def attachments(self) -> Mapping[str, bytes]:
        """The contents of attached files, such as a config or a tokenizer."""
        attachments = self._catalogue.attachments
        return _ReadOnDemand(attachments, lambda name: self._source.blob(attachments[name]))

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
        """A tensor on the CPU: whole, or the shard that `layout` describes."""
        tensor = self._catalogue.tensor(name)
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
    return isinstance(value, InlineValue) and type(value.tree) is dict and PROGRESS_TAG in value.tree


def suggestion(name: str, names: Iterable[str]) -> str:
    listed = list(names)
    close = [other for other in listed if other.endswith(f"/{name}")] or difflib.get_close_matches(
        name, listed[:5000]
    )
    return f"; did you mean {close[0]}?" if close else ""


def open(path: Location) -> Checkpoint:
    """Open a checkpoint of any format that shardfmt reads. A run folder opens as its latest checkpoint."""
    return Checkpoint(open_source(path))
