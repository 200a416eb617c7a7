"""Models that transformers has quantized with bitsandbytes, as for QLoRA.

Their state dicts have the scales of each quantized weight as entries of their own, which their
`load_state_dict` rejects. Such a weight is never trained, and fits only its own scales, so a resume takes
both from the base model.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import shardfmt as sf

_SCALE = re.compile(
    r"(?P<layer>.+)\.(weight\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)|SCB|weight_format)"
)


def load(state: Mapping[str, Any], path: str, **options: Any) -> sf.LoadReport:
    """`shardfmt.load`, which leaves the quantized weights of the state's models as they are."""
    quantized = {key: item for key, item in state.items() if _quantized_parts(item)}
    if not quantized:
        return sf.load(state, path, **options)

    checkpoint = sf.open(path)
    left_out = set()
    for name in [*checkpoint.tensors, *checkpoint.values]:
        if name.partition("/")[0] in quantized and (scale := _SCALE.fullmatch(name)):
            left_out.update([name, f"{scale['layer']}.weight"])
    with scales_hidden(quantized.values()):
        return sf.load(state, path, exclude=left_out.__contains__, **options)


@contextmanager
def scales_hidden(models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Leave the scales out of the state dicts of those models that are quantized."""
    with ExitStack() as hooks:
        for model in models:
            for part in _quantized_parts(model):
                hooks.enter_context(part.register_state_dict_post_hook(_drop_scales))
        yield


def _quantized_parts(item: object) -> list[torch.nn.Module]:
    """The quantized models in `item`, without the wrappers that pass their attributes on."""
    if not isinstance(item, torch.nn.Module):
        return []
    return [part for part in item.modules() if vars(part).get("quantization_method") == "bitsandbytes"]


def _drop_scales(module: torch.nn.Module, state_dict: dict[str, Any], *_: Any) -> None:
    for key in list(filter(_SCALE.fullmatch, state_dict)):
        del state_dict[key]
