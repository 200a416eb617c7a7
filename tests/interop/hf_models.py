"""Small Hugging Face folders, made and read with the safetensors library alone."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.tensors import assert_same

INDEX = "model.safetensors.index.json"
CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 31,
    "tie_word_embeddings": True,
    "torch_dtype": "float32",
}
_LAYER = {
    "input_layernorm.weight": (16,),
    "self_attn.q_proj.weight": (16, 16),
    "self_attn.q_proj.bias": (16,),
    "self_attn.k_proj.weight": (8, 16),
    "self_attn.k_proj.bias": (8,),
    "self_attn.v_proj.weight": (8, 16),
    "self_attn.v_proj.bias": (8,),
    "self_attn.o_proj.weight": (16, 16),
    "post_attention_layernorm.weight": (16,),
    "mlp.gate_proj.weight": (22, 16),
    "mlp.up_proj.weight": (22, 16),
    "mlp.down_proj.weight": (16, 22),
}


def normal_weights(shapes, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {key: (0.4 * torch.randn(shape, generator=generator)).to(dtype) for key, shape in shapes.items()}


def write_hf(folder, *, seed=0, files=1, **settings):
    """Write a Qwen2 with a tied head, and return its weights."""
    layers = {f"model.layers.{i}.{key}": shape for i in range(2) for key, shape in _LAYER.items()}
    weights = normal_weights(
        {"model.embed_tokens.weight": (31, 16), **layers, "model.norm.weight": (16,)}, seed
    )
    folder.mkdir(parents=True)
    names = [f"model-{n + 1:05}-of-{files:05}.safetensors" for n in range(files)]
    names = names if files > 1 else ["model.safetensors"]
    homes = {key: names[position % files] for position, key in enumerate(weights)}
    for name in names:
        save_file(
            {key: weights[key] for key in weights if homes[key] == name}, folder / name, {"format": "pt"}
        )
    if files > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(CONFIG | settings, indent=1))
    (folder / "tokenizer.json").write_text('{"version": "1.0"}')
    return weights


def read_hf(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_same(actual[key], expected[key], key)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
