"""Each output is held against the folder that the tests' own writer makes for the same sizes."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
import yaml

import shardfmt as sf
from shardfmt.storage.local import LocalStore
from tests.interop.nanotron.folders import QKV, Run, assert_holds, assert_same_folder, contents_of, files_of
from tests.ranks import run_ranks


def sizes(tp=1, dp=1, zero=0, stages=None):
    return {"tp": tp, "dp": dp, "zero": zero, "pp": len(stages or [0])}


@pytest.mark.parametrize("through_shardfmt", [False, True])
@pytest.mark.parametrize(
    ("run", "old", "new"),
    [
        pytest.param({}, {}, {"tp": 2}, id="tp 1 to 2"),
        pytest.param({}, {"tp": 2}, {"tp": 2, "dp": 3, "zero": 1}, id="uneven ZeRO-1"),
        pytest.param({}, {"tp": 2, "dp": 12, "zero": 1}, {"dp": 5, "zero": 1}, id="dp 12 to 5"),
        pytest.param({}, {"dp": 5, "zero": 1}, {"dp": 12, "zero": 1}, id="empty ranges"),
        pytest.param({"masters": False}, {"dp": 3, "zero": 1}, {"tp": 2, "dp": 2}, id="no masters"),
        pytest.param({"layers": 4}, {"tp": 2}, {"stages": [3, 1]}, id="pp 3+1, tied"),
        pytest.param({"layers": 4, "tied": False}, {"stages": [3, 1]}, {"stages": [2, 1, 1]}, id="pp 2 to 3"),
        pytest.param({"layers": 12}, {"stages": [7, 5]}, {"tp": 2}, id="layer 10 follows layer 9"),
        pytest.param({}, {}, {"dp": 3, "zero": 1, "stages": [2, 0]}, id="pp 2+0 with ZeRO-1"),
        pytest.param({"stepped": False}, {"stages": [2, 0]}, {"dp": 12, "zero": 1}, id="step 0"),
        pytest.param(
            {"stepped": False, "masters": False}, {"stages": [2, 0]}, {"tp": 2}, id="no state at all"
        ),
        pytest.param(
            {"version": "1.2", "scheduler_per_rank": False}, {}, {"stages": [2, 0]}, id="1.2 to pp 2"
        ),
        pytest.param(
            {"version": "1.2", "scheduler_per_rank": False}, {"stages": [2, 0]}, {}, id="1.2 to pp 1"
        ),
        pytest.param({"version": "1.3", "scheduler_per_rank": False}, {"stages": [2, 0]}, {}, id="1.3"),
        pytest.param({"version": "1.4", "scheduler_per_rank": False}, {}, {"tp": 2}, id="early 1.4"),
        pytest.param({"row_bias": True}, {"tp": 2, "dp": 3, "zero": 1}, {"tp": 2}, id="a bias on tp rank 0"),
        pytest.param({"version": "1.4"}, {}, {"tp": 2}, id="late 1.4"),
    ],
)
def test_the_folder_is_what_nanotron_would_have_saved(run, old, new, through_shardfmt, tmp_path):
    run = Run(**run)
    source = run.write(tmp_path / "old", **old)
    if through_shardfmt:
        source = sf.reshard(source, tmp_path / "ours", format="shardfmt").path
    sf.reshard(source, tmp_path / "new", format="nanotron", **sizes(**new))
    assert_same_folder(tmp_path / "new", run.write(tmp_path / "expected", **new))
    assert_holds(sf.open(tmp_path / "new"), run.tensors)


def test_what_is_not_named_keeps_its_size(tmp_path):
    run, kept = Run(), {"dp": 3, "zero": 1, "stages": [2, 0]}
    sf.reshard(run.write(tmp_path / "old", **kept), tmp_path / "new", tp=2)
    assert_same_folder(tmp_path / "new", run.write(tmp_path / "expected", tp=2, **kept))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("divisible_by", "asked", "kept", "rows", "notices"),
    [
        (1, None, 9, 10, ["grows from 9 to 10"]),
        (9, None, 9, 18, ["grows from 9 to 18"]),
        (1, 6, 6, 6, ["last 3 rows are dropped"]),
        (1, 7, 7, 8, ["last 2 rows are dropped", "grows from 7 to 8"]),
        (1, 24, 9, 24, ["grows from 9 to 24"]),
    ],
)
def test_vocabulary_rows(tied, divisible_by, asked, kept, rows, notices, tmp_path):
    run, new = Run(vocabulary=9, tied=tied, divisible_by=divisible_by), {"tp": 2, "dp": 3, "zero": 1}
    report = sf.reshard(run.write(tmp_path / "old"), tmp_path / "new", vocab_size=asked, **new)
    assert_same_folder(
        tmp_path / "new", run.with_rows(kept, rows, asked or 9).write(tmp_path / "expected", **new)
    )
    said = [notice for notice in report.notices if "vocabulary" in notice]
    assert all(words in notice for words, notice in zip(notices, said, strict=True))


@pytest.mark.parametrize("stated_by", ["the model", "a Nanoset"])
def test_padding_follows_tp_and_the_config_keeps_the_number_of_tokens(stated_by, tmp_path):
    padded = Run(vocabulary=10, tokens=9 if stated_by == "the model" else None)
    source = padded.write(tmp_path / "old", tp=2)
    if stated_by == "a Nanoset":  # nanotron itself saves the model's number once it is padded
        with (source / "config.yaml").open("a") as config:
            config.write("data_stages:\n- data:\n    dataset:\n      vocab_size: 9\n")
    report = sf.reshard(source, tmp_path / "new", tp=1)
    assert_holds(sf.open(tmp_path / "new"), padded.with_rows(9, 9, 9).tensors)
    assert contents_of(tmp_path / "new/config.yaml")["model"]["model_config"]["vocab_size"] == 9
    assert any("last 1 rows are dropped" in notice for notice in report.notices)


def test_our_format_pads_a_vocabulary_without_adding_rows(tmp_path):
    run = Run(vocabulary=9)
    sf.reshard(run.write(tmp_path / "old"), tmp_path / "new", tp=2, format="shardfmt")
    assert_holds(sf.open(tmp_path / "new"), run.tensors)


def test_tensors_larger_than_the_memory_budget(tmp_path):
    run = Run(layers=1, vocabulary=50_000)
    sf.reshard(
        run.write(tmp_path / "old", tp=2, dp=3, zero=1), tmp_path / "new", max_memory="1MiB", **sizes()
    )
    assert_same_folder(tmp_path / "new", run.write(tmp_path / "expected"))


@pytest.mark.parametrize(
    ("dp", "micro", "steps", "notice"),
    [(4, 1, 6, "to keep"), (1, 4, 6, "to keep"), (3, 2, 4, "to keep"), (5, 2, 6, "now gives one of 60")],
)
def test_the_run_config_keeps_its_global_batch_and_its_comments(dp, micro, steps, notice, tmp_path):
    text = (
        "# a run\nparallelism: {{dp: {}, pp: 1, tp: 1}}  # sizes\noptimizer:\n  zero_stage: 0\n"
        "tokens:\n  micro_batch_size: {}\n  batch_accumulation_per_replica: {}\n"
        "hook: !!python/name:os.getcwd\n"
    )
    source = Run().write(tmp_path / "old", dp=2)
    (source / "config.yaml").write_text(text.format(2, 2, 6), encoding="utf-8-sig", newline="\r\n")
    report = sf.reshard(source, tmp_path / "new", dp=dp)
    assert (tmp_path / "new/config.yaml").read_text() == text.format(dp, micro, steps)
    assert any(notice in said for said in report.notices)


def test_a_setting_that_cannot_be_edited_is_reported(tmp_path):
    source = Run().write(tmp_path / "old")
    (source / "config.yaml").write_text("parallelism: {tp: &one 1, dp: *one, pp: *one}\n")
    notices = sf.reshard(source, tmp_path / "new", tp=2).notices
    assert yaml.safe_load((tmp_path / "new/config.yaml").read_text())["parallelism"]["dp"] == 1
    assert any("parallelism.tp; set that to 2" in notice for notice in notices)


def test_weights_alone(tmp_path):
    run = Run()
    source, expected = run.write(tmp_path / "old"), run.write(tmp_path / "expected", tp=2, stages=[2, 0])
    for folder in (source, expected):
        shutil.rmtree(folder / "optimizer")
        (folder / "config.yaml").unlink()
    report = sf.reshard(source, tmp_path / "new", tp=2, pp=2)
    assert_same_folder(tmp_path / "new", expected)
    assert any("no optimizer is written" in notice for notice in report.notices)


def test_another_family_changes_tp_but_has_no_known_stages(tmp_path):
    run = Run()
    source, expected = run.write(tmp_path / "old"), run.write(tmp_path / "expected", tp=2)
    for path in (source / "model_config.json", expected / "model_config.json"):
        path.write_text(json.dumps(contents_of(path) | {"is_llama_config": False}))
    sf.reshard(source, tmp_path / "new", tp=2)
    assert_same_folder(tmp_path / "new", expected)
    with pytest.raises(sf.UsageError, match="only for nanotron's own Llama and Qwen2"):
        sf.reshard(source, tmp_path / "staged", pp=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 4}, "would cut a head.*tp of 1, 2"),
        ({"tp": 4, "format": "shardfmt"}, "would cut a head"),
        ({"pp": 5}, "choose a smaller pp"),
        ({"mesh": {"ep": 2}}, "no place for ep"),
        ({"vocab_size": 0}, "positive"),
        ({"vocab_size": 8, "format": "shardfmt"}, "only to the format nanotron"),
        ({"format": "hf"}, "use export"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_file_is(options, message, tmp_path):
    with pytest.raises(sf.UsageError, match=message):
        sf.reshard(Run().write(tmp_path / "old"), tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_a_source_from_elsewhere_is_refused(tmp_path):
    torch.save({"model": {"weight": torch.ones(4)}}, tmp_path / "plain.pt")
    with pytest.raises(sf.UsageError, match=r"cannot be written for nanotron.*model_config\.json"):
        sf.reshard(tmp_path / "plain.pt", tmp_path / "new", format="nanotron")


def test_an_existing_checkpoint_is_left_alone(tmp_path):
    run = Run()
    source, taken = run.write(tmp_path / "old"), run.write(tmp_path / "taken")
    with pytest.raises(sf.ExistsError):
        sf.reshard(source, taken, tp=2)
    with pytest.raises(sf.UsageError, match="holds the source"):
        sf.reshard(source, source, tp=2, overwrite=True)
    assert_same_folder(taken, source)


def test_nanotron_cannot_recognise_the_folder_until_it_is_whole(tmp_path, monkeypatch):
    run, publish, seen = Run(), LocalStore.publish, []

    def full_disk_at_the_commit(store, path, *args, **kwargs):
        if path == "model_config.json":
            seen.extend(name for name in files_of(tmp_path / "new") if not name.startswith("."))
            raise sf.StorageError("the disk is full")
        publish(store, path, *args, **kwargs)

    monkeypatch.setattr(LocalStore, "publish", full_disk_at_the_commit)
    with pytest.raises(sf.StorageError):
        sf.reshard(run.write(tmp_path / "old"), tmp_path / "new", tp=2)
    whole = files_of(run.write(tmp_path / "expected", tp=2))
    assert any(name.startswith("optimizer/") for name in seen)
    assert set(seen) == set(whole) - {"model_config.json"}
    assert not (tmp_path / "new").exists()


def test_a_failure_among_the_files_leaves_no_folder(tmp_path, monkeypatch):
    source, write, seen = Run().write(tmp_path / "old"), LocalStore.write, []

    def full_disk(store, path, *args):
        if path.startswith("lr_scheduler/"):
            seen.append((tmp_path / "new/model_config.json").exists())
            raise sf.StorageError("the disk is full")
        write(store, path, *args)

    monkeypatch.setattr(LocalStore, "write", full_disk)
    with pytest.raises(sf.StorageError):
        sf.reshard(source, tmp_path / "new", tp=2)
    assert set(seen) == {False}
    assert not (tmp_path / "new").exists()


def test_between_object_stores(tmp_path):
    run, root = Run(), f"memory://{tmp_path.name}"
    sf.reshard(run.write(tmp_path / "old"), f"{root}/one", tp=2, dp=2, zero=1)
    sf.reshard(f"{root}/one", f"{root}/two", pp=2)
    assert_holds(sf.open(f"{root}/two"), run.tensors)
    assert len(sf.open(f"{root}/two").tensors[f"optimizer/state/{QKV}/master"].pieces) == 4


def _reshard_together(rank, source, destination):
    return sf.reshard(source, destination, tp=2, dp=2, zero=1, group=dist.group.WORLD).bytes_written


def test_ranks_divide_the_work(tmp_path):
    run, new = Run(), tmp_path / "new"
    written = run_ranks(3, _reshard_together, run.write(tmp_path / "old"), new)
    assert_same_folder(new, run.write(tmp_path / "expected", tp=2, dp=2, zero=1))
    assert written == [sum((new / name).stat().st_size for name in files_of(new))] * 3
