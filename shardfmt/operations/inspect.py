"""Describes a checkpoint from its catalogue alone."""

from typing import Any

from shardfmt.errors import NotFoundError
from shardfmt.format.catalogue import Blob, InlineValue, PerRankValue, Piece, TensorInfo, Value
from shardfmt.format.layouts import encode_hint, encode_layout
from shardfmt.format.patterns import Filter, matcher
from shardfmt.format.strict_json import dumps, loads
from shardfmt.interop.detect import open_source
from shardfmt.operations.checkpoint import suggestion
from shardfmt.storage import Location


def inspect(path: Location, tensors: Filter | None = None) -> dict[str, Any]:
    """What `shardfmt inspect --json` prints. No tensor is read.

    With `tensors` (glob patterns, or a predicate), only those are listed, each with its `placement`.
    """
    source = open_source(path)
    catalogue = source.catalogue
    listed = catalogue.tensors
    if tensors is not None:
        names = [*catalogue.tensors, *catalogue.aliases]
        listed = {
            name: catalogue.tensors[catalogue.aliases.get(name, name)]
            for name in filter(matcher(tensors), names)
        }
        if not listed:
            hint = suggestion(
                tensors if isinstance(tensors, str) else "".join(() if callable(tensors) else tensors), names
            )
            raise NotFoundError(f"{source.url} has no tensor that matches {tensors!r}{hint}")
    rules = {
        hint: loads(dumps(encode_hint(hint)["rules"])) for hint in {t.hint for t in listed.values()} if hint
    }
    return {
        "path": source.url,
        "format": catalogue.format,
        "version": catalogue.version,
        "mesh": dict(catalogue.mesh),
        "bytes": sum(tensor.nbytes for tensor in catalogue.tensors.values()),
        "partial": catalogue.partial,
        "tensors": {
            name: _tensor(tensor, tensor.hint and rules[tensor.hint], tensors is not None)
            for name, tensor in listed.items()
        },
        "aliases": catalogue.aliases,
        "values": {name: _value(value) for name, value in catalogue.values.items()},
        "attachments": list(catalogue.attachments),
        "metadata": catalogue.metadata,
        "notices": catalogue.notices,
    }


def _tensor(tensor: TensorInfo, rules: Any, placed: bool) -> dict[str, Any]:
    record = {
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "bytes": tensor.nbytes,
        "pieces": len(tensor.pieces),
        "rules": rules or [],
    }
    return {**record, "placement": [_piece(piece) for piece in tensor.pieces]} if placed else record


def _piece(piece: Piece) -> dict[str, Any]:
    held = [region.box for region in piece.layout._regions]
    record = {"rank": piece.rank, "file": piece.file, "layout": encode_layout(piece.layout), "holds": held}
    return dict(loads(dumps(record)))


def _value(value: Value) -> dict[str, Any]:
    if isinstance(value, InlineValue):
        return {"value": value.tree}
    if isinstance(value, PerRankValue):
        return {"per_rank": dict(value.axes)}
    return {"file": value.file} if isinstance(value, Blob) else {"unreadable": value.reason}
