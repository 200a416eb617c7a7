"""Data files with one fault each."""

from collections.abc import Iterator
from typing import Any

from tools.conformance.corpus import Json
from tools.conformance.generate.arrays import layout
from tools.conformance.generate.draft import Case, Draft, Fault, compact, flip, invalid, one_tensor, put


def cases() -> Iterator[Case]:
    for group in (_bytes, _headers, _entries, _tables):
        for case in group():
            yield invalid(*case)


def _edited(**hooks: Any) -> Draft:
    return one_tensor().file_edited(**hooks)


def _header(*path: str | int, value: Json) -> Draft:
    return _edited(edit_header=put(*path, value=value))


def _extra(dtype: str, shape: list[int], data: bytes) -> Draft:
    """With an entry that the manifest does not mention."""
    draft = one_tensor()
    draft.file().entries["extra"] = (dtype, shape, data)
    return draft


def _described(*path: str | int, value: Json) -> Draft:
    draft = one_tensor()
    return draft.file_edited(described=put(*path, value=value)(draft.file().described))


def _bytes() -> Iterator[Fault]:
    yield "FILE-1", "missing", _edited(edit_bytes=lambda _: None)
    yield "FILE-1", "short", _edited(edit_bytes=lambda data: data[:-1])
    yield "FILE-1", "long", _edited(edit_bytes=lambda data: data + b"\0")
    yield "FILE-2", "hash", _edited(edit_record=put("header_hash", value="0" * 16))
    yield "FILE-3", "hash", _edited(edit_record=put("table_hash", value="0" * 16))
    yield "LIM-1", "header", _edited(edit_text=lambda text: text.ljust((1 << 26) - 7))


def _headers() -> Iterator[Fault]:
    repeated = b',"__metadata__":' + compact({"shardfmt": compact(one_tensor().file().described).decode()})
    yield "JSON-2", "header", _edited(edit_text=lambda text: text[:-1] + repeated + b"}")
    yield "FILE-4", "length", _edited(edit_text=lambda text: text + b" ", edit_prefix=lambda size: size - 1)
    yield "FILE-4", "leading-space", _edited(edit_text=lambda text: b" " + text)
    yield "FILE-5", "size", _extra("U16", [2], b"abc")
    yield "FILE-5", "no-shape", _header("w#0", "shape", value=...)
    yield "FILE-5", "float-offset", _header("w#0", "data_offsets", value=[0.0, 12])
    yield "FILE-6", "gap", _edited(stray=b"\0")
    overlap = _extra("U8", [12], b"")
    overlap.file_edited(
        edit_header=put("extra", "data_offsets", value=[0, 12]), edit_table=lambda table: table * 2
    )
    yield "FILE-6", "overlap", overlap
    past = _extra("U8", [0], b"").file_edited(edit_header=put("extra", "data_offsets", value=[99, 99]))
    yield "FILE-6", "past-the-end", past
    yield "FILE-7", "no-description", _header("__metadata__", value={})
    yield "FILE-7", "not-a-string", _header("__metadata__", "step", value=1)
    yield "FILE-7", "no-version", _described("version", value=...)
    yield "FILE-7", "no-such-entry", _described("pieces", "v#0", value=0)
    yield "TYPE-4", "manifest-code", _extra("F4_X2", [1], b"\0")
    yield "TYPE-4", "odd-row", _extra("F4", [2, 1], b"\0")


def _entries() -> Iterator[Fault]:
    yield "FILE-8", "piece", one_tensor().edited(edit_manifest=put("tensors", 0, "name", value="v"))
    yield "FILE-8", "value", one_tensor(values={"v": {"file": 0}})
    yield "FILE-8", "attachment", one_tensor(attachments={"a": 0})
    yield "FILE-9", "dtype", _header("w#0", "dtype", value="I16")
    yield "FILE-9", "shape", _header("w#0", "shape", value=[3, 2])
    yield "FILE-9", "no-layout", _described("pieces", value={})
    swapped = Draft().tensor("w", "U8", [2], [layout([2], [0]), layout([2], [1])])
    swapped.manifest["placements"][0]["pieces"].reverse()
    yield "FILE-9", "parts-swapped", swapped
    value = Draft().value_in_file("v", b"12").file_edited(edit_header=put("v#value0", "dtype", value="I8"))
    yield "FILE-10", "dtype", value
    attached = Draft().attachment("a", b"12").file_edited(edit_header=put("a#file", "shape", value=[1, 2]))
    yield "FILE-10", "dimensions", attached


def _tables() -> Iterator[Fault]:
    yield "FILE-12", "dtype", _header("__checksums__", "dtype", value="I8")
    yield (
        "FILE-12",
        "other-key",
        _edited(edit_text=lambda text: text.replace(b"__checksums__", b"__hashes__")),
    )
    yield "FILE-13", "too-many", _edited(edit_table=lambda table: table * 2)
    yield "FILE-13", "too-few", _edited(edit_table=lambda _: b"")
    yield "FILE-14", "data", _edited(edit_bytes=flip(-9))
    yield "FILE-14", "little-endian", _edited(edit_table=lambda table: table[::-1])
    yield "FILE-14", "last-block", Draft().tensor("w", "U8", [1025]).file_edited(edit_bytes=flip(-17))
    yield "FILE-14", "unlisted-entry", _extra("U8", [1], b"\0").file_edited(edit_bytes=flip(-17))
    yield "FILE-14", "attachment", Draft().attachment("a", b"12").file_edited(edit_bytes=flip(-9))
