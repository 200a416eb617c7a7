"""PEFT's adapters, on a plain network with a layer that is trained in full."""

import peft
import pytest
import torch
from torch import nn

from tests.peers.state.differential import compare

TARGETS = {"target_modules": ["0", "2"], "modules_to_save": ["3"]}
CONFIGS = {
    "LoRA": lambda: peft.LoraConfig(r=2, lora_dropout=0.1, **TARGETS),
    "DoRA": lambda: peft.LoraConfig(r=2, use_dora=True, **TARGETS),
    "AdaLoRA": lambda: peft.AdaLoraConfig(init_r=4, target_r=2, total_step=20, **TARGETS),
    "IA3": lambda: peft.IA3Config(feedforward_modules=["2"], **TARGETS),
    "LoHa": lambda: peft.LoHaConfig(r=2, **TARGETS),
    "LoKr": lambda: peft.LoKrConfig(r=2, **TARGETS),
    "OFT": lambda: peft.OFTConfig(r=0, oft_block_size=4, **TARGETS),
    "VeRA": lambda: peft.VeraConfig(r=2, **TARGETS),
}


def train_step(state):
    state["model"].zero_grad()
    state["model"](torch.randn(5, 8)).square().mean().backward()
    state["optimizer"].step()


@pytest.mark.parametrize("name", CONFIGS)
def test_adapters(tmp_path, name):
    def build():
        base = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))
        model = peft.get_peft_model(base, CONFIGS[name]())
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}

    compare("PEFT", name, build, train_step, tmp_path)
