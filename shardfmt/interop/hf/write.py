"""Lays a model out as the files of a Hugging Face folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardfmt.engine.offline.folder import OutputFile, small_file
from shardfmt.format.strict_json import Json
from shardfmt.interop.hf.files import DIFFUSERS_LORA_STEM, PEFT_STEM
from shardfmt.interop.streamed import FRAMEWORK, StreamedTensor, safetensors_file

# Upper bounds on a header: its length, metadata and padding; and an entry but for its key and shape.
_HEADER_BYTES = 104
_ENTRY_BYTES = 96

_Tensors = dict[str, StreamedTensor]


@dataclass
class HfModel:
    """All that goes into the folder of one model."""

    stem: str
    """The name of the file of weights, without its ending."""
    tensors: _Tensors
    companions: dict[str, OutputFile]
    notices: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    """For the header of each file of weights."""

    def files(self, max_file_bytes: int) -> list[OutputFile]:
        """The last of them is the one by which the consumer finds the weights."""
        return [*self.companions.values(), *self._weight_files(max_file_bytes)]

    def _weight_files(self, max_file_bytes: int) -> list[OutputFile]:
        metadata = {**self.metadata, **FRAMEWORK}
        shards = _fill_shards(self.tensors, max_file_bytes - len(json.dumps(self.metadata)))
        if len(shards) == 1 or self.stem in (PEFT_STEM, DIFFUSERS_LORA_STEM):  # no index is read for those
            return [safetensors_file(f"{self.stem}.safetensors", self.tensors, metadata)]
        files = []
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = f"{self.stem}-{number:05}-of-{len(shards):05}.safetensors"
            files.append(safetensors_file(name, shard, metadata))
            weight_map |= dict.fromkeys(shard, name)
        total_size = sum(tensor.nbytes for tensor in self.tensors.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        return [*files, json_file(f"{self.stem}.safetensors.index.json", index)]


def json_file(path: str, record: Json) -> OutputFile:
    return small_file(path, json.dumps(record, indent=2, sort_keys=True).encode() + b"\n")


def _fill_shards(tensors: Mapping[str, StreamedTensor], max_file_bytes: int) -> list[_Tensors]:
    """Fill files in order. A tensor that is larger than the cap gets a file to itself."""
    shards: list[_Tensors] = []
    used = 0
    for key, tensor in tensors.items():
        size = tensor.nbytes + len(json.dumps([key, tensor.shape])) + _ENTRY_BYTES
        if not shards or used + size > max_file_bytes:
            shards.append({})
            used = _HEADER_BYTES
        shards[-1][key] = tensor
        used += size
    return shards
