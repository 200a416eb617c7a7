"""States whose every value tells its step, and ways to look at a run without the manager."""

import json
import warnings
from contextlib import contextmanager

import torch
from xxhash import xxh3_64_hexdigest

import shardfmt as sf

ROWS = 7


def whole(step):
    return torch.arange(ROWS * 3, dtype=torch.float32).reshape(ROWS, 3) + 100 * step


def state_at(step, rank=0, size=1):
    rows = whole(step).chunk(size)[rank].clone()
    layout = sf.Mesh(tp=size).layout((ROWS, 3), sf.Split("tp", 0), rank=rank)
    return {"model": {"w": sf.Shard(rows, layout)}, "extra": {"m": torch.full((2,), 1.0 * step)}, "at": step}


def held_by(state, rank=0, size=1):
    """The step that a state was made for. All of it must agree."""
    step = state["at"]
    assert torch.equal(state["model"]["w"].tensor, whole(step).chunk(size)[rank])
    assert state["extra"]["m"].tolist() == [step, step]
    return step


def save_all(manager, *steps, rank=0, size=1):
    for step in steps:
        manager.save(step, state_at(step, rank, size))


def resumed(root, rank=0, size=1, **options):
    """The step that a restarted job gets, and the step that its data was made for."""
    state = state_at(-1, rank, size)
    step = sf.CheckpointManager(root, **options).restore_or_initialize(state)
    return step, held_by(state, rank, size)


def committed(root):
    return sorted(path.parent.name for path in root.glob("*/manifest.json"))


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def data_file(folder):
    return max(folder.glob("data-*/*model*"))


def flip(path, at=-20):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@contextmanager
def heard():
    """Collects the text of each warning."""
    texts = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: texts.append(str(message))
        yield texts


def sealed(record):
    body = json.dumps({key: value for key, value in record.items() if key != "checksum"}).encode()[1:]
    return b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(body).encode(), body)


def reseal(folder, change):
    """Lets `change` edit a checkpoint's manifest, and makes its checksum hold again."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    change(manifest)
    (folder / "manifest.json").write_bytes(sealed(manifest))
