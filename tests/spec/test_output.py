"""What shardfmt writes is what the specification describes."""

import json
import re

import pytest
import torch
from safetensors import safe_open

import shardfmt as sf
from shardfmt.format.dtypes import BY_CODE
from tests.ranks import run_ranks
from tools.conformance.corpus import SPEC
from tools.conformance.descriptions import build_tensor, describe_tensor
from tools.conformance.generate.arrays import noise
from tools.conformance.run import SCHEMA

EXAMPLE = (SPEC / "example.md").read_text()


def _file_in_example(section):
    text = re.sub(r"\n *", "", re.search(r"```text\n(.*?)```", section, re.DOTALL)[1]).encode()
    data = b""
    for start, stop, content in re.findall(r"^\| (\d+) to (\d+) \| (.*?) \|", section, re.MULTILINE):
        assert len(data) == int(start)
        words = {"The text below": text, "Spaces": b" " * (int(stop) - int(start))}
        data += words.get(content) or bytes.fromhex(content.strip("`"))
        assert len(data) == int(stop)
    return data or text


def _run_example(rank, path):
    code = re.search(r"```python\n(.*?)```", EXAMPLE, re.DOTALL)[1]
    exec(code, {"torch": torch, "sf": sf, "rank": rank, "path": path})


def test_the_worked_example_is_real_output(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.engine.write.protocol.new_save_id", lambda: "5f0c2a91d3b87e46")
    run_ranks(2, _run_example, tmp_path)
    sections = re.findall(r"^### `(.*?)`\n(.*?)(?=^##)", EXAMPLE, re.DOTALL | re.MULTILINE)
    written = {
        str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    }
    assert written == {name: _file_in_example(section) for name, section in sections}
    assert f"It has {len(written['manifest.json']):,} bytes" in EXAMPLE


@pytest.mark.parametrize("code", BY_CODE)
def test_the_safetensors_library_reads_our_data_files(tmp_path, code):
    record = {"dtype": code, "shape": [2, 3], "data": noise(code, code, [2, 3]).tobytes().hex()}
    sf.save({"odd": torch.zeros(3, dtype=torch.uint8), "w": build_tensor(record)}, tmp_path)
    (path,) = tmp_path.rglob("*.safetensors")
    with safe_open(path, "pt") as file:
        assert describe_tensor(file.get_tensor("w#0")) == record


def _train_and_save(rank, path):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    mesh = sf.Mesh(dp=2)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "ema": [sf.Shard(torch.ones(2), mesh.layout((4,), sf.Flat("dp")))],
        "seed": sf.PerRank(rank),
        "progress": sf.TrainingMetadata(last_train_step=1),
        "large": "x" * (1 << 20),
    }
    sf.save(state, path, mesh=mesh, metadata={"loss": float("nan")}, attachments={"config.json": b"{}"})


def test_a_training_state_meets_the_schema_and_follows_the_conventions(tmp_path):
    run_ranks(2, _train_and_save, tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    SCHEMA.validate(manifest)
    shapes = {
        tensor["name"]: manifest["placements"][tensor["placement"]]["shape"] for tensor in manifest["tensors"]
    }
    assert list(shapes)[:2] == ["model/weight", "model/bias"]
    assert shapes["optimizer/state/weight/exp_avg"] == [2, 2]
    assert shapes["optimizer/state/bias/step"] == []
    values = manifest["values"]
    (group,) = values["optimizer/param_groups"]["value"]["$per_group"]
    assert group["parameters"] == ["weight", "bias"]
    assert "params" not in group["value"]
    rates = values["scheduler"]["value"]["base_lrs"]
    assert rates == {"$per_group": [{"value": group["value"]["lr"], "parameters": ["weight", "bias"]}]}
    assert values["progress"]["value"]["$progress"]["last_train_step"] == 1
    assert values["seed"]["per_rank"]["mesh"] == [["dp", 2]]
    assert "file" in values["large"]
    assert manifest["containers"] == {"ema": "list"}
