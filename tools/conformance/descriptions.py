"""Between Python's values and the descriptions of spec/conformance.md."""

import dataclasses
import math
import struct
from collections import Counter, OrderedDict, deque
from pathlib import Path
from typing import Any

import numpy as np
import torch

import shardfmt as sf
from shardfmt.format.dtypes import dtype_named
from tools.conformance.corpus import Json

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TEXTS = {"int": int, "str": str, "path": type(Path()), "device": torch.device}
_KINDS = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS | _TEXTS).items()}


def describe_tensor(tensor: torch.Tensor) -> Json:
    data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return {"dtype": dtype_named(tensor.dtype).code, "shape": list(tensor.shape), "data": data.hex()}


def build_tensor(record: Json) -> torch.Tensor:
    dtype, data = dtype_named(record["dtype"]).to_torch(), bytearray.fromhex(record["data"])
    if not data:  # torch makes no tensor over an empty buffer
        return torch.empty(record["shape"], dtype=dtype)
    return torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype).view(record["shape"])


def describe(value: Any) -> Json:
    """The `[kind, body]` of a value."""
    kind = _KINDS.get(type(value))
    if kind in _SEQUENCES:
        return [kind, list(map(describe, value))]
    if kind in _MAPPINGS:
        return [kind, [[describe(key), describe(item)] for key, item in value.items()]]
    if kind in _TEXTS:
        return [kind, str(value)]
    match value:
        case np.ndarray() | np.generic():
            body = {"dtype": value.dtype.str, "shape": list(value.shape), "data": value.tobytes().hex()}
            return ["ndarray" if isinstance(value, np.ndarray) else "numpy_scalar", body]
        case None | bool():
            return ["null" if value is None else "bool", value]
        case float():
            return ["float", "nan" if math.isnan(value) else struct.pack(">d", value).hex()]
        case complex():
            return ["complex", [describe(value.real), describe(value.imag)]]
        case bytes() | bytearray():
            return [type(value).__name__, value.hex()]
        case deque():
            return ["deque", {"items": list(map(describe, value)), "maxlen": value.maxlen}]
        case torch.Tensor():
            return ["tensor", describe_tensor(value)]
        case torch.dtype():
            return ["dtype", dtype_named(value).code]
        case torch.Size():
            return ["size", list(value)]
        case np.dtype():
            return ["numpy_dtype", value.str]
        case sf.PerGroup():
            return [
                "per_group",
                [{"value": describe(item), "parameters": names} for item, names in value.groups],
            ]
        case sf.TrainingMetadata():
            return ["progress", dataclasses.asdict(value)]
    raise TypeError(f"a {type(value)} has no description")


def build(description: Json) -> Any:
    """The value that a `[kind, body]` describes."""
    kind, body = description
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(build, body))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({build(key): build(item) for key, item in body})
    return (_TEXTS | _BUILDERS)[kind](body)


def _array(body: Json) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(body["data"]), body["dtype"]).reshape(body["shape"])


def _progress(body: Json) -> sf.TrainingMetadata:
    stages = body["data_stages"] and [sf.DataStageMetadata(**stage) for stage in body["data_stages"]]
    return sf.TrainingMetadata(**body | {"data_stages": stages})


_BUILDERS = {
    "null": lambda _: None,
    "bool": bool,
    "float": lambda body: math.nan if body == "nan" else struct.unpack(">d", bytes.fromhex(body))[0],
    "complex": lambda body: complex(*map(build, body)),
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "deque": lambda body: deque(map(build, body["items"]), body["maxlen"]),
    "tensor": build_tensor,
    "dtype": lambda body: dtype_named(body).to_torch(),
    "size": torch.Size,
    "ndarray": _array,
    "numpy_scalar": lambda body: _array(body)[()],
    "numpy_dtype": np.dtype,
    "per_group": lambda body: sf.PerGroup([(build(group["value"]), group["parameters"]) for group in body]),
    "progress": _progress,
}
