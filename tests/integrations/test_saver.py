"""What follows a commit must wait for it, and must not happen without it."""

import threading

import pytest
import torch

import shardfmt as sf
from shardfmt.integrations._saver import Saver

STATE = {"w": torch.arange(4.0)}


def test_actions_follow_the_commit_in_order(tmp_path):
    saver, may_write, done = Saver(asynchronous=True), threading.Event(), []

    def hold_the_background(progress):
        if threading.current_thread() is not threading.main_thread():
            may_write.wait()

    saver.save(STATE, tmp_path, progress=hold_the_background)
    saver.after_commit(lambda: done.append(sf.open(tmp_path).read("w").tolist()))
    saver.after_commit(lambda: done.append("second"))
    assert done == []
    may_write.set()
    saver.wait()
    assert done == [[0, 1, 2, 3], "second"]


def test_a_failed_save_cancels_its_actions_and_raises_once(tmp_path):
    (tmp_path / "old.bin").write_bytes(b"the last good state")
    saver, may_fail, done = Saver(asynchronous=True), threading.Event(), []

    def fail_in_the_background(progress):
        if threading.current_thread() is not threading.main_thread():
            may_fail.wait()
            raise sf.StorageError("the disk is full")

    saver.save(STATE, tmp_path, replaces=["*.bin"], progress=fail_in_the_background)
    saver.after_commit(lambda: done.append("pruned"))
    may_fail.set()
    with pytest.raises(sf.StorageError, match="the disk is full"):
        saver.wait()
    saver.wait()
    assert done == []
    assert (tmp_path / "old.bin").exists()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_save_clears_what_it_replaces_and_nothing_else(tmp_path, asynchronous):
    folder = tmp_path / "step [1]"
    (folder / "data-0123456789abcdef").mkdir(parents=True)
    (folder / "data-of-the-user").mkdir()
    (folder / "old.bin").touch()
    saver = Saver(asynchronous)
    for _ in range(2):
        saver.save(STATE, folder, replaces=["*.bin"])
    saver.wait()
    names = {path.name for path in folder.iterdir()}
    assert len(names) == 3
    assert names >= {"data-of-the-user", "manifest.json"}
    assert torch.equal(sf.open(folder).read("w"), STATE["w"])
