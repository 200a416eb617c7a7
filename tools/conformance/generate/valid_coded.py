"""Valid checkpoints of format 1.1: each method, width of element and kind of base."""

from collections.abc import Iterator

import numpy as np

from tools.conformance.corpus import Json
from tools.conformance.generate.arrays import BITS, layout, noise
from tools.conformance.generate.coded_draft import (
    BASE,
    CODED,
    DIFFERENCE,
    MAGIC,
    PLANES,
    RAW,
    SAME,
    SPARSE,
    CodedDraft,
    StoredBlock,
    frame,
    part,
    sparse,
    zstd_blocks,
)
from tools.conformance.generate.draft import BLOCK, Case, hint, mesh, put, split, valid

WIDTHS = ("U8", "BF16", "F32", "I64")

# What libzstd makes of `_skewed_bytes` at level 19: Huffman-coded literals, a match, and a checksum.
_LIBRARY_FRAME = bytes.fromhex(
    "28b52ffd24c0f500000204058211107fc2d9839291f78d54a44015dc993101010100401fd21005ab6e8f83"
)


def cases() -> Iterator[Case]:
    yield _planes()
    yield _frames()
    yield _blocks_and_pieces()
    yield _blobs()
    yield _largest_block()
    yield from map(_deltas, WIDTHS)
    yield _wrapping()
    yield _coded_base()
    yield _base_in_use()
    yield _shared()
    yield _members_without_features()


def codable(seed: str, dtype: str, count: int) -> np.ndarray:
    """Noise whose most significant bytes come in two long runs, as a float's exponents nearly do."""
    array = noise(seed, dtype, [count]).copy()
    highest = array.view("u1").reshape(count, array.itemsize)[:, -1]
    highest[count // 8 :] = 1
    highest[count // 2 :] = 0
    return array


def nudged(array: np.ndarray, changes: dict[int, int]) -> np.ndarray:
    """A copy with a number, which may be negative, added at each index."""
    result = array.copy()
    for index, change in changes.items():
        result[index] = (int(array[index]) + change) % (1 << 8 * array.itemsize)
    return result


def _flat_window(draft: CodedDraft, name: str, start: int, stop: int) -> None:
    draft.ask(name, layout(list(draft.arrays[name].shape), flat=(start, stop)))


def _planes() -> Case:
    draft = CodedDraft()
    for dtype in BITS:
        draft.coded(dtype, dtype, codable(dtype, dtype, 100), [PLANES])
    return valid("coded-planes", "Planes for every dtype, some as frames and some as they are", draft)


def _skewed_bytes() -> np.ndarray:
    return np.tile(noise("huffman", "U8", [64]) & 3, 3)


def _frames() -> Case:
    runs = np.repeat(np.array([7, 9], "u1"), 150)
    blocks = zstd_blocks(runs.tobytes())
    # A header is a byte of flags, and then those of a window, a dictionary's id and a size that it calls for.
    frames = {
        "library": (_skewed_bytes(), _LIBRARY_FRAME),
        "size of 2 bytes": (runs, MAGIC + b"\x60" + (300 - 256).to_bytes(2, "little") + blocks),
        "window": (runs, MAGIC + b"\x80\x50" + (300).to_bytes(4, "little") + blocks),
        "dictionary 0": (runs, MAGIC + b"\xa1\x00" + (300).to_bytes(4, "little") + blocks),
    }
    draft = CodedDraft()
    for name, (array, _) in frames.items():
        draft.coded(name, "U8", array, [PLANES])
    # A plane whose length is M is the bytes themselves, even if those are a frame.
    inner = np.frombuffer(frame(bytes(200)).ljust(100, b"\1"), "u1")
    draft.coded("looks like a frame", "U16", inner.astype("<u2"), [PLANES])

    def edit(stored: list[StoredBlock]) -> None:
        for block, (_, content) in zip(stored, frames.values(), strict=False):
            block.data = part(content)
        stored[-1].data = part(inner.tobytes()) + part(frame(bytes(100)))

    draft.coded_file().edit_blocks = edit
    return valid("coded-frames", "Zstandard frames with various headers, one of them from libzstd", draft)


def _blocks_and_pieces() -> Case:
    draft = CodedDraft(mesh=mesh(tp=2))
    array = np.concatenate([codable("a", "BF16", 512), noise("b", "BF16", [512]), codable("c", "BF16", 90)])
    draft.coded("blocks", "BF16", array, [PLANES, RAW, PLANES])
    draft.tensor("empty", "F32", [0, 3], [layout([0, 3])], [CODED])
    draft.tensor("scalar", "F64", [], paths=[CODED])
    halves = [layout([20, 10], range(20), range(5)), layout([20, 10], range(20), range(5, 10))]
    columns, rule = codable("d", "F32", 200).reshape(20, 10), hint(mesh(tp=2), split("tp", 1))
    draft.tensor("columns", "F32", [20, 10], halves, [CODED, "plain.safetensors"], rule, array=columns)
    draft.coded_file().methods["columns#0"] = [PLANES]
    draft.coded_file("nothing.coded")
    for start, stop in [(0, 1), (511, 513), (1000, 1114)]:
        _flat_window(draft, "blocks", start, stop)
    draft.ask("columns", layout([20, 10], [3, 19], [4, 5]))
    about = "Raw and coded blocks in one entry, a short last block, and plain and coded files side by side"
    return valid("coded-blocks", about, draft, reshards=[{"tp": 5}])


def _blobs() -> Case:
    draft = CodedDraft()
    draft.coded_file().methods = {"text#value0": [PLANES], "notes#file": [PLANES, RAW], "same#file": [SAME]}
    draft.value_in_file("text", b'"%s"' % (b"x" * 200), ["str", "x" * 200], CODED)
    draft.attachment("notes", b"-" * BLOCK + b"end", CODED).attachment("same", b"as before", CODED)
    draft.based_on().blob("same#file", b"as before")
    return valid("coded-blobs", "A value and attachments in a coded file", draft)


def _largest_block() -> Case:
    draft = CodedDraft(1 << 20).coded("w", "U16", codable("w", "U16", 600), [PLANES])
    return valid("coded-largest-block", "The largest block size that may be coded", draft)


def _deltas(dtype: str) -> Case:
    each = BLOCK * 8 // BITS[dtype]
    # The blocks: unchanged; changed a little all over; changed at both ends; new; and a short one.
    old = noise("old", dtype, [4 * each + 50])
    small = {each + index: -3 for index in range(each)} | {each + 5: 100, each + 6: 0}
    new = nudged(old, small | {2 * each: -1, 2 * each + 1: 2, 3 * each - 1: -77, 4 * each + 20: 1})
    new[3 * each : 4 * each] = codable("new", dtype, each)
    draft = CodedDraft().delta("w", dtype, old, new, [SAME, DIFFERENCE, SPARSE, PLANES, SPARSE])
    _flat_window(draft, "w", each - 1, 2 * each + 2)
    _flat_window(draft, "w", 4 * each + 19, 4 * each + 22)
    return valid(f"delta-{dtype.lower()}", f"Each kind of delta for {dtype}, against a plain base", draft)


def _wrapping() -> Case:
    draft = CodedDraft()
    for dtype in (*WIDTHS, "F4_X2", "C64"):
        half = 1 << (BITS[dtype] - 1)
        old = np.zeros(128, f"<u{BITS[dtype] // 8}")
        old[:4] = [0, 2 * half - 1, 5, 5]
        new = nudged(old, {0: -1, 1: 1, 2: -half, 3: half - 1})
        draft.delta(f"{dtype} difference", dtype, old, new, [DIFFERENCE])
        draft.delta(f"{dtype} sparse", dtype, old, new, [SPARSE])
    # The last block lists all its elements, one with a difference of zero.
    old = noise("all", "U16", [200])
    draft.delta("all listed", "U16", old, nudged(old, dict.fromkeys(range(1, 200), 1)), [SPARSE])

    def list_all(stored: list[StoredBlock]) -> None:
        stored[-1].data = sparse([0] * 200, np.array([0] + [2] * 199, "<u2"))

    draft.coded_file().edit_blocks = list_all
    return valid("delta-wrapping", "Differences that wrap around, the largest ones, and K equal to N", draft)


def _coded_base() -> Case:
    draft, path = CodedDraft(), "base.coded"
    base = draft.coded_file(path)
    base.blob("unused#file", b"moves the other blocks of the base")
    old = np.concatenate([codable("a", "F32", 256), noise("b", "F32", [256]), codable("c", "F32", 100)])
    new = nudged(old, {300: 1, 520: -1})
    draft.coded("new", "U8", noise("new", "U8", [3]), [RAW])
    draft.delta("w", "F32", old, new, [SAME, SPARSE, DIFFERENCE], path)
    base.methods["w#0"] = [PLANES, RAW, PLANES]
    base.entries["w#0"] = ("F32", [2, 306], old.tobytes())
    _flat_window(draft, "w", 519, 521)
    about = "A coded base that is listed first, whose entry has another place and shape"
    return valid("delta-coded-base", about, draft)


def _base_in_use() -> Case:
    old = noise("old", "U16", [200])
    draft = CodedDraft().delta("w", "U16", old, nudged(old, {7: 1}), [SPARSE])
    draft.tensor("frozen", "U16", [5], paths=[BASE])
    # Neither of these has a base entry, which does no harm since neither has a delta.
    draft.coded("retyped", "I16", codable("a", "I16", 100), [PLANES]).coded("grown", "U16", old, [RAW])
    draft.file(BASE).entries |= {"retyped#0": ("U16", [100], bytes(200)), "grown#0": ("U16", [1], bytes(2))}
    other = draft.coded_file("other.coded")
    draft.coded("v", "U16", old, [SAME], "other.coded").based_on(BASE, "other.coded")
    draft.file(BASE).entries["v#0"] = other.entries["v#0"]
    return valid("delta-base-in-use", "A base of two files, which also holds a piece of its own", draft)


def _shared() -> Case:
    plain, coded, base = "shared/a/plain.safetensors", "shared/b.coded", "shared/a/base.safetensors"
    old = noise("old", "F16", [200])
    draft = CodedDraft().delta("w", "F16", old, nudged(old, {199: -2}), [SPARSE], base)
    draft.tensor("frozen", "I32", [3], paths=[plain]).attachment("config", b"{}", plain)
    draft.coded("packed", "F32", codable("packed", "F32", 100), [PLANES], coded)
    draft.share(plain).share(coded).share(base)
    draft.tensor("own", "U8", [2], paths=["shared/own.safetensors"])
    draft.members["shared/own.safetensors"] = {"shared": False}
    return valid("shared", "Shared files that are plain, coded and a base, and one that is not shared", draft)


def _members_without_features() -> Case:
    draft = CodedDraft().tensor("w", "U16", [2, 3])
    ignored: Json = {"coded": "not a record", "base": 7, "shared": True}
    draft.file().edit_record = lambda record: record | ignored
    draft.edit_manifest = put("version", value="1.0")
    return valid("members-without-features", "Members of 1.1 mean nothing without their features", draft)
