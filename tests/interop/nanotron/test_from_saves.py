"""Checkpoints that `save` wrote, written again for nanotron."""

import json

import pytest
import torch

import shardfmt as sf
from tests.interop.nanotron.folders import EMBEDDING, HEAD, QKV, Run, assert_holds, contents_of


@pytest.fixture
def run():
    return Run(layers=1)


@pytest.fixture
def state(run):
    def shard(name, shape, dim, chunks):
        whole = run.tensors[f"model/{name}"]
        return (
            whole
            if dim is None
            else sf.Shard(whole, sf.Mesh(tp=1).layout(shape, sf.Split("tp", dim, chunks)))
        )

    model = {name: shard(name, *spec) for name, spec in run.parameters.items()}
    return {"model": model, "position": sf.TrainingMetadata(last_train_step=7)}


@pytest.fixture
def convert(run, tmp_path):
    config = (run.write(tmp_path / "native") / "model_config.json").read_bytes()

    def convert(state, **options):
        sf.save(state, tmp_path / "saved", attachments={"model_config.json": config}, **options)
        return sf.reshard(tmp_path / "saved", tmp_path / "new", format="nanotron", tp=2)

    return convert


def test_what_has_no_place_is_reported(run, state, convert, tmp_path):
    notices = "\n".join(convert({**state, "ema": {"w": torch.ones(2)}, "epoch": 1}).notices)
    assert "no place for them: ema/w, epoch" in notices
    assert "written as nanotron's version 1.2" in notices
    weights = {name: whole for name, whole in run.tensors.items() if name.startswith("model/")}
    assert_holds(sf.open(tmp_path / "new"), weights)
    metas = {"last_train_step": 7, "consumed_train_samples": 0}
    expected = {"version": "1.2", "tp": 2, "dp": 1, "metas": metas}
    assert contents_of(tmp_path / "new/checkpoint_metadata.json") == expected


def test_weights_alone_start_a_run(state, convert, tmp_path):
    notices = convert({"model": state["model"]}).notices
    assert any("model.init_method.path" in notice for notice in notices)
    assert contents_of(tmp_path / "new/checkpoint_metadata.json")["metas"]["last_train_step"] == 0


def test_the_version_can_be_chosen(state, convert, tmp_path):
    convert({**state, "nanotron": {"version": "1.4"}}, metadata={"seed": 3})
    metadata = json.loads((tmp_path / "new/checkpoint_metadata.json").read_text())
    assert (metadata["version"], metadata["custom_metas"]) == ("1.4", {"seed": 3})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(position=7, scheduler={"last_epoch": 7}), "no TrainingMetadata"),
        (lambda state: state["model"].pop(EMBEDDING), "lacks model.token_position"),
        (lambda state: state["model"].update({HEAD: torch.ones(10, 8)}), "ties the head"),
        (lambda state: state["model"].update({QKV: torch.ones(16, 8)}), "qkv_proj.weight has no rule"),
        (lambda state: state["model"].update({"../up.weight": torch.ones(1)}), "cannot be one"),
        (lambda state: state["model"].update({"a..weight": torch.ones(1)}), "cannot be one"),
        (lambda state: state.update(nanotron={"version": "2.0"}), "must be one of"),
        (
            lambda state: state.update(optimizer={"param_groups": [], "x": torch.ones(1)}),
            "settings by parameter",
        ),
    ],
)
def test_what_nanotron_could_not_resume_from_is_refused(state, convert, change, message, tmp_path):
    change(state)
    with pytest.raises(sf.UsageError, match=message):
        convert(state)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["native", "saved"]


def test_metadata_must_be_plain_json(state, convert):
    with pytest.raises(sf.UsageError, match="plain JSON"):
        convert(state, metadata={"key": b"bytes"})
