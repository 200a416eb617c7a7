"""Local folders on mounts that offer little, and on disks that fill up."""

import errno
import mmap
import os
import stat

import pytest
import torch

import shardfmt as sf
from shardfmt.storage import open_store
from shardfmt.storage.activity import on_activity
from tests.storage.test_contract import Contract, put
from tests.tensors import assert_same, random_tensor


def failing(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


def unless_folder(call, number):
    def checked(target, *args):
        return (failing(number) if os.path.isdir(target) else call)(target, *args)

    return checked


@pytest.fixture
def poor_mount(monkeypatch):
    """No mapping of files, truncation, seeking, links, or renaming or syncing of folders; short transfers."""
    write, preadv, open_, map_ = os.write, os.preadv, os.open, mmap.mmap

    def short_read(descriptor, buffers, offset):
        first, second, *_ = [*filter(len, buffers), memoryview(bytearray()), memoryview(bytearray())]
        return preadv(descriptor, [first[:70_001]] if len(first) > 70_001 else [first, second[:3]], offset)

    def open_new(path, flags, *args, **kwargs):
        if flags & (os.O_TRUNC | os.O_APPEND | os.O_RDWR):
            failing(errno.ENOTSUP)()
        return open_(path, flags, *args, **kwargs)

    def map_memory(descriptor, *args, **kwargs):
        return (map_ if descriptor == -1 else failing(errno.ENODEV))(descriptor, *args, **kwargs)

    for name in ("truncate", "ftruncate", "posix_fallocate", "lseek", "pwrite", "pwritev", "link", "symlink"):
        monkeypatch.setattr(os, name, failing(errno.ENOTSUP))
    for name in ("rename", "replace", "fsync"):
        monkeypatch.setattr(os, name, unless_folder(getattr(os, name), errno.EINVAL))
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:50_003]))
    monkeypatch.setattr(os, "preadv", short_read)
    monkeypatch.setattr(os, "open", open_new)
    monkeypatch.setattr(mmap, "mmap", map_memory)


def fill_disk(monkeypatch, room):
    write = os.write

    def write_what_fits(descriptor, data):
        nonlocal room
        count = write(descriptor, data[:room]) if room else failing(errno.ENOSPC)()
        room -= count
        return count

    monkeypatch.setattr(os, "write", write_what_fits)


def state_of(seed):
    return {"model": {"w": random_tensor((300, 700), seed=seed)}, "step": seed}


def assert_holds(path, seed):
    state = state_of(99)
    sf.load(state, path)
    assert state["step"] == seed
    assert_same(state["model"]["w"], state_of(seed)["model"]["w"])


class TestPoorMount(Contract):
    @pytest.fixture
    def store(self, tmp_path, poor_mount):
        return open_store(tmp_path / "mount")

    test_one_of_many_publishers_wins = None  # that takes links; without them, one whole file is left


def test_a_checkpoint_lives_on_a_poor_mount(tmp_path, poor_mount):
    sf.save(state_of(1), tmp_path / "a")
    with pytest.raises(sf.ExistsError):
        sf.save(state_of(2), tmp_path / "a")
    assert_holds(tmp_path / "a", 1)
    sf.save(state_of(3), tmp_path / "a", overwrite=True)
    sf.reshard(tmp_path / "a", tmp_path / "b", dp=2)
    sf.verify(tmp_path / "b")
    assert_holds(tmp_path / "b", 3)


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_and_folders_follow_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        sf.save({"w": torch.ones(3)}, tmp_path / "run" / "step")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode) & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_a_full_disk_fails_a_save_and_spares_the_old_checkpoint(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    sf.save(state_of(1), store)
    files = store.walk()
    for room in (0, 1000, sum(files.values()) - 20):  # the last runs out in the manifest
        with monkeypatch.context() as patch, pytest.raises(sf.StorageError, match="No space left"):
            fill_disk(patch, room)
            sf.save(state_of(2), store, overwrite=True)
        assert store.walk() == files
        assert_holds(store, 1)


def test_a_full_disk_that_shows_only_at_the_sync_is_a_failure(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    put(store, "file", b"old")
    monkeypatch.setattr(os, "fsync", failing(errno.EDQUOT))
    with pytest.raises(sf.StorageError, match="quota"):
        store.publish("file", [b"newer"], 5, overwrite=True)
    assert store.walk() == {"file": 3}


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EACCES])
def test_a_failing_mount_is_never_taken_for_an_empty_one(tmp_path, monkeypatch, number):
    store = open_store(tmp_path)
    put(store, "file")
    calls = (store.list, store.walk, lambda: store.size("file"), lambda: store.read_into("file", 0, []))
    with monkeypatch.context() as patch:
        for name in ("scandir", "stat", "open"):
            patch.setattr(os, name, failing(number))
        for call in calls:
            with pytest.raises(sf.StorageError, match=os.strerror(number)):
                call()


def test_a_link_that_nfs_made_but_denies_is_a_success(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    open_store(tmp_path).publish("file", [b"ours"], 4, overwrite=False)
    assert open_store(tmp_path).walk() == {"file": 4}


def test_links_to_folders_are_neither_walked_nor_emptied(tmp_path):
    store = open_store(tmp_path)
    put(store, "kept/file")
    put(store, "run/own")
    (tmp_path / "run" / "link").symlink_to(tmp_path)
    assert store.walk("run") == {"own": 1}
    store.delete_tree("run")
    assert store.walk() == {"kept/file": 1}


@pytest.fixture
def mountpoint(monkeypatch):
    """A mounted bucket, which can neither rename nor link."""
    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, failing(errno.ENOSYS))


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_mount_that_cannot_rename_is_refused_before_a_large_file_is_written(
    tmp_path, mountpoint, overwrite
):
    def chunks():
        raise AssertionError("the file is being written")
        yield

    with pytest.raises(sf.StorageError, match=r"cannot rename a file .* s3://BUCKET"):
        open_store(tmp_path / "new/folder").publish("file", chunks(), 1 << 30, overwrite=overwrite)
    assert os.listdir(tmp_path) == []


def test_a_link_that_leads_nowhere_is_left_out_of_a_listing(tmp_path):
    put(open_store(tmp_path), "file")
    (tmp_path / "circle").symlink_to("circle")
    (tmp_path / "dangling").symlink_to("absent")
    assert open_store(tmp_path).list() == ({"file": 1}, [])


def test_each_file_of_a_deleted_tree_counts_as_activity(tmp_path, monkeypatch):
    store, events, unlink = open_store(tmp_path), [], os.unlink
    for name in "abc":
        put(store, f"tree/{name}")
    monkeypatch.setattr(os, "unlink", lambda path: (events.append("unlink"), unlink(path)))
    with on_activity(lambda: events.append("activity")):
        store.delete_tree("tree")
    assert events == ["activity", *["activity", "unlink"] * 3]
