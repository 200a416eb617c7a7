"""Tensors whose bytes come later, and plain safetensors files that are streamed from them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from shardfmt.engine.offline.folder import OutputFile
from shardfmt.format.dtypes import DType
from shardfmt.format.safetensors import encode_header
from shardfmt.layout import Shape
from shardfmt.storage import Buffer

FRAMEWORK = {"format": "pt"}  # transformers refuses a file without this metadata


@dataclass(frozen=True, eq=False)
class StreamedTensor:
    """A tensor to be written. In a `torch.save` file, one that appears twice is stored once."""

    dtype: DType
    shape: Shape
    chunks: Iterable[Buffer] | Callable[[], Iterable[Buffer]]
    """Its row-major bytes, which are not asked for until its turn comes."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def data(self) -> Iterable[Buffer]:
        """Its bytes, in chunks that are each valid until the next."""
        return self.chunks() if callable(self.chunks) else self.chunks


def arrange(
    tensors: Mapping[str, StreamedTensor], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, StreamedTensor]]:
    """The header of a safetensors file, and its tensors in the order of their data.

    The widest dtypes come first, so that every element is aligned.
    """
    ordered = dict(sorted(tensors.items(), key=lambda item: item[1].dtype.bits, reverse=True))
    entries = [(key, tensor.dtype, tensor.shape) for key, tensor in ordered.items()]
    return encode_header(entries, metadata), ordered


def safetensors_file(
    path: str, tensors: Mapping[str, StreamedTensor], metadata: Mapping[str, str] = FRAMEWORK
) -> OutputFile:
    """A safetensors file that holds `tensors` under their keys."""
    header, ordered = arrange(tensors, metadata)

    def chunks() -> Iterator[Buffer]:
        yield header
        for tensor in ordered.values():
            yield from tensor.data()

    return OutputFile(path, len(header) + sum(tensor.nbytes for tensor in ordered.values()), chunks)
