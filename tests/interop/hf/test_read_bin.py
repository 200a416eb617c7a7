"""Folders from before transformers used safetensors."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import shardfmt as sf
from tests.tensors import assert_same

FILES = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def saved(request, tmp_path):
    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=request.param)
    model, folder = LlamaForCausalLM(config), tmp_path / "old"
    config.save_pretrained(folder)
    homes = {key: FILES[".layers.1." in key] for key in model.state_dict()}
    for file in FILES:
        torch.save(
            {key: item for key, item in model.state_dict().items() if homes[key] == file}, folder / file
        )
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    torch.save(config, folder / "training_args.bin")
    return model, folder


def test_shards_are_one_model(saved, tmp_path):
    model, folder = saved
    for location in (folder, folder / "pytorch_model.bin.index.json"):
        checkpoint = sf.open(location)
        for key, tensor in model.state_dict().items():
            assert_same(checkpoint.read(f"model/{key}"), tensor)
    assert "in 2 of 2 files" in sf.verify(folder).notices[0]
    sf.reshard(folder, tmp_path / "tp2", tp=2)
    sf.export(tmp_path / "tp2", tmp_path / "new", format="hf")
    tokens = torch.tensor([[1, 2, 3]])
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "new")(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("other", ["model.fp16.safetensors", "value_head.safetensors"])
def test_safetensors_of_another_name_are_not_taken_for_the_model(saved, other):
    folder = saved[1]
    save_file({"lm_head.weight": torch.zeros(20, 16)}, folder / other)
    checkpoint = sf.open(folder)
    for key, tensor in AutoModelForCausalLM.from_pretrained(folder).state_dict().items():
        assert_same(checkpoint.read(f"model/{key}"), tensor)
    assert other in " ".join(checkpoint.notices)


@pytest.mark.parametrize("fault", ["missing", "stray", "swapped", "short", "no dict"])
def test_a_faulty_shard_is_named(saved, fault):
    first, second = (saved[1] / file for file in FILES)
    if fault == "missing":
        second.unlink()
    elif fault == "stray":
        (saved[1] / "pytorch_model-00002-of-00003.bin").write_bytes(second.read_bytes())
    elif fault == "no dict":
        torch.save([1], second)
    else:
        second.write_bytes(first.read_bytes() if fault == "swapped" else second.read_bytes()[:-9])
    with pytest.raises(sf.DamagedError, match="pytorch_model-00002"):
        sf.open(saved[1])
