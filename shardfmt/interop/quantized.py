"""Finds the tensors that make up quantized weights.

Such a weight is codes times scales, so its parts can be neither averaged nor cast as plain numbers are.
The dtype shows which tensors may be codes. Names only widen what is left alone, and never change a value.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from shardfmt.format.catalogue import TensorInfo
from shardfmt.interop.streamed import StreamedTensor

_Tensor = TensorInfo | StreamedTensor

# As bitsandbytes, GPTQ, AWQ, compressed-tensors, torchao and the FP8 and MXFP4 models name them.
_SCALE = re.compile(r"scale|zero|absmax|quant|g_idx|SCB")
_OWN_PARTS = re.compile(r"\.(weight|qweight)(\..*)?$")  # bitsandbytes has `weight.absmax`


def quantized_keys(tensors: Mapping[str, _Tensor], config_says_so: bool = False) -> set[str]:
    """The keys of a model's codes, and of the scales and zero points that go with them.

    An 8-bit float is a plain number, unless it has a scale beside it or the model's config says otherwise.
    """
    modules: defaultdict[str, list[str]] = defaultdict(list)
    for key in tensors:
        modules[_module_of(key)].append(key)
    quantized: set[str] = set()
    for module, keys in modules.items():
        scales = [key for key in keys if _SCALE.search(key.removeprefix(module))]
        codes = [key for key in keys if key not in scales and _may_be_codes(tensors[key])]
        if codes and (scales or config_says_so):
            quantized.update(codes, scales)
        quantized.update(key for key in keys if _is_integer_matrix(tensors[key]))
    return quantized


def _module_of(key: str) -> str:
    if found := _OWN_PARTS.search(key):
        return key[: found.start()]
    return key.rpartition(".")[0]


def _may_be_codes(tensor: _Tensor) -> bool:
    is_narrow = tensor.dtype.bits == 8 and tensor.dtype.code != "BOOL" and bool(tensor.shape)
    return is_narrow or (_is_integer_matrix(tensor) and tensor.dtype.code not in ("BOOL", "I64"))


def _is_integer_matrix(tensor: _Tensor) -> bool:
    # An element of F8_E8M0 is an exponent alone, which is an integer too.
    is_integer = tensor.dtype.code == "F8_E8M0" or not (tensor.dtype.floating or tensor.dtype.code == "C64")
    return is_integer and len(tensor.shape) > 1
