"""Values as strict JSON, with tags for what JSON lacks. Nothing here can run code from a checkpoint.

A tag is an object with a single key that starts with `$`. torch and numpy are imported only to decode a
value that holds one of their types.
"""

from __future__ import annotations

import base64
import dataclasses
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

from shardfmt.errors import DamagedError, TooNewError, UsageError
from shardfmt.format import param_groups
from shardfmt.format import value_leaves as leaves
from shardfmt.format.dtypes import DType, dtype_named
from shardfmt.format.limits import MAX_BLOB_BYTES, MAX_INTEGER, MAX_VALUE_DEPTH
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.plain_data import NOT_PLAIN, SCALARS, behaves_differently, is_local_path, plain_form
from shardfmt.format.strict_json import Json, count, dumps, expect, field, short_repr
from shardfmt.format.training_metadata import TrainingMetadata, record_from
from shardfmt.format.value_leaves import RawTensor as RawTensor

PROGRESS_TAG = "$progress"

_TOKENS = "consumed_tokens_per_dataset_folder"
# The format has no codes for these, and torch's quantized modules keep one in their state. They become text.
_QUANTIZED_DTYPES = ("torch.qint8", "torch.quint8", "torch.qint32", "torch.quint4x2")
_SEQUENCES: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered_dict", Counter: "$counter"}
_KEYED = {tag: kind for kind, tag in (_SEQUENCES | _MAPPINGS).items() if kind is not tuple}
_KEY_TAGS = {"$tuple", "$frozenset", "$complex", *leaves.SCALARS, *leaves.PLAIN, *leaves.TORCH}
_KEY_TAGS -= {"$bytearray", "$ndarray", "$tensor"}


def encode_value(value: Any, name: str = "the value", classes: set[str] | None = None) -> Json:
    """A value as JSON. Raises `UsageError`, with its `name`, if it cannot be stored.

    `classes` receives the names of the enums, dataclasses and so on that were stored as plain data.
    """
    try:
        return _Encoder(set() if classes is None else classes).encode(value, 0)
    except (UsageError, DamagedError) as error:  # some checks are the decoder's own
        raise UsageError(f"{name} cannot be stored: {error}") from None


class _Encoder:
    """Turns a value into its JSON tree, and collects the classes that it stores as plain data."""

    def __init__(self, classes: set[str]) -> None:
        self._classes = classes

    def encode(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if abs(value) <= MAX_INTEGER else {"$int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind is str:
            return _checked_text(value)
        if depth >= MAX_VALUE_DEPTH:
            raise UsageError(f"it is nested more than {MAX_VALUE_DEPTH} deep, or contains itself")
        depth += 1
        if kind is list:
            return [self.encode(item, depth) for item in value]
        if kind is tuple:
            return {"$tuple": [self.encode(item, depth) for item in value]}
        if kind is defaultdict:  # its factory is code, and stays behind
            self._classes.add(kind.__qualname__)
            return self.encode(dict(value), depth - 1)
        if kind is dict and all(type(key) is str and key[:1] != "$" for key in value):
            return {_checked_text(key): self.encode(item, depth) for key, item in value.items()}
        if kind in _MAPPINGS:
            pairs = zip(self._keys(value, depth), value.values(), strict=True)
            return {_MAPPINGS[kind]: [[key, self.encode(item, depth)] for key, item in pairs]}
        if kind in (set, frozenset):
            return {_SEQUENCES[kind]: sorted(self._keys(value, depth), key=dumps)}
        return self._object(value, depth)

    def _keys(self, keys: Iterable[Any], depth: int) -> list[Json]:
        """The keys of a mapping or set. A reader without torch takes a device for a string, for instance."""
        trees = [_key(self.encode(key, depth)) for key in keys]
        if not set(map(type, keys)) <= SCALARS:
            try:
                decode_value({"$set": trees}, torch_types=False)
            except DamagedError:
                raise UsageError(
                    f"two of the keys {short_repr(list(keys))} are equal as plain data; give all one type"
                ) from None
        return trees

    def _object(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if kind in (bytes, bytearray):
            return {f"${kind.__name__}": _base64(value)}
        if kind is complex:
            return {"$complex": [self.encode(value.real, depth), self.encode(value.imag, depth)]}
        if kind is deque:
            maxlen = None if value.maxlen is None else count(value.maxlen, "the maxlen of a deque")
            return {"$deque": {"items": [self.encode(item, depth) for item in value], "maxlen": maxlen}}
        if is_local_path(value):
            return {"$path": _checked_text(str(value))}
        if kind is RawTensor:
            return _raw_tensor(value)
        if kind is DType:
            return {"$dtype": value.code}
        if kind is PerGroup:
            records = [
                {"value": self.encode(item, depth), "parameters": _names(names)}
                for item, names in value.groups
            ]
            return {param_groups.TAG: records}
        if kind is TrainingMetadata:
            fields = dataclasses.asdict(value)
            _checked_progress(fields)  # it may have changed since it was made
            for stage in fields["data_stages"] or ():
                stage[_TOKENS] = dict(stage.get(_TOKENS, {}))
            return {PROGRESS_TAG: self.encode(fields, depth)}
        if kind.__name__ == "dtype" and str(value) in _QUANTIZED_DTYPES:
            self._classes.add(kind.__qualname__)
            return str(value)
        for module, encode in (("torch", _encode_torch), ("numpy", _encode_numpy)):
            if module in sys.modules and (tree := encode(value, sys.modules[module])) is not None:
                return tree
        if (plain := plain_form(value)) is NOT_PLAIN:
            raise UsageError(
                f"it holds a {kind.__module__}.{kind.__qualname__}, and nothing is pickled. Convert that to "
                "plain data, or give it state_dict() and load_state_dict()"
            )
        if behaves_differently(value):
            self._classes.add(kind.__qualname__)
        return self.encode(plain, depth - 1)


def _key(tree: Json) -> Json:
    """Refuse what cannot be a key. Python takes a tensor as one, by an identity that no file keeps."""
    tag = next(iter(tree), "") if type(tree) is dict else None
    if type(tree) is list or (tag is not None and tag not in _KEY_TAGS):
        raise DamagedError(f"{short_repr(tree)} cannot be a key or a member of a set")
    if tag == "$tuple":
        for item in tree[tag]:
            _key(item)
    return tree


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise UsageError(f"the string {short_repr(text)} is not valid Unicode") from None
    return text


def mapping_items(tree: Json) -> list[tuple[Json, Json]] | None:
    """The encoded keys and items of an encoded mapping, or None if it is another kind of value."""
    if type(tree) is not dict:
        return None
    tag = next(iter(tree), "")
    if tag in _MAPPINGS.values():
        return [(key, item) for key, item in tree[tag]]
    return None if tag.startswith("$") else list(tree.items())


def _raw_tensor(tensor: RawTensor) -> Json:
    return {"$tensor": _array(tensor.dtype.code, tensor.dtype.itemsize, tensor.shape, tensor.data)}


def _checked_progress(fields: dict[str, Any]) -> TrainingMetadata:
    progress = record_from(TrainingMetadata, fields)
    stages = progress.data_stages or []
    tokens = [stage.consumed_tokens_per_dataset_folder for stage in stages]
    records = [vars(progress), *map(vars, stages), *tokens]
    if any(type(item) is bool for record in records for item in record.values()):  # to Python, an int
        raise DamagedError("the counts of training progress must be integers, not true or false")
    return progress


def _names(names: list[str]) -> list[str]:
    return [_checked_text(expect(name, str, "a parameter's name")) for name in names]


def _array(dtype: str, itemsize: int, shape: tuple[int, ...], data: bytes) -> Json:
    record = {"dtype": dtype, "shape": list(shape), "data": _base64(data)}
    leaves.array_shape(record, itemsize)
    return record


def _check_size(nbytes: int) -> None:
    """Refuse an array that no value has room for, before time and memory are spent on encoding it."""
    if nbytes * 4 // 3 > MAX_BLOB_BYTES:
        raise UsageError(
            f"it holds an array of {nbytes} bytes, and a value ends at {MAX_BLOB_BYTES} bytes of base64. Put "
            "the array directly in a dict, under a key that differs by rank if its content does"
        )


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _encode_torch(value: Any, torch: Any) -> Json:
    if isinstance(value, torch.dtype):
        return {"$dtype": dtype_named(value).code}
    if isinstance(value, torch.Size):
        return {"$size": list(leaves.TORCH["$size"](list(value)))}
    if isinstance(value, torch.device):
        return {"$device": leaves.TORCH["$device"](str(value))}
    if (
        type(value) not in (torch.Tensor, torch.nn.Parameter)
        or value.layout != torch.strided
        or value.is_meta
        or value.is_quantized
    ):
        return None
    dtype = dtype_named(value.dtype)
    _check_size(value.nbytes)
    flat = torch.empty(value.numel() * dtype.itemsize, dtype=torch.uint8, device="cpu")
    if value.numel():
        flat.view(value.dtype).view(value.shape).copy_(value.detach())
    return _raw_tensor(RawTensor(dtype, tuple(value.shape), flat.numpy().tobytes()))


def _encode_numpy(value: Any, numpy: Any) -> Json:
    if not (type(value) is numpy.ndarray or isinstance(value, numpy.generic | numpy.dtype)):
        return None
    is_dtype = isinstance(value, numpy.dtype)
    dtype = (value if is_dtype else numpy.asarray(value).dtype).newbyteorder("<")
    if not leaves.NUMPY_DTYPE.fullmatch(dtype.str):
        raise UsageError(f"it holds numpy's dtype {dtype}; only numbers, booleans and strings are stored")
    if is_dtype:
        return {"$numpy_dtype": dtype.str}
    _check_size(value.nbytes)
    record = _array(dtype.str, dtype.itemsize, value.shape, numpy.asarray(value, dtype).tobytes())
    return {"$ndarray" if type(value) is numpy.ndarray else "$numpy_scalar": record}


def decode_value(tree: Json, *, torch_types: bool = True) -> Any:
    """The Python value. Without `torch_types`, tensors, dtypes, sizes and devices come as plain records."""
    return _Decoder(torch_types).decode(tree, 0)


class _Decoder:
    """Turns a JSON tree back into a value. Without `torch_types`, it does not import torch."""

    def __init__(self, torch_types: bool) -> None:
        self._torch_types = torch_types

    def decode(self, tree: Json, depth: int) -> Any:
        kind = type(tree)
        if kind is int and abs(tree) > MAX_INTEGER:
            raise DamagedError(f"the integer {short_repr(tree)} is too large to go without a tag")
        if kind is not list and kind is not dict:
            return tree
        tags = [key for key in tree if key[:1] == "$"] if kind is dict else []
        if tags and len(tree) > 1:
            raise DamagedError(f"the tag {short_repr(tags[0])} shares its object with other keys")
        if tags and tags[0] in leaves.SCALARS:
            return leaves.SCALARS[tags[0]](tree[tags[0]])
        if depth >= MAX_VALUE_DEPTH:
            raise DamagedError(f"a value is nested more than {MAX_VALUE_DEPTH} deep")
        if tags:
            return self._tagged(tags[0], tree[tags[0]], depth + 1)
        if kind is list:
            return self._items(tree, depth + 1)
        return {key: self.decode(item, depth + 1) for key, item in tree.items()}

    def _items(self, body: Json, depth: int, length: int | None = None) -> list[Any]:
        if length not in (None, len(expect(body, list, "the body of a tag"))):
            raise DamagedError(f"{short_repr(body)} must have {length} items")
        return [self.decode(item, depth) for item in body]

    def _tagged(self, tag: str, body: Json, depth: int) -> Any:
        if tag == "$tuple":
            return tuple(self._items(body, depth))
        if tag in _KEYED:
            return self._keyed(tag, expect(body, list, tag), depth)
        if tag == "$complex":
            parts = self._items(body, depth, 2)
            if not all(type(part) is float for part in parts):
                raise DamagedError(f"the parts of a $complex must be floats, not {short_repr(body)}")
            return complex(*parts)
        if tag == "$deque":
            items, maxlen = self._items(field(body, "items", list), depth), body.get("maxlen")
            return deque(items, None if maxlen is None else count(maxlen, "'maxlen'", least=len(items)))
        if tag == param_groups.TAG:
            return PerGroup([self._group(group, depth) for group in expect(body, list, tag)])
        if tag == PROGRESS_TAG:
            return self._progress(body, depth)
        if tag in leaves.PLAIN:
            return leaves.PLAIN[tag](body)
        if tag in leaves.TORCH:
            plain = leaves.TORCH[tag](body)
            return leaves.to_torch(plain) if self._torch_types else plain
        raise TooNewError(f"holds a value with the unknown tag {short_repr(tag)}")

    def _keyed(self, tag: str, body: list[Json], depth: int) -> Any:
        kind = _KEYED[tag]
        if kind in _MAPPINGS:
            items, keys = [self._items(pair, depth, 2) for pair in body], [pair[0] for pair in body]
        else:
            items, keys = self._items(body, depth), body
        for key in keys:
            _key(key)
        try:
            result = kind(dict(items) if kind in _MAPPINGS else items)
        except (TypeError, ValueError):  # numpy answers a comparison with a tuple by an array
            raise DamagedError(f"the keys of a {tag} cannot be told apart") from None
        if len(result) < len(body):
            raise DamagedError(f"a key appears twice in a {tag}")
        return result

    def _progress(self, body: Json, depth: int) -> TrainingMetadata:
        if any(key[:1] == "$" for key in expect(body, dict, PROGRESS_TAG)):
            raise DamagedError(f"the body of a {PROGRESS_TAG} must be a record, not {short_repr(body)}")
        fields = self.decode(body, depth)
        progress = _checked_progress(fields)
        for stage in fields.get("data_stages") or ():
            if type(stage) is not dict or type(stage.get(_TOKENS, {})) is not dict:
                raise DamagedError(f"the stages of a {PROGRESS_TAG} and their counts must be plain mappings")
        return progress

    def _group(self, record: Json, depth: int) -> tuple[Any, list[str]]:
        names = _names(field(record, "parameters", list))
        if "value" not in record:
            raise DamagedError("a parameter group lacks its value")
        return self.decode(record["value"], depth), names
