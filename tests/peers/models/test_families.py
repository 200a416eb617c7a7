"""Every family in the table, with transformers as the judge."""

import pytest
import torch
from transformers import AutoConfig

import shardfmt as sf
from shardfmt.interop.families.table import FAMILIES, LLAMA_DEFAULTS
from tests.interop.hf_models import assert_same_weights, read_hf
from tests.interop.tiny_models import config_file, load_whole, logits, tiny_model
from tests.tensors import assert_same

VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
    "qwen2_moe without biases": ("qwen2_moe", {"qkv_bias": False}),
    "qwen3_moe in every second layer": ("qwen3_moe", {"decoder_sparse_step": 2}),
}


@pytest.fixture(params=VARIANTS)
def build(request):
    family, settings = VARIANTS[request.param]
    return lambda seed: tiny_model(family, seed, **settings)


@pytest.fixture
def model(build, tmp_path):
    """A model, which is also published in `hub` and saved as it lives in `live`."""
    model = build(0)
    model.save_pretrained(tmp_path / "hub")
    sf.save({"model": model}, tmp_path / "live", attachments=config_file(model))
    return model


@pytest.mark.parametrize("source", ["hub", "live"])
def test_a_split_and_an_export_give_identical_logits(model, source, tmp_path):
    sf.reshard(tmp_path / source, tmp_path / "split", tp=2)
    for name, tensor in sf.open(tmp_path / "split").tensors.items():
        is_split = len(tensor.shape) > 1 and not any(word in name for word in ("gate.", "vision", "modal"))
        is_split = is_split or name.endswith(tuple(f"{p}_proj.bias" for p in ("q", "k", "v", "gate", "up")))
        assert len(tensor.pieces) == (2 if is_split and "vision" not in name else 1), name

    sf.export(tmp_path / "split", tmp_path / "out", format="hf", max_file_size="10KB")
    exported = load_whole(tmp_path / "out")
    assert_same(logits(exported), logits(model))
    assert_same_weights(exported.state_dict(), model.state_dict())
    if model.config.model_type != "gemma3":  # whose vision tower goes out under the names on the Hub
        assert_same_weights(read_hf(tmp_path / "out"), read_hf(tmp_path / "hub"))


def test_load_fills_the_live_model(model, build, tmp_path):
    sf.reshard(tmp_path / "hub", tmp_path / "split", tp=2)
    for source in ("hub", "split"):
        fresh = build(1)
        sf.load({"model": fresh}, tmp_path / source)
        assert_same_weights(fresh.state_dict(), model.state_dict())
        assert_same(logits(fresh), logits(model))


def test_diff_sees_through_the_layout(model, tmp_path):
    assert sf.diff(tmp_path / "hub", tmp_path / "live").equal
    with torch.no_grad():
        changed = [weight for name, weight in model.named_parameters() if "down_proj" in name][-1]
        changed.view(-1)[-1] += 1
    sf.save({"model": model}, tmp_path / "changed", attachments=config_file(model))
    assert len(sf.diff(tmp_path / "hub", tmp_path / "changed").different) == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_the_table_has_the_defaults_of_transformers(name):
    config = AutoConfig.for_model(name).get_text_config()
    for key, value in {**LLAMA_DEFAULTS, **FAMILIES[name].defaults}.items():
        if key != "rope_theta":
            assert getattr(config, key) == value, key
        elif "rope_theta" in config.rope_parameters:
            assert config.rope_parameters[key] == value
