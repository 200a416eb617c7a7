"""Manifests with one fault each. They have data files only where the fault needs one."""

import json
from collections.abc import Iterator

from tools.conformance.corpus import Json
from tools.conformance.generate.arrays import layout
from tools.conformance.generate.draft import (
    Case,
    Draft,
    Fault,
    compact,
    flat,
    hint,
    invalid,
    mesh,
    nested,
    one_tensor,
    put,
    split,
)

TOO_NEW = "too_new"


def cases() -> Iterator[Case]:
    for group in (_json, _envelope, _fields, _paths, _names, _layouts, _covers, _hints, _limits, _versions):
        for case in group():
            yield invalid(*case)


def _named(*names: str, **members: Json) -> Draft:
    """Tensors with no elements, which need no data file."""
    draft = Draft(**members)
    for name in names:
        draft.tensor(name, "U8", [0])
    return draft


def _with_text(extension: bytes) -> Draft:
    draft = Draft(extensions={"example.org": "here"})
    return draft.edited(dump=lambda manifest: compact(manifest).replace(b'"here"', extension))


def _setting(*path: str | int, value: Json, draft: Draft | None = None) -> Draft:
    return (draft or _named("w")).edited(edit_manifest=put(*path, value=value))


def _json() -> Iterator[Fault]:
    yield "JSON-1", "trailing-comma", _with_text(b"[1,]")
    yield "JSON-1", "not-utf8", _with_text(b'"\xff"')
    yield "JSON-1", "raw-newline", _with_text(b'"a\nb"')
    yield "JSON-1", "two-values", Draft().edited(dump=lambda manifest: compact(manifest) + b"{}")
    yield "JSON-2", "escaped-duplicate", _with_text(b'{"a":1,"\\u0061":1}')
    yield "JSON-3", "lone-surrogate", _with_text(b'"\\ud800"')
    yield "JSON-4", "nan", _with_text(b"NaN")
    yield "JSON-4", "overflow", _with_text(b"1e999")


def _envelope() -> Iterator[Fault]:
    yield "MAN-1", "space", Draft().edited(edit_sealed=lambda data: data.replace(b":", b": ", 1))
    yield (
        "MAN-1",
        "upper-case",
        Draft().edited(edit_sealed=lambda data: data[:13] + data[13:29].upper() + data[29:]),
    )
    yield "MAN-2", "altered", Draft().edited(edit_sealed=lambda data: data.replace(b"corpus", b"corpse"))
    yield "MAN-2", "newline-added", Draft().edited(edit_sealed=lambda data: data + b"\n")
    yield "MAN-2", "altered-to-newer", Draft().edited(edit_sealed=lambda data: data.replace(b"1.0", b"3.0"))
    yield "MAN-3", "other-format", Draft(format="other")


def _fields() -> Iterator[Fault]:
    yield "MAN-4", "no-layouts", _setting("layouts", value=...)
    yield "MAN-4", "no-features", _setting("required_features", value=...)
    yield "MAN-4", "null-for-absent", Draft(aliases=None)
    yield "MAN-4", "id", Draft(id="a/b")
    yield "MAN-4", "metadata", Draft(metadata=[1])
    yield "MAN-4", "extensions", Draft(extensions=[])
    yield "MAN-4", "container-kind", _named("a/0", containers={"a": "set"})
    yield "MAN-4", "float-index", _setting("tensors", 0, "placement", value=0.0)
    yield "MAN-4", "boolean-size", _setting("placements", 0, "shape", value=[False])
    yield "MAN-4", "negative-size", _setting("placements", 0, "shape", value=[0, -1])
    yield "MAN-4", "long-piece", _setting("placements", 0, "pieces", 0, value=[0, 0, 0], draft=one_tensor())
    yield "MAN-4", "huge-rank", one_tensor().file_edited(edit_record=put("rank", value=2**53))
    yield "MAN-5", "placement", _setting("tensors", 0, "placement", value=1)
    yield "MAN-5", "negative", _setting("tensors", 0, "placement", value=-1)
    yield "MAN-5", "hint", _setting("tensors", 0, "hint", value=0)
    yield "MAN-5", "layout", _setting("placements", 0, "pieces", 0, 0, value=1, draft=one_tensor())
    yield "MAN-5", "attachment", Draft(attachments={"a": 0})
    for name, size in {"small": 512, "large": 1 << 27, "no-power": 3072}.items():
        yield "MAN-6", name, Draft(block=size)
    yield "MAN-7", "algorithm", _setting("blocks", "algorithm", value="blake3"), TOO_NEW
    yield "TYPE-1", "unknown", _setting("dtypes", "F6_E2M3", value=6), TOO_NEW
    yield "TYPE-2", "bits", _setting("dtypes", "U8", value=16)
    yield "TYPE-3", "unlisted", _setting("dtypes", value={})


def _paths() -> Iterator[Fault]:
    paths = {"parent": "../man-8-parent/corpus.safetensors", "dot": "./corpus.safetensors"}
    for name, path in (paths | {"absolute": "/corpus.safetensors"}).items():
        yield "MAN-8", name, one_tensor().file_edited(edit_record=put("path", value=path))
    yield "MAN-8", "character", Draft().tensor("w", "U8", [1], paths=["corpus+1"])
    twice = one_tensor().edited(edit_manifest=lambda manifest: manifest | {"files": manifest["files"] * 2})
    yield "MAN-9", "twice", twice


def _names() -> Iterator[Fault]:
    yield "NAME-1", "bare-percent", _named("99%")
    yield "NAME-1", "lower-case", _named("a%2fb")
    yield "NAME-1", "omitted", Draft(omitted=["%41"])
    yield "NAME-2", "two-tensors", _named("w", "w")
    yield "NAME-2", "tensor-and-value", _named("w").value("w", 1)
    yield "NAME-2", "tensor-and-alias", _named("w", "v", aliases={"v": "w"})
    yield "NAME-3", "below-a-tensor", _named("a", "a.b", "a/b/c")
    yield "NAME-3", "below-an-alias", _named("w", aliases={"a": "w"}).value("a/", 1)
    yield "NAME-4", "loop", Draft(aliases={"a": "b", "b": "a"})
    yield "NAME-4", "chain", _named("w", aliases={"a": "w", "b": "a"})
    yield "NAME-4", "to-a-value", Draft(aliases={"a": "v"}).value("v", 1)
    yield "NAME-5", "a-leaf", _named("w", containers={"w": "list"})
    yield "NAME-6", "word", _named("a/x/w", containers={"a": "int_keys"})
    yield "NAME-6", "leading-zero", _named("a/01", containers={"a": "tuple"})
    yield "NAME-6", "negative-in-list", _named("a/-1", containers={"a": "list"})


def _layouts() -> Iterator[Fault]:
    def unused(*pairs: tuple[Json, Json], **members: Json) -> Draft:
        listed = [{"local": local, "global": whole} for local, whole in pairs]
        return Draft(layouts=[{"unsharded_shape": [4], "local_shape": [2], "pairs": listed} | members])

    yield "LAY-1", "shapes", unused(local_shape=[2, 1])
    yield "LAY-1", "box", unused(([[0, 2], [0, 1]], [[0, 2], [0, 1]]))
    yield "LAY-2", "empty", unused(([[1, 1]], [[1, 1]]))
    yield "LAY-2", "past-local", unused(([[0, 3]], [[0, 3]]))
    yield "LAY-2", "past-global", unused(([[0, 2]], [[3, 5]]))
    yield "LAY-2", "negative", unused(([[0, 2]], [[-1, 1]]))
    yield "LAY-3", "sizes", unused(([[0, 2]], [[0, 1]]))
    yield "LAY-4", "outside-the-window", unused(([[0, 2]], [[0, 2]]), ([[1, 2]], [[3, 4]]), flat_range=[0, 1])
    yield "LAY-5", "past-the-end", unused(flat_range=[0, 3])
    yield "LAY-5", "backwards", unused(flat_range=[2, 1])


def _covers() -> Iterator[Fault]:
    def of(*layouts: Json, **members: Json) -> Draft:
        return Draft(**members).tensor("w", "U8", [2, 2], list(layouts))

    yield "LAY-7", "other-shape", of(layout([2, 2]) | {"unsharded_shape": [3, 2]})
    yield "LAY-8", "two-pieces", of(layout([2, 2]), layout([2, 2], [1], [1]))
    yield "LAY-8", "one-piece", of(layout([2, 2], [0, 1, 1]))
    windows = [layout([2, 2], flat=window) for window in [(0, 2), (1, 3)]]  # as many elements as the tensor
    yield "LAY-8", "partial", of(*windows, required_features=["partial"])
    yield "LAY-9", "hole", of(layout([2, 2], [0]), layout([2, 2], [1], [0]))
    yield "LAY-9", "window", of(layout([2, 2], flat=(0, 3)))
    yield "LAY-9", "no-pieces", of()


def _hints() -> Iterator[Fault]:
    def unused(*rules: Json) -> Draft:
        return Draft(hints=[hint(mesh(dp=2, tp=2), *rules)])

    def halves(*rules: Json) -> Draft:
        layouts = [layout([4], [0, 1]), layout([4], [2, 3])]
        return Draft().tensor("w", "U8", [4], layouts, hint=hint(mesh(tp=2), *rules))

    yield "HINT-1", "zero", Draft(mesh=mesh(tp=0))
    yield "HINT-1", "same-name", Draft(mesh=mesh(tp=1) * 2)
    yield "HINT-2", "no-dim", unused({"type": "split", "axis": "tp"})
    yield "HINT-2", "no-chunks", unused(split("tp", chunks=[]))
    yield "HINT-2", "zero-unit", unused(split("tp", unit=0))
    yield "HINT-2", "units-per-chunk", unused(split("tp", chunks=[2, 2], unit=[1]))
    yield "HINT-2", "number-for-flag", unused(split("tp", repeat=1))
    yield "HINT-4", "no-such-axis", unused(split("pp"))
    yield "HINT-4", "axis-twice", unused(split("tp"), flat("tp"))
    yield "HINT-4", "split-after-flat", unused(flat("dp"), split("tp"))
    yield "HINT-5", "dimension", Draft().tensor("w", "U8", [0], hint=hint(mesh(tp=2), split("tp", -2)))
    yield "HINT-7", "other-pairs", halves(split("tp", chunks=[2, 2]))
    yield "HINT-7", "fails-everywhere", halves(split("tp", unit=4))


def _limits() -> Iterator[Fault]:
    yield "LIM-1", "manifest", Draft().edited(dump=lambda manifest: compact(manifest).ljust((1 << 26) - 29))
    yield "LIM-2", "nesting", _with_text(json.dumps(nested(255)).encode())
    yield "LIM-3", "bytes", _named("\u00e9" * 2048 + "x")
    yield "LIM-3", "keys", _named("/" * 64)
    yield "LIM-4", "dimensions", _setting("placements", 0, "shape", value=[0] * 33)
    yield "LIM-4", "elements", _setting("placements", 0, "shape", value=[0, (1 << 50) + 1])
    yield "LIM-4", "wraps-around", _setting("placements", 0, "shape", value=[1 << 32, 1 << 32, 0])
    heavy = Draft().tensor("w", "U8", [1024], [layout([1024], range(1023, -1, -1))])
    heavy.manifest["placements"] *= 4097
    yield "LIM-5", "weight", heavy
    yield "LIM-6", "axes", Draft(mesh=mesh(**{f"a{index}": 1 for index in range(17)}))
    yield "LIM-6", "places", Draft(mesh=mesh(dp=1025, tp=1024))
    wide = hint(mesh(tp=1 << 20), split("tp", chunks=[0] * 5))
    yield "LIM-8", "weight", Draft().tensor("w", "U8", [0], hint=wide)
    padding = [split("dp", pad_to=1024), split("tp", pad_to=1025)]
    yield "LIM-8", "padding", Draft(hints=[hint(mesh(dp=1, tp=1), *padding)])
    chunks = [split("dp", chunks=[0] * 256), split("tp", chunks=[0] * 257)]
    yield "LIM-8", "chunks", Draft(hints=[hint(mesh(dp=1, tp=1), *chunks)])
    yield "LIM-9", "keys", Draft().per_rank("n" * 4096, mesh(rank=32769), [None] * 32769)


def _versions() -> Iterator[Fault]:
    def bare(**members: Json) -> Draft:
        return Draft().edited(edit_manifest=lambda _: {"format": "shardfmt", **members})

    yield "VER-2", "three-parts", Draft(version="1.0.0")
    yield "VER-2", "zero", Draft(version="0.9")
    yield "VER-3", "major", Draft(version="2.0"), TOO_NEW
    yield "VER-3", "nothing-else-is-known", bare(version="10.0"), TOO_NEW
    yield "VER-4", "feature", Draft(required_features=["partial", "zstd"]), TOO_NEW
    yield "VER-4", "nothing-else-is-known", bare(version="1.3", required_features=["example.org"]), TOO_NEW
