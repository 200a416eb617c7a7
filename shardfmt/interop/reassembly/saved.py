"""Checks and converts the objects that come out of a trainer's `torch.save` files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, UsageError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.strict_json import dumps
from shardfmt.format.values import encode_value
from shardfmt.interop.reassembly.samples import read_elements
from shardfmt.interop.torch_save.allow_list import Record
from shardfmt.interop.torch_save.flatten import tensor_info
from shardfmt.interop.torch_save.read import FileTensor
from shardfmt.layout import Shape
from shardfmt.layout.layout import as_shape, whole_layout
from shardfmt.torch_compat import EXTRA_STATE

_NUMBER_CODES = {"float32": "f", "float64": "d", "int32": "i", "int64": "q"}


def as_dict(node: object, what: str) -> dict[Any, Any]:
    if not isinstance(node, dict):
        raise DamagedError(f"{what} must be a dict, not a {type(node).__name__}")
    return dict(node)


def as_named(node: object, what: str) -> dict[str, Any]:
    """A dict whose keys are all text."""
    items = as_dict(node, what)
    if not all(type(key) is str for key in items):
        raise DamagedError(f"the keys of {what} must be names")
    return items


def as_list(node: object, what: str) -> list[Any]:
    if not isinstance(node, list | tuple):
        raise DamagedError(f"{what} must be a list, not a {type(node).__name__}")
    return list(node)


def as_sizes(node: object, what: str) -> Shape:
    sizes = as_list(node, what)
    if not all(type(size) is int for size in sizes):
        raise DamagedError(f"{what} must be a list of integers")
    return as_shape(sizes)


def as_tensor(node: object, what: str) -> TensorInfo:
    """A tensor of a file, as a catalogue describes it."""
    if not isinstance(node, FileTensor):
        raise DamagedError(f"{what} must be a plain tensor, not a {type(node).__name__}")
    return tensor_info(what, node)


def dotted(state_dict: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """A state dict with its nested dicts dissolved into dotted names."""
    flat = {}
    for key, item in state_dict.items():
        if isinstance(item, dict) and not str(key).endswith(EXTRA_STATE):
            flat.update(dotted(item, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = item
    return flat


def plain(node: Any) -> Any:
    """`node` with each object of an allowed class replaced by its attributes, and each enum by its value."""
    if isinstance(node, Record):
        if node.state is None and len(node.args) == 1:
            return plain(node.args[0])
        return plain(node.state)
    if type(node) is dict:
        return {key: plain(item) for key, item in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map(plain, node))
    return node


def as_number(source: Source, node: Any) -> Any:
    """The number in a tensor without dimensions, such as a step count. Anything else comes back as it is."""
    if not isinstance(node, FileTensor) or node.shape or node.dtype.name not in _NUMBER_CODES:
        return node
    tensor = as_tensor(node, "a number")
    data = read_elements(source, tensor, whole_layout(()), 0, 1)
    view: Any = memoryview(data)
    return view.cast(_NUMBER_CODES[node.dtype.name])[0]


def step_count(source: Source, node: Any) -> Any:
    """An optimizer's step count as an integer. torch's own optimizers keep it in a float tensor."""
    number = as_number(source, node)
    if type(number) is float and number.is_integer():
        return int(number)
    return number


def encoded(value: Any) -> bytes | None:
    """Bytes that are equal for equal values, or None if the value holds something that cannot be stored."""
    try:
        return dumps(encode_value(value), sort_keys=True)
    except UsageError:
        return None
