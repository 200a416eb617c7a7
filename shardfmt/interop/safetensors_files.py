"""Plain safetensors files, whose entries are whole tensors."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardfmt.engine.files import read_safetensors_header
from shardfmt.engine.source import Source
from shardfmt.format.catalogue import Catalogue, Piece, Placement, TensorInfo
from shardfmt.format.dtypes import DType
from shardfmt.format.names import check_name, join_name
from shardfmt.format.safetensors import Span, encode_header
from shardfmt.format.strict_json import blame, damaged
from shardfmt.layout import Shape
from shardfmt.layout.layout import whole_layout
from shardfmt.storage import Buffer, Store

SAFETENSORS = "safetensors"
MODEL = "model"
INDEX_KEY = "shardfmt.json"  # under which a single file of ours keeps its original names and values

_FRAMEWORK = {"format": "pt"}  # transformers refuses a file without it
_POINTER_BYTES = 1024  # Git LFS allows no more


class WholeTensor(NamedTuple):
    """An entry to write."""

    key: str
    dtype: DType
    shape: Shape
    chunks: Callable[[], Iterable[Buffer]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_safetensors(store: Store, file: str, size: int) -> Source:
    catalogue = Catalogue(SAFETENSORS, "")
    spans, metadata = read_safetensors_header(store, file, size)
    if INDEX_KEY in metadata:
        from shardfmt.interop.single_file_index import open_indexed_safetensors

        if source := open_indexed_safetensors(store, file, metadata[INDEX_KEY], spans):
            return source
        catalogue.notices.append("its entries changed after it was exported, so they count as plain weights")
    with blame(store.url(file)):
        add_entries(catalogue, file, spans, metadata)
    return Source(store, catalogue)


def refuse_pointer(store: Store, file: str, size: int) -> None:
    """A model that was cloned without Git LFS has short texts in place of its weights."""
    if size < _POINTER_BYTES and store.read(file, _POINTER_BYTES).startswith(b"version https://git-lfs"):
        raise damaged(store.url(file), "it is a Git LFS pointer, which `git lfs pull` replaces with the data")


def add_entries(
    catalogue: Catalogue, file: str, spans: Mapping[str, Span], metadata: Mapping[str, str]
) -> None:
    for key, (dtype, shape, start, _) in spans.items():
        name = weight_name(key)
        piece = Piece(whole_layout(shape), file, offset=start)
        catalogue.tensors[name] = TensorInfo(name, dtype, shape, Placement([piece]))
    # The library's `save_model` notes each tied parameter that it drops, with the name that it keeps.
    for key, kept in metadata.items():
        if "." in key and key not in spans and kept in spans:
            catalogue.aliases[weight_name(key)] = weight_name(kept)


def weight_name(key: str) -> str:
    return check_name(join_name(MODEL, key))


def arrange(tensors: Sequence[WholeTensor], metadata: Mapping[str, str]) -> tuple[bytes, list[WholeTensor]]:
    """A file's header, and its entries in an order in which each element is aligned."""
    aligned = sorted(tensors, key=lambda tensor: -tensor.dtype.bits)
    return encode_header([tensor[:3] for tensor in aligned], {**_FRAMEWORK, **metadata}), aligned


def safetensors_chunks(tensors: Sequence[WholeTensor]) -> tuple[int, Callable[[], Iterator[Buffer]]]:
    """The size of a file that holds `tensors`, and what gives its bytes."""
    header, aligned = arrange(tensors, {})

    def chunks() -> Iterator[Buffer]:
        yield header
        for tensor in aligned:
            yield from tensor.chunks()

    return len(header) + sum(tensor.nbytes for tensor in aligned), chunks
