import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardfmt as sf
from shardfmt.interop.foreign_runs import foreign_steps
from shardfmt.storage import open_store
from tests.interop.trainers.folders import write_trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def listed(run):
    return [tuple(step) for step in foreign_steps(open_store(run))]


@pytest.mark.parametrize("unwritten", ["trainer_state.json", "*.p* trainer_state.json", "*"])
def test_a_step_that_is_still_being_written_is_passed_over(tmp_path, unwritten):
    for step in (9, 10, 11):
        write_trainer(tmp_path / f"checkpoint-{step}", step)
    for pattern in unwritten.split():
        for file in (tmp_path / "checkpoint-11").glob(pattern):
            file.unlink()
    (tmp_path / "trainer_state.json").write_text("{}")
    assert sf.open(tmp_path).values["scheduler"] == {"last_epoch": 10}
    assert sf.open(tmp_path).notices[0].endswith("passed over as unfinished: checkpoint-11")
    assert [(step, finished, latest) for step, _, _, finished, latest in listed(tmp_path)] == [
        (9, True, False),
        (10, True, True),
        (11, False, False),
    ]


def test_a_run_with_no_finished_step_says_so(tmp_path):
    (write_trainer(tmp_path / "checkpoint-1") / "trainer_state.json").unlink()
    with pytest.raises(sf.NotFoundError, match="checkpoint-1, none looks finished"):
        sf.open(tmp_path)


@pytest.mark.parametrize("formats", [("dcp", "shardfmt"), ("shardfmt", "dcp")])
def test_a_torchtitan_run_may_change_its_format(tmp_path, formats):
    for step, format in zip((9, 10), formats, strict=True):
        if format == "dcp":
            dcp.save({"step": step}, checkpoint_id=tmp_path / f"step-{step}")
        else:
            sf.save({"step": step}, tmp_path / f"step-{step}")
    (tmp_path / "step-11").mkdir()
    (tmp_path / "step-11" / ".metadata").write_bytes(b"cThis is a shardfmt checkpoint")
    assert sf.open(tmp_path).values["step"] == 10
    with pytest.raises(sf.NotFoundError, match="never finished"):
        sf.open(tmp_path / "step-11")


def test_lightnings_steps_come_from_names_or_else_from_contents(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    steps = {"epoch=0-step=9.ckpt": 9, "best.ckpt": 4, "last.ckpt": 12, "weights.ckpt": None}
    for name, step in steps.items():
        torch.save({"global_step": step}, tmp_path / "checkpoints" / name)
    assert [(step, path) for step, path, *_ in listed(tmp_path)] == [
        (4, "checkpoints/best.ckpt"),
        (9, "checkpoints/epoch=0-step=9.ckpt"),
        (12, "checkpoints/last.ckpt"),
    ]
    assert sf.open(tmp_path).values["global_step"] == 12


@pytest.mark.parametrize("text", ["9", "9\r\n", "\ufeff09 "])
def test_a_pointer_outranks_a_higher_step(tmp_path, text):
    for step in (9, 10):
        sf.save({"step": step}, tmp_path / str(step))
    (tmp_path / "latest.txt").write_text(text)
    assert sf.open(tmp_path).values["step"] == 9
    assert listed(tmp_path) == [(9, "9", "shardfmt", True, True), (10, "10", "shardfmt", True, False)]


def test_a_pointer_is_never_used_as_a_path(tmp_path):
    sf.save({"step": 1}, tmp_path / "outside")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "latest.txt").write_text("../outside")
    with pytest.raises(sf.DamagedError, match="in place of a step number"):
        sf.open(tmp_path / "run")


def test_a_step_that_its_trainer_deletes_meanwhile_is_gone_and_not_damaged(tmp_path):
    write_trainer(tmp_path / "checkpoint-1")
    checkpoint = sf.open(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-1")
    with pytest.raises(sf.NotFoundError, match="is gone"):
        checkpoint.read("model/weight")
