"""nanotron's Llama and Qwen2 as a model layout."""

from shardfmt.interop.families import layouts
from shardfmt.interop.families.layouts import (
    ATTENTION,
    EXPERT,
    LAYER,
    MLP,
    QKV,
    ROUTER,
    SHARED_EXPERT,
    ModelLayout,
    Stored,
    gate_and_up,
)
from shardfmt.interop.nanotron.model import EMBEDDING, FINAL_NORM, HEAD

_BLOCK = "model.decoder.{layer}.pp_block"


def nanotron_layout(rope_interleaved: bool) -> ModelLayout:
    tensors = (
        Stored(EMBEDDING, (layouts.EMBEDDING,)),
        Stored(_BLOCK + ".input_layernorm.weight", (LAYER + ".input_layernorm.weight",)),
        Stored(_BLOCK + ".post_attention_layernorm.weight", (LAYER + ".post_attention_layernorm.weight",)),
        Stored(_BLOCK + ".attn.qkv_proj.{leaf}", QKV, rope_pairs=rope_interleaved),
        Stored(_BLOCK + ".attn.o_proj.{leaf}", (ATTENTION + ".o_proj.{leaf}",)),
        Stored(_BLOCK + ".mlp.gate_up_proj.{leaf}", gate_and_up(MLP)),
        Stored(_BLOCK + ".mlp.down_proj.{leaf}", (MLP + ".down_proj.{leaf}",)),
        Stored(_BLOCK + ".mlp.router.weight", (ROUTER,)),
        Stored(
            _BLOCK + ".mlp.experts.merged_gate_up_proj",
            (EXPERT + ".gate_proj.weight", EXPERT + ".up_proj.weight"),
            transposed=True,
        ),
        Stored(_BLOCK + ".mlp.experts.merged_down_proj", (EXPERT + ".down_proj.weight",), transposed=True),
        Stored(_BLOCK + ".mlp.shared_expert.gate_up_proj.{leaf}", gate_and_up(SHARED_EXPERT)),
        Stored(_BLOCK + ".mlp.shared_expert.down_proj.weight", (SHARED_EXPERT + ".down_proj.weight",)),
        Stored(_BLOCK + ".mlp.shared_expert_gate.weight", (SHARED_EXPERT + "_gate.weight",)),
        Stored(FINAL_NORM, (layouts.FINAL_NORM,)),
        Stored(HEAD, (layouts.HEAD,)),
    )
    return ModelLayout("nanotron", tensors, padded_vocabulary=True)
