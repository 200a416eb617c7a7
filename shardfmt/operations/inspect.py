"""Describes a checkpoint from its catalogue alone."""

from contextlib import suppress
from typing import Any

from shardfmt.engine.read.headers import check_size
from shardfmt.engine.read.source import Source
from shardfmt.errors import CheckpointError, DamagedError, NotFoundError
from shardfmt.format.catalogue import Blob, Catalogue, InlineValue, PerRankValue, PieceInfo, TensorInfo, Value
from shardfmt.format.layouts import encode_hint, encode_layout
from shardfmt.format.patterns import Filter, matcher
from shardfmt.format.strict_json import dumps, loads
from shardfmt.interop.detect import open_accounted
from shardfmt.operations.checkpoint import suggestion
from shardfmt.runs.scan import Scope, read_history
from shardfmt.runs.shared import exclusive_bytes
from shardfmt.storage import Location


def inspect(path: Location, tensors: Filter | None = None) -> dict[str, Any]:
    """Describe a checkpoint as `shardfmt inspect --json` does. No tensor is read.

    Args:
        path: A checkpoint of any format, or a run folder for its latest one.
        tensors: Glob patterns, or a predicate. Only those tensors are listed, each with its `placement`.

    Returns:
        Plain data: the format, mesh, tensors, values, attachments and notices. `bytes` is the size of the
        tensors. A shardfmt checkpoint also has `stored_bytes`, the size of its data files, of which
        `shared_bytes` lie in files that a run shares among its steps, and `exclusive_bytes` in files
        that no other step needs.

    Raises:
        NotFoundError: There is no checkpoint at `path`, or `tensors` matches nothing.
        DamagedError: What describes the checkpoint is damaged.

    Example:
        >>> _ = sf.save({"w": torch.ones(2, 3)}, "checkpoint")
        >>> sf.inspect("checkpoint")["tensors"]["w"]["shape"]
        [2, 3]
    """
    source = open_accounted(path)
    catalogue = source.catalogue
    listed = catalogue.tensors if tensors is None else _matching(catalogue, tensors, source.url)
    hints = {tensor.hint for tensor in listed.values() if tensor.hint}
    rules = {hint: loads(dumps(encode_hint(hint)["rules"])) for hint in hints}
    return {
        "path": source.url,
        "format": catalogue.format,
        "version": catalogue.version,
        **({"trainer": catalogue.trainer} if catalogue.trainer else {}),
        "mesh": dict(catalogue.mesh),
        "bytes": sum(tensor.nbytes for tensor in catalogue.tensors.values()),
        **_stored_bytes(source),
        "partial": catalogue.partial,
        "tensors": {
            name: _tensor(tensor, tensor.hint and rules[tensor.hint], tensors is not None)
            for name, tensor in listed.items()
        },
        "aliases": catalogue.aliases,
        "values": {name: _value(value) for name, value in catalogue.values.items()},
        "attachments": list(catalogue.attachments),
        "metadata": catalogue.metadata,
        "notices": [*catalogue.notices, *_missing_base(source)],
    }


def _stored_bytes(source: Source) -> dict[str, int]:
    """The size of the data files that the checkpoint needs: all, the shared ones, and its exclusive ones."""
    catalogue = source.catalogue
    if not catalogue.save_id:
        return {}
    stored = sum(record.size for record in catalogue.files.values())
    shared = sum(record.size for record in catalogue.files.values() if record.shared)
    exclusive = stored - shared
    if shared:
        run, folder = source.store.split()
        with suppress(CheckpointError):  # the other steps may be unreadable, and this one is still described
            history = read_history(run, Scope(validate=True))
            exclusive = exclusive_bytes(run, history).get(folder, exclusive)
    return {"stored_bytes": stored, "shared_bytes": shared, "exclusive_bytes": exclusive}


def _missing_base(source: Source) -> list[str]:
    """An incremental step that was copied out of its run by hand would otherwise look whole."""
    try:
        for path, record in source.catalogue.files.items():
            if record.shared:
                check_size(source.store_of(path), path, record)
                break  # such a copy lacks them all
    except DamagedError as error:
        return [str(error)]
    return []


def _matching(catalogue: Catalogue, wanted: Filter, url: str) -> dict[str, TensorInfo]:
    names = [*catalogue.tensors, *catalogue.aliases]
    found = {
        name: catalogue.tensors[catalogue.aliases.get(name, name)] for name in filter(matcher(wanted), names)
    }
    if not found:
        hint = "" if callable(wanted) else suggestion("".join(wanted), names)
        raise NotFoundError(f"{url} has no tensor that matches {wanted!r}{hint}")
    return found


def _tensor(tensor: TensorInfo, rules: Any, placed: bool) -> dict[str, Any]:
    record = {
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "bytes": tensor.nbytes,
        "pieces": len(tensor.pieces),
        "rules": rules or [],
    }
    if placed:
        record["placement"] = [_piece(piece) for piece in tensor.pieces]
    return record


def _piece(piece: PieceInfo) -> dict[str, Any]:
    boxes = [region.box for region in piece.layout._regions]
    record = {"rank": piece.rank, "file": piece.file, "layout": encode_layout(piece.layout), "holds": boxes}
    return dict(loads(dumps(record)))


def _value(value: Value) -> dict[str, Any]:
    if isinstance(value, InlineValue):
        return {"value": value.tree}
    if isinstance(value, PerRankValue):
        return {"per_rank": dict(value.axes)}
    if isinstance(value, Blob):
        return {"file": value.file}
    return {"unreadable": value.reason}
