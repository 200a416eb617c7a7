"""The weights of one tensor-parallel rank, from the model files, the layer files and the expert files."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any

from shardfmt.errors import UnsupportedError
from shardfmt.format.catalogue import Placement, TensorInfo
from shardfmt.format.dtypes import BY_NAME, DType
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.interop.deepspeed.files import read_files
from shardfmt.interop.deepspeed.model_file import ModelFile
from shardfmt.interop.deepspeed.partitions import cut_each_parameter, joined_tensor
from shardfmt.interop.deepspeed.tag import Tag
from shardfmt.interop.reassembly.samples import can_round, take_sample
from shardfmt.interop.reassembly.saved import as_dict, as_tensor, dotted
from shardfmt.interop.reassembly.state import NamedState
from shardfmt.interop.torch_save.read import FileTensor
from shardfmt.layout import Shape

EXPERT = re.compile(r"(.*\.deepspeed_moe\.experts\.deepspeed_experts\.)([0-9]{1,7})(\..*)")


@dataclass
class RankState(NamedState):
    """What one tensor-parallel rank holds, over all stages and data-parallel ranks."""

    placeholders: dict[str, DType] = field(default_factory=dict)
    """ZeRO-3's parameters that have no weight yet, with the dtype that the module gives each."""
    others: dict[str, Any] = field(default_factory=dict)
    """What the module's state dict has besides plain tensors."""
    order: list[str] = field(default_factory=list)
    """The names in the module's own order, as far as a file records that."""


def read_weights(tag: Tag, tp_rank: int) -> RankState:
    """All weights that are stored as such. Those that ZeRO-3 trains stay placeholders."""
    rank = RankState()
    for mp_rank in tag.stages(tp_rank):
        model = tag.models[0, mp_rank]
        _add_module(tag, rank, model)
        if tag.files.weights_partitioned:
            _add_frozen(tag, rank, mp_rank)
        _add_experts(tag, rank, mp_rank)
    _add_layers(tag, rank, tp_rank)
    return rank


def rounded_weight(tag: Tag, master: TensorInfo, dtype: DType | None) -> TensorInfo:
    """The weight that is not stored, as its master rounded to `dtype`, or else to the config's dtype."""
    dtype = dtype or _configured_dtype(tag)
    if dtype == master.dtype:
        return master
    if not can_round(master.dtype, dtype):
        raise UnsupportedError(
            f"{tag.url} has {master.name} only as a {master.dtype} master of a {dtype} weight, and that "
            "conversion is not known; load it in DeepSpeed, and save the whole model from there"
        )
    pieces = [piece._replace(stored_dtype=master.dtype) for piece in master.pieces]
    return master._replace(dtype=dtype, placement=Placement(pieces))


def _configured_dtype(tag: Tag) -> DType:
    for key, dtype in (("bf16", "bfloat16"), ("bfloat16", "bfloat16"), ("fp16", "float16")):
        section = tag.first.config.get(key)
        if isinstance(section, dict) and section.get("enabled") is True:
            return BY_NAME[dtype]
    return BY_NAME["float32"]


def _add_module(tag: Tag, rank: RankState, model: ModelFile) -> None:
    buffers = set(model.buffers)
    owners: dict[FileTensor, str] = {}
    for name, item in model.module.items():
        rank.order.append(name)
        if not isinstance(item, FileTensor):
            rank.others[name] = item
        elif tag.files.weights_partitioned and name not in buffers and item.shape in ((0,), (1,)):
            rank.placeholders[name] = item.dtype  # early releases left one element in a placeholder
        elif all(item.shape) and owners.setdefault(item, name) != name:
            rank.aliases[name] = owners[item]
        else:
            _add_weight(tag, rank, name, item)
    # Only the file of global rank 0 lists the ties.
    for alias, name in tag.first.shared.items():
        tied, weight = rank.weights.get(alias), rank.weights.get(name)
        if tied and weight and tied.shape == weight.shape and all(tied.shape):
            if take_sample(tag.source, tied) == take_sample(tag.source, weight):
                del rank.weights[alias]
                rank.aliases[alias] = name
        elif alias in rank.placeholders and name in rank.placeholders:
            del rank.placeholders[alias]
            rank.aliases[alias] = name


def _add_weight(tag: Tag, rank: RankState, name: str, item: FileTensor) -> None:
    tensor = as_tensor(item, name)
    earlier = rank.weights.setdefault(name, tensor)
    if earlier is not tensor and take_sample(tag.source, earlier) != take_sample(tag.source, tensor):
        raise UnsupportedError(
            f"several files of {tag.url} have a {name} of their own, the last of them {item.file}. Its "
            "trainer numbers layers within each stage, and only that trainer can join them"
        )


def _add_frozen(tag: Tag, rank: RankState, mp_rank: int) -> None:
    """ZeRO-3 keeps each rank's fragment of a frozen parameter in that rank's model file."""
    models = [tag.models[dp_rank, mp_rank] for dp_rank in range(tag.dp)]
    for name, shape in models[0].frozen_shapes.items():
        fragments, size = cut_each_parameter({name: shape}, tag.dp)
        flats = [_fragment(model, name, shape, size) for model in models]
        if len({flat.dtype for flat in flats}) > 1:
            raise damaged(models[0].url, f"the ranks have the frozen {name} in different dtypes")
        rank.weights[name] = joined_tensor(name, shape, fragments[name], flats)
        rank.placeholders.pop(name, None)


def _fragment(model: ModelFile, name: str, shape: Shape, size: int) -> FileTensor:
    fragment = model.frozen_fragments.get(name)
    if not isinstance(fragment, FileTensor) or fragment.strides or math.prod(fragment.shape) != size:
        raise damaged(model.url, f"it lacks its {size} elements of the frozen {name}, whose shape is {shape}")
    if fragment.dtype.name == "int8" and model.zero_option("zero_quantized_nontrainable_weights"):
        raise UnsupportedError(
            f"{model.url} has the frozen {name} as int8 codes without their scales, so its values are lost; "
            "save again with a newer DeepSpeed, or with exclude_frozen_parameters=True"
        )
    return fragment


def _add_experts(tag: Tag, rank: RankState, mp_rank: int) -> None:
    counts = tag.models[0, mp_rank].expert_counts
    paths = {
        (layer, expert): path for (layer, expert, mp), path in tag.files.experts.items() if mp == mp_rank
    }
    if not any(path.startswith("layer_") for path in paths.values()) and paths:
        counts = (max(counts, default=0),)  # old releases kept an expert's layers in one file
    for layer, experts in enumerate(counts):
        absent = next((expert for expert in range(experts) if (layer, expert) not in paths), None)
        if absent is not None:
            raise tag.files.incomplete(
                [f"layer_{layer}_expert_{absent}_mp_rank_{mp_rank:02}_model_states.pt"]
            )
    saved = read_files(tag.source, paths.values())
    for (layer, expert), path in paths.items():
        items = _state_dict(tag, path, saved[path])
        numbers = {int(match[2]) for name in items if (match := EXPERT.fullmatch(name))}
        if layer >= len(counts) or expert >= counts[layer] or numbers - {expert}:
            raise damaged(tag.source.store.url(path), "it is another expert's, or from another save")
        _add_items(tag, rank, items)


def _add_layers(tag: Tag, rank: RankState, tp_rank: int) -> None:
    """A layer's file is its bare state dict. The engine names its parameters `<layer>.<name>`."""
    paths = {}
    for layer in dict.fromkeys(layer for layer, _ in tag.files.layers):
        if (layer, tp_rank) not in tag.files.layers:
            raise tag.files.incomplete([f"layer_{layer:02}-model_{tp_rank:02}-model_states.pt"])
        paths[layer] = tag.files.layers[layer, tp_rank]
    saved = read_files(tag.source, paths.values())
    for layer, path in paths.items():
        _add_items(tag, rank, _state_dict(tag, path, saved[path], f"{layer}."))


def _state_dict(tag: Tag, path: str, saved: object, prefix: str = "") -> dict[str, Any]:
    with reading_file(tag.source.store.url(path)):
        return dotted(as_dict(saved, "what it holds"), prefix)


def _add_items(tag: Tag, rank: RankState, items: dict[str, Any]) -> None:
    for name, item in items.items():
        rank.order.append(name)
        if isinstance(item, FileTensor):
            _add_weight(tag, rank, name, item)
        else:
            rank.others[name] = item
