"""Coded files under construction, as spec/coded-files.md describes them. Nothing here checks anything.

Zstandard frames are put together by hand, so that the corpus does not depend on a library's version.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from tools.conformance.corpus import Files, Json
from tools.conformance.generate.arrays import BITS
from tools.conformance.generate.draft import BLOCK, DataFile, Draft, unchanged

RAW, PLANES, SAME, DIFFERENCE, SPARSE = range(5)
CODED, BASE = "corpus.coded", "base.safetensors"
STEP = "step-1"
"""The checkpoint's folder within a case. Shared files lie beside it."""

MAGIC = bytes.fromhex("28b52ffd")
_RAW_BLOCK, _RUN_BLOCK = 0, 1
_SHORTEST_RUN = 8  # a block's header takes 3 bytes, so shorter runs gain nothing


def u32(number: int) -> bytes:
    return number.to_bytes(4, "little")


def zstd_block(kind: int, size: int, content: bytes, last: bool) -> bytes:
    return (size << 3 | kind << 1 | last).to_bytes(3, "little") + content


def zstd_blocks(data: bytes) -> bytes:
    """Zstandard's blocks for `data`: one for each long run of a byte, and raw ones for what lies between."""
    runs = [bytes(run) for _, run in itertools.groupby(data)]
    blocks = []
    for is_long, neighbours in itertools.groupby(runs, key=lambda run: len(run) >= _SHORTEST_RUN):
        if is_long:
            blocks += [(_RUN_BLOCK, len(run), run[:1]) for run in neighbours]
        else:
            content = b"".join(neighbours)
            blocks.append((_RAW_BLOCK, len(content), content))
    return b"".join(zstd_block(*block, last=number == len(blocks)) for number, block in enumerate(blocks, 1))


def frame(data: bytes, stated_size: int | None = None) -> bytes:
    """A Zstandard frame of `data`. Its header says "one segment, with a size of 8 bytes"."""
    size = len(data) if stated_size is None else stated_size
    return MAGIC + b"\xe0" + size.to_bytes(8, "little") + zstd_blocks(data)


def bomb(stated_size: int, blocks: int) -> bytes:
    """A frame that holds 128 KiB of zeros for each 4 bytes, whatever it states. Its window is 1 MiB."""
    runs = [zstd_block(_RUN_BLOCK, 128 << 10, b"\0", last=number == blocks - 1) for number in range(blocks)]
    return MAGIC + b"\xc0\x50" + stated_size.to_bytes(8, "little") + b"".join(runs)


def part(content: bytes) -> bytes:
    return u32(len(content)) + content


def planes(integers: np.ndarray) -> bytes:
    """Each plane as a frame if that is shorter, and else as it is."""
    parts = []
    for plane in integers.view("u1").reshape(len(integers), integers.itemsize).T:
        data = plane.tobytes()
        parts.append(part(min(data, frame(data), key=len)))
    return b"".join(parts)


def differences(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The integers that stand for `new - old`, worked out one by one with Python's unbounded integers."""
    modulus = 1 << (8 * new.itemsize)
    integers = []
    for after, before in zip(new.tolist(), old.tolist(), strict=True):
        change = (after - before) % modulus
        if change < modulus // 2:
            integers.append(2 * change)
        else:
            integers.append(2 * (modulus - change) - 1)
    return np.array(integers, new.dtype)


def sparse(gaps: Sequence[int], integers: np.ndarray) -> bytes:
    return u32(len(gaps)) + planes(np.array(gaps, "<u4")) + planes(integers)


def encode(method: int, new: np.ndarray, old: np.ndarray | None) -> bytes:
    """The stored bytes of a block with the elements `new`, whose base has the elements `old`."""
    if method == RAW:
        return new.tobytes()
    if method == PLANES:
        return planes(new)
    if method == SAME:
        return b""
    if method == DIFFERENCE:
        return planes(differences(new, old))
    changed = np.flatnonzero(new != old)
    gaps = np.diff(changed, prepend=-1) - 1
    return sparse(gaps.tolist(), differences(new[changed], old[changed]))


@dataclass
class StoredBlock:
    """One row of the coded table, with its bytes. What is None is worked out from `data`."""

    method: int
    data: bytes
    plain_hash: bytes
    stored_hash: bytes | None = None
    length: int | None = None

    def hash_of_data(self) -> bytes:
        return xxh3_64_digest(self.data)


class CodedFile(DataFile):
    """The hooks of `DataFile` change the plain file, and those below the coded one."""

    def __init__(self) -> None:
        super().__init__()
        self.methods: dict[str, Sequence[int]] = {}  # by entry, for each block; the default is raw
        self.base: DataFile | None = None
        self.edit_blocks: Callable[[list[StoredBlock]], object] = (
            unchanged  # in place, before they are hashed
        )
        self.edit_coded_table = self.edit_coded_record = self.edit_coded_bytes = unchanged

    def _blocks(self, block: int, plain_table: bytes) -> list[StoredBlock]:
        blocks = []
        for key, (dtype, _, data) in self.entries.items():
            kind = f"<u{BITS.get(dtype, 8) // 8}"  # F4 has no place in BITS, and an element of it is a byte
            base = self.base.entries[key][2] if self.base and key in self.base.entries else None
            starts = range(0, len(data), block)
            for start, method in zip(starts, self.methods.get(key, [RAW] * len(starts)), strict=True):
                new = np.frombuffer(data[start : start + block], kind)
                old = np.frombuffer(base[start : start + block], kind) if method >= DIFFERENCE else None
                plain_hash = plain_table[8 * len(blocks) :][:8]
                blocks.append(StoredBlock(method, encode(method, new, old), plain_hash))
        return blocks

    def render(self, path: str, block: int) -> tuple[Json, bytes | None]:
        record, plain = super().render(path, block)
        blocks = self._blocks(block, plain[len(plain) - record["table_size"] :])
        self.edit_blocks(blocks)
        columns = [
            [each.plain_hash for each in blocks],
            [each.stored_hash or each.hash_of_data() for each in blocks],
            [u32(len(each.data) if each.length is None else each.length) for each in blocks],
            [bytes([each.method]) for each in blocks],
        ]
        table = self.edit_coded_table(b"".join(itertools.chain(*columns)))
        data = b"".join([plain[: record["header_size"]], *(each.data for each in blocks), table])
        record |= {
            "size": len(data),
            "table_size": len(table),
            "table_hash": xxh3_64_hexdigest(table),
            "coded": {"codec": "planes-zstd", "plain_size": len(plain)},
        }
        return self.edit_coded_record(record), self.edit_coded_bytes(data)


class CodedDraft(Draft):
    """A checkpoint of format 1.1. It lists the features that it uses, and renders a folder around itself."""

    def __init__(self, block: int = BLOCK, **members: Json) -> None:
        super().__init__(block, version="1.1", **members)
        self.members: dict[str, Json] = {}  # by path, `base` and `shared` for the file's record

    def _uses(self, feature: str) -> None:
        self._listed("required_features", feature)

    def coded_file(self, path: str = CODED) -> CodedFile:
        self._uses("coded")
        return self.files.setdefault(path, CodedFile())

    def coded(
        self, name: str, dtype: str, array: np.ndarray, methods: Sequence[int], path: str = CODED
    ) -> Self:
        """Add a tensor of one piece, with a method for each of its blocks."""
        self.coded_file(path).methods[f"{name}#0"] = methods
        return self.tensor(name, dtype, list(array.shape), paths=[path], array=array)

    def based_on(self, base: str = BASE, path: str = CODED) -> DataFile:
        """Make `base` the base of the file `path`, and return it."""
        self._uses("delta")
        self.coded_file(path).base = self.file(base)
        self.members.setdefault(path, {})["base"] = self._number(base)
        return self.file(base)

    def delta(
        self,
        name: str,
        dtype: str,
        old: np.ndarray,
        new: np.ndarray,
        methods: Sequence[int],
        base: str = BASE,
    ) -> Self:
        """Add the tensor `new`, with `old` as its base entry."""
        self.coded(name, dtype, new, methods)
        entry_dtype, shape, _ = self.coded_file().entries[f"{name}#0"]
        self.based_on(base).entries[f"{name}#0"] = (entry_dtype, shape, old.tobytes())
        return self

    def share(self, path: str) -> Self:
        self._uses("shared")
        self.members.setdefault(path, {})["shared"] = True
        return self

    def file_record(self, path: str, record: Json) -> Json:
        return record | self.members.get(path, {})

    def render(self) -> Files:
        placed = {}
        for path, data in super().render().items():
            is_shared = self.members.get(path, {}).get("shared") is True
            placed[path if is_shared else f"{STEP}/{path}"] = data
        return placed
