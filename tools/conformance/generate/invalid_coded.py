"""Checkpoints of format 1.1 with one fault each.

Wherever it can, a faulty block would give the right plain bytes to a reader that overlooks the fault. So the
hash of the plain bytes does not catch it, and the case shows whether the rule itself is checked.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tools.conformance.corpus import Json
from tools.conformance.generate.arrays import noise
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
    bomb,
    frame,
    part,
    planes,
    sparse,
    u32,
    zstd_blocks,
)
from tools.conformance.generate.draft import Case, Fault, flip, invalid, put
from tools.conformance.generate.valid_coded import nudged

COUNT = 400
RUNS = np.repeat(np.array([7, 9], "u1"), COUNT // 2)
OLD = noise("old", "U8", [COUNT])
_SKIPPABLE_FRAME = bytes.fromhex("502a4d18") + u32(0)
_SHARED = "shared/w.safetensors"


def cases() -> Iterator[Case]:
    for group in (_records, _tables, _lengths, _frames, _sparse_blocks, _bases, _shared_files):
        for case in group():
            yield invalid(*case)


def _coded(method: int = PLANES, block: int = 1024, **hooks: Any) -> CodedDraft:
    """One tensor of bytes, in one block, whose file has these hooks."""
    draft = CodedDraft(block).coded("w", "U8", RUNS, [method])
    vars(draft.coded_file()).update(hooks)
    return draft


def _delta(method: int, changes: dict[int, int], **fields: Any) -> CodedDraft:
    """One tensor whose block is a delta, and then has these fields."""
    draft = CodedDraft().delta("w", "U8", OLD, nudged(OLD, changes), [method])
    draft.coded_file().edit_blocks = _setting(**fields)
    return draft


def _setting(**fields: Any) -> Callable[[list[StoredBlock]], None]:
    return lambda blocks: vars(blocks[0]).update(fields)


def _stored(data: bytes, method: int = PLANES) -> CodedDraft:
    """The tensor `RUNS`, with other stored bytes under a right hash."""
    return _coded(method, edit_blocks=_setting(data=data))


def _manifest(draft: CodedDraft, *path: str | int, value: Json) -> CodedDraft:
    return draft.edited(edit_manifest=put(*path, value=value))


def _records() -> Iterator[Fault]:
    yield "COD-1", "coded-not-listed", _manifest(_coded(), "required_features", value=[])
    yield "COD-1", "delta-not-listed", _manifest(_delta(SAME, {}), "required_features", value=["coded"])
    yield "COD-1", "shared-not-listed", _manifest(_shared(), "required_features", value=[])
    yield "COD-2", "codec", _manifest(_coded(), "files", 0, "coded", "codec", value="planes-lz4"), "too_new"
    yield "COD-3", "block-size", _coded(block=1 << 21)
    yield "MAN-4", "coded-null", _manifest(_coded(), "files", 0, "coded", value=None)
    yield "MAN-4", "codec-not-a-string", _manifest(_coded(), "files", 0, "coded", "codec", value=1)
    yield "MAN-4", "no-plain-size", _manifest(_coded(), "files", 0, "coded", "plain_size", value=...)
    yield "MAN-4", "base-not-an-integer", _manifest(_delta(SAME, {}), "files", 0, "base", value=True)
    yield "MAN-4", "shared-not-a-boolean", _manifest(_shared(), "files", 0, "shared", value=1)
    yield "MAN-5", "base", _manifest(_delta(SAME, {}), "files", 0, "base", value=2)


def _tables() -> Iterator[Fault]:
    yield "COD-4", "table-size", _coded(edit_coded_table=lambda table: table + b"\0")
    yield "COD-4", "table-hash", _coded(edit_coded_record=put("table_hash", value="0" * 16))
    yield "COD-4", "header-hash", _coded(edit_coded_record=put("header_hash", value="0" * 16))
    yield "COD-4", "short", _coded(edit_coded_bytes=lambda data: data[:-1])

    def longer(record: Json) -> Json:
        return put("coded", "plain_size", value=record["coded"]["plain_size"] + 1)(record)

    yield "COD-5", "plain-size", _coded(edit_coded_record=longer)
    yield "COD-5", "gap", _coded(stray=b"\0")
    yield "COD-5", "table-entry", _coded(edit_table=lambda table: table * 2)
    doubled = _coded(edit_table=lambda table: table * 2, edit_blocks=lambda blocks: blocks.append(blocks[0]))
    yield "COD-5", "too-many-rows", doubled
    yield "COD-5", "too-few-rows", _coded(edit_table=lambda _: b"", edit_blocks=list.clear)
    yield "COD-5", "entry-shape", _coded(edit_header=put("w#0", "shape", value=[2, COUNT // 2]))

    def with_spare_byte(blocks: list[StoredBlock]) -> None:
        block = blocks[0]
        block.length, block.stored_hash = len(block.data), block.hash_of_data()
        block.data += b"\0"

    yield "COD-6", "spare-byte", _coded(edit_blocks=with_spare_byte)
    yield "COD-6", "length-past-the-end", _coded(edit_blocks=_setting(length=2**32 - 1))
    yield "COD-6", "method", _coded(RAW, edit_blocks=_setting(method=5))
    yield "COD-7", "stored-hash", _coded(edit_blocks=_setting(stored_hash=b"\1" * 8))
    yield "COD-7", "stored-hash-of-raw", _coded(RAW, edit_blocks=_setting(stored_hash=b"\1" * 8))
    yield "COD-7", "stored-hash-of-same", _delta(SAME, {}, stored_hash=b"\1" * 8)
    yield "COD-7", "flipped-bit", _coded(edit_coded_bytes=flip(-22))
    yield "COD-7", "other-plain-bytes", _stored(planes(RUNS[::-1].copy()))
    yield "COD-7", "not-the-same", _delta(SAME, {3: 1})


def _lengths() -> Iterator[Fault]:
    yield "COD-8", "raw-short", _stored(RUNS.tobytes()[:-1], RAW)
    yield "COD-8", "raw-long", _stored(RUNS.tobytes() + b"\0", RAW)
    yield "COD-8", "same-with-bytes", _delta(SAME, {}, data=b"\0")
    yield "COD-8", "planes-longer-than-plain", _stored(part(RUNS.tobytes()))
    yield (
        "COD-8",
        "sparse-longer-than-plain",
        _delta(SPARSE, {index: index % 7 + 1 for index in range(COUNT)}),
    )
    yield "COD-9", "after-the-planes", _stored(planes(RUNS) + b"\0")
    yield "COD-9", "no-bytes", _stored(b"")
    yield "COD-9", "part-cut-short", _stored(u32(len(frame(RUNS.tobytes())) + 1) + frame(RUNS.tobytes()))
    one_plane = CodedDraft().coded("w", "U16", RUNS.astype("<u2"), [PLANES])
    one_plane.coded_file().edit_blocks = _setting(data=planes(RUNS))
    yield "COD-9", "plane-missing", one_plane
    yield "COD-9", "after-the-differences", _delta(DIFFERENCE, {}, data=planes(RUNS * 0) + b"\0")
    yield "COD-9", "after-the-sparse", _delta(SPARSE, {0: 1}, data=sparse([0], np.array([2], "u1")) + b"\0")


def _frames() -> Iterator[Fault]:
    data = RUNS.tobytes()
    frames = {
        "empty": b"",
        "not-a-frame": b"\7" * 20,
        "cut-frame": frame(data)[:-1],
        "byte-after-frame": frame(data) + b"\0",
        "empty-frame-after-frame": frame(data) + MAGIC + bytes.fromhex("2000010000"),
        "skippable-frame-before": _SKIPPABLE_FRAME + frame(data),
        "skippable-frame-after": frame(data) + _SKIPPABLE_FRAME,
        "two-frames": frame(data[:100]) + frame(data[100:]),
        "no-content-size": MAGIC + b"\x00\x50" + zstd_blocks(data),
        "dictionary": MAGIC + b"\xa1\x01" + u32(COUNT) + zstd_blocks(data),
        "frame-checksum": MAGIC + b"\xa4" + u32(COUNT) + zstd_blocks(data) + b"\0\0\0\0",
        "states-more": frame(data + b"\0"),
        "states-less": frame(data[:-1]),
        "holds-less": frame(data[:-1], COUNT),
        "holds-more": frame(data + b"\0", COUNT),
        "states-a-terabyte": bomb(1 << 40, 1),
        "honest-bomb": bomb(90 * (128 << 10), 90),
        "lying-bomb": bomb(COUNT, 90),
    }
    for name, content in frames.items():
        yield "COD-10", name, _stored(part(content))
    # The one gap's planes are 1 byte each, and a frame of that byte is longer.
    gaps = part(frame(b"\0")) + part(b"\0") * 3
    yield "COD-10", "longer-than-its-plane", _delta(SPARSE, {0: 1}, data=u32(1) + gaps + part(b"\2"))


def _sparse_blocks() -> Iterator[Fault]:
    def listing(gaps: list[int], integers: list[int], changes: dict[int, int]) -> CodedDraft:
        return _delta(SPARSE, changes, data=sparse(gaps, np.array(integers, "u1")))

    yield "COD-11", "none-listed", _delta(SPARSE, {}, data=u32(0) + part(b"") * 5)
    yield "COD-11", "more-than-all", listing([0] * (COUNT + 1), [0] * (COUNT + 1), {})
    huge = 2**32 - 1
    yield "COD-11", "huge-count", _delta(SPARSE, {}, data=u32(huge) + part(bomb(huge, 1)) * 5)
    yield "COD-11", "index-past-the-end", listing([0, COUNT - 1], [2, 0], {0: 1})
    yield "COD-11", "index-wraps-at-32-bits", listing([5, 2**32 - 2], [2, 2], {5: 1, 4: 1})


def _bases() -> Iterator[Fault]:
    plain = CodedDraft(required_features=["delta"]).tensor("w", "U8", [2])
    plain.file(BASE)
    yield "COD-12", "not-coded", _manifest(plain, "files", 0, "base", value=1)
    own = _coded()
    own.based_on(CODED)
    yield "COD-12", "its-own-base", own
    chain = CodedDraft()
    chain.coded_file("base.coded")
    chain.delta("w", "U8", OLD, OLD, [SAME], "base.coded").based_on(BASE, "base.coded")
    yield "COD-12", "chain", chain

    def with_base_entry(key: str, dtype: str, data: bytes) -> CodedDraft:
        draft = _delta(SAME, {})
        draft.file(BASE).entries = {key: (dtype, [len(data)], data)}
        return draft

    yield "COD-13", "no-base", _coded(SAME)
    yield "COD-13", "other-key", with_base_entry("v#0", "U8", OLD.tobytes())
    yield "COD-13", "other-dtype", with_base_entry("w#0", "I8", OLD.tobytes())
    yield "COD-13", "other-size", with_base_entry("w#0", "U8", OLD.tobytes() + b"\0")
    unhashed = _delta(SAME, {})
    unhashed.file(BASE).edit_table = lambda table: table[::-1]
    yield "COD-13", "base-block-hash", unhashed
    missing = _delta(SAME, {})
    missing.file(BASE).edit_bytes = lambda _: None
    yield "FILE-1", "base-missing", missing


def _shared(path: str = _SHARED) -> CodedDraft:
    return CodedDraft().tensor("w", "U8", [2], paths=[path]).share(path)


def _shared_files() -> Iterator[Fault]:
    yield "COD-14", "in-another-step", _shared("step-0/w.safetensors")
    yield "COD-14", "prefix-alone", _shared("shared-too/w.safetensors")
    yield (
        "COD-14",
        "dots",
        _manifest(_shared("w.safetensors"), "files", 0, "path", value="shared/../w.safetensors"),
    )

    def listed_twice(manifest: Json) -> Json:
        return manifest | {"files": [*manifest["files"], manifest["files"][0] | {"shared": False}]}

    yield "COD-14", "path-twice", _shared().edited(edit_manifest=listed_twice)
    moved_out = _shared()
    moved_out.members[_SHARED] = {}
    yield "FILE-1", "shared-inside-the-step", _manifest(moved_out, "files", 0, "shared", value=True)
