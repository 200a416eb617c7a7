"""Exports to Hugging Face, judged by transformers' logits against those of real megatron-core."""

import pytest
import torch
import transformers

import shardfmt as sf
from tests.peers.megatron.trainer import TOKENS, VOCABULARY, Case, save_cases

EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 8}
SHARED = {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_gate": True}


def case(model=None, **options):
    return Case(None, model or {}, dtype=torch.float32, logits=True, **options)


# Each name starts with the family that the export must be.
DENSE = {
    "llama": case(),
    "llama-legacy-tied": case(tied=True, legacy=True),
    "llama-biases": case({"add_bias_linear": True, "num_query_groups": 4}),
    "llama-scaled-rope": case(rope_scaling=True),
    "qwen2": case({"add_qkv_bias": True}, singleton=True),
    "qwen3": case({"qk_layernorm": True}),
    "qwen3-interleaved-rope": case({"qk_layernorm": True, "rotary_interleaved": True}),
}
SPARSE = {
    "mixtral": case(EXPERTS),
    "qwen3_moe": case({**EXPERTS, "qk_layernorm": True, "moe_layer_freq": [0, 1]}),
    "qwen2_moe": case({**EXPERTS, **SHARED, "add_qkv_bias": True, "moe_router_pre_softmax": True}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return root, save_cases(root, DENSE, tp=2) | save_cases(root, SPARSE)


def assert_same_logits(model, logits):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, logits[..., :VOCABULARY], atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", [*DENSE, *SPARSE])
def test_transformers_computes_what_megatron_does(saved, name, tmp_path):
    root, results = saved
    sf.export(root / name, tmp_path / "hf", format="hf")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(report.values())
    assert model.config.model_type == name.partition("-")[0]
    assert_same_logits(model, results[name][1])


def test_a_resharded_checkpoint_still_exports_and_loads_into_transformers(saved, tmp_path):
    root, results = saved
    sf.reshard(root / "qwen2", tmp_path / "ours", tp=1)
    sf.export(tmp_path / "ours", tmp_path / "hf", format="hf")
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(tmp_path / "hf")
    )
    sf.load({"model": model}, root / "qwen2", only="model")
    assert_same_logits(model.eval(), results["qwen2"][1])
