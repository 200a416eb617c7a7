"""Tensors that are made of other tensors: subclasses with `__tensor_flatten__`, sparse and quantized ones.

Such a tensor is stored as its parts, each under `<name>/<part>`, and a description under `<name>/__tensor__`.
"""

import enum
from collections.abc import Mapping
from typing import Any

import torch

from shardfmt import torch_compat
from shardfmt.errors import UsageError
from shardfmt.format.plain_data import NOT_PLAIN, plain_form
from shardfmt.format.values import encode_value

DESCRIPTION = "__tensor__"
SUBCLASS, QUANTIZED, SPARSE_COO = "subclass", "quantized", "sparse_coo"

# The accessors of the compressed and the plain indices, for each compressed sparse layout.
_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
KINDS = (SUBCLASS, QUANTIZED, SPARSE_COO, *_COMPRESSED)

Description = dict[str, Any]


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def flatten_subclass(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """A subclass's inner tensors by attribute, and what else it needs to be rebuilt."""
    attributes, context = tensor.__tensor_flatten__()
    if len(attributes) > 1:
        # A state dict holds the detached tensor, which leaves out caches such as a precomputed scale.
        try:
            detached = tensor.detach()
        except (NotImplementedError, RuntimeError):
            detached = None
        if type(detached) is type(tensor):
            attributes = detached.__tensor_flatten__()[0]
    return {attribute: getattr(tensor, attribute) for attribute in attributes}, context


def wrapped_tensor(tensor: Any) -> torch.Tensor | None:
    """The one tensor that holds a subclass's elements unchanged, as for float8 training weights, or None."""
    if not hasattr(tensor, "__tensor_flatten__") or tensor.is_nested:
        return None
    parts, context = flatten_subclass(tensor)
    if len(parts) != 1 or _holds_numbers(context):  # a number may be a scale or an offset
        return None
    (inner,) = parts.values()
    return inner if (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype) else None


def _holds_numbers(context: Any) -> bool:
    if context is None or isinstance(context, bool | str | enum.Enum):
        return False
    if isinstance(context, int | float | torch.Tensor):
        return True
    plain = plain_form(context)
    if plain is NOT_PLAIN:
        return False
    return any(map(_holds_numbers, plain.values() if isinstance(plain, dict) else plain))


def take_apart(tensor: Any) -> tuple[Description, dict[str, torch.Tensor]]:
    """The description and the parts of a tensor that is not dense."""
    if torch_compat.has_own_dispatch(tensor):
        return _take_apart_subclass(tensor)
    if tensor.is_quantized:
        return _take_apart_quantized(tensor)
    kind, tensor = str(tensor.layout).removeprefix("torch."), tensor.detach()
    if kind == SPARSE_COO:
        indices, values = torch_compat.coo_parts(tensor)
        return {"kind": kind, "coalesced": tensor.is_coalesced()}, {"indices": indices, "values": values}
    if kind not in _COMPRESSED:
        raise UsageError(f"it has the layout {tensor.layout}; pass it as a dense tensor")
    return {"kind": kind}, {part: getattr(tensor, part)() for part in (*_COMPRESSED[kind], "values")}


def _take_apart_subclass(tensor: Any) -> tuple[Description, dict[str, torch.Tensor]]:
    if not hasattr(tensor, "__tensor_flatten__"):
        raise UsageError(
            f"a {type(tensor).__name__} has no plain memory, and no __tensor_flatten__ that gives its parts; "
            "pass its data as a tensor or Shard"
        )
    parts, context = flatten_subclass(tensor)
    description = {"kind": SUBCLASS, "class": class_name(type(tensor))}
    classes: set[str] = set()
    try:
        encode_value(context, classes=classes)
    except UsageError:  # then it loads only into a live tensor of its class, which has a context of its own
        return description, parts
    return {**description, "context": context, "plain_context": not classes}, parts


def _take_apart_quantized(tensor: torch.Tensor) -> tuple[Description, dict[str, torch.Tensor]]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise UsageError(f"it has the dtype {tensor.dtype}; pass it dequantized")
    axis = None
    if tensor.qscheme() is torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
        zero_point = torch.tensor(tensor.q_zero_point())
    else:
        scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        axis = tensor.q_per_channel_axis()
    parts = {"integers": tensor.int_repr(), "scale": scale, "zero_point": zero_point}
    return {"kind": QUANTIZED, "axis": axis}, parts


def put_together(description: Description, parts: Mapping[str, Any], shape: tuple[int, ...]) -> torch.Tensor:
    """A sparse or quantized tensor from its parts. Indices are checked, since torch's kernels trust them."""
    kind = description["kind"]
    if kind == QUANTIZED:
        return torch_compat.make_quantized(
            parts["integers"], parts["scale"], parts["zero_point"], description["axis"]
        )
    if kind == SPARSE_COO:
        coalesced = bool(description["coalesced"])
        return torch.sparse_coo_tensor(
            parts["indices"], parts["values"], shape, is_coalesced=coalesced, check_invariants=True
        )
    compressed, plain = (parts[part] for part in _COMPRESSED[kind])
    return torch.sparse_compressed_tensor(
        compressed, plain, parts["values"], shape, layout=getattr(torch, kind), check_invariants=True
    )


def allowed_subclass(name: str) -> type[torch.Tensor] | None:
    """The tensor subclass with this name, if `torch.load(weights_only=True)` would rebuild it too."""
    for entry in torch.serialization.get_safe_globals():
        kind = entry[0] if isinstance(entry, tuple) else entry
        is_subclass = isinstance(kind, type) and issubclass(kind, torch.Tensor)
        if is_subclass and class_name(kind) == name and hasattr(kind, "__tensor_unflatten__"):  # type: ignore[arg-type]
            return kind  # type: ignore[return-value]
    return None


def parts_by_rows(tensor: Any) -> list[str] | None:
    """The parts of a subclass that are cut in proportion when its rows are. The others stay whole.

    It asks the subclass itself, by slicing it. None if that fails, or cuts its parts in another way.
    """
    rows = tensor.shape[0] if tensor.ndim else 0
    if rows < 2 or not hasattr(tensor, "__tensor_flatten__"):
        return None
    half = rows // 2
    parts, context = flatten_subclass(tensor)
    try:
        with torch.no_grad():
            sliced_parts, sliced_context = flatten_subclass(tensor[:half])
        if sliced_parts.keys() != parts.keys() or not _same_but_dtypes(sliced_context, context):
            return None
    except Exception:  # subclasses refuse an operation with errors of any class
        return None
    by_rows = []
    for attribute, part in parts.items():
        sliced = sliced_parts[attribute]
        if type(part) is not torch.Tensor:
            return None
        if sliced.shape != part.shape:
            if sliced.shape[1:] != part.shape[1:] or len(sliced) * rows != len(part) * half:
                return None
            by_rows.append(attribute)
    return by_rows or None


def _same_but_dtypes(first: Any, second: Any) -> bool:
    """Whether two contexts are equal. Some subclasses forget their dtype when they are sliced."""
    if type(first) in (list, tuple) and type(second) is type(first) and len(first) == len(second):
        return all(map(_same_but_dtypes, first, second))
    return isinstance(first, torch.dtype) or bool(first == second)


def copy_composite(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source)`, also where a sparse tensor has another number of entries by now."""
    with torch.no_grad():
        if target.layout is not torch.strided and not target.is_sparse:
            target.resize_as_sparse_(source)
        target.copy_(source)
