"""nanotron models in transformers, held against a forward pass that is written out here."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

import shardfmt as sf
from tests.interop.hf_models import contents, normal_weights, read_hf
from tests.tensors import assert_same

EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
LLAMA = {
    "is_llama_config": True,
    "hidden_size": 32,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 20,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50.0,
    "tie_word_embeddings": True,
}
QWEN2 = LLAMA | {
    "is_llama_config": False,
    "is_qwen2_config": True,
    "attention_bias": True,
    "tie_word_embeddings": False,
}
MOE = {"num_experts": 4, "top_k": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 10}
TOKENS = torch.tensor([3, 19, 4, 1, 5, 9, 2, 6])


def parameters(config):
    """The shape of each parameter, and its split dimension and chunks."""

    def mlp(prefix, size):
        return {
            f"{prefix}.gate_up_proj.weight": ((2 * size, 32), 0, [size, size]),
            f"{prefix}.down_proj.weight": ((32, size), 1, [size]),
        }

    table = {EMBEDDING: ((20, 32), 0, [20]), "model.final_layer_norm.pp_block.weight": ((32,),)}
    if not config["tie_word_embeddings"]:
        table["model.lm_head.pp_block.weight"] = table[EMBEDDING]
    for layer in range(2):
        block = {
            "input_layernorm.weight": ((32,),),
            "post_attention_layernorm.weight": ((32,),),
            "attn.qkv_proj.weight": ((64, 32), 0, [32, 16, 16]),
            "attn.o_proj.weight": ((32, 32), 1, [32]),
        }
        if config.get("attention_bias"):
            block["attn.qkv_proj.bias"] = ((64,), 0, [32, 16, 16])
        if layer == 1 and "moe_config" in config:
            block |= mlp("mlp.shared_expert", 10) | {
                "mlp.router.weight": ((4, 32),),
                "mlp.experts.merged_gate_up_proj": ((4, 32, 16),),
                "mlp.experts.merged_down_proj": ((4, 8, 32),),
                "mlp.shared_expert_gate.weight": ((1, 32),),
            }
        else:
            block |= mlp("mlp", 12)
        table |= {f"model.decoder.{layer}.pp_block.{name}": entry for name, entry in block.items()}
    return table


def write_nanotron(folder, config):
    """Write the weights as two tp ranks would, and return them whole."""
    table = parameters(config)
    weights = normal_weights({name: entry[0] for name, entry in table.items()})
    for name, (_, *split) in table.items():
        *parents, leaf = name.split(".")
        home = folder.joinpath("model", *parents)
        home.mkdir(parents=True, exist_ok=True)
        if not split:
            save_file({"data": weights[name]}, home / f"model_{leaf}.safetensors", {})
        for rank in range(2) if split else ():
            file = home / f"model_{leaf}_pp-rank-0-of-1_tp-rank-{rank}-of-2.safetensors"
            write_shard(file, weights[name], *split, rank)
    metas = {"last_train_step": 1, "consumed_train_samples": 1}
    metadata = {"version": "1.2", "tp": 2, "dp": 1, "metas": metas}
    (folder / "checkpoint_metadata.json").write_text(json.dumps(metadata))
    (folder / "model_config.json").write_text(json.dumps(config))
    return weights


def write_shard(file, whole, dim, chunks, rank):
    def region(start, size):
        return "|".join(
            f"{start},{start + size},None" if d == dim else "None,None,None" for d in range(whole.ndim)
        )

    pairs = [
        f"{region(sum(chunks[:i]) // 2, size // 2)}#{region(sum(chunks[:i]) + rank * size // 2, size // 2)}"
        for i, size in enumerate(chunks)
    ]
    data = torch.cat([part.chunk(2, dim)[rank] for part in whole.split(chunks, dim)], dim)
    shape = str(tuple(whole.shape))
    save_file(
        {"data": data},
        file,
        {"version": "1.2", "unsharded_shape": shape, "local_global_slices_pairs": ";".join(pairs)},
    )


def rotate(x, config):
    size = x.shape[-1]
    angles = torch.arange(x.shape[1])[:, None] * config.get("rope_theta", 1e4) ** (
        -torch.arange(0, size, 2) / size
    )
    first, second = slice(0, size // 2), slice(size // 2, size)
    if config.get("rope_interleaved", True):
        first, second = slice(0, size, 2), slice(1, size, 2)
    turned = torch.empty_like(x)
    turned[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    turned[..., second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
    return turned


def attention(x, w, config):
    heads, kv = config["num_attention_heads"], config["num_key_value_heads"]
    fused = F.linear(x, w["attn.qkv_proj.weight"], w.get("attn.qkv_proj.bias"))
    q, k, v = fused.view(len(x), heads + 2 * kv, -1).transpose(0, 1).split([heads, kv, kv])
    k, v = (part.repeat_interleave(heads // kv, 0) for part in (k, v))
    mixed = F.scaled_dot_product_attention(rotate(q, config), rotate(k, config), v, is_causal=True)
    return mixed.transpose(0, 1).flatten(1) @ w["attn.o_proj.weight"].T


def feed_forward(x, w, config):
    def gated(gate_up, down):
        gate, up = (x @ gate_up).chunk(2, -1)
        return (F.silu(gate) * up) @ down

    if "mlp.router.weight" not in w:
        return gated(w["mlp.gate_up_proj.weight"].T, w["mlp.down_proj.weight"].T)
    chances = (x @ w["mlp.router.weight"].T).softmax(-1)
    chances *= chances >= chances.topk(config["moe_config"]["top_k"]).values[:, -1:]
    experts = map(gated, w["mlp.experts.merged_gate_up_proj"], w["mlp.experts.merged_down_proj"])
    shared = gated(w["mlp.shared_expert.gate_up_proj.weight"].T, w["mlp.shared_expert.down_proj.weight"].T)
    routed = sum(chances[:, [index]] * output for index, output in enumerate(experts))
    return routed + (x @ w["mlp.shared_expert_gate.weight"].T).sigmoid() * shared


def forward(weights, config):
    def norm(x, scale):
        return F.rms_norm(x, scale.shape, scale, config["rms_norm_eps"])

    x = weights[EMBEDDING][TOKENS]
    for layer in range(config["num_hidden_layers"]):
        w = {name.removeprefix(f"model.decoder.{layer}.pp_block."): value for name, value in weights.items()}
        x = x + attention(norm(x, w["input_layernorm.weight"]), w, config)
        x = x + feed_forward(norm(x, w["post_attention_layernorm.weight"]), w, config)
    head = weights.get("model.lm_head.pp_block.weight", weights[EMBEDDING])
    return norm(x, weights["model.final_layer_norm.pp_block.weight"]) @ head.T


def assert_computes(folder, weights, config):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        torch.testing.assert_close(
            model(TOKENS[None]).logits[0], forward(weights, config), atol=2e-5, rtol=2e-5
        )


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
    ],
    ids=["old", "interleaved", "halves", "qwen2", "qwen2-no-bias", "moe", "moe-no-bias"],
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
