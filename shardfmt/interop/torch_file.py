"""Files of `torch.save`."""

from shardfmt.interop.pickles import Refused
from shardfmt.interop.torch_file_reader import StoredTensor, read_torch_file
from shardfmt.interop.torch_file_writer import StreamedTensor, torch_file_chunks

__all__ = ["Refused", "StoredTensor", "StreamedTensor", "read_torch_file", "torch_file_chunks"]
