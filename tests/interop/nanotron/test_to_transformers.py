"""nanotron models in transformers, held against a plain forward pass."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardfmt as sf
from tests.interop.hf_models import contents, normal_weights, read_hf
from tests.interop.nanotron.plain_forward import EMBEDDING, LLAMA, MOE, QWEN2, assert_computes, write_nanotron
from tests.tensors import assert_same

UNBIASED = QWEN2 | {"attention_bias": False}


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        LLAMA | {"rope_interleaved": True, "tie_word_embeddings": False},
        LLAMA | {"rope_interleaved": False},
        QWEN2 | {"rope_interleaved": True},
        QWEN2 | {"rope_interleaved": False, "attention_bias": False},
        QWEN2 | {"rope_interleaved": False, "moe_config": MOE},
        QWEN2 | {"rope_interleaved": False, "moe_config": MOE, "attention_bias": False},
        LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        QWEN2 | {"rope_seq_len_interpolation_factor": 4.0},
        QWEN2 | {"sliding_window_size": 3},
        UNBIASED | {"sliding_window_size": 3},
        UNBIASED | {"no_rope_layer": 2},
        UNBIASED | {"no_rope_layer": 2, "sliding_window_size": 3},
    ],
    ids=[
        *("old", "interleaved", "halves", "qwen2", "qwen2-no-bias", "moe", "moe-no-bias"),
        *("unread-rope-scaling", "interpolated", "qwen2-window", "mistral", "smollm3", "smollm3-window"),
    ],
)
def test_transformers_gives_the_logits_of_a_plain_forward_pass(tmp_path, config):
    weights = write_nanotron(tmp_path / "n", config)
    sf.export(tmp_path / "n", tmp_path / "hf", format="hf", max_file_size="20KB")
    assert_computes(tmp_path / "hf", weights, config)
    assert ("lm_head.weight" in read_hf(tmp_path / "hf")) != config["tie_word_embeddings"]
    sf.reshard(tmp_path / "n", tmp_path / "own", tp=1, format="shardfmt")
    sf.export(tmp_path / "own", tmp_path / "again", format="hf", max_file_size="20KB")
    assert contents(tmp_path / "again") == contents(tmp_path / "hf")


def test_checkpoints_of_real_nanotron_give_those_logits_too(samples, tmp_path):
    cases = sorted((samples / "nanotron").iterdir())
    assert cases
    for case in cases:
        sf.export(case / "checkpoint", tmp_path / case.name, format="hf", dtype="float32")
        expected = load_file(case / "expected.safetensors")
        weights = {name[6:]: value.float() for name, value in expected.items() if name.startswith("model/")}
        config = json.loads(next(case.rglob("model_config.json")).read_text())
        assert_computes(tmp_path / case.name, weights, config)


def test_experts_larger_than_the_memory_budget_are_transposed_in_bands(tmp_path):
    config = QWEN2 | {"moe_config": MOE | {"moe_intermediate_size": 2500}}
    write_nanotron(tmp_path / "n", config)
    large = normal_weights({"gate_up": (4, 32, 5000), "down": (4, 2500, 32)})
    for part, value in large.items():
        save_file({"data": value}, next((tmp_path / "n").rglob(f"model_merged_{part}_proj.safetensors")), {})
    sf.export(tmp_path / "n", tmp_path / "hf", format="hf", max_memory="1MiB")
    exported = read_hf(tmp_path / "hf")
    assert_same(exported["model.layers.1.mlp.experts.3.up_proj.weight"], large["gate_up"][3, :, 2500:].T)
    assert_same(exported["model.layers.1.mlp.experts.2.down_proj.weight"], large["down"][2].T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"no_rope_layer": 4}, "no_rope_layer=4"),
        ({"sliding_window_size": 8}, "sliding_window_size=8"),
        ({"moe_config": MOE | {"enable_shared_expert": False}}, "no shared expert"),
        ({"moe_config": MOE | {"num_experts": 5}}, r"router\.weight has the shape \(4, 32\), not \(5, 32\)"),
    ],
)
def test_what_transformers_would_compute_differently_is_refused(tmp_path, change, message):
    write_nanotron(tmp_path / "n", QWEN2 | {"moe_config": MOE} | change)
    with pytest.raises(sf.CheckpointError, match=message):
        sf.export(tmp_path / "n", tmp_path / "hf", format="hf")
    assert not (tmp_path / "hf").exists()


def test_nanotron_names_without_their_config_are_refused(tmp_path):
    save_file({EMBEDDING: torch.ones(2, 2)}, tmp_path / "w.safetensors")
    with pytest.raises(sf.UsageError, match=r"no model_config\.json"):
        sf.export(tmp_path / "w.safetensors", tmp_path / "hf", format="hf")


def test_mup_changes_only_the_attention_of_a_llama(tmp_path):
    for name, config in (("llama", LLAMA), ("qwen2", QWEN2)):
        write_nanotron(tmp_path / name, config)
        (tmp_path / name / "config.yaml").write_text("model:\n  init_method:\n    use_mup: true\n")
    with pytest.raises(sf.UsageError, match="muP"):
        sf.export(tmp_path / "llama", tmp_path / "hf", format="hf")
    assert sf.export(tmp_path / "qwen2", tmp_path / "hf", format="hf").format == "hf"
