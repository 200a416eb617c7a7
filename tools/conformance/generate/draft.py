"""A checkpoint under construction. It checks nothing, so that it can be made to break any rule."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from tools.conformance.corpus import Files, Json
from tools.conformance.generate.arrays import BITS, layout, noise, take

BLOCK = 1024
FILE = "corpus.safetensors"
_STRAY_PADDING = 0xA5  # a reader that passes stored padding on is caught

_T = TypeVar("_T")


def compact(tree: Json) -> bytes:
    return json.dumps(tree, separators=(",", ":")).encode()


def seal(text: bytes) -> bytes:
    """The manifest for the text of a JSON object."""
    return b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(text[1:]).encode(), text[1:])


def unchanged(thing: _T) -> _T:
    return thing


class DataFile:
    """Each `edit_` hook gets one stage of the file and returns what to use in its place."""

    def __init__(self) -> None:
        self.entries = {}  # key: dtype, shape and bytes, in data order
        self.described = {"version": "1.0", "layouts": [], "pieces": {}}
        self.edit_table = self.edit_header = self.edit_text = self.edit_prefix = unchanged
        self.edit_record = self.edit_bytes = unchanged
        self.stray = b""  # lies before the table, in no entry

    def blob(self, key: str, data: bytes) -> None:
        self.entries[key] = ("U8", [len(data)], data)

    def render(self, path: str, block: int) -> tuple[Json, bytes | None]:
        """Its record in the manifest, and its bytes."""
        contents = [data for _, _, data in self.entries.values()]
        blocks = [data[start : start + block] for data in contents for start in range(0, len(data), block)]
        table = self.edit_table(b"".join(map(xxh3_64_digest, blocks)))
        header, end = {"__metadata__": {"shardfmt": compact(self.described).decode()}}, 0
        for key, (dtype, shape, data) in self.entries.items():
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
            end += len(data)
        end += len(self.stray)
        offsets = [end, end + len(table)]
        header["__checksums__"] = {"dtype": "U8", "shape": [len(table)], "data_offsets": offsets}
        text = self.edit_text(compact(self.edit_header(header)))
        head = self.edit_prefix(len(text)).to_bytes(8, "little") + text
        data = b"".join([head, *contents, self.stray, table])
        record = {
            "path": path,
            "size": len(data),
            "header_size": len(head),
            "header_hash": xxh3_64_hexdigest(head),
            "table_size": len(table),
            "table_hash": xxh3_64_hexdigest(table),
        }
        return self.edit_record(record), self.edit_bytes(data)


class Draft:
    """Keeps the manifest, the files and the content that a reader should find, side by side."""

    def __init__(self, block: int = BLOCK, **members: Json) -> None:
        self.block = block
        self.manifest = {
            "format": "shardfmt",
            "version": "1.0",
            "required_features": [],
            "id": "corpus",
            "blocks": {"algorithm": "xxh3-64", "size": block},
            "dtypes": {},
            **{key: [] for key in ("files", "layouts", "placements", "tensors")},
            **members,
        }
        self.files, self.unlisted, self.arrays = {}, {}, {}
        self.found = {"tensors": [], "values": {}, "per_rank": {}, "attachments": {}, "metadata": None}
        self.shards = []
        self.dump, self.edit_manifest, self.edit_sealed = compact, unchanged, unchanged

    def file(self, path: str = FILE) -> DataFile:
        return self.files.setdefault(path, DataFile())

    def _number(self, path: str) -> int:
        self.file(path)
        return list(self.files).index(path)

    def _listed(self, member: str, item: Json) -> int:
        items = self.manifest.setdefault(member, [])
        if item not in items:
            items.append(item)
        return items.index(item)

    def tensor(
        self,
        name: str,
        dtype: str,
        shape: list[int],
        layouts: list[Json] | None = None,
        paths: list[str] | None = None,
        hint: Json = None,
        holes: bool = False,
        array: np.ndarray | None = None,
    ) -> Self:
        """Add a tensor with a piece for each of `layouts`, each in the file that `paths` gives it.

        Its elements are those of `array`, or else noise.
        """
        if array is None:
            array = noise(name, dtype, shape)
        self.arrays[name] = array
        if layouts is None:
            layouts = [layout(shape)] if array.size else []
        paths = paths or [FILE] * len(layouts)
        pieces = []
        for index, (held, path) in enumerate(zip(layouts, paths, strict=True)):
            self._piece(
                f"{name}#{paths[:index].count(path)}", dtype, take(array, held, _STRAY_PADDING), held, path
            )
            pieces.append([self._listed("layouts", held), self._number(path)])
        self.manifest["dtypes"][dtype] = BITS[dtype]
        placement = self._listed("placements", {"shape": list(shape), "pieces": pieces})
        hinted = {} if hint is None else {"hint": self._listed("hints", hint)}
        self.manifest["tensors"].append({"name": name, "dtype": dtype, "placement": placement, **hinted})
        data = None if holes else array.tobytes().hex()
        self.found["tensors"].append({"name": name, "dtype": dtype, "shape": list(shape), "data": data})
        return self

    def _piece(self, key: str, dtype: str, stored: np.ndarray, held: Json, path: str) -> None:
        file, shape = self.file(path), list(stored.shape)
        if dtype == "F4_X2":
            dtype, shape = "F4", [*shape[:-1], 2 * shape[-1]] if shape else [2]
        file.entries[key] = (dtype, shape, stored.tobytes())
        if held not in file.described["layouts"]:
            file.described["layouts"].append(held)
        file.described["pieces"][key] = file.described["layouts"].index(held)

    def value(self, name: str, tree: Json, description: Json = None) -> Self:
        self.manifest.setdefault("values", {})[name] = {"value": tree}
        self.found["values"][name] = description
        return self

    def value_in_file(self, name: str, text: bytes, description: Json = None, path: str = FILE) -> Self:
        self.file(path).blob(f"{name}#value0", text)
        self.manifest.setdefault("values", {})[name] = {"file": self._number(path)}
        self.found["values"][name] = description
        return self

    def per_rank(
        self, name: str, mesh: Json, items: Sequence[tuple[str, int | None, Json, Json] | None]
    ) -> Self:
        """Each item is None, or the path, the rank, the encoded value and its description."""
        for place, item in enumerate(items):
            if item:
                self.file(item[0]).blob(f"{name}#value{place}", compact(item[2]))
        listed = [item and [self._number(item[0]), item[1]] for item in items]
        self.manifest.setdefault("values", {})[name] = {"per_rank": {"mesh": mesh, "items": listed}}
        self.found["per_rank"][name] = {"mesh": mesh, "items": [item and item[3] for item in items]}
        return self

    def attachment(self, name: str, data: bytes, path: str = FILE) -> Self:
        self.file(path).blob(f"{name}#file", data)
        self.manifest.setdefault("attachments", {})[name] = self._number(path)
        self.found["attachments"][name] = data.hex()
        return self

    def ask(self, name: str, wanted: Json, **request: Json) -> None:
        """Expect the elements of the layout `wanted`, when asked for it or for the hint in `request`."""
        shard = take(self.arrays[self.manifest.get("aliases", {}).get(name, name)], wanted)
        answer = {"ok": {"shape": list(shard.shape), "data": shard.tobytes().hex()}}
        self.shards.append({"name": name, **(request or {"layout": wanted}), "answer": answer})

    def content(self) -> Json:
        empty = {"aliases": {}, "containers": {}, "omitted": [], "mesh": []}
        return self.found | {key: self.manifest.get(key, default) for key, default in empty.items()}

    def file_record(self, path: str, record: Json) -> Json:
        """What the manifest says of a file, given what the file says of itself."""
        return record

    def render(self) -> Files:
        """The bytes of each file, by its path."""
        rendered = {path: file.render(path, self.block) for path, file in self.files.items()}
        records = [self.file_record(path, record) for path, (record, _) in rendered.items()]
        manifest = self.edit_manifest(self.manifest | {"files": records})
        files = {path: data for path, (_, data) in rendered.items() if data is not None}
        return files | self.unlisted | {"manifest.json": self.edit_sealed(seal(self.dump(manifest)))}

    def edited(self, **hooks: Any) -> Self:
        vars(self).update(hooks)
        return self

    def file_edited(self, **hooks: Any) -> Self:
        vars(self.file()).update(hooks)
        return self


Case = tuple[Json, Draft]  # its record in cases.json, and its checkpoint
Fault = tuple[str, str, Draft] | tuple[str, str, Draft, str]  # the arguments of `invalid`


def one_tensor(**members: Json) -> Draft:
    """The valid checkpoint that most cases about data files start from."""
    return Draft(**members).tensor("w", "U16", [2, 3])


def put(*path: str | int, value: Json) -> Callable[[Json], Json]:
    """An edit that sets the member at `path`, or removes it if `value` is `...`."""

    def edit(tree: Json) -> Json:
        tree = inner = json.loads(json.dumps(tree))
        for key in path[:-1]:
            inner = inner[key]
        if value is ...:
            del inner[path[-1]]
        else:
            inner[path[-1]] = value
        return tree

    return edit


def flip(position: int) -> Callable[[bytes], bytes]:
    """An edit that changes one bit of a file."""
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


def nested(levels: int, innermost: Json = 0) -> Json:
    for _ in range(levels):
        innermost = [innermost]
    return innermost


def valid(
    name: str, about: str, draft: Draft, reshards: Sequence[dict[str, int]] = ({},), writable: bool = False
) -> Case:
    record = {"name": f"valid/{name}", "about": about, "content": draft.content(), "shards": draft.shards}
    return record | {"reshards": list(reshards), "writable": writable}, draft


def invalid(rule: str, name: str, draft: Draft, outcome: str = "damaged") -> Case:
    return {"name": f"invalid/{rule.lower()}-{name}", "rule": rule, "outcome": outcome}, draft


def mesh(**sizes: int) -> Json:
    return [[axis, size] for axis, size in sizes.items()]


def split(axis: str, dim: int = 0, **options: Json) -> Json:
    return {"type": "split", "axis": axis, "dim": dim, **options}


def flat(axis: str, **options: Json) -> Json:
    return {"type": "flat", "axis": axis, **options}


def hint(axes: Json, *rules: Json) -> Json:
    return {"mesh": axes, "rules": list(rules)}
