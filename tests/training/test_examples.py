"""The examples, run by torchrun as their users run them."""

import demo
import pytest

import shardfmt as sf

pytestmark = pytest.mark.slow


def test_the_demo_agrees_and_leaves_nothing_behind(tmp_path):
    output = demo.python(demo.__file__, TMPDIR=str(tmp_path))
    assert "The resumed run follows the unbroken one" in output
    assert list(tmp_path.iterdir()) == []


def test_the_fsdp2_trainer_trains_and_saves(tmp_path):
    losses = demo.torchrun(2, "train_fsdp2.py", "--steps=8", f"--save={tmp_path}")
    assert losses[8] < losses[1] - 0.5
    metadata = sf.open(tmp_path / "step-8").metadata
    assert (metadata.dp, metadata.metas.last_train_step) == (2, 8)


def test_the_demo_fails_when_the_losses_part(monkeypatch, tmp_path):
    runs = iter([range(1, 6), range(6, 11), range(1, 11)])
    monkeypatch.setattr(demo, "python", lambda *_: "")
    monkeypatch.setattr(demo, "train", lambda ranks, *_: dict.fromkeys(next(runs), ranks * 1e-3))
    with pytest.raises(SystemExit, match="does NOT follow"):
        demo.demo(tmp_path)
