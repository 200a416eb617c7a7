"""Random changes to checkpoints of format 1.1. Their hashes are made anew, so they reach the decoder."""

import random
from collections.abc import Callable
from functools import partial

from tools import mutations
from tools.conformance.corpus import Json
from tools.conformance.generate.coded_draft import MAGIC, CodedDraft, CodedFile, StoredBlock, bomb, part, u32
from tools.conformance.generate.draft import DataFile

_U32S = [0, 1, 2, 3, 4, 255, 256, 1023, 1024, 1025, 2**20, 2**31 - 1, 2**31, 2**32 - 1]
_STATED_SIZES = [0, 1, 100, 128, 256, 512, 1024, 2**20, 2**32, 2**40, 2**63, 2**64 - 1]
_MEMBERS = {"base": [0, 1, 2, 9, -1, None], "shared": [True, False, 0], "coded": [{}, None]}


def change(draft: CodedDraft, rng: random.Random) -> None:
    """Make one change, which takes effect when the draft is rendered."""
    coded = [file for file in draft.files.values() if isinstance(file, CodedFile)]
    file = rng.choice(coded)
    kind = rng.choice(["block"] * 8 + ["table", "header", "record", "member", "feature", "base"])
    if kind == "block":
        file.edit_blocks = partial(_change_a_block, file.edit_blocks, rng=rng)
    elif kind == "table":
        file.edit_coded_table = partial(_changed_bytes, rng=rng)
    elif kind == "header":
        rng.choice(list(draft.files.values())).edit_text = partial(mutations.json_text, rng=rng)
    elif kind == "record":
        file.edit_coded_record = lambda record: record | {"coded": mutations.tree(record["coded"], rng)}
    elif kind == "member":
        member = rng.choice(list(_MEMBERS))
        draft.members.setdefault(rng.choice(list(draft.files)), {})[member] = rng.choice(_MEMBERS[member])
    elif kind == "feature":
        features = set(draft.manifest["required_features"]) ^ {rng.choice(["coded", "delta", "shared"])}
        draft.manifest["required_features"] = sorted(features)
    else:
        _change_an_entry(rng.choice(list(draft.files.values())), rng)


def _change_a_block(
    first_edit: Callable[[list[StoredBlock]], object], blocks: list[StoredBlock], rng: random.Random
) -> None:
    """Change one block, after the edit that the draft already had."""
    first_edit(blocks)
    if not blocks:
        return
    block, other = rng.choice(blocks), rng.choice(blocks)
    kind = rng.choice(["bytes", "bytes", "number", "frame header", "bomb", "method", "borrow", "drop"])
    frames = [at for at in range(len(block.data)) if block.data.startswith(MAGIC, at)]
    if kind == "method":
        block.method = rng.choice([0, 1, 2, 3, 4, 5, 255])
    elif kind == "borrow":
        block.method, block.data = rng.choice([block.method, other.method]), other.data
    elif kind == "drop":
        block.data = block.data[: rng.choice([0, 4, len(block.data) // 2, len(block.data) - 1])]
    elif kind == "number":  # K and the first L lie at the start, and an L before each frame
        at = rng.choice([0, 4, *(start - 4 for start in frames)])
        old = int.from_bytes(block.data[at : at + 4], "little")
        new = rng.choice([old - 1, old + 1, rng.choice(_U32S)]) % 2**32
        block.data = block.data[:at] + u32(new) + block.data[at + 4 :]
    elif kind == "frame header" and frames:
        at = rng.choice(frames) + rng.randrange(4, 16)
        block.data = block.data[:at] + rng.randbytes(1) + block.data[at + 1 :]
    elif kind == "bomb" and frames:
        at = rng.choice(frames)
        end = at + int.from_bytes(block.data[at - 4 : at], "little")
        replacement = bomb(rng.choice(_STATED_SIZES), rng.choice([1, 10, 100]))
        block.data = block.data[: at - 4] + part(replacement) + block.data[end:]
    else:
        block.data = _changed_bytes(block.data, rng)


def _changed_bytes(data: bytes, rng: random.Random) -> bytes:
    if data and rng.random() < 0.6:
        at = rng.randrange(len(data))
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    at = rng.randint(0, len(data))
    return data[:at] + rng.randbytes(rng.choice([0, 1, 21])) + data[at + rng.choice([0, 1, 21]) :]


def _change_an_entry(file: DataFile, rng: random.Random) -> None:
    """Give an entry another key or dtype in the header alone, so that a delta may lose its base entry."""
    if not file.entries:
        return
    key, dtype = rng.choice(list(file.entries)), rng.choice(["U8", "I8", "I16", "U32", "U64", None])

    def edit(header: Json) -> Json:
        if dtype is None:
            header[f"other {key}"] = header.pop(key)
        else:
            header[key]["dtype"] = dtype
        return header

    file.edit_header = edit
