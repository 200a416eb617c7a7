"""The case with offsets past 4 GiB. It is made on demand, as a sparse file."""

from pathlib import Path

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from tools.conformance.answers import expect
from tools.conformance.corpus import Json
from tools.conformance.generate.arrays import layout, noise
from tools.conformance.generate.draft import FILE, Draft, compact, seal
from tools.conformance.session import Session

NAME = "large/past-4-gib"
ROLES = ("reader", "tensor-reader")

_BLOCK = 1 << 20
_BIG = (1 << 32) + 2 * _BLOCK
# The blocks of the tensor "big" that are not zero: its first, where a wrapped offset would land, the two
# on either side of 2^32, and its last.
_FILLED = {
    start: noise(f"block at {start}", "U8", [_BLOCK]).tobytes()
    for start in (0, (1 << 32) - _BLOCK, 1 << 32, _BIG - _BLOCK)
}
_AFTER = noise("after", "U16", [2, 3]).tobytes()


def write(folder: Path) -> None:
    """One data file: the U8 tensor "big", and behind it the U16 tensor "after"."""
    zeros = xxh3_64_digest(bytes(_BLOCK))
    hashes = [xxh3_64_digest(_FILLED[at]) if at in _FILLED else zeros for at in range(0, _BIG, _BLOCK)]
    table = b"".join(hashes) + xxh3_64_digest(_AFTER)
    layouts = [_window(0, _BIG), layout([2, 3])]
    described = {"version": "1.0", "layouts": layouts, "pieces": {"big#0": 0, "after#0": 1}}
    end = _BIG + len(_AFTER)
    text = compact(
        {
            "__metadata__": {"shardfmt": compact(described).decode()},
            "big#0": {"dtype": "U8", "shape": [_BIG], "data_offsets": [0, _BIG]},
            "after#0": {"dtype": "U16", "shape": [2, 3], "data_offsets": [_BIG, end]},
            "__checksums__": {"dtype": "U8", "shape": [len(table)], "data_offsets": [end, end + len(table)]},
        }
    )
    header = len(text).to_bytes(8, "little") + text
    folder.mkdir(parents=True)
    with open(folder / FILE, "wb") as file:
        file.write(header)
        for start, data in [*_FILLED.items(), (_BIG, _AFTER + table)]:
            file.seek(len(header) + start)
            file.write(data)
    record = {
        "path": FILE,
        "size": len(header) + end + len(table),
        "header_size": len(header),
        "header_hash": xxh3_64_hexdigest(header),
        "table_size": len(table),
        "table_hash": xxh3_64_hexdigest(table),
    }
    manifest = Draft(
        _BLOCK,
        dtypes={"U8": 8, "U16": 16},
        files=[record],
        layouts=layouts,
        placements=[{"shape": [_BIG], "pieces": [[0, 0]]}, {"shape": [2, 3], "pieces": [[1, 0]]}],
        tensors=[
            {"name": "big", "dtype": "U8", "placement": 0},
            {"name": "after", "dtype": "U16", "placement": 1},
        ],
    ).manifest
    (folder / "manifest.json").write_bytes(seal(compact(manifest)))


def test(role: str, session: Session, folder: Path) -> None:
    write(folder)
    if role == "tensor-reader":
        after = {"name": "after", "dtype": "U16", "shape": [2, 3], "data": _AFTER.hex()}
        request = {"op": "tensors", "path": str(folder), "names": ["after"]}
        expect(session, request, {"ok": {"tensors": [after], "aliases": {}}})
        return
    across = _FILLED[(1 << 32) - _BLOCK][-8:] + _FILLED[1 << 32][:8]
    for name, wanted, data in [
        ("after", layout([2, 3]), _AFTER),
        ("big", _window((1 << 32) - 8, (1 << 32) + 8), across),
        ("big", _window(_BIG - 16, _BIG), _FILLED[_BIG - _BLOCK][-16:]),
    ]:
        request = {"op": "shard", "path": str(folder), "name": name, "layout": wanted}
        expect(session, request, {"ok": {"shape": wanted["local_shape"], "data": data.hex()}})


def _window(start: int, stop: int) -> Json:
    """The layout of a range of "big"."""
    pair = {"local": [[0, stop - start]], "global": [[start, stop]]}
    return {"unsharded_shape": [_BIG], "local_shape": [stop - start], "pairs": [pair]}
