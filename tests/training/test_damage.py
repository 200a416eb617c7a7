import errno
import os
import shutil

import pytest
import torch

import shardfmt as sf
from shardfmt.format.manifest import seal, unseal
from tests.tensors import assert_same, random_tensor


def state(seed):
    return {"model": {"w": random_tensor((3, 5), seed=seed)}, "own": sf.PerRank(seed), "step": seed}


@pytest.fixture
def saved(tmp_path):
    sf.save(state(1), tmp_path / "c")
    return tmp_path / "c"


def assert_refused(path, file, kind=sf.DamagedError):
    for operation in (sf.verify, lambda path: sf.load(state(0), path)):
        with pytest.raises(kind, match=file.name):
            operation(path)


def test_a_flipped_bit_anywhere_names_the_file(saved):
    for file in [path for path in saved.rglob("*") if path.is_file()]:
        good = file.read_bytes()
        with file.open("r+b", buffering=0) as stream:
            for offset, byte in enumerate(good):
                os.pwrite(stream.fileno(), bytes([byte ^ 1 << offset % 8]), offset)
                assert_refused(saved, file)
                os.pwrite(stream.fileno(), bytes([byte]), offset)
    sf.verify(saved)


@pytest.mark.parametrize("fault", ["short", "empty", "long", "missing", "foreign", "folder", "pipe"])
def test_a_wrong_file_is_named(saved, tmp_path, fault):
    file = next(saved.rglob("*-model.safetensors"))
    good = file.read_bytes()
    file.unlink()
    if fault == "foreign":
        sf.save(state(2), tmp_path / "other")
        shutil.copy(next((tmp_path / "other").rglob(file.name)), file)
    elif fault in ("folder", "pipe"):
        (os.mkdir if fault == "folder" else os.mkfifo)(file)
    elif fault != "missing":
        file.write_bytes({"short": good[:-1], "empty": b"", "long": good + b"\0"}[fault])
    assert_refused(saved, file)


def test_a_partial_read_verifies_just_what_it_reads(tmp_path):
    whole = random_tensor((1024, 256))
    sf.save({"w": whole}, tmp_path)
    (file,) = tmp_path.rglob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1000] ^= 4
    file.write_bytes(data)
    first, second = (sf.Mesh(tp=2).layout(whole.shape, sf.Split("tp", 0), rank=rank) for rank in range(2))
    assert_same(sf.open(tmp_path).read("w", first), whole[:512])
    with pytest.raises(sf.DamagedError, match="block 3 of 'w#0'"):
        sf.open(tmp_path).read("w", second)


def test_verify_names_every_damaged_file(saved):
    files = list(saved.rglob("*.safetensors"))
    for file in files:
        file.unlink()
    with pytest.raises(sf.DamagedError) as caught:
        sf.verify(saved)
    assert len(files) == 2 and all(file.name in str(caught.value) for file in files)


@pytest.mark.parametrize(
    ("change", "message"), [({"version": "2.0"}, "2.0"), ({"required_features": ["zstd"]}, "zstd")]
)
def test_a_newer_format_is_refused_by_name(saved, change, message):
    manifest = saved / "manifest.json"
    record = unseal(manifest.read_bytes())
    del record["checksum"]
    manifest.write_bytes(seal(record | change))
    with pytest.raises(sf.TooNewError, match=rf"manifest\.json .*{message}"):
        sf.open(saved)


def test_a_full_disk_during_an_overwrite_leaves_the_old_checkpoint_and_no_remains(saved, monkeypatch):
    before = sorted(saved.rglob("*"))

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(sf.StorageError, match="No space left"):
        patch.setattr(os, "fsync", full)
        sf.save(state(2), saved, overwrite=True)
    assert sorted(saved.rglob("*")) == before
    assert_same(sf.open(saved).read("model/w"), state(1)["model"]["w"])


def test_data_and_folders_are_synced_before_the_manifest_appears(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def record(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "c/manifest.json").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    sf.save({"w": torch.ones(1)}, tmp_path / "c")
    assert {inode for inode, visible in synced if not visible} == {
        path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]
    }
    assert synced[-1] == ((tmp_path / "c").stat().st_ino, True)
