"""Which checkpoints count when a run holds forks, broken links, other programs' files and newer formats."""

import os
import shutil
from itertools import pairwise

import pytest

import shardfmt as sf
from shardfmt.format.limits import MAX_MANIFEST_BYTES
from tests.manager.runs import committed, files, heard, reseal, resumed, save_all, state_at


def manager(root, **options):
    return sf.CheckpointManager(root, **options)


@pytest.mark.parametrize("own", [(), (1000,), (1000, 2000, 3000, 4000)])
@pytest.mark.parametrize("copied", ["step-110", "step-130"])
def test_a_step_from_a_fork_counts_as_copied_in(root, tmp_path, own, copied):
    save_all(main := manager(root), 100)
    fork = shutil.copytree(root, tmp_path / "fork")
    save_all(main, *own)
    save_all(manager(fork), 110, 120, 130)
    shutil.copytree(fork / copied, root / copied)
    with heard() as warnings:
        assert resumed(root)[0] == max([100, *own])
        assert bool(warnings) == (not own)
        save_all(main, 5000)
        manager(root, keep_last=1).prune(set_aside=True)
    assert committed(root) == [copied, "step-5000"]


def test_a_fork_owns_what_it_shares_and_not_what_its_parent_saves_later(root, tmp_path):
    save_all(main := manager(root), 100)
    fork = shutil.copytree(root, tmp_path / "fork")
    save_all(main, 101)
    save_all(manager(fork), 110)
    shutil.copytree(root / "step-101", fork / "step-101")
    with heard():
        save_all(manager(fork, keep_last=1), 120)
    assert committed(fork) == ["step-101", "step-120"]


def test_a_fork_that_takes_its_parents_path_is_still_a_fork(root, tmp_path):
    save_all(manager(root), 100)
    shutil.copytree(root, tmp_path / "backup")
    save_all(manager(root), 110, 120, 130)
    root.rename(tmp_path / "abandoned")
    (tmp_path / "backup").rename(root)
    save_all(manager(root), 1000)
    shutil.copytree(tmp_path / "abandoned/step-130", root / "step-130")
    assert resumed(root) == (1000, 1000)


def test_a_run_that_moves_or_is_mirrored_keeps_its_steps(root, tmp_path):
    save_all(manager(root), 1)
    for step, (old, new) in enumerate(pairwise([root, tmp_path / "a", tmp_path / "b", root]), 2):
        old.rename(new)
        save_all(manager(new), step)
    mirror = shutil.copytree(root, tmp_path / "mirror")
    save_all(manager(root), 5)
    shutil.copytree(root / "step-5", mirror / "step-5")
    assert resumed(mirror) == (5, 5)
    save_all(manager(mirror, keep_last=1), 6)
    assert committed(mirror) == ["step-6"]


def unmount(root, folder, tmp_path):
    shutil.move(root / folder, tmp_path / "unmounted")
    (root / folder).symlink_to(tmp_path / "volume")


@pytest.mark.parametrize("steps", [(200,), (100, 200)])
def test_a_latest_behind_a_broken_link_is_an_error(root, tmp_path, steps):
    save_all(manager(root), *steps)
    unmount(root, "step-200", tmp_path)
    run = manager(root)
    for call in (
        lambda: resumed(root),
        lambda: sf.open(root),
        lambda: run.restore(state_at(-1), 200),
        lambda: save_all(run, 1),
        run.latest_step,
        run.steps,
    ):
        with pytest.raises(sf.StorageError, match="step-200 is a link whose target cannot be reached"):
            call()
    assert run.list()[-1].status == "unreachable"
    (tmp_path / "unmounted").rename(tmp_path / "volume")
    assert resumed(root) == (200, 200)


@pytest.mark.parametrize("part", ["manifest.json", "data-*", "data-*/*model*"])
def test_a_broken_link_within_the_latest_is_an_error_and_no_damage(root, tmp_path, part):
    save_all(manager(root), 100, 200)
    (path,) = (root / "step-200").glob(part)
    unmount(root, path, tmp_path)
    with pytest.raises(sf.StorageError, match=f"{path.name} is a link"):
        resumed(root)
    assert not (root / "set-aside").exists()


def test_a_folder_that_holds_only_a_broken_link_is_no_fresh_run(root, tmp_path):
    root.mkdir()
    (root / "step-5000").symlink_to(tmp_path / "base")
    with pytest.raises(sf.StorageError, match="step-5000"):
        resumed(root)


@pytest.mark.parametrize("below", ["", "experiment/seed-1"])
def test_a_root_behind_a_broken_link_is_no_fresh_run(root, tmp_path, below):
    root.symlink_to(tmp_path / "volume")
    with pytest.raises(sf.StorageError, match="cannot be reached"):
        resumed(root / below)


def test_an_old_step_behind_a_broken_link_stops_only_what_needs_it(root, tmp_path):
    run = manager(root, keep_last=1)
    run.save(100, state_at(100), tags="base")
    save_all(run, 200)
    unmount(root, "step-100", tmp_path)
    save_all(run, 300)
    assert resumed(root) == (300, 300)
    with pytest.raises(sf.StorageError, match="step-100"):
        run.path("base")
    (root / "step-300/manifest.json").write_bytes(b"")
    with pytest.raises(sf.StorageError, match="step-100"):
        resumed(root)
    (tmp_path / "unmounted").rename(tmp_path / "volume")
    assert run.tags() == {"base": 100}


STRANGERS = {
    "a link in a circle": lambda root: (root / "loop").symlink_to("loop"),
    "a broken link": lambda root: (root / "wandb").symlink_to("nowhere"),
    "a pipe": lambda root: os.mkfifo(root / "control"),
    "another program's manifest": lambda root: (root / "manifest.json").write_text('{"files": []}'),
    "a file named like a step": lambda root: (root / "step-2").write_text("notes"),
    "files named like our folders": lambda root: [
        (root / name).touch() for name in ("holds", "positions", "tags")
    ],
    "a name that is not UTF-8": lambda root: open(os.fsencode(root) + b"/caf\xe9", "w").close(),
}


@pytest.mark.parametrize("add", STRANGERS.values(), ids=STRANGERS)
def test_what_is_not_ours_does_not_stop_a_run(root, add):
    root.mkdir()
    add(root)
    strangers = set(os.listdir(root))
    assert resumed(root) == (0, -1)
    save_all(run := manager(root, keep_last=1), 1, 2, 3)
    assert (resumed(root), run.steps(), sf.open(root).values["at"]) == ((3, 3), [3], 3)
    assert not run.prune(set_aside=True).problems and strangers <= set(os.listdir(root))


TOO_NEW = {
    "dtype": lambda manifest: manifest["dtypes"].update(F6_E3M2=6),
    "checksum": lambda manifest: manifest["blocks"].update(algorithm="blake3"),
}


@pytest.mark.parametrize("change", TOO_NEW.values(), ids=TOO_NEW)
def test_a_step_that_is_too_new_is_never_deleted_and_never_damage(root, change):
    with heard():
        save_all(manager(root), 1, 9, 2, 3)
    for folder in ("step-9", "step-3"):
        reseal(root / folder, change)
    with pytest.raises(sf.TooNewError):
        resumed(root)
    run = manager(root, keep_last=2)
    save_all(run, 4)
    assert run.steps() == [2, 3, 4]  # it does not stand in for a step that this release can load
    save_all(run, 5, 6)
    run.prune(set_aside=True)
    assert committed(root) == ["step-3", "step-5", "step-6", "step-9"]


@pytest.mark.parametrize(
    ("claim", "error"),
    [
        ({"version": "2.0"}, sf.TooNewError),
        ({"version": "1.9"}, sf.TooNewError),
        ({"required_features": ["larger-manifests"]}, sf.TooNewError),
        ({}, sf.DamagedError),
    ],
)
def test_a_manifest_over_the_limit_is_damage_only_if_it_is_not_newer(root, claim, error):
    save_all(manager(root), 1, 2)
    reseal(root / "step-2", lambda manifest: manifest.update(claim))
    os.truncate(root / "step-2/manifest.json", MAX_MANIFEST_BYTES + 1)
    for place in (root, root / "step-2"):
        with pytest.raises(error):
            sf.open(place)
    if error is sf.TooNewError:
        for call in (lambda: resumed(root), lambda: manager(root, keep_last=1).prune(set_aside=True)):
            with pytest.raises(sf.TooNewError):
                call()
        assert committed(root) == ["step-1", "step-2"] and not (root / "set-aside").exists()


@pytest.mark.parametrize("kept", [2, 12])
def test_a_sealed_but_invalid_manifest_takes_no_place_in_keep_last(root, kept):
    save_all(manager(root), *range(1, kept + 1))
    reseal(root / f"step-{kept}", lambda manifest: manifest["tensors"][0].update(placement=99))
    run = manager(root, keep_last=2)
    with pytest.warns(sf.CheckpointWarning, match=f"step-{kept} .damaged"):
        save_all(run, 20)
    assert run.steps() == [kept - 1, 20]


def test_a_record_about_an_earlier_save_does_not_set_a_later_one_aside(root):
    with heard():
        save_all(run := manager(root), 5, 9, 7)
    record = files(root)["set-aside/step-9.json"]
    run.prune(set_aside=True)
    save_all(run, 9)
    (root / "set-aside/step-9.json").write_bytes(record)  # as a slow pruner would
    assert resumed(root) == (9, 9)
    save_all(run, 10)
    assert not files(root / "set-aside")
