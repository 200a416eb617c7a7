"""Recognises a file of a DeepSpeed checkpoint that was opened alone, as a plain file of `torch.save`."""

from __future__ import annotations

from shardfmt.engine.read.source import Source
from shardfmt.format.catalogue import Catalogue, InlineValue
from shardfmt.format.strict_json import Json
from shardfmt.interop.deepspeed.files import is_deepspeed_name

_ADVICE = "name the checkpoint's folder, which needs the files of all ranks"


def why_a_shard(source: Source, name: str) -> str | None:
    """Why the file is only part of a DeepSpeed checkpoint, or None if it is whole or not DeepSpeed's.

    The model file of ZeRO 0 to 2 has all weights, unless the model is split, and so is a whole.
    """
    catalogue = source.catalogue
    keys = {key.partition("/")[0] for key in catalogue.names()} if "ds_version" in catalogue.values else set()
    if not keys & {"module", "optimizer_state_dict"} and not is_deepspeed_name(name):
        return None
    shapes = [tensor.shape for key, tensor in catalogue.tensors.items() if key.startswith("module/")]
    if name.startswith("zero_pp_rank_") or _stage(catalogue) == 3 or shapes.count((0,)) > len(shapes) // 2:
        return f"it is one rank's file of a DeepSpeed ZeRO checkpoint, with one partition at most; {_ADVICE}"
    if (
        not shapes
        or _stated(catalogue, "mp_world_size") not in (None, 1)
        or _stated(catalogue, "num_experts")
    ):
        return f"it is one of several files over which DeepSpeed has divided a checkpoint; {_ADVICE}"
    return None


def _stated(catalogue: Catalogue, name: str) -> Json:
    value = catalogue.values.get(name)
    return value.tree if isinstance(value, InlineValue) else None


def _stage(catalogue: Catalogue) -> Json:
    """The ZeRO stage in the config, unless that was given as the path of a file."""
    config = _stated(catalogue, "ds_config")
    options = config.get("zero_optimization") if isinstance(config, dict) else None
    return options.get("stage") if isinstance(options, dict) else None
