"""Run folders that this package did not write."""

import json

import pytest

import shardfmt as sf
from tests.manager.runs import files, heard, resumed, save_all, sealed, state_at

ODD = [None, True, -1, 1.5, 10**400, "", "../../up", [], [[]], {}, {"a": []}]


def write(path, kind, **fields):
    path.parent.mkdir(exist_ok=True)
    head = {"format": "shardfmt", "version": "1.0", "required_features": [], "record": kind}
    path.write_bytes(sealed({**head, **fields}))


def test_a_run_written_from_the_spec(root):
    run_id, ids = "0123456789abcdef", {}
    for commit, (folder, step) in enumerate([("step-1", 1), ("step-9", 9), ("step-3", 3), ("step-4", 4)], 1):
        sf.save(state_at(step), root / folder)
        manifest = json.loads((root / folder / "manifest.json").read_bytes())
        run = {"id": run_id, "folder": folder, "step": step, "commit": commit, "metrics": {"loss": "inf"}}
        (root / folder / "manifest.json").write_bytes(sealed({**manifest, "run": run}))
        ids[folder] = manifest["id"]
    (root / "step-4/manifest.json").unlink()
    write(root / "shardfmt-run.json", "run", id=run_id)
    write(root / f"unfinished/{ids['step-4']}.json", "unfinished", run=run_id, folder="step-4", commit=4)
    write(root / "tags/t.json", "tag", saves=[{"folder": f, "id": ids[f]} for f in ("step-4", "step-1")])
    manager = sf.CheckpointManager(root, keep_last=1)
    found = [(entry.step, entry.status, entry.tags) for entry in manager.list()]
    assert found == [
        (1, "committed", ["t"]),
        (3, "committed", []),
        (4, "unfinished", []),
        (9, "superseded", []),
    ]
    with heard():
        save_all(manager, 5)
    assert sorted(path.name for path in root.glob("step-*")) == ["step-1", "step-5", "step-9"]
    assert json.loads((root / "step-5/manifest.json").read_bytes())["run"]["commit"] == 5


@pytest.mark.parametrize("key", ["id", "folder", "step", "commit", "metrics", "time", "writer", "tags"])
def test_any_value_in_a_manifests_run_field_is_read_or_is_damage(root, key):
    save_all(sf.CheckpointManager(root), 1, 2)
    path = root / "step-2/manifest.json"
    manifest = json.loads(path.read_bytes())
    for value in [*ODD, *({"loss": odd} for odd in ODD)]:
        path.write_bytes(sealed({**manifest, "run": {**manifest["run"], key: value}}))
        with heard() as warnings:
            found = resumed(root)
        assert found == (1, 1) or (found == (2, 2) and not warnings)


def test_no_record_leads_a_prune_out_of_the_run(root, tmp_path):
    sf.save(state_at(0), tmp_path / "up")
    outside = files(tmp_path / "up")
    save_id = json.loads(outside["manifest.json"])["id"]
    manager = sf.CheckpointManager(root, keep_last=1)
    save_all(manager, 1, 2)
    run_id = json.loads((root / "shardfmt-run.json").read_bytes())["id"]
    for value in [*ODD, "../up", "step-1/../../up", str(tmp_path / "up")]:
        write(root / f"unfinished/{save_id}.json", "unfinished", run=run_id, folder=value, commit=1)
        write(root / "tags/t.json", "tag", saves=[{"folder": value, "id": save_id}])
        with pytest.raises(sf.DamagedError):
            manager.path("t")
        manager.untag("t")
        assert manager.prune(set_aside=True).deleted == []
    assert files(tmp_path / "up") == outside
