"""The data of killed saves does not pile up in a checkpoint's folder, and live data is never taken for it."""

import errno
import fcntl
import threading

import pytest

import shardfmt as sf
from tests.manager.faults import before, killed
from tests.manager.runs import held_by, state_at


def data_folders(path):
    return sorted(folder.name for folder in path.glob("data-*"))


def loaded(path):
    sf.load(state := state_at(-1), path)
    return held_by(state)


def save_and_die(path, step, method, part, overwrite=True):
    killed(lambda: sf.save(state_at(step), path, overwrite=overwrite), method, part)


@pytest.mark.parametrize(
    ("method", "part", "survivor"), [("publish", "manifest", 1), ("delete_tree", "safetensors", 2)]
)
def test_the_next_overwrite_clears_a_killed_one_before_it_writes(tmp_path, method, part, survivor):
    sf.save(state_at(1), tmp_path)
    save_and_die(tmp_path, 2, method, part)
    assert (len(data_folders(tmp_path)), loaded(tmp_path)) == (2, survivor)
    counts = []
    with before(lambda: counts.append(len(data_folders(tmp_path))), ["write"]):
        sf.save(state_at(3), tmp_path, overwrite=True)
    assert set(counts) == {2}  # the committed one and the new one
    assert (len(data_folders(tmp_path)), loaded(tmp_path)) == (1, 3)
    assert not list(tmp_path.rglob(".*"))


def test_a_retry_clears_a_killed_first_save(tmp_path):
    for _ in range(3):
        save_and_die(tmp_path, 1, "publish", "manifest", overwrite=False)
    assert len(data_folders(tmp_path)) == 1
    sf.save(state_at(2), tmp_path)
    assert (len(data_folders(tmp_path)), loaded(tmp_path)) == (1, 2)


def _no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_in_progress_keeps_its_data(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", _no_locks)
    sf.save(state_at(1), tmp_path)
    main = threading.current_thread()

    def save_meanwhile():
        if threading.current_thread() is main:
            other = threading.Thread(target=sf.save, args=(state_at(3), tmp_path), kwargs={"overwrite": True})
            other.start()
            other.join()
            assert loaded(tmp_path) == 3

    with before(save_meanwhile, ["publish"], "manifest"):
        sf.save(state_at(2), tmp_path, overwrite=True)
    assert loaded(tmp_path) == 2


def test_data_of_unknown_origin_stays(tmp_path):
    copied = tmp_path / "data-0123456789abcdef"
    copied.mkdir()
    (copied / "half-copied.safetensors").write_bytes(b"x")
    sf.save(state_at(1), tmp_path)
    sf.save(state_at(2), tmp_path, overwrite=True)
    assert (copied / "half-copied.safetensors").exists()
