"""Tiny models of each family, built by transformers itself."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.tensor([[3, 19, 4, 1, 5, 9, 2, 6, 11, 7]])

_SIZES = {
    "vocab_size": 23,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_PARTICULAR = {
    "qwen3": {"head_dim": 6},
    "gemma2": {"head_dim": 6},
    "gemma3_text": {"head_dim": 6},
    "smollm3": {"no_rope_layer_interval": 2},
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 12, "mlp_only_layers": [0]},
    "qwen3_moe": _EXPERTS,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def tiny_config(family, **settings):
    if family == "gemma3":
        text = _SIZES | _PARTICULAR["gemma3_text"] | settings
        return AutoConfig.for_model(family, text_config=text, vision_config=_VISION, mm_tokens_per_image=4)
    return AutoConfig.for_model(family, **_SIZES | _PARTICULAR.get(family, {}) | settings)


def randomized(model, seed=0):
    """`model` with no two parameters alike: norms start as ones, and biases as zeros."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.4 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def tiny_model(family, seed=0, **settings):
    return randomized(AutoModelForCausalLM.from_config(tiny_config(family, **settings)), seed)


def download_real_model():
    """Its snapshot in the Hub's cache. The files are fetched by name, since a mirror may list no commit."""
    files = [
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    try:
        paths = [hf_hub_download(REAL_MODEL, file) for file in files]
    except Exception as error:
        pytest.skip(f"{REAL_MODEL} cannot be downloaded: {error}")
    return Path(paths[0]).parent


def config_file(model):
    """The attachments that make a checkpoint of `model` publishable."""
    return {"config.json": model.config.to_json_string().encode()}


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def load_whole(folder, loader=AutoModelForCausalLM):
    """The model in a folder, of which transformers must find every weight, and no other."""
    model, loading = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model
