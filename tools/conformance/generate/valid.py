"""Valid checkpoints: tensors, layouts, hints and files. Every shard is written out index by index."""

import json
from collections.abc import Iterator, Sequence

from tools.conformance.corpus import Json
from tools.conformance.generate.arrays import BITS, PAD, Indices, layout
from tools.conformance.generate.draft import (
    Case,
    Draft,
    compact,
    flat,
    hint,
    mesh,
    nested,
    one_tensor,
    put,
    split,
    valid,
)


def cases() -> Iterator[Case]:
    yield valid("empty", "No tensor, no value and no data file", Draft(), writable=True)
    yield valid("one-tensor", "One tensor in one piece", one_tensor(), writable=True)
    tensors = (_dtypes, _shapes, _names, _aliases, _lists, _layouts, _blocks, _partial)
    hints = (_splits, _fused, _padded, _flat, _loose_hints)
    edges = (_unusual_text, _unusual_files, _later_minor, _limits, _largest_manifest)
    for make in (*tensors, *hints, *edges):
        yield make()


def _dtypes() -> Case:
    draft = Draft()
    for code in BITS:
        draft.tensor(code, code, [2, 3], [layout([2, 3], [0, 1], [2]), layout([2, 3], [0, 1], [0, 1])])
        draft.ask(code, layout([2, 3], [1, PAD], [1, 2]))
    draft.tensor("F4_X2 scalar", "F4_X2", [])
    return valid(
        "dtypes", "Every dtype, split by columns, in entries that are not aligned", draft, writable=True
    )


def _shapes() -> Case:
    draft = Draft().tensor("scalar", "F32", []).tensor("no rows", "F32", [0, 3]).tensor("none", "F32", [0])
    draft.tensor("flat scalar", "I64", [], [layout([], flat=(0, 0)), layout([], flat=(0, 1))])
    draft.tensor("empty piece", "F16", [2, 0], [layout([2, 0])]).tensor("five", "U8", [2, 1, 3, 1, 2])
    draft.ask("scalar", layout([]))
    draft.ask("no rows", layout([0, 3], [PAD, PAD]))
    draft.ask("five", layout([2, 1, 3, 1, 2], [1, 0], [0], [2, 0], flat=(1, 7)))
    return valid("shapes", "Scalars, and tensors and pieces with no elements", draft, writable=True)


def _names() -> Case:
    draft = Draft()
    names = [
        "a%2Fb",
        "a/b",
        "a/99%25",
        "a/%252F",
        "a//",
        "a/0",
        "a/w#0",
        "a/w",
        "__metadata__",
        "__checksums__",
    ]
    names += [
        "../../up",
        "C:\\x",
        '"q"',
        "\x1b[2J\n\x00",
        "\u00e9",
        "e\u0301",
        "\U0001f600",
        "A",
        "$tag",
        "/x",
    ]
    for name in names:
        draft.tensor(name, "U8", [2])
    return valid(
        "names", "Escapes, empty keys, and names that look like paths or codes", draft, writable=True
    )


def _aliases() -> Case:
    draft = Draft(
        aliases={"model/head": "model/embed", "other": "model/embed"}, containers={"ids": "int_keys"}
    )
    for name in ("model/embed", "ids/7", "ids/-1"):
        draft.tensor(name, "BF16", [3, 2])
    draft.ask("model/head", layout([3, 2], [2]))
    return valid("aliases", "Tied tensors, and integer keys", draft, writable=True)


def _lists() -> Case:
    draft = Draft(containers={"ema": "list", "ema/1": "tuple"}).tensor("ema/0", "F32", [1])
    draft.tensor("ema/1/0/w", "F32", [2]).value("ema/1/1", 0.5, ["float", "3fe0000000000000"])
    return valid("lists", "Lists and tuples around tensors", draft)


def _layouts() -> Case:
    draft, shape, rest = Draft(), [4, 6], [1, 2, 3, 4, 5]
    tiles = [([2, 3], [0, 1]), ([0, 1], [0, 1, 2, 3]), ([1, 0], [4, 5]), ([2, 3], [2, 3, 4, 5])]
    divisions = {
        "tiles": [layout(shape, *lists) for lists in tiles],
        "stepped": [
            layout(shape, [0, 2]),
            layout(shape, [3, 1], [5, 3, 1]),
            layout(shape, [1, 3], [0, 2, 4]),
        ],
        "padded": [layout(shape, [PAD, 0, 1, PAD, 2, 3], [0, PAD]), layout(shape, range(4), [PAD, *rest])],
        "flat": [layout(shape, flat=window) for window in [(17, 24), (0, 5), (5, 5), (5, 17)]],
        "flat padded": [
            *(layout(shape, range(4), [0, PAD], flat=window) for window in [(0, 3), (3, 4), (4, 7)]),
            layout(shape, range(4), rest),
        ],
        "repeated outside the window": [layout(shape, [0, 0, 1, 2, 3], flat=(6, 30))],
        "only padding": [layout(shape, [PAD]), layout(shape)],
    }
    for name, layouts in divisions.items():
        paths = [f"corpus/{'ab'[index % 2]}" for index in range(len(layouts))]
        draft.tensor(name, "I16", shape, layouts, paths)
        draft.ask(name, layout(shape, [3, 1, PAD, 1], [1, 2, 3, 4]))
        draft.ask(name, layout(shape, [0, 1, 2], [5, 0, PAD], flat=(2, 7)))
    return valid("layouts", "Tiles, steps, padding that is not zero, and flat ranges; no hints", draft)


def _blocks() -> Case:
    draft = Draft().tensor("one over", "U8", [1025]).tensor("exact", "F32", [256]).tensor("short", "U8", [1])
    draft.tensor("rows", "F64", [20, 15])
    draft.ask("rows", layout([20, 15], range(20), [7]))
    draft.ask("rows", layout([20, 15], flat=(127, 130)))
    return valid("blocks", "Blocks restart at each entry, and rows cross them", draft, writable=True)


def _hinted(
    draft: Draft,
    name: str,
    shape: list[int],
    rules: list[Json],
    shards: list[Json],
    stored: list[Json] | None = None,
) -> None:
    """A tensor whose hint gives `shards`, one for each place. `stored` are its pieces, where those differ."""
    record = hint(draft.manifest["mesh"], *rules)
    draft.tensor(name, "F16", shape, stored or shards, hint=record)
    for place, shard in enumerate(shards):
        draft.ask(name, shard, hint=record, place=place)


def _rows(shape: list[int], *lists: Indices) -> list[Json]:
    return [layout(shape, rows) for rows in lists]


def _splits() -> Case:
    draft = Draft(mesh=mesh(tp=3))
    _hinted(draft, "chunk", [7], [split("tp")], _rows([7], [0, 1, 2], [3, 4, 5], [6]))
    _hinted(draft, "short", [4], [split("tp")], _rows([4], [0, 1], [2, 3], []))
    _hinted(draft, "balanced", [7], [split("tp", balanced=True)], _rows([7], [0, 1, 2], [3, 4], [5, 6]))
    units = split("tp", unit=2, balanced=True)
    _hinted(draft, "units", [8], [units], _rows([8], [0, 1, 2, 3], [4, 5], [6, 7]))
    columns = [layout([2, 5], [0, 1], indices) for indices in ([0, 1], [2, 3], [4])]
    _hinted(draft, "last", [2, 5], [split("tp", -1, balanced=False, repeat=False)], columns)
    _hinted(draft, "replicated", [3], [], [layout([3])] * 3, [layout([3])])
    return valid("splits", "Uneven, balanced and empty shares", draft, [{"tp": 1}, {"tp": 2}, {"tp": 5}])


def _fused() -> Case:
    draft = Draft(mesh=mesh(tp=4))
    rule = split("tp", chunks=[8, 4, 4], unit=2, repeat=[False, True, True])
    rows = [[0, 1, 8, 9, 12, 13], [2, 3, 8, 9, 12, 13], [4, 5, 10, 11, 14, 15], [6, 7, 10, 11, 14, 15]]
    stored = _rows([16, 2], rows[0], [2, 3], [4, 5], [10, 11], rows[3][:2] + rows[3][4:])
    _hinted(draft, "qkv", [16, 2], [rule], _rows([16, 2], *rows), stored)
    rule = split("tp", chunks=[8, 0, 4], unit=[2, 3, 1])
    _hinted(draft, "gate", [12], [rule], _rows([12], [0, 1, 8], [2, 3, 9], [4, 5, 10], [6, 7, 11]))
    rule = split("tp", chunks=[3, 2], repeat=True)  # 4 ranks are no multiple of 3, so those are not repeated
    shards, stored = _rows([5], [0, 3], [1, 3], [2, 4], [4]), _rows([5], [0], [1, 3], [2, 4])
    _hinted(draft, "odd", [5], [rule], shards, stored)
    return valid("fused", "Chunks, units and repeated heads, stored once", draft, [{"tp": 1}, {"tp": 2}])


def _padded() -> Case:
    draft = Draft(mesh=mesh(dp=2, tp=2))
    shards = _rows([5, 2], [0, 1, 2, 3], [4, PAD, PAD, PAD])
    _hinted(draft, "vocabulary", [5, 2], [split("tp", pad_to=2)], shards * 2, shards)
    shards = _rows([8], range(6), [6, 7, *[PAD] * 4])
    _hinted(draft, "lcm", [8], [split("tp", unit=2, pad_to=3)], shards * 2, shards)
    rules = [split("tp", chunks=[3, 3], pad_to=1), split("dp")]
    _hinted(draft, "twice", [6], rules, _rows([6], [0, 1], [2, PAD], [3, 4], [5, PAD]))
    rule = split("tp", chunks=[2, 3], unit=[2, 1], repeat=[True, False], pad_to=4)
    shards = _rows([5], [0, 1, 2, 3, 4, PAD], [0, 1, *[PAD] * 4])
    _hinted(draft, "repeat first", [5], [rule], shards * 2, shards[:1])
    tiles = [layout([3, 3], rows, columns) for rows in ([0, 1], [2]) for columns in ([0, 1], [2])]
    _hinted(draft, "tiles", [3, 3], [split("tp", 1), split("dp", 0)], tiles)
    return valid("padded", "Padding, and one split after another", draft, [{"tp": 4}, {"tp": 1, "dp": 3}])


def _flat() -> Case:
    draft = Draft(mesh=mesh(dp=3, tp=2))

    def shards(windows: list[tuple[int, int]], halves: Sequence[Indices]) -> list[Json]:
        return [layout([2, 3], [0, 1], half, flat=window) for window in windows for half in halves]

    columns, halves = split("tp", 1, pad_to=1), [[0, 1], [2, PAD]]
    _hinted(draft, "chunk", [2, 3], [columns, flat("dp")], shards([(0, 2), (2, 4), (4, 4)], halves))
    rules = [columns, flat("dp", balanced=True)]
    _hinted(draft, "balanced", [2, 3], rules, shards([(0, 2), (2, 3), (3, 4)], halves))
    windows = [(0, 2), (2, 3), (3, 5), (5, 6), (6, 7), (7, 7)]
    _hinted(draft, "twice", [7], [flat("dp"), flat("tp")], [layout([7], flat=window) for window in windows])
    parts = [layout([], flat=window) for window in [(0, 1)] * 2 + [(1, 1)] * 4]
    _hinted(draft, "scalar", [], [flat("dp")], parts, [layout([])])
    return valid(
        "flat", "ZeRO-1 over a padded split, and two flat rules", draft, [{"dp": 5}, {"dp": 1, "tp": 3}]
    )


def _loose_hints() -> Case:
    draft = Draft(mesh=mesh(dp=2))
    finer = _rows([6], [2, PAD, 0], [1], [5, 4, 3])
    draft.tensor("finer", "U8", [6], finer, hint=hint(mesh(unused=3, ep=2), split("ep")))
    fails = hint(mesh(a=2, b=1), split("a"), split("b", chunks=[1]))  # a=1 has no rows, so it gives no shard
    draft.tensor("fails at one place", "U8", [1], hint=fails)
    draft.tensor("nothing to hold", "U8", [0], hint=hint(mesh(a=2), split("a", chunks=[5])))
    return valid("loose-hints", "Pieces finer than their shards, and meshes of their own", draft, reshards=())


def _partial() -> Case:
    draft = Draft(required_features=["partial"], mesh=mesh(tp=2)).tensor("here", "F32", [3])
    draft.tensor("half", "F32", [4, 2], _rows([4, 2], [2, 3]), hint=hint(mesh(tp=2), split("tp")), holes=True)
    draft.tensor("elsewhere", "F32", [2], [], holes=True)
    draft.per_rank("seed", mesh(tp=2), [None, ("corpus.safetensors", 1, 8, ["int", "8"])])
    draft.ask("half", layout([4, 2], [3, PAD]))
    draft.shards.append({"name": "half", "layout": layout([4, 2], [1, 2]), "answer": {"error": "incomplete"}})
    return valid("partial", "One node's part, with holes", draft, reshards=())


def _unusual_text() -> Case:
    def dump(manifest: Json) -> bytes:
        text = json.dumps(dict(reversed(manifest.items())), indent="\t", ensure_ascii=False)
        return (
            (text.replace('"format"', '"\\u0066ormat"').replace("/", "\\/") + "\n")
            .replace("\n", "\r\n")
            .encode()
        )

    draft = (
        Draft(values={}, aliases={}, hints=[], mesh=[])
        .tensor("model/\u00e9", "F32", [2])
        .tensor("b", "U8", [3])
    )
    draft.file_edited(
        edit_header=lambda header: dict(reversed(header.items())),
        edit_text=lambda text: json.dumps(json.loads(text), indent=1, ensure_ascii=False).encode() + b"   ",
    )
    return valid(
        "unusual-text", "White space, escapes, raw UTF-8, and members in any order", draft.edited(dump=dump)
    )


def _unusual_files() -> Case:
    draft = Draft(block=1 << 26, id="_A-" + "z" * 61, omitted=["model/frozen"], containers={"gaps": "list"})
    draft.file().blob("not in the manifest", b"ignored")
    draft.file().blob("nothing", b"")
    draft.file("corpus/-deep/no_entries.bin").edit_record = put("rank", value=70000)
    draft.tensor("gaps/5", "U8", [2]).tensor("gaps/2", "I8", [2])
    draft.file().edit_header = put("__metadata__", "format", value="pt")
    draft.unlisted = {"notes.txt": b"not listed", "data-0123456789abcdef/left-over.safetensors": b"\xff"}
    draft.manifest["dtypes"]["C64"] = 64
    draft.manifest["layouts"] += [layout([2]), layout([9], [4])]
    draft.manifest["placements"].append({"shape": [2], "pieces": [[1, 1]]})
    draft.manifest["hints"] = [hint(mesh(tp=2), split("tp", 5))]
    return valid("unusual-files", "Unused and repeated records, entries and files; a list with gaps", draft)


def _later_minor() -> Case:
    draft = Draft(version="1.12", later=None, extensions={"example.org": {"$any": [1.5], "x": None}})
    held = layout([4]) | {"later": 1}
    draft.tensor("new rule", "U8", [4], [held], hint=hint(mesh(tp=2), {"type": "spiral"}, split("none", 9)))
    draft.tensor("new option", "U8", [4], [held], hint=hint(mesh(tp=2), split("tp", cyclic=True)))
    draft.value("step", 3, ["int", "3"])
    for record in (draft.manifest["blocks"], draft.manifest["tensors"][0], draft.manifest["placements"][0]):
        record["later"] = {"a": 1}
    for record in (draft.manifest["values"]["step"], draft.file().described, held["pairs"][0]):
        record["later"] = "b"
    draft.file().described["version"] = "1.12"
    draft.file().edit_record = put("later", value=[])
    return valid("later-minor", "Version 1.12, with members and rules that 1.0 ignores", draft, reshards=())


def _limits() -> Case:
    axes = mesh(**{f"a{index}": 2 for index in range(15)}, last=32)
    draft = Draft(mesh=axes, extensions={"example.org": nested(254)})
    draft.tensor("\u00e9" * 2048, "U8", [0]).tensor("/".join("k" * 64), "U8", [1])
    draft.tensor("dimensions", "U8", [1] * 31 + [2]).tensor("elements", "U8", [0, 1 << 50], [])
    description = ["int", "0"]
    for _ in range(64):
        description = ["list", [description]]
    draft.value("deep", nested(64), description)
    return valid(
        "limits", "Names, shapes, meshes and nesting that just reach their limits", draft, reshards=()
    )


def _largest_manifest() -> Case:
    draft = Draft().edited(dump=lambda manifest: compact(manifest).ljust((1 << 26) - 30))
    return valid("largest-manifest", "A manifest of exactly 64 MiB", draft, reshards=())
