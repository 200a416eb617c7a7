import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file, save_model

import shardfmt as sf
from tests.interop.hf_models import CONFIG, INDEX, write_hf
from tests.interop.tiny_models import load_whole, tiny_model
from tests.tensors import assert_same, random_tensor

SECOND = "model-00002-of-00003.safetensors"


def assert_holds(path, weights):
    checkpoint = sf.open(path)
    assert checkpoint.tensors.keys() - checkpoint.aliases.keys() == {f"model/{key}" for key in weights}
    for key, expected in weights.items():
        assert_same(checkpoint.read(f"model/{key}"), expected, key)
    return checkpoint


@pytest.mark.parametrize("files", [1, 3])
def test_a_folder_opens_with_its_tied_head_and_companions(tmp_path, files):
    weights = write_hf(tmp_path / "m", files=files)
    (tmp_path / "m/modeling.py").write_text("code")
    (tmp_path / "m/._model.safetensors").write_text("a resource fork")
    checkpoint = assert_holds(tmp_path / "m", weights)
    assert checkpoint.format == "hf"
    assert checkpoint.aliases == {"model/lm_head.weight": "model/model.embed_tokens.weight"}
    assert set(checkpoint.attachments) == {"config.json", "tokenizer.json"}


@pytest.mark.parametrize("settings", [{"tie_word_embeddings": False}, {"architectures": ["Qwen2Model"]}])
def test_no_head_is_invented(tmp_path, settings):
    write_hf(tmp_path / "m", **settings)
    assert sf.open(tmp_path / "m").aliases == {}


def test_the_links_of_the_hub_cache_are_followed(tmp_path):
    weights = write_hf(tmp_path / "blobs", files=3)
    snapshot = tmp_path / "snapshots/abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(file.with_name(str(number)))
    assert_holds(snapshot, weights)
    with pytest.raises(sf.NotFoundError, match="snapshots/abc"):
        sf.open(tmp_path)
    (snapshot / SECOND).resolve().unlink()
    with pytest.raises(sf.DamagedError, match=SECOND):
        sf.open(snapshot)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_damage(tmp_path, indexed):
    weights = write_hf(tmp_path / "m", files=3)
    if not indexed:
        (tmp_path / "m" / INDEX).unlink()
    assert_holds(tmp_path / "m", weights)
    (tmp_path / "m" / SECOND).unlink()
    with pytest.raises(sf.DamagedError, match=SECOND if indexed else "missing or stray"):
        sf.open(tmp_path / "m")


@pytest.mark.parametrize("stray", ["model-00001-of-00002.safetensors", "model.safetensors"])
def test_a_stray_shard_is_damage(tmp_path, stray):
    write_hf(tmp_path / "m", files=3)
    shutil.copy(tmp_path / "m" / SECOND, tmp_path / "m" / stray)
    with pytest.raises(sf.DamagedError, match=f"stray.*{stray}"):
        sf.open(tmp_path / "m")


def test_another_model_in_the_folder_is_passed_over_with_a_notice(tmp_path):
    weights = write_hf(tmp_path / "m", files=3)
    save_file({"other": torch.ones(1)}, tmp_path / "m/consolidated.safetensors")
    assert_holds(tmp_path / "m" / INDEX, weights)
    assert any(
        "consolidated" in notice for notice in sf.export(tmp_path / "m", tmp_path / "o", format="hf").notices
    )


def test_a_swapped_or_short_shard_is_named(tmp_path):
    write_hf(tmp_path / "m", files=3)
    shard = tmp_path / "m" / SECOND
    for data in (
        shard.read_bytes()[:-1],
        (tmp_path / "m/model-00001-of-00003.safetensors").read_bytes(),
        b"",
    ):
        shard.write_bytes(data)
        with pytest.raises(sf.DamagedError, match=SECOND):
            sf.open(tmp_path / "m")


@pytest.mark.parametrize("home", ["../outside.safetensors", "config.json", 7, None, ["x"], SECOND])
def test_an_index_can_name_only_what_the_folder_holds(tmp_path, home):
    write_hf(tmp_path / "m", files=3)
    save_file({"extra": torch.ones(1)}, tmp_path / "outside.safetensors")
    index = json.loads((tmp_path / "m" / INDEX).read_text())
    index["weight_map"]["extra"] = home
    (tmp_path / "m" / INDEX).write_text(json.dumps(index))
    with pytest.raises(sf.DamagedError):
        sf.open(tmp_path / "m")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_config_may_be_saved_by_any_editor(tmp_path, encoding):
    write_hf(tmp_path / "m")
    text = json.dumps(CONFIG | {"limit": float("inf")}, indent=2).replace("\n", "\r\n")
    (tmp_path / "m/config.json").write_bytes(text.encode(encoding))
    assert "model/lm_head.weight" in sf.open(tmp_path / "m").aliases


@pytest.mark.parametrize("data", [b"", b"[]", b"{", b"\xff\xff", b"[" * 100_000], ids=range(5))
def test_a_broken_config_is_named(tmp_path, data):
    write_hf(tmp_path / "m")
    (tmp_path / "m/config.json").write_bytes(data)
    with pytest.raises(sf.DamagedError, match=r"config\.json"):
        sf.open(tmp_path / "m")


def test_a_bare_file_opens_by_its_name_or_its_folder(tmp_path):
    weights = {
        "half": random_tensor((3, 5), torch.bfloat16),
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 2),
    }
    save_file(weights, tmp_path / "w.safetensors")
    shutil.copy(tmp_path / "w.safetensors", tmp_path / "no-ending")
    for path in (tmp_path / "w.safetensors", tmp_path / "no-ending", tmp_path):
        assert assert_holds(path, weights).format == "safetensors"
    save_file(weights, tmp_path / "v.safetensors")
    with pytest.raises(sf.NotFoundError, match="name one file"):
        sf.open(tmp_path)


def test_the_ties_that_save_model_notes_become_aliases(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    save_model(model, tmp_path / "w.safetensors")
    assert sf.open(tmp_path / "w.safetensors").aliases == {"model/1.weight": "model/0.weight"}


def test_moving_bytes_needs_no_torch(tmp_path):
    write_hf(tmp_path / "m", files=3)
    script = (
        "import sys, shardfmt as sf; sf.reshard('m', 's', tp=2); sf.export('s', 'o', format='hf'); "
        "sf.export('o', 'w.safetensors', format='safetensors'); sf.verify('w.safetensors'); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_variant_is_chosen_by_its_index(tmp_path):
    models = {"a": tiny_model("llama"), "b": tiny_model("llama", seed=1)}
    for variant, model in models.items():
        model.save_pretrained(tmp_path, variant=variant, max_shard_size="9KB")
    with pytest.raises(sf.NotFoundError, match=r"name one of model\.safetensors\.index\.a\.json"):
        sf.open(tmp_path)
    for variant, model in models.items():
        checkpoint = sf.open(tmp_path / f"model.safetensors.index.{variant}.json")
        assert_same(checkpoint.read("model/lm_head.weight"), model.lm_head.weight.data)


def test_an_index_may_list_a_tied_head_that_no_file_holds(tmp_path):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path, max_shard_size="9KB")
    file = tmp_path / "model.safetensors.index.json"
    index = json.loads(file.read_text())
    index["weight_map"]["lm_head.weight"] = index["weight_map"]["model.embed_tokens.weight"]
    file.write_text(json.dumps(index))
    assert_same(sf.open(tmp_path).read("model/lm_head.weight"), load_whole(tmp_path).lm_head.weight.data)
