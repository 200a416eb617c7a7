"""A small Llama that bitsandbytes has quantized, with a LoRA adapter."""

import peft
import torch
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM


def qlora_model(folder, bits, seed=0):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=37, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    torch.distributed.barrier()  # rank 0 alone writes
    quantization = BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
    )
    model = LlamaForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map="cpu")
    return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj"]))
