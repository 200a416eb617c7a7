"""A reader of whole tensors and nothing else: the level "tensors only" of spec/conformance.md.

It uses none of shardfmt's code. Run as a program, it speaks the conformance protocol.
"""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

Json = Any

CODES = {
    1: "BOOL U8 I8 F4_X2 F8_E4M3 F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0",
    2: "U16 I16 F16 BF16",
    4: "U32 I32 F32",
    8: "U64 I64 F64 C64",
}
WIDTHS = {code: width for width, codes in CODES.items() for code in codes.split()}
PATH_PART = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,254}")


class Refusal(Exception):
    """Its arguments are the outcome and the rule."""


def need(holds: object, rule: str, outcome: str = "damaged") -> None:
    if not holds:
        raise Refusal(outcome, rule)


def parse(text: bytes) -> Json:
    """Python's parser, made strict."""

    def to_object(members: list[tuple[str, Json]]) -> Json:
        need(len(dict(members)) == len(members), "JSON-2")
        return dict(members)

    value = json.loads(text.decode(), object_pairs_hook=to_object)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # fails on a lone surrogate, NaN or 1e999
    return value


def pick(items: list[Json], index: Json) -> Json:
    need(type(index) is int and 0 <= index < len(items), "MAN-5")
    return items[index]


def box_sizes(box: Json, shape: list[int]) -> list[int]:
    need(all(0 <= start < stop <= size for (start, stop), size in zip(box, shape, strict=True)), "LAY-2")
    return [stop - start for start, stop in box]


def read_manifest(folder: Path) -> Json:
    data = (folder / "manifest.json").read_bytes()
    need(data[:31] == b'{"checksum":"%s",' % xxh3_64_hexdigest(data[31:]).encode(), "MAN-1 or MAN-2")
    manifest = parse(data)
    need(manifest["format"] == "shardfmt", "MAN-3")
    need(re.fullmatch(r"[1-9][0-9]{0,8}\.(0|[1-9][0-9]{0,8})", manifest["version"]), "VER-2")
    need(manifest["version"].startswith("1."), "VER-3", "too_new")
    need(set(manifest["required_features"]) <= {"partial"}, "VER-4", "too_new")
    need(manifest["blocks"]["algorithm"] == "xxh3-64", "MAN-7", "too_new")
    need(manifest["dtypes"].keys() <= WIDTHS.keys(), "TYPE-1", "too_new")
    for layout in manifest["layouts"]:
        for pair in layout["pairs"]:
            local = box_sizes(pair["local"], layout["local_shape"])
            need(local == box_sizes(pair["global"], layout["unsharded_shape"]), "LAY-3")
    return manifest


def read_entry(folder: Path, record: Json, key: str, block: int) -> tuple[Json, Json, bytes]:
    """An entry of a data file, the layout that the file gives it, and its checked bytes."""
    need(all(map(PATH_PART.fullmatch, record["path"].split("/"))), "MAN-8")
    path = folder / record["path"]
    need(path.is_file() and path.stat().st_size == record["size"], "FILE-1")
    with path.open("rb") as file:
        head = file.read(record["header_size"])
        need(xxh3_64_hexdigest(head) == record["header_hash"], "FILE-2")
        file.seek(record["size"] - record["table_size"])
        table = file.read()
        need(xxh3_64_hexdigest(table) == record["table_hash"], "FILE-3")
        header = parse(head[8:])
        described = parse(header.pop("__metadata__")["shardfmt"].encode())
        need(key in header, "FILE-8")
        start, stop = header[key]["data_offsets"]
        file.seek(len(head) + start)
        data = file.read(stop - start)
    # The table has the hashes of all entries in the order of their data.
    spans = [entry["data_offsets"] for entry in header.values()]
    first = sum(math.ceil((end - begin) / block) for begin, end in spans if end <= start)
    hashes = b"".join(xxh3_64_digest(data[at : at + block]) for at in range(0, len(data), block))
    need(table[8 * first : 8 * first + len(hashes)] == hashes, "FILE-14")
    need(key in described["pieces"], "FILE-9")
    return header[key], pick(described["layouts"], described["pieces"][key]), data


def slices(box: Json) -> tuple[Any, ...]:
    return (*(slice(start, stop) for start, stop in box), ...)  # with the dots, a scalar gives a view too


def essence(layout: Json) -> Json:
    """A layout without the members that a later version may add."""
    pairs = [[pair["local"], pair["global"]] for pair in layout["pairs"]]
    return [layout["unsharded_shape"], layout["local_shape"], layout.get("flat_range"), pairs]


def read_tensor(folder: Path, manifest: Json, tensor: Json) -> np.ndarray | None:
    """The whole tensor as unsigned integers, or None if one node's part of a checkpoint has holes in it."""
    placement = pick(manifest["placements"], tensor["placement"])
    whole = np.zeros(placement["shape"], f"<u{WIDTHS[tensor['dtype']]}")
    filled = np.zeros(whole.shape, bool)
    files = [file for _, file in placement["pieces"]]
    for position, (layout_index, file) in enumerate(placement["pieces"]):
        layout = pick(manifest["layouts"], layout_index)
        key = f"{tensor['name']}#{files[:position].count(file)}"
        entry, own_layout, data = read_entry(
            folder, pick(manifest["files"], file), key, manifest["blocks"]["size"]
        )

        # A flat range stores a window of the local tensor.
        local = np.zeros(layout["local_shape"], whole.dtype)
        stored = np.zeros(local.shape, bool)
        start, stop = layout.get("flat_range", (0, local.size))
        dtype, shape = tensor["dtype"], [stop - start] if "flat_range" in layout else layout["local_shape"]
        if dtype == "F4_X2":  # TYPE-4
            dtype, shape = "F4", [*shape[:-1], 2 * math.prod(shape[-1:])]
        need(
            [entry["dtype"], entry["shape"], essence(own_layout)] == [dtype, shape, essence(layout)], "FILE-9"
        )
        local.reshape(-1)[start:stop] = np.frombuffer(data, whole.dtype)
        stored.reshape(-1)[start:stop] = True

        for pair in layout["pairs"]:
            source, target = slices(pair["local"]), slices(pair["global"])
            need(not (filled[target] & stored[source]).any(), "LAY-8")
            np.copyto(whole[target], local[source], where=stored[source])
            filled[target] |= stored[source]
    need(filled.all() or "partial" in manifest["required_features"], "LAY-9")
    return whole if filled.all() else None


def answer(request: Json) -> Json:
    if request["op"] == "roles":
        return {"ok": ["tensor-reader"]}
    folder, found = Path(request["path"]), []
    try:
        manifest = read_manifest(folder)
        for tensor in manifest["tensors"]:
            if tensor["name"] in request.get("names", [tensor["name"]]):
                array = read_tensor(folder, manifest, tensor)
                shape = manifest["placements"][tensor["placement"]]["shape"]
                data = None if array is None else array.tobytes().hex()
                found.append({"name": tensor["name"], "dtype": tensor["dtype"], "shape": shape, "data": data})
    except Refusal as refusal:
        return {"error": refusal.args[0], "message": refusal.args[1]}
    except (KeyError, TypeError, ValueError) as error:  # it is no JSON, or a member is missing or malformed
        return {"error": "damaged", "message": ascii(error)}
    return {"ok": {"tensors": found, "aliases": manifest.get("aliases", {})}}


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(answer(json.loads(line))), flush=True)
