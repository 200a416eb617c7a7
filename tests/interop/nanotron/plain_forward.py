"""Small nanotron checkpoints, and what nanotron's models compute, written out in plain torch."""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from tests.interop.hf_models import normal_weights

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
    positions = torch.arange(x.shape[1]) / (config.get("rope_seq_len_interpolation_factor") or 1)
    angles = positions[:, None] * config.get("rope_theta", 1e4) ** (-torch.arange(0, size, 2) / size)
    first, second = slice(0, size // 2), slice(size // 2, size)
    if config.get("rope_interleaved", True):
        first, second = slice(0, size, 2), slice(1, size, 2)
    turned = torch.empty_like(x)
    turned[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    turned[..., second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
    return turned


def attention(x, w, config, layer):
    heads, kv = config["num_attention_heads"], config["num_key_value_heads"]
    fused = F.linear(x, w["attn.qkv_proj.weight"], w.get("attn.qkv_proj.bias"))
    q, k, v = fused.view(len(x), heads + 2 * kv, -1).transpose(0, 1).split([heads, kv, kv])
    k, v = (part.repeat_interleave(heads // kv, 0) for part in (k, v))
    visible = torch.ones(len(x), len(x), dtype=torch.bool).tril()
    if not config.get("no_rope_layer") or (layer + 1) % config["no_rope_layer"]:
        q, k = rotate(q, config), rotate(k, config)
        visible = visible.triu(1 - (config.get("sliding_window_size") or len(x)))
    mixed = F.scaled_dot_product_attention(q, k, v, visible)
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
        x = x + attention(norm(x, w["input_layernorm.weight"]), w, config, layer)
        x = x + feed_forward(norm(x, w["post_attention_layernorm.weight"]), w, config)
    head = weights.get("model.lm_head.pp_block.weight", weights[EMBEDDING])
    return norm(x, weights["model.final_layer_norm.pp_block.weight"]) @ head.T


def assert_computes(folder, weights, config, vocabulary=None):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        torch.testing.assert_close(
            model(TOKENS[None]).logits[0], forward(weights, config)[:, :vocabulary], atol=2e-5, rtol=2e-5
        )
