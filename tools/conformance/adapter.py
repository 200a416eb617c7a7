"""shardfmt, speaking the protocol of spec/conformance.md through its public functions."""

import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any

import shardfmt as sf
from shardfmt.format.catalogue import PerRankValue
from shardfmt.format.dtypes import dtype_named
from shardfmt.format.names import split_name
from shardfmt.interop.detect import open_source
from tools.conformance import run_adapter
from tools.conformance.corpus import Json
from tools.conformance.descriptions import build, build_tensor, describe, describe_tensor

_OUTCOMES = {
    sf.DamagedError: "damaged",
    sf.TooNewError: "too_new",
    sf.MismatchError: "incomplete",
    sf.NotFoundError: "not_found",
    sf.StorageError: "unreachable",
    sf.ExistsError: "refused",
}


def roles() -> list[str]:
    of_runs = ["run-reader", "run-pruner", "run-writer", "run-nodes"]
    return ["reader", "resharder", "writer", "tensor-reader", *of_runs]


def read(path: str) -> Json:
    """Verify a checkpoint, and give its content."""
    sf.verify(path)
    checkpoint = sf.open(path)
    catalogue = open_source(path).catalogue  # for what only `load` needs, and so is not public
    meshes = {name: value.axes for name, value in catalogue.values.items() if isinstance(value, PerRankValue)}
    metadata = checkpoint.metadata
    return {
        "tensors": [
            _tensor(checkpoint, name) for name in checkpoint.tensors if name not in checkpoint.aliases
        ],
        "values": {
            name: describe(checkpoint.values[name]) for name in checkpoint.values if name not in meshes
        },
        "per_rank": {name: _per_rank(checkpoint.values[name], axes) for name, axes in meshes.items()},
        "attachments": {name: data.hex() for name, data in checkpoint.attachments.items()},
        "metadata": None if metadata.custom_metas is None else describe(metadata.custom_metas),
        "aliases": dict(checkpoint.aliases),
        "containers": catalogue.containers,
        "omitted": catalogue.omitted,
        "mesh": list(metadata.mesh.items()),
    }


def tensors(path: str, names: list[str] | None = None) -> Json:
    checkpoint = sf.open(path)
    stored = names or [name for name in checkpoint.tensors if name not in checkpoint.aliases]
    return {"tensors": [_tensor(checkpoint, name) for name in stored], "aliases": dict(checkpoint.aliases)}


def _tensor(checkpoint: sf.Checkpoint, name: str) -> Json:
    try:
        return {"name": name, **describe_tensor(checkpoint.read(name))}
    except sf.MismatchError:
        info = checkpoint.tensors[name]
        return {"name": name, "dtype": dtype_named(info.dtype).code, "shape": info.shape, "data": None}


def _per_rank(values: dict[tuple[int, ...], object], axes: Sequence[tuple[str, int]]) -> Json:
    places = itertools.product(*(range(size) for _, size in axes))
    return {"mesh": axes, "items": [describe(values[place]) if place in values else None for place in places]}


def shard(path: str, name: str, layout: Json = None, hint: Json = None, place: int | None = None) -> Json:
    checkpoint = sf.open(path)
    if hint is None:
        pairs = [sf.SlicesPair(_slices(pair["local"]), _slices(pair["global"])) for pair in layout["pairs"]]
        wanted = sf.Layout(layout["unsharded_shape"], layout["local_shape"], pairs, layout.get("flat_range"))
    else:
        rules = [{"split": sf.Split, "flat": sf.Flat}[rule.pop("type")](**rule) for rule in hint["rules"]]
        wanted = sf.Mesh(**dict(hint["mesh"])).layout(checkpoint.tensors[name].shape, *rules, rank=place)
    described = describe_tensor(checkpoint.read(name, wanted))
    return {"shape": described["shape"], "data": described["data"]}


def _slices(box: list[list[int]]) -> tuple[slice, ...]:
    return tuple(slice(*interval) for interval in box)


def reshard(path: str, destination: str, sizes: dict[str, int]) -> None:
    sf.reshard(path, destination, mesh=sizes)


def write(destination: str, content: Json) -> None:
    """Build the state that `content` describes, and save it."""
    leaves = {tensor["name"]: build_tensor(tensor) for tensor in content["tensors"]}
    leaves |= {alias: leaves[target] for alias, target in content["aliases"].items()}
    leaves |= {name: build(value) for name, value in content["values"].items()}
    sf.save(
        _tree({tuple(split_name(name)): leaf for name, leaf in leaves.items()}, (), content["containers"]),
        destination,
        metadata=content["metadata"] and build(content["metadata"]),
        attachments={name: bytes.fromhex(data) for name, data in content["attachments"].items()},
    )


def _tree(leaves: dict[tuple[str, ...], object], here: tuple[str, ...], containers: dict[str, str]) -> Any:
    """The leaf or the container that the keys `here` lead to."""
    if here in leaves:
        return leaves[here]
    keys = dict.fromkeys(path[len(here)] for path in leaves if path[: len(here)] == here)
    items = {key: _tree(leaves, (*here, key), containers) for key in keys}
    kind = next((kind for name, kind in containers.items() if tuple(split_name(name)) == here), None)
    if kind == "int_keys":
        return {int(key): item for key, item in items.items()}
    if kind is None:
        return items
    in_order = [items[key] for key in sorted(keys, key=int)]
    return in_order if kind == "list" else tuple(in_order)


def answer(request: Json) -> Json:
    operations = {
        operation.__name__: operation for operation in (roles, read, tensors, shard, reshard, write)
    }
    operations |= run_adapter.OPERATIONS
    try:
        if "paths" in request:
            return {"ok": run_adapter.on_nodes(operations[request.pop("op")], **request)}
        return {"ok": operations[request.pop("op")](**request)}
    except sf.CheckpointError as error:
        return {"error": _OUTCOMES.get(type(error), "other"), "message": str(error)}


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(answer(json.loads(line))), flush=True)
